"""Generation by transformers, with a static cache, under which it compiles a pass and replays it as a graph.

Serving engines are faster than this.
"""

import torch
import transformers

from .cases import CONTEXT, Model
from .meter import Figures, Meter
from .trainer import configuration


def measure(meter: Meter, model: Model, batch: int) -> Figures:
    """The time of a pass, from two generations whose prompts cost the same."""
    context, few, many = (8, 2, 4) if meter.smoke else (CONTEXT, 8, 72)
    torch.manual_seed(0)
    with meter.device:
        network = transformers.AutoModelForCausalLM.from_config(configuration(model), dtype=torch.bfloat16)
        prompts = torch.randint(model.vocab, (batch, context - many // 2))

    def ms_for(count: int) -> float:
        settings = transformers.GenerationConfig(
            min_new_tokens=count, max_new_tokens=count, do_sample=True, top_k=0, pad_token_id=0,
            use_cache=True, cache_implementation="static", max_cache_len=context + many,
        )  # fmt: skip
        return meter.ms(lambda: network.eval().generate(prompts, generation_config=settings), timed=3)

    ms = (ms_for(many) - ms_for(few)) / (many - few)
    return {"batch": batch, "ms": ms, "tokens_per_s": 1e3 * batch / ms}
