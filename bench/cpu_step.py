"""Times a whole FP32 training step on the CPU, in Shardwright and in PyTorch, on the same cores.

Both train the same randomly initialised model on the same tokens, with AdamW and clipping. The two take
turns, so that other load on the machine falls on both. PyTorch's figure is that of its fastest eager setting.
Exits with 1 if Shardwright is slower by the clock or by CPU time, or if the two losses differ. Linux only.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

LR, WEIGHT_DECAY, CLIP = 1e-4, 0.01, 1.0
WARM_UP = 2
LOSS_TOLERANCE = 1e-3


@dataclass
class Run:
    """Seconds for each step after the warm-up, and the loss of the last."""

    clock: list[float]
    cpu: list[float]
    loss: float


def configuration(name: str) -> transformers.PretrainedConfig:
    if name == "gpt2":
        return transformers.GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    # The model of examples/smollm2-135m.sw.
    return transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        initializer_range=1 / 24,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        tie_word_embeddings=True,
    )


def run_pytorch(folder: Path, batches: torch.Tensor, attention: str, update: str) -> Run:
    # GPT-2's default activation is the same function, spelled out in several slower ops.
    is_gpt2 = transformers.AutoConfig.from_pretrained(folder).model_type == "gpt2"
    options = {"activation_function": "gelu_pytorch_tanh"} if is_gpt2 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention, **options
    )
    parameters = list(model.train().parameters())
    groups = [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [each for each in parameters if each.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=update == "fused", foreach=update == "foreach")
    clock, cpu = [], []
    for batch in batches:
        started, cpu_started = time.perf_counter(), time.process_time()
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        clock.append(time.perf_counter() - started)
        cpu.append(time.process_time() - cpu_started)
    return Run(clock[WARM_UP:], cpu[WARM_UP:], loss.item())


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run_shardwright(binary: Path, work: Path, steps: int, threads: int) -> Run:
    """The clock is the log's. CPU time is read as each step's line appears in it."""
    log = work / "log.jsonl"
    log.write_text("")
    command = [
        binary,
        "train",
        work / "model.plan",
        "--weights",
        work / "model",
        "--data",
        work / "data.jsonl",
    ]
    command += ["--log", log, "--force", "--steps", steps, "--no-shuffle", "--device", "cpu"]
    command += ["--out", work / "run", "--lr", LR, "--weight-decay", WEIGHT_DECAY, "--clip", CLIP]
    environment = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
    marks: list[float] = []
    with (work / "stderr").open("w") as errors:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=errors, stderr=errors)
        # Waiting without reaping keeps the process's entry in /proc for the last reading.
        ended = False
        while not ended:
            time.sleep(0.005)
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            while len(marks) < log.read_text().count("\n"):
                marks.append(cpu_seconds(process.pid))
    if process.wait() != 0:
        sys.exit((work / "stderr").read_text())
    records = [json.loads(line) for line in log.read_text().splitlines()]
    ends = [record["elapsed_s"] for record in records]
    clock, cpu = ([b - a for a, b in itertools.pairwise(times[WARM_UP - 1 :])] for times in (ends, marks))
    return Run(clock, cpu, records[-1]["loss"])


def compare(name: str, arguments: argparse.Namespace, work: Path) -> bool:
    torch.manual_seed(0)
    config, steps = configuration(name), WARM_UP + arguments.steps
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(work / "model")
    batches = torch.randint(config.vocab_size, (steps, arguments.batch, arguments.seq + 1))
    lines = (json.dumps({"input_ids": row}) + "\n" for row in batches.flatten(0, 1).tolist())
    (work / "data.jsonl").write_text("".join(lines))
    sizes = ["--seq", arguments.seq, "--micro-batch", arguments.batch, "--global-batch", arguments.batch]
    for command in (
        ["import", work / "model", "-o", work / "model.sw"],
        ["compile", work / "model.sw", "-o", work / "model.plan", "--precision", "fp32", *sizes],
    ):
        done = subprocess.run(
            list(map(str, [arguments.binary, *command, "--force"])), capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(done.stderr)

    runs: dict[str, list[Run]] = {"shardwright": []}
    for _ in range(arguments.repeats):
        runs["shardwright"].append(run_shardwright(arguments.binary, work, steps, arguments.threads))
        for attention, update in itertools.product(arguments.attention, arguments.adamw):
            run = run_pytorch(work / "model", batches, attention, update)
            runs.setdefault(f"pytorch {attention} {update}", []).append(run)

    print(
        f"\n{name}, {arguments.batch} x {arguments.seq} tokens, {arguments.threads} threads; seconds a step"
    )
    print(f"{'':24}{'clock: median (range)':>26}{'CPU: median':>14}{'last loss':>12}")
    figures = []
    for label, repeats in runs.items():
        clocks = [seconds for run in repeats for seconds in run.clock]
        clock = statistics.median(clocks)
        cpu = statistics.median(seconds for run in repeats for seconds in run.cpu)
        spread = f"{clock:.3f} ({min(clocks):.3f}-{max(clocks):.3f})"
        print(f"{label:24}{spread:>26}{cpu:14.3f}{repeats[-1].loss:12.5f}")
        figures.append((clock, cpu, repeats[-1].loss))
    (clock, cpu, loss), peers = figures[0], figures[1:]
    by_clock, by_cpu = min(peer[0] for peer in peers) / clock, min(peer[1] for peer in peers) / cpu
    print(f"Shardwright's speed over PyTorch's best: {by_clock:.2f}x by the clock, {by_cpu:.2f}x by CPU time")
    agree = all(abs(peer[2] - loss) <= LOSS_TOLERANCE for peer in peers)
    if not agree:
        print(f"The losses differ by more than {LOSS_TOLERANCE}, so the two did not do the same work")
    sys.stdout.flush()
    return agree and by_clock >= 1 and by_cpu >= 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    built = Path(__file__).resolve().parent.parent / "target/release/shardwright"
    parser.add_argument("--binary", type=Path, default=built, help="the shardwright program")
    for flag, choices in [
        ("--models", ["smollm2-135m", "gpt2"]),
        ("--attention", ["sdpa", "eager"]),
        ("--adamw", ["fused", "foreach"]),
    ]:
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--seq", type=positive, default=128)
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--steps", type=positive, default=4, help="timed steps in each turn")
    parser.add_argument("--repeats", type=positive, default=3, help="turns for each side")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file; run `cargo build --release`")

    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    passed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as work:
            passed.append(compare(name, arguments, Path(work)))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
