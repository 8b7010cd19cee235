//! Tables, compressed files, what pandas and `datasets` save, splits, and data sets on the hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use shardwright::runtime::{DataOptions, Dataset, Plan};

use crate::support::Folder;
use crate::survey::{options, released_position};

struct Files {
    folder: Folder,
    plan: Plan,
}

impl Files {
    fn new() -> Self {
        let folder = Folder::new();
        folder.ok("compile m.sw -o m.plan --seq 64");
        Self { plan: Plan::load(folder.path("m.plan")).unwrap(), folder }
    }

    fn open(&self, name: &str, options: DataOptions) -> Result<Dataset, String> {
        Dataset::open(self.folder.path(name), &self.plan, options).map_err(|error| error.to_string())
    }

    /// Each example's text, with `^` before its first target unless that is its second token, and `$` for an end.
    fn read_with(&self, name: &str, options: DataOptions) -> Result<String, String> {
        let data = self.open(name, options)?;
        let texts = data.documents().flat_map(|document| document.unwrap().pieces).map(|example| {
            let mut text: String =
                example.tokens().iter().map(|&id| if id < 128 { id as u8 as char } else { '$' }).collect();
            let masked = example.labels().map_or(0, |labels| labels.iter().take_while(|&&id| id < 0).count());
            if masked > 1 {
                text.insert(masked, '^');
            }
            text
        });
        Ok(texts.collect::<Vec<_>>().join(" "))
    }

    fn read(&self, name: &str) -> Result<String, String> {
        self.read_with(name, options(&self.folder))
    }

    #[track_caller]
    fn check(&self, name: &str, contents: impl AsRef<[u8]>, expected: &str) {
        self.folder.write(name, &contents);
        assert_eq!(self.read(name).as_deref(), Ok(expected), "{}", contents.as_ref().escape_ascii());
    }

    #[track_caller]
    fn refuses(&self, name: &str, contents: impl AsRef<[u8]>, cause: &str) {
        self.folder.write(name, contents);
        let error = self.read(name).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

fn fixture(name: &str) -> String {
    format!("{}/tests/cli/saved/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_table_is_read_by_rows_however_it_was_saved() {
    let files = Files::new();
    let expected = "a, \"b\"^1\n2$ [1]^null$";
    let clean = "prompt,completion\n\"a, \"\"b\"\"\",\"1\n2\"\n[1],null\n";
    for (name, contents) in [
        ("a.csv", clean.into()),
        ("no-ending", clean.into()),
        ("a.csv", "prompt, completion\n\"a, \"\"b\"\"\", \"1\n2\"\n[1], null\n".into()),
        ("a.CSV", format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
        ("a.csv", format!("My chats,\n\n{}\n,\n", clean.replace("prompt", "Prompt "))),
        ("a.csv", clean.replace("[1]", "prompt,completion\n[1]")),
        ("a.csv", "sep=;\nprompt;completion;\n\"a, \"\"b\"\"\";\"1\n2\";\n[1];null".into()),
        ("a.csv", ",completion,id,prompt\n0,\"1\n2\",7,\"a, \"\"b\"\"\"\n1,null,,[1]\n".into()),
        ("a.tsv", "prompt\tcompletion\na, \"b\"\t\"1\n2\"\n[1]\tnull\n".into()),
    ] {
        files.check(name, contents, expected);
    }
    files.check("a.tsv", "prompt\tcompletion\n\"a\" b\t\"c\n", "\"a\" b^\"c$");
    files.check("a.csv", "text\na;b\n", "a;b$");
    files.check("a.txt", "text, and more\n", "text, and more\n$");
    files.check("a.csv", "input_ids,labels\n\"[97, 98, 99]\",\"[-100, -100, 99]\"\n", "ab^c");
    let chat = json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]).to_string();
    files.check("a.csv", format!("messages\n\"{}\"\n", chat.replace('"', "\"\"")), "u:q$a:^r$");
    files.refuses(
        "a.csv",
        format!("messages\n\"{}\"\n", chat.replace('"', "'")),
        "a.csv:2: `messages` is in Python's",
    );
}

#[test]
fn a_tables_columns_may_have_other_names_and_hold_messages() {
    let files = Files::new();
    files.folder.write("a.csv", "Question;Answer;Text\nab;c;x\n");
    let named = options(&files.folder).column("prompt", "Question").column("completion", "Answer");
    assert_eq!(files.read_with("a.csv", named).unwrap(), "ab^c$");
    let cell = |role, text| format!(r#""[{{""role"": ""{role}"", ""content"": ""{text}""}}]""#);
    let row = [cell("user", "q"), cell("assistant", "r")].join(",");
    files.check("a.csv", format!("prompt,completion\n{row}\n"), "u:q$a:^r$");
    files.folder.write("a.csv", format!("prompt,chosen,rejected\n{},r,s\n", cell("user", "q")));
    assert_eq!(
        files.read_with("a.csv", options(&files.folder).only_scored()).unwrap(),
        "u:q$a:^r$ u:q$a:^s$"
    );
}

#[cfg(unix)]
#[test]
fn a_pipe_is_read_once_with_the_weights_own_tokenizer() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --tokenizer tok --steps 1 --out run");
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"{\"text\": \"abc\"}\n").unwrap();
    drop(writer);
    let output =
        folder.command("score m.plan --weights run --data /dev/stdin").stdin(reader).output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"{\"logprobs\""), "{output:?}");
}

