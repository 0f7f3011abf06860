import csv

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import checked, imread, logged, perturbed, shared, street, tiny_lila
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural, sources
from mlpcm_jax.lidar import simulation
from mlpcm_jax.lila.comparing import comparing
from mlpcm_jax.lila.model import reconstruct
from mlpcm_jax.lila.network import STATISTICS, Lila, PooledLayer
from mlpcm_jax.metrics.probe import linear_svm
from mlpcm_jax.runtime import cards

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def lila():
    return mj.load("lila")


@pytest.mark.parametrize("points", [2048, 8192, 20_000])
@pytest.mark.parametrize(("skips", "count"), [("ss1", 698_371), ("ss2", 616_451), ("ss3", 628_739), ("ss4", 677_891)])
def test_parameter_counts_are_the_paper_s(skips, count, points):
    network = Lila(checked(presets.load(f"lila:{skips},{points}")).model)
    made, variables = jax.eval_shape(network.init_with_output, KEY, jnp.zeros((1, points, 3)))
    assert made.shape == (1, points, 3)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


def test_the_network_is_the_paper_s_written_plainly(random):
    """With the latent tiled, the skips concatenated, and BatchNorm after every hidden layer."""
    network = Lila(checked(tiny_lila("ss1", model__precision="float32")).model)
    points = random.uniform(-1, 1, (3, 20, 3)).astype(np.float32)
    params = perturbed(jax.jit(network.init)(KEY, points)["params"])

    def layer(rows, kernel, bias, scale, shift):
        rows = rows @ np.asarray(kernel, np.float64) + np.asarray(bias)
        return np.maximum((rows - rows.mean((0, 1))) / np.sqrt(rows.var((0, 1)) + 1e-5) * scale + shift, 0)

    def named(name, rows):
        linear, norm = jax.device_get((params[name]["Linear_0"], params[name]["BatchNorm_0"]))
        return layer(rows, linear["kernel"], linear["bias"], norm["scale"], norm["bias"])

    skips = [points]
    for i in range(3):
        skips.append(named(f"encoder_{i}", skips[-1]))
    rows = np.repeat(layer(skips[-1], **jax.device_get(params["pool"])).max(1, keepdims=True), 20, 1)
    for i in range(3):
        rows = named(f"decoder_{i}", np.concatenate([rows, skips[3 - i]], -1))
    wanted = rows @ params["head"]["kernel"] + params["head"]["bias"]

    with jax.default_matmul_precision("highest"):
        in_training, recorded = network.apply({"params": params}, points, mutable=STATISTICS)
        np.testing.assert_allclose(in_training, wanted, atol=2e-3)
        np.testing.assert_allclose(network.apply({"params": params} | recorded, points), wanted, atol=2e-3)


def test_the_folded_pooling_has_the_plain_gradient(random):
    hidden = random.normal(size=(2, 30, 5)).astype(np.float32)
    params = perturbed(PooledLayer(7).init(KEY, hidden)["params"])
    params["scale"] = params["scale"].at[0].set(-1.0)

    def plain(p, x):
        normalized = jax.nn.standardize(x @ p["kernel"] + p["bias"], (0, 1), epsilon=1e-5)
        return (jax.nn.relu(normalized * p["scale"] + p["shift"]).max(1) ** 2).sum()

    def folded(p, x):
        return (PooledLayer(7).apply({"params": p}, x, mutable=STATISTICS)[0] ** 2).sum()

    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(*(jax.grad(f, (0, 1))(params, hidden) for f in (plain, folded)), atol=1e-3)


def test_the_latent_is_multiplied_once_a_cloud(lila):
    products = [
        line
        for line in reconstruct.lower(lila.config, lila.weights, jnp.zeros((2, 777, 3))).as_text().splitlines()
        if "dot_general" in line
    ]
    inputs = [line.split("->")[0] for line in products]
    assert any("<2x1x1024x" in text for text in inputs)
    assert not any("777x1024x" in text or "777x1280x" in text for text in inputs)


def test_the_unseen_drive_is_reconstructed(lila):
    clouds = np.stack([lila.preprocess(np.load(file)) for file in sorted(shared("data/lidar/val").iterdir())])
    frame = lila.frame(clouds)
    before, after = frame.apply(clouds), frame.apply(lila.reconstruct(clouds))
    assert mj.metrics.chamfer(before, after).mean() <= 3e-5
    assert mj.metrics.emd(before, after, "exact").mean() <= 0.012


