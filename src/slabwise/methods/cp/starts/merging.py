"""The start for counts: fit more components than are wanted, and search for the best merger.

From a random start, EM spends several components on one large pattern and one on several small
ones. With components to spare it finds the small ones too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.engine.threads import task_setting
from slabwise.kernels.rows import padded_width
from slabwise.methods.cp.constraints.base import started
from slabwise.methods.cp.constraints.positive import Positive
from slabwise.methods.cp.constraints.sets import NonNegative
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import as_factor
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.cells import BY_SLICE
from slabwise.methods.cp.losses.majorised import Majorised
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.starts import pooling
from slabwise.methods.cp.starts.base import Start, Wanted, WideStart
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.trials import as_seen
from slabwise.methods.cp.state import Iterate, Stop

_WIDE_SWEEPS, _RACE_SWEEPS = 25, 4
_CHEAP_READ = 1 << 24  # cells times columns: data under this gets further rounds
_ROUNDS, _ROUND_SWEEPS = 16, 40
_GAIN = 3e-3  # of the deviance: a round that gains less has failed
_PER_CHANCE = 4  # so many components give the search one more round after a failure


class MergingStart(WideStart):
    name = "merging"

    def widest(self, rank: int) -> int:
        return padded_width(min(max(2 * rank, rank + 12), 4 * rank))

    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        wide = self.widest(max(ranks))
        held = 8 * sum(extents) * (4 * wide + 8 * max(ranks) + sum(ranks))
        return held + pooling.held_bytes(extents, wide)

    def states(self, wanted: Wanted) -> list[Iterate]:
        """Rank 1 has no local minimum, so needs no search."""
        return Start.states(self, wanted) if max(wanted.ranks) == 1 else super().states(wanted)

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        loose = [Positive(NonNegative(), pooling.LEAST)] * len(wide.extents)
        width = self.widest(max(ranks))
        with task_setting(1):
            search = _MergerSearch(wide._replace(constraints=loose), width, self.rng, progress)
            found = search.models(ranks)
        return (found.pop(0) for _ in ranks)

    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        return _state(list(map(started, problem.constraints, matrices)))


def _total(matrices: Matrices) -> float:
    return np.prod([matrix.sum(axis=0) for matrix in matrices], axis=0).sum()


def _state(matrices: Matrices) -> Iterate:
    return Iterate(list(map(as_factor, matrices)), matrices[0].shape[1])


class _Costed(NamedTuple):
    cost: float
    matrices: Matrices


class _MergerSearch(NamedTuple):
    problem: Problem
    width: int
    rng: np.random.Generator
    progress: Progress

    def models(self, ranks: Sequence[int]) -> list[Matrices]:
        """In a further round, the wide model grows from the best one."""
        is_cheap = self.problem.n_entries * self.width < _CHEAP_READ
        n_sweeps = _ROUND_SWEEPS if is_cheap else _WIDE_SWEEPS
        drawn = [
            [self.problem.drawn(self.rng.random, (n, self.width)) for n in self.problem.extents]
        ]
        counting = self._counting()
        (wide,) = counting._swept(drawn, n_sweeps)
        found = self._narrowed(wide.matrices, ranks, None)
        if len(ranks) > 1 or not is_cheap:
            return found
        (best,) = self._swept(found, _ROUND_SWEEPS // 2)
        failures = 0
        for _ in range(_ROUNDS - 1):
            (wide,) = counting._swept([self._widened(best.matrices)], n_sweeps)
            found = self._narrowed(wide.matrices, ranks, best.matrices)
            before, (trial,) = best.cost, self._swept(found, _ROUND_SWEEPS // 2)
            best = trial if trial.cost < before else best
            failures = 0 if trial.cost < (1 - _GAIN) * before else failures + 1
            if failures > ranks[0] // _PER_CHANCE:
                break
        return [best.matrices]

    def _counting(self) -> "_MergerSearch":
        """Wide models take 0/1 cells as counts. Or spare components would settle on 1s and grow
        without bound, and a merger, which goes by size, would keep those."""
        loss = self.problem.loss
        assert isinstance(loss, Majorised)
        return self._replace(problem=self.problem._replace(loss=loss.changed(binary=False)))

    def _widened(self, best: Matrices) -> Matrices:
        """Some spare components go to rows that the model explains worst, and the rest to splits.

        Such a row may have so few counts that no random component would ever settle on it.
        """
        problem, spare = self.problem, self.width - best[0].shape[1]
        if not isinstance(best[0], np.ndarray):  # in blocks, no process could hold the rows' sums
            return pooling.split(best, spare, self.rng)
        loss = problem.loss
        assert isinstance(loss, Majorised)
        model, shares = Kruskal.of_loop(best, loss.norm), pooling.shares_of(best)
        counts, odds = [own.sum(axis=1) for own in shares], []
        blame = np.zeros(len(model.weights))
        for axis, own in enumerate(counts):
            deviances = problem.run.reduce(BY_SLICE, model, loss.deviances, axis, len(own))
            blame += (deviances / np.where(own > 0, own, np.inf)) @ shares[axis]
            odds.append(np.maximum(deviances - own * deviances.sum(), 0) ** 2 * (own > 0))
        keys = np.concatenate(odds) / self.rng.exponential(size=sum(problem.extents))
        chosen = np.argsort(-keys)[: min(spare // 4, np.count_nonzero(keys > 0))]
        seeds = [np.tile(own[:, None], len(chosen)) for own in counts]
        firsts, total = np.cumsum([0, *problem.extents]), _total(best)
        for n, place in enumerate(chosen):
            axis = firsts.searchsorted(place, side="right") - 1
            seeds[axis][:, n] *= total * (np.arange(len(seeds[axis])) == place - firsts[axis])
        grown = pooling.split(best, spare - len(chosen), self.rng, np.maximum(blame, 0))
        return [np.hstack(pair) for pair in zip(grown, seeds, strict=True)]

    def _narrowed(
        self, wide: Matrices, ranks: Sequence[int], best: Matrices | None
    ) -> list[Matrices]:
        """For each rank, the search's model. Pooling may hide what a plain merger keeps."""
        wide = as_seen(self.problem, wide)
        shares, total = pooling.shares_of(wide), _total(wide)
        work, rivals = self.problem.n_entries * self.width, []
        table = pooling.PooledTable(shares)
        for rank in ranks:
            rivals.append(table.searched(rank, work, self.rng, best))
            if best is None:
                pools = pooling.mergers(shares, rank)
                rivals.append([own @ pools for own in shares])
        del shares, table
        rivals = [pooling.matrices_from(own, total) for own in rivals]
        if best is not None:
            return rivals
        raced = self._swept(rivals, _RACE_SWEEPS)
        pairs = zip(raced[::2], raced[1::2], strict=True)
        return [min(pair, key=lambda found: found.cost).matrices for pair in pairs]

    def _swept(self, models: list[Matrices], n_sweeps: int) -> list[_Costed]:
        """It empties ``models``."""
        problem, states = self.problem, list(map(_state, models))
        models.clear()
        stepper = Momentum(-1, problem.constraints, problem.run.layout.threads)
        als(problem, states, Stop(n_sweeps, 0), stepper, progress=self.progress)
        return [_Costed(s.cost, [f.matrix[:, : s.rank] for f in s.onward]) for s in states]
