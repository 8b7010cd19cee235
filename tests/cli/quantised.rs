//! A base that is held quantised is the model whose weights were rounded beforehand. Moments can be held so too.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use shardwright_plan::Codec;

use crate::support::{Folder, assert_close};

/// Two ranks each have whole blocks of every row.
const MODEL: &str = "
model tiny {
  vocab = 130
  hidden = 64
  init_std = 0.1
  positions = rope(theta = 10000)
  norm = rms(eps = 1e-6)
  block dense { attention = gqa(heads = 4, kv_heads = 2, head_dim = 32, qk_norm = true), mlp = swiglu(128) }
  block sparse { attention = gqa(heads = 4, kv_heads = 2, head_dim = 32, qk_norm = true), mlp = moe(4, top_k = 2, ffn = 64) }
  layers = [dense, sparse]
  head lm {}
}
train { seq = 16, micro_batch = 1, global_batch = 4, optimizer = adamw(lr = 1e-2) }
";

const TRAIN: &str = "train m.sw --lora 4 --data d.jsonl --precision fp32";

/// Holds the model in `base`, and in `rounded` with its projections rounded.
fn folder(codec: Codec) -> Folder {
    let folder = Folder::new();
    folder.write("m.sw", MODEL);
    folder.ok("train m.sw --data d.jsonl --tokenizer tok --steps 1 --precision fp32 --out first");
    folder.ok("export hf first -o base");
    folder.ok("export hf first -o rounded");
    let tensors = Vec::from_iter(folder.tensors("base/model.safetensors").into_iter().map(
        |(name, (shape, values))| {
            let values = if name.contains("_proj") { codec.decode(&codec.encode(&values)) } else { values };
            (name, shape, Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes)))
        },
    ));
    let views = tensors
        .iter()
        .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    folder.write("rounded/model.safetensors", safetensors::serialize(views, None).unwrap());
    folder
}

fn steps(folder: &Folder, flags: &str) -> Vec<f64> {
    folder.ok(&format!("{TRAIN} --steps 3 --log log --force {flags}"));
    [folder.column("log", "loss"), folder.column("log", "grad_norm")].concat()
}

#[test]
fn adapters_train_as_over_rounded_weights_under_every_layout() {
    for (name, codec) in [("nf4", Codec::Nf4), ("fp8", Codec::Fp8)] {
        let folder = folder(codec);
        let expected = steps(&folder, "--weights rounded");
        assert!((steps(&folder, "--weights base")[0] - expected[0]).abs() > 1e-3);
        for layout in [
            "",
            "--recompute full --micro-batch 2",
            "--simulate --tp 2 --sp",
            "--simulate --dp 3 --zero 3 --global-batch 4 --recompute selective",
            "--simulate --pp 2 --dp 2 --ep 2 --zero 3",
            "--simulate --cp 2 --zero 1",
        ] {
            assert_close(&steps(&folder, &format!("--weights base --base {name} {layout}")), &expected, 1e-4);
        }
    }
}

#[test]
fn a_run_resumes_elsewhere_and_exports_the_model_that_it_trained() {
    let folder = folder(Codec::Nf4);
    let expected = steps(&folder, "--weights base --base nf4 --out whole --save-every 1");
    folder.ok(&format!("{TRAIN} --weights base --base nf4 --steps 2 --out run"));
    folder.ok("train m.sw --data d.jsonl --steps 3 --simulate --dp 2 --zero 3 --log on --out run --resume");
    assert_close(&folder.column("on", "loss"), &expected[2..3], 1e-5);

    let score = |model: &str| {
        folder.ok(&format!("score {model} --data d.jsonl --precision fp32")).logprobs().concat()
    };
    folder.ok("export hf whole -o merged");
    assert_close(&score("merged"), &score("whole"), 1e-4);
    folder.ok("export peft whole -o adapter").says("Load it with --base nf4");
    assert_close(&score("adapter --base nf4"), &score("whole"), 1e-4);
    assert_close(&score("run"), &score("whole"), 1e-4);
    assert_close(&score("base --base nf4"), &score("rounded"), 1e-5);

    let sample = |model: &str| {
        folder.ok(&format!("generate {model} --prompt Hi --max-tokens 8 --precision fp32")).json()
    };
    assert_eq!(sample("whole")["text"], sample("merged")["text"]);
    assert_eq!(sample("base --base nf4 --simulate --tp 2")["text"], sample("rounded")["text"]);
}

#[test]
fn what_cannot_be_quantised_is_refused() {
    let folder = Folder::new();
    folder.write("m.sw", MODEL);
    folder.refused("compile m.sw --base nf4", "give --lora RANK");
    folder.refused("compile m.sw --lora 4 --base nf4 --tp 4", "needs a multiple of 64; lower tp");
    folder.refused("compile m.sw --lora 4 --base nf4 --precision fp8", "does not go with GEMMs in FP8");
}

#[test]
fn moments_in_eight_bits_train_alike_and_survive_a_checkpoint() {
    let folder = Folder::new();
    folder.write("m.sw", MODEL.replace("1e-2", "1e-3"));
    let losses = |flags: &str| {
        folder.ok(&format!("train m.sw --data d.jsonl --log log {flags}"));
        folder.column("log", "loss")
    };
    let short = "--optimizer adamw-8bit --precision fp32";
    let [exact, expected] =
        ["--precision fp32", short].map(|flags| losses(&format!("{flags} --steps 20 --force")));
    assert!(exact[19] < exact[0] - 1.0 && exact != expected);
    assert_close(&expected, &exact, 0.02);
    assert_close(&losses("--optimizer adamw-8bit --state bf16 --steps 20 --force"), &exact, 0.1);
    for layout in ["--tp 2 --sp --dp 3 --zero 2", "--pp 2 --dp 2 --ep 2 --zero 3"] {
        assert_close(
            &losses(&format!("{short} --steps 8 --force --simulate {layout}")),
            &expected[..8],
            2e-4,
        );
    }

    losses(&format!("{short} --steps 3 --out run --force"));
    assert_eq!(losses("--steps 5 --out run --resume"), expected[..5]);
    assert_close(&losses("--steps 8 --out run --resume --simulate --dp 2 --zero 1"), &expected[..8], 2e-4);
    folder.refused("compile m.sw --optimizer adamw-8bit --tp 4", "needs a multiple of 64; lower tp");
    folder.write(
        "m.sw",
        MODEL.replace("hidden = 64", "hidden = 32").replace("seq = 16,", "seq = 16, freeze = [layers],"),
    );
    folder.refused("compile m.sw --optimizer adamw-8bit", "none of those trains");
}
