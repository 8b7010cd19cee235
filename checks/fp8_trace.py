"""Checks that a real step runs FP8 GEMMs in exactly the modules that the precision map names.

Nsight Compute (`ncu`) lists the kernels, with the GPU's own counts of FP8 and BF16 tensor-core operations.
The step has one micro-batch, so its GEMMs come in the model's order, whatever the pipeline.

    python checks/fp8_trace.py --recipe blockwise --layout "--pp 2 --vpp 2"
"""

import csv
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

LAYERS, SEQ = 8, 256
SPEC = """
model traced {{
  vocab = 1024, hidden = 256, layers = [b * {layers}]
  block b {{ attention = gqa(heads = 4, kv_heads = 2), mlp = swiglu(512) }}
}}
precision {{
  default = fp8({recipe})
  layers[..1] = bf16, layers[-2..] = bf16, layers[2].mlp = bf16, layers[4].attention.o = bf16
}}
train {{ seq = {seq}, micro_batch = 1, global_batch = 1 }}
"""
# A layer's forward GEMMs, each by the first of the modules that it joins.
GEMMS = ["attention.q", "attention.o", "mlp.gate", "mlp.down"]
COUNTERS = {"8": "sm__ops_path_tensor_src_fp8.sum", "b": "sm__ops_path_tensor_src_bf16_dst_fp32.sum"}


def mapped(binary: harness.Binary, spec: Path) -> list[str]:
    """For each layer, a letter for the type of each of its GEMMs."""
    layers = []
    for run in json.loads(binary.run("check", spec, json=True))["precision"]:
        if found := re.fullmatch(r"layers\[(\d+)\.\.(\d+)\]", run["place"]):
            bf16 = run["modules"].get("bf16", [])
            letters = "".join("b" if module in bf16 else "8" for module in GEMMS)
            layers += [letters] * (int(found[2]) - int(found[1]))
    return layers


def traced(report: str) -> str:
    """A letter for each GEMM of the step. Loading launches some too, before the embedding."""
    kernels = list(csv.DictReader(line for line in report.splitlines() if line.startswith('"')))
    start = [kernel["Kernel Name"] for kernel in kernels].index("embed")
    return "".join(
        letter
        for kernel in kernels[start:]
        for letter, counter in COUNTERS.items()
        if float(kernel[counter].replace(",", "")) > 0 and not kernel["Kernel Name"].startswith("attention")
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--recipe", choices=["tensorwise", "delayed", "blockwise"], default="tensorwise")
    parser.add_argument("--layout", default="", help="flags of `compile` for a pipeline, which is simulated")
    parser.add_argument("--out", type=Path, help="keep the profiler's table here, as CSV")
    args, verdict = parser.parse_args(), harness.Verdict()
    with tempfile.TemporaryDirectory() as scratch:
        spec, report = Path(scratch, "traced.sw"), args.out or Path(scratch, "report.csv")
        spec.write_text(SPEC.format(layers=LAYERS, recipe=args.recipe, seq=SEQ))
        data = harness.write_lines(Path(scratch, "row.jsonl"), [{"input_ids": list(range(SEQ + 1))}])
        expected = mapped(args.binary, spec)
        ncu = ["ncu", "--clock-control=none", "--cache-control=none", "--csv", "--page=raw"]
        ncu += ["--print-units=base", f"--metrics={','.join(COUNTERS.values())}", f"--log-file={report}"]
        train = [str(args.binary.path), "train", str(spec), f"--data={data}", "--steps=1", "--device=cuda"]
        train += [f"--out={data.parent / 'run'}", "--force"]
        layout = [*args.layout.split(), "--simulate"] if args.layout else []
        if subprocess.run([*ncu, *train, *layout], check=False).returncode != 0:
            sys.exit(f"the traced run failed\n{report.read_text()[-2000:]}")
        letters = traced(report.read_text())

    each = len(GEMMS)
    forward, head, backward = re.split(f"(?<=^.{{{each * LAYERS}}})|(?=.{{{2 * each * LAYERS}}}$)", letters)
    verdict.require(set(head) == {"b"} and len(head) <= 4, f"the head's GEMMs are BF16: {head}")
    for layer, due in enumerate(expected):
        first, last = forward[each * layer :][:each], backward[2 * each * (LAYERS - 1 - layer) :][: 2 * each]
        # The input gradients, and then the weights'.
        holds = (first, last) == (due, 2 * due[::-1])
        verdict.require(holds, f"layer {layer} is mapped as {due}, and ran {first}, then {last}")
    verdict.exit()


if __name__ == "__main__":
    main()
