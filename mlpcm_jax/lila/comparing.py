"""First weights with which ss4's decoder reads its latent.

From random weights it never does, as its skips alone give each point back. But channel j of the latent is the maximum
of a feature f_j over the cloud, and the decoder's first layer can form relu(f_j(p) - latent_j) from the skip of a
point p. That is 0 for every point of the cloud, and grows as p leaves it. Training starts from such units, beside three
that pass the coordinates on.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.layers import product
from mlpcm_jax.lila.network import LATENT_SIZE

_FITTED = 400  # Channels of the latent. The rest are random features.
_RIDGE = 3.0
_OFFSET = 1.5  # Keeps the coordinates positive, and so untouched by ReLU.


def _nearness(hidden: Array, key: Array) -> Array:
    """(C + 1, `_FITTED`): a kernel and bias that make each channel about minus the distance from its own place.

    Its maximum then says how near the cloud comes to that place, as in a basis point set (Prokudin et al. 2019).
    """
    keys = jax.random.split(key)
    centres, weights = (
        0.8 * jax.random.ball(keys[0], 3, shape=(_FITTED,)),
        jnp.exp(1.2 * jax.random.normal(keys[1], (_FITTED, 3))),
    )
    distances = jnp.sqrt((weights * (hidden[:, None, :3] - _OFFSET - centres) ** 2).sum(-1))
    inputs = jnp.column_stack([hidden, jnp.ones(len(hidden))])
    gram = product(inputs.T, inputs) + _RIDGE * jnp.eye(inputs.shape[1])
    return jnp.linalg.solve(gram, product(inputs.T, (distances.mean(0) - distances) / distances.std(0)))


def comparing(params: Weights, key: Array) -> Weights:
    """From ss4's random parameters."""
    params = jax.tree.map(lambda leaf: leaf, params)
    encoder, decoder = ([params[f"{name}_{i}"]["Linear_0"] for i in range(3)] for name in ("encoder", "decoder"))
    for layer in (*encoder[1:], params["pool"], *decoder[1:]):
        layer["kernel"] = layer["kernel"].at[:3].set(0)
    # In place of BatchNorm, each unit is standardised once, over the ball. A random bias then spreads the first kinks.
    hidden = jax.random.ball(key, 3, shape=(8192,))
    for layer in (*encoder, params["pool"]):
        found = product(hidden, layer["kernel"])
        layer["kernel"], layer["bias"] = layer["kernel"] / found.std(0), -found.mean(0) / found.std(0)
        if layer is encoder[0]:
            layer["bias"] += jax.random.uniform(key, layer["bias"].shape, minval=-1.3, maxval=1.3)
        if layer is not params["pool"]:
            layer["kernel"] = layer["kernel"].at[:, :3].set(np.eye(len(layer["kernel"]), 3))
            layer["bias"] = layer["bias"].at[:3].set(_OFFSET * (layer is encoder[0]))
            hidden = jax.nn.relu(product(hidden, layer["kernel"]) + layer["bias"])
    fitted = _nearness(hidden, key)
    params["pool"]["kernel"] = params["pool"]["kernel"].at[:, :_FITTED].set(fitted[:-1])
    params["pool"]["bias"] = params["pool"]["bias"].at[:_FITTED].set(fitted[-1])
    for layer in decoder[1:]:
        layer["kernel"] = layer["kernel"].at[:, :3].set(np.eye(len(layer["kernel"]), 3))
    params["pool"]["bias"] += 2  # So that few channels are cut off.

    width = len(decoder[0]["bias"])
    of_skips = params["pool"]["kernel"][:, :width].at[:, :3].set(np.eye(width, 3))
    compares = np.arange(width) >= 3
    decoder[0]["kernel"] = jnp.vstack([-np.eye(LATENT_SIZE, width, dtype=np.float32) * compares, of_skips])
    decoder[0]["bias"] = params["pool"]["bias"][:width] * compares
    params["head"]["kernel"] = params["head"]["kernel"].at[3:].divide(4).at[:3].set(np.eye(3))
    params["head"]["bias"] -= _OFFSET
    return params
