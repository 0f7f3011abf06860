"""Training, sampling and the headline times on this device."""

import contextlib
import dataclasses
import io
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from mlpcm_jax import LilaModel, Model, Stopped, ops, presets, train
from mlpcm_jax.cli.benchmark import h100, operations
from mlpcm_jax.cli.benchmark.timing import milliseconds
from mlpcm_jax.cli.check.comparisons import require_same
from mlpcm_jax.loading import shipped
from mlpcm_jax.runtime.checks import require


def training() -> str:
    """The VAE and the prior of `smoke`, stopped once on the way."""
    config = presets.load("smoke")
    config.report.update(pictures=0, checkpoints=1)
    for stage in (config.vae, config.prior):
        stage.update(steps=60, batch=jax.device_count() * max(1, 8 // jax.device_count()))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with contextlib.suppress(Stopped):
            train(config, folder, "vae", time_limit=1e-9)
        require(any(Path(folder).glob("vae/checkpoints/*")), "a stopped run left no checkpoint")
        train(config, folder, "vae")
        model = train(config, folder, "prior")
        rows = Path(folder, "vae/metrics.jsonl").read_text().splitlines()
    steps, losses = zip(*((row["step"], row["coarse_z1"]) for row in map(json.loads, rows)), strict=True)
    require(steps[0] < 10 and list(steps) == sorted(set(steps)), f"the run did not resume: it logged steps {steps}")
    require(losses[-1] < losses[0], f"the loss did not fall: {losses}")
    require(np.isfinite(model.sample(2, steps=4)).all(), "its samples are not finite")
    return f"resumed after step {steps[0]}; the Chamfer loss fell from {losses[0]:.3g} to {losses[-1]:.3g}"


def sampling() -> str:
    """Rounding moves single points, so shapes are compared: with the reference's, beside another seed's."""
    model = shipped(Model, "chair")
    config = dataclasses.replace(model.config, implementation="xla", precision="float32")
    found, wanted = (x.sample(2, steps=1) for x in (model, Model(config, model.normalization, model.weights)))
    ratio = float(np.max(ops.chamfer(found, wanted) / ops.chamfer(*wanted)))
    require(ratio < 0.25, f"its shapes are {ratio:.0%} as far from those of float32 XLA as another seed's are")
    return f"{ratio:.1%} of the distance between two seeds; one shape in {milliseconds(model.sample, 1, 0, 1):.3g} ms"


def lidar() -> str:
    model, clouds = shipped(LilaModel, "lila"), np.asarray(operations.chairs(1, 2048))
    plain = LilaModel(dataclasses.replace(model.config, implementation="xla"), model.normalization, model.weights)
    error = require_same(model.reconstruct(clouds), plain.reconstruct(clouds), 1e-3)
    return f"error {error:.1g}; 2,048 points in {milliseconds(model.reconstruct, clouds):.3g} ms"


def headline_cases() -> list[operations.Case]:
    a, b = (operations.chairs(32 if jax.default_backend() == "cpu" else 128, 2048, seed) for seed in (0, 1))
    searches = operations.neighbours(b[:, :1024], a, 32), operations.neighbours(a, b[:, :1024], 3)
    return [operations.sampling(a, 1024), *searches, operations.chamfer(a, b)]


def timing(case: operations.Case) -> str:
    target = f"; the target on an H100 is {h100.FIGURES[case.name].target:g}" if case.name in h100.FIGURES else ""
    return f"{milliseconds(case.operation, *case.arrays):.3g} ms{target}"
