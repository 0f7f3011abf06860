"""A trained LiLa-Net, which takes and returns NumPy arrays in the input's own units."""

import functools
import zlib
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax import lidar
from mlpcm_jax.geometry.frames import Frame, sphere_frame
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.lila.config import LilaConfig, PlacesConfig
from mlpcm_jax.lila.network import LATENT_SIZE, STATISTICS, Lila
from mlpcm_jax.runtime.batched import map_rows
from mlpcm_jax.runtime.checks import checked_clouds, require, whole_number
from mlpcm_jax.trained import Trained


def _bound(config: LilaConfig, weights: Weights) -> Lila:
    return Lila(config).bind({"params": weights["lila"], STATISTICS: weights["statistics"]})


@functools.partial(jax.jit, static_argnums=0)
def embed(config: LilaConfig, weights: Weights, points: Array) -> Array:
    """(B, M, 3) -> (B, 1024)."""
    return _bound(config, weights).encode(points)[0]


@functools.partial(jax.jit, static_argnums=0)
def reconstruct(config: LilaConfig, weights: Weights, points: Array, latent: Array | None = None) -> Array:
    """(B, M, 3) -> (B, M, 3), through the cloud's own latent or the one given."""
    network = _bound(config, weights)
    own, skips = network.encode(points)
    return network.decode(own if latent is None else latent, skips, points.shape[1])


@functools.partial(jax.jit, static_argnums=(0, 2))
def _decode(config: LilaConfig, weights: Weights, count: int, latent: Array) -> Array:
    return _bound(config, weights).decode(latent, {}, count)


class SweepModel[Config: (LilaConfig, PlacesConfig)](Trained[Config]):
    """Gives a sweep 1,024 features."""

    description = "a LiDAR model"

    def preprocess(self, sweep: ArrayLike, seed: int = 0) -> np.ndarray:
        """A raw sweep (N, 3) or (N, 3 + C) -> (M, 3), filtered and downsampled as this model's training sweeps were."""
        return lidar.preprocess(sweep, self.config.input_points, self.config.filters, seed).points[:, :3]

    def frame(self, points: ArrayLike) -> Frame:
        """The centre (..., 1, 3) and radius (..., 1, 1) of clouds (..., M, 3), which their latents leave out."""
        return sphere_frame(checked_clouds("points", points))

    @property
    def fingerprint(self) -> str:
        """Of the weights. Latents can be compared only if their models have the same."""
        return f"{zlib.crc32(b''.join(np.asarray(x).tobytes() for x in jax.tree.leaves(self.weights))):08x}"

    def embed(self, points: ArrayLike) -> np.ndarray:
        """(..., M, 3) -> (..., 1024)."""
        raise NotImplementedError


class LilaModel(SweepModel[LilaConfig]):
    """Each cloud is moved into the unit sphere (Eq. 1) on the way in, and back on the way out."""

    kind, description, config_type = "lila", "a LiDAR autoencoder (LiLa-Net)", LilaConfig

    def embed(self, points: ArrayLike) -> np.ndarray:
        """(..., M, 3) -> (..., 1024). It does not depend on a cloud's position, size or order."""
        clouds = checked_clouds("points", points)
        graph = functools.partial(embed, self.config, self.weights)
        return map_rows(graph, clouds.shape[:-2], clouds.shape[-2], sphere_frame(clouds).apply(clouds))

    def embed_fn(self, weights: Weights, points: Any) -> Array:
        """`embed` as a pure function, for `jit`, `grad` and `vmap`. Pass `self.weights`, or others like them."""
        clouds = sphere_frame(points).apply(points).reshape(-1, *points.shape[-2:])
        return embed(self.config, weights, clouds).reshape(*points.shape[:-2], LATENT_SIZE)

    def reconstruct(self, points: ArrayLike, latent: ArrayLike | None = None) -> np.ndarray:
        """(..., M, 3) -> (..., M, 3). A `latent` (..., 1024) replaces each cloud's own, as in the paper's Table I."""
        clouds = checked_clouds("points", points)
        if latent is not None:
            latent = np.broadcast_to(self._checked(latent), (*clouds.shape[:-2], LATENT_SIZE))
        frame, graph = sphere_frame(clouds), functools.partial(reconstruct, self.config, self.weights)
        return frame.undo(map_rows(graph, clouds.shape[:-2], clouds.shape[-2], frame.apply(clouds), latent))

    def decode(self, latent: ArrayLike, frame: Frame | None = None, points: int | None = None) -> np.ndarray:
        """(..., 1024) -> (..., points, 3), in `frame` or else the unit sphere. Only a model without skips can."""
        require(
            self.config.skips == "none",
            f"an {self.config.skips} model needs features of every input point beside the latent. "
            "Train --config=lila:latent for a decoder that reads the latent alone",
        )
        codes = self._checked(latent)
        count = whole_number("points", self.config.input_points if points is None else points, 1)
        clouds = map_rows(functools.partial(_decode, self.config, self.weights, count), codes.shape[:-1], count, codes)
        return clouds if frame is None else frame.undo(clouds)

    @staticmethod
    def _checked(latent: ArrayLike) -> np.ndarray:
        codes = np.asarray(latent, np.float32)
        require(
            codes.shape[-1:] == (LATENT_SIZE,) and codes.size > 0 and np.isfinite(codes).all(),
            f"latent must be finite and have shape (..., {LATENT_SIZE}), but has shape {codes.shape}",
        )
        return codes