def test_the_latent_carries_the_scene(lila, random):
    """With the latent of another place, a cloud is reconstructed far worse, and moves towards that place."""
    sensor = simulation.SENSORS["32 beams"]
    clouds = np.stack([lila.preprocess(simulation.scan(simulation.any_place(random), sensor, random)[0]) for _ in "ab"])
    one, other = lila.frame(clouds).apply(clouds)
    own, swapped = lila.reconstruct(one), lila.reconstruct(one, lila.embed(other))
    assert mj.ops.chamfer(one, swapped) > 10 * mj.ops.chamfer(one, own)
    assert cdist(swapped, other).min(1).mean() < cdist(own, other).min(1).mean()


def test_the_comparing_start_returns_a_cloud_and_moves_only_what_lies_off_it(random):
    network, points = (
        Lila(checked(tiny_lila(model__start="comparing")).model),
        random.uniform(-0.3, 0.3, (1, 50, 3)).astype(np.float32),
    )
    variables = network.init(KEY, points)
    variables["params"] = comparing(variables["params"], KEY)
    made, moved = network.apply(variables, points, points + 0.6, method=Lila.with_strays)
    np.testing.assert_allclose(made, points, atol=1e-3)
    assert np.abs(moved - points - 0.6).mean() > 10 * np.abs(made - points).mean() + 1e-3


def test_features_of_objects_ignore_their_heading_and_decode_to_it(random):
    model, cloud = mj.load("lila-objects"), procedural.shape("chair", random, 1024)[:, [2, 0, 1]]
    turned = cloud[:, [1, 0, 2]] * [-1, 1, 1]
    np.testing.assert_allclose(model.embed(turned)[:-8], model.embed(cloud)[:-8], atol=0.02)
    made = model.decode(model.embed(turned), model.frame(turned))
    assert mj.ops.chamfer(made, turned) < 0.5 * mj.ops.chamfer(made, cloud)


def test_embed_is_a_pure_function(lila, random):
    clouds = (20 * random.normal(size=(2, 100, 3)) + 7).astype(np.float32)
    np.testing.assert_allclose(jax.jit(lila.embed_fn)(lila.weights, clouds), lila.embed(clouds), atol=1e-3)
    gradient = jax.jit(jax.grad(lambda x: lila.embed_fn(lila.weights, x).sum()))(clouds[0])
    assert np.abs(gradient).max() > 0.01
    np.testing.assert_allclose(gradient.sum(0), 0, atol=1e-3)  # Moving a cloud changes nothing.


def test_units_order_and_batching_do_not_matter(lila, random):
    clouds = np.stack([lila.preprocess(street(random)[0])[::4] for _ in range(3)])
    latents, made = lila.embed(clouds), lila.reconstruct(clouds)
    assert (latents.shape, made.dtype) == ((3, 1024), np.float32)
    assert np.linalg.norm(made - clouds, axis=-1).mean() < 0.5
    far = 10 * clouds[1].astype(np.float64) + [5e5, 5e6, 0]
    np.testing.assert_allclose(lila.embed(random.permutation(far)), latents[1], atol=0.05)
    np.testing.assert_allclose((lila.reconstruct(far) - [5e5, 5e6, 0]) / 10, made[1], atol=0.2)
    assert np.abs(lila.reconstruct(clouds, latent=random.normal(size=1024)) - made).mean() > 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed(np.zeros((3, 100))), "must have shape"),
        (lambda model: model.reconstruct(np.full((100, 3), np.nan)), "not finite"),
        (lambda model: model.reconstruct(np.eye(3), latent=np.zeros(5)), "latent must be"),
        (lambda model: model.decode(np.zeros(1024)), "lila:latent"),
    ],
)
def test_bad_arguments_are_named(lila, call, message):
    with pytest.raises(ValueError, match=message):
        call(lila)


