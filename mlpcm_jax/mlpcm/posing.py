"""Finds the pose, size and place in which a model explains a cloud best.

The model's own coarse clouds, each blurred into a density, make a mixture. A pose's score is the likelihood of the
posed points under it. For a whole shape, the VAE then judges the best few.
Work is done in an upright frame, whose Y is up and whose X is the front.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from mlpcm_jax import ops
from mlpcm_jax.geometry.axes import DIRECTIONS, about_y, basis, direction
from mlpcm_jax.geometry.frames import Frame, Pose
from mlpcm_jax.geometry.orientation import Grid, turn_to_mirror
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.runtime.checks import require

_SIDE = 28  # Cells.
_BLUR = 0.6  # Cells.
_ELSEWHERE = 0.02  # The fraction of a density that is spread over the whole grid.
_INDEPENDENT = 12  # How many points' worth of evidence a cloud is, in choosing among the model's shapes.
_HEADINGS = 24
_FIRST_POINTS = 128  # With which every pose is scored.
_POINTS = 512  # With which the best are refined.
_REFINED = 6
_JACOBIAN = 2.6  # The power of a part's size: 2 for a surface, and more as the densities are blurred into a volume.
_PART_SIZES = (1.0, 0.8, 0.6)  # Of the largest size at which a part fits in a shape's box.
# Scores are log-likelihoods of a point. These favour the poses that files usually have.
_SQUARE = 0.015  # For a heading along an axis.
_USUAL_UP = 0.1  # For +Y or +Z.
# For the model's own pose, units and place: of a whole, which scores up to 0.4 more by shrinking a tenth, and of a
# part, which fits many.
_AS_GIVEN = (0.5, 0.8)
_ONLY_MOVED = 0.4  # For a part in the model's pose and units, at another place.
_NEARLY_SQUARE = 0.04  # Radians from an axis, within which a heading is taken to be along it.
_MISFIT_WEIGHT = 0.5  # Of the log of the misfit, in choosing among the finalists.
_MOST_MISFIT = 4.0
_FARTHEST = 8.0  # From the nearest of the model's shapes, in units of their own such distance.
_LEAST_GAP = 0.06  # That unit's floor, or a model of few or alike shapes would refuse all others of their kind.
_COMPARED = 32  # Of those shapes, which set that unit.
_UNEXPLAINED = 1.0  # Without a misfit: how far a score may lie below that of the model's own less typical shapes.


class _Guesses(NamedTuple):
    """Rows of ways to pose a centred cloud: `points @ basis @ about_y(heading) * size + shift`."""

    up: np.ndarray
    """(G,) into `DIRECTIONS`."""
    values: np.ndarray
    """(G, 5): the heading, the log of the size, and the shift."""

    def rotations(self) -> np.ndarray:
        return np.stack([basis(direction(name)) for name in DIRECTIONS])[self.up] @ about_y(self.values[:, 0])

    def posed(self, points: np.ndarray) -> np.ndarray:
        matrices = self.rotations() * np.exp(self.values[:, 1, None, None])
        return points @ matrices.astype(np.float32) + self.values[:, None, 2:].astype(np.float32)

    def followed_by(self, other: "_Guesses") -> "_Guesses":
        return _Guesses(np.append(self.up, other.up), np.vstack([self.values, other.values]))

    def rows(self, index: np.ndarray) -> "_Guesses":
        return _Guesses(self.up[index], self.values[index])


def _box(clouds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(C, N, 3) -> the centres and sides (C, 3), without the few farthest points."""
    ordered, strays = np.sort(clouds.swapaxes(1, 2)), clouds.shape[1] // 250
    low, high = ordered[..., strays], ordered[..., -1 - strays]
    return (low + high) / 2, np.maximum(high - low, 1e-6)


