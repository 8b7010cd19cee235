//! A scratch folder to run the binary in, and the tiny models that the tests share.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use shardwright::runtime::{Device, Plan, Trainer};
use tempfile::TempDir;

/// 22,784 parameters: 4,160 in the embedding, 9,296 in each layer and 32 in the last norm.
pub const QWEN: &str = "
model tiny {
  vocab = 130
  hidden = 32
  init_std = 0.1
  positions = rope(theta = 10000)
  norm = rms(eps = 1e-6)
  block dense { attention = gqa(heads = 4, kv_heads = 2, head_dim = 8, qk_norm = true), mlp = swiglu(64) }
  layers = [dense * 2]
  head lm { tied = true }
}
train { seq = 16, micro_batch = 2, global_batch = 4, optimizer = adamw(lr = 1e-2) }
";

pub const GPT2: &str = r#"{
  "model_type": "gpt2", "vocab_size": 130, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16,
  "initializer_range": 0.1, "attn_pdrop": 0.1
}"#;

/// Ids below this are ASCII characters.
pub const EOS: u32 = 128;

pub struct Folder(TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub fn logprobs(&self) -> Vec<Vec<f64>> {
        let logprobs = |line: Value| serde_json::from_value(line["logprobs"].clone()).unwrap();
        lines(&self.stdout).into_iter().map(logprobs).collect()
    }

    /// The folder that the last line names.
    #[track_caller]
    pub fn saved_in(&self) -> &str {
        let last = self.stderr.lines().last().and_then(|line| line.strip_prefix("saved step "));
        last.and_then(|rest| rest.split_once(" in ")).unwrap_or_else(|| panic!("{}", self.stderr)).1
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no `{text}` in:\n{}", self.stderr);
        self
    }
}

pub fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

pub fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Folder {
    /// Holds `m.sw`, `d.jsonl` with 24 documents of ids, and a tokenizer of single characters in `tok`.
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("m.sw", QWEN);
        let document = |n: u32| json!({ "input_ids": (n..n + 3 + n * 5 % 14).collect::<Vec<_>>() });
        folder.write_lines("d.jsonl", (0..24).map(document));

        let names = (0..128u8).map(|id| char::from(id).to_string()).chain(["</s>".into(), "<s>".into()]);
        let vocab: serde_json::Map<_, _> = names.zip((0..).map(Value::from)).collect();
        let added = ["</s>", "<s>"].map(|marker| {
            json!({"id": vocab[marker], "content": marker, "special": true, "single_word": false,
                   "lstrip": false, "rstrip": false, "normalized": false})
        });
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        folder.write_lines("tok/tokenizer.json", [json!({"added_tokens": added, "model": model})]);
        let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}\
                        {% if add_generation_prompt %}a:{% endif %}";
        let config = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template});
        folder.write_lines("tok/tokenizer_config.json", [config]);
        folder
    }

    /// Also holds `m.plan`, in FP32.
    pub fn with_plan() -> Self {
        let folder = Self::new();
        folder.ok("compile m.sw -o m.plan --precision fp32");
        folder
    }

    /// Also holds `base`, a model with 4,096 positions and the tokenizer, and `chats.jsonl` with 64 short chats.
    pub fn with_model() -> Self {
        let folder = Self::new();
        folder.write("base.sw", QWEN.replace("hidden = 32", "hidden = 32\nmax_positions = 4096"));
        folder.ok("train base.sw --data d.jsonl --tokenizer tok --steps 1 --out base-run");
        folder.ok("export hf base-run -o base");
        folder.write_lines(
            "chats.jsonl",
            (0..64).map(|n| chat(&format!("What is {n} and one?"), &format!("It is {}.", n + 1))),
        );
        folder
    }

    /// Of `QWEN` with more in the model and after it, in FP32.
    pub fn compile_with(&self, name: &str, in_model: &str, rest: &str) {
        self.write(
            &format!("{name}.sw"),
            QWEN.replacen("vocab = 130", &format!("vocab = 130\n{in_model}"), 1) + rest,
        );
        self.ok(&format!("compile {name}.sw --precision fp32"));
    }

    /// With random weights, and dead memory filled with NaN.
    pub fn trainer(&self, plan: &str) -> Trainer {
        let mut trainer = Trainer::simulated(&Plan::load(self.path(plan)).unwrap(), Device::Cpu).unwrap();
        trainer.set_poison(true);
        trainer.init_weights().unwrap();
        trainer
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_lines(&self, name: &str, lines: impl IntoIterator<Item = Value>) {
        self.write(name, lines.into_iter().map(|line| format!("{line}\n")).collect::<String>());
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        lines(&self.text(name))
    }

    /// One key of every line of a log.
    pub fn column(&self, log: &str, key: &str) -> Vec<f64> {
        self.lines(log).iter().map(|line| line[key].as_f64().unwrap()).collect()
    }

    pub fn entries(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The shape and the values of each tensor of an FP32 file.
    pub fn tensors(&self, name: &str) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
        let bytes = self.bytes(name);
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let floats = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        tensors.map(|(name, view)| (name, (view.shape().to_vec(), floats(view.data())))).collect()
    }

    /// The binary sees no GPU, no hub and none of the user's caches.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", self.path("hub"))
            .env("HF_HOME", self.path("hub"));
        command.env("CUDA_VISIBLE_DEVICES", "").env("SHARDWRIGHT_CACHE", self.path("cache"));
        command
    }

    #[track_caller]
    pub fn exits(&self, status: i32, line: &str) -> Outcome {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let outcome = Outcome { status: output.status.code(), stdout, stderr };
        assert_eq!(outcome.status, Some(status), "{line}\n{}\n{}", outcome.stdout, outcome.stderr);
        outcome
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Outcome {
        self.exits(0, line)
    }

    #[track_caller]
    pub fn refused(&self, line: &str, message: &str) {
        self.exits(1, line).says("error").says(message);
    }
}

/// Asserts a relative L2 error.
#[track_caller]
pub fn assert_close<T: Copy + Into<f64>>(actual: &[T], expected: &[T], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    let pairs = || actual.iter().zip(expected).map(|(&a, &e)| (a.into(), e.into()));
    let difference = pairs().map(|(a, e): (f64, f64)| (a - e).powi(2)).sum::<f64>().sqrt();
    let error = difference / pairs().map(|(_, e)| e * e).sum::<f64>().sqrt();
    assert!(error <= tolerance, "the error is {error:e}");
}

/// Asserts that a call of the library fails with this in its message.
#[track_caller]
pub fn refused<T>(result: shardwright::runtime::Result<T>, message: &str) {
    let error = result.err().expect("the call succeeded").to_string();
    assert!(error.contains(message), "no `{message}` in:\n{error}");
}
