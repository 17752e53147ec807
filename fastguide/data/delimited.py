"""Rows of CSV and TSV files, as people and spreadsheets save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from fastguide.data import NoImages
from fastguide.data.columns import FILE_COLUMNS, Row, column_name
from fastguide.data.text import read_lines

log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 30
MAX_CELL_CHARACTERS = 1 << 24
NO_SEPARATOR = "\0"  # which no line holds
COMMENT = re.compile(r'"?(#|sep=)')

Needs = Sequence[tuple[str, ...]]  # for each column that a header must have, the names that it may go by


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]


def _filled(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _cells(line: str, separator: str) -> list[str]:
    return _filled(next(csv.reader([line[:MAX_CELL_CHARACTERS]], delimiter=separator, skipinitialspace=True), []))


def _as_header(number: int, line: str, separators: str, needs: Needs) -> Header | None:
    splits = (Header(number, each, [column_name(cell) for cell in _cells(line, each)]) for each in separators)
    fitting = (split for split in splits if all(set(names) & set(split.names) for names in needs))
    return max(fitting, key=lambda split: len(split.names), default=None)


def _is_title(lines: dict[int, str], header: Header) -> bool:
    """Whether what stands directly above `header` is a title, and not rows of which `header` is merely the next."""
    above = lines.get(header.line - 1)
    if above is None:
        return True
    if len(header.names) == 1 and header.line - 2 in lines:
        return False
    return sum(map(bool, _cells(above, header.separator))) == 1


def _is_prose(line: str) -> bool:
    return line.startswith('"') or not re.search(r",\S", line)


def _find_header(path: Path, encoding: str, needs: Needs) -> Header:
    """The first line that names the needed columns. Titles, comments and Excel's `sep=` line may stand above it."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    top = enumerate(itertools.islice(read_lines(path, encoding), HEADER_SEARCH_LINES))
    lines = {number: line for number, line in top if line.strip(f'{separators}" \n')}
    headers = [_as_header(number, line, separators, needs) for number, line in lines.items()]
    for header, following in itertools.pairwise([*headers, None]):
        if header is None or (len(header.names) == 1 and following and following.line > header.line + 1):
            continue  # the second is a title such as "Prompts", with an empty line under it
        above = {number: line for number, line in lines.items() if number < header.line and not COMMENT.match(line)}
        if len(needs) == 1 and above:  # one word is weak evidence, since a prompt may have "text" among its tags
            if not _is_title(above, header):
                break
            log.warning("%s: line %d is read as the header, and what is above as a title", path, header.line + 1)
        below = [line for number, line in lines.items() if number > header.line]
        alone = header.separator == "," and "," not in lines[header.line] and sum(map(bool, headers)) == 1
        # Where Excel separates with semicolons, it leaves the commas of a single column unquoted.
        return header._replace(separator=NO_SEPARATOR) if alone and all(map(_is_prose, below)) else header
    wanted = " and ".join(f"a column named one of {', '.join(names)}" for names in needs)
    raise (NoImages if FILE_COLUMNS in needs else ValueError)(f"{path} has no header with {wanted}")


def _parse(path: Path, encoding: str, header: Header, quoted: bool) -> Iterator[tuple[str, list[str]]]:
    lines = itertools.islice(read_lines(path, encoding), header.line + 1, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True, quoting=quoting)
    first = header.line + 2
    try:
        for cells in reader:
            yield f"{path}, line {first}", _filled(cells)
            first = header.line + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {first}: {error}. Check its quotation marks") from error


def _is_quoted(path: Path, encoding: str, header: Header) -> bool:
    """Excel quotes the cells of a TSV file. In others, such as PartiPrompts, a quotation mark is just text."""
    if header.separator != "\t":
        return True
    try:  # two stray marks would swallow the rows between them
        rows = _parse(path, encoding, header, quoted=True)
        return not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells)
    except ValueError:
        return False


def delimited_rows(path: Path, encoding: str, needs: Needs) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    header = _find_header(path, encoding, needs)
    if twice := [name for name in itertools.chain(*needs) if header.names.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line + 1}: two columns are named {twice[0]}. Rename one")
    for place, cells in _parse(path, encoding, header, _is_quoted(path, encoding, header)):
        if len(cells) > len(header.names):
            raise ValueError(f"{place}: more cells than the header. Quote a caption that holds {header.separator!r}")
        # Files joined end to end repeat their header.
        if cells and any(
            column_name(cell[:99]) != name for cell, name in zip([*cells, ""], header.names, strict=False)
        ):
            yield place, dict(itertools.zip_longest(header.names, cells, fillvalue=""))
