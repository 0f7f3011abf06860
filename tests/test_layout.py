"""The package's structure, read from its source."""

import ast
import importlib.metadata
import re
import sys
import tomllib

import pytest
from conftest import ROOT

# A part may import those on later lines, and nothing on its own line or above.
ORDER = [
    "cli",
    "runs",
    "loading presets",
    "configs",
    "mlpcm lila",
    "surface",
    "training",
    "trained layers metrics lidar diffusion",
    "data",
    "geometry",
    "ops io",
    "kernels",
    "runtime",
]
RANKS = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}
FILES = [file for folder in ("mlpcm_jax", "kernels", "configs") for file in sorted((ROOT / folder).rglob("*.py"))]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upwards = []
    for file in set(FILES) - {ROOT / "mlpcm_jax/__init__.py"}:
        own = next(part for part in file.relative_to(ROOT).with_suffix("").parts if part != "mlpcm_jax")
        for name in imports(file):
            package, _, inner = name.partition(".")
            other = inner.partition(".")[0]
            if package == "mlpcm_jax" and other != own and RANKS.get(other, 0.5) <= RANKS[own]:
                upwards.append(f"{file.relative_to(ROOT)} imports {name}")
    assert upwards == []


def test_every_import_is_declared_and_public():
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    groups = [project["project"]["dependencies"], *project["project"]["optional-dependencies"].values()]
    declared, owners = {normal(line) for group in groups for line in group}, importlib.metadata.packages_distributions()
    names = {name for file in FILES if "benchmark" not in file.parts for name in imports(file)}
    packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"mlpcm_jax"}
    assert [name for name in packages if name in owners and not declared & set(map(normal, owners[name]))] == []
    assert [name for name in names if "._" in name and not name.startswith("mlpcm_jax")] == []


@pytest.mark.parametrize("folder", ["mlpcm_jax", "kernels", "configs"])
def test_a_checkout_needs_no_symbolic_links(folder):
    assert not [path for path in (ROOT / folder).rglob("*") if path.is_symlink()]
