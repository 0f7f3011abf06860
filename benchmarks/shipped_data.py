"""Writes the training set of the shipped `chair` and `furniture`: ModelNet10's classes, and ShapeNet's chairs.

Each training shape is also written mirrored. `data.mirror` cannot do that, as the classes differ in their left-right
axis, and mirroring a sofa along the other would turn it round.
"""

import argparse
from pathlib import Path

import numpy as np
from split_shipped import CHAIRS

_MIRRORED_ALONG_X = ("bathtub", "desk", "dresser", "monitor", "night_stand", "sofa")
_CHAIR_COPIES = 3  # So that `chair` gets a third of the training.


def write_class(source: Path, out: Path, copies: int = 1) -> None:
    flip = np.array([-1, 1, 1] if out.name in _MIRRORED_ALONG_X else [1, 1, -1], np.int8)
    for split in ("train", "val"):
        (out / split).mkdir(parents=True)
        for file in (source / split).glob("*.npy"):
            points = np.load(file)
            for i, cloud in enumerate([points, points * flip] * copies if split == "train" else [points]):
                np.save(out / split / f"{file.stem}_{i}.npy", cloud)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("furniture", type=Path, help="a folder for each class, with .npy clouds in train and val")
    parser.add_argument("chairs", type=Path, help="a folder with .npy clouds in train and val")
    parser.add_argument("out", type=Path, help="a new folder")
    flags = parser.parse_args()
    for folder in flags.furniture.iterdir():
        write_class(folder, flags.out / folder.name)
    write_class(flags.chairs, flags.out / CHAIRS, _CHAIR_COPIES)
