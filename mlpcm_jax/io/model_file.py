"""The model format: one safetensors file, with the config, normalisation and format version in its metadata."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from mlpcm_jax.io import migration
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import AnyPath, local_copy, write_bytes

Weights = dict[str, Any]
"""Parameters by network. `docs/api.md` names the networks."""


class Contents(NamedTuple):
    kind: str
    config: dict[str, Any]
    normalization: dict[str, Any]
    weights: Weights


def _checksum(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps([description[name] for name in Contents._fields[:3]]).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return checksum


def write(path: AnyPath, contents: Contents, dtype: type = np.float32) -> None:
    # safetensors writes an array's buffer as it lies, which would scramble one that is not contiguous.
    tensors: dict[str, np.ndarray] = {
        name: np.ascontiguousarray(x, dtype) for name, x in flatten_dict(contents.weights, sep="/").items()
    }
    for name, tensor in tensors.items():
        require(np.isfinite(tensor).all(), f"{name} has weights that are not finite as {tensor.dtype}")
    description = {"format": migration.MODEL_FORMAT, **dict(zip(Contents._fields[:3], contents, strict=False))}
    description["crc32"] = _checksum(description, tensors)
    write_bytes(path, safetensors.numpy.save(tensors, {"mlpcm_jax": json.dumps(description)}))


def _check_intact(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    damaged = "it is damaged, as by a download that stopped"
    if description["crc32"] is not None:
        require(description["crc32"] == _checksum(description, tensors), f"{damaged}: its checksum differs")
        return
    # Without a checksum, what training cannot leave behind has to do: a weight that is huge, or a matrix that turns
    # into zeros part of the way through, or one after another that are all zeros up to the end of the file.
    matrices = [tensor for tensor in tensors.values() if tensor.ndim > 1]
    for name, tensor in tensors.items():
        require((np.abs(tensor) < 1e15).all(), f"{damaged}: {name} has impossible values")
        zeros = np.diff(np.flatnonzero(np.r_[1, tensor.ravel(), 1])).max()
        require(not (tensor.any() and zeros > max(1024, tensor.size // 2)), f"{damaged}: {name} is partly zeros")
    require(any(matrix.any() for matrix in matrices[-4:]), f"{damaged}: it ends in zeros")


def read(path: AnyPath) -> Contents:
    """With float32 weights, however they were stored."""
    try:
        with safetensors.safe_open(local_copy(path), "numpy") as file:
            stored = json.loads((file.metadata() or {}).get("mlpcm_jax", "null"))
            require(stored is not None, "it has no mlpcm-jax metadata")
            description = migration.model_description(stored)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        _check_intact(description, tensors)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read as a model: {error}") from None
    weights = unflatten_dict({name: x.astype(np.float32, copy=False) for name, x in tensors.items()}, sep="/")
    return Contents(description["kind"], description["config"], description["normalization"], weights)


def extends(later: Weights, earlier: Weights) -> bool:
    """Whether `later` holds every network of `earlier`, unchanged."""
    flat = flatten_dict(later)
    return all(name in flat and np.array_equal(flat[name], value) for name, value in flatten_dict(earlier).items())
