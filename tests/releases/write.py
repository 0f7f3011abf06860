"""Writes the archive of one release: what it stores, as small as it goes, and the results that it computes from that.

PYTHONPATH=<a checkout of the release> python tests/releases/write.py tests/releases/0.2.0.zip
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main

archive = Path(sys.argv[1]).resolve()
os.chdir(tempfile.mkdtemp())
config = presets.load("smoke")
config.data.update(builtin_shapes=8, classes="chair,lamp")
config.model.points = 32
config.model.latents.update(code_size=4, super_points=(4,), sketch_points=16, code_width=8, width=8)
config.model.denoiser.update(width=8, condition_width=4, local_width=4, head_width=8, frequencies=1)
config.model.denoiser.update(centres=(8,), group_widths=((8,),), up_widths=((8,),))
config.model.upper_prior.update(code_width=8, width=8)
config.model.sampling.points = 64
config.report.update(log_every=1, checkpoints=1, pictures=0)
stages = [name for name in ("vae", "prior", "distill", "classes", "refine") if name in config]
for name in stages:
    config[name].update(steps=6, batch=4, warmup=0)

unfinished = "classes" if "classes" in stages else "prior"
for name in stages[: stages.index(unfinished)]:
    mj.train(config, "unfinished", name)
try:
    mj.train(config, "unfinished", time_limit=1e-9)
except mj.Stopped:
    shutil.copytree("unfinished", "finished")
model = mj.train(config, "finished")
model.save("model.safetensors")

clouds = np.random.default_rng(0).normal(size=(3, 20, 3)) / 5
results = {"samples": model.sample(2, 1, 2), "teacher": model.sample(2, 1, 3, "ddim"), "clouds": clouds}
results["code"] = model.encode(clouds).upper.values[0]
if "classes" in stages:
    results["lamps"] = model.sample(2, 1, 2, label="lamp")
np.savez("results.npz", **results)
for i, cloud in enumerate(clouds):
    mj.io.write_points(f"shapes/{i}.ply", cloud)
main(["prepare", "shapes", "--config.data.prepared_path=cache"])
shutil.move(next(Path("cache").rglob("dataset_info.json")).parent, "prepared")

finished = [f"unfinished/{name}/checkpoints" for name in stages[: stages.index(unfinished)]]
for folder in ("finished", "shapes", "cache", *finished, *Path("unfinished").glob("*/tensorboard")):
    shutil.rmtree(folder)
shutil.make_archive(str(archive.with_suffix("")), "zip")
