"""A trainer reads records as the command does."""

import datetime
import json
import re
import warnings
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

import shardwright as sw
from support import CHATS, END, MODEL, TEMPLATE, attempt, chat, command, stop_ids, write_lines

pytestmark = pytest.mark.usefixtures("base")

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PAIR = {"instruction": "Hi", "chosen": "Hello", "rejected": "Go away"}
FORMATS = [
    chat("Hi", "Hello", "And?", "Bye"),
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Add"}]},
            {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "content": "1"},
            {"role": "assistant", "content": "One", "weight": 0.5},
        ],
        "tools": [{"type": "function", "function": {"name": "add"}}],
    },
    {"instruction": "Say", "input": "it", "output": "It", "text": None, "weight": float("nan")},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    {"prompt": "2 + 2 =", "completion": " 4"},
    {"text": "Some text"},
    {"input_ids": [0, 5, 9, 2], "attention_mask": [0, 1, 1, 1], "loss_mask": [0, 0, 0, 1]},
    {"input_ids": [5, 9, 2], "weights": [1, 0, 2]},
    {"input_ids": [5.0, 9.0, 2.0]},
    {"input_ids": "[5, 9, 2]", "labels": None},
]
LONG = [chat("Hi", "Hello", "Go on", "x" * 40), chat("q" * 40, "No"), {"text": "t" * 40}]


def as_command(records, flags=""):
    write_lines("d.jsonl", records)
    lines = map(json.loads, command(f"data base --data d.jsonl --json {flags}").splitlines())
    return [{key: line[key] for key in ["input_ids", "labels", "weights"] if key in line} for line in lines]


def encoded(trainer, records):
    return [{key: values.tolist() for key, values in one.items()} for one in trainer.encode(records)]


def targets(examples):
    return sum(label != -100 for example in examples for label in example["labels"])


def test_every_format_gives_the_commands_tokens():
    trainer, expected = sw.Trainer("base"), as_command([*FORMATS, PAIR])
    assert encoded(trainer, [*FORMATS, PAIR]) == expected
    scores = trainer.score([*FORMATS, PAIR])
    np.testing.assert_equal([one.scores for one in scores], [one.scores for one in trainer.score(expected)])
    report = trainer.forward_backward(FORMATS)
    assert report == trainer.forward_backward(expected[:-2]) == trainer.forward_backward_scored(FORMATS)[0]
    assert report.targets == targets(expected[:-2])


def test_the_trained_tokens_are_shown():
    shown = sw.Trainer("base").show([chat("Hi", "Yo")["messages"]])
    assert shown == "── example:0: 10 tokens, 3 trained\nu:Hi<end>a:«Yo<end>»"


