"""Makes the shipped `chair` and `furniture` from one model of `compact:shipped`, which has the classes of both.

A class is the last rows of some kernels. `furniture` drops those of ShapeNet's chairs, and `chair` makes them biases.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

import mlpcm_jax as mj
from mlpcm_jax.data.conditions import Condition
from mlpcm_jax.mlpcm.networks.graph import VECTOR_GAIN
from mlpcm_jax.mlpcm.networks.hierarchy import CONDITION_GAIN
from mlpcm_jax.mlpcm.stage_config import Config
from mlpcm_jax.runs import recipe_of

CHAIRS = "shapenet_chair"


def only(model: mj.Model, labels: list[str]) -> mj.Model:
    """The same samples of these classes. With one, the result has no classes."""
    old, config = model.config.condition, model.config
    rows = [old.classes.index(label) for label in labels]
    kept = Condition(tuple(labels), tuple(old.counts[row] for row in rows)) if len(rows) > 1 else Condition()
    plain = flatten_dict(recipe_of(Config(model=dataclasses.replace(config, condition=Condition()))).parameter_shapes())
    gains = {f"upper_{level}": channels**0.5 for level, (_, channels) in enumerate(config.latents.upper_shapes)}
    weights = flatten_dict(jax.device_get(model.weights))
    for (network, *path, name), leaf in list(weights.items()):
        if leaf.shape != plain["teacher" if network == "refined" else network, *path, name].shape:
            own, classes = np.split(leaf, [-old.size])
            weights[network, *path, name] = np.vstack([own, classes[rows]]) if kept.size else own
            if not kept.size:
                gain = gains.get(network, VECTOR_GAIN * CONDITION_GAIN)
                weights[network, *path, "bias"] = weights[network, *path, "bias"] + np.float32(gain) * classes[rows[0]]
    return mj.Model(dataclasses.replace(config, condition=kept), model.normalization, unflatten_dict(weights))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the workdir")
    parser.add_argument("out", type=Path, help="a folder")
    flags = parser.parse_args()
    both = mj.load(flags.model)
    only(both, [CHAIRS]).save(flags.out / "chair.safetensors", half=True)
    only(both, [name for name in both.classes if name != CHAIRS]).save(flags.out / "furniture.safetensors", half=True)
