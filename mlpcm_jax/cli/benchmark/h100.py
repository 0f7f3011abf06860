"""By row: the best peer, its milliseconds on an H100 80 GB, and this library's target there.

Peers are their own CUDA code on PyTorch 2.11, measured in January 2027: LION 7711b3d (car config, random weights,
float32) with PVCNN's kernels, chamfer3D and PyTorchEMD, and PyTorch3D 9381c40. LION's sampling times are sums of
its network passes.
"""

from typing import NamedTuple


class Figures(NamedTuple):
    peer: str | None
    milliseconds: float | None
    target: float


FIGURES = {
    "FPS, 1 × 2048 → 1024": Figures("PVCNN", 1.61, 0.32),
    "FPS, 128 × 2048 → 1024": Figures("PVCNN", 1.61, 0.32),
    "FPS, 32 × 8192 → 2048": Figures("PVCNN", 8.55, 1.7),
    "FPS, 8 × 20000 → 2048": Figures("PVCNN", 20.7, 5),
    "kNN, k = 32, 128 × 1024 in 2048": Figures("PyTorch3D", 1.73, 0.58),
    "kNN, k = 32, 1 × 1024 in 2048": Figures("cdist and topk", 0.23, 0.06),
    "kNN, k = 32, 8 × 2048 in 20000": Figures("PyTorch3D", 2.91, 1.0),
    "kNN, k = 3, 128 × 2048 in 1024": Figures("PyTorch3D", 0.54, 0.18),
    "Chamfer, 128 × 2048": Figures("chamfer3D", 0.89, 0.30),
    "Chamfer and gradient, 128 × 2048": Figures("chamfer3D", 1.14, 0.38),
    "Chamfer and gradient, 32 × 20000": Figures("chamfer3D", 11.7, 5.8),
    "Voxelise, 128 × 2048 × 64, 32³": Figures("PVCNN", 1.09, 0.45),
    "Voxelise, 128 × 1024 × 128, 16³": Figures("PVCNN", 0.41, 0.14),
    "Devoxelise, 128 × 2048 × 64, 32³": Figures("PVCNN", 0.79, 0.26),
    "All-pairs CD, 1000 pairs × 2048": Figures("LION", 11.3, 1.1),
    "All-pairs EMD, 1000 pairs × 2048": Figures("LION", 1236, 31),
    "paper size: denoiser, batch 1": Figures("LION", 24.2, 2.2),
    "paper size: denoiser, batch 128": Figures("LION", 149, 36),
    "paper size: sample(1, steps=4)": Figures("LION", 120, 12),
    "paper size: sample(128, steps=4)": Figures("LION", 128_000 / 172, 128_000 / 690),
    "shapenet: vae step, batch 32": Figures("LION", 306, 76),
    "shapenet: prior step, batch 128": Figures("LION", 644, 160),
    "shapenet: distill step, batch 128": Figures(None, None, 235),
    "chair: sample(1, steps=1)": Figures(None, None, 3),
    "chair: sample(128, steps=1)": Figures(None, None, 128_000 / 5000),
    "LiLa-Net ss4, 1 × 2048": Figures("eager PyTorch", 0.61, 0.12),
    "LiLa-Net ss4, 1 × 20000": Figures("eager PyTorch", 0.72, 0.2),
    "LiLa-Net ss4, 32 × 2048": Figures("eager PyTorch", 2.05, 0.4),
}
