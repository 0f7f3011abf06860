"""`mlpcm check`."""

import argparse
import functools
import importlib.metadata
import platform
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import jax

from mlpcm_jax.cli import output
from mlpcm_jax.cli.check import comparisons, models
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.checks import require

_REPORT = "report.txt"
_PACKAGES = re.compile(r"mlpcm.jax|jax.*|libtpu|flax|optax|orbax.checkpoint|numpy|numba|nvidia.(cudnn.*|cuda.nvcc)")
_GROUPS = ("operations", "models", "times")

Check = tuple[str, Callable[[], str]]


def _checks(groups: Sequence[str]) -> Iterator[Check]:
    if "operations" in groups:
        yield from ((each.name, functools.partial(comparisons.compare, each)) for each in comparisons.every_operation())
        yield "all-pairs Chamfer", comparisons.scoring
    if "models" in groups:
        yield from (("training", models.training), ("sampling chair", models.sampling), ("LiLa-Net", models.lidar))
    if "times" in groups:
        yield from ((case.name, functools.partial(models.timing, case)) for case in models.headline_cases())


def _machine() -> Iterator[str]:
    kinds = Counter(device.device_kind for device in jax.devices())
    yield f"devices: {', '.join(f'{count} × {kind}' for kind, count in kinds.items())}; {devices.cores()} CPU cores"
    yield f"system: {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    found = {f"{x.name} {x.version}" for x in importlib.metadata.distributions() if _PACKAGES.fullmatch(x.name or "")}
    yield f"packages: {', '.join(sorted(found))}"


def _outcome(check: Callable[[], str]) -> tuple[bool, str]:
    """A kernel that fails its trial gives way to XLA with a warning, which here is a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*XLA path")
        try:
            return True, check()
        except Exception as error:  # A compiler or a driver may raise anything, and the other checks must go on.
            # The report is for sending, and folders hold the names of people and projects.
            text = re.sub(r"(?:[A-Z]:)?[/\\][^'\"\n:]*[/\\]", ".../", str(error))
            return False, f"{type(error).__name__}: {' '.join(text.split())[:600]}"


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="(default: all)")
    output.add_flags(parser, "check", clouds=False, meshes=False)
    flags = parser.parse_args(arguments)
    out, started, failed = output.Output(flags), time.monotonic(), []
    out.claim([_REPORT])
    lines = list(_machine())
    print("\n".join(lines), flush=True)
    for name, check in _checks(flags.only):
        passed, text = _outcome(check)
        failed += [name] * (not passed)
        lines.append(f"{'ok' if passed else 'FAILED':7}{name:36}{text}")
        print(lines[-1], flush=True)
    lines.append(f"{len(failed)} failed, in {time.monotonic() - started:.0f} s")
    print(f"{lines[-1]}; wrote {out.write(_REPORT, '\n'.join([*lines, '']).encode())}")
    require(not failed, f"these failed: {'; '.join(failed)}. Please send us that report")