def test_a_latent_only_model_learns_and_decodes_without_the_cloud(tmp_path, random):
    config = tiny_lila("latent", model__points=128, autoencoder__steps=120, autoencoder__batch=8, report__pictures=1)
    mj.train(config, tmp_path)
    model = mj.load(tmp_path)
    clouds = np.stack([procedural.shape(name, random, 128) for name in ("airplane", "lamp")])
    made = model.decode(model.embed(clouds), model.frame(clouds), 128)
    np.testing.assert_allclose(made, model.reconstruct(clouds), atol=0.01)
    distances = np.asarray(mj.ops.chamfer(made[:, None], clouds))
    assert (distances.argmin(1) == [0, 1]).all()
    assert model.decode(model.embed(clouds[0]), points=777).shape == (777, 3)
    assert logged(tmp_path, "autoencoder", "validation_chamfer")[0] < 0.05


@pytest.mark.parametrize("pattern", ["drive_{}_{:04d}.npy", "{}/velodyne/{:06d}.npy", "{}/15324029{}.25.npy"])
def test_a_drive_is_never_split(pattern, tmp_path, random):
    for drive, count in zip("abc", (9, 4, 6), strict=True):
        for frame in range(count):
            (path := tmp_path / pattern.format(drive, frame)).parent.mkdir(parents=True, exist_ok=True)
            np.save(path, random.normal(size=(10, 3)))
    config = checked(tiny_lila(data__path=str(tmp_path), data__hold_out="drives"))
    dataset = sources.load(config.data, 8, 0)
    assert {shape.name for shape in dataset.validation} == {pattern.format("b", frame) for frame in range(4)}
    assert len(dataset.train) == 15


def test_reconstruct_writes_clouds_scores_and_a_picture(lila, tmp_path, monkeypatch, random):
    monkeypatch.chdir(tmp_path)
    sweep = street(random)[0]
    for drive in "ab":
        (tmp_path / "sweeps" / drive).mkdir(parents=True)
        np.c_[sweep, np.zeros(len(sweep))].astype("<f4").tofile(f"sweeps/{drive}/000000.bin")
    main(["reconstruct", "sweeps", "--points=512", "--out=out"])
    with (tmp_path / "out/scores.csv").open() as file:
        _, row = csv.DictReader(file)
    given, made = mj.lidar.preprocess(sweep, 512).points, mj.io.read_points("out/b/000000.bin.ply")
    distances = cdist(given, made) / np.linalg.norm(given - given.mean(0), axis=1).max()
    assert float(row["cd"]) == pytest.approx(sum((distances.min(axis) ** 2).mean() for axis in (0, 1)), rel=1e-3)
    assert float(row["emd"]) == pytest.approx(distances[linear_sum_assignment(distances)].mean(), rel=1e-3)
    assert int(row["ground"]) == pytest.approx(0.6 * len(sweep), rel=0.05)
    assert imread("out/before_and_after.png").std() > 0.01
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["reconstruct", "sweeps", "--out=out"])


def test_embed_writes_latents_and_scores_class_folders(lila, tmp_path, monkeypatch, random, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("lamp", "table"):
        for split in ("train", "test"):
            (tmp_path / "set" / name / split).mkdir(parents=True)
            np.save(f"set/{name}/{split}/all.npy", [procedural.shape(name, random, 512) for _ in range(6)])
    main(["embed", "set"])
    assert "100.00% of 12 test shapes in 2 classes" in capsys.readouterr().out
    saved = np.load("embeddings/latents.npz")
    row = list(saved["names"]).index("table/train/all.npy#2")
    assert (saved["labels"][row], saved["splits"][row]) == ("table", "train")
    np.testing.assert_allclose(saved["latents"][row], lila.embed(np.load("set/table/train/all.npy")[2]), atol=0.05)


def test_the_svm_nears_the_best_possible_accuracy_and_ignores_the_test_labels(random):
    labels = np.arange(2000) % 2
    features = (random.normal(size=(2000, 4)) + np.outer(labels, [2, 0, 0, 0])) * [1e-3, 1, 1, 1e3]
    probe = linear_svm(features[:600], labels[:600], features[600:], labels[600:])
    assert probe.accuracy == pytest.approx(0.841, abs=0.03)  # Φ(1).
    flipped = linear_svm(features[:600], labels[:600], features[600:], 1 - labels[600:])
    assert (flipped.c, flipped.accuracy) == (probe.c, pytest.approx(1 - probe.accuracy))


def test_every_device_multiplies_in_full_float32(monkeypatch):
    monkeypatch.setattr(cards, "has_bfloat16", lambda: True)
    model = mj.load("lila")
    text = reconstruct.lower(model.config, model.weights, np.zeros((1, 7, 3), np.float32)).as_text()
    assert "bf16" not in text
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