#[test]
fn a_row_that_is_in_doubt_is_named_by_its_line() {
    let files = Files::new();
    for (row, cause) in [
        (&b"a,b,c"[..], "the header has 2 cells and this row has 3"),
        (b"a", "the header has 2 cells and this row has 1"),
        (b"\"a\" b,c", "a cell starts with a quote"),
        (b"a,\"b\nc,d", "a cell starts with a quote"),
        (b"a,\xe9", "`completion`: byte 1 is not UTF-8"),
        (b"a,", "`completion`"),
    ] {
        let contents = [b"prompt,completion\r\n\"x\r\ny\",z\r\n\r\n", row, b"\r\n"].concat();
        files.refuses("a.csv", contents, &format!("a.csv:5: {cause}"));
        assert_eq!(files.read_with("a.csv", options(&files.folder).skip_bad_records()).unwrap(), "x\ny^z$");
    }
    files.refuses("a.csv", "text,text\na,b\n", "a.csv:1: two columns are named `text`");
    files.refuses("a.csv", "prompt,completion\n", "holds no examples");
    files.refuses("a.xlsx", b"PK\x03\x04", "save the sheet as CSV");
}

#[test]
fn compressed_files_are_read_whole_or_refused() {
    let files = Files::new();
    let gzip: fn(&[u8]) -> Vec<u8> = |bytes| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    for (ending, pack) in [("gz", gzip), ("zst", |bytes| zstd::encode_all(bytes, 1).unwrap())] {
        let joined = [pack(b"{\"text\": \"ab\"}\n"), pack(b"{\"text\": \"cd\"}\n")].concat();
        files.check(&format!("{ending}/a.jsonl.{ending}"), &joined, "ab$ cd$");
        assert_eq!(files.read(ending).unwrap(), "ab$ cd$");
        files.check(&format!("a.csv.{ending}"), pack(b"text\nab\n"), "ab$");
        files.check("no-ending", pack(b"prose"), "prose$");
        files.refuses("a.jsonl", &joined[..joined.len() - 3], "cut short");
    }
    files.folder.write("gz/a.jsonl", "{\"text\": \"ab\"}\n");
    assert!(files.read("gz").unwrap_err().contains("two kinds"));
}

#[test]
fn each_of_pandas_layouts_gives_the_rows() {
    let files = Files::new();
    let rows = [json!({"prompt": "ab", "completion": "c"}), json!({"prompt": "de", "completion": "f"})];
    for table in [
        json!({"prompt": {"7": "ab", "0": "de"}, "completion": {"7": "c", "0": "f"}}),
        json!({"0": rows[0], "1": rows[1]}),
        json!({"columns": ["prompt", "completion"], "index": [0, 1], "data": [["ab", "c"], ["de", "f"]]}),
        json!({"schema": {}, "data": rows}),
    ] {
        files.check("a.json", table.to_string(), "ab^c$ de^f$");
        files.check("a.json", format!("{table:#}"), "ab^c$ de^f$");
    }
    files.check("a.jsonl", format!("{:#}\n{:#}\n", rows[0], rows[1]), "ab^c$ de^f$");
    let chat = json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]);
    files.check("a.json", json!({"messages": {"0": chat}}).to_string(), "u:q$a:^r$");
    files.refuses("a.json", json!({"text": {"0": "ab", "1": null}}).to_string(), "a.json:2: `text`");
}

