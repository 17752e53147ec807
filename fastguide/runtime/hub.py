"""The Hugging Face Hub. It is asked only for a name with the prefix hf://, so a mistyped path loads nobody's files."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastguide.runtime.extras import require
from fastguide.runtime.files import StrPath

PREFIX = "hf://"
CARD_FILE = "README.md"


def could_be_repository(name: StrPath) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


@contextlib.contextmanager
def explained(repository: str) -> Iterator[None]:
    """Says what to do about a gated repository, however deep a library has wrapped the Hub's refusal."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, GatedRepoError):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise PermissionError(
            f"{repository} is gated: accept its terms on its page of the Hub, and log in with `hf auth login`"
        ) from error


def locate(source: StrPath, files: Sequence[str]) -> Path:
    """The path `source`, or for `hf://owner/name` a local folder with that repository's `files` (names or patterns)."""
    if not (isinstance(source, str) and source.startswith(PREFIX)):
        if not Path(source).exists():
            hint = f". For the Hub's repository of that name, write {PREFIX}{source}" * could_be_repository(source)
            raise FileNotFoundError(f"{Path(source).absolute()} does not exist{hint}")
        return Path(source)
    require("hub")
    from huggingface_hub import snapshot_download

    repository = source.removeprefix(PREFIX)
    with explained(repository):
        try:
            return Path(snapshot_download(repository, allow_patterns=list(files)))
        except Exception as error:  # the client's errors share no base class
            raise FileNotFoundError(f"{repository} is not a Hub repository that could be read") from error


def push(folder: Path, repository: str, card: str, private: bool, token: str | None) -> str:
    """Uploads `folder` in one commit, with `card` unless the repository has one. Returns the name to load it by."""
    require("hub")
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    name = api.create_repo(repository.removeprefix(PREFIX), private=private, exist_ok=True).repo_id
    if not api.file_exists(name, CARD_FILE):
        (folder / CARD_FILE).write_text(card.replace("{source}", PREFIX + name, 1), "utf-8")
    api.upload_folder(repo_id=name, folder_path=folder, commit_message="Upload with fastguide")
    return PREFIX + name
