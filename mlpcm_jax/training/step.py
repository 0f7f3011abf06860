"""The state and the one compiled update that every stage shares."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.ops import fusion
from mlpcm_jax.training.config import StageConfig
from mlpcm_jax.training.muon import is_hidden_matrix, muon
from mlpcm_jax.training.packing import VECTORS, Packed, unpacked
from mlpcm_jax.training.stage import Inputs, Metrics, Stage


class State(NamedTuple):
    """Each network in it is `Packed`."""

    step: Array
    params: Weights
    optimizer: Any
    average: Weights
    """The evaluation EMA, which is what a stage exports."""
    target: Weights
    """The target network, if the stage has one."""
    skipped: Array
    """How many steps so far had a loss or gradient that was not finite."""
    skipped_in_a_row: Array


def learning_rate(settings: StageConfig, step: Array) -> Array:
    """A linear warm-up, a plateau, and a linear fall over the last `decay_share` of the steps."""
    rising = (step + 1) / (settings.warmup + 1)
    falling = (settings.steps - step) / max(1, settings.decay_share * settings.steps)
    return settings.learning_rate * jnp.minimum(jnp.minimum(rising, falling), 1)


def _direction(stage: Stage) -> optax.GradientTransformation:
    """The update at a learning rate of 1."""
    settings, direction = stage.settings, optax.adam(1.0, b2=0.99)
    if settings.optimizer == "muon":  # `consistent_rms` sizes its updates like Adam's, so one rate serves both.
        direction = muon(stage.config.model.implementation, beta=0.9, adam_b2=0.99, consistent_rms=0.3)
    return optax.chain(optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity(), direction)


def _key(stage: Stage, purpose: int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(stage.config.seed), sum(stage.name.encode())), purpose)


@functools.partial(jax.jit, static_argnums=0)
def initial_state(stage: Stage, frozen: Weights, points: Array, start: Weights | None = None) -> State:
    """A network that `start` has begins from there."""
    params = {name: (start or {}).get(name, new) for name, new in stage.init(frozen, points, _key(stage, 0)).items()}
    stacks = is_hidden_matrix if stage.settings.optimizer == "muon" else lambda shape: False
    params, zero = {name: Packed.of(network, stacks) for name, network in params.items()}, jnp.zeros((), jnp.int32)
    target = {} if stage.target_ema is None else params
    return State(zero, params, _direction(stage).init(params), params, target, zero, zero)


def _loss_and_gradient(stage: Stage, state: State, frozen: Weights, batch: tuple[Array, Any], key: Array) -> Any:
    """((loss, metrics), gradient), averaged over `accumulate` parts of the batch."""
    parts = stage.settings.accumulate
    params, target = unpacked((state.params, state.target))

    def of(batch: tuple[Array, Any], key: Array) -> Any:
        inputs = Inputs(*batch, key, state.step, target)
        both = jax.value_and_grad(lambda params: stage.loss(frozen | params, inputs), has_aux=True)
        values, gradient = fusion.call(stage.config.model.implementation, both, params)
        return values, {name: network.holding(gradient[name]) for name, network in state.params.items()}

    if parts == 1:
        return of(batch, key)

    def add(total: Any, part: tuple[Any, Array]) -> tuple[Any, None]:
        return optax.tree.add_scale(total, 1 / parts, of(*part)), None

    # A part is every `parts`-th shape, so each device keeps its own shapes.
    cut = jax.tree.map(lambda rows: rows.reshape(-1, parts, *rows.shape[1:]).swapaxes(0, 1), batch)
    zero = optax.tree.zeros_like(jax.eval_shape(of, jax.tree.map(lambda rows: rows[0], cut), key))
    return jax.lax.scan(add, zero, (cut, jax.random.split(key, parts)))[0]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(
    stage: Stage, state: State, frozen: Weights, points: Array, condition: Any = None
) -> tuple[State, Metrics]:
    """One update on a batch (B, N, 3). Its randomness depends on the seed and the step alone, so resuming is exact."""
    chex.assert_shape(points, (stage.settings.batch, stage.config.model.points, stage.channels))
    settings, key = stage.settings, jax.random.fold_in(_key(stage, 1), state.step)
    (loss, metrics), gradient = _loss_and_gradient(stage, state, frozen, (points, condition), key)
    norm, rate = optax.tree.norm(gradient), learning_rate(settings, state.step)
    direction, optimizer = _direction(stage).update(gradient, state.optimizer, state.params)
    if decay := settings.weight_decay:
        direction = jax.tree.map_with_path(
            lambda path, step, x: step if path[-1].key == VECTORS else step - decay * x, direction, state.params
        )
    params = {
        name: optax.tree.add_scale(network, rate * stage.rate_factors.get(name, 1), direction[name])
        for name, network in state.params.items()
    }

    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    params, optimizer = optax.tree.where(finite, (params, optimizer), (state.params, state.optimizer))
    # The average remembers at most a tenth of the run so far, or a short run would keep its initial weights.
    memory = jnp.minimum(settings.ema, state.step / (state.step + 10))
    average = optax.incremental_update(params, state.average, 1 - memory)
    target = {} if stage.target_ema is None else optax.incremental_update(params, state.target, 1 - stage.target_ema)
    skipped = state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1)
    state = State(state.step + 1, params, optimizer, average, target, *skipped)
    return state, {"loss": loss, **metrics, "gradient_norm": norm, "learning_rate": rate}
