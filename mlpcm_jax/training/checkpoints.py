"""A stage's Orbax checkpoints: written in the background and atomically, and verified when read."""

import contextlib
import json
import re
import time
import zlib
from collections.abc import Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.storage import forget_listings, is_remote
from mlpcm_jax.runtime.terminal import console
from mlpcm_jax.training.step import State

_SOUND, _DAMAGED, _UNREACHABLE = range(3)
_PAUSES = (1, 4, 16)  # Seconds before each further try.
# TensorStore's statuses for files that are there but wrong, or that are missing.
_DAMAGE = re.compile(r"DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|checksum")


def _is_damage(error: BaseException | None) -> bool:
    if error is None:
        return False
    unreadable = isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError)
    return unreadable or bool(_DAMAGE.search(str(error))) or _is_damage(error.__cause__)


def _checksum(state: State) -> int:
    """Orbax notices missing and cut files, but not changed bytes in an array."""
    checksum = 0
    for leaf in jax.device_get(jax.tree.leaves(state)):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


class Checkpoints(contextlib.AbstractContextManager):
    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder if is_remote(folder) else folder.resolve()
        self._manager = self._open()

    def _open(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        return ocp.CheckpointManager(self._folder, options=options)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """An error of a save in the background comes out at the next save, or at the end."""
        try:
            yield
        except Exception as error:
            cause = next((text for text in ("No space left on device", "File too large") if text in str(error)), error)
            raise OSError(
                f"cannot save a checkpoint in {self._folder}: {' '.join(str(cause).split())}. "
                "Those saved before are intact, and the same command resumes from them"
            ) from error

    def __exit__(self, kind: object, *_: object) -> None:
        # After an error on one host, the others may never join in finishing a save.
        if kind is None or jax.process_count() == 1:
            with self._saving():
                self._manager.close()

    def save(self, step: int, state: State) -> None:
        with self._saving():
            self._manager.save(
                step, args=ocp.args.StandardSave(state), force=True, custom_metadata={"crc32": _checksum(state)}
            )

    def _try_reading(self, step: int, like: State) -> State | Exception:
        try:
            state = self._manager.restore(step, args=ocp.args.StandardRestore(like))
            same = self._manager.metadata(step).custom_metadata["crc32"] == _checksum(state)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            try:  # Without these, Orbax goes on, and fails later for a reason that hides the cause.
                for name in ("_CHECKPOINT_METADATA", "default/_METADATA"):
                    json.loads((self._folder / str(step) / name).read_bytes())
            except Exception as cause:
                return cause
            return error
        return state if same else ValueError("its checksum differs")

    def _read(self, step: int, like: State) -> State | None:
        """None if the checkpoint is damaged. A fault of the network or the disk is tried again, and then raised."""
        for pause in (*_PAUSES, None):
            result = self._try_reading(step, like)
            own = _SOUND if isinstance(result, State) else _DAMAGED if _is_damage(result) else _UNREACHABLE
            cause = " ".join(str(result).split())[:200] if own else "another host could not read it"
            if (worst := int(devices.largest(own))) != _UNREACHABLE:
                break
            if pause is None:
                raise OSError(f"cannot read {self._folder / str(step)}, which is left as it is: {cause}")
            time.sleep(pause)
        if worst == _DAMAGED:
            console.print(f"checkpoint {self._folder / str(step)} is damaged: {cause}")
        return result if isinstance(result, State) and worst == _SOUND else None

    def restore(self, shapes: State) -> State | None:
        """The newest sound checkpoint, on every device however many wrote it, or None if there are none."""
        like = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=devices.replicated()), shapes
        )
        steps = sorted(self._manager.all_steps(), reverse=True)
        for newer, step in enumerate(steps):
            if (state := self._read(step, like)) is not None:
                if newer:
                    self._set_aside(steps[:newer])
                return state
        if steps:
            raise OSError(f"no checkpoint in {self._folder} can be read; delete it to train this stage from its start")
        return None

    def _set_aside(self, steps: list[int]) -> None:
        def move() -> None:
            for step in steps:
                aside = self._folder.parent / f"damaged_checkpoint_{step}"
                aside.rmtree(missing_ok=True)
                (self._folder / str(step)).rename(aside)
                console.print(f"falling back to the checkpoint before; the damaged one is now {aside}")

        self._manager.close()
        devices.on_main(move)
        forget_listings(self._folder)
        self._manager = self._open()
