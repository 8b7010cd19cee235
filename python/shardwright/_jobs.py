"""The commands `train` and `export`, in this process."""

import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Literal, TypeAlias

from . import _native
from ._flags import Flag, Location, keywords
from ._records import Example, Records

Data: TypeAlias = Location | Iterable[Location] | Iterable[Example]
Format: TypeAlias = Literal["hf", "peft"]
Choices: TypeAlias = tuple[str, str | None, str | None, Location | None, bool]

# Runs that Ctrl-C has left to end by themselves. The next one waits for them, since it may have their folder.
ending: list[Future[Path]] = []


def train(model: Location, data: Data, *, eval_data: Data | None = None, **flags: Flag) -> Path:
    """Runs `shardwright train`, and returns the folder that the result is saved in. `data` is what `--data`
    takes, a list of such, or records. The same call goes on with a run that was stopped.

    Ctrl-C saves the step in hand, and then raises `KeyboardInterrupt`."""
    wait(ending)
    ending.clear()
    scratch, records = tempfile.TemporaryDirectory(prefix="shardwright-"), Records(keywords(flags))
    sources = {"data": data, "eval_data": eval_data}
    paths = {name: as_paths(one, records, Path(scratch.name, name)) for name, one in sources.items()}
    run, result = _native.Run(), Future[Path]()

    def work() -> None:
        try:
            with scratch:
                folder = run.train(model, keywords({**flags, **paths}), scratch.name)
        except BaseException as error:
            result.set_exception(error)
        else:
            result.set_result(folder)

    # Python's handlers of signals run only in its main thread, which must therefore stay free.
    try:
        threading.Thread(target=work, name="shardwright.train", daemon=True).start()
        wait([result])
    except BaseException as interruption:
        ending.append(result)
        if run.stop():
            print("note: saving once this step ends; Ctrl-C again does not wait for that", file=sys.stderr)
            if error := result.exception():
                interruption.add_note(str(error))
        raise
    return result.result()


def as_paths(data: Any, records: Records, name: Path) -> object:  # noqa: ANN401
    """Records go into a file that is named after them, so that the same records make the same run."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if all(isinstance(one, str | os.PathLike | None) for one in (data if is_list else [data])):
        return data
    digest = hashlib.sha256()
    with name.open("wb") as file:
        for line in records.lines(data):
            digest.update(encoded := f"{line}\n".encode())
            file.write(encoded)
    return name.rename(f"{name}-{digest.hexdigest()[:16]}.jsonl")


def choices(
    format: Format, dtype: object, max_shard_size: int | str | None, base_model: Location | None, force: bool
) -> Choices:
    size = None if max_shard_size is None else str(max_shard_size)
    return format, None if dtype is None else str(dtype).removeprefix("torch."), size, base_model, force


def export(
    run: Location,
    folder: Location,
    format: Format = "hf",
    *,
    best: bool = False,
    dtype: str | None = None,
    max_shard_size: int | str | None = None,
    base_model: Location | None = None,
    force: bool = False,
) -> Path:
    """Writes a checkpoint, or a run's latest, for transformers or PEFT, as `shardwright export` does."""
    _native.export(run, best, folder, choices(format, dtype, max_shard_size, base_model, force))
    return Path(folder)
