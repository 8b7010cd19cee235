"""A trainer from a model, and its way back to one."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from support import CHATS, END, EOS, HUB_ID, command, files, read_lines, stop_ids, write_lines

pytestmark = pytest.mark.usefixtures("base")


def loss(trainer):
    return trainer.evaluate(CHATS).loss


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    write_lines("chats.jsonl", CHATS)
    for block in page.split("## The fused head")[0].split("```python\n")[1:]:
        exec(block.split("```")[0], {"shardwright": sw, "chats": CHATS})
    assert loss(sw.Trainer("tuned")) < loss(sw.Trainer(HUB_ID))


@pytest.mark.parametrize(("flags", "lr"), [({}, 2e-5), ({"lora": 4}, 2e-4), ({"lr": 1e-4}, 1e-4)])
def test_a_hub_id_brings_its_weights_and_the_fine_tuning_rate(flags, lr):
    trainer, before = (
        sw.Trainer(HUB_ID, precision="fp32", **flags),
        loss(sw.Trainer("base", precision="fp32")),
    )
    step = trainer.step(CHATS)
    assert (step.loss, step.lr, step.step) == (pytest.approx(before, rel=1e-5), lr, 1)
    assert loss(trainer) < before


def test_the_rate_and_the_held_out_loss_are_the_commands():
    write_lines("d.jsonl", CHATS)
    command("train base --data d.jsonl --eval-data d.jsonl --steps 12 --warmup 3 --seq 64 --log log")
    trainer, log = sw.Trainer("base", steps=12, warmup=3, seq=64), read_lines("log")
    assert loss(trainer) == pytest.approx(log[0]["initial_eval_loss"], rel=1e-6)
    assert [trainer.step(CHATS[:2]).lr for _ in log] == [line["lr"] for line in log]


@pytest.mark.parametrize("source", ["run", "adapter", "merged"])
def test_each_result_is_a_source_for_a_trainer_and_a_plan(source):
    tuned = sw.Trainer(HUB_ID, lora=4, lr=1e-2, precision="fp32")
    before = tuned.step(CHATS).loss
    tuned.save("run")
    tuned.export("adapter", "peft")
    tuned.export("merged")
    assert loss(tuned) < before - 0.05
    plan = pickle.loads(pickle.dumps(sw.compile(source, precision="fp32")))
    for trainer in [sw.Trainer(source, precision="fp32"), sw.Trainer(plan)]:
        assert loss(trainer) == pytest.approx(loss(tuned), rel=1e-5)


def test_a_pretrained_plan_has_random_weights_only_if_asked():
    plan = sw.Plan.from_bytes(sw.compile("base").to_bytes())
    pretrained, random = loss(sw.Trainer("base")), loss(sw.Trainer("base", random_weights=True, seed=1))
    assert loss(sw.Trainer(plan, seed=1)) == pretrained != random
    asked = sw.Trainer(plan, seed=1)
    asked.init_weights()
    assert loss(asked) == random
    assert asked.step(CHATS).lr == 1e-3
    assert "tokenizer.json" in files(asked.export("new"))

    shutil.move("base", "moved")
    trainer = sw.Trainer(plan)
    with pytest.raises(sw.InputError, match=r"pretrained weights.*`weights=`, `random_weights=`"):
        trainer.step([{"input_ids": [1, 2]}])
    trainer.load_weights("moved")
    assert loss(trainer) == pretrained


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 4}, "in Python: `lora"),
        ({"epochs": 2}, "is for `shardwright.train`"),
        ({"warmup": 2}, "give its length with `steps`"),
        ({"deterministic": "yes"}, "True or False"),
        ({"seq": 512}, "longer than the model's 256 positions"),
        ({"columns": {"question": "prompt"}}, "comes first"),
    ],
)
def test_a_keyword_is_honoured_or_refused(flags, message):
    with pytest.raises(sw.InputError, match=message):
        sw.Trainer("base", **flags)


def test_a_missing_model_or_gpu_has_its_exception():
    with pytest.raises(sw.FileError, match="HF_HUB_OFFLINE"):
        sw.Trainer("nobody/nothing")
    with pytest.raises(sw.DeviceError):
        sw.Trainer("base", "cuda")


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_an_export_is_the_commands_and_stops_where_the_chats_did(format):
    trainer = sw.Trainer("base", lora=4, precision="fp32")
    trainer.step([{"text": "No chat"}])
    assert stop_ids(trainer.export("text", format)) == EOS
    trainer.step(CHATS)
    trainer.save("run")
    command(f"export {format} run -o theirs --dtype bf16")
    assert files(trainer.export("live", format, dtype="bf16")) == files("theirs")
    assert files(sw.export("run", "saved", format, dtype="bf16")) == files("theirs")
    assert sorted(stop_ids("live")) == [EOS, END]

    resumed = sw.Trainer("run", precision="fp32")
    resumed.resume("run")
    assert files(resumed.export("again", format, dtype="bf16")) == files("theirs")
    assert resumed.step(CHATS) == trainer.step(CHATS)


def test_an_export_replaces_only_an_export_and_only_if_asked():
    trainer, source = sw.Trainer("base"), files("base")
    first = files(trainer.export("tuned"))
    refusals = [
        ("tuned", {}, "`force=`"),
        ("base", {"force": True}, "base"),
        ("new", {"format": "peft"}, "LoRA|adapters"),
        ("new", {"format": "gguf"}, "no format"),
        ("new", {"dtype": "int8"}, "fp32, bf16 or fp16"),
        ("new", {"max_shard_size": "big"}, "such as 5GB"),
    ]
    for folder, options, message in refusals:
        with pytest.raises(sw.InputError, match=message):
            trainer.export(folder, **options)
    assert (files("base"), files("tuned"), Path("new").exists()) == (source, first, False)
    index = files(trainer.export("tuned", force=True, max_shard_size="40KB"))["model.safetensors.index.json"]
    assert len(set(json.loads(index)["weight_map"].values())) > 1


def test_the_best_checkpoint_is_kept_and_exported():
    trainer = sw.Trainer("base", precision="fp32", lr=1e-2)
    losses = []
    for eval_loss in [2.0, 1.0, 3.0, 4.0]:
        trainer.step(CHATS)
        trainer.save("run", eval_loss=eval_loss)
        losses.append(loss(trainer))
    best = sw.Trainer(sw.export("run", "best", best=True), precision="fp32")
    assert np.argmin(np.abs(np.array(losses) - loss(best))) == 1
