"""The flags that choose a model and how it samples."""

import argparse


def add_model(parser: argparse.ArgumentParser, default: str = "chair") -> None:
    sources = "a shipped model, a .safetensors file, a workdir or an hf:// path"
    parser.add_argument("--model", default=default, help=f"{sources} (default: {default})")


def add_sampler(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, help="1 to 8 for the student (default: 4); the teacher's samplers take up to 1000")
    add("--sampler", choices=("consistency", "ddim", "heun", "ddpm"), help="the student (default), or the teacher's")
    add("--label", help="the class to sample, for a model trained on several (default: any)")
