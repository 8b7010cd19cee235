"""Tinker's own SDK against `serve`."""

import json
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tinker
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import shardwright as sw
from serving import ALONE, PROGRAM, Server, datum, ids, logprobs, prompt, teach
from support import END, MODEL, attempt, command

TEXTS = ["One and one is two.", "Three"]
GREEDY = tinker.SamplingParams(max_tokens=6, temperature=0, stop=[])
ADAM = {
    "learning_rate": 0.02,
    "beta1": 0.7,
    "beta2": 0.8,
    "eps": 0.03,
    "weight_decay": 0.5,
    "grad_clip_norm": 20,
}


def policy(name, p, q, a):
    """Each token's loss, and its slope by p."""
    ratio = np.exp(p - q if name != "gspo" else (p - q)[1:].mean())
    clipped = np.clip(ratio, 0.9, 1.1)
    free = -np.minimum(ratio * a, clipped * a), -ratio * a * (ratio * a <= clipped * a)
    return {
        "cross_entropy": (-a * p, -a),
        "importance_sampling": (-ratio * a, -ratio * a),
        "ppo": free,
        "gspo": free,
        "cispo": (-clipped * p * a, -clipped * a),
        "dro": (0.3 * (p - q) ** 2 / 2 - p * a, 0.3 * (p - q) - a),
    }[name]


def twin(server, trainer, rank):
    """The client's model in the library, with adapters of its own rank and no others."""
    command(f"export peft {server.folder(trainer.save_state('start').result().path)} -o adapter")
    tensors, config = Path("adapter/adapter_model.safetensors"), Path("adapter/adapter_config.json")
    kept = {name: own for name, own in load_file(tensors).items() if "self_attn" not in name}
    cut = {name: own[:rank] if "lora_A" in name else own[:, :rank] for name, own in kept.items()}
    save_file({name: own / np.float32(np.sqrt(32 / rank)) for name, own in cut.items()}, tensors)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": rank}))
    Path("twin.sw").write_text(
        f"""{MODEL}
        lora {{ rank = {rank}, alpha = 32, targets = [mlp, lm] }}
        role actor {{ loss = custom }}
        train {{
          clip = 20, optimizer = adamw(lr = 0.02, betas = [0.7, 0.8], eps = 0.03, weight_decay = 0.5)
        }}"""
    )
    return sw.Trainer("twin.sw", precision="fp32", weights=server.out.parent / "base", adapter="adapter")


