"""The sampling API and the model file, on the shipped model."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, shared
from scipy.spatial import KDTree

import mlpcm_jax as mj
from mlpcm_jax.data import procedural
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.metrics.appearance import appearance
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.runtime import settings


@pytest.fixture(scope="module")
def chair():
    return mj.load("chair")


def test_the_shipped_files_are_small():
    assert max(file.stat().st_size for file in ROOT.glob("mlpcm_jax/shipped/*.safetensors")) <= 12e6


@pytest.mark.parametrize(("sampler", "steps"), [(None, None), (None, 1), ("ddim", 8), ("heun", 4), ("ddpm", 12)])
def test_samples_are_chairs_and_not_other_furniture(chair, sampler, steps):
    shapes = chair.sample(8, steps=steps, sampler=sampler)
    assert (shapes.shape, shapes.dtype, type(shapes)) == ((8, 2048, 3), np.float32, np.ndarray)
    assert np.linalg.norm(np.ptp(shapes, axis=1), axis=1) == pytest.approx(1, abs=0.3)
    classes = {
        name: [procedural.shape(name, np.random.default_rng(i), 512) for i in range(8)] for name in procedural.CLASSES
    }
    nearest = {
        name: mj.ops.chamfer(shapes[:, None], np.stack(clouds)).min(1).mean() for name, clouds in classes.items()
    }
    assert min(nearest, key=nearest.get) == "chair"


def test_samples_are_as_near_to_unseen_chairs_as_real_ones(chair):
    def clouds(split, count):
        return np.stack([np.load(file)[:512] for file in sorted(shared(f"data/chairs/{split}").iterdir())[:count]])

    unseen = clouds("val", 100)
    made, real = (
        np.median(mj.ops.chamfer(x[:, None], unseen).min(1)) for x in (chair.sample(30)[:, :512], clouds("train", 30))
    )
    assert made < 1.25 * real


def test_the_first_rows_of_a_sample_cover_all_of_it(chair):
    (whole,), (some,) = chair.sample(1), chair.sample(1, points=256)
    assert np.quantile(KDTree(some).query(whole)[0], 0.99) < 0.1


def test_one_step_makes_whole_chairs_with_flat_faces_and_even_points(chair):
    """Real chairs score 0.91, 0.23 and 0.39."""
    whole, flat, uneven = (appearance(chair.sample(24, steps=1))[name].mean() for name in ("whole", "flat", "uneven"))
    assert whole >= 0.6
    assert 0.12 < flat < 0.4
    assert uneven < 0.45


def test_fewer_steps_start_earlier_only_from_a_coarse_cloud(chair):
    changes = {"start_time": 100.0, "sampling.single_step_time": 40.0}
    assert [settings.replace(chair.config, changes).first_time(steps) for steps in (1, 2, 4, 8)] == [40, 60, 100, 100]
    with pytest.raises(ValueError, match="starts from pure noise"):
        settings.replace(chair.config, changes | {"start_time": 1000.0})


def test_furniture_is_of_the_class_that_is_asked_for_and_faces_one_way():
    furniture = mj.load("furniture")
    assert len(furniture.classes) == 10
    beds, sofas = (furniture.sample(8, steps=1, label=name) for name in ("bed", "sofa"))
    # What stands highest is a bed's head, at -X, and a sofa's back, at -Z.
    for shapes, axis in ((beds, 0), (sofas, 2)):
        highest = np.take_along_axis(shapes[..., axis], np.argsort(shapes[..., 1])[:, -100:], 1)
        assert (highest.mean(1) < 0).sum() >= 7


def test_a_shape_depends_on_its_seed_and_number_alone(chair):
    many, compiled = chair.sample(7, seed=3), sampling.generate._cache_size()
    np.testing.assert_array_equal(chair.sample(5, seed=3), many[:5])
    assert sampling.generate._cache_size() == compiled
    others = [*many[1:], chair.sample(1, seed=4)[0], chair.sample(1, seed=3 + 2**32)[0]]
    assert mj.ops.chamfer(many[0], np.stack(others)).min() > 5e-4
    assert chair.sample(0).shape == (0, 2048, 3)


def test_the_upper_latents_decide_the_shape(chair):
    @jax.jit
    def shape(upper_seed, point_seed):
        upper = sampling.sample_upper(chair.config, chair.weights, jax.random.split(jax.random.key(upper_seed), 4))
        keys = jax.random.split(jax.random.key(point_seed), 4)
        return sampling.sample_points(chair.config, chair.weights, keys, upper, "consistency", 4)

    other_upper, other_noise = (mj.ops.chamfer(shape(0, 0), shape(*seeds)).mean() for seeds in [(1, 0), (0, 1)])
    assert other_upper > 5 * other_noise


@pytest.mark.parametrize("shape", [(777, 3), (2, 3, 100, 3)])
def test_decode_undoes_encode(chair, shape):
    points = procedural.shape("chair", np.random.default_rng(0), np.prod(shape[:-1])).reshape(shape)
    latents = chair.encode(points)
    assert latents.points.shape == (*shape[:-1], 3)
    np.testing.assert_allclose(chair.decode(latents), points, atol=0.01)


def test_other_units_are_encoded_as_the_model_s_are(chair):
    cloud = procedural.shape("chair", np.random.default_rng(0), 777)
    latents = chair.encode(np.stack([cloud, 1000 * cloud + 50, cloud[:, [2, 1, 0]]]))
    same, other = np.linalg.norm(latents.upper.values[0][1:] - latents.upper.values[0][0], axis=(1, 2))
    assert same < other / 2
    np.testing.assert_allclose(chair.decode(latents)[1], 1000 * cloud + 50, atol=10)


def test_map_coordinates_keep_their_detail(chair):
    centre = (500_000.0, 5_200_000.0, 30.0)
    model = mj.Model(chair.config, Normalization("per_shape", centre, 1.0), chair.weights)
    points = procedural.shape("chair", np.random.default_rng(0), 500) + np.array(centre) + 100
    np.testing.assert_allclose(model.decode(model.encode(points)), points, atol=0.02, rtol=0)
    assert len(np.unique(model.sample(1)[0, :, 1])) > 2000


def test_a_saved_model_samples_the_same(chair, tmp_path):
    transposed = jax.tree.map(np.asfortranarray, chair.weights)
    mj.Model(chair.config, chair.normalization, transposed).save(tmp_path / "copy.safetensors")
    np.testing.assert_array_equal(mj.load(tmp_path / "copy.safetensors").sample(2), chair.sample(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.sample(-1), "count must be"),
        (lambda model: model.sample(2.5), "count must be"),
        (lambda model: model.sample(1, seed=-1), "seed must be"),
        (lambda model: model.sample(1, steps=0), "from 1 to 8"),
        (lambda model: model.sample(1, steps=9), "from 1 to 8"),
        (lambda model: model.sample(1, sampler="euler"), "sampler must be"),
        (lambda model: model.encode(np.zeros((3, 100))), "must have shape"),
        (lambda model: model.encode(np.full((100, 3), np.nan)), "not finite"),
        (lambda model: model.decode(np.zeros((100, 4))), "that encode returns"),
    ],
)
def test_bad_arguments_are_named(chair, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(chair)


def test_one_changed_bit_is_noticed_and_half_precision_is_not(chair, tmp_path):
    chair.save(path := tmp_path / "half.safetensors", half=True)
    np.testing.assert_allclose(
        *(jax.tree.leaves(model.weights)[-1] for model in (mj.load(path), chair)), rtol=1e-3, atol=1e-7
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="checksum differs"):
        mj.load(path)


def test_bad_model_files_are_named(tmp_path):
    tensors, whole = {"x": np.zeros(1)}, (ROOT / "mlpcm_jax/shipped/chair.safetensors").read_bytes()
    contents = {
        "cut": whole[:-100],
        "damaged": whole[: len(whole) // 2].ljust(len(whole), b"\0"),
        "is damaged": whole[:-9000] + b"\xff" * 4096 + whole[-4904:],
        "no mlpcm-jax metadata": safetensors.numpy.save(tensors),
        "upgrade": safetensors.numpy.save(tensors, {"mlpcm_jax": json.dumps({"format": 99})}),
    }
    for message, content in contents.items():
        (tmp_path / "cut.safetensors").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            mj.load(tmp_path / "cut.safetensors")
    with pytest.raises(FileNotFoundError, match="no finished training stage"):
        mj.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"shipped model \(chair"):
        mj.load("chiar")
