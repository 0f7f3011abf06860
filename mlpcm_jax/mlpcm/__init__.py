"""MLPCM (Du, Hu and Liao 2024): a hierarchical VAE, a latent diffusion prior, and its few-step student."""
