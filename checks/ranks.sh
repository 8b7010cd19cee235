#!/usr/bin/env bash
# Holds each kind of parallelism, and mixes, against one device in training and generation: four processes under torchrun on
# this machine. Then kills one rank and suspends another, and checks that the rest end and name it.
#
#     checks/ranks.sh [cuda|cpu] ["dense --tp 2 --pp 2" ...]      # cases in place of the usual ones
#
# A case is a model and a layout. `sparse` has experts, latent attention and an MTP head, `near` a window and a delta rule, and
# `nodes` runs as two nodes of two GPUs. `one-expert` and `one-node` train on a single token, so that all go there and the rest idle.
# With fewer than four GPUs the ranks share them, and NCCL goes over loopback. SHARDWRIGHT names the binary, and GPU the
# `--gpu` to compile for.
set -euo pipefail

device=${1:-cuda}
binary=$(realpath "${SHARDWRIGHT:-$(dirname "$0")/../target/release/shardwright}")
work=$(mktemp -d)
# torchrun starts each rank in a session of its own, which a signal to this script does not reach.
end_ranks() { for rank in 0 1 2 3; do [[ -e rank$rank.status || ! -s rank$rank.pid ]] || kill -s KILL "$(cat "rank$rank.pid")"; done; }
trap 'end_ranks || true; rm -r "$work"' EXIT
cd "$work"

