"""The commands, each in a process of its own: first with an empty cache, and then with the cache that it left."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from mlpcm_jax.cli.benchmark.timing import Row, milliseconds

_COMMANDS = (
    "sample --count=4 --out=few --overwrite",
    "sample --count=200 --out=many --overwrite",
    "evaluate chair many --distances cd",
)


def command_rows() -> Iterator[Row]:
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_DIR")}
    with tempfile.TemporaryDirectory() as folder:

        def run(code: str, cache: str) -> None:
            variables = environment | {"XDG_CACHE_HOME": f"{folder}/{cache}"}
            subprocess.run([sys.executable, "-c", code], cwd=folder, env=variables, check=True, capture_output=True)

        yield Row("import mlpcm_jax.ops", milliseconds(run, "import mlpcm_jax.ops", "import"), {})
        for number, command in enumerate(_COMMANDS):
            arguments = f"from mlpcm_jax.cli import main; main({command.split()})", f"cache_{number}"
            name, start = f"mlpcm {command.partition(' --out')[0]}", time.perf_counter()
            run(*arguments)
            yield Row(f"{name}, first run", 1000 * (time.perf_counter() - start), {})
            yield Row(name, milliseconds(run, *arguments), {})
