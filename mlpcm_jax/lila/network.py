"""LiLa-Net: a PointNet encoder, and a decoder of the latent and of the skipped features of each point."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.kernels.common import exactly
from mlpcm_jax.layers import Linear, product
from mlpcm_jax.lila import symmetry
from mlpcm_jax.lila.config import LilaConfig

LATENT_SIZE = 1024
STATISTICS = "batch_stats"
WIDTHS = (64, 128, 256)
_SKIPS = {"ss1": (64, 128, 256), "ss2": (64,), "ss3": (128,), "ss4": (256,), "none": ()}
_EPSILON = 1e-5
_POSES = len(symmetry.POSES)
_POOLED_IN_A_POSE = (LATENT_SIZE - _POSES - 2 * WIDTHS[1]) // 4
# The decoder that reads the latent alone.
_PATCHES = 128
_PATCH_CHANNELS = 13  # Features of a patch, beside its centre.
_PATCH_WIDTH = 256  # Of the layer that makes them.


class Layer(nn.Module):
    """A shared linear layer, BatchNorm and ReLU.

    While the statistics are mutable, it normalises by the batch's own and records them. Under `jit` that is the
    global batch, however many devices share it.
    """

    features: int
    dtype: np.dtype
    fixed: bool = False
    """Keeps the statistics at a mean of 0 and a variance of 1."""

    @nn.compact
    def __call__(self, first: Array, *others: Array | None) -> Array:
        as_stored = self.fixed or not self.is_mutable_collection(STATISTICS)
        norm = nn.BatchNorm(as_stored, momentum=0, epsilon=_EPSILON, dtype=self.dtype)
        return nn.relu(norm(Linear(self.features)(first, *others)))


class PooledLayer(nn.Module):
    """`Layer` and the maximum over points, without a pass over its wide output for anything but that maximum.

    The statistics of a linear layer follow from the mean and covariance of its narrower input. So BatchNorm folds
    into the weights, and only the point that wins a channel has a gradient.
    """

    features: int
    fixed: bool = False

    @nn.compact
    def __call__(self, hidden: Array) -> Array:
        """(B, M, C) -> (B, features) float32."""
        size = (self.features,)
        kernel = self.param("kernel", nn.initializers.lecun_uniform(), (hidden.shape[-1], *size), jnp.float32)
        bias, shift = (self.param(name, nn.initializers.zeros, size, jnp.float32) for name in ("bias", "shift"))
        scale = self.param("scale", nn.initializers.ones, size, jnp.float32)
        mean = self.variable(STATISTICS, "mean", jnp.zeros, size, jnp.float32)
        variance = self.variable(STATISTICS, "var", jnp.ones, size, jnp.float32)
        training = self.is_mutable_collection(STATISTICS)
        if training and not self.fixed:
            rows = hidden.reshape(-1, hidden.shape[-1])
            centre = rows.mean(0, jnp.float32)
            rows -= centre.astype(rows.dtype)
            covariance = jnp.matmul(rows.T, rows, precision=exactly(rows), preferred_element_type=jnp.float32) / len(
                rows
            )
            mean.value = product(centre, kernel) + bias
            variance.value = jnp.maximum((kernel * product(covariance, kernel)).sum(0), 0)
        gain = scale * jax.lax.rsqrt(variance.value + _EPSILON)
        folded = (kernel * gain).astype(hidden.dtype)
        if training:
            winners = ops.gather(hidden, jnp.argmax(product(hidden, folded), 1))
            top = (winners * folded.T).sum(-1, jnp.float32)
        else:
            top = product(hidden, folded).max(1)
        return nn.relu(top + (bias - mean.value) * gain + shift)


class Patches(nn.Module):
    """Stands in for a skip when the decoder reads the latent alone: each point's patch, and its position in it."""

    @nn.compact
    def __call__(self, latent: Array, count: int) -> tuple[Array, Array]:
        """(B, L) -> the centre (B, count, 3) of each point's patch, and its features (B, count, ·)."""
        hidden = nn.silu(Linear(_PATCH_WIDTH)(jax.nn.standardize(latent)))
        patches = Linear(_PATCHES * (3 + _PATCH_CHANNELS))(hidden).reshape(len(latent), _PATCHES, -1)
        within, patch = np.divmod(np.arange(count), _PATCHES)
        # Multiples of the inverse plastic number and its square cover a square evenly, however many are taken.
        position = (2 * ((0.5 + within[:, None] * np.array([0.7548777, 0.5698403])) % 1) - 1).astype(np.float32)
        patches = patches[:, patch]
        return patches[..., :3] / 2, jnp.dstack([patches[..., 3:], jnp.broadcast_to(position, (len(latent), count, 2))])


