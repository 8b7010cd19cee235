//! What opening data finds in it, the steps that follow from that, and runs that meet bad records or resume.

use serde_json::{Value, json};
use shardwright::runtime::{
    Batch, DataOptions, DataPosition, Dataset, ModelFolder, Overlong, Plan, Tokenizer,
};

use crate::support::Folder;

fn plan(folder: &Folder, seq: usize, rows: usize) -> Plan {
    folder.ok(&format!("compile m.sw -o {seq}-{rows}.plan --seq {seq} --global-batch {rows} --force"));
    Plan::load(folder.path(&format!("{seq}-{rows}.plan"))).unwrap()
}

pub fn options(folder: &Folder) -> DataOptions {
    DataOptions::new()
        .tokenizer(Tokenizer::load(&ModelFolder::open(folder.path("tok")).unwrap()).unwrap().unwrap())
}

/// It has six tokens more than its texts, and trains on the answer and one more.
fn chat(question: usize, answer: usize) -> Value {
    let turn = |role, letters| json!({"role": role, "content": "x".repeat(letters)});
    json!({"messages": [turn("user", question), turn("assistant", answer)]})
}

fn ids(number: usize) -> Value {
    json!({"input_ids": vec![number % 128; 2 + number * 7 % 13]})
}

fn batches(data: &Dataset, from: Option<&DataPosition>) -> Vec<Batch> {
    data.clone().batches(from).unwrap().map(Result::unwrap).collect()
}

/// Each step's examples, by their first tokens.
fn firsts(batches: &[Batch]) -> Vec<Vec<u32>> {
    batches.iter().map(|batch| batch.examples.iter().map(|example| example.tokens()[0]).collect()).collect()
}

