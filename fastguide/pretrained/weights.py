"""Finding a metric's weights, with one kind of error when they cannot be had."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turns whatever a library raises over missing or foreign weights into one error that names them."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise FileNotFoundError(f"cannot load the weights of {what}: {reason}") from error


def weights_file(source: str, name: str, option: str) -> Path:
    """`source` is the file itself, or a folder or a Hub repository that holds the file `name`."""
    path = Path(source, name) if Path(source).is_dir() else Path(source)
    if path.is_file():
        return path
    from huggingface_hub import hf_hub_download

    with loading(f"{name} from {source} (name a file or a folder with {option})"):
        return Path(hf_hub_download(source, name))
