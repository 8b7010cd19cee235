"""Holds `shardwright data` against transformers' `apply_chat_template`, for every template in a folder.

    python checks/chat_templates.py FOLDER

For each chat, the last turn's prompt must have the ids that transformers gives at inference, every answer
and a token that stops it must be trained, and nothing that others say. Every other spelling of a chat must
give the same ids and labels. A chat may be refused only if transformers cannot show all of it either. The
tokenizer is GPT-2's, with the template's markers added.
"""

import copy
import itertools
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

import harness

Json = dict[str, Any]

MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|</?think>|</?tool_(?:call|response)>"
    r"|<(?:start|end)_of_turn>|<sop>|\[/?g?[A-Z_]{4,}\]"
)
CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 50400,
    "n_embd": 8,
    "n_layer": 1,
    "n_head": 1,
    "n_positions": 4096,
}
TOOL = {
    "name": "depth",
    "description": "Measures a lake.",
    "parameters": {
        "type": "object",
        "properties": {"lake": {"type": "string", "description": "Its name."}},
        "required": ["lake"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]


def said(role: str, content: object, **rest: object) -> Json:
    return {"role": role, "content": content, **rest}


def calls(*lakes: str, **rest: object) -> Json:
    function = [{"name": "depth", "arguments": {"lake": lake}} for lake in lakes]
    made = [{"id": f"call{at:05}", "type": "function", "function": one} for at, one in enumerate(function, 1)]
    return {**said("assistant", "", tool_calls=made), **rest}


def result(number: int) -> Json:
    return said("tool", f"Result{number}", tool_call_id=f"call{number:05}")


SYSTEM = said("system", "Rules here.")
U1, U2, U3 = (said("user", f"Question{number} é?") for number in (1, 2, 3))
A1, A2, A3 = (said("assistant", f"Answer{number} it is.") for number in (1, 2, 3))
R1, R2 = ({**answer, "reasoning_content": f"Thought{at}."} for at, answer in enumerate((A1, A2), 1))

CHATS: dict[str, Json] = {
    "one exchange": {"messages": [U1, A1]},
    "system": {"messages": [SYSTEM, U1, A1]},
    "three exchanges": {"messages": [SYSTEM, U1, A1, U2, A2, U3, A3]},
    "a repeated question": {"messages": [U1, A1, U2, A2, U1, A3], "tools": TOOLS},
    "thinking off": {"messages": [U1, A1, U2, A2], "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": {"messages": [SYSTEM, U1, R1]},
    "reasoning twice": {"messages": [U1, R1, U2, R2]},
    "a call": {"messages": [SYSTEM, U1, calls("Onega")], "tools": TOOLS},
    "a reasoned call": {"messages": [U1, calls("Onega", reasoning_content="Thought1.")], "tools": TOOLS},
    "a call with words": {
        "messages": [U1, calls("Onega", content="Answer0."), result(1), A1],
        "tools": TOOLS,
    },
    "a result": {"messages": [U1, calls("Onega"), result(1), A1], "tools": TOOLS},
    "a result, reasoned": {"messages": [U1, calls("Onega"), result(1), R1], "tools": TOOLS},
    "a result, then more": {"messages": [SYSTEM, U1, calls("Onega"), result(1), A1, U2, A2], "tools": TOOLS},
    "two results": {"messages": [U1, calls("Onega", "Ladoga"), result(1), result(2), A1], "tools": TOOLS},
}


def changed(name: str, change: Callable[[Json], object]) -> Json:
    chat = copy.deepcopy(CHATS[name])
    chat["messages"] = [change(message) or message for message in chat["messages"]]
    return chat


def with_arguments(change: Callable[[Json], object]) -> Callable[[Json], None]:
    def each(message: Json) -> None:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = change(call["function"]["arguments"])

    return each


def as_parts(message: Json) -> Json:
    text = message["content"]
    return {**message, "content": [{"type": "text", "text": part} for part in (text[:4], text[4:])]}


def inline(message: Json) -> None:
    if "reasoning_content" in message:
        message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"


def turn(sender: str, value: str) -> Json:
    return {"from": sender, "value": value}


CALL = json.dumps({"name": "depth", "arguments": {"lake": "Onega"}})
SHARED = [turn("human", U1["content"]), turn("function_call", CALL), turn("observation", "Result1")]
SPELLINGS: list[tuple[str, str, Json]] = [
    (
        "Alpaca",
        "system",
        {"system": SYSTEM["content"], "instruction": U1["content"], "output": A1["content"]},
    ),
    ("prompt and completion", "system", {"prompt": [SYSTEM, U1], "completion": [A1]}),
    ("a pair", "system", {"chosen": [SYSTEM, U1, A1], "rejected": [SYSTEM, U1, A2]}),
    ("a pair with a prompt", "system", {"prompt": [SYSTEM, U1], "chosen": [A1], "rejected": [A2]}),
    (
        "ShareGPT",
        "a result",
        {"conversations": [*SHARED, turn("gpt", A1["content"])], "tools": json.dumps([TOOL])},
    ),
    ("parts", "three exchanges", changed("three exchanges", as_parts)),
    ("tags", "reasoning", changed("reasoning", inline)),
    ("`thinking`", "reasoning", {"messages": [SYSTEM, U1, {**A1, "thinking": "Thought1."}]}),
    ("arguments in a string", "a result", changed("a result", with_arguments(json.dumps))),
    ("null arguments", "a result", changed("a result", with_arguments(lambda given: {**given, "sea": None}))),
    ("null content", "a result", changed("a result", lambda m: {**m, "content": m["content"] or None})),
    ("messages in strings", "a result", changed("a result", json.dumps)),
]


def texts(message: Json) -> list[str]:
    lakes = [call["function"]["arguments"]["lake"] for call in message.get("tool_calls", [])]
    return [text for text in [message["content"], *lakes] if text]


@dataclass
class Model:
    binary: harness.Binary
    folder: Path
    tokenizer: Any
    template: str

    def ours(self, record: Json) -> Json | str:
        """The first example, or why the record is refused."""
        data = harness.write_lines(self.folder.parent / "data.jsonl", [record])
        done = self.binary.attempt("data", self.folder, data=data, seq=4096, json=True)
        return harness.read_lines(done.stdout)[0] if done.returncode == 0 else done.stderr.strip()

    def theirs(self, chat: Json, count: int, prompt: bool) -> list[list[int]]:
        """The ids of the first messages, in each spelling of which transformers shows everything."""
        found = []
        for as_text, null, key in itertools.product(
            (False, True), (False, True), ("reasoning_content", "thinking", "")
        ):
            messages = copy.deepcopy(chat["messages"][:count])
            for message in messages:
                with_arguments(json.dumps if as_text else dict)(message)
                if not key:
                    inline(message)
                elif "reasoning_content" in message:
                    message[key] = message.pop("reasoning_content")
                message["content"] = message["content"] or (None if null else "")
            # A model that reasons is served with thinking on.
            thinks = {"enable_thinking": True} if "reasoning_content" in chat["messages"][-1] else {}
            variables = chat.get("chat_template_kwargs", thinks)
            try:
                ids = self.tokenizer.apply_chat_template(
                    messages,
                    tools=chat.get("tools"),
                    add_generation_prompt=prompt,
                    return_dict=False,
                    **variables,
                )
            except Exception:
                continue
            text = self.tokenizer.decode(ids)
            wanted = [words for message in chat["messages"][:count] for words in texts(message)]
            if all(words in text for words in wanted) and "'lake'" not in text and '\\"lake' not in text:
                found.append(ids)
        return found

    def may_refuse(self, chat: Json) -> bool:
        messages = chat["messages"]
        cannot_reason = "think" not in self.template and any("reasoning_content" in m for m in messages)
        ends = [count + 1 for count, message in enumerate(messages) if message["role"] == "assistant"]
        return (
            cannot_reason
            or not all(self.theirs(chat, count, False) for count in ends[:1])
            or not self.theirs(chat, len(messages) - 1, True)
        )

    def fault(self, chat: Json, example: Json) -> str | None:
        ids, labels, messages = example["input_ids"], example["labels"], chat["messages"]
        prompts = [
            prompt for prompt in self.theirs(chat, len(messages) - 1, True) if ids[: len(prompt)] == prompt
        ]
        if not prompts:
            return "the prompt is not that of inference"
        runs = [
            list(run) for masked, run in itertools.groupby(labels, lambda label: label == -100) if not masked
        ]
        answers = [message for message in messages if message["role"] == "assistant"]
        if any(label not in (-100, token) for token, label in zip(ids, labels, strict=True)):
            return "a label is not its token"
        if len(runs) != len(answers):
            return f"{len(runs)} runs are trained for {len(answers)} answers"
        start = len(prompts[0])
        if labels[start - 1] != -100 or labels[start : start + len(runs[-1])] != runs[-1]:
            return "the last turn does not start where its prompt ends"
        others = [words for message in messages if message not in answers for words in texts(message)]
        # The end of the generation prompt, which no turn may train.
        header = self.tokenizer.decode(prompts[0][-2:])
        for answer, run in zip(answers, runs, strict=True):
            text = self.tokenizer.decode(run)
            thought = (
                [answer["reasoning_content"]]
                if answer is messages[-1] and "reasoning_content" in answer
                else []
            )
            if not all(words in text for words in texts(answer) + thought):
                return f"{text!r} lacks some of its answer"
            if any(words in text for words in [*others, "Measures"]) or text.startswith(header):
                return f"{text!r} holds more than its answer"
            if run[-1] not in self.tokenizer.added_tokens_decoder or "think" in self.tokenizer.decode(
                run[-1:]
            ):
                return f"{text!r} does not end in a token that stops it"
        return None


def model(binary: harness.Binary, base: PreTrainedTokenizerFast, template: str, work: Path) -> Model:
    markers = sorted(set(MARKER.findall(template)))
    ends = [marker for marker in markers if re.search("im_end|eot_id|end▁of▁sentence|return", marker)]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(base.backend_tokenizer),
        bos_token="<s>",
        eos_token=(ends or ["</s>"])[0],
    )
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(work / "model")
    (work / "model/config.json").write_text(json.dumps(CONFIG))
    return Model(binary, work / "model", tokenizer, template)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds the templates, as .jinja files")
    parser.add_argument("--show", action="store_true", help="print each chat's last turns, and each refusal")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} holds no .jinja file")
    verdict, base = harness.Verdict(), AutoTokenizer.from_pretrained("openai-community/gpt2")
    for path in paths:
        with tempfile.TemporaryDirectory() as work:
            subject = model(arguments.binary, base, path.read_text(), Path(work))
            examples = {name: subject.ours(chat) for name, chat in CHATS.items()}
            faults, refused, compared = [], [], 0
            for name, example in examples.items():
                if isinstance(example, str):
                    refused.append(name)
                    fault = None if subject.may_refuse(CHATS[name]) else example
                else:
                    fault = subject.fault(CHATS[name], example)
                faults += [f"{name}: {fault}"] if fault else []
                if arguments.show:
                    print(
                        f"     {name}: {example if isinstance(example, str) else marked(subject, example)!r}"
                    )
            for name, plain, record in SPELLINGS:
                expected = examples[plain]
                if isinstance(expected, str):
                    continue
                example, compared = subject.ours(record), compared + 1
                if isinstance(example, str) or any(
                    example[key] != expected[key] for key in ("input_ids", "labels")
                ):
                    faults.append(f"{name} differs from its plain chat")
        summary = f"{len(CHATS) - len(refused)} chats and {compared} spellings"
        summary += f"; refused: {'; '.join(refused)}" if refused else ""
        verdict.require(not faults, "\n       ".join([f"{path.stem}: {summary}", *faults]))
    verdict.exit()


def marked(subject: Model, example: Json) -> str:
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1] != -100)
    parts = [(trained, subject.tokenizer.decode([token for token, _ in run])) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text[-40:] for trained, text in parts)


if __name__ == "__main__":
    main()
