"""What `mlpcm estimate` compiles, and what it reports of each."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mlpcm_jax import ops, presets
from mlpcm_jax.cli.benchmark import h100
from mlpcm_jax.cli.estimate import costs, machine_code
from mlpcm_jax.kernels import gpu_walk, ordering
from mlpcm_jax.kernels.gpu_lanes import LANES
from mlpcm_jax.mlpcm.sampling import generate
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer
from mlpcm_jax.ops.transport import emd
from mlpcm_jax.runs import recipe_of
from mlpcm_jax.runtime import cards, launches
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.training import estimate

_COUNTED = 8  # Clouds of a batch whose visits are counted.
_SCORED_AT_ONCE = 4096  # Pairs, as `metrics.pairwise` takes them.


class Case(NamedTuple):
    name: str
    operation: Callable[..., Any]
    """Takes clouds and `implementation`."""
    batch: int
    clouds: tuple[np.ndarray, ...]
    """Each (a few, N, 3): those that are counted."""
    factor: float = 1
    """Takes the time of a call to that of the row."""


def _gradient(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *clouds, **options: jax.value_and_grad(lambda xs: operation(*xs, **options).sum())(clouds)


def _knn(k: int) -> Callable[..., Any]:
    return functools.partial(ops.knn, k=k)


def every_kernel() -> Iterator[Case]:
    """At sizes that divide nothing, and on both sides of each limit."""

    def case(name: str, operation: Callable[..., Any], *sizes: int) -> Case:
        return Case(
            f"{name}, 3 × {' in '.join(map(str, sizes))}", operation, 3, tuple(np.empty((1, n, 3)) for n in sizes)
        )

    def voxelize(cloud: Any, channels: int, **options: Any) -> Any:
        return ops.voxelize(cloud, cloud[..., :1] + np.zeros(channels, np.float32), 9, **options)

    for size in (1, 1999, 4096, 4097, 200_001):
        yield case("FPS", functools.partial(ops.farthest_point_sample, count=min(size, 777)), size)
    for k, size in ((1, 1), (3, 77), (8, 4099), (13, 77), (32, 600_001), (100, 777)):
        yield case(f"kNN, k = {k}", _knn(k), min(size, 131), size)
    yield case("Chamfer for scoring", scoring_chamfer, 131, 4099)
    for kind in ("lion", "pointflow"):
        yield case(f"EMD ({kind}) and gradient", _gradient(functools.partial(emd, kind=kind)), 77, 77)
    for channels in (5, 260):
        yield case(f"Voxelise {channels} channels", functools.partial(voxelize, channels=channels), 777)


def timed_cases(shapes: np.ndarray, sweep: np.ndarray | None) -> Iterator[Case]:
    """The benchmark's rows, from `shapes` (at least 2, 2048, 3), and searches in a `sweep` (N, 3)."""
    half = min(_COUNTED, len(shapes) // 2)
    a, b = shapes[:half], shapes[half : 2 * half]
    centres = np.asarray(ops.gather(a, ops.farthest_point_sample(a, 1024)))
    ordered = tuple(np.asarray(jax.jit(lambda x: ordering.rows(x, ordering.spatial_order(x)))(x)) for x in (a, b))
    yield Case("kNN, k = 32, 128 × 1024 in 2048", _knn(32), 128, (centres, a))
    yield Case("kNN, k = 32, 1 × 1024 in 2048", _knn(32), 1, (centres[:1], a[:1]))
    yield Case("kNN, k = 3, 128 × 2048 in 1024", _knn(3), 128, (a, centres))
    yield Case("Chamfer, 128 × 2048", ops.chamfer, 128, (a, b))
    yield Case("Chamfer and gradient, 128 × 2048", _gradient(ops.chamfer), 128, (a, b))
    yield Case("All-pairs CD, 1000 pairs × 2048", scoring_chamfer, _SCORED_AT_ONCE, ordered, 1000 / _SCORED_AT_ONCE)
    yield Case("All-pairs EMD, 1000 pairs × 2048", emd, _SCORED_AT_ONCE, (a, b), 1000 / _SCORED_AT_ONCE)
    if sweep is not None:
        count = min(100_000, len(sweep) // 2)
        one, other = np.random.default_rng(0).permutation(sweep)[: 2 * count].reshape(2, 1, count, 3)
        yield Case(f"kNN, k = 16, 1 × {count} in {count}", _knn(16), 1, (one, one))
        yield Case(f"Chamfer, 1 × {count}", ops.chamfer, 1, (one, other))


def _compiled(card: str, case: Case) -> tuple[Any, list[machine_code.Kernel]]:
    with cards.rehearsing(card) as mesh, machine_code.collecting() as kernels:
        place = jax.NamedSharding(mesh, jax.P())
        shapes = [jax.ShapeDtypeStruct((case.batch, *x.shape[1:]), np.float32, sharding=place) for x in case.clouds]
        try:
            program = jax.jit(functools.partial(case.operation, implementation="pallas")).lower(*shapes).compile()
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(f"{card} refuses {case.name}: {' '.join(str(error).split())[:300]}") from None
    if spilled := sum(kernel.spilled_bytes for kernel in kernels):
        raise ValueError(f"on {card}, {case.name} spills {spilled} bytes of registers")
    return program, kernels


def kernel_lines(card: str) -> Iterator[str]:
    for case in every_kernel():
        for kernel in _compiled(card, case)[1]:
            loop = kernel.inner_loop()
            common = ", ".join(f"{count} {name}" for name, count in loop.most_common(4))
            yield f"{case.name:44}{kernel.registers:4} registers, {loop.total():5} in the inner loop: {common}"


def time_lines(shapes: np.ndarray, sweep: np.ndarray | None) -> Iterator[str]:
    by_results: dict[int, machine_code.Kernel] = {}
    for case in timed_cases(shapes, sweep):
        program, kernels = _compiled("H100", case)
        by_results |= {kernel.stores: kernel for kernel in kernels}
        with gpu_walk.counting() as visits:
            # XLA's CPU compiler takes a minute to fuse a sorting network.
            simulated = functools.partial(case.operation, implementation="interpret_gpu")
            jax.jit(simulated, compiler_options={"xla_disable_hlo_passes": "fusion"})(*case.clouds)
        repeats, launched = case.batch / len(case.clouds[0]), launches.launches(program)
        walking = case.factor * sum(costs.walk_milliseconds(by_results[x.results], x, repeats) for x in visits)
        around = case.factor * sum(costs.xla_milliseconds(launch) for launch in launched if not launch.is_mosaic)
        visited = sum(int(x.leaves.sum()) for x in visits) * gpu_walk.LEAF * LANES / sum(x.pairs for x in visits)
        target = f"; target {h100.FIGURES[case.name].target:g}" if case.name in h100.FIGURES else ""
        yield (
            f"{case.name:44}{walking + around:7.3g} ms, of which {around:.2g} in sorting and other XLA; "
            f"{launches.count(program)} launches; visits {visited:.1%} of the pairs{target}"
        )


def model_lines(card: str, preset: str) -> Iterator[str]:
    config = presets.load(preset)
    require("vae" in config, f"{preset} is not a config of MLPCM")
    config.vae.batch = min(config.vae.batch, 32)  # As in the peer's figure.
    recipe = recipe_of(config)
    with cards.rehearsing(card) as mesh:
        place = jax.NamedSharding(mesh, jax.P())
        arguments = recipe.parameter_shapes(), np.zeros(2, np.uint32), np.zeros(1, np.int32)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments)
        sampler = generate.lower(recipe.config.model, *shapes, "consistency", 4).compile()
        yield f"one shape in 4 steps: {launches.count(sampler):,} launches"
        yield from estimate.describe_stages([], recipe.stages(), mesh)
