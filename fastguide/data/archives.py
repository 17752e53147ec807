"""Tar shards, as WebDataset writes them or as `tar` packs a folder. Nothing is extracted.

A compressed archive can only go back by starting again. So it is read twice from end to end, whatever the order of its
members: for their names and the captions, and then for the images.
"""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from fastguide.data.pairs import CAPTION_SUFFIXES, captions_in, pair, split
from fastguide.data.samples import Sample, Source, from_bytes, refuse_size
from fastguide.data.text import decode

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


def _files(archive: tarfile.TarFile, path: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    for member in archive:
        name = PureWindowsPath(member.name)  # which reads both kinds of slash
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{path}: {member.name} points outside its folder")
        if member.issym() or member.islnk():
            raise ValueError(f"{path}: {member.name} is a link, which could point outside its folder")
        if member.isfile() and not name.name.startswith("."):
            refuse_size(f"{path}: {member.name}", member.size)
            yield name.as_posix(), member


def _check_end(archive: Any) -> None:
    """tarfile takes a cut or damaged header for the end, where a whole archive has only zeros.

    Reading on also makes gzip compare its checksum.
    """
    size = archive.fileobj.tell() - archive.offset  # of what tarfile read in place of a header
    archive.fileobj.seek(archive.offset)
    while block := archive.fileobj.read(1 << 16):
        if any(block):
            size = 0
            break
    if size < tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"no header or end mark at byte {archive.offset}")


def _read(archive: Any, path: Path, source: Source) -> Iterator[Sample]:
    members, texts = {}, {}
    for name, member in _files(archive, path):
        if name in members:
            raise ValueError(f"{path} holds {name} twice")
        members[name] = member
        if source.captioned and split(name)[1] in CAPTION_SUFFIXES:
            texts[name] = archive.extractfile(member).read()
    _check_end(archive)
    for name, beside in pair(list(members), path, source).items():
        captions = [""]
        if beside is not None:
            captions = captions_in(decode(texts[beside], place := f"{path}: {beside}", source.encoding), place, source)
        elif source.captioned:
            raise ValueError(f"{path}: {name}: the caption is missing. Pack {split(name)[0]}.txt with it")
        yield from from_bytes(f"{path}: {name}", archive.extractfile(members[name]).read(), captions)


def tar_samples(path: Path, source: Source) -> Iterator[Sample]:
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file) as archive:
                yield from _read(archive, path, source)
        except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is truncated, damaged or not a tar shard ({error})") from error
