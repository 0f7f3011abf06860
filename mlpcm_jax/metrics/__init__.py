"""Distances between clouds, and scores between sets of clouds."""

from mlpcm_jax.metrics.evaluation import Scores, evaluate
from mlpcm_jax.metrics.pairwise import pairwise
from mlpcm_jax.ops import chamfer
from mlpcm_jax.ops.transport import emd

__all__ = ["Scores", "chamfer", "emd", "evaluate", "pairwise"]
