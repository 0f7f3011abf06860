"""Nothing that a user has made is lost, a bad input stops no other, and a cache never costs a result."""

import argparse
import csv
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, street

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.cli.output import Output
from mlpcm_jax.data import layouts, procedural
from mlpcm_jax.runtime.caches import cache_folder


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_commands_started_together_share_no_file(tmp_path):
    first, second = (Output(argparse.Namespace(out=None, default_out="samples", overwrite=False)) for _ in range(2))
    assert first.write("a", b"1").parent != second.write("a", b"2").parent
    first, second = (Output(argparse.Namespace(out="same", overwrite=False)) for _ in range(2))
    first.claim(["a"]), second.claim(["a"]), first.write("a", b"1")
    with pytest.raises(FileExistsError):
        second.write("a", b"2")
    assert (tmp_path / "same/a").read_bytes() == b"1"


def test_a_file_s_result_depends_on_no_other_and_outputs_are_no_inputs(tmp_path, random):
    names = ["=1+1.ply", "b.ply", "c.ply", "d.ply"]
    for name, cloud in zip(
        names, (random.random((100, 3)), street(random)[0], random.random((5000, 3)), np.eye(3)), strict=True
    ):
        mj.io.write_points(name, cloud)
    os.truncate("d.ply", 130)
    with pytest.raises(SystemExit, match=r"d\.ply: it is cut short"):
        main(["reconstruct", ".", "--no-emd"])
    with (tmp_path / "reconstructions/scores.csv").open() as file:
        rows = [(row["name"], int(row["ground"]) > 0) for row in csv.DictReader(file)]
    assert rows == [("./=1+1.ply", False), ("b.ply", True), ("c.ply", False)]
    made = [mj.io.read_points(f"reconstructions/{name}.ply") for name in names[:3]]
    assert list(map(len, made)) == [100, 2048, 2048]

    for folder in ("embeddings", "embeddings_2"):
        with pytest.raises(SystemExit, match=r"^[^\n]*d\.ply[^\n]*$"):
            main(["embed", "."])
        assert np.load(f"{folder}/latents.npz")["names"].tolist() == names[:3]
    assert len(layouts.scan(tmp_path / "reconstructions")) == 3


def test_meshing_goes_on_after_a_bad_file(tmp_path, random):
    mj.io.write_points("few.ply", np.eye(3))
    mj.io.write_points("good.ply", procedural.shape("lamp", random, 500))
    with pytest.raises(SystemExit, match=r"(?s)2 inputs were left out.*few\.ply.*gone\.ply"):
        main(["mesh", "few.ply", "gone.ply", "good.ply"])
    assert [path.name for path in (tmp_path / "meshes").iterdir()] == ["good.glb"]


def test_a_shape_in_two_formats_counts_once_and_two_shapes_of_one_name_twice(tmp_path, random):
    for kind in ("glb", "ply"):
        main(["sample", "--count=2", f"--mesh={kind}", f"--out=both/{kind}"])
    mj.io.write_points("both/ply/seed0_0000.xyz", mj.io.read_points("both/ply/seed0_0000.ply"))
    assert [file.path.name for file in layouts.scan(tmp_path / "both")] == ["seed0_0000.ply", "seed0_0001.ply"] * 2
    for suffix in ("ply", "npy"):
        mj.io.write_points(f"apart/a.{suffix}", procedural.shape("chair", random, 500))
    assert len(layouts.scan(tmp_path / "apart")) == 2


def test_an_svm_is_not_scored_on_one_class(random, capsys):
    for folder in ("lamp/train", "table/train", "lamp/val"):
        for i in range(3):
            mj.io.write_points(f"set/{folder}/{i}.npy", procedural.shape(folder.split("/")[0], random, 100))
    main(["embed", "set"])
    assert "no linear SVM: a linear SVM's accuracy needs test shapes of at least 2" in capsys.readouterr().out


def test_a_cache_that_cannot_be_made_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    mj.io.write_points(cache_folder("distances") / "a.npy", np.eye(3))
    assert tmp_path not in cache_folder("distances").parents


@pytest.mark.thorough
def test_a_cut_program_in_the_cache_is_replaced_without_a_word(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}

    def sample():
        result = subprocess.run([sys.executable, ROOT / "sample.py", "--count=1"], env=variables, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        return max(cache_folder("compiled").iterdir(), key=lambda file: file.stat().st_size)

    os.truncate(entry := sample(), 100)
    assert sample() == entry
    assert entry.stat().st_size > 1000
