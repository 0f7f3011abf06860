"""Local and gs:// paths: writing a file atomically, and reading remote inputs through a local copy."""

import hashlib
import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etils import epath

from mlpcm_jax.runtime.caches import cache_folder
from mlpcm_jax.runtime.extras import require_extra

AnyPath = str | os.PathLike[str]


def is_remote(path: AnyPath) -> bool:
    return os.fspath(path).startswith("gs://")


def location(path: AnyPath) -> epath.Path:
    if not is_remote(path):
        return epath.Path(Path(path).expanduser())
    require_extra("gcs", os.fspath(path))
    return epath.Path(path)


def forget_listings(path: AnyPath) -> None:
    """gcsfs remembers what a folder held, and would not see what another process has written or moved since."""
    if is_remote(path):
        import fsspec

        fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()  # The instance that `epath` uses.


def write_bytes(path: AnyPath, content: bytes, replace: bool = True) -> None:
    """The file is never seen, or left, half written. Without `replace`, a local one that exists is an error."""
    if is_remote(path):  # An object appears only when its upload is complete.
        location(path).write_bytes(content)
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        if not replace:
            path.touch(exist_ok=False)  # Of two processes, only one gets past this.
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def local_copy(source: AnyPath, folders: Collection[str] = ()) -> Path:
    """`source` itself, or for a remote file or folder an up-to-date copy in the user's cache.

    If some subfolders have one of the lower-case names `folders`, the other subfolders beside them are left out.
    """
    if not is_remote(source):
        return Path(source).expanduser()
    require_extra("gcs", os.fspath(source))
    import fsspec
    from filelock import FileLock

    store, key = fsspec.url_to_fs(os.fspath(source).rstrip("/"))
    store.invalidate_cache()
    objects = {name: info for name, info in store.find(key, detail=True).items() if not name.endswith("/")}
    if not objects:
        raise FileNotFoundError(f"{source} does not exist")
    parents = {name: Path(name).relative_to(key).parents[:-1] for name in objects}
    named = {folder.parent for above in parents.values() for folder in above if folder.name.lower() in folders}
    objects = {
        name: info
        for name, info in objects.items()
        if all(x.parent not in named or x.name.lower() in folders or "split" in x.name for x in parents[name])
    }
    home = cache_folder("copies") / hashlib.sha256(" ".join([key, *sorted(folders)]).encode()).hexdigest()[:16]
    root, index = home / "copy" / Path(key).name, home / "versions.json"
    copies = {name: root / Path(name).relative_to(key) for name in objects}
    wanted = {name: [info["size"], str(info.get("generation", info.get("mtime")))] for name, info in objects.items()}
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):  # A host may run a process for each of its devices.
        held = json.loads(index.read_bytes()) if index.exists() else {}
        for file in {file for file in root.rglob("*") if file.is_file()} - set(copies.values()):
            file.unlink()
        stale = [name for name in objects if held.get(name) != wanted[name] or not copies[name].exists()]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: write_bytes(copies[name], store.cat_file(name)), stale))
        write_bytes(index, json.dumps(wanted).encode())
    return root