@pytest.mark.parametrize(
    "record",
    [
        chat("Hi"),
        {"question": "Hi", "answer": "Yo"},
        {**chat("Hi", "Yo"), "images": ["a.png"]},
        {"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]},
    ],
)
def test_a_refusal_is_the_commands(record):
    write_lines("d.jsonl", [CHATS[0], record])
    cause = attempt("data base --data d.jsonl").stderr.split("d.jsonl:2: ")[1].split(";")[0].splitlines()[0]
    with pytest.raises(sw.InputError, match=f"^example 1: {re.escape(cause)}"):
        sw.Trainer("base").forward_backward([CHATS[0], record])


def test_a_long_chat_never_loses_its_prompt():
    trainer, expected = sw.Trainer("base", seq=32), as_command(LONG, "--seq 32")
    with pytest.warns(sw.Notice) as heard:
        assert encoded(trainer, LONG) == expected
        assert trainer.forward_backward(LONG).targets == targets(expected) == len("Hello") + 1 + 40
        assert len(trainer.score(LONG[2:])[0].scores) == 40
        with pytest.raises(sw.InputError, match="example 1: token 1 has id 999"):
            trainer.forward_backward([LONG[1], {"input_ids": [1, 999]}])
    assert any(re.match("left out 1 example.*`seq=`", str(one.message)) for one in heard)
    assert {one.filename for one in heard} == {__file__}
    for call in [trainer.score, trainer.forward_backward_scored]:
        with pytest.raises(sw.InputError, match="example 0: it has 48 tokens, and a row holds 33"):
            call(LONG[1:])
    with pytest.raises(sw.InputError, match="holds 33"):
        sw.Trainer("base", seq=32, overlong="refuse").forward_backward(LONG)


def test_columns_are_renamed_and_unused_keys_are_noticed_once():
    trainer = sw.Trainer("base", columns={"instruction": "q", "output": "a", "image": None})
    row = {
        "q": np.str_("Hi"),
        "a": "Yo",
        "id": np.int64(7),
        "day": datetime.date.today(),
        "blob": b"",
        "image": b"",
    }
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            assert encoded(trainer, [MappingProxyType(row)]) == as_command([chat("Hi", "Yo")])
    assert [str(one.message) for one in heard] == ["nothing reads these keys: `blob`, `day`, `id`"]
    with pytest.raises(sw.InputError, match="example 0: `a`: a bytes is neither"):
        trainer.encode([{"q": "Hi", "a": b"Yo"}])


@pytest.mark.parametrize(("given", "advice"), [(CHATS[0], r"\[record\]"), ("d.jsonl", "reads files")])
def test_what_is_no_list_of_records_is_refused(given, advice):
    with pytest.raises(sw.InputError, match=advice):
        sw.Trainer("base").forward_backward(given)


@pytest.mark.filterwarnings("ignore:.*beside the adapters")
@pytest.mark.parametrize("lora", [None, 4])
def test_a_template_and_its_tokens_are_given_and_exported(lora):
    Path("t.jinja").write_text(text := TEMPLATE.replace("<end>", "<stop>"))
    expected = as_command(CHATS, "--chat-template t.jinja --add-tokens <stop>")
    for template in [Path("t.jinja"), text]:
        trainer = sw.Trainer("base", chat_template=template, add_tokens=["<stop>"], lora=lora)
        assert encoded(trainer, CHATS) == expected
    trainer.step(CHATS)
    assert END + 1 in stop_ids(trainer.export("tuned"))
    assert encoded(sw.Trainer("tuned"), CHATS) == expected


def test_dpo_takes_pairs_of_text():
    Path("dpo.sw").write_text(MODEL + "role actor { loss = dpo }")
    pairs, flags = (
        [PAIR, {**PAIR, "chosen": "Good day"}],
        {"weights": "base", "precision": "fp32", "lr": 1e-3},
    )
    hurried, trainer, resumed = (sw.Trainer("dpo.sw", **flags) for _ in range(3))
    assert hurried.step(pairs[:1]).loss == pytest.approx(np.log(2))
    with pytest.raises(sw.InputError, match=r"example 1: .*`score_reference`"):
        hurried.step(pairs)
    with pytest.raises(sw.InputError, match="no longer the reference's"):
        hurried.score_reference(pairs)

    trainer.score_reference(pairs)
    trainer.step(pairs[:1])
    trainer.save("run")
    resumed.score_reference(pairs)
    resumed.resume("run")
    assert resumed.evaluate(pairs) == trainer.evaluate(pairs)
    assert trainer.step(pairs).loss < np.log(2) - 0.01


def test_a_callers_loss_takes_the_records_that_were_scored():
    Path("own.sw").write_text(MODEL + "role actor { loss = custom }")
    own, plain = (sw.Trainer(name, weights="base", precision="fp32") for name in ["own.sw", "base.sw"])
    count = plain.forward_backward(CHATS).targets
    own.backward(CHATS, [(one["labels"][1:] != -100) / -count for one in own.encode(CHATS)])
    assert own.optimizer_step().grad_norm == pytest.approx(plain.optimizer_step().grad_norm, rel=1e-4)
