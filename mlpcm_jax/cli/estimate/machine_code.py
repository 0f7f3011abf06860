"""Assembles the PTX of Mosaic's kernels with NVIDIA's own tools, and reads the loops of the result."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlpcm_jax.kernels.gpu_walk import LEAF

Instructions = Counter[str]


class Walk(NamedTuple):
    """What a warp of `gpu_walk`'s kernel executes."""

    once: Instructions
    a_box: Instructions
    a_leaf: Instructions


class Kernel(NamedTuple):
    registers: int
    """Of a thread."""
    spilled_bytes: int
    code: list[str]
    """Each instruction's name, with its modifiers."""
    jumps: list[tuple[int, int]]
    """From one place in `code` to another."""

    def _between(self, start: int, end: int) -> Instructions:
        return Counter(name.partition(".")[0] for name in self.code[start:end])

    def _loops(self) -> list[tuple[int, int]]:
        """The shortest first."""
        return sorted(((to, at + 1) for at, to in self.jumps if to < at), key=lambda loop: loop[1] - loop[0])

    @property
    def stores(self) -> int:
        return self._between(0, len(self.code))["STG"]

    def inner_loop(self) -> Instructions:
        """The longest loop that holds no other, or without a loop everything."""
        loops = self._loops()
        inner = [(a, b) for a, b in loops if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in loops)]
        return self._between(*(inner[-1] if inner else (0, len(self.code))))

    def walk(self) -> Walk:
        """The loop over a node's children is the first with a barrier, and a leaf is the most that it jumps over."""
        loops = self._loops()
        start, end = next(loop for loop in loops if self._between(*loop)["BAR"])
        skips = [(at + 1, to) for at, to in self.jumps if start <= at < to <= end]
        first, last = max(skips, key=lambda skip: skip[1] - skip[0])
        leaf = self._between(first, last)
        for a, b in loops:
            if first <= a and b <= last:  # A turn loads each of its points once.
                turns = LEAF // self.code[a:b].count("LDS.128")
                leaf += Counter({name: (turns - 1) * count for name, count in self._between(a, b).items()})
        outside = self._between(0, start) + self._between(end, len(self.code))
        return Walk(outside, self._between(start, first) + self._between(last, end), leaf)


def _run(tool: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    import nvidia

    found = [path for root in nvidia.__path__ for path in Path(root).glob(f"cu13/bin/{tool}")]
    if not found:
        raise ValueError(f"NVIDIA's {tool} is missing; the cuda extra installs it")
    return subprocess.run([found[0], *arguments], capture_output=True, text=True, check=True)


def _assembled(ptx: Path) -> Kernel:
    target, binary = re.findall(r"\.target (\w+)", ptx.read_text())[0], ptx.with_suffix(".cubin")
    log = _run("ptxas", "-v", f"-arch={target}", ptx, "-o", binary).stderr
    code: list[str] = []
    labels, branches = {}, []
    for line in _run("nvdisasm", "-c", binary).stdout.splitlines():
        if label := re.match(r"\s*(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", line):
            if branch := re.search(r"BRA.*(\.L_\w+)", line):
                branches.append((len(code), branch[1]))
            code.append(instruction[1])
    registers, spilled = (int(re.findall(text, log)[0]) for text in (r"Used (\d+) registers", r"(\d+) bytes spill st"))
    return Kernel(registers, spilled, code, [(at, labels[label]) for at, label in branches])


@contextlib.contextmanager
def collecting() -> Iterator[list[Kernel]]:
    """On leaving, the list holds the kernels compiled within. Mosaic compiles each once a process."""
    kernels: list[Kernel] = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder)
        try:
            yield kernels
        finally:
            del os.environ["MOSAIC_GPU_DUMP_PTX"], os.environ["MOSAIC_GPU_DUMP_TO"]
        kernels.extend(map(_assembled, sorted(Path(folder).glob("*.ptx"), key=os.path.getmtime)))
