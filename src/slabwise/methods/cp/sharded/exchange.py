"""One factor's update: rows go from blocks to parts, and sums from parts to blocks."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.blocks import BlockMatrix, BlockShelf, is_cut, write_block
from slabwise.engine.passes import Pass
from slabwise.kernels.rows import aligned
from slabwise.kernels.scatter import add_rows
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import Factor, overlap_of
from slabwise.methods.cp.loop import updated
from slabwise.methods.cp.objective import Objective, Read, Sweep
from slabwise.methods.cp.sharded.parts import DataPart, read_part, routes_of
from slabwise.store.chunks import ChunkedArray
from slabwise.store.location import Location
from slabwise.store.packets import read_packet, write_packet


class Post(NamedTuple):
    """A ``folder`` of packets that is used sweep after sweep, and the ``stamp`` of one use."""

    place: Location
    folder: str
    stamp: str

    def put(self, axis: int, block: int, part: int, rows: np.ndarray) -> None:
        write_packet(self.place, f"{self.folder}/{axis}-{block}/{part}", rows, stamp=self.stamp)

    def get(self, axis: int, block: int, part: int) -> np.ndarray:
        return read_packet(self.place, f"{self.folder}/{axis}-{block}/{part}", self.stamp)[0]


class Sent(NamedTuple):
    """Where the parts are, and by axis the ``rank`` columns that they were sent."""

    place: Location
    posts: dict[int, Post]
    rank: int

    def rows(self, part: DataPart, axis: int, width: int) -> np.ndarray:
        """In the kernels' layout. They are zero if none were sent."""
        matrix = aligned((part.extents[axis], width))
        for block, rows in part.places(axis) if axis in self.posts else ():
            matrix[rows, : self.rank] = self.posts[axis].get(axis, block, part.number)
        return matrix


class SummedRead(NamedTuple):
    """What the tasks of one read and its updates share."""

    sent: Sent
    factors: list[Any]
    objective: Objective
    sums: Post


class Exchange:
    """The parts at ``place``, and the rows that they were last sent.

    ``unobserved`` has the rows with no observed cell, for each axis that has been solved.
    """

    def __init__(
        self, shelf: BlockShelf, place: Location, n_parts: int, count_read: Callable[[], None]
    ) -> None:
        self.shelf, self._place, self._count_read = shelf, place, count_read
        self._parts = range(n_parts)
        self._posts: dict[str, Post] = {}
        self.unobserved: dict[int, np.ndarray] = {}

    def summed(
        self, factors: Sequence[Factor], read: Read, objective: Objective, whole: Sweep
    ) -> tuple[SummedRead, Any]:
        """One ``read`` of each part by the sweep ``whole``. Gives its measure too."""
        unused = () if objective.loss.lags else read.targets
        matrices = {n: factor.matrix for n, factor in enumerate(factors) if n not in unused}
        sent = self._send(matrices, objective.columns.blocks[0].stop)
        turn = SummedRead(sent, list(factors), objective, self._post("sums", uuid.uuid4().hex))
        steps = (whole.fold, whole.sums, whole.measure)
        measure = self.shelf.each(sum_part, self._parts, turn, read, *steps)
        self._count_read()
        return turn, measure

    def solved(self, turn: SummedRead, axis: int, is_last: bool) -> Factor:
        """The new factor.

        After the last read of a sweep it has an overlap. Otherwise its rows are sent on at once.
        """
        old, objective = turn.factors[axis].matrix, turn.objective
        if is_cut(old) and not objective.constraints[axis].by_row:
            constraints = list(objective.constraints)
            constraints[axis] = constraints[axis].for_rows(old[:, : turn.sent.rank])
            turn = turn._replace(objective=objective._replace(constraints=constraints))
        new = self.shelf.new_array(*old.shape)
        onward = None if is_last else self._post(f"rows-{axis}", new.name)
        arguments = (turn, axis, new, onward, axis not in self.unobserved)
        tally, overlap, unseen = self.shelf.each(solve_block, old.starts, *arguments)
        if unseen:
            self.unobserved[axis] = np.concatenate(unseen)
        matrix: Any = self.shelf.matrix(new, tally)
        return Factor(matrix, tally.gram, overlap)

    def overlap(self, factors: Sequence[Any], objective: Objective, whole: Sweep) -> np.ndarray:
        """That of axis 0 with its sums."""
        turn, _ = self.summed(factors, Read((0,)), objective, whole)
        return self.shelf.each(overlap_block, factors[0].matrix.starts, turn)

    def reduced(self, a_pass: Pass, model: Kruskal, args: tuple) -> Any:
        """``a_pass`` over the parts, each with its own rows of the model."""
        sent = self._send(dict(enumerate(model.factors)), len(model.weights))
        self._count_read()
        arguments = (sent, model.weights, a_pass.fold, args)
        return self.shelf.each(fold_part, self._parts, *arguments, merge=a_pass.merge)

    def _send(self, matrices: dict[int, Any], rank: int) -> Sent:
        posts = {}
        for axis, matrix in matrices.items():
            post = self._posts.get(name := f"rows-{axis}")
            if post is None or post.stamp != matrix.token:
                post = self._post(name, matrix.token)
                self.shelf.each(send_block, matrix.starts, axis, matrix, rank, post)
            posts[axis] = post
        return Sent(self._place, posts, rank)

    def _post(self, name: str, stamp: str) -> Post:
        """A task that was given up may yet write, so after any such the folders are new ones."""
        before = self._posts.get(name)
        post = self._posts[name] = Post(self._place, f"{name}.{self.shelf.n_upsets()}", stamp)
        if before is not None and before.folder != post.folder:
            self._place.child(before.folder).remove()
        return post


