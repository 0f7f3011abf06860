import importlib
import json

import jax
import numpy as np
import pytest
from conftest import shared, tiny_config
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist, jensenshannon

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.metrics import evaluate, protocol, scores
from mlpcm_jax.metrics.appearance import appearance

pairwise_module = importlib.import_module("mlpcm_jax.metrics.pairwise")
CD = {"distances": ("cd",)}


def shapes(count, name="chair", seed=0, points=64):
    return np.stack([procedural.shape(name, np.random.default_rng([seed, i]), points) for i in range(count)])


@pytest.fixture(scope="module")
def peers():
    return dict(np.load(shared("oracles/peers.npz")))


def check_scores(found, peers, size):
    for label in ("CD", "EMD"):
        for ours, theirs in {
            "1nna": f"1-NN-{label}-acc",
            "1nna_reference": f"1-NN-{label}-acc_t",
            "1nna_generated": f"1-NN-{label}-acc_f",
            "cov": f"lgan_cov-{label}",
            "mmd": f"lgan_mmd-{label}",
        }.items():
            assert found[f"{ours}_{label.lower()}"] == pytest.approx(peers[f"score_{theirs}_{size}"], rel=1e-3)
    assert found["jsd"] == pytest.approx(peers[f"score_jsd_{size}"], rel=1e-6)


@pytest.mark.parametrize("size", [256, pytest.param(2048, marks=pytest.mark.slow)])
def test_scores_equal_the_peers(peers, size):
    found = evaluate(peers["gen"][:, :size], peers["ref"][:, :size])
    assert set(found) == {"jsd", *(f"{name}_{label}" for name in ("1nna", "cov", "mmd") for label in ("cd", "emd"))}
    check_scores(found | found.sides, peers, size)


