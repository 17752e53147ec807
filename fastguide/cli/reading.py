"""The option of every command that reads users' text."""

import click

from fastguide.data import DEFAULT_ENCODING


def _known(context: click.Context, option: click.Parameter, name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name} is not one of Python's text encodings") from None
    return name


encoding_option = click.option(
    "--encoding",
    default=DEFAULT_ENCODING,
    callback=_known,
    help="Of captions, tables and prompt files that have no byte order mark, such as cp1252 or shift_jis.",
)
