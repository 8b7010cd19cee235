"""Shows on a Hopper GPU how ranks use NCCL: their order, the room that kernels leave, and how faults end.

Up to eight processes share the first GPU, and NCCL goes over loopback. interpose.c tells of their calls and
makes the faults, so it needs a C compiler; and no PyTorch.
"""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

SPEC = """
model small {
  vocab = 1024
  hidden = 256
  block dense { attention = gqa(heads = 4, kv_heads = 4, head_dim = 64), mlp = swiglu(768) }
  block sparse {
    attention = gqa(heads = 4, kv_heads = 4, head_dim = 64)
    mlp = moe(experts = 8, top_k = 2, ffn = 128)
  }
  layers = [LAYERS]
  head lm { tied = true }
}
train { seq = 256, micro_batch = 2, global_batch = 8, optimizer = adamw(lr = 1e-3) }
"""
IN_PROGRESS = 7
# A rank that is stuck ends itself after three seconds, and one whose fault is not seen waits for 600.
PATIENCE = 60


class Check(harness.Verdict):
    def __init__(self, binary: str, work: Path) -> None:
        super().__init__()
        self.binary, self.work = binary, work
        self.environment = dict(os.environ, SHARDWRIGHT_CACHE=str(work / "cache"))
        self.environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def expect(self, claim: str, holds: object, evidence: str = "") -> None:
        self.require(bool(holds), claim)
        if evidence and not holds:
            print(evidence[-1500:], flush=True)

    def run(self, line: str, **variables: str) -> str:
        command, environment = [self.binary, *line.split()], self.environment | variables
        done = subprocess.run(command, cwd=self.work, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"`{line}` failed:\n{done.stderr[-1500:]}")
        return done.stdout + done.stderr

    def interpose(self, name: str, real: str, *flags: str) -> None:
        """A library without a soname is needed by its path, which then leads to the real one."""
        folder, source = self.work / "interposed", Path(__file__).with_name("interpose.c")
        folder.mkdir(exist_ok=True)
        link, shared = self.work / f"real-{name}", ["cc", "-shared", "-fPIC", "-o"]
        subprocess.run([*shared, str(link), "-x", "c", os.devnull], check=True)
        inputs = [*flags, str(source), "-Wl,--no-as-needed", str(link), "-ldl"]
        subprocess.run([*shared, str(folder / name), *inputs], check=True)
        link.unlink()
        link.symlink_to(real)
        self.environment["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")

    def job(self, size: int, line: str, fault: str = "", **variables: str) -> list[tuple[int, str]]:
        """Each rank's status and output. The last has the fault."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = self.environment | variables
        shared |= {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_IB_DISABLE": "1"}
        ranks, logs = [], [self.work / f"rank{rank}.out" for rank in range(size)]
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}", "FAULT": fault * (rank == size - 1)}
            with log.open("w") as out:
                command = [self.binary, *line.split(), "--device", "cuda"]
                ranks.append(
                    subprocess.Popen(command, cwd=self.work, env=shared | own, stdout=out, stderr=out)
                )
        deadline = time.monotonic() + PATIENCE
        while any(process.poll() is None for process in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in ranks:
            process.kill()
        return [(process.wait(), log.read_text()) for process, log in zip(ranks, logs, strict=True)]


def numbers(pattern: str, text: str) -> set[int]:
    return {int(number) for number in re.findall(pattern, text)}


def libraries(check: Check) -> None:
    found = json.loads(check.run("doctor --json"))
    is_whole = found["cuda"] and not any("error" in found[key] for key in ("nccl", "blockwise_fp8"))
    check.expect("doctor finds all", is_whole, json.dumps(found))
    if not is_whole:
        sys.exit(1)
    check.interpose("libcuda.so", found["driver"]["path"], "-DDRIVER")
    older = json.loads(check.run("doctor --json", FAULT="driver"))
    for key in ("nvrtc", "cublas_lt", "nccl"):
        print(f"     {key} {found[key]['version']}, under a driver for CUDA 12.8: {older[key]}")
    if found["nvrtc"]["version"].startswith("13"):
        is_right = "-cu12" in older["nvrtc"].get("error", "") or older["nvrtc"].get("version", "13") < "13"
        check.expect("under a driver for CUDA 12.8, it takes no NVRTC 13", is_right)
    check.interpose("libnccl.so.2", found["nccl"]["path"])


def sharing(check: Check) -> None:
    blocks, target = r"interposed: (\d+) blocks", r"smCountTarget=([1-9]\d*)"
    check.run("compile dense.sw -o one.plan --precision fp8")
    alone = check.run("train one.plan --data d.jsonl --steps 2 --device cuda", CUBLASLT_LOG_LEVEL="5")
    every = max(numbers(blocks, alone))
    is_whole = numbers(blocks, alone) == {every} and not numbers(target, alone)
    check.expect(f"one rank in FP8 takes all {every} multiprocessors", is_whole, str(numbers(blocks, alone)))

    for model, layout, spared, bounds in [
        ("dense", "--dp 2 --pp 2 --zero 3", {4, 20}, {4, 16}),
        ("dense", "--tp 2 --sp --cp 2", {16}, {16}),
        ("sparse", "--dp 4 --ep 4", {16}, {16}),
    ]:
        check.run(f"compile {model}.sw -o p.plan --force {layout}")
        ranks = check.job(4, "verify p.plan", NCCL_DEBUG="INFO", CUBLASLT_LOG_LEVEL="5")
        brief = "\n".join(re.findall(r"(?m)^(?!.*(?:NCCL INFO|cublasLt|interposed)).+", ranks[0][1]))
        check.expect(f"{layout}: BF16 gradients are one device's", all(not rank[0] for rank in ranks), brief)
        # Rank 0 also runs the model by itself.
        log = ranks[1][1]
        check.expect(
            "  NCCL keeps the host's order", "NCCL_LAUNCH_ORDER_IMPLICIT set by environment to 1" in log
        )
        check.expect("  no communicator blocks", numbers(r"init returned (\d+)", log) == {IN_PROGRESS})
        found = numbers(r"Max CTAs set to (\d+)", log)
        check.expect(f"  those that overlap have at most {sorted(found)} blocks", found == bounds)
        for kernels, pattern in (("our kernels", blocks), ("cuBLASLt's", target)):
            left = {every - count for count in numbers(pattern, log)} - {0}
            check.expect(f"  {kernels} leave {sorted(left)} multiprocessors", left >= spared)


def hybrid(check: Check) -> None:
    """The example of LoRA on Qwen3.5-35B-A3B, in its layout and at its widths, but otherwise cut down."""
    spec = (Path(__file__).resolve().parent.parent / "examples/qwen3.5-35b-a3b-lora.sw").read_text()
    for whole, cut in [
        ("[delta * 3, full] * 10", "delta, full"),
        ("248320", "1024"),
        ("experts = 256", "experts = 16"),
    ]:
        spec = spec.replace(whole, cut)
    (check.work / "hybrid.sw").write_text(spec)
    command = "compile hybrid.sw --force --seq 256 --micro-batch 1 --global-batch 8"
    check.run(f"{command} -o p.plan")
    flags = "--random-weights --data d.jsonl --steps 6 --lr 1e-3"
    ranks = check.job(8, f"train p.plan {flags} --out hybrid --log hybrid.jsonl")
    check.expect("Qwen3.5 with LoRA, ep 8 and ZeRO 3 trains", all(not rank[0] for rank in ranks), ranks[0][1])
    check.run(f"{command} -o one.plan --dp 1 --ep 1 --zero 0")
    check.run(f"train one.plan {flags} --out alone --log alone.jsonl --device cuda")
    logs = [harness.read_lines((check.work / f"{name}.jsonl").read_text()) for name in ("hybrid", "alone")]
    for key, limit in [("loss", 1e-3), ("grad_norm", 2e-2)]:
        gap = harness.worst(abs(own[key] / alone[key] - 1) for own, alone in zip(*logs, strict=True))
        check.at_most(f"  its {key} against one device's", gap, limit)


def faults(check: Check) -> None:
    check.run("compile dense.sw -o p.plan --force --dp 2")
    for fault, claim, cause, state in [
        ("init", "a rank that is making a communicator is freed", "rank 1 died", IN_PROGRESS),
        ("call", "a rank that is inside a collective's call is freed", "rank 1 died", IN_PROGRESS),
        ("network", "a cut in NCCL's network ends the job", "rank 0 failed: NCCL failed", None),
    ]:
        started = time.monotonic()
        ranks = check.job(2, f"train p.plan --data d.jsonl --steps 100000 --out {fault}", fault)
        log, took = ranks[0][1], time.monotonic() - started
        has_ended = [status for status, _ in ranks] == [1, 1] and cause in log
        check.expect(f"{claim}, {took:.0f} s after its start: {log.splitlines()[-1:]}", has_ended, log)
        aborts = re.findall(r"abort with (\d+) inside, state (\d+)", log)
        was_waiting = state is None or any(int(own) == state for _, own in aborts)
        is_clean = was_waiting and all(inside == "0" for inside, _ in aborts)
        have_returned = 0 < len(aborts) == log.count("interposed: aborted")
        check.expect(
            f"  {len(aborts)} aborts returned, with no call inside NCCL", is_clean and have_returned, log
        )


def main() -> None:
    parser, parts = harness.parser(__doc__), {part.__name__: part for part in (sharing, hybrid, faults)}
    parser.add_argument("--only", choices=parts, help="one part")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work, seeded = Path(folder), random.Random(0)
        (work / "dense.sw").write_text(SPEC.replace("LAYERS", "dense * 4"))
        (work / "sparse.sw").write_text(SPEC.replace("LAYERS", "dense, sparse"))
        documents = ({"input_ids": seeded.choices(range(1024), k=200)} for _ in range(200))
        harness.write_lines(work / "d.jsonl", documents)
        check = Check(str(args.binary.path), work)
        for part in (libraries, *([parts[args.only]] if args.only else parts.values())):
            part(check)
            harness.say(f"{part.__name__} checked")
    check.exit()


if __name__ == "__main__":
    main()
