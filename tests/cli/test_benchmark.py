import json

import numpy as np
import pytest

from mlpcm_jax import ops
from mlpcm_jax.cli import main
from mlpcm_jax.cli.benchmark import _line, h100, models, operations, timing


@pytest.fixture(autouse=True)
def one_call(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_FEWEST_CALLS", 1)


@pytest.mark.thorough
def test_it_reports_the_operations_and_the_models(capsys):
    main(["benchmark", "--only", "ops", "scoring", "model", "lila", "--batch=1", "--most-points=20000", "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for word in ("FPS", "kNN", "Chamfer", "Voxelise", "Devoxelise", "Interpolate"):
        assert any(word in row["name"] and "XLA" in row["others"] for row in rows)
    for_one = {name for name in h100.FIGURES if " 1 × " in name or "All-pairs" in name or "chair: sample(1," in name}
    assert for_one <= {row["name"] for row in rows}
    assert all(row["ours"] > 0 for row in rows)
    assert all(row["in_jit"] > 0 and "SciPy" in row["others"] for row in rows if row["name"].startswith("kNN"))


def test_every_h100_figure_of_an_operation_has_its_row(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr(operations, "chairs", lambda *sizes, seed=0: np.zeros((*sizes, 3), np.float32))
    monkeypatch.setattr(operations, "_features", lambda *_: None)
    names = {case.name for case in (*operations._searches(128, 20_000), *operations._transfers(128))}
    assert {name for name in h100.FIGURES if name.startswith(("FPS", "kNN", "Chamfer", "Vox", "Devox"))} <= names


def test_training_steps_are_timed_with_their_memory():
    (row,) = models.training_rows("lila:cpu,256", {"autoencoder": 2})
    assert row.name == "lila:cpu,256: autoencoder step, batch 2"
    assert row.gibibytes > 4 * 677_891 / 2**30


def test_a_wrong_result_is_not_timed(monkeypatch):
    def wrong(points, count, implementation):
        return np.full(count, float(implementation == "auto")) + 1

    monkeypatch.setattr(ops, "farthest_point_sample", wrong)
    with pytest.raises(FloatingPointError, match="differs from the reference"):
        next(operations.operation_rows(1, 100))


def test_a_line_gives_the_share_the_ratios_and_the_verdict():
    line = _line(timing.Row("row", 2.0, {"XLA": 8.0}, 0.5), h100.Figures("LION", 20.0, 1.0))
    assert " ".join(line.split()) == "row 2 25% XLA 8 (4.0x) LION on an H100 20 (10.0x) H100 target 1 (missed)"