/// `datasets` saved these, with each message in its type `Json`, and `train` in two shards.
#[test]
fn what_datasets_saves_is_read_with_its_json_cells() {
    let files = Files::new();
    for name in ["dict", "dict:train", "dict/train", "json.parquet"] {
        assert_eq!(files.read(&fixture(name)).unwrap(), "u:hi$a:^yo$ u:[1]$a:^2$", "{name}");
    }
    let test = files.open(&fixture("dict"), DataOptions::new().held_out()).unwrap();
    assert_eq!((test.survey().targets, &test.survey().splits[..]), (2, &[fixture("dict:test")][..]));
    assert_eq!(test.survey().unused_keys, ["image"]);
    assert_eq!(files.read(&fixture("table.arrow")).unwrap(), "ac$ bd$");
    files.refuses("a.arrow", &std::fs::read(fixture("table.arrow")).unwrap()[..400], "it must be whole");
    files.refuses("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
}

#[test]
fn a_folder_gives_one_split_by_its_names_or_its_card() {
    let files = Files::new();
    for name in ["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002", "validation"] {
        files.folder.write(&format!("set/data/{name}.csv"), format!("text\n{}\n", &name[..2]));
    }
    files.folder.write("set/dataset_infos.json", "{}");
    for name in ["set", "set/data", "set:train"] {
        assert_eq!(files.read(name).unwrap(), "tr$ tr$");
    }
    assert_eq!(files.read("set:test").unwrap(), "te$");
    assert_eq!(files.read_with("set", options(&files.folder).held_out()).unwrap(), "va$");
    assert!(files.read("set:other").unwrap_err().contains("but has data, test, train, validation"));
    assert!(files.read("d.jsonl:test").unwrap_err().contains("only a folder"));

    let card = "---\nconfigs:\n- config_name: all\n  data_files: data/*\n- config_name: own\n  default: true\n  \
                data_files:\n  - split: train\n    path: [data/v*]\n  - split: later\n    path: data/train-00001*\n---\n";
    files.folder.write("set/README.md", card);
    let read = ["set", "set:later", "set:own:later", "set:all"].map(|name| files.read(name).unwrap());
    assert_eq!(read, ["va$", "tr$", "tr$", "te$ tr$ tr$ va$"]);
}

#[test]
fn a_released_run_reads_its_files_as_it_did() {
    let files = Files::new();
    files.folder.ok("compile m.sw -o m.plan --force");
    let files = Files { plan: Plan::load(files.folder.path("m.plan")).unwrap(), ..files };
    let position = |names: &[&str]| {
        let paths: Vec<_> = names.iter().map(|name| files.folder.path(name)).collect();
        let data = Dataset::open_all(&paths, &files.plan, options(&files.folder)).unwrap();
        released_position(&json!(data.batches(None).unwrap().next().unwrap().unwrap().position)["sha256"])
    };
    for (name, text) in
        [("a.csv", "text\nab\n"), ("a.txt", "text\nab\n"), ("set/test.txt", "te"), ("set/train.txt", "tr")]
    {
        files.folder.write(name, text);
    }
    for (name, same, expected) in
        [("a.csv", &["a.txt"][..], "text\nab\n$"), ("set", &["set/test.txt", "set/train.txt"], "te$ tr$")]
    {
        assert_eq!(files.read_with(name, options(&files.folder).resume(&position(same))).unwrap(), expected);
    }
}

/// Serves the data set `me/set` on the loopback interface. Gives its address, and the files that were downloaded.
fn hub(files: Vec<(&'static str, Value)>) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, fetched) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, log, commit) = (listener.local_addr().unwrap(), fetched.clone(), "1".repeat(40));
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (path, is_get) = (request[0].split(' ').nth(1).unwrap(), request[0].starts_with("GET"));
            let name = path.strip_prefix(&format!("/datasets/me/set/resolve/{commit}/"));
            let body = match files.iter().find(|file| Some(file.0) == name) {
                Some((name, line)) => {
                    log.lock().unwrap().extend(is_get.then(|| name.to_string()));
                    line.to_string()
                }
                None if path == "/api/datasets/me/set/revision/main" => {
                    let siblings: Vec<_> = files.iter().map(|file| json!({"rfilename": file.0})).collect();
                    json!({"sha": commit, "siblings": siblings}).to_string()
                }
                None => String::new(),
            };
            let (code, length) = (if body.is_empty() { 404 } else { 200 }, body.len());
            let head =
                format!("HTTP/1.1 {code} X\r\nx-repo-commit: {commit}\r\ncontent-length: {length}\r\n\r\n");
            write!(stream, "{head}{}", if is_get { &body } else { "" }).ok();
        }
    });
    (format!("http://{address}"), fetched)
}

#[test]
fn a_hub_id_downloads_only_the_split_that_is_read() {
    let folder = Folder::with_plan();
    let ids = |count| json!({"input_ids": vec![1; count]});
    let (address, fetched) =
        hub(vec![("README.md", json!("card")), ("data/test.jsonl", ids(3)), ("data/train.jsonl", ids(5))]);
    let score = |name: &str| {
        let mut command = folder.command(&format!("score m.plan --data {name}"));
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &address).env("NO_PROXY", "127.0.0.1");
        let output = command.env("no_proxy", "127.0.0.1").env_remove("HF_TOKEN").output().unwrap();
        let scores = serde_json::from_slice::<Value>(&output.stdout)
            .map_err(|_| String::from_utf8(output.stderr).unwrap());
        scores.map(|line| line["logprobs"].as_array().unwrap().len())
    };
    assert_eq!([score("me/set"), score("me/set")], [Ok(4), Ok(4)]);
    assert_eq!(*fetched.lock().unwrap(), ["README.md", "data/train.jsonl"]);
    assert_eq!([score("me/set@main:test"), score("me/set:data/test.jsonl")], [Ok(2), Ok(2)]);
    assert!(score("me/other").unwrap_err().contains("no such file or folder, and the hub has no data set"));
    assert!(!score("me/typo.jsonl").unwrap_err().contains("hub"));
    // Offline, from the cache.
    assert_eq!(folder.ok("score m.plan --data me/set").logprobs()[0].len(), 4);
}