cases=(
  "dense --dp 4" "dense --dp 4 --zero "{1,2,3,"3 --replicas 2"}
  "dense "{"--tp 4","--tp 4 --sp","--cp 4","--pp 4","--pp 4 --zero-bubble","--tp 2 --sp --pp 2 --vpp 2","--tp 2 --cp 2"}
  "dense "{"--cp 2 --dp 2 --zero 2","--pp 2 --dp 2 --zero 3 --zero-bubble","--tp 2 --sp --dp 2 --overlap"}
  "dense --tp 2 --dp 2 --tp-chunks 2"{," --sp"}
  "sparse "{"--dp 4 --ep 4","--cp 4 --ep 2 --etp 2","--tp 2 --sp --ep 2 --pp 2"}
  {sparse,nodes,one-expert,one-node}" --dp 4 --ep 4 --micro-batch 1 --overlap"
  "near "{"--cp 4","--tp 2 --cp 2 --overlap"}
)
if (($# > 1)); then cases=("${@:2}"); fi

cat > dense.sw <<'SPEC'
model small {
  vocab = 1000
  hidden = 256
  block dense { attention = gqa(heads = 4, kv_heads = 2, head_dim = 64, qk_norm = true), mlp = swiglu(512) }
  layers = [dense * 4]
  head lm { tied = true }
}
train { seq = 128, micro_batch = 2, global_batch = 8, optimizer = adamw(lr = 1e-3) }
SPEC
cat > sparse.sw <<'SPEC'
model small {
  vocab = 1000
  hidden = 256
  block sparse { attention = mla(heads = 2, kv_rank = 64), mlp = moe(experts = 8, top_k = 2, ffn = 128, shared_ffn = 128) }
  layers = [sparse * 2]
  head mtp { depth = 1 }
}
train { seq = 128, micro_batch = 4, global_batch = 8, optimizer = adamw(lr = 1e-3) }
SPEC
sed 's/top_k = 2/top_k = 4/' sparse.sw > nodes.sw
sed 's/top_k = 2/top_k = 1/' sparse.sw > one-expert.sw
sed 's/top_k = 2/top_k = 4, groups = 2, top_groups = 1/' sparse.sw > one-node.sw
cat > near.sw <<'SPEC'
model small {
  vocab = 1000
  hidden = 256
  block window { attention = gqa(heads = 2, kv_heads = 2, head_dim = 64, window = 9), mlp = swiglu(512) }
  block delta : window { attention = gated_delta(key_heads = 2, value_heads = 2) }
  layers = [window, delta]
}
train { seq = 96, micro_batch = 2, global_batch = 8, optimizer = adamw(lr = 1e-3) }
SPEC
python3 - > d.jsonl <<'PYTHON'
import json, random
random.seed(0)
for _ in range(200):
    start = random.randrange(800)
    print(json.dumps({"input_ids": list(range(start, start + random.randrange(8, 130)))}))
PYTHON
sed -E 's/[0-9]+/7/g' d.jsonl > same.jsonl
"$binary" calibrate --like "${GPU:-h100-80gb}" --copy -o one.json 2> one.out
sed -E 's/("node_gpus": *)[0-9]+/\12/' one.json > two.json

# One rank, which runs commands until one fails. It ends well even so, so that torchrun ends no other rank: that is ours to do.
cat > rank.sh <<'RANK'
if [ -n "$SHARED_GPU" ]; then export NCCL_HOSTID="rank$RANK" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1; fi
for command in "$@"; do
  "$SHARDWRIGHT" $command >> "rank$RANK.out" 2>&1 &
  echo $! > "rank$RANK.pid"
  wait $!
  status=$?
  [ $status = 0 ] || break
done
echo $status > "rank$RANK.status"
RANK
export SHARDWRIGHT=$binary SHARED_GPU=
if [[ $device == cuda && $(nvidia-smi --list-gpus | wc -l) -lt 4 ]]; then SHARED_GPU=1; fi

fail() {
  echo "FAILED: $1"
  tail -n 20 ./*.out
  exit 1
}
choose() {
  model=$1 profile=one.json data=d.jsonl verify=(--device "$device")
  [[ $model != *node* ]] || profile=two.json
  [[ $model != one-* ]] || { data=same.jsonl && verify+=(--data same.jsonl); }
  train=(--data "$data" --device "$device")
}
compile() { "$binary" compile "$model.sw" --force --gpu $profile "$@" > compile.out 2>&1 || fail "compile $*"; }
launch() { torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 --no-python -- sh rank.sh "$@" > torchrun.out 2>&1; }
statuses() { for rank in "$@"; do cat "rank$rank.status"; done | tr -d '\n'; }

head -n 5 d.jsonl | sed -E 's/^(([^,]*,){6}[^,]*),.*/\1]}/' > prompts.jsonl
generate=(--data prompts.jsonl --device "$device" --max-tokens 12 --seed 1)
for name in $(printf '%s\n' "${cases[@]%% *}" | sort -u); do
  choose "$name"
  compile -o one.plan --precision fp32
  "$binary" train one.plan "${train[@]}" --steps 4 --log $model.jsonl --out one-$model 2> one.out || fail "one device"
  "$binary" generate one.plan --weights one-$model "${generate[@]}" > $model.samples 2> one.out || fail "one device"
done

for layout in "${cases[@]}"; do
  rm -rf run rank?.* job.jsonl
  read -ra flags <<< "${layout#* }"
  choose "${layout%% *}"
  for precision in fp32 bf16; do compile -o $precision.plan --precision $precision "${flags[@]}"; done
  # Gradients in both precisions; then four steps in FP32, with a checkpoint after the second.
  fp32="train fp32.plan ${train[*]} --log job.jsonl --out run"
  commands=("verify bf16.plan ${verify[*]}" "verify fp32.plan ${verify[*]}" "$fp32 --steps 2" "$fp32 --steps 4 --resume")
  [[ $layout == *--pp* ]] || commands+=("generate fp32.plan --weights one-$model ${generate[*]}")
  if [[ $model == *node* || $layout == *--tp-chunks* ]]; then
    compile -o fp8.plan --precision fp8 "${flags[@]}"
    [[ $model != *node* ]] || "$binary" explain fp8.plan --ops | grep "chose a node's experts, in" > /dev/null || fail "$layout does not go through nodes"
    commands+=("verify fp8.plan ${verify[*]}")
  fi
  launch "${commands[@]/%/ --timeout 60}" &
  wait $! && [[ $(statuses 0 1 2 3) == 0000 ]] || fail "$layout"
  python3 - "$layout" $model.jsonl $model.samples <<'PYTHON' || fail "$layout"
import json, sys
one, job = ([json.loads(line) for line in open(name)] for name in (sys.argv[2], "job.jsonl"))
errors = [abs(b[key] / a[key] - 1) for a, b in zip(one, job, strict=True) for key in ("loss", "grad_norm")]
busiest = {"one-expert": 8, "one-node": 2}.get(sys.argv[1].split()[0])
assert busiest is None or all(step["expert_load"] == busiest for step in job), "routing is not as uneven as it can be"
if "--pp" not in sys.argv[1]:
    one, job = ([json.loads(line) for line in open(name) if '"tokens":[' in line] for name in (sys.argv[3], "rank0.out"))
    assert len(one) == 5 and [a["tokens"] for a in one] == [b["tokens"] for b in job], "it draws other tokens"
    errors += [abs(y - x) for a, b in zip(one, job) for x, y in zip(a["logprobs"], b["logprobs"])]
print(f"{sys.argv[1]:<54}within {max(errors):.1e}")
sys.exit(not all(error <= 1e-4 for error in errors))
PYTHON
done

for fault in "KILL died" "STOP stopped"; do
  rm -f rank?.* job.jsonl
  launch "train fp32.plan ${train[*]} --steps 1000000 --log job.jsonl --timeout 15" &
  until [[ -s job.jsonl ]]; do
    kill -0 $! || fail "the run did not start"
    sleep 0.1
  done
  kill -s "${fault% *}" "$(cat rank2.pid)"
  SECONDS=0
  until [[ -s rank0.status && -s rank1.status && -s rank3.status ]] || ((SECONDS > 30)); do sleep 0.1; done
  ended=$(statuses 0 1 3 || true) took=$SECONDS
  end_ranks
  wait
  [[ $ended == 111 && $(grep -l "rank 2 ${fault#* }" rank[013].out | wc -l) == 3 ]] || fail "SIG${fault% *} to rank 2"
  echo "SIG${fault% *} to rank 2 ended the others in $took s"
done
echo passed