def send_block(first: int, axis: int, matrix: BlockMatrix, rank: int, post: Post) -> None:
    _send(matrix.block(first)[:, :rank], first, axis, post)


def _send(rows: np.ndarray, first: int, axis: int, post: Post) -> None:
    rows = np.ascontiguousarray(rows)
    for part, wanted in routes_of(post.place, axis, first):
        post.put(axis, first, part, rows if len(wanted) == len(rows) else rows.take(wanted, axis=0))


def sum_part(
    number: int, turn: SummedRead, read: Read, fold: Any, sums_of: Any, measure: Any
) -> Any:
    """The loss's own read, of the part as if that were the tensor."""
    part = read_part(turn.sent.place, number, len(turn.factors))
    objective = turn.objective._replace(extents=part.extents)
    axes = enumerate(turn.factors)
    factors = objective.joined(
        [[f._replace(matrix=turn.sent.rows(part, axis, len(f.gram))) for axis, f in axes]]
    )
    partial = fold(iter([part.slab]), factors, read, objective, None)
    for axis in read.targets:
        sums = sums_of(partial, factors, read, axis, objective)
        for block, rows in part.places(axis):
            turn.sums.put(axis, block, number, sums[rows])
    return measure and measure(partial)


def fold_part(number: int, sent: Sent, weights: np.ndarray, fold: Any, args: tuple) -> Any:
    part = read_part(sent.place, number, len(sent.posts))
    rows = [sent.rows(part, axis, sent.rank) for axis in range(len(sent.posts))]
    return fold(iter([part.slab]), Kruskal(weights, rows), *args)


def _block_and_sums(first: int, turn: SummedRead, axis: int) -> tuple[Factor, np.ndarray]:
    factor, place = turn.factors[axis], turn.sent.place
    rows = np.require(factor.matrix.block(first), requirements="W")
    (own,) = turn.objective.joined([[factor._replace(matrix=rows)]])
    sums = np.zeros((len(rows), turn.objective.columns.width))
    for part, touched in routes_of(place, axis, first):
        share = turn.sums.get(axis, first, part)
        add_rows(sums, touched.astype(np.int64), np.ones(len(touched)), share)
    return own, sums


def overlap_block(first: int, turn: SummedRead) -> np.ndarray:
    own, sums = _block_and_sums(first, turn, 0)
    return overlap_of(sums, own.matrix)


def solve_block(
    first: int, turn: SummedRead, axis: int, new: ChunkedArray, onward: Post | None, listing: bool
) -> tuple:
    objective, factors = turn.objective, list(turn.factors)
    factors[axis], sums = _block_and_sums(first, turn, axis)
    solved = updated(sums, factors, axis, objective, last=not onward)
    unobserved = [first + objective.loss.unobserved(solved, objective.columns)] if listing else []
    rows = solved.matrix[:, : new.shape[1]]
    if onward:
        _send(rows[:, : turn.sent.rank], first, axis, onward)
    return write_block(new, first, rows), solved.overlap, unobserved