@pytest.mark.parametrize(
    ("name", "rank"),
    [("cross_entropy", 32), ("importance_sampling", 8), ("ppo", 3), ("cispo", 8), ("gspo", 8), ("dro", 8)],
)
def test_a_loss_is_a_sum_and_its_steps_are_adamw_at_any_rank(server, name, rank):
    trainer, draw = server.trainer(rank=rank, train_attn=False), np.random.default_rng(0)
    own, bounds = twin(server, trainer, rank), {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
    settings = {"ppo": bounds, "cispo": bounds, "gspo": bounds, "dro": {"beta": 0.3}}.get(name)
    for _ in range(3):
        for text in TEXTS:
            example = {"input_ids": np.array(ids(text))}
            p = own.score([example])[0].scores
            q, a = p + draw.normal(0.1, 0.2, len(p)), draw.normal(size=len(p))
            inputs = {"weights": a} if name == "cross_entropy" else {"logprobs": q, "advantages": a}
            inputs |= {"sequence_ratio_mask": 1.0 * (np.arange(len(p)) > 0)} if name == "gspo" else {}
            data = [datum(text, **{key: values.tolist() for key, values in inputs.items()})]
            loss, slope = policy(name, p, q, a)
            own.backward([example], [slope])
            for call in (trainer.forward, trainer.forward_backward):
                result = call(data, name, settings).result()
                assert_allclose(result.loss_fn_outputs[0]["logprobs"].to_numpy(), p, atol=1e-4)
                assert result.metrics["loss:sum"] == pytest.approx(loss.sum(), abs=1e-3)
        norm = trainer.optim_step(tinker.AdamParams(**ADAM)).result().metrics["grad_norm"]
        assert norm == pytest.approx(own.optimizer_step().grad_norm, rel=1e-4)


def test_a_token_takes_several_targets_dense_or_sparse(server):
    trainer, text = server.trainer(), tinker.ModelInput.from_ints([5, 6])
    targets, weights = np.array([[6, 9], [7, 8]]), np.array([[0.5, 0], [0.25, 2]], np.float32)
    expected = [
        [logprobs(trainer, "".join(map(chr, [*[5, 6][: row + 1], one])))[-1] for one in own]
        for row, own in enumerate(targets)
    ]
    sparse = tinker.TensorData(
        data=[0.5, 0.25, 2],
        dtype="float32",
        shape=[2, 2],
        sparse_crow_indices=[0, 1, 3],
        sparse_col_indices=[0, 0, 1],
    )
    data = [
        tinker.Datum(model_input=text, loss_fn_inputs={"target_tokens": targets, "weights": own})
        for own in (weights, sparse)
    ]
    result = trainer.forward_backward([*data, datum("ab", weights=[0.0])], "cross_entropy").result()
    assert_allclose(result.loss_fn_outputs[1]["logprobs"].to_numpy(), expected, atol=1e-5)
    assert result.metrics["loss:sum"] == pytest.approx(-2 * (weights * expected).sum(), abs=1e-4)


@pytest.fixture(params=["", "--dp 2 --zero 1", "--dp 2 --zero 2", "--tp 2 --sp --dp 2 --zero 3"])
def simulated(request, base):
    with Server(".", f"--simulate --seq 32 {request.param}") as own:
        yield own


def test_models_that_take_turns_learn_as_they_would_alone(simulated):
    server = simulated
    alone, first, second = server.trainer(), server.trainer(), server.trainer(rank=4, train_unembed=False)
    base = server.service().create_sampling_client(base_model="base").result()
    before = base.compute_logprobs(prompt(TEXTS[0])).result()
    for _ in range(2):
        alone.forward_backward([datum(text) for text in TEXTS[:1]], "cross_entropy")
        teach(alone, TEXTS[1])
    for step in range(2):
        first.forward_backward([datum(TEXTS[0])], "cross_entropy").result()
        teach(second, "other")
        assert base.compute_logprobs(prompt(TEXTS[0])).result() == before
        first.save_state(f"waiting {step}").result()
        teach(first, TEXTS[1])
    assert_array_equal(logprobs(first, TEXTS[0]), logprobs(alone, TEXTS[0]))
    after = first.save_weights_and_get_sampling_client().result().compute_logprobs(prompt(TEXTS[0])).result()
    assert_allclose(after[1:], logprobs(first, TEXTS[0]), atol=1e-5)
    assert sum(after[1:]) > sum(before[1:]) + 1


def test_each_kind_of_sampler_has_its_own_weights(server):
    trainer, seen = server.trainer(), []
    teach(trainer, TEXTS[0])
    path = trainer.save_weights_for_sampler("first").result().path
    named, fixed = (
        trainer.create_sampling_client(path).result(),
        trainer.save_weights_and_get_sampling_client().result(),
    )
    following = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    for _ in range(2):
        seen.append(logprobs(trainer, TEXTS[0]))
        trainer.save_weights_and_get_sampling_client(kind="inflight").result()
        teach(trainer, TEXTS[0])
    for sampler, expected in [(named, seen[0]), (fixed, seen[0]), (following, seen[1])]:
        assert_allclose(sampler.compute_logprobs(prompt(TEXTS[0])).result()[1:], expected, atol=1e-5)


def test_samples_stop_repeat_and_list_their_likeliest(server):
    sampler, text = server.service().create_sampling_client(base_model="base").result(), prompt("Hello")
    result = sampler.sample(
        text,
        1,
        GREEDY,
        include_prompt_logprobs=True,
        topk_prompt_logprobs=2,
        topk_sample_logprobs=3,
        prompt_logprobs_last_n=3,
    ).result()
    (one,) = result.sequences
    assert (one.stop_reason, len(one.tokens)) == ("length", 6)
    assert [top[0] for top in one.topk_logprobs] == list(zip(one.tokens, one.logprobs, strict=True))
    assert [own is None for own in result.prompt_logprobs] == [True, True, False, False, False]
    assert [len(own or []) for own in result.topk_prompt_logprobs] == [0, 0, 2, 2, 2]
    for stop in ([one.tokens[0]], chr(one.tokens[0])):
        (stopped,) = sampler.sample(text, 1, GREEDY.model_copy(update={"stop": stop})).result().sequences
        assert (stopped.stop_reason, stopped.tokens) == ("stop", one.tokens[:1])

    def draws(seed):
        result = sampler.sample(text, 3, tinker.SamplingParams(max_tokens=9, seed=seed, stop=[END])).result()
        return [own.tokens for own in result.sequences]

    assert draws(-4) == draws(-4) != draws(None) != draws(None)


def test_a_refused_call_says_why_and_harms_no_other(server):
    trainer, good = server.trainer(), [datum("abc")]
    before = logprobs(trainer, "abc")
    trainer.save_state("taken").result()
    for call, cause in [
        (lambda: trainer.forward_backward(good, "stable_reinforce"), "no public definition"),
        (lambda: trainer.forward_backward(good, "ppo"), "datum 0: it lacks `logprobs`"),
        (lambda: trainer.forward_backward(good, "cross_entropy", {"beta": 1}), "no setting `beta`"),
        (
            lambda: trainer.forward_backward([*good, datum("abc", weights=[1.0])], "cross_entropy"),
            "datum 1: `weights`",
        ),
        (lambda: trainer.forward_backward([datum("ab", weights=[np.nan])], "cross_entropy"), "not finite"),
        (
            lambda: trainer.forward_backward(
                [datum("ab", weights=[1.0], target_tokens=[130])], "cross_entropy"
            ),
            "target 130",
        ),
        (lambda: trainer.forward_backward([datum("a" * 300)], "cross_entropy"), "299 tokens"),
        (lambda: trainer.optim_step(tinker.AdamParams(beta2=1)), "betas"),
        (lambda: trainer.save_state("../../escaped"), "cannot be a name"),
        (lambda: trainer.save_state("taken"), "saved already"),
        (lambda: server.service().create_lora_training_client("base", rank=33), "from 1 to 32"),
        (lambda: server.service().create_lora_training_client("other"), "this server has base"),
        (
            lambda: (
                trainer.save_weights_and_get_sampling_client().result().sample(prompt("a" * 255), 1, GREEDY)
            ),
            "context of 257",
        ),
    ]:
        with pytest.raises(Exception, match=cause):
            call().result()
    assert trainer.optim_step(tinker.AdamParams()).result().metrics == {"skipped": 1}
    assert_array_equal(logprobs(trainer, "abc"), before)
    assert not list(server.out.parent.rglob("escaped"))


def test_what_is_saved_outlives_a_kill_and_is_an_ordinary_checkpoint(base):
    with Server(".") as first:
        service = first.service()
        trainer = service.create_lora_training_client(
            "base", rank=4, user_metadata={"renderer_name": "own"}
        ).result()
        trainer.save_state("state").result()
        teach(trainer, TEXTS[0], steps=2)
        path, saved = trainer.save_state("state", overwrite=True).result().path, logprobs(trainer, TEXTS[1])
        brief = trainer.save_weights_for_sampler("brief", ttl_seconds=0).result().path
        teach(trainer, TEXTS[0])
        unbroken = logprobs(trainer, TEXTS[1])
        assert "another run" in attempt("serve base --port 0 --out served").stderr
    with Server(".") as second:
        service = second.service()
        rest = second.rest()
        run = rest.get_training_run_by_tinker_path(path).result()
        assert (second.key, run.lora_rank, run.user_metadata) == (first.key, 4, {"renderer_name": "own"})
        resumed, fresh = (
            service.create_training_client_from_state_with_optimizer(path).result(),
            service.create_training_client_from_state(path).result(),
        )
        assert_array_equal(logprobs(fresh, TEXTS[1]), saved)
        teach(resumed, TEXTS[0]), teach(fresh, TEXTS[0])
        assert_array_equal(logprobs(resumed, TEXTS[1]), unbroken)
        assert np.abs(logprobs(fresh, TEXTS[1]) - unbroken).max() > 1e-3

        command(f"export hf {second.folder(path)} -o merged")
        scores = (
            sw.Trainer("merged", precision="fp32").score([{"input_ids": np.array(ids(TEXTS[1]))}])[0].scores
        )
        assert_allclose(scores, saved, atol=1e-4)
        assert not second.folder(brief).exists()
        assert [
            one.tinker_path for one in rest.list_checkpoints(run.training_run_id).result().checkpoints
        ] == [path]
        with sw.Trainer("base.sw", precision="fp32", random_weights=True, seed=5) as other:
            other.export("other")
    with Server(".", "--name base", model="other") as third:
        with pytest.raises(Exception, match="other frozen weights"):
            third.service().create_training_client_from_state(path).result()
        third.rest().delete_checkpoint_from_tinker_path(path).result()
        assert not third.folder(path).exists()


def test_ranks_serve_as_one_device_does(server, base):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job["SHARDWRIGHT_KEY"] = "k" * 32
    line = ["serve", "base", "--port", "0", "--precision", "fp32", "--out", "served", "--tp", "2"]
    with (
        subprocess.Popen([PROGRAM, *line], env=ALONE | job | {"RANK": "1"}, stderr=subprocess.DEVNULL),
        Server(".", "--tp 2", RANK="0", **job) as split,
    ):
        results = []
        for own in (server, split):
            trainer = own.trainer(rank=8)
            teach(trainer, TEXTS[0], rate=1e-3)
            with pytest.raises(Exception, match="vocabulary"):
                trainer.save_weights_and_get_sampling_client().result().sample(
                    tinker.ModelInput.from_ints([999]), 1, GREEDY
                ).result()
            sampler = trainer.create_sampling_client(
                trainer.save_weights_for_sampler("a").result().path
            ).result()
            results.append(sampler.sample(prompt("One"), 1, GREEDY).result().sequences[0])
    assert results[0].tokens == results[1].tokens
    assert_allclose(results[0].logprobs, results[1].logprobs, atol=1e-4)
