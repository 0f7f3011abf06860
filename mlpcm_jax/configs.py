"""In a checkout, makes the top-level `configs/` importable under this name. A wheel holds that folder here instead."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "configs")]
