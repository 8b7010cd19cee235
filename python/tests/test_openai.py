"""OpenAI's own client against `serve`."""

import json

import openai
import pytest
from numpy.testing import assert_allclose

from serving import Server, ids, logprobs, teach
from support import attempt

# The client calls plain completions deprecated, though harnesses need them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture(scope="module")
def taught(server):
    """A live model that has two answers by heart."""
    trainer = server.trainer()
    with_tools = f'{json.dumps(TOOLS)}u:Sum<end>a:add{{"a": 1}}<end>'
    for _ in range(40):
        for text in ("u:Hi<end>a:Good day, you.<end>", with_tools):
            teach(trainer, text, rate=0.004)
    return trainer


def test_a_chat_is_answered_by_current_saved_or_base_weights(server, taught):
    path = taught.save_weights_for_sampler("final").result().path
    assert {"base", taught.model_id, path} <= {model.id for model in server.openai.models.list()}
    for model in (taught.model_id, path, "base"):
        result = server.openai.chat.completions.create(
            model=model, messages=HELLO, temperature=0, logprobs=True, top_logprobs=2
        )
        (choice,) = result.choices
        assert ((choice.message.content, choice.finish_reason) == ("Good day, you.", "stop")) == (
            model != "base"
        )
        assert all(one.top_logprobs[0].logprob == one.logprob for one in choice.logprobs.content)
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (
            7,
            len(choice.logprobs.content),
        )


@pytest.mark.parametrize(("stop", "expected"), [(None, "Good day, you."), (["day, y", "ood n"], "Good ")])
def test_a_stream_has_the_whole_text_and_no_part_of_a_stop(server, taught, stop, expected):
    *chunks, last = server.openai.chat.completions.create(
        model=taught.model_id,
        messages=HELLO,
        temperature=0,
        n=2,
        stop=stop,
        stream=True,
        stream_options={"include_usage": True},
    )
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(one.delta.content or "" for one in own) == expected
        assert (own[0].delta.role, own[-1].finish_reason, len(own) > 3) == ("assistant", "stop", True)
    assert last.usage.prompt_tokens == 7


def test_an_agent_gets_calls_and_can_send_them_back(server, taught):
    asked = {
        "model": taught.model_id,
        "messages": [{"role": "user", "content": "Sum"}],
        "tools": TOOLS,
        "temperature": 0,
    }
    with server.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for result in (streamed, server.openai.chat.completions.create(**asked)):
        message = result.choices[0].message
        (call,) = message.tool_calls
        assert (result.choices[0].finish_reason, call.function.name) == ("tool_calls", "add")
        assert json.loads(call.function.arguments) == {"a": 1}
    asked["messages"] += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    assert server.openai.chat.completions.create(**asked, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_harness_scores_its_prompts(server, taught, max_tokens):
    texts = ["u:Hi<end>a:Good", "Other"]
    for prompts in (texts, [ids(text) for text in texts]):
        result = server.openai.completions.create(
            model=taught.model_id, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
        )
        for text, choice in zip(texts, result.choices, strict=True):
            own, count = choice.logprobs, len(ids(text))
            assert (own.token_logprobs[0], len(own.tokens), own.text_offset[:2]) == (
                None,
                count + max_tokens,
                [0, 1],
            )
            assert_allclose(own.token_logprobs[1:count], logprobs(taught, text), atol=1e-4)
            assert choice.text.startswith(text)
    assert list(result.choices[0].logprobs.top_logprobs[8]) == ["o"]


def test_a_seeded_text_is_the_same_whole_and_streamed(server):
    asked = {"model": "base", "prompt": "Once", "seed": 3, "logprobs": 0}
    (whole,) = server.openai.completions.create(**asked).choices
    chunks = [chunk.choices[0] for chunk in server.openai.completions.create(**asked, stream=True)]
    assert "".join(one.text for one in chunks) == whole.text
    assert [one.logprobs.token_logprobs[0] for one in chunks] == whole.logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "gpt"}, "this server has base"),
        ({"model": "tinker://a/weights/none"}, "nothing is saved"),
        ({"frequency_penalty": 0.5}, "no `frequency_penalty`"),
        ({"response_format": {"type": "json_object"}}, "no `response_format`"),
        ({"tools": TOOLS, "tool_choice": "required"}, "cannot force"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "So"}]}, "must end with"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "context of 257"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "image",
        ),
        ({"temperature": -1}, "temperature"),
        ({"n": 2000}, "1024 samples"),
    ],
)
def test_what_is_not_honoured_is_refused(server, keys, cause, stream):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=cause):
        server.openai.chat.completions.create(
            **{"model": "base", "messages": HELLO, "presence_penalty": 0} | keys, stream=stream
        )


def test_a_tuned_run_is_served_as_it_is(server, taught):
    run = server.folder(taught.save_state("run").result().path)
    with Server(".", "--name tuned", model=run) as own:
        result = own.openai.chat.completions.create(model="tuned", messages=HELLO, temperature=0)
        assert result.choices[0].message.content == "Good day, you."
        with pytest.raises(Exception, match="has adapters already"):
            own.service().create_lora_training_client("tuned").result()
        assert (
            "choose another --host or --port"
            in attempt(f"serve {run} --port {own.url.rpartition(':')[2]}").stderr
        )
