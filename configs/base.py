"""Every setting, explained. The values are the paper's, or LION's where the paper is silent.

A preset starts from here and states only its differences. Any setting can also be changed on the command line,
as in `--config.prior.steps=5000`.
"""

from ml_collections import ConfigDict


def _unet() -> dict:
    """The tuples have one entry a level, from the input points down."""
    return {
        "width": 32,  # Features at the input points.
        "frequencies": 4,  # Octaves of Fourier features of the coordinates.
        "condition_width": 128,  # The embedding of the shape code and the time.
        "local_width": 32,  # The embedding of the super-points and the sketch at each point.
        "centres": (1024, 256, 64, 16),  # Points kept by each set abstraction.
        "neighbours": 32,
        "grids": (32, 16, 8, 8),  # Voxels a side in the point-voxel blocks; 0 leaves their voxel branch out.
        "down_blocks": (2, 1, 1, 1),  # Point-voxel blocks before each set abstraction.
        "group_widths": ((32, 64), (64, 128), (128, 128), (128, 128, 128)),  # Its MLP.
        "up_widths": ((128, 128, 64), (128, 128), (128, 128), (128, 128)),  # The MLP of each feature propagation.
        "up_blocks": (2, 2, 3, 3),  # Point-voxel blocks after it.
        "head_blocks": 0,  # Further latent integrations before the output.
        "head_width": 128,
        "head_size": 64,  # Channels of an attention head.
        "spatial_bias": "squared",  # Eq. 9: "squared" can be fused, "distance" is as printed, "none" is Table 5.
        "dropout": 0.1,
    }


def stage(**differences: object) -> dict:
    """What every stage has, beside its `steps` and `learning_rate`."""
    return {
        "batch": 128,  # Shapes a step, over all devices.
        "accumulate": 1,  # Parts that the batch is cut into, run one after another, to save memory.
        "optimizer": "adam",  # Or "muon", which learns more from each step of a small network.
        "warmup": 0,  # Steps over which the learning rate rises.
        "decay_share": 0.0,  # The last share of the steps, over which it falls to 0.
        "clip": 0.0,  # The largest gradient norm; 0 does not clip.
        "ema": 0.9999,  # The average of the weights that is exported. Short runs shorten it themselves.
        **differences,
    }


def get_config() -> ConfigDict:
    config = {
        "seed": 0,
        "data": {
            "path": "",  # A folder or file of shapes, a TFDS dataset (its folder, or "tfds:name"), or "builtin".
            "classes": "",  # Folder names or ShapeNet synsets, joined by commas; "" takes all.
            "builtin_shapes": 1024,  # How many procedural shapes to train on.
            "validation_share": 0.1,  # Held out, up to 1,000 shapes, where the data has no split of its own.
            "hold_out": "shapes",  # Or whole "drives": files whose paths differ only in a last number.
            "mesh_points": 15_000,  # Sampled from each mesh, by area.
            "key": "",  # The array of an NPZ or HDF5 file, or the TFDS feature; "" looks for a usual name.
            "bin_columns": 0,  # Floats a point in .bin files; 0 goes by each file's name and values.
            "min_range": 0.0,  # For scans: drop points this near the origin, which are missing returns.
            "skip_damaged": False,  # List and leave out files that cannot be read, in place of stopping.
            "prepared_path": "",  # Where TFDS datasets are kept; "" is the user's cache folder.
            "memory_gb": 4.0,  # A larger dataset is read from disk at each step.
            "pool": 0,  # Train on only this many leading points of each file; 0 takes all.
            "normalization": "auto",  # "global", "per_shape", or the second if sizes or places differ widely.
            "mirror": "none",  # "x", "y" or "z": reflect half of the shapes along this axis.
            "stretch": 0.0,  # Scale each axis at random by up to this share.
            "rotate": "none",  # "x", "y", "z" or "any": turn each shape at random about this axis.
        },
        "model": {
            "points": 2048,  # Points a shape in training.
            "latents": {
                "point_level": True,  # Z⁰. Without it the sketch is the shape (Table 5).
                "extra_channels": 1,  # D_h (Table 6).
                "code_size": 128,  # The shape-level latent; 0 leaves out every upper level (Table 5).
                "super_points": (64, 256),  # N_l, from coarse to fine.
                "super_channels": 4,  # C_l.
                "sketch_points": 1024,  # The coarse reconstruction that the finest upper level unfolds into.
                "code_width": 512,  # The networks of the shape code.
                "width": 128,  # The networks of the super-points.
            },
            "vae": _unet(),  # The point encoder and the decoder.
            "denoiser": _unet(),
            "upper_prior": {
                "kind": "learned",  # Or "normal", Eq. 3 as printed.
                "code_width": 512,
                "width": 128,
                "blocks": 2,
            },
            "prediction": "v",  # Or "epsilon", or "mixed" for LION's mixed score.
            "sampling": {
                "points": 2048,  # Points a sampled shape.
                "upper_steps": 16,  # DDIM steps for each upper level.
                "upper_spread": 1.0,  # Scales their result, to give back the variety that few DDIM steps lose.
                "first_renoise": 400.0,  # The times of the second and of the last consistency step.
                "last_renoise": 80.0,
                "refined_renoise": 0.1,  # Their share for a refined student, whose first step leaves little to mend.
            },
            "precision": "auto",  # bfloat16 on accelerators and float32 on a CPU, or either by name.
            "implementation": "auto",  # Of the operations: "auto", "cpu", "pallas" or "xla".
            "remat": False,  # Recompute the point-voxel blocks in the backward pass, to save memory.
        },
        "vae": stage(
            steps=288_000,
            learning_rate=1e-3,
            ema=0.0,
            kl_weight=1 / 64,  # λ of Eq. 2.
            anneal_share=0.5,  # The first share of the steps, over which λ rises from 0.
            coarse_weight=64.0,  # Of the upper levels' Chamfer loss. More puts more detail into them.
        ),
        "prior": stage(
            steps=864_000,
            learning_rate=2e-4,
            warmup=720,
            time_power=1.0,  # Times are 1000·uᵖ for uniform u, so above 1 favours fine detail.
            upper_draws=4,  # Times that each shape is noised for the upper priors.
        ),
        "distill": stage(
            steps=100_000,
            learning_rate=2e-4,
            clip=1.0,
            ema=0.99995,
            solver="ddim",  # The teacher's step, or "heun".
            intervals=50,  # The teacher's steps from noise to data.
            time_power=1.0,  # Their spacing, as for the prior.
            huber=0.0,  # The scale of the pseudo-Huber distance; 0 is the paper's squared distance.
            target_ema=0.95,
        ),
        # A prior over the shape code of each class. It is left out unless the data has several.
        "classes": stage(steps=20_000, learning_rate=1e-3, warmup=100, decay_share=0.6, clip=1.0, ema=0.998, draws=8),
        # Distribution matching for few-step samples. It is not in the paper; 0 steps leave it out.
        "refine": stage(
            steps=0,
            learning_rate=2e-4,
            warmup=20,
            decay_share=0.5,
            clip=1.0,
            ema=0.99,
            critic_factor=5.0,  # Of the critic's learning rate, which must keep up with the generator.
            latest=300.0,  # The latest time at which samples are compared with the teacher's, or noised again.
        ),
        "report": {
            "log_every": 100,  # Steps that each logged value averages.
            "checkpoints": 20,  # How many times a stage saves, evenly spaced. The last two are kept.
            "pictures": 10,  # How many times a stage validates and draws.
            "validation_shapes": 256,  # The most that are scored each time.
        },
    }
    return ConfigDict(config).lock()
