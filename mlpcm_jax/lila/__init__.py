"""LiLa-Net (Resino et al.): a LiDAR autoencoder."""
