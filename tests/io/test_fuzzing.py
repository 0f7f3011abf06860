"""Cuts and mutates valid files. Each must give a finite cloud or a ValueError with its name, in little memory.

FUZZ_ROUNDS=5000 pytest tests/io/test_fuzzing.py
"""

import os
import re
import signal
import tracemalloc
import zlib

import numpy as np
import pytest
from test_formats import SAME_BOX, SAME_CLOUD, las
from test_gltf import CASES
from test_tables import VARIATIONS

from mlpcm_jax.io import read_cloud, read_shapes

FILES = (
    {name: content for name, content in (SAME_CLOUD | SAME_BOX).items() if not name.endswith(".h5")}
    | {f"{name}.glb": content for name, (content, _) in CASES.items()}
    | {f"{i}.csv": text for i, text in enumerate([*VARIATIONS.values()][::3])}
    | {"a.las": las(False)}
)
NUMBERS = [b"0", b"-1", b"255", b"99999", b"499999999", b"4294967296", b"1e999", b"nan", b""]


def mutated(content, random):
    content, at = bytearray(content), int(random.integers(len(content)))
    size, numbers = int(random.integers(1, 20)), list(re.finditer(rb"\d+", content))
    match random.integers(6):
        case 0:
            del content[at:]
        case 1:
            del content[at : at + size]
        case 2:
            content[at : at + size] = random.bytes(size)
        case 3:
            content[at : at + 4] = (b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"\0\0\0\x10")[size % 4]
        case 4:
            content[at:at] = content[at : at + size] * size
        case _ if numbers:
            content[slice(*numbers[int(len(numbers) * random.random() ** 3)].span())] = NUMBERS[size % len(NUMBERS)]
    return bytes(content) or b" "


@pytest.fixture
def capped():
    """The alarm only ends a reader that hangs."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.exit("a reader hangs", 1))
    tracemalloc.start()
    yield
    tracemalloc.stop()
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_is_read_or_named(name, tmp_path, capped):
    valid = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    random, path = np.random.default_rng(zlib.crc32(name.encode())), tmp_path / name
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 15))):
        content = mutated(valid, random)
        path.write_bytes(mutated(content, random) if random.random() < 0.3 else content)
        signal.alarm(30)
        try:
            assert all(np.isfinite(cloud).all() and cloud.shape[1:] == (3,) for cloud in read_shapes(path, 20))
            points, columns = read_cloud(path)
            assert all(values.shape == (len(points),) for values in columns.values())
        except ValueError as error:
            assert name in str(error)
            assert not isinstance(error.__cause__, MemoryError | pytest.exit.Exception), path.read_bytes()
        assert tracemalloc.get_traced_memory()[1] < 2**29, path.read_bytes()
