"""The stages of MLPCM's training."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.diffusion.consistency import consistency_function, distillation_loss
from mlpcm_jax.diffusion.matching import matching_losses
from mlpcm_jax.diffusion.schedule import add_noise, denoising_loss, stratified
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm import validation
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.mlpcm.networks.hierarchy import Context
from mlpcm_jax.mlpcm.networks.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.mlpcm.networks.vae import VAE, Encoding
from mlpcm_jax.mlpcm.sampling import coarse_start, hidden_condition, networks, point_denoiser, run_vae, upper_denoiser
from mlpcm_jax.mlpcm.stage_config import Config
from mlpcm_jax.training.config import StageConfig
from mlpcm_jax.training.stage import Inputs, Metrics, Stage
from mlpcm_jax.training.validation import Report

_PATCH_POINTS = 256  # Of each shape, on which a graph decoder is trained.
_DROPOUT_STREAM = 1000  # Folded into a step's key, apart from the few keys that are split from it.


def _repeated(tree: Any, times: int) -> Any:
    """Each shape's copies lie side by side, so they stay on its device."""
    return jax.tree.map(lambda rows: jnp.repeat(rows, times, 0), tree)


def _restraint(stage: Stage) -> float:
    """Of the learning rate of a network that would learn a few fine-tuning shapes by heart."""
    finetune, seen = stage.config.finetune, stage.settings.steps * stage.settings.batch
    return min(1, finetune.most_passes * finetune.familiar_shapes / seen) if finetune.familiar_shapes else 1


class VAEStage(Stage[Config]):
    name = "vae"

    @property
    def rate_factors(self) -> dict[str, float]:
        return {"vae": _restraint(self)}

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "latents", "vae", "decoder_layers")

    @property
    def networks(self) -> set[str]:
        return {"vae"}

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
        return validation.reconstructions(model, unseen)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"vae": VAE(self.config.model).init(key, points)["params"]}

    def _reconstruction(self, weights: Weights, latent_points: Array, points: Array, dropout: Array) -> Array:
        """The L1 error summed over a shape. A graph decoder is local, so a patch around any point stands for all."""
        model, count = self.config.model, points.shape[1]
        if model.decoder_layers and count > _PATCH_POINTS:
            patch = ops.knn(points[:, :1], points, _PATCH_POINTS, implementation=model.implementation)[1][:, 0]
            latent_points, points = ops.gather(latent_points, patch), ops.gather(points, patch)
        decoded = run_vae(model, weights, "decode", latent_points, dropout=dropout)
        return jnp.abs(decoded - points).sum((1, 2)).mean() * (count / points.shape[1])

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 2, with every term summed over a shape, plus the upper levels' Chamfer loss."""
        model, settings, points = self.config.model, self.config.vae, inputs.points
        noise_key, dropout_key = jax.random.split(inputs.key)
        encoding = run_vae(model, weights, "encode", points, noise_key, dropout=dropout_key)
        # Levels are named as in the paper: z0 is the points and the last is the shape code.
        top = len(encoding.upper.values)
        kl = {f"kl_z{top - i}": posterior.kl().mean() for i, posterior in enumerate(encoding.posteriors)}
        coarse = {
            f"coarse_z{top - i}": ops.chamfer(cloud, points, squared=False, implementation=model.implementation).mean()
            for i, cloud in enumerate(encoding.upper.positions)
        }
        metrics = kl | coarse
        if model.latents.point_level:
            metrics["reconstruction"] = self._reconstruction(weights, encoding.points, points, dropout_key)
        metrics["kl_weight"] = settings.kl_weight * jnp.minimum(
            (inputs.step + 1) / max(1, settings.anneal_share * settings.steps), 1
        )
        loss = metrics["kl_weight"] * sum(kl.values()) + settings.coarse_weight * sum(coarse.values())
        return loss + metrics.get("reconstruction", 0), metrics


