"""Distances between all pairs of clouds, a tile of pairs at a time, over every device."""

import contextlib
import functools
import hashlib
import io
import math
import time
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax.kernels import ordering
from mlpcm_jax.ops import cpu, shapes
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer
from mlpcm_jax.ops.transport import emd
from mlpcm_jax.runtime import devices, limits
from mlpcm_jax.runtime.checks import require, whole_number
from mlpcm_jax.runtime.devices import cores
from mlpcm_jax.runtime.storage import write_bytes
from mlpcm_jax.runtime.terminal import console, progress_bar

Distance = Literal["cd", "lion", "pointflow", "exact"]

_DEFINITIONS = 1  # Part of every cache key: raise it when a distance's values change.
_MOST_REMEMBERED = 16
_SECONDS_WORTH_ANNOUNCING = 10
_remembered: OrderedDict[str, np.ndarray] = OrderedDict()


@functools.partial(jax.jit, static_argnums=(3, 4))
def _tile(rows: Array, columns: Array, pairs: Array, distance: Distance, tree_sizes: tuple[int, int] | None) -> Array:
    """(R, N, 3), (C, M, 3), (P, 2) -> (P,). With `tree_sizes`, N and M, the clouds are given as their trees."""
    if tree_sizes:
        on_one_device = functools.partial(cpu.module("chamfer.cpu").between_trees, sizes=tree_sizes)
        mesh, split, whole = devices.mesh(), devices.batch_sharded().spec, devices.replicated().spec
        over_pairs = jax.shard_map(
            on_one_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False
        )
        return over_pairs(rows, columns, pairs)
    a, b = rows[pairs[:, 0]], columns[pairs[:, 1]]
    return scoring_chamfer(a, b) if distance == "cd" else emd(a, b, distance)


@jax.jit
def _trees(clouds: Array) -> Array:
    """A CPU builds each cloud's tree once, for all its pairs."""
    return cpu.module("native.building").build(clouds)


@jax.jit
def _in_spatial_order(clouds: Array) -> Array:
    """An accelerator sorts each cloud once, for all its pairs."""
    return ordering.rows(clouds, ordering.spatial_order(clouds))


class Matrix:
    """The distances from each of `rows` (R, N, 3) to each of `columns` (C, M, 3), or to each other if that is None.

    A matrix to `keep` is computed once a process, and once for good if a `cache` folder is given.
    """

    def __init__(
        self,
        rows: np.ndarray,
        columns: np.ndarray | None,
        distance: Distance,
        keep: bool = False,
        cache: Path | None = None,
    ) -> None:
        self.distance, self._sets = distance, (rows, rows if columns is None else columns)
        # The approximate EMDs depend on the order of their arguments.
        self._mirrored = columns is None and distance in ("cd", "exact")
        wanted = np.ones((len(rows), len(self._sets[1])), bool)
        self._wanted = np.triu(wanted, 1) if self._mirrored else wanted
        self._name, self._file, self.values = None, None, None
        if keep:
            digest = hashlib.sha256(repr((_DEFINITIONS, distance, [clouds.shape for clouds in self._sets])).encode())
            for clouds in self._sets:
                digest.update(np.ascontiguousarray(clouds).data)
            self._name = digest.hexdigest()
            # Hosts must agree on what is left to compute, and their disks may differ.
            self._file = cache / f"{self._name}.npz" if cache and jax.process_count() == 1 else None
            self.values = _remembered.get(self._name)
            if self.values is None and self._file:
                with (
                    contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
                    np.load(self._file) as file,
                ):
                    self.values, self._file = file["values"], None  # An NPZ file has a checksum.

    @property
    def pending(self) -> int:
        return int(self._wanted.sum()) if self.values is None else 0

    @functools.cached_property
    def _tile_size(self) -> int:
        """Pairs a call: few enough to bound memory and keep progress live, and enough to fill the devices."""
        points = max(clouds.shape[1] for clouds in self._sets)
        if self.distance == "exact":
            each = min(256, cores() * math.ceil(2**22 / points**2))
        elif jax.default_backend() == "cpu":
            each = cores() * min(128, math.ceil(2**18 / points if self.distance == "cd" else 2**25 / points**2))
        else:
            each = math.ceil(2**23 / max(points, 1024))
        return min(each, math.ceil(self._wanted.size / jax.device_count())) * jax.device_count()

    @functools.cached_property
    def _run(self) -> Callable[[np.ndarray], Array]:
        (rows, columns), sizes = self._sets, None
        if self.distance == "cd" and cpu.runs("native.building", "chamfer.cpu"):
            rows, columns, sizes = (
                np.asarray(_trees(rows)),
                np.asarray(_trees(columns)),
                (rows.shape[1], columns.shape[1]),
            )
        elif self.distance == "cd":
            rows, columns = (np.asarray(_in_spatial_order(clouds)) for clouds in self._sets)
        rows, columns = devices.replicate((rows, columns))

        def run(pairs: np.ndarray) -> Array:
            return _tile(rows, columns, devices.split(np.resize(pairs, (self._tile_size, 2))), self.distance, sizes)

        return run

    def seconds_a_pair(self) -> float:
        pairs = np.argwhere(self._wanted)[: self._tile_size].astype(np.int32)
        self._run(pairs).block_until_ready()
        start = time.perf_counter()
        self._run(pairs).block_until_ready()
        return (time.perf_counter() - start) / self._tile_size

    def compute(self, advance: Callable[[int], None]) -> np.ndarray:
        if self.values is None:
            values, pairs = np.zeros(self._wanted.shape), np.argwhere(self._wanted).astype(np.int32)
            tiles = [pairs[first : first + self._tile_size] for first in range(0, len(pairs), self._tile_size)]
            started = map(self._run, tiles)
            ahead: Any = next(started, None)
            for tile in tiles:  # The next tile is queued before this one is waited for.
                result, ahead = ahead, next(started, None)
                values[tile[:, 0], tile[:, 1]] = devices.fetch(result)[: len(tile)]
                advance(len(tile))
            self.values = values + values.T if self._mirrored else values
        if self._name:
            _remembered[self._name] = self.values
            if len(_remembered) > _MOST_REMEMBERED:
                _remembered.popitem(last=False)
        if self._file:
            np.savez(content := io.BytesIO(), values=self.values)
            with contextlib.suppress(OSError):
                write_bytes(self._file, content.getvalue())
        return self.values


