"""Each test has a folder of its own, on the CPU and without the network."""

import json
import shutil
from pathlib import Path

import pytest

import shardwright as sw
from support import HUB_ID, MODEL, TEMPLATE, TOKENS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": tmp_path / "hub",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def base(folder):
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
