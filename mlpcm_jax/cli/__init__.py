"""The `mlpcm` command. Each subcommand parses its flags, calls the library and prints."""

import argparse
import importlib
import sys
import traceback
import warnings
from collections.abc import Sequence

from mlpcm_jax.cli import process
from mlpcm_jax.runtime.caches import mend_compiled

_COMMANDS = {
    "sample": "write new shapes from a model",
    "edit": "vary, interpolate, complete or upsample shapes",
    "mesh": "turn clouds into closed meshes",
    "view": "sample, edit and look at shapes in a browser",
    "export": "write the sampler as a program that needs only JAX",
    "train": "train a model on a folder of shapes or sweeps, or resume doing so",
    "evaluate": "score generated shapes, or a model, against real shapes",
    "prepare": "read a folder of shapes once into a TFDS dataset",
    "filter": "remove the ground and far points of LiDAR sweeps, and keep every column",
    "reconstruct": "pass LiDAR sweeps through LiLa-Net, and score the result",
    "embed": "write LiLa-Net's latents, and score them on class folders",
    "locate": "find the sweeps of a folder that show the same place as a given one",
    "benchmark": "time the operations, models, training and scoring on this device",
    "check": "test the kernels, training and sampling on this device, and write a report",
    "estimate": "compile for an NVIDIA card that is not attached, and estimate its times",
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="mlpcm",
        description="Point-cloud generation and LiDAR features. `mlpcm COMMAND --help` explains a command's flags.",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    summary = "\n".join(f"{name:12} {purpose}" for name, purpose in _COMMANDS.items())
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=summary)
    command = parser.parse_args(arguments[:1]).command
    parser = argparse.ArgumentParser(prog=f"mlpcm {command}", description=_COMMANDS[command], allow_abbrev=False)
    process.tune()
    warnings.formatwarning = lambda text, *_, **__: "" if mend_compiled(str(text)) else f"mlpcm {command}: {text}\n"
    try:
        importlib.import_module(f"mlpcm_jax.cli.{command}").run(parser, arguments[1:])
    except (ValueError, OSError, FloatingPointError) as error:
        process.abandon_other_hosts(f"mlpcm {command}: {error}")
        sys.exit(f"mlpcm {command}: {error}")
    except KeyboardInterrupt as stop:
        if not hasattr(stop, "exit_code"):
            process.abandon_other_hosts(f"mlpcm {command}: interrupted")
        print(f"mlpcm {command}: {str(stop) or 'interrupted'}", file=sys.stderr)
        sys.exit(getattr(stop, "exit_code", 130))
    except Exception as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            message = f"mlpcm {command}: out of memory; ask for fewer shapes or points, or train with a smaller batch"
            process.abandon_other_hosts(message)
            sys.exit(message)
        process.abandon_other_hosts(traceback.format_exc())
        raise
