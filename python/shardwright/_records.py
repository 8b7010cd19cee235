"""A call's examples: bare arrays as bytes, and any other record as the JSON that a data file would hold."""

import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._arrays import Encoded, encode, on_host
from .errors import InputError

Example: TypeAlias = Mapping[str, Any] | list[dict[str, Any]]
"""A record in any format that a data file may hold, or a chat's list of messages. Numbers may be lists, NumPy
arrays or DLPack tensors."""

INTEGERS: dict[str, type[np.uint32 | np.int32]] = {
    "input_ids": np.uint32,
    "top_ids": np.uint32,
    "labels": np.int32,
    "mtp_labels": np.int32,
    "routing": np.int32,
}
AXES = {"top_ids": 2, "top_logprobs": 2, "routing": 3}
BARE = {*INTEGERS, *AXES, *_native.LIBRARY_COLUMNS, "weights"}


def mappings(examples: Iterable[Example]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with its name in errors."""
    if isinstance(examples, str | os.PathLike):
        raise InputError("give a list of records, such as [{'text': ...}]; `shardwright.train` reads files")
    if isinstance(examples, Mapping):
        raise InputError(
            "give a list of records, and not a mapping: [record] for one, or dataset.select(range(...)) for "
            "rows of a data set"
        )
    for index, example in enumerate(examples):
        if isinstance(example, Mapping):
            yield f"example {index}", example
        elif isinstance(example, list) and all(isinstance(message, Mapping) for message in example):
            yield f"example {index}", {"messages": example}
        else:
            raise InputError(
                f"example {index} is no mapping; give such as {{'text': ...}} or {{'input_ids': [5, 9]}}"
            )


def is_array(name: str, values: object) -> bool:
    """A file may also have JSON in a string, lists of several lengths, and ids such as 464.0."""
    if not isinstance(values, list) or not values:
        return not isinstance(values, str | None)
    if isinstance(values[0], list):
        return all(isinstance(row, list) and len(row) == len(values[0]) for row in values)
    return not (name in INTEGERS and isinstance(values[0], float) and values[0].is_integer())


def plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "__dlpack__"):
        return on_host("a tensor", value).tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} is neither text nor numbers")


class Records:
    """Under a call's or a trainer's keywords."""

    def __init__(self, keywords: Mapping[str, list[str]], loss_columns: Iterable[str] = ()) -> None:
        pairs = (pair.partition("=") for given in keywords.get("columns", []) for pair in given.split(","))
        self.columns = {ours.strip(): theirs for ours, _, theirs in pairs}
        self.takes_bare = not (self.columns or "overlong" in keywords)
        self.loss_columns = set(loss_columns)

    def given(self, examples: Iterable[Example]) -> list[str | dict[str, Encoded]]:
        return [self.bare(*one) or self.line(*one) for one in mappings(examples)]

    def lines(self, examples: Iterable[Example]) -> Iterator[str]:
        return (self.line(*one) for one in mappings(examples))

    def bare(self, what: str, record: Mapping[str, Any]) -> dict[str, Encoded] | None:
        names = BARE | self.loss_columns
        has_arrays = all(name in names and is_array(name, one) for name, one in record.items())
        if not (self.takes_bare and has_arrays and "input_ids" in record):
            return None
        arrays = {
            name: encode(f"{what}: `{name}`", values, INTEGERS.get(name), AXES.get(name, 1))
            for name, values in record.items()
        }
        # Only a record may have a weight for its first token too.
        return None if "weights" in arrays and arrays["weights"][1] == arrays["input_ids"][1] else arrays

    def line(self, what: str, record: Mapping[str, Any]) -> str:
        def value(name: str) -> str:
            try:
                return json.dumps(record[name], default=plain)
            except (RecursionError, TypeError, ValueError) as error:
                is_read = name in self.loss_columns or _native.is_column(name)
                if name in self.columns.values() or (is_read and name not in self.columns):
                    raise InputError(f"{what}: `{name}`: {error}") from None
                return "true"  # It is only listed as unused.

        record = {str(name): one for name, one in record.items()}
        return "{" + ", ".join(f"{json.dumps(name)}: {value(name)}" for name in record) + "}"
