//! The planner and the plan's verifier, driven from specs.

mod corrupted;
mod experts;
mod megatron;
mod offload;
mod parallel;
mod plans;
mod random;
mod reach;
mod refusals;
mod routines;
mod search;
mod time;
mod traffic;
mod views;

use shardwright_plan::Plan;
use shardwright_planner::{Overrides, compile};
use shardwright_spec::Spec;

/// Two layers, in the manner of Qwen3. `rest` goes after the model.
fn qwen(rest: &str) -> String {
    format!(
        "model tiny {{
           vocab = 100
           hidden = 32
           block b {{ attention = gqa(heads = 4, kv_heads = 2, qk_norm = true), mlp = swiglu(64) }}
           layers = [b * 2]
           head lm {{ tied = true }}
         }}
         {rest}"
    )
}

fn llama(rest: &str) -> String {
    qwen(rest).replace(", qk_norm = true", "").replace("tied = true", "tied = false")
}

const GPT2: &str = "model tiny {
  vocab = 100
  hidden = 32
  positions = learned(16)
  norm = layer
  block b { attention = mha(heads = 4, qkv_bias = true, output_bias = true), mlp = gelu(64, bias = true) }
  layers = [b * 2]
  head lm { tied = true }
}";

fn example(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../examples/{name}.sw", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn parse(source: &str) -> Spec {
    shardwright_spec::parse("test.sw", source).unwrap_or_else(|errors| panic!("{errors}\n{source}"))
}

fn plan(source: &str, overrides: &Overrides) -> Plan {
    compile(&parse(source), overrides).unwrap_or_else(|error| panic!("{error}\n{overrides:?}\n{source}"))
}

/// `flags!(seq = 8)` is the overrides of `--seq 8`.
macro_rules! flags {
    ($($name:ident = $value:expr),*) => {
        shardwright_planner::Overrides { $($name: Some($value),)* ..Default::default() }
    };
}
use flags;