def compute(matrices: Sequence[Matrix], progress: bool) -> list[np.ndarray]:
    """The values of `matrices`. With `progress`, a long run first says how long it will take."""
    seconds, rates = 0.0, {}
    for matrix in matrices if progress else ():
        if matrix.pending:
            if matrix.distance not in rates:
                rates[matrix.distance] = matrix.seconds_a_pair()
            seconds += matrix.pending * rates[matrix.distance]
    pending = {
        matrix.distance: sum(m.pending for m in matrices if m.distance == matrix.distance) for matrix in matrices
    }
    long = seconds > _SECONDS_WORTH_ANNOUNCING and devices.is_main()
    if long:
        parts = [
            f"{pending[name]:,} pairs under {name}: {timedelta(seconds=round(pending[name] * rate))}"
            for name, rate in rates.items()
        ]
        console.print(f"This will take about {timedelta(seconds=round(seconds))} ({'; '.join(parts)})")
    with progress_bar(shown=long) as bar:
        tasks = {name: bar.add_task(name, total=total) for name, total in pending.items()}
        return [matrix.compute(functools.partial(bar.advance, tasks[matrix.distance])) for matrix in matrices]


def pairwise(
    a: ArrayLike, b: ArrayLike | None = None, distance: Distance = "cd", *, progress: bool = True
) -> np.ndarray:
    """(R, N, 3), (C, M, 3) -> (R, C), where [i, j] is the distance from a[i] to b[j]. Without `b`, within `a`."""
    require(distance in get_args(Distance), f"distance must be one of {get_args(Distance)}, not {distance!r}")
    sets = {"a": np.asarray(a)} | ({} if b is None else {"b": np.asarray(b)})
    for name, clouds in sets.items():
        require(clouds.ndim == 3 and clouds.size > 0, f"{name} must have shape (count, N, 3), not {clouds.shape}")
        whole_number(f"the number of clouds in {name}", len(clouds), 1, limits.SCORED_SHAPES)
        require(np.isfinite(clouds).all(), f"{name} has points that are not finite")
    # As one cloud each, the sets share an origin.
    flat = shapes.clouds(**{name: clouds.reshape(-1, clouds.shape[2]) for name, clouds in sets.items()})
    rows, *columns = (np.asarray(x).reshape(clouds.shape) for x, clouds in zip(flat, sets.values(), strict=True))
    return compute([Matrix(rows, columns[0] if columns else None, distance)], progress)[0]
