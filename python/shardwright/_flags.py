"""Keywords as the values of the command's flags."""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Location: TypeAlias = str | os.PathLike[str]
Flag: TypeAlias = bool | int | float | Location | Sequence[int | Location] | Mapping[str, str | None] | None
"""A switch is a bool, several values are a list, `NAME=VALUE` pairs are a dict, and None is the default."""


def keywords(flags: Mapping[str, object]) -> dict[str, list[str]]:
    def text(value: object) -> str:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        return str(value).lower() if isinstance(value, bool) else str(value)

    def values(given: object) -> list[str]:
        if isinstance(given, Mapping):
            return [f"{name}={value or ''}" for name, value in given.items()]
        return [text(value) for value in (given if isinstance(given, list | tuple) else [given])]

    return {name: values(given) for name, given in flags.items() if given is not None}
