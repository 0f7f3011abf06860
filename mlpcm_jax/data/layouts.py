"""Decides, for every command, which files of a folder are its shapes, and the split and class of each."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlpcm_jax.data.duplicates import other_formats
from mlpcm_jax.data.synsets import class_name
from mlpcm_jax.io.points import READERS
from mlpcm_jax.runtime.checks import require

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Files that datasets come with, beside their shapes.
_NOT_A_SHAPE = re.compile(
    r"(readme|licen[cs]e|metadata|synsetoffset2category|.*file_?list|.*_files|.*shape_names|modelnet\d+_(train|test))"
    r"\.(txt|csv)|(conditions|latents)\.npz",
    re.IGNORECASE,
)


RECONSTRUCTION_FILES = ("scores.csv", "before_and_after.png")
"""What `mlpcm reconstruct` writes beside its clouds."""


class File(NamedTuple):
    path: Path
    name: str
    """The path below the dataset's folder."""
    label: str
    split: str


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, names in root.walk(follow_symlinks=True, on_error=_raise):
        if (real := folder.resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        below = folder.relative_to(root)
        yield from (below / name for name in sorted(names) if not name.startswith("."))


def parse_classes(text: str) -> list[str]:
    return [class_name(name.strip()) for name in text.split(",") if name.strip()]


def _raise(error: OSError) -> None:
    raise error


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig")


def _benchmark(root: Path, everything: list[Path]) -> tuple[list[Path], dict[Path, str | None]]:
    """The shape files, and each one's split if the dataset lists them apart (None: in no list)."""
    shapes = [path for path in everything if path.suffix.lower() in READERS and not _NOT_A_SHAPE.fullmatch(path.name)]
    if found := [path for path in shapes if path.name == "pointcloud.npz"]:  # ShapeNet-Vol.
        lists = [path for path in everything if path.suffix == ".lst" and path.stem in SPLIT_NAMES]
        splits = {path.parent / model: path.stem for path in lists for model in _text(root / path).split()}
        return found, {path: splits.get(path.parent) for path in found} if splits else {}
    if found := [path for path in shapes if path.name == "model_normalized.obj"]:  # ShapeNetCore.v2.
        rows = csv.DictReader(_text(root / "all.csv").splitlines()) if (root / "all.csv").exists() else ()
        official = {(row["synsetId"].zfill(8), row["modelId"]): row["split"] for row in rows}
        return found, {path: official.get(path.parts[-4:-2]) for path in found} if official else {}  # type: ignore[arg-type]
    if lists := [path for path in everything if re.fullmatch(r"shuffled_(train|val|test)_file_list.json", path.name)]:
        listed = {
            Path(entry).parts[-2:]: path.name.split("_")[1]
            for path in lists
            for entry in json.loads(_text(root / path))
        }
        # ShapeNetPart: <synset>/points/<model>.pts, or <synset>/<model>.txt.
        owners = {path: (path.parent.parent if path.parent.name == "points" else path.parent).name for path in shapes}
        return shapes, {path: listed.get((owner, path.stem)) for path, owner in owners.items()}
    shapes = _without_reconstructions(shapes, everything)
    repeated = other_formats([root / path for path in shapes])
    return [path for path in shapes if root / path not in repeated], {}


def _without_reconstructions(shapes: list[Path], everything: list[Path]) -> list[Path]:
    """A reconstruction is named after its input, as in 000017.bin.ply. They are shapes only where no others are."""
    table, picture = RECONSTRUCTION_FILES
    folders = {path.parent for path in everything if path.name == picture}
    shapes = [path for path in shapes if not (path.name == table and path.parent in folders)]

    def is_made(path: Path) -> bool:
        return Path(path.stem.partition("#")[0]).suffix.lower() in READERS and not folders.isdisjoint(path.parents)

    return [path for path in shapes if not is_made(path)] or shapes


def scan(root: Path, classes: Sequence[str] = ()) -> list[File]:
    """The shapes below `root`, in a fixed order. Those that no folder or list puts in a split are for training."""
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist")
    if root.is_file():
        return [File(root, root.name, "", "train")]
    shapes, listed = _benchmark(root, list(_walk(root)))
    require(shapes, f"{root} holds no shapes ({', '.join(READERS)} files)")

    wanted, own = {class_name(name) for name in classes}, class_name(root.resolve().name)
    files, present = [], {own}
    for path in shapes:
        folders = [class_name(part) for part in path.parent.parts if part.lower() not in SPLIT_NAMES]
        named = next((part.lower() for part in path.parent.parts if part.lower() in SPLIT_NAMES), "train")
        split, chosen = listed.get(path, named), wanted.intersection([own, *folders])
        present.update(folders)
        if split and (chosen or not wanted):
            files.append(
                File(root / path, path.as_posix(), min(chosen, default=[*folders, own][0]), SPLIT_NAMES[split])
            )
    require(wanted <= present, f"{root} has no folder for the classes {', '.join(sorted(wanted - present))}")
    require(files, f"the split lists of {root} name none of its shapes")
    return files