class _LatentStage(Stage[Config]):
    """A stage that learns from the frozen VAE's latents, and from each shape's condition."""

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ()

    @property
    def condition_size(self) -> int:
        return self.config.model.condition_size

    def encode(self, weights: Weights, inputs: Inputs, key: Array) -> tuple[Encoding, Context]:
        """Some shapes' conditions are hidden, so that one network is also the unconditional one that guidance needs."""
        encoding = run_vae(self.config.model, weights, "encode", inputs.points, key)
        if inputs.condition is None:
            return encoding, Context(encoding.upper)
        kept = jax.random.bernoulli(
            jax.random.fold_in(inputs.key, _DROPOUT_STREAM),
            1 - self.config.prior.condition_dropout,
            (len(inputs.points), 1, 1),
        )
        return encoding, Context(encoding.upper, kept * inputs.condition[:, None])


class PriorStage(_LatentStage):
    name = "prior"
    code_draws = 1
    """How many times as often as the super-points the shape code is noised."""

    @property
    def model_groups(self) -> tuple[str, ...]:
        groups: tuple[str, ...] = ("conditioning", "condition") if self.condition_size else ()
        if "teacher" in self.networks:
            groups += ("backbone", "custom_backbone", "denoiser", "graph", "prediction", "start_time")
        return (
            groups
            if self.networks == {"teacher"} and self.config.prior.upper_steps_factor
            else (*groups, "upper_prior")
        )

    def loss_settings(self) -> dict[str, Any]:
        apart = self.networks == {"teacher"}
        return {name: x for name, x in super().loss_settings().items() if not (apart and "upper_" in name)}

    @property
    def networks(self) -> set[str]:
        every = networks(self.config.model, "ddim")
        return {"teacher"} if self.config.prior.upper_steps_factor and "teacher" in every else every

    @property
    def rate_factors(self) -> dict[str, float]:
        return dict.fromkeys(self.networks - {"teacher"}, _restraint(self))

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
        return validation.samples(model, unseen, "ddim", 20)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        model, time = self.config.model, jnp.ones(len(points))
        encoding, condition = run_vae(model, frozen, "encode", points), hidden_condition(model, len(points))
        made = {}
        if "teacher" in self.networks:
            made["teacher"] = PointDenoiser(model).init(key, encoding.points, time, Context(encoding.upper, condition))
        for level, (values, anchors) in enumerate(zip(encoding.upper.values, encoding.anchors, strict=True)):
            if (name := f"upper_{level}") in self.networks:
                made[name] = UpperDenoiser(model).init(jax.random.fold_in(key, level), values, time, anchors, condition)
        return {name: variables["params"] for name, variables in made.items()}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 7 for Z⁰, plus the same for each upper level whose prior is learned."""
        model, settings = self.config.model, self.config.prior
        encode_key, point_key, dropout_key, upper_key = jax.random.split(inputs.key, 4)
        (encoding, context), metrics = self.encode(weights, inputs, encode_key), {}
        if "teacher" in self.networks:
            teacher = point_denoiser(model, weights["teacher"], context, dropout_key)
            metrics["denoising_z0"] = denoising_loss(
                teacher, encoding.points, point_key, settings.time_power, model.prediction != "v", model.start_time
            )
        # These networks are cheap beside the encoder, so each shape is noised several times.
        for level, rows in enumerate(zip(encoding.upper.values, encoding.anchors, strict=True)):
            if (name := f"upper_{level}") in self.networks:
                draws = settings.upper_draws * (self.code_draws if level == 0 else 1)
                values, anchors, condition = _repeated((*rows, context.condition), draws)
                denoiser = upper_denoiser(model, weights[name], anchors, condition)
                loss = denoising_loss(denoiser, values, jax.random.fold_in(upper_key, level), power=1.0)
                metrics[f"denoising_z{len(encoding.anchors) - level}"] = loss
        return sum(metrics.values(), jnp.zeros(())), metrics


class UpperStage(PriorStage):
    """The upper priors alone. They need many shapes of few numbers, where the teacher needs few of many."""

    name, part_of = "upper", "prior"
    code_draws = 6

    @property
    def settings(self) -> StageConfig:
        prior = self.config.prior
        steps, batch = max(1, round(prior.upper_steps_factor * prior.steps)), prior.upper_batch_factor * prior.batch
        return dataclasses.replace(prior, steps=steps, batch=batch)

    @property
    def networks(self) -> set[str]:
        return networks(self.config.model, "ddim") - {"teacher"}

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
        return validation.samples(validation.coarse_only(model), unseen, "ddim", 1)


class DistillStage(_LatentStage):
    name = "distill"

    @property
    def networks(self) -> set[str]:
        return {"student"}

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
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
        encoding, context = self.encode(weights, inputs, encode_key)
        student, target, teacher = (
            point_denoiser(model, params, context)
            for params in (weights["student"], inputs.target["student"], weights["teacher"])
        )
        loss = distillation_loss(
            student,
            target,
            teacher,
            encoding.points,
            loss_key,
            solver=settings.solver,
            intervals=settings.intervals,
            power=settings.time_power,
            huber=settings.huber,
            latest=model.start_time,
        )
        return loss, {}


class ClassStage(Stage[Config]):
    """Adds to an unconditional model a prior over the shape code given the condition. The rest follows the code."""

    name = "classes"

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("condition",)

    @property
    def networks(self) -> set[str]:
        return {"class_prior"}

    @property
    def condition_size(self) -> int:
        return self.config.model.condition.size

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
        return validation.classes(model, unseen)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        model, condition = self.config.model, jnp.zeros((len(points), 1, self.condition_size))
        encoding = run_vae(model, frozen, "encode", points)
        arguments = encoding.upper.values[0], jnp.ones(len(points)), encoding.anchors[0], condition
        return {"class_prior": UpperDenoiser(model).init(key, *arguments)["params"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        model, (encode_key, noise_key) = self.config.model, jax.random.split(inputs.key)
        encoding = run_vae(model, weights, "encode", inputs.points, encode_key)
        rows = encoding.upper.values[0], encoding.anchors[0], inputs.condition[:, None]
        code, anchors, condition = _repeated(rows, self.config.classes.draws)
        return denoising_loss(
            upper_denoiser(model, weights["class_prior"], anchors, condition), code, noise_key, 1.0
        ), {}


class RefineStage(_LatentStage):
    """A copy of the student whose samples, and not whose trajectories, are made to match the teacher's."""

    name = "refine"

    @property
    def networks(self) -> set[str]:
        return {"refined"}

    @property
    def rate_factors(self) -> dict[str, float]:
        return {"critic": self.config.refine.critic_factor}

    def validate(self, model: Model, unseen: np.ndarray) -> Report:
        return validation.samples(model, unseen, "consistency", 1)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"refined": frozen["student"], "critic": frozen["teacher"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Each shape's upper latents get a first step, and a later one from that sample noised again."""
        model, latest = self.config.model, min(self.config.refine.latest, self.config.model.start_time)
        encode_key, noise_key, time_key, loss_key = jax.random.split(inputs.key, 4)
        encoding, context = self.encode(weights, inputs, encode_key)
        generator = point_denoiser(model, weights["refined"], context)
        teacher, critic = (
            point_denoiser(model, weights[name], _repeated(context, 2)) for name in ("teacher", "critic")
        )
        noise = jax.random.normal(noise_key, (2, *encoding.points.shape), jnp.float32)

        def step(clean: Array, time: Array, noise: Array) -> Array:
            return consistency_function(generator, add_noise(jax.lax.stop_gradient(clean), noise, time), time)

        share = stratified(jax.random.fold_in(time_key, 1), len(encoding.points))
        start = model.first_time(1) + (model.start_time - model.first_time(1)) * share
        first = step(coarse_start(model, encoding.upper, *encoding.points.shape[:2]), start, noise[0])
        later = step(first, jnp.maximum(1, latest * stratified(time_key, len(first)) ** 2), noise[1])
        made = jnp.stack([first, later], 1).reshape(-1, *first.shape[1:])
        matching, denoising = matching_losses(made, teacher, critic, loss_key, latest)
        return matching + denoising, {"matching": matching, "critic": denoising}
