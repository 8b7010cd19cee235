"""A server of the tiny model on loopback, and its clients. They are given no other address."""

import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import tinker

from support import TOKENS

ALONE = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TINKER_TELEMETRY": "0", "NO_PROXY": "*"}
PROGRAM = Path(sys.executable).with_name("shardwright")


class Server:
    def __init__(self, folder, flags="", model="base", **variables):
        line = f"serve {model} --port 0 --precision fp32 --out served {flags}"
        self.process = subprocess.Popen(
            [PROGRAM, *line.split()],
            cwd=folder,
            env=os.environ | ALONE | variables,
            stderr=subprocess.PIPE,
            text=True,
        )
        said = ""
        while "The key is" not in said:
            said += (last := self.process.stderr.readline())
            assert last, said
        self.url, self.out = re.search(r"http://127.0.0.1:\d+", said)[0], Path(folder, "served")
        # Without it, a client that is given no address would call its maker.
        os.environ.update(ALONE | {"TINKER_BASE_URL": self.url})
        self.key, self.services = (self.out / "key").read_text().strip(), []
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def service(self):
        self.services.append(tinker.ServiceClient(base_url=self.url, api_key=self.key))
        return self.services[-1]

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=self.key)

    def trainer(self, **lora):
        return self.service().create_lora_training_client("base", **{"seed": 1} | lora).result()

    def folder(self, path):
        return self.out / path.removeprefix("tinker://")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self.services:
            service.close("success").result()
        self.process.kill()
        self.process.communicate()


def ids(text):
    return [TOKENS.index(token) for token in re.findall(r"<end>|.", text, re.S)]


def prompt(text):
    return tinker.ModelInput.from_ints(ids(text))


def datum(text, **inputs):
    """Under cross-entropy, unless it is given other inputs."""
    tokens = ids(text)
    inputs = {"target_tokens": tokens[1:]} | (inputs or {"weights": [1.0] * (len(tokens) - 1)})
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def logprobs(trainer, text):
    return trainer.forward([datum(text)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()


def teach(trainer, text, steps=1, rate=0.01):
    for _ in range(steps):
        trainer.forward_backward([datum(text)], "cross_entropy")
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=rate))
    return stepped.result()
