"""The installed package, on a tiny model."""

import dataclasses
import json
import multiprocessing
import socket
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from support import command

SPEC = """
model tiny {
  vocab = 70, hidden = 32, init_std = 0.1, layers = [b * 2]
  block b { attention = gqa(heads = 4, kv_heads = 2, qk_norm = true), mlp = MLP }
  head value {}
}
role actor { loss = cross_entropy }
role policy { loss = ppo }
role own { loss = custom }
role critic { heads = [value], loss = value_mse }
role teacher { loss = none(top_k = 5) }
role student { loss = distill(top_k = 5) }
train { seq = 16, global_batch = 2, optimizer = adamw(lr = 1e-2) }
"""
DENSE, SPARSE = (SPEC.replace("MLP", mlp) for mlp in ["swiglu(48)", "moe(experts = 4, top_k = 2, ffn = 16)"])
GPT2 = {"model_type": "gpt2", "vocab_size": 70, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 16}
BATCH = [{"input_ids": np.arange(n, 3 * n) % 70} for n in (3, 8, 5)]


@pytest.fixture(autouse=True)
def spec(folder):
    Path("m.sw").write_text(DENSE)


def start(role="actor", precision="fp32", **flags):
    plan = sw.compile("m.sw", role=role, precision=precision, **flags)
    trainer = sw.Trainer(plan, simulate=plan.ranks > 1)
    trainer.init_weights()
    return trainer


def train(trainer, batches):
    return [(trainer.forward_backward(batch).loss, trainer.optimizer_step().grad_norm) for batch in batches]


def read_safetensors(path):
    data = Path(path).read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:body]).items():
        if name != "__metadata__":
            raw = data[body:][slice(*entry["data_offsets"])]
            bits = raw if entry["dtype"] == "F32" else np.frombuffer(raw, np.uint16).astype(np.uint32) << 16
            yield name, np.frombuffer(bits, np.float32).reshape(entry["shape"])


def test_the_command_makes_the_same_plan():
    command("compile m.sw --tp 2 --sp --pp 2 --stage-layers 0,2")
    plan = sw.compile("m.sw", tp=2, sp=True, pp=2, stage_layers=[0, 2])
    assert plan.to_bytes() == Path("m.plan").read_bytes()
    assert sw.Plan.load("m.plan").explain() == json.loads(command("explain m.plan --json"))


@pytest.mark.parametrize("switch", ["deterministic", "no_fusion"])
def test_a_switch_is_a_bool(switch):
    command(f"compile m.sw --{switch.replace('_', '-')}")
    on, off = (sw.compile("m.sw", **{switch: value}).to_bytes() for value in [True, False])
    assert Path("m.plan").read_bytes() == on != off == sw.compile("m.sw").to_bytes()


def test_an_exported_adapter_loads_over_its_base():
    Path("m.sw").write_text(DENSE + "lora { rank = 4, targets = [attention.q] }")
    tuned, loaded = start(), start()
    train(tuned, [BATCH] * 2)
    tuned.save("run")
    command("export peft run -o adapter")
    assert len(loaded.load_adapter("adapter")) == 4
    assert np.array_equal(loaded.score(BATCH)[1].scores, tuned.score(BATCH)[1].scores)


def test_a_resumed_run_goes_on_with_the_same_bits():
    unbroken, resumed = start(), start()
    first = train(unbroken, [BATCH] * 5)
    assert first[-1][0] < first[0][0] - 1
    unbroken.save("run")
    resumed.resume("run")
    assert train(resumed, [BATCH] * 2) == train(unbroken, [BATCH] * 2)
    assert resumed.steps == 7


def test_a_callers_loss_and_ppo_at_ratio_one_give_cross_entropys_gradient():
    actor, own, policy = start(), start("own"), start("policy")
    report, scores = actor.forward_backward(BATCH), [one.scores for one in policy.score(BATCH)]
    assert report.loss == pytest.approx(-np.concatenate(scores).mean())
    own.backward(BATCH, [np.full_like(one, -1 / report.targets) for one in scores])
    policy.forward_backward(
        {**example, "old_logprobs": old, "advantages": np.ones(len(old))}
        for example, old in zip(BATCH, scores, strict=True)
    )
    for name in actor.plan.parameters():
        for other in (own, policy):
            np.testing.assert_allclose(other.gradient(name), actor.gradient(name), atol=1e-5)


