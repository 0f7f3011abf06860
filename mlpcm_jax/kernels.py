"""In a checkout, makes the top-level `kernels/` importable under this name. A wheel holds that folder here instead."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "kernels")]
