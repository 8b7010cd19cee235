//! Parquet, Megatron's files, folders and blends.

use serde_json::json;
use shardwright::runtime::{DataOptions, Dataset, Plan};

use crate::support::{Folder, assert_close};

/// pyarrow wrote these rows in two row groups, beside a column of bytes and one of times.
#[test]
fn parquet_gives_what_json_lines_do() {
    let folder = Folder::with_plan();
    let chat = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]);
    let ids = json!({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]});
    let rows = [
        ids,
        json!({"text": "abc"}),
        json!({ "messages": chat }),
        json!({"prompt": "a", "completion": "bc"}),
    ];
    folder.write_lines("t.jsonl", rows);
    let train = "train m.plan --tokenizer tok --columns image= --log log --force --data";
    let loss = |data: &str| {
        folder.ok(&format!("{train} {data}"));
        folder.column("log", "loss")
    };
    let fixture =
        |codec| std::fs::read(format!("{}/tests/cli/parquet/{codec}.parquet", env!("CARGO_MANIFEST_DIR")));
    for codec in ["snappy", "zstd", "gzip"] {
        folder.write("t.parquet", fixture(codec).unwrap());
        assert_eq!(loss("t.parquet"), loss("t.jsonl"), "{codec}");
    }
    folder.refused("train m.plan --tokenizer tok --data t.parquet", "t.parquet:3: the record has `image`");
    folder.write("t.parquet", &fixture("zstd").unwrap()[..900]);
    folder.refused(&format!("{train} t.parquet"), "it must be whole");
    folder.write("t.parquet", fixture("brotli").unwrap());
    folder.refused(&format!("{train} t.parquet"), "Snappy, Zstandard or gzip");
}

#[test]
fn megatrons_sequences_are_joined_into_their_documents() {
    let folder = Folder::with_plan();
    folder.write_lines("d.jsonl", [json!({"input_ids": [1, 2, 3, 4, 5]}), json!({"input_ids": [6, 7]})]);
    let expected = folder.ok("score m.plan --data d.jsonl").stdout;
    for (code, size) in [(8, 2), (4, 4)] {
        let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let lengths = [2u32, 3, 2].map(u32::to_le_bytes).concat();
        let arrays = [words(&[3, 3]), lengths, words(&[0, 2 * size, 5 * size]), words(&[0, 2, 3])].concat();
        folder.write("t.v1.idx", [&b"MMIDIDX\0\0"[..], &words(&[1]), &[code], &arrays].concat());
        let bin: Vec<_> = (1..8u64).flat_map(|id| id.to_le_bytes().into_iter().take(size as usize)).collect();
        folder.write("t.v1.bin", bin);
        for name in ["t.v1", "t.v1.bin", "t.v1.idx"] {
            assert_eq!(folder.ok(&format!("score m.plan --data {name}")).stdout, expected);
        }
    }
    folder.write("t.v1.bin", [1, 2, 3, 4, 5, 6, 130u32].map(u32::to_le_bytes).concat());
    folder.refused("score m.plan --data t.v1", "t.v1.bin:2: token 1 has id 130");
    folder.write("t.v1.bin", [0; 27]);
    folder.refused("score m.plan --data t.v1", "cut short");
}

#[test]
fn several_files_are_one_data_set() {
    let folder = Folder::with_plan();
    let lines = folder.lines("d.jsonl");
    folder.write_lines("parts/a.jsonl", lines[..7].to_vec());
    folder.write_lines("parts/b.jsonl", lines[7..].to_vec());
    let losses = ["d.jsonl", "parts", "parts/a.jsonl --data parts/b.jsonl"].map(|data| {
        folder.ok(&format!("train m.plan --log log --force --data {data}"));
        folder.column("log", "loss")
    });
    assert!(losses[0] == losses[1] && losses[0] == losses[2]);
    folder.write("parts/notes.txt", "mine");
    folder.refused("train m.plan --data parts", "two kinds");
}

#[test]
fn a_blend_keeps_its_shares_and_resumes_exactly_at_another_size() {
    let folder = Folder::with_plan();
    // Enough lines for the index and the order to leave memory.
    folder.write_lines("a.jsonl", (0..5000).map(|n| json!({"input_ids": [0, n % 100, n / 100]})));
    folder.write_lines("b.jsonl", (0..3).map(|n| json!({"input_ids": vec![1 + n; 30]})));
    let plan = Plan::load(folder.path("m.plan")).unwrap();
    let parts = [(3.0, folder.path("a.jsonl")), (1.0, folder.path("b.jsonl"))];
    let data = Dataset::blend(&parts, &plan, DataOptions::new().shuffle(1)).unwrap();
    let all: Vec<_> = data.clone().batches(None).unwrap().take(100).map(Result::unwrap).collect();
    let mut tokens = [0.0; 2];
    for example in all.iter().flat_map(|batch| &batch.examples) {
        tokens[usize::from(example.tokens()[0] > 0)] += example.tokens().len() as f64 - 1.0;
        assert!(f64::abs(tokens[0] / 3.0 - tokens[1]) <= 16.0);
    }
    for pair in all.windows(2) {
        let saved = serde_json::from_value(json!(pair[0].position)).unwrap();
        assert_eq!(
            data.clone().batches(Some(&saved)).unwrap().next().unwrap().unwrap().examples,
            pair[1].examples
        );
    }

    let train = "train m.sw --precision fp32 --data 3=a.jsonl --data";
    folder.ok(&format!("{train} 1=b.jsonl --steps 6 --log whole"));
    folder.ok(&format!("{train} 1=b.jsonl --steps 3 --log parts --out run"));
    folder.refused(&format!("{train} 2=b.jsonl --steps 6 --out run --resume"), "[3, 1], not [3, 2]");
    folder.ok(&format!("{train} 1=b.jsonl --steps 6 --log parts --out run --resume --dp 2 --simulate"));
    assert_close(&folder.column("parts", "loss"), &folder.column("whole", "loss"), 1e-5);
    assert_eq!(folder.lines("whole")[0]["split_examples"], 1);
    folder.refused(&format!("{train} 1=b.jsonl"), "--steps or --tokens");
    folder.refused(&format!("{train} b.jsonl --steps 1"), "1=b.jsonl");
    folder.refused(&format!("{train} 0=b.jsonl --steps 1"), "above 0");
}