#[test]
fn the_survey_counts_what_will_be_trained() {
    let folder = Folder::new();
    let masked = json!({"input_ids": [1, 2, 3], "labels": [-100, -100, -100]});
    folder.write_lines("t.jsonl", [chat(2, 3), chat(20, 4), json!({"text": "x".repeat(40)}), masked]);
    let data = Dataset::open(folder.path("t.jsonl"), &plan(&folder, 16, 2), options(&folder)).unwrap();
    let found = data.survey();
    assert_eq!([found.records, found.examples, found.tokens, found.targets], [4, 1 + 3, 10 + 40, 4 + 40]);
    assert_eq!((found.longest_whole, found.longest_text, found.is_exact), (30, 41, true));
    assert_eq!([found.counts.split, found.counts.too_long, found.counts.untrained], [1; 3]);
    assert_eq!(data.sample(2).map(|document| document.unwrap().line).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn an_mtp_heads_own_targets_keep_an_example() {
    let folder = Folder::new();
    folder.compile_with("own", "head mtp { depth = 1, own_mask = true }", "");
    let line = |own: [i32; 4]| json!({"input_ids": [1, 2, 3, 4], "labels": vec![-100; 4], "mtp_labels": own});
    folder.write_lines("t.jsonl", [line([1, 2, 3, 4]), line([-100; 4])]);
    let plan = Plan::load(folder.path("own.plan")).unwrap();
    let data = Dataset::open(folder.path("t.jsonl"), &plan, DataOptions::new()).unwrap();
    assert_eq!([data.survey().examples, data.survey().targets, data.survey().mtp_targets], [1, 0, 2]);
}

#[test]
fn steps_are_counted_exactly_for_any_plan_without_opening_the_data_again() {
    let folder = Folder::new();
    let record = |n: usize| {
        if n.is_multiple_of(2) { chat(n % 23, n % 7) } else { json!({"text": "x".repeat(n % 61)}) }
    };
    folder.write_lines("t.jsonl", (0..300).map(record));
    folder.write("t.txt", "a line of prose\n".repeat(200));
    let (wide, narrow) = (plan(&folder, 64, 2), plan(&folder, 16, 6));
    let open = |plan| {
        let paths = [folder.path("t.jsonl"), folder.path("t.txt")];
        let options = options(&folder).shuffle(3);
        [&paths[..1], &paths].map(|paths| Dataset::open_all(paths, plan, options.clone()).unwrap())
    };
    for (first, second) in [(&wide, &narrow), (&narrow, &wide)] {
        for (provisional, direct) in open(first).into_iter().zip(open(second)) {
            let mut data = provisional.for_plan(second).unwrap();
            assert_eq!((data.survey(), data.steps().unwrap()), (direct.survey(), None));
            for (epochs, tokens) in [(Some(2), None), (None, Some(3000))] {
                data.set_length(epochs, tokens).unwrap();
                let (steps, all) = (data.steps().unwrap().unwrap(), batches(&data, None));
                assert_eq!((steps.count, steps.is_exact), (all.len() as u64, true));
                assert_eq!(data.steps_after(&all[4].position).unwrap().unwrap().count, steps.count - 5);
            }
        }
    }

    // With the file emptied, only what needs no record can succeed.
    folder.write_lines("t.jsonl", (0..50).map(|n| chat(n % 5, 2)));
    let data = Dataset::open(folder.path("t.jsonl"), &wide, options(&folder).epochs(1)).unwrap();
    let direct = Dataset::open(folder.path("t.jsonl"), &narrow, options(&folder).epochs(1)).unwrap();
    let expected = batches(&direct, None).len() as u64;
    folder.write("t.jsonl", "");
    assert_eq!(data.for_plan(&narrow).unwrap().steps().unwrap().unwrap().count, expected);
}

#[test]
fn every_bad_record_is_counted_and_the_first_are_named() {
    let folder = Folder::new();
    let line = |n: usize| match n % 100 {
        98 => b"{\"text\": \"\xff\"}\n".to_vec(),
        99 => b"{\"input_ids\": [1, 999]}\n".to_vec(),
        _ => format!("{}\n", ids(n)).into_bytes(),
    };
    folder.write("t.jsonl", (0..1000).flat_map(line).collect::<Vec<_>>());
    let plan = plan(&folder, 16, 4);
    let open = |options| Dataset::open(folder.path("t.jsonl"), &plan, options);
    let error = open(options(&folder)).unwrap_err().to_string();
    let expected =
        [":99: byte 11 is not UTF-8", ":100: token 1", ":199: ", ":200: ", ":299: ", "20 of 1000 records"];
    assert!(error.lines().count() == 6 && error.lines().zip(expected).all(|(a, b)| a.contains(b)), "{error}");

    let data = open(options(&folder).skip_bad_records().epochs(1)).unwrap();
    assert_eq!((data.survey().counts.skipped, data.survey().bad_records.len()), (20, 5));
    let all = batches(&data, None);
    assert_eq!(all.iter().flat_map(|batch| &batch.skipped).map(|bad| bad.line).nth(19), Some(1000));
    assert_eq!(firsts(&all).concat().len(), 980);
    assert_eq!(data.documents().map(|document| document.unwrap().counts.skipped).sum::<u64>(), 20);

    folder.write_lines("t.jsonl", [ids(1), ids(2), json!({"text": "a"})]);
    assert!(open(DataOptions::new().skip_bad_records()).unwrap_err().to_string().contains("--tokenizer"));
    folder.write_lines("t.jsonl", [ids(1), json!({}), json!({})]);
    assert!(open(options(&folder).skip_bad_records()).unwrap_err().to_string().contains("too many"));
}

#[test]
fn a_large_corpus_is_sampled_and_its_run_goes_on_past_a_few_bad_records() {
    let folder = Folder::new();
    let plan = plan(&folder, 16, 64);
    let open = |is_bad: fn(usize) -> bool, options: DataOptions| {
        folder.write_lines("t.jsonl", (0..20_000).map(|n| if is_bad(n) { json!({}) } else { ids(n) }));
        Dataset::open(folder.path("t.jsonl"), &plan, options.survey_limit(1000).epochs(1))
    };
    let data = open(|n| n % 5000 == 77, DataOptions::new()).unwrap();
    let (all, steps) = (batches(&data, None), data.steps().unwrap().unwrap());
    let skipped: Vec<_> = all.iter().flat_map(|batch| &batch.skipped).map(|bad| bad.line).collect();
    assert_eq!(skipped, [78, 5078, 10_078, 15_078]);
    assert_eq!(all.iter().map(|batch| batch.counts.skipped).sum::<u64>(), 4);
    assert!(!data.survey().is_exact && !steps.is_exact);
    // An example has 7 places on average.
    assert!(data.survey().tokens.abs_diff(140_000) < 2800, "{:?}", data.survey());
    // The sample is packed in a random order, and the file's own order packs unusually well.
    let shuffled = batches(&open(|_| false, DataOptions::new().shuffle(1)).unwrap(), None).len();
    assert!(steps.count.abs_diff(shuffled as u64) <= 3, "{steps:?} {shuffled}");

    assert!(
        open(|n| n % 5 == 0, DataOptions::new()).unwrap_err().to_string().contains("sampled records are bad")
    );
    let stretch = |n| (3000..3500).contains(&n);
    let last = open(stretch, DataOptions::new()).unwrap().batches(None).unwrap().last().unwrap();
    assert!(last.unwrap_err().to_string().contains("t.jsonl:3101: "));
    let all = batches(&open(stretch, DataOptions::new().skip_bad_records()).unwrap(), None);
    assert_eq!(firsts(&all).concat().len(), 19_500);
}

#[test]
fn no_step_is_without_a_target() {
    let folder = Folder::new();
    folder.write_lines("t.jsonl", [chat(60, 3), chat(90, 2)]);
    let plan = plan(&folder, 16, 2);
    let open = |overlong| {
        Dataset::open(folder.path("t.jsonl"), &plan, options(&folder).overlong(overlong).epochs(1))
    };
    let all = batches(&open(Overlong::Split).unwrap(), None);
    let labels = all.iter().flat_map(|batch| &batch.examples).map(|example| &example.labels().unwrap()[1..]);
    assert_eq!(
        labels.map(|labels| labels.iter().filter(|&&id| id >= 0).count()).collect::<Vec<_>>(),
        [4, 2, 1]
    );
    for (overlong, cause) in
        [(Overlong::Cut, "by the cut to seq = 16"), (Overlong::Auto, "too long for seq = 16")]
    {
        assert!(open(overlong).unwrap().steps().unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_file_that_is_edited_in_place_ends_the_batches() {
    let folder = Folder::new();
    let plan = plan(&folder, 16, 2);
    for (name, text) in [("t.jsonl", "{\"text\": \"old\"}\n"), ("t.txt", "old prose\n")] {
        for edited in [text.replace("old", "new"), String::new()] {
            folder.write(name, text);
            let data = Dataset::open(folder.path(name), &plan, options(&folder).skip_bad_records()).unwrap();
            folder.write(name, edited);
            let error = data.batches(None).unwrap().next().unwrap().unwrap_err().to_string();
            assert!(error.contains(&format!("{name}: the file has changed since it was opened")), "{error}");
        }
    }
}

#[test]
fn a_resumed_run_takes_what_is_not_set_from_its_position() {
    let folder = Folder::new();
    let line = |n| if n == 9 { json!({}) } else { json!({"input_ids": vec![n; 30]}) };
    folder.write_lines("t.jsonl", (0..40).map(line));
    let plan = plan(&folder, 16, 4);
    let open = |options: DataOptions| Dataset::open(folder.path("t.jsonl"), &plan, options.epochs(2));
    let all = batches(
        &open(DataOptions::new().shuffle(5).overlong(Overlong::Cut).skip_bad_records()).unwrap(),
        None,
    );
    let at: DataPosition = serde_json::from_value(json!(all[2].position)).unwrap();
    let resumed = batches(&open(DataOptions::new().resume(&at)).unwrap(), Some(&at));
    assert_eq!(firsts(&resumed), firsts(&all[3..]));
    assert_eq!(resumed[0].position, all[3].position);
    for (options, cause) in [
        (DataOptions::new().file_order(), "shuffled with seed 5, not in file order"),
        (DataOptions::new().shuffle(6), "not shuffled with seed 6"),
        (DataOptions::new().overlong(Overlong::Split), "chose `cut`"),
        (DataOptions::new().column("text", "body"), "named the columns"),
    ] {
        assert!(open(options.resume(&at)).unwrap_err().to_string().contains(cause));
    }
}

/// As version 0.1.0 wrote it before the first document of a file with this SHA-256.
pub fn released_position(sha256: &Value) -> DataPosition {
    let position = json!({"version": 1, "epoch": 0, "document": 0, "piece": 0, "tokens": 0, "sha256": sha256,
                          "seq": 16, "shuffle": null, "overlong": "split"});
    serde_json::from_value(position).unwrap()
}

#[test]
fn a_released_run_splits_everything_keeps_masked_examples_and_can_pass_a_bad_line() {
    let folder = Folder::new();
    let line = |id: i32, masked: usize, trained: usize| json!({"input_ids": vec![id; masked + trained], "labels": ([vec![-100; masked], vec![id; trained]].concat())});
    let plan = plan(&folder, 16, 2);
    let open =
        |options: DataOptions| Dataset::open(folder.path("t.jsonl"), &plan, options.epochs(1)).unwrap();
    let start = || {
        let batch = open(DataOptions::new().skip_bad_records()).batches(None).unwrap().next().unwrap();
        released_position(&json!(batch.unwrap().position)["sha256"])
    };
    folder.write_lines("t.jsonl", [line(1, 17, 0), line(2, 40, 9), line(3, 0, 17)]);
    let at = start();
    for options in [DataOptions::new(), DataOptions::new().resume(&at)] {
        let all = batches(&open(options), Some(&at));
        assert_eq!(firsts(&all), [vec![1, 2], vec![2, 2], vec![3]]);
        assert_eq!(json!(all[0].position)["version"], 1);
    }

    folder.write_lines("t.jsonl", (1..7).map(|id| line(if id == 4 { 999 } else { id }, 0, 17)));
    let at = start();
    let data = open(DataOptions::new().resume(&at));
    assert_eq!(data.survey().bad_records[0].line, 4);
    let ends: Vec<_> = data.batches(Some(&at)).unwrap().collect();
    assert!(ends[0].is_ok() && ends[1].as_ref().unwrap_err().to_string().contains("--skip-bad-records"));
    let all = batches(&open(DataOptions::new().resume(&at).skip_bad_records()), Some(&at));
    assert_eq!(firsts(&all), [vec![1, 2], vec![3, 5], vec![6]]);
}
