"""The model format: one safetensors file, with the config, normalisation and format version in its metadata."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from mlpcm_jax import devices, schema
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.io.storage import AnyPath, local_copy, location, write_bytes
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.lila import LilaConfig

FORMAT_VERSION = 1
_KINDS = {"mlpcm": ModelConfig, "lila": LilaConfig}

Weights = dict[str, Any]
"""Parameters by network. `docs/api.md` names the networks."""


class Contents(NamedTuple):
    config: ModelConfig | LilaConfig
    normalization: Normalization
    weights: Weights


class Trained[Config: (ModelConfig, LilaConfig)]:
    """A model's contents, with its weights on every device."""

    def __init__(self, config: Config, normalization: Normalization, weights: Weights) -> None:
        self.config: Config = config
        self.normalization, self.weights = normalization, devices.replicate(weights)

    def save(self, path: AnyPath) -> None:
        """Writes one safetensors file that `load` reads."""
        write(location(path), Contents(self.config, self.normalization, self.weights))


def write(path: AnyPath, contents: Contents) -> None:
    # safetensors writes an array's buffer as it lies, which would scramble one that is not contiguous.
    tensors = {name: np.ascontiguousarray(value) for name, value in flatten_dict(contents.weights, sep="/").items()}
    description = {
        "format": FORMAT_VERSION,
        "kind": next(name for name, kind in _KINDS.items() if isinstance(contents.config, kind)),
        "config": dataclasses.asdict(contents.config),
        "normalization": dataclasses.asdict(contents.normalization),
    }
    write_bytes(path, safetensors.numpy.save(tensors, {"mlpcm_jax": json.dumps(description)}))


def read(path: AnyPath) -> Contents:
    try:
        with safetensors.safe_open(local_copy(path), "numpy") as file:
            description = json.loads((file.metadata() or {}).get("mlpcm_jax", "null"))
            schema.require(description is not None, "it has no mlpcm-jax metadata")
            schema.require(
                description["format"] <= FORMAT_VERSION,
                f"it has format {description['format']}, and this release reads up to {FORMAT_VERSION}; upgrade",
            )
            schema.require(description["kind"] in _KINDS, f"this release has no {description['kind']} models; upgrade")
            return Contents(
                schema.parse(_KINDS[description["kind"]], description["config"], "config"),
                schema.parse(Normalization, description["normalization"], "normalization"),
                unflatten_dict({name: file.get_tensor(name) for name in file.offset_keys()}, sep="/"),
            )
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as a model: {error}") from None


def extends(later: Weights, earlier: Weights) -> bool:
    """Whether `later` holds every network of `earlier`, unchanged."""
    flat = flatten_dict(later)
    return all(name in flat and np.array_equal(flat[name], value) for name, value in flatten_dict(earlier).items())