def test_a_callers_entropy_gradient_is_the_policys_bonus():
    Path("m.sw").write_text(DENSE.replace("loss = ppo", "loss = ppo(entropy = 0.5)"))
    own, policy = start("own"), start("policy")
    zeros = [np.zeros(len(example["input_ids"]) - 1) for example in BATCH]
    report, scored = policy.forward_backward_scored(
        {**example, "old_logprobs": zero, "advantages": zero}
        for example, zero in zip(BATCH, zeros, strict=True)
    )
    np.testing.assert_equal([one.entropy for one in scored], [one.entropy for one in own.score(BATCH)])
    own.backward(BATCH, zeros, [zero - 0.5 / report.targets for zero in zeros])
    for name in own.plan.parameters():
        assert policy.gradient(name).any()
        np.testing.assert_allclose(own.gradient(name), policy.gradient(name), atol=1e-6)


def test_an_offloaded_trainer_refuses_work_and_comes_back():
    unbroken, trainer = start(), start()
    trainer.offload()
    with pytest.raises(sw.InputError, match="offloaded"):
        trainer.score(BATCH)
    trainer.reload()
    assert train(trainer, [BATCH] * 2) == train(unbroken, [BATCH] * 2)


def test_only_the_replayed_experts_learn():
    Path("m.sw").write_text(SPARSE + "role replay { replay_routing = true }")
    trainer, routing = start("replay"), np.array([[[3, 1], [0, 2]]] * 5)
    trainer.forward_backward([{**BATCH[0], "routing": routing}])
    downs = [trainer.gradient(name) for name in trainer.plan.parameters() if "experts.down" in name]
    assert [down.any(axis=(1, 2)).nonzero()[0].tolist() for down in downs] == [[1, 3], [0, 2]]
    with pytest.raises(sw.InputError, match=r"needs shape \[5, 2, 2\]"):
        trainer.score([{**BATCH[0], "routing": routing.reshape(2, 5, 2)}])


def test_a_student_learns_its_teachers_top_tokens():
    taught = start("teacher").score(BATCH)
    assert taught[0].top_ids.shape == (5, 5)
    lessons = [
        {**example, "top_ids": one.top_ids, "top_logprobs": one.top_logprobs}
        for example, one in zip(BATCH, taught, strict=True)
    ]
    student = start("student")
    # The student starts as the teacher, so its KL is that of the mass outside the top five.
    outside = -np.log(np.exp(np.concatenate([one.top_logprobs for one in taught])).sum(1)).mean()
    assert student.forward_backward(lessons).metrics["kl"] == pytest.approx(outside, rel=1e-4)


def test_a_teacher_may_give_each_place_another_number_of_tokens():
    lesson = {"input_ids": [5, 9, 2], "top_ids": [[9, 3], [2]], "top_logprobs": [[-1.0, -2.0], [-0.5]]}
    assert start("student").forward_backward([lesson]).targets == 2


def test_a_critic_from_an_actor_warns_of_its_new_head():
    start().save("actor")
    with pytest.warns(sw.Notice, match="no value head"):
        start("critic").load_weights("actor")


