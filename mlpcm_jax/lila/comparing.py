"""First weights with which ss4's decoder reads its latent.

From random weights it never does, as its skips alone give each point back. But channel j of the latent is the maximum
of a feature f_j over the cloud, and the decoder's first layer can form relu(f_j(p) - latent_j) from the skip of a
point p. That is 0 for every point of the cloud, and grows as p leaves it. Training starts from such units, beside three
that pass the coordinates on.
"""

import jax
import numpy as np
from jax import Array

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.lila.network import LATENT_SIZE

_OFFSET = 1.5  # Keeps the coordinates positive, and so untouched by ReLU.


def comparing(params: Weights, key: Array) -> Weights:
    """From ss4's random parameters."""
    params = jax.tree.map(lambda leaf: leaf, params)
    encoder, decoder = ([params[f"{name}_{i}"]["Linear_0"] for i in range(3)] for name in ("encoder", "decoder"))
    for layer in (*encoder, params["pool"], *decoder):  # He et al.'s gain stands in for the batch's statistics.
        layer["kernel"] *= np.float32(2**0.5)
    encoder[0]["bias"] = jax.random.uniform(key, encoder[0]["bias"].shape, minval=-0.7, maxval=0.7).at[:3].set(_OFFSET)
    for layer in (*encoder[1:], params["pool"], *decoder[1:]):
        layer["kernel"] = layer["kernel"].at[:3].set(0)
    for layer in (*encoder, *decoder[1:]):
        layer["kernel"] = layer["kernel"].at[:, :3].set(np.eye(len(layer["kernel"]), 3))
    params["pool"]["shift"] += 1  # So that no channel is cut off.

    width = len(decoder[0]["bias"])
    of_skips = params["pool"]["kernel"][:, :width].at[:, :3].set(np.eye(width, 3))
    compares = np.arange(width) >= 3
    decoder[0]["kernel"] = jax.numpy.vstack([-np.eye(LATENT_SIZE, width, dtype=np.float32) * compares, of_skips])
    decoder[0]["bias"] += compares
    params["head"]["kernel"] = params["head"]["kernel"].at[:3].set(np.eye(3))
    params["head"]["bias"] -= _OFFSET
    return params
