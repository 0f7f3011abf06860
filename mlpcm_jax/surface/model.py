"""A trained surface network."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.geometry.mesh import Mesh
from mlpcm_jax.io import model_file
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.ops import fusion
from mlpcm_jax.runtime.limits import FACES
from mlpcm_jax.surface import cues
from mlpcm_jax.surface.config import SurfaceConfig
from mlpcm_jax.surface.meshing import mesh_with
from mlpcm_jax.surface.network import Decoder, Encoder, Encoding
from mlpcm_jax.trained import SHIPPED, Trained

_REACH = 1.0  # In units. Farther from every point the network knows nothing.
_FEWEST_ROWS = 2048  # Clouds are padded to this times a power of two, so few programs are compiled.


@functools.partial(jax.jit, static_argnums=0)
def _encode(config: SurfaceConfig, weights: Weights, rows: Array) -> Encoding:
    apply: Any = Encoder(config).apply
    return fusion.call(config.implementation, apply, {"params": weights["encoder"]}, rows)


@functools.partial(jax.jit, static_argnums=0)
def _decode(config: SurfaceConfig, weights: Weights, encoding: Encoding, queries: Array) -> Array:
    apply: Any = Decoder(config).apply
    signed, unit, nearest = fusion.call(config.implementation, apply, {"params": weights["decoder"]}, encoding, queries)
    return jnp.stack([signed[0], (nearest - _REACH * unit)[0]])


class SurfaceModel(Trained[SurfaceConfig]):
    kind, description, config_type = "surface", "a surface network", SurfaceConfig

    def __init__(self, config: SurfaceConfig, normalization: Normalization, weights: Weights) -> None:
        # On one device of this process, as in a job on several hosts only one of them makes meshes.
        self.config, self.normalization = config, normalization
        self.weights = jax.device_put(jax.tree.map(np.asarray, weights), jax.local_devices()[0])

    def mesh(self, points: ArrayLike, faces: int = FACES) -> Mesh:
        """As `mj.mesh`, by this network."""
        return mesh_with(self.field, points, faces)

    def field(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """For the cues (N, ·) of a shuffled cloud: what takes places (Q, 3) to (2, Q).

        Those are the signed distances, and how far the places lie beyond the network's reach.
        """
        count = max(_FEWEST_ROWS, 1 << (len(rows) - 1).bit_length())
        encoding = _encode(self.config, self.weights, cues.padded(rows, count)[None])
        at_once = count // 2

        def distances(queries: np.ndarray) -> np.ndarray:
            parts = np.resize(queries.astype(np.float32), (-(-len(queries) // at_once), 1, at_once, 3))
            found = [_decode(self.config, self.weights, encoding, part) for part in parts]
            return np.concatenate(found, 1)[:, : len(queries)]

        return distances


@functools.cache
def _shipped() -> SurfaceModel:
    return SurfaceModel.of(model_file.read(SHIPPED / "surface.safetensors"))


def mesh(points: ArrayLike, faces: int = FACES) -> Mesh:
    """(N, 3) -> a closed, manifold mesh of at most `faces` triangles, in the cloud's units and place."""
    return _shipped().mesh(points, faces)