@pytest.mark.parametrize(("size", "count"), [(256, 24), (2048, 3), pytest.param(2048, 24, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "distance"), [("cd", "cd"), ("emd", "lion"), ("emd_pointflow", "pointflow")])
def test_matrices_equal_the_peers(peers, size, count, name, distance):
    sets = {key: peers[key][:count, :size] for key in ("ref", "gen")}
    for a, b in (("ref", "gen"), ("ref", "ref"), ("gen", "gen")):
        found = mj.metrics.pairwise(sets[a], None if a == b else sets[b], distance)
        np.testing.assert_allclose(found, peers[f"{name}_{a}_{b}_{size}"][:count, :count], rtol=1e-3)


def test_pairwise_over_many_tiles(monkeypatch):
    monkeypatch.setattr(pairwise_module.Matrix, "_tile_size", 4 * jax.device_count())
    a, b = shapes(5), shapes(3, "table", points=40)
    wanted = [[(t := cdist(x, y, "sqeuclidean")).min(0).mean() + t.min(1).mean() for y in b] for x in a]
    np.testing.assert_allclose(mj.metrics.pairwise(a, b), wanted, rtol=1e-4)
    np.testing.assert_allclose(mj.metrics.pairwise(a, None, "exact"), mj.metrics.pairwise(a, a, "exact"), atol=1e-6)


def test_scores_of_known_cases():
    reference = shapes(20)
    assert evaluate(reference, reference, **CD) == pytest.approx(
        {"1nna_cd": 0, "cov_cd": 1, "mmd_cd": 0, "jsd": 0}, abs=1e-6
    )
    assert evaluate(shapes(20, "airplane"), reference, **CD)["1nna_cd"] == 1
    assert evaluate(reference[[3] * 20], reference, **CD)["cov_cd"] == 1 / 20


def test_jsd_is_scipys(random):
    a, b = random.integers(5, size=(2, 100))
    assert scores.jensen_shannon(a, b) == pytest.approx(jensenshannon(a, b, 2) ** 2)
    assert scores.occupancy(np.full((1, 7, 3), 9.0)).shape == (1, 10_144)


def test_uncertainty_is_the_spread_between_independent_draws(random):
    def draw():
        r, g = random.normal(size=(2, 100, 8))
        tables = cdist(r, r), cdist(r, g), cdist(g, g)
        return lambda i, j: scores.set_scores(
            *(t[np.ix_(*k)] for t, k in zip(tables, [(i, i), (i, j), (j, j)], strict=True))
        )

    runs = [draw()(np.arange(100), np.arange(100)) for _ in range(300)]
    estimates = [scores.standard_errors(draw(), 100, random) for _ in range(8)]
    for name in ("1nna", "cov", "mmd"):
        ratio = np.mean([each[name] for each in estimates]) / np.std([run[name] for run in runs])
        assert 0.85 < ratio < 1.25, name


def test_novelty_exposes_copying_and_the_baseline_is_real_shapes():
    training, reference = shapes(30, seed=1), shapes(30, seed=2)
    copier = evaluate(training + 1e-3, reference, training=training, **CD)
    assert copier["novelty"] < 0.01
    assert copier.baseline == pytest.approx(evaluate(training, reference, **CD))
    assert evaluate(shapes(30, seed=3), reference, training=training, **CD)["novelty"] == pytest.approx(1, abs=0.15)


def test_units_and_place_change_only_mmd():
    generated, reference = shapes(6, seed=1).astype(float), shapes(6).astype(float)
    near, far = evaluate(generated * 10, reference * 10), evaluate(generated * 1000 + 5e6, reference * 1000 + 5e6)
    assert far == pytest.approx({name: value * (1e4 if "mmd" in name else 1) for name, value in near.items()}, rel=1e-3)
    assert near["mmd_cd"] == pytest.approx(100 * evaluate(generated, reference, **CD)["mmd_cd"], rel=1e-3)


@pytest.mark.parametrize("name", ["lion", "pvd"])
def test_per_shape_ignores_each_generated_shape_s_frame(name, random):
    generated, reference, options = shapes(6, seed=1), shapes(6), {"protocol": name, "normalization": "per_shape", **CD}
    moved = generated * random.uniform(1, 9, (6, 1, 1)) + random.normal(size=(6, 1, 3))
    assert evaluate(moved, reference, **options) == pytest.approx(evaluate(generated, reference, **options), rel=1e-2)
    normalized = protocol.per_shape(moved, name, reference)
    if name == "lion":
        np.testing.assert_allclose(np.abs(normalized).max((1, 2)), 0.5, atol=1e-6)
    else:
        np.testing.assert_allclose(normalized.mean(1), reference.mean(1), atol=1e-6)


def test_protocols_take_their_own_rows(random):
    file = np.arange(15_000.0)[:, None].repeat(3, 1)
    assert protocol.select([file], 2048, "lion", random)[0, [0, -1], 0].tolist() == [0, 2047]
    assert protocol.select([file], 2048, "pvd", random)[0, [0, -1], 0].tolist() == [10_000, 12_047]
    assert protocol.select([file[:9000]], 2048, "lion", random).mean() == pytest.approx(4500, rel=0.05)


def test_unequal_sets_are_cut_to_one_size():
    with pytest.warns(UserWarning, match="9 generated and 5 reference"):
        found = evaluate(shapes(9, seed=1), shapes(5), **CD)
    assert (found.settings["shapes_scored"], found.settings["shapes_given"]["generated"]) == (5, 9)


@pytest.mark.parametrize(
    ("generated", "options", "message"),
    [
        (shapes(4, points=50), {}, r"generated\[0\] has 50 points"),
        (shapes(4) * [[[1]], [[np.nan]], [[1]], [[1]]], {}, r"generated\[1\] has points that are not finite"),
        (shapes(4) * 2, {}, "different scales"),
        (shapes(4) + 1, {}, "different places"),
        (shapes(4).swapaxes(1, 2), {}, r"shape \(N, 3\)"),
        (shapes(1), {}, "at least 2"),
        (shapes(4), {"emd": "sinkhorn"}, "emd must be one of"),
        (shapes(4), {"protocol": "pvd", "points": 32}, "15,000-point files"),
        (shapes(4, seed=1), {"training": shapes(4), **CD}, "also training shapes"),
    ],
)
def test_no_silent_score(generated, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(generated, shapes(4), **options)


def test_the_reference_matrix_is_computed_once(tmp_path, monkeypatch):
    pending, compute = [], pairwise_module.compute

    def counting(matrices, progress):
        pending.append(sum(matrix.pending for matrix in matrices))
        return compute(matrices, progress)

    monkeypatch.setattr("mlpcm_jax.metrics.evaluation.compute", counting)
    generated, reference = shapes(6, seed=1), shapes(6, seed=77)
    first = evaluate(generated, reference, cache=tmp_path, **CD)
    evaluate(generated, reference, **CD)
    pairwise_module._remembered.clear()
    assert evaluate(generated, reference, cache=tmp_path, **CD) == first
    evaluate(generated, reference * 1.01, cache=tmp_path, **CD)
    assert pending == [66, 51, 51, 66]


def test_command_on_folders_and_on_a_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(pairwise_module, "_SECONDS_WORTH_ANNOUNCING", 0)
    sets = {"made": shapes(4, seed=1), "real/val": shapes(4), "real/train": shapes(5, seed=2)}
    for folder, clouds in sets.items():
        for i, cloud in enumerate(clouds):
            mj.io.write_points(tmp_path / folder / f"{i}.ply", cloud)
    main(["evaluate", f"{tmp_path}/made", f"{tmp_path}/real", f"--training={tmp_path}/real", "--json"])
    printed = capsys.readouterr()
    assert "This will take about" in printed.err
    result = json.loads(printed.out)
    assert result["scores"] == pytest.approx(evaluate(sets["made"], sets["real/val"], training=sets["real/train"]))
    assert result["uncertainty"].keys() == result["scores"].keys()
    assert result["settings"].items() >= {"emd": "lion", "protocol": "lion", "points": 64, "seed": 0}.items()

    main(["evaluate", "chair", f"{tmp_path}/real", "--points=64", "--distances", "cd"])
    assert "1-NNA, CD" in capsys.readouterr().out


def test_training_shapes_are_never_the_reference():
    training = shapes(6, points=15_000)
    resampled = [np.random.default_rng(0).permutation(cloud)[:9000] + np.float32(1e-6) for cloud in training]
    for reference in (training[:, ::-1], resampled):
        with pytest.raises(ValueError, match="also training shapes"):
            evaluate(training, reference, training=training, points=512, **CD)
    unseen = shapes(4, seed=1, points=15_000)
    found = evaluate(training[:4], [*unseen, training[0]], training=training, points=512, **CD)
    assert found.settings["shapes_given"]["reference"] == 4


def test_appearance_of_known_clouds(random):
    grid = np.stack([*np.indices((45, 45)).reshape(2, -1), np.zeros(45**2)], 1)
    scattered = grid.max() * random.random(grid.shape) * [1, 1, 0]
    found = appearance(
        np.stack([grid, 1e3 * scattered, grid + (grid[:, :1] > 20) * [0, 0, 9], 9 * random.random(grid.shape)])
    )
    assert found["whole"][:3].tolist() == [1, 1, 0]
    np.testing.assert_allclose(found["flat"], [1, 1, 1, 0], atol=0.01)
    # For a Poisson process in the plane it is √(4 / π - 1).
    np.testing.assert_allclose(found["uneven"][:3], [0, 0.523, 0], atol=0.03)


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_appearance_equals_its_definition(unit, random):
    """Thin clumps, far from the origin, whose gaps only some links bridge."""
    clouds = np.repeat(random.random((30, 12, 3)), 25, 1) + random.normal(size=(30, 300, 3)) * [0.1, 0.1, 0.003]
    clouds[..., 2] *= 0.4
    found = appearance((clouds + 1e4) * unit)
    for i, cloud in enumerate(clouds):
        gaps = np.linalg.norm(cloud[:, None] - cloud, axis=-1)
        joined = gaps <= 0.05 * np.linalg.norm(np.ptp(cloud, axis=0)) * np.sqrt(2048 / 300)
        variances = np.linalg.eigvalsh([np.cov(near.T) for near in cloud[gaps.argsort(1)[:, :9]]])
        nearest = np.sort(gaps, 1)[:, 1]
        assert found["whole"][i] == (csgraph.connected_components(joined)[0] == 1)
        assert found["flat"][i] == np.mean(variances[:, 0] < 0.005 * variances.sum(1))
        assert found["uneven"][i] == pytest.approx(nearest.std() / nearest.mean(), rel=1e-4)
    assert 0 < found["whole"].mean() < 1


def test_a_model_is_scored_as_it_was_trained_against_its_own_class_and_unseen_shapes(tmp_path, capsys, random):
    for i in range(40):
        name = ("lamp", "table")[i % 2]
        mj.io.write_points(tmp_path / f"data/{name}/{i}.npy", (1 + i) ** 2 * procedural.shape(name, random, 256))
    model = mj.train(tiny_config(data__path=str(tmp_path / "data"), data__validation_share=0.3), tmp_path / "run")
    held = json.loads((tmp_path / "run/validation.json").read_text())["shapes"]
    capsys.readouterr()
    for flag in ("--label=lamp", "--classes=lamp"):
        main(
            [
                "evaluate",
                f"{tmp_path}/run",
                f"{tmp_path}/data",
                f"--training={tmp_path}/data",
                flag,
                "--json",
                "--distances",
                "cd",
            ]
        )
        result, lamps = json.loads(capsys.readouterr().out), sum("lamp" in name for name in held)
        assert result["settings"]["shapes_given"] == {"reference": lamps, "generated": lamps, "training": 20 - lamps}
        assert result["scores"]["mmd_cd"] < 1
    assert evaluate(model, tmp_path / "data", **CD).settings["normalization"] == "per_shape"


def test_a_damaged_or_read_only_cache_costs_no_score(tmp_path):
    generated, reference = shapes(4, seed=1), shapes(4, seed=78)
    first = evaluate(generated, reference, cache=tmp_path, **CD)
    (entry,) = tmp_path.iterdir()
    for cache, content in ((tmp_path, entry.read_bytes()[:100]), (entry / "below a file", b"")):
        pairwise_module._remembered.clear()
        entry.write_bytes(content)
        assert evaluate(generated, reference, cache=cache, **CD) == first
