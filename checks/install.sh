#!/usr/bin/env bash
# Installs the last commit from its git URL and from the packaged crates, and the working tree as a wheel with its `cuda`
# extra in a new environment, and trains with each outside the checkout.
#
#     checks/install.sh [git] [crates] [wheel] [examples]     # the first three by default
#
# `examples` is `wheel`, and then the Python examples, for which it downloads PyTorch, transformers and three models.
# The builds are unoptimised, and take their dependencies from the checkout's target folder.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

crates=(shardwright-{cli,codegen,driver,formula,plan,planner,runtime,server,spec})
flags=(--debug)
for crate in shardwright "${crates[@]}"; do
  flags+=(--config "profile.dev.package.$crate.opt-level=0")
done

from_git() {
  cargo install "${flags[@]}" --locked --root "$work/git" --git "file://$root" --rev "$(git -C "$root" rev-parse HEAD)" shardwright
}

from_crates() {
  cargo package --manifest-path "$root/Cargo.toml" --workspace --exclude shardwright-python --no-verify --target-dir "$work/packaged"
  for crate in shardwright "${crates[@]}"; do
    mkdir "$crate"
    tar -xzf packaged/package/"$crate"-[0-9]*.crate -C "$crate" --strip-components 1
  done
  # The unpacked crates stand in for the registry's, and all other versions stay as they are locked.
  local patches=()
  for crate in "${crates[@]}"; do
    patches+=(--config "patch.crates-io.$crate.path='$work/$crate'")
  done
  cp "$root/Cargo.lock" shardwright/
  cargo install "${flags[@]}" "${patches[@]}" --locked --root "$work/crates" --path shardwright
}

# The environment is never activated, as under pipx or a scheduler.
from_wheel() {
  local env=$work/${1:-wheel}
  python3 -m venv "$env"
  pip_install "$env" --constraint "$root/.ci/requirements.txt" maturin
  "$env/bin/maturin" build --profile dev --locked --manifest-path "$root/python/Cargo.toml" --out "$env/dist"
  pip_install "$env" "$(echo "$env"/dist/*.whl)[cuda]"
  env -u VIRTUAL_ENV -u CUDA_HOME -u CUDA_PATH -u CONDA_PREFIX -u LD_LIBRARY_PATH "$env/bin/shardwright" doctor > doctor.out
  for library in nvrtc cublasLt nccl cudnn; do grep "$env/.*/lib$library\.so" doctor.out; done
}

pip_install() { "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile "${@:2}"; }

from_examples() {
  from_wheel examples
  pip_install examples torch transformers
  mkdir copy
  cp -r "$root/examples" "$root/docs" copy
  for example in fused_head ppo distill; do
    PATH=$work/examples/bin:$PATH python "copy/examples/$example.py" | tee "$example.out"
  done
  awk '/differ by/ { agree = $NF < 1e-4 } END { exit !agree }' fused_head.out
  awk '$2 == "reward" { last = $3; if ($1 == 0) first = $3 } END { exit !(last > first) }' ppo.out
  awk '/^KL/ { halved = $7 <= $5 / 2 } END { exit !halved }' distill.out
}

for source in ${@:-git crates wheel}; do
  "from_$source"
  (
    cd "$source"
    echo '{"model_type": "gpt2", "vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 16}' > config.json
    echo '{"input_ids": [1, 2, 3, 4, 5, 6]}' > data.jsonl
    bin/shardwright import config.json -o model.sw
    bin/shardwright compile model.sw
    bin/shardwright explain model.plan --html plan.html
    bin/shardwright train model.plan --data data.jsonl --steps 20 --lr 0.01 --out run
    bin/shardwright export hf run -o tuned
    # Every token's probability is now above 1 / e.
    bin/shardwright score tuned --data data.jsonl | grep -E '^\{"logprobs":\[(-0\.[0-9]+,?){5}\]\}$'
  )
  echo "installed from $source, and trained"
done
