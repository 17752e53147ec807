"""Command-line options from the dataclasses that declare them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import click


def options_of(*kinds: Any, defaults: Callable[[str], str] | None = None) -> Callable[[Any], Any]:
    """An option for each field. One that is not given is None, so that presets and other defaults can apply."""
    fields = {field.name: field for kind in kinds for field in dataclasses.fields(kind)}

    def decorate(command: Any) -> Any:
        for name, field in reversed(fields.items()):
            flag, choices = "--" + name.replace("_", "-"), field.metadata["choices"]
            default = defaults(name) if defaults else f"default: {'none' if field.default == '' else field.default}"
            command = click.option(
                f"{flag}/--no-{flag[2:]}" if field.type is bool else flag,
                type=click.Choice(choices) if choices else field.type,
                default=None,
                help=f"{field.metadata['help']}  [{default}]",
            )(command)
        return command

    return decorate


def given(values: Mapping[str, Any], *kinds: Any) -> dict[str, Any]:
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if name in names and value is not None}


def build(kind: Any, values: Mapping[str, Any]) -> Any:
    return kind(**given(values, kind))
