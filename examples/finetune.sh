#!/usr/bin/env bash
# Fine-tunes a small model on chats.jsonl, with the defaults, and exports the result.
#
#     examples/finetune.sh [MODEL]      # a hub id or a model folder
#
# Each run writes a new folder under target/finetune. The chats are synthetic.
set -euo pipefail

model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
root=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}

cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target" --bin shardwright
mkdir -p "$target/finetune"
out=$(mktemp -d "$target/finetune/run.XXXXXX")

shardwright() {
  printf '\n$ shardwright %s\n' "$*"
  "$target/release/shardwright" "$@"
}

shardwright train "$model" --data "$root/examples/chats.jsonl" --eval-data "$root/examples/held-out.jsonl" \
  --out "$out/checkpoint"
shardwright export hf "$out/checkpoint" -o "$out/hf"
