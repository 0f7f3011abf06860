"""LiDAR sweeps before they meet a network. Coordinates are metres around the sensor or vehicle, with Z up."""

from mlpcm_jax.lidar.ground import ground_mask
from mlpcm_jax.lidar.sweeps import Filters, Sweep, preprocess

__all__ = ["Filters", "Sweep", "ground_mask", "preprocess"]