class Poser:
    def __init__(
        self,
        shapes: np.ndarray,
        labels: np.ndarray,
        upright: np.ndarray,
        misfit: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        """`shapes` (S, N, 3) are the model's, normalised, and `upright` (3, 3) is what stands them up.

        `misfit` says for normalised clouds (C, N, 3) how many times worse than its own the model encodes each.
        """
        self._misfit = misfit
        self._upright, self._labels, shapes = upright, labels, shapes @ upright
        self._centres, self._sides = _box(shapes)
        self._grid = Grid(_SIDE, 1.15 * np.quantile(np.abs(shapes).max((1, 2)), 0.9))
        densities = self._grid.densities(shapes, _BLUR) * _SIDE**3
        self._logs = np.ascontiguousarray(np.log(densities + np.float32(_ELSEWHERE)).T)
        own = self._grid.weights(shapes[:, :: max(1, shapes.shape[1] // _FIRST_POINTS)]) @ self._logs
        others = np.where(np.eye(len(own), dtype=bool), -np.inf, own)
        self._floor = np.quantile(logsumexp(_INDEPENDENT * others, 1) / _INDEPENDENT, 0.1) - _UNEXPLAINED
        self._sparse = shapes[:, :: max(1, shapes.shape[1] // (2 * _FIRST_POINTS))].astype(np.float32)
        gaps = [np.sort(self._distances(shape))[1] for shape in self._sparse[:_COMPARED]]
        self._usual_gap = max(float(np.median(gaps)), _LEAST_GAP)

    def _distances(self, cloud: np.ndarray) -> np.ndarray:
        """(P, 3) -> (S,): the Chamfer distance to each of the model's shapes."""
        return np.asarray(ops.chamfer(cloud[: self._sparse.shape[1]], self._sparse))

    def _fits(self, points: np.ndarray, guesses: _Guesses, among: np.ndarray, smooth: bool = True) -> np.ndarray:
        """(G, S): the mean log-likelihood under each of the model's shapes, or -inf for those not `among` (S,)."""
        return np.where(among, self._grid.weights(guesses.posed(points), smooth) @ self._logs, -np.inf)

    def _scores(
        self, points: np.ndarray, guesses: _Guesses, among: np.ndarray, partial: bool, smooth: bool = True
    ) -> np.ndarray:
        scores = logsumexp(_INDEPENDENT * self._fits(points, guesses, among, smooth), 1) / _INDEPENDENT
        # A part could shrink into any dense spot, were it not for the Jacobian.
        return scores + _JACOBIAN * guesses.values[:, 1] * partial + _USUAL_UP * np.isin(guesses.up, (2, 4))

    def _placed(self, points: np.ndarray, up: np.ndarray, headings: np.ndarray, like: np.ndarray) -> _Guesses:
        """A whole shape gets the centre and diagonal of the box of the model's shapes, weighted by `like` (..., S)."""
        guesses = _Guesses(up, np.column_stack([headings, np.zeros((len(up), 4))]))
        centres, sides = _box(guesses.posed(points))
        sizes = like @ np.linalg.norm(self._sides, axis=1) / np.linalg.norm(sides, axis=1)
        return _Guesses(up, np.column_stack([headings, np.log(sizes), like @ self._centres - sizes[:, None] * centres]))

    def _placed_in_parts(self, points: np.ndarray, whole: _Guesses, like: np.ndarray) -> _Guesses:
        """Each pose at several sizes, and against each side of the box that leaves it room."""
        (_, sides), centre, room = _box(whole.posed(points)), like @ self._centres, like @ self._sides
        rows = []
        for up, (heading, size, *shift), own in zip(whole.up, whole.values, sides, strict=True):
            for factor in np.multiply(_PART_SIZES, min(1, 1.15 * (room / own).min())):
                gaps = [
                    (-gap, 0, gap) if gap > 0.1 * side else (0,)
                    for gap, side in zip((room - factor * own) / 2, room, strict=True)
                ]
                middle = centre + factor * (shift - centre)
                rows += [[up, heading, size + np.log(factor), *(middle + gap)] for gap in itertools.product(*gaps)]
        return _Guesses(np.array(rows)[:, 0].astype(int), np.array(rows)[:, 1:])

    def _climbed(self, points: np.ndarray, guesses: _Guesses, among: np.ndarray, steps: np.ndarray) -> _Guesses:
        """A pattern search, whose first `steps` (5,) are 0 for what is fixed."""
        moves, partial = np.diag(steps)[steps > 0], bool(steps[2])
        if not len(moves):
            return guesses
        moves, values = np.vstack([0 * steps, moves, -moves]), guesses.values
        lengths, rows = np.ones((len(values), 1, 1)), np.arange(len(values))
        for _ in range(20 if partial else 6):
            tried = values[:, None] + lengths * moves
            flat = _Guesses(np.repeat(guesses.up, len(moves)), tried.reshape(-1, 5))
            best = self._scores(points, flat, among, partial).reshape(len(values), -1).argmax(1)
            values, lengths = tried[rows, best], lengths * np.where(best == 0, 0.5, 1)[:, None, None]
        return _Guesses(guesses.up, values)

    def _turns(self, up: str | None, front: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The up directions and the headings to try."""
        ups = [i for i, name in enumerate(DIRECTIONS) if up is None or direction(name) @ direction(up, "up") > 0]
        pairs = list(itertools.product(ups, np.arange(_HEADINGS) * 2 * np.pi / _HEADINGS))
        if front is not None:
            fronts = {i: direction(front, "front") @ basis(direction(DIRECTIONS[i])) for i in ups}
            pairs = [(i, -np.arctan2(z, x)) for i, (x, y, z) in fronts.items() if abs(y) < 0.5]
            require(pairs, "up and front must be different axes")
        return np.array([i for i, _ in pairs]), np.array([heading for _, heading in pairs])

    def _finalists(
        self, dense: np.ndarray, among: np.ndarray, partial: bool, up: str | None, front: str | None
    ) -> _Guesses:
        """The best few poses, refined, and then the same with their headings along an axis."""
        points, like = dense[: _POINTS // (1 + partial)], among / among.sum()
        guesses = self._placed(points, *self._turns(up, front), like)
        guesses = self._placed_in_parts(points, guesses, like) if partial else guesses
        order = np.argsort(-self._scores(points[:_FIRST_POINTS], guesses, among, partial, smooth=not partial))
        # Only the best placing of each turn goes on, so that the few that are refined differ.
        distinct = np.unique(np.column_stack([guesses.up, guesses.values[:, 0]])[order], axis=0, return_index=True)[1]
        guesses = guesses.rows(order[np.sort(distinct)[: _REFINED * (1 + partial)]])
        steps = np.array([0.1 * (front is None), *np.multiply(partial, [0.08, 0.15, 0.15, 0.15])])
        guesses = self._climbed(points, guesses, among, steps)
        if not partial and front is None:
            guesses.values[:, 0] += [turn_to_mirror(cloud) for cloud in guesses.posed(dense)]
        square = np.column_stack([np.round(guesses.values[:, 0] / (np.pi / 2)) * np.pi / 2, guesses.values[:, 1:]])
        free = np.where(np.abs(square - guesses.values)[:, :1] < _NEARLY_SQUARE, square, guesses.values)
        guesses = _Guesses(np.tile(guesses.up, 2), np.vstack([free, square]))
        if partial:
            return guesses
        like = softmax(_INDEPENDENT * self._fits(points, guesses, among), 1)
        return self._placed(dense, guesses.up, guesses.values[:, 0], like)

    def find(
        self, cloud: np.ndarray, given: Frame, partial: bool, up: str | None, front: str | None, label: str | None
    ) -> Pose:
        """`given` is the frame that `cloud` (N, 3) has if it is in the model's units already."""
        some = np.random.default_rng(0).permutation(downsample(cloud, min(len(cloud), 4 * _POINTS))).astype(float)
        middle = some.mean(0)
        spread = (some - middle).std() or 1.0
        dense = ((some - middle) / spread).astype(np.float32)
        among = self._labels == label if label else np.ones(len(self._labels), bool)
        guesses = self._finalists(dense, among, partial, up, front)
        bonus = np.repeat([0, _SQUARE], len(guesses.up) // 2)
        if own := self._as_given(given, middle, spread, up, front):
            if partial:  # A scanner may have the model's units and axes, and its own origin.
                moved = self._climbed(dense[:_POINTS], own, among, np.array([0, 0, 0.2, 0.2, 0.2]))
                guesses, bonus = guesses.followed_by(moved), np.append(bonus, _ONLY_MOVED)
            guesses, bonus = guesses.followed_by(own), np.append(bonus, _AS_GIVEN[partial])

        fits = self._fits(dense[:_POINTS], guesses, among)
        scores = self._scores(dense[:_POINTS], guesses, among, partial) + bonus
        explained = logsumexp(_INDEPENDENT * fits, 1) / _INDEPENDENT > self._floor
        if self._misfit and not partial:
            misfits = self._misfit(guesses.posed(dense) @ self._upright.T)
            scores, explained = scores - _MISFIT_WEIGHT * np.log(misfits), misfits < _MOST_MISFIT
        best = scores.argmax()
        # A bare plane lies on a chair's seat, and a VAE of many classes encodes it well, but it lacks the rest.
        near = partial or self._distances(guesses.posed(dense)[best]).min() < _FARTHEST * self._usual_gap
        require(
            (explained[best] and near) or (up and front),
            f"in no pose is it like the model's {label or 'own'} shapes. Use a model of its kind, "
            "or name both up and front to edit it all the same",
        )
        like, rotation, (_, size, *shift) = (
            softmax(_INDEPENDENT * fits[best]),
            guesses.rotations()[best].round(12),
            guesses.values[best],
        )
        scale = spread / np.exp(size)
        frame = Frame((middle - scale * (shift @ rotation.T))[None], np.array([[scale]]))
        found = max(sorted(set(self._labels)), key=lambda name: like[self._labels == name].sum())
        return Pose(
            given if own and best == len(scores) - 1 else frame,
            rotation @ self._upright.T,
            str(found) or None,
            DIRECTIONS[guesses.up[best]],
            rotation[:, 0],
        )

    def _as_given(
        self, given: Frame, middle: np.ndarray, spread: float, up: str | None, front: str | None
    ) -> _Guesses | None:
        """The guess that the cloud is in the model's frame, unless the user says otherwise or it lies off the grid."""
        own_front, own_up, _ = self._upright.T
        shift, size = (middle - given.centre[0]) / given.scale.item(), spread / given.scale.item()
        agrees = all(name is None or direction(name) @ own > 0 for name, own in ((up, own_up), (front, own_front)))
        if not (agrees and np.abs(shift).max() < self._grid.reach and 0.02 < size / self._grid.reach < 1):
            return None
        x, _, z = own_front @ basis(own_up)
        index = [direction(name) @ own_up > 0 for name in DIRECTIONS].index(True)
        return _Guesses(np.array([index]), np.array([[-np.arctan2(z, x), np.log(size), *(shift @ self._upright)]]))
