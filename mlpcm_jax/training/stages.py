"""The stages of MLPCM, and which stages a config has."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.diffusion.consistency import consistency_function, distillation_loss
from mlpcm_jax.diffusion.matching import matching_losses
from mlpcm_jax.diffusion.schedule import STEPS, add_noise, denoising_loss, stratified
from mlpcm_jax.inference.generation import class_slots, networks, point_denoiser, run_vae, upper_denoiser
from mlpcm_jax.inference.model import Model
from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.models.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.models.vae import VAE
from mlpcm_jax.training import validation
from mlpcm_jax.training.config import AnyConfig, Config, LilaRunConfig
from mlpcm_jax.training.lila_stage import AutoencoderStage
from mlpcm_jax.training.stage import Inputs, Metrics, Stage


class VAEStage(Stage[Config]):
    name = "vae"
    model_settings = ("points", "latents", "vae")

    @property
    def networks(self) -> set[str]:
        return {"vae"}

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        return validation.reconstructions(model, unseen)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"vae": VAE(self.config.model).init(key, points)["params"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 2, with every term summed over a shape, plus the upper levels' Chamfer loss."""
        model, settings, points = self.config.model, self.config.vae, inputs.points
        noise_key, dropout_key = jax.random.split(inputs.key)
        decoded, encoding = run_vae(model, weights, "__call__", points, noise_key, dropout=dropout_key)
        # Levels are named as in the paper: z0 is the points and the last is the shape code.
        top = len(encoding.upper.values)
        kl = {f"kl_z{top - i}": posterior.kl().mean() for i, posterior in enumerate(encoding.posteriors)}
        coarse = {
            f"coarse_z{top - i}": ops.chamfer(places, points, squared=False, implementation=model.implementation).mean()
            for i, places in enumerate(encoding.upper.places)
        }
        metrics = kl | coarse
        if model.latents.point_level:
            metrics["reconstruction"] = jnp.abs(decoded - points).sum((1, 2)).mean()
        metrics["kl_weight"] = settings.kl_weight * jnp.minimum(
            (inputs.step + 1) / max(1, settings.anneal_share * settings.steps), 1
        )
        loss = metrics["kl_weight"] * sum(kl.values()) + settings.coarse_weight * sum(coarse.values())
        return loss + metrics.get("reconstruction", 0), metrics


class PriorStage(Stage[Config]):
    name = "prior"
    model_settings = ("denoiser", "upper_prior", "prediction")

    @property
    def networks(self) -> set[str]:
        return networks(self.config.model, "ddim")

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        return validation.samples(model, unseen, "ddim", 20)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        model = self.config.model
        encoding, time = run_vae(model, frozen, "encode", points), jnp.ones(len(points))
        made = {}
        if model.latents.point_level:
            made["teacher"] = PointDenoiser(model).init(key, encoding.points, time, encoding.upper)
        if model.upper_prior.kind == "learned":
            for level, (values, slots) in enumerate(zip(encoding.upper.values, encoding.slots, strict=True)):
                made[f"upper_{level}"] = UpperDenoiser(model).init(jax.random.fold_in(key, level), values, time, slots)
        return {name: variables["params"] for name, variables in made.items()}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 7 for Z⁰, plus the same for each upper level whose prior is learned."""
        model, settings = self.config.model, self.config.prior
        encode_key, point_key, dropout_key, upper_key = jax.random.split(inputs.key, 4)
        encoding = run_vae(model, weights, "encode", inputs.points, encode_key)
        metrics = {}
        if model.latents.point_level:
            teacher = point_denoiser(model, weights["teacher"], encoding.upper, dropout_key)
            metrics["denoising_z0"] = denoising_loss(
                teacher, encoding.points, point_key, settings.time_power, on_noise=model.prediction != "v"
            )
        if model.upper_prior.kind == "learned":
            # These networks are cheap beside the encoder, so each shape is noised several times.
            repeated = jax.tree.map(
                lambda rows: jnp.repeat(rows, settings.upper_draws, 0), (encoding.upper.values, encoding.slots)
            )
            for level, (values, slots) in enumerate(zip(*repeated, strict=True)):
                metrics[f"denoising_z{len(encoding.slots) - level}"] = denoising_loss(
                    upper_denoiser(model, weights[f"upper_{level}"], slots),
                    values,
                    jax.random.fold_in(upper_key, level),
                    power=1.0,
                )
        return sum(metrics.values(), jnp.zeros(())), metrics


class DistillStage(Stage[Config]):
    name = "distill"
    model_settings = ()

    @property
    def networks(self) -> set[str]:
        return {"student"}

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        return validation.samples(model, unseen, "consistency", 4)

    @property
    def target_ema(self) -> float:
        return self.config.distill.target_ema

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"student": frozen["teacher"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 12, with the teacher's step inside. Dropout is off, as it would set student and target apart."""
        model, settings = self.config.model, self.config.distill
        encode_key, loss_key = jax.random.split(inputs.key)
        encoding = run_vae(model, weights, "encode", inputs.points, encode_key)
        student, slow, teacher = (
            point_denoiser(model, params, encoding.upper)
            for params in (weights["student"], inputs.target["student"], weights["teacher"])
        )
        loss = distillation_loss(
            student,
            slow,
            teacher,
            encoding.points,
            loss_key,
            solver=settings.solver,
            intervals=settings.intervals,
            power=settings.time_power,
            huber=settings.huber,
        )
        return loss, {}


