"""A trained surface network."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.ops import fusion
from mlpcm_jax.surface.config import SurfaceConfig
from mlpcm_jax.surface.network import Decoder, Encoder, Encoding
from mlpcm_jax.trained import Trained

_QUERIES_AT_ONCE = 8192


@functools.partial(jax.jit, static_argnums=0)
def _encode(config: SurfaceConfig, weights: Weights, rows: Array) -> Encoding:
    return fusion.call(config.implementation, Encoder(config).apply, {"params": weights["encoder"]}, rows)


@functools.partial(jax.jit, static_argnums=0)
def _decode(config: SurfaceConfig, weights: Weights, encoding: Encoding, queries: Array) -> tuple[Array, Array]:
    return fusion.call(config.implementation, Decoder(config).apply, {"params": weights["decoder"]}, encoding, queries)


class SurfaceModel(Trained[SurfaceConfig]):
    kind, description, config_type = "surface", "a surface network", SurfaceConfig

    def field(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """For the cues (N, ·) of a shuffled cloud: what takes places (Q, 3) to their signed distances (Q,)."""
        encoding = _encode(self.config, self.weights, rows[None])

        def distances(queries: np.ndarray) -> np.ndarray:
            parts = np.resize(
                queries.astype(np.float32), (-(-len(queries) // _QUERIES_AT_ONCE), 1, _QUERIES_AT_ONCE, 3)
            )
            found = [_decode(self.config, self.weights, encoding, part)[0] for part in parts]
            return np.concatenate(found, 1)[0, : len(queries)]

        return distances
