"""Times a peer on one GPU, and prints a line of JSON for each result.

    python bench/peer.py step qwen3-0.6b compile
    python bench/peer.py head --shapes llama3-8b --peers liger cce
    python bench/peer.py --smoke attention

bench/requirements.txt has the packages. One failure does not stop the rest, and sets the exit status.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial

from peers import cases

# A result's labels, and what measures it.
Trial = tuple[dict[str, str], Callable[[], dict[str, float]]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    smoke = "try the code at tiny sizes on the CPU, where its figures mean nothing"
    parser.add_argument("--smoke", action="store_true", help=smoke)
    commands = parser.add_subparsers(dest="what", required=True)
    steps = (
        "`flash` is `compile` with FlashAttention-2, `torchao` is it in FP8, and `qlora` is `liger` over NF4"
    )
    step = commands.add_parser("step", help=f"a whole training step; {steps}")
    step.add_argument("model", choices=cases.MODELS)
    step.add_argument("peer", choices=cases.STEP_PEERS)
    for name, about, shapes, peers in [
        ("head", "the output layer and cross-entropy", list(cases.HEADS), cases.HEAD_PEERS),
        ("grpo", "the output layer and GRPO's loss", list(cases.HEADS), cases.GRPO_PEERS),
        ("attention", "causal attention", list(cases.ATTENTIONS), ["cudnn", "flash"]),
    ]:
        command = commands.add_parser(name, help=about)
        command.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
        command.add_argument("--peers", nargs="+", choices=peers, default=peers)
    layers = commands.add_parser(
        "layers", help="a step of each model of examples/layers, under torch.compile"
    )
    layers.add_argument("--examples", nargs="+", choices=cases.LAYERS, default=list(cases.LAYERS))
    warm = commands.add_parser("warm", help="compile side by side what `layers` and `step` then find cached")
    warm.add_argument("--examples", nargs="+", choices=cases.LAYERS, default=[])
    warm.add_argument("--models", nargs="+", choices=cases.MODELS, default=[])
    generate = commands.add_parser("generate", help="a pass of transformers' generation")
    generate.add_argument("model", choices=cases.BATCHES)
    commands.add_parser("recurrent", help="fla's delta rule, with its errors, and its convolution")
    commands.add_parser("card", help="the sustained rates of a GEMM in BF16 and FP8, and of a copy")
    args = parser.parse_args()
    if args.smoke and args.what == "recurrent":
        parser.error("fla's kernels do not run on the CPU")
    if args.what == "warm" and not args.examples + args.models:
        parser.error("`warm` needs --examples or --models")
    if args.what == "step" and args.peer == "qlora" and not cases.MODELS[args.model].lora_rank:
        parser.error(f"{args.model} has no adapters")
    return args


def trials(args: argparse.Namespace) -> Iterator[Trial]:
    from peers import libraries, output_layer
    from peers.meter import Meter

    meter = Meter(args.smoke)
    if args.what == "step":
        from peers import trainer

        model = cases.MODELS[args.model].tiny() if args.smoke else cases.MODELS[args.model]
        yield {"model": args.model, "peer": args.peer}, partial(trainer.measure, meter, model, args.peer)
    elif args.what == "generate":
        from peers import generation

        model = cases.MODELS[args.model].tiny() if args.smoke else cases.MODELS[args.model]
        for batch in cases.BATCHES[args.model]:
            yield {"model": args.model, "peer": "compile"}, partial(generation.measure, meter, model, batch)
    elif args.what == "layers":
        from peers import layers

        for name in args.examples:
            yield {"model": f"layers/{name}", "peer": "compile"}, partial(layers.measure, meter, name)
    elif args.what == "warm":
        from peers import warm

        yield {"peer": "compile"}, partial(warm.warm, meter, args.examples, args.models)
    elif args.what == "recurrent":
        from peers import recurrent

        for kind, measure_at, each in [
            ("delta", recurrent.delta, cases.DELTA_HEADS),
            ("errors", recurrent.errors, cases.DECAYS),
            ("convolve", recurrent.convolve, cases.CHANNELS),
        ]:
            for size in each:
                yield {"shape": f"{kind}-{size}", "peer": "fla"}, partial(measure_at, meter, size)
    elif args.what == "card":
        for kind in libraries.GEMM_TYPES:
            yield {"peer": f"gemm-{kind}"}, partial(libraries.gemm, meter, kind)
        yield {"peer": "copy"}, partial(libraries.copy, meter)
    else:
        for shape in args.shapes:
            measure: Callable[[str], dict[str, float]]
            if args.what == "attention":
                sizes = cases.TINY_ATTENTION if args.smoke else cases.ATTENTIONS[shape]
                measure = partial(libraries.attention, meter, sizes)
            else:
                problem = output_layer.Problem(meter, cases.TINY_HEAD if args.smoke else cases.HEADS[shape])
                measure = problem.cross_entropy if args.what == "head" else problem.grpo
            yield from (({"shape": shape, "peer": peer}, partial(measure, peer)) for peer in args.peers)


def main() -> int:
    args = parse()
    if args.smoke:
        # Triton reads this when it is imported, and then runs Liger's kernels in NumPy.
        os.environ["TRITON_INTERPRET"] = "1"
    import torch

    if not (args.smoke or torch.cuda.is_available()):
        sys.exit("PyTorch finds no GPU; `peer.py --smoke ...` tries the code on the CPU")
    device, failed = "cpu (smoke)" if args.smoke else torch.cuda.get_device_name(), False
    for labels, measure in trials(args):
        try:
            print(json.dumps({**labels, "device": device, **measure()}), flush=True)
        except Exception as error:
            traceback.print_exc()
            print(json.dumps(labels | {"failed": f"{type(error).__name__}: {error}"[:400]}), flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