class ClassStage(Stage[Config]):
    """A prior over the shape code, given the class. Everything below the code follows from it, as it is."""

    name = "classes"
    model_settings = ("classes",)

    @property
    def networks(self) -> set[str]:
        return {"class_prior"}

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.model.classes

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        shown = self.classes[: validation.SHAPES_SHOWN]
        return {}, {name: model.sample(validation.SHAPES_SHOWN, label=name) for name in shown}

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        model = self.config.model
        code, slots = jnp.zeros((1, *model.latents.upper_shapes[0])), class_slots(model, jnp.zeros(1, jnp.int32))
        return {"class_prior": UpperDenoiser(model).init(key, code, jnp.ones(1), slots)["params"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        model, (encode_key, noise_key) = self.config.model, jax.random.split(inputs.key)
        code = run_vae(model, weights, "encode", inputs.points, encode_key).upper.values[0]
        code, labels = (jnp.repeat(rows, self.config.classes.draws, 0) for rows in (code, inputs.labels))
        denoiser = upper_denoiser(model, weights["class_prior"], class_slots(model, labels))
        return denoising_loss(denoiser, code, noise_key, power=1.0), {}


class RefineStage(Stage[Config]):
    """A copy of the student whose samples, and not whose trajectories, are made to match the teacher's."""

    name = "refine"
    model_settings = ()

    @property
    def networks(self) -> set[str]:
        return {"refined"}

    @property
    def rate_factors(self) -> dict[str, float]:
        return {"critic": self.config.refine.critic_factor}

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        return validation.samples(model, unseen, "consistency", 1)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"refined": frozen["student"], "critic": frozen["teacher"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Each shape's upper latents get a sample from pure noise, and another from that one noised again."""
        model, latest = self.config.model, self.config.refine.latest
        encode_key, noise_key, time_key, loss_key = jax.random.split(inputs.key, 4)
        encoding = run_vae(model, weights, "encode", inputs.points, encode_key)
        generator = point_denoiser(model, weights["refined"], encoding.upper)
        twice = jax.tree.map(lambda rows: jnp.repeat(rows, 2, 0), encoding.upper)
        teacher, critic = (point_denoiser(model, weights[name], twice) for name in ("teacher", "critic"))
        noise = jax.random.normal(noise_key, (2, *encoding.points.shape), jnp.float32)
        first = consistency_function(generator, noise[0], jnp.full(len(inputs.points), STEPS, jnp.float32))
        time = jnp.maximum(1, latest * stratified(time_key, len(first)) ** 2)
        again = consistency_function(generator, add_noise(jax.lax.stop_gradient(first), noise[1], time), time)
        made = jnp.stack([first, again], 1).reshape(-1, *first.shape[1:])  # Side by side, so they stay on their device.
        matching, denoising = matching_losses(made, teacher, critic, loss_key, latest)
        return matching + denoising, {"matching": matching, "critic": denoising}


def stages(config: AnyConfig) -> list[Stage]:
    """The stages that `config` has, in order."""
    if isinstance(config, LilaRunConfig):
        return [AutoencoderStage(config)]
    latents = config.model.latents
    wanted: dict[type, object] = {
        VAEStage: True,
        PriorStage: networks(config.model, "ddim"),
        DistillStage: latents.point_level,
        ClassStage: config.classes.steps and config.model.classes and latents.code_size,
        RefineStage: config.refine.steps and latents.point_level,
    }
    return [stage(config) for stage, present in wanted.items() if present]
