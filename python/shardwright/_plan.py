"""Plans: compiled from a spec or a model, or read from a file."""

import json
from typing import Any

from . import _native
from ._flags import Flag, Location, keywords


class Plan:
    """A compiled training step. It holds code: trust it as you would a program. It can be pickled."""

    def __init__(self, native: _native.Plan, adapter: Location | None = None) -> None:
        self._native = native
        # That it was compiled from. A plan's file names only the base model.
        self._adapter = adapter

    @staticmethod
    def load(path: Location) -> "Plan":
        return Plan(_native.Plan.load(path))

    @staticmethod
    def from_bytes(data: bytes) -> "Plan":
        return Plan(_native.Plan.from_bytes(data))

    def to_bytes(self) -> bytes:
        """The contents of a plan's file."""
        return self._native.to_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_bytes, (self.to_bytes(),), {"_adapter": self._adapter}

    @property
    def ranks(self) -> int:
        return self._native.ranks()

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape, by its logical name."""
        return {name: tuple(shape) for name, shape in self._native.parameters()}

    def explain(self) -> dict[str, Any]:
        """The report of `shardwright explain --json`."""
        return dict(json.loads(self._native.explain()))


def compile(spec: Location, **flags: Flag) -> Plan:
    """Compiles a spec's file, a hub id, a model's folder, a checkpoint or an adapter. `flags` are those of
    `shardwright compile`, as in `micro_batch=2, sp=True`."""
    return Plan(*_native.Plan.compile(spec, keywords(flags)))
