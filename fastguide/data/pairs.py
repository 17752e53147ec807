"""Images with a caption file of the same name beside each, in a folder or in a tar shard."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastguide.data import images
from fastguide.data.samples import Sample, Source, from_file, require_file
from fastguide.data.tables import READERS, parse_json
from fastguide.data.text import read_text

CAPTION_SUFFIXES = (".txt", ".caption", ".json")  # in order of preference
# Pictures that cannot be decoded here. They are passed on all the same, to be named and counted.
FOREIGN_SUFFIXES = (".heic", ".heif", ".hif", ".jxl", ".jp2", ".psd", ".exr", ".tga", ".dng", ".cr2", ".nef", ".arw")
NOT_PICTURES = (*CAPTION_SUFFIXES, *READERS, ".tar", ".tgz", ".gz", ".zip", ".md")


def split(name: str) -> tuple[str, str]:
    stem, suffix = posixpath.splitext(name)
    return stem, suffix.lower()


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def pair(names: Sequence[str], where: Path, source: Source) -> dict[str, str | None]:
    """The pictures among `names`, each with its caption file, if it has one and captions are wanted."""
    texts: dict[str, str] = {}  # by stem
    for suffix in reversed(CAPTION_SUFFIXES):
        texts |= {split(name)[0]: name for name in names if split(name)[1] == suffix}
    others = [name for name in names if split(name)[1] not in NOT_PICTURES]
    readable = {split(name)[0] for name in others if split(name)[1] in images.SUFFIXES}
    loosely = defaultdict(list)  # the caption files that match no picture to the letter
    for stem in texts.keys() - readable:
        loosely[_folded(stem)].append(texts[stem])

    pairs: dict[str, str | None] = {}
    for name in others:
        stem, suffix = split(name)
        found = [texts[key] for key in (name, stem) if key in texts]
        for key in _folded(name), _folded(stem):
            found += loosely[key] if len(loosely.get(key, ())) == 1 else ()
        text = min(found, key=lambda each: split(each)[1] == ".json", default=None)
        captioned = text is not None and split(text)[1] != ".json"
        foreign = captioned or (suffix in FOREIGN_SUFFIXES and (text is not None or not source.captioned))
        if suffix in images.SUFFIXES or (foreign and stem not in readable):  # and not a raw file beside its JPEG
            pairs[name] = text
    if not source.captioned:
        return dict.fromkeys(pairs)
    if pairs and (alone := sorted(name for name in {*texts.values()} - {*pairs.values()} if split(name)[1] != ".json")):
        source.warn(f"{where}: {len(alone)} of the text files belong to no image, such as {alone[0]}")
    return pairs


def captions_in(text: str, name: str, source: Source) -> list[str]:
    """Those of the caption file `name`."""
    return source.captions(parse_json(text, name) if split(name)[1] == ".json" else {"text": text}, name)


def paired_samples(folder: Path, names: Sequence[str], source: Source) -> Iterator[Sample]:
    for name, beside in pair(names, folder, source).items():
        captions = [""]
        if beside is not None:
            require_file(folder / beside, str(folder / beside))
            captions = captions_in(read_text(folder / beside, source.encoding), str(folder / beside), source)
        elif source.captioned:
            raise FileNotFoundError(
                f"{folder / name} has no caption: add {split(name)[0]}.txt, or a metadata.csv for the folder"
            )
        yield from from_file(folder / name, captions, str(folder))
