"""The three stages of MLPCM. A stage says what to train and on what loss; `loop` does the rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.diffusion.consistency import distillation_loss
from mlpcm_jax.diffusion.schedule import denoising_loss
from mlpcm_jax.generation import Weights, networks, point_denoiser, run_vae, upper_denoiser
from mlpcm_jax.model import Model
from mlpcm_jax.models.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.models.vae import VAE
from mlpcm_jax.training import validation
from mlpcm_jax.training.config import Config, StageConfig

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Stage(ABC):
    config: Config

    name: ClassVar[str]
    model_settings: ClassVar[tuple[str, ...]]
    """The groups under `config.model` that define the networks that this stage adds."""

    @property
    def settings(self) -> StageConfig:
        return getattr(self.config, self.name)

    @property
    def target_ema(self) -> float | None:
        """The rate of a slow copy of the parameters that the loss reads, if it has one."""
        return None

    @property
    @abstractmethod
    def networks(self) -> set[str]:
        """The names of the networks that this stage trains."""

    @abstractmethod
    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        """How well the model does, given validation shapes (B, N, 3)."""

    @abstractmethod
    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        """The networks to train, given the earlier stages' and a batch (B, N, 3)."""

    @abstractmethod
    def loss(self, weights: Weights, target: Weights, points: Array, key: Array, step: Array) -> tuple[Array, Metrics]:
        """A mean over the batch (B, N, 3). `weights` holds the frozen and the trained networks."""


class VAEStage(Stage):
    name = "vae"
    model_settings = ("points", "latents", "vae")

    @property
    def networks(self) -> set[str]:
        return {"vae"}

    def validate(self, model: Model, unseen: np.ndarray) -> validation.Report:
        return validation.reconstructions(model, unseen)

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"vae": VAE(self.config.model).init(key, points)["params"]}

    def loss(self, weights: Weights, target: Weights, points: Array, key: Array, step: Array) -> tuple[Array, Metrics]:
        """Eq. 2, with every term summed over a shape, plus the upper levels' Chamfer loss."""
        model, settings = self.config.model, self.config.vae
        noise_key, dropout_key = jax.random.split(key)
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
            (step + 1) / max(1, settings.anneal_share * settings.steps), 1
        )
        loss = metrics["kl_weight"] * sum(kl.values()) + settings.coarse_weight * sum(coarse.values())
        return loss + metrics.get("reconstruction", 0), metrics


class PriorStage(Stage):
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

    def loss(self, weights: Weights, target: Weights, points: Array, key: Array, step: Array) -> tuple[Array, Metrics]:
        """Eq. 7 for Z⁰, plus the same for each upper level whose prior is learned."""
        model, settings = self.config.model, self.config.prior
        encode_key, point_key, dropout_key, upper_key = jax.random.split(key, 4)
        encoding = run_vae(model, weights, "encode", points, encode_key)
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


class DistillStage(Stage):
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

    def loss(self, weights: Weights, target: Weights, points: Array, key: Array, step: Array) -> tuple[Array, Metrics]:
        """Eq. 12, with the teacher's step inside. Dropout is off, as it would set student and target apart."""
        model, settings = self.config.model, self.config.distill
        encode_key, loss_key = jax.random.split(key)
        encoding = run_vae(model, weights, "encode", points, encode_key)
        student, slow, teacher = (
            point_denoiser(model, params, encoding.upper)
            for params in (weights["student"], target["student"], weights["teacher"])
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


def stages(config: Config) -> list[Stage]:
    """The stages that `config` has, in order. Without latent points there is nothing to distil."""
    every = [VAEStage(config), PriorStage(config), DistillStage(config)]
    return every if config.model.latents.point_level else [stage for stage in every[:2] if stage.networks]
