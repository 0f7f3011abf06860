"""Which shapes to train on, and how to present them."""

from dataclasses import dataclass
from typing import Literal

from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import Count, Natural, NonNegative, Rate


@dataclass(frozen=True)
class Reading:
    """How files become clouds."""

    mesh_points: Count = 15_000
    """Points sampled from each mesh, by area."""
    key: str = ""
    """The array of an NPZ or HDF5 file, or the TFDS feature; "" looks for a usual name."""
    bin_columns: Natural = 0
    """Floats a point in .bin files; 0 goes by each file's name and values."""
    min_range: NonNegative = 0.0
    """For scans: points this near the origin are missing returns, and are dropped."""
    skip_damaged: bool = False
    """List and leave out files that cannot be read, in place of stopping."""


@dataclass(frozen=True)
class DataConfig(Reading):
    path: str = ""
    """A folder or file of shapes, a TFDS dataset (its folder, or "tfds:name"), or "builtin"."""
    classes: str = ""
    """Folder names or ShapeNet synsets, joined by commas; "" takes all."""
    conditions: str = "auto"
    """An NPZ file with a vector for each shape, or "none". "auto" takes the folder's conditions.npz if it has one."""
    builtin_shapes: Count = 1024
    """How many procedural shapes "builtin" has."""
    validation_share: Rate = 0.1
    """The fraction held out, up to 1,000 shapes, where the data has no split of its own."""
    hold_out: Literal["shapes", "drives"] = "shapes"
    """Single "shapes", or entire "drives": files whose paths differ only in a last number."""
    prepared_path: str = ""
    """Where TFDS datasets are kept; "" is the user's cache folder."""
    memory_gb: NonNegative = 4.0
    """A larger dataset is read from disk at each step."""
    pool: Natural = 0
    """Train on only this many leading points of each file; 0 takes all."""
    normalization: Literal["auto", "global", "per_shape", "moments", "sphere"] = "auto"
    """One "global" frame, or each shape's box ("per_shape"), "moments" or "sphere". "auto" is "global" unless sizes or
    positions differ widely."""
    up: Literal["auto", "x", "y", "z"] = "auto"
    """The axis that points up in the files, for pictures and poses. "auto" tells "y" from "z" by the shapes."""
    front: Literal["+x", "-x", "+y", "-y", "+z", "-z"] = "+x"
    """Where the shapes face, which gives `front=` its meaning in an edit."""
    mirror: Literal["none", "x", "y", "z"] = "none"
    """Reflect half of the shapes along "x", "y" or "z"."""
    stretch: Rate = 0.0
    """Scale each axis at random by up to this fraction."""
    rotate: Literal["none", "x", "y", "z", "any"] = "none"
    """Turn each shape at random about "x", "y", "z" or "any" axis."""

    def __post_init__(self) -> None:
        require("://" not in self.prepared_path, "prepared_path must be a local folder")
