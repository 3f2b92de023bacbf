"""Label the nodes of a network on a cluster, and draw the task graph of a step.

python graphs/factor_graph.py tcp://127.0.0.1:8786 /shared/folder
"""

import argparse

import numpy as np

import slabwise as sw
from slabwise.methods.factorgraph.fit import plan_step  # not public: only for the picture

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("scheduler", help="the scheduler's address")
parser.add_argument("folder", help="a folder that every worker can see")
parser.add_argument("--nodes", type=int, default=50_000)
parser.add_argument("--parts", type=int, default=4)
parser.add_argument("--n-iter-max", type=int, default=1000)
options = parser.parse_args()

# Five classes, with noisy features. Seven in ten edges are steered to a node of the same class.
rng, n_nodes = np.random.default_rng(0), options.nodes // 5 * 5
labels = np.arange(n_nodes) % 5
features = np.eye(5)[labels] + rng.standard_normal((n_nodes, 5))
edges = rng.integers(n_nodes, size=(3 * n_nodes, 2))
steered = rng.random(len(edges)) < 0.7
edges[steered, 1] += edges[steered, 0] % 5 - edges[steered, 1] % 5
graph = sw.Graph(features, labels, edges, held_back=rng.random(n_nodes) < 0.5)

engine = sw.Engine(options.scheduler, memory="1GB", scratch=options.folder)
plan = plan_step(graph, options.parts, engine)
plan.visualize(f"{options.folder}/factor_graph.png", overwrite=True)

model = sw.fit_factor_graph(
    graph, parts=options.parts, n_iter_max=options.n_iter_max, engine=engine
)
model.save(f"{options.folder}/factor-graph.zarr", overwrite=True)
print(model, model.edge_weights.round(2), sep="\n")
