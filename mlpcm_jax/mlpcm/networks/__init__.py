"""MLPCM's Flax Linen modules."""