class Lila(nn.Module):
    config: LilaConfig

    def setup(self) -> None:
        dtype, fixed = self.config.dtype, self.config.start == "comparing"
        self.encoder = [Layer(width, dtype, fixed) for width in WIDTHS[: 2 if self.config.symmetric else 3]]
        self.pool = PooledLayer(_POOLED_IN_A_POSE if self.config.symmetric else LATENT_SIZE, fixed)
        self.decoder = [Layer(width, dtype, fixed) for width in reversed(WIDTHS)]
        self.patches = Patches()
        self.head = Linear(3, zero=self.config.skips == "none")

    def __call__(self, points: Array) -> Array:
        """(B, M, 3) in the unit sphere -> its reconstruction."""
        return self.decode(*self.encode(points), points.shape[1])

    def with_strays(self, points: Array, strays: Array) -> tuple[Array, Array]:
        """The reconstruction of (B, M, 3), and where its latent takes (B, S, 3), which have no part in that latent."""
        count = points.shape[1]
        latent, skips = self.encode(jnp.concatenate([points, strays], 1), count)
        made = self.decode(latent, skips, count + strays.shape[1])
        return made[:, :count], made[:, count:]

    def encode(self, points: Array, pooled: int | None = None) -> tuple[Array, dict[int, Array]]:
        """(B, M, 3) -> the latent (B, 1024) of the first `pooled`, and the skipped features (B, M, width) by width."""
        if self.config.symmetric:
            return self._encode_in_every_pose(points), {}
        hidden, skips = points, {}
        for layer in self.encoder:
            hidden = skips[layer.features] = layer(hidden)
        return self.pool(hidden[:, :pooled]), {width: skips[width] for width in _SKIPS[self.config.skips]}

    def _encode_in_every_pose(self, points: Array) -> Array:
        """The decoder draws each shape in a pose of its own choice. The latent ends with the one that turns it back."""
        hidden = symmetry.point_inputs(points, self.config.implementation).reshape(-1, points.shape[1], 12)
        for layer in self.encoder:
            hidden = layer(hidden)
        largest, mean = (x.reshape(len(points), _POSES, -1) for x in (self.pool(hidden), hidden.mean(1, jnp.float32)))
        latent = jnp.concatenate([symmetry.ranked(largest, 4), 4 * symmetry.ranked(mean, 2)], -1)
        outlines = symmetry.posed(self.patches(latent, _PATCHES)[0])
        misfits = ops.chamfer(
            jax.lax.stop_gradient(outlines), points[:, None], implementation=self.config.implementation
        )
        return jnp.concatenate([latent, jax.nn.one_hot(misfits.argmin(1), _POSES)], -1)

    def decode(self, latent: Array, skips: dict[int, Array], count: int) -> Array:
        """-> (B, count, 3). The latent is not tiled: it stays (B, 1, ·) until a layer adds a skip to it."""
        origin = jnp.zeros(())
        if self.config.symmetric:
            latent, pose = latent[:, :-_POSES], latent[:, -_POSES:].argmax(1)
        if self.config.skips == "none":
            origin, features = self.patches(latent, count)
            skips = {WIDTHS[-1]: features}
        hidden = latent[:, None].astype(self.config.dtype)
        for layer in self.decoder:
            hidden = layer(hidden, skips.get(layer.features))
            if layer is self.decoder[0] and self.config.start == "comparing":
                # Training would flatten the features that the decoder does not read, and blunt the comparison.
                hidden = jax.lax.stop_gradient(hidden)
        made = origin + self.head(hidden.astype(jnp.float32))
        return product(made, jnp.asarray(symmetry.POSES)[pose]) if self.config.symmetric else made
