"""What the tests share."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import shardwright as sw

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [*map(chr, range(128)), "</s>", "<end>"]
EOS, END = 128, 129
MODEL = """
model tiny {
  vocab = 130, hidden = 32, init_std = 0.1, max_positions = 256, layers = [b * 2]
  block b { attention = gqa(heads = 4, kv_heads = 2), mlp = swiglu(48) }
}
"""
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def chat(*turns):
    return {
        "messages": [{"role": ["user", "assistant"][at % 2], "content": one} for at, one in enumerate(turns)]
    }


CHATS = [chat(f"What is {n} and one?", f"It is {n + 1}.") for n in range(24)]


def make_base():
    """A tiny model in `base`, and in the hub's cache. A token is a character, and no turn ends at EOS."""
    Path("base.sw").write_text(MODEL)
    with sw.Trainer("base.sw", precision="fp32", random_weights=True) as trainer:
        trainer.export("base")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": TOKENS.index(one), "content": one, "special": True, **flags} for one in TOKENS[128:]]
    model = {"type": "BPE", "vocab": {token: at for at, token in enumerate(TOKENS)}, "merges": []}
    files = {
        "tokenizer.json": {"added_tokens": added, "model": model},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE},
        "generation_config.json": {"eos_token_id": TOKENS.index("</s>")},
    }
    for name, content in files.items():
        Path("base", name).write_text(json.dumps(content))
    repository, commit = Path("hub", "models--" + HUB_ID.replace("/", "--")), "c" * 40
    shutil.copytree("base", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def attempt(line):
    program = Path(sys.executable).with_name("shardwright")
    return subprocess.run([program, *line.split()], capture_output=True, text=True)


def command(line):
    done = attempt(line)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stop_ids(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]
