"""One run at a time in a folder."""

from pathlib import Path

from filelock import FileLock, Timeout

from fastguide.runtime.outputs import in_the_way


def lock_folder(folder: Path, name: str = ".lock") -> FileLock:
    """Holds `folder` until released. The system drops the lock if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / name).exists() and path.stat().st_size:  # ours is empty, and locking may empty a file
        raise in_the_way(path)
    lock = FileLock(path, is_singleton=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another run is using {folder}: wait for it, or choose another folder") from None
    return lock
