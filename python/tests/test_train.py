"""`shardwright.train`: the whole job, in this process."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

import shardwright as sw
from support import CHATS, END, HUB_ID, command, files, read_lines, stop_ids, write_lines

pytestmark = pytest.mark.usefixtures("base")


def losses(log):
    return [(line["step"], line["loss"], line.get("eval_loss")) for line in read_lines(log)]


def test_files_and_records_train_as_the_command_does():
    write_lines("d.jsonl", CHATS)
    command(f"train {HUB_ID} --data d.jsonl --eval-data d.jsonl --lora 4 --no-shuffle --log log --out theirs")
    for name, data in {"file": Path("d.jsonl"), "list": ["d.jsonl"], "records": CHATS}.items():
        run = sw.train(HUB_ID, data, eval_data=data, lora=4, no_shuffle=True, force=False, log=name)
        assert run.parent == Path("runs")
        assert losses(name) == losses("log")
    assert files(sw.export(run, "ours")) == files(sw.export("theirs", "tuned"))
    assert END in stop_ids("ours")


def test_the_same_call_is_the_same_run():
    run = sw.train("base", CHATS, steps=2, seq=64)
    assert (
        sw.train("base", iter(CHATS), seq=64, steps=2) == run != sw.train("base", CHATS[1:], steps=2, seq=64)
    )
    with pytest.raises(sw.InputError, match="`resume=`, `force=`"):
        sw.train("base", CHATS, steps=3, out=run)
    assert (sw.train("base", CHATS, steps=3, out=run, resume=True) / "step-00000003").exists()


def test_each_failure_has_its_exception(monkeypatch):
    with pytest.raises(sw.FileError, match="absent"):
        sw.train("base", "absent.jsonl")
    with pytest.raises(sw.InputError, match="jsonl:2: expected"):
        sw.train("base", [CHATS[0], {"question": "Hi"}])
    with pytest.raises(sw.InputError, match="`epochs=`"):
        sw.train("base", CHATS, epoch=2)
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(sw.InputError, match="a launcher started 2 processes"):
        sw.train("base", CHATS)


def interrupt_once(happened):
    def watch():
        while not happened():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.fixture
def ctrl_c():
    """A shell ignores it for what it starts in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def caught_signals():
    return [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("SigCgt")]


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_saves_and_leaves_no_handler():
    sw.train("base", CHATS, steps=1, out="warm")
    before = caught_signals()
    interrupt_once(lambda: Path("log").exists() and Path("log").stat().st_size)
    with pytest.raises(KeyboardInterrupt):
        sw.train("base", CHATS, steps=10**9, out="run", log="log")
    assert caught_signals() == before
    done = len(read_lines("log"))
    assert Path(f"run/step-{done:08}").exists()
    sw.train("base", CHATS, steps=done + 1, out="run", log="log", resume=True)
    assert [line["step"] for line in read_lines("log")] == list(range(1, done + 2))


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_does_not_wait_for_a_start_that_is_stuck():
    os.mkfifo("pipe.jsonl")
    interrupt_once(Path("run").exists)
    with pytest.raises(KeyboardInterrupt):
        sw.train("base", "pipe.jsonl", out="run", log="log")
    write_lines("pipe.jsonl", CHATS)
    sw.train("base", CHATS, steps=1, out="other")
    assert not Path("log").exists() and not list(Path("run").glob("step-*"))
