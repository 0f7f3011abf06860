"""Diffusion and consistency models, as pure functions of a denoiser."""