@pytest.mark.parametrize("model", ["dense", "sparse", "gpt2", "lora"])
def test_streamed_weights_equal_the_export(model):
    Path("m.sw").write_text(
        {"sparse": SPARSE, "lora": DENSE + "lora { rank = 8, targets = [mlp] }"}.get(model, DENSE)
    )
    if model == "gpt2":
        Path("config.json").write_text(json.dumps(GPT2))
        command("import config.json -o m.sw --force")
    trainer = start(precision="bf16", tp=2, dp=2, zero=3, seq=16, global_batch=2)
    train(trainer, [BATCH])
    trainer.save("run")
    # Adapters are trained in FP32, and the weights that they are merged into are held in BF16.
    command("export hf run -o hf" + (" --dtype bf16" if model == "lora" else ""))
    buckets = list(trainer.weights(bucket_bytes=8192))
    assert all(len(bucket) == 1 or sum(one.nbytes for one in bucket.values()) <= 8192 for bucket in buckets)
    assert max(map(len, buckets)) > 1
    streamed = {name: values for bucket in buckets for name, values in bucket.items()}
    np.testing.assert_equal(streamed, dict(read_safetensors("hf/model.safetensors")))

    stale = trainer.weights(bucket_bytes=1)
    next(stale)
    train(trainer, [BATCH])
    with pytest.raises(sw.InputError, match="have changed"):
        next(stale)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_lists_strided_arrays_and_dlpack_are_alike():
    ids = np.arange(12)[::2]
    scored = start().score(
        {"input_ids": one} for one in [ids, ids.tolist(), ids.astype(np.uint8), Foreign(ids)]
    )
    np.testing.assert_allclose([one.scores for one in scored], [scored[0].scores] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [1, 2**32 + 1]}, "4294967297, which is out of range"),
        ({"input_ids": [1, -1]}, "-1, which is out of range"),
        ({"input_ids": [1, 70]}, "70"),
        ({"input_ids": [1.5, 2]}, "needs integers"),
        ({"input_ids": [[1, 2]]}, "needs one axis"),
        ({"input_ids": [1, 2], "top_ids": [[1], [2]]}, "a row for each token"),
        ({"tokens": [1, 2]}, "`input_ids`.*but the keys are"),
        ([1, 2], "no mapping"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(sw.InputError, match=f"example 1.*{message}"):
        start().forward_backward([BATCH[0], example])


def test_each_failure_has_its_exception():
    with pytest.raises(sw.InputError, match="--micro-batch"):
        sw.compile("m.sw", micro_bach=2)
    with pytest.raises(OSError, match="absent"):
        sw.Plan.load("absent")
    with start() as trainer, pytest.raises(ValueError, match="no device"):
        sw.Trainer(trainer.plan, "tpu")
    with pytest.raises(sw.InputError, match="closed"):
        trainer.score(BATCH)
    Path("m.sw").write_text(DENSE + "assert { loss < 0.1 }")
    with pytest.raises(sw.BoundError, match="asserts"):
        start().forward_backward(BATCH)


def as_rank(plan, job):
    with sw.Trainer(plan, job=job) as trainer:
        trainer.init_weights()
        return train(trainer, [BATCH, BATCH[:1], BATCH * 3])


def test_four_processes_train_experts_as_one_does():
    Path("m.sw").write_text(SPARSE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = sw.Job(0, 4, f"127.0.0.1:{free.getsockname()[1]}", timeout=60)
    plan = sw.compile("m.sw", precision="fp32", pp=2, dp=2, ep=2)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        ranks = pool.starmap(as_rank, [(plan, dataclasses.replace(job, rank=rank)) for rank in range(4)], 1)
    np.testing.assert_allclose(ranks, [as_rank(sw.compile("m.sw", precision="fp32"), None)] * 4, rtol=1e-4)


def test_calls_of_9_and_70_targets_equal_one_call():
    few, many = [{"input_ids": range(10)}], [{"input_ids": range(n, n + 15)} for n in range(10, 60, 10)]
    parts, whole = start(), start()
    assert [parts.forward_backward(batch).targets for batch in (few, many)] == [9, 70]
    whole.forward_backward(few + many)
    for name in whole.plan.parameters():
        np.testing.assert_allclose(parts.gradient(name), whole.gradient(name), atol=1e-6)
    assert parts.optimizer_step().grad_norm == pytest.approx(whole.optimizer_step().grad_norm, rel=1e-5)


def test_padding_changes_nothing():
    padded = {"input_ids": np.array([0, 5, 9, 2, 0]), "attention_mask": Foreign(np.array([0, 1, 1, 1, 0]))}
    assert start().step([padded]) == start().step([{"input_ids": [5, 9, 2]}])


def test_bare_arrays_are_taken_as_they_stand():
    assert start().forward_backward([{"input_ids": [5, 9, 2], "weights": [0, 1]}]).targets == 2
    with pytest.raises(sw.InputError, match="example 0: 18 tokens"):
        start().forward_backward([{"input_ids": range(18)}])


def test_discarded_gradients_leave_no_trace():
    trainer = start()
    trainer.forward_backward(BATCH[:1])
    with pytest.raises(sw.InputError, match="`discard_gradients`"):
        trainer.save("run")
    trainer.discard_gradients()
    trainer.save("run")
    assert train(trainer, [BATCH]) == train(start(), [BATCH])


def test_errors_advise_what_python_has():
    with pytest.raises(sw.InputError, match=r"`job`.*`simulate=True`"):
        sw.Trainer("m.sw", tp=2)
    with pytest.raises(sw.InputError, match="`load_weights`, `init_weights` or `resume`"):
        sw.Trainer("m.sw").score(BATCH)
    start().save("run")
    with pytest.raises(sw.InputError, match="another run"):
        start().save("run")
    start().save("run", force=True)
    Path("m.sw").write_text(DENSE.replace("hidden = 32", "hidden = 32, positions = rope(theta = 500)"))
    with pytest.raises(sw.InputError, match="in Python: `allow_model_change=`"):
        start().load_weights("run")
    sw.Trainer(sw.compile("m.sw"), allow_model_change=True).load_weights("run")
