//! Mutated specs, configs and plans are taken or refused, and never panic. Each case follows from its number alone.
//! `checks/fuzz.sh` runs the same targets for longer.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardwright::runtime::Plan;
use shardwright_plan::BODY_VERSION;
use shardwright_planner::Overrides;
use shardwright_runtime::random::Key;
use shardwright_spec::{format, hf, parse, print};

use crate::support::QWEN;

const NUMBERS: [u64; 14] = [
    0,
    1,
    2,
    3,
    7,
    255,
    10_001,
    65_535,
    1 << 20,
    1 << 24,
    1 << 31,
    u32::MAX as u64,
    i64::MAX as u64,
    u64::MAX,
];

struct Dice(Key, u64);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.1 += 1;
        (self.0.bits(self.1) % count.max(1) as u64) as usize
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}

/// `case` returns whether its input was taken. A target must reach both outcomes.
fn fuzz(name: &str, cases: u64, case: impl Fn(&mut Dice) -> bool) {
    let setting = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let first = setting("SHARDWRIGHT_FUZZ_FIRST").unwrap_or(0);
    let length = setting("SHARDWRIGHT_FUZZ_SECONDS").map(Duration::from_secs);
    let (start, mut slowest, mut counts, mut failed) =
        (Instant::now(), (Duration::ZERO, 0), [0; 2], Vec::new());
    for number in
        (first..).take_while(|n| length.map_or(n - first < cases, |length| start.elapsed() < length))
    {
        if length.is_some() {
            // What is left to go by after a hang or an abort.
            fs::write(format!("{}/fuzz-{name}", env!("CARGO_TARGET_TMPDIR")), number.to_string()).unwrap();
        }
        let began = Instant::now();
        match catch_unwind(AssertUnwindSafe(|| case(&mut Dice(Key::new(number, name), 0)))) {
            Ok(taken) => counts[usize::from(taken)] += 1,
            Err(_) => failed.push(number),
        }
        slowest = slowest.max((began.elapsed(), number));
    }
    let ([refused, taken], (time, number)) = (counts, slowest);
    println!("{name}: {taken} taken and {refused} refused; the slowest was case {number}, in {time:.2?}");
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
    assert!(taken > 0 && refused > 0);
}

fn read_all(folder: &str, file: impl Fn(&Path) -> std::path::PathBuf) -> Vec<String> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    let mut texts: Vec<_> =
        entries.filter_map(|entry| fs::read_to_string(file(&entry.unwrap().path())).ok()).collect();
    texts.sort();
    texts
}

/// Changes one value somewhere within, by a random walk from the top.
fn mutate(value: &mut Value, dice: &mut Dice) {
    let stop = dice.below(12) == 0;
    match value {
        Value::Array(items) if !items.is_empty() => {
            let (at, other) = (dice.below(items.len()), dice.below(items.len()));
            match stop.then(|| dice.below(4)) {
                None => mutate(&mut items[at], dice),
                Some(0) => drop(items.remove(at)),
                Some(1) => items.insert(at, items[other].clone()),
                Some(2) => items.swap(at, other),
                Some(_) => items.clear(),
            }
        }
        Value::Object(entries) if !entries.is_empty() => {
            let key = entries.keys().nth(dice.below(entries.len())).unwrap().clone();
            if stop { drop(entries.remove(&key)) } else { mutate(&mut entries[&key], dice) }
        }
        Value::Bool(flag) if !stop => *flag = !*flag,
        Value::Number(number) if !stop => {
            let (old, edge) = (number.as_u64().unwrap_or(1), *dice.pick(&NUMBERS));
            *value = json!(dice.pick(&[
                edge,
                edge,
                edge,
                old.wrapping_add(1),
                old.wrapping_sub(1),
                old.wrapping_mul(2),
                old / 2
            ]));
        }
        _ => {
            let others = json!([null, true, -1, 0, 4, 1e-300, 1e300, "", "é\n\"", [], [1], {}]);
            *value = dice.pick(others.as_array().unwrap()).clone();
        }
    }
}

#[test]
fn specs() {
    let mut sources = read_all("examples", |path| path.with_extension("sw"));
    sources.extend(read_all("examples/layers", |path| path.with_extension("sw")));
    sources.extend(read_all("tests/fixtures", |path| path.join("model.sw")));
    let tokens: Vec<Vec<_>> = sources
        .iter()
        .map(|text| text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').collect())
        .collect();
    let marks = [
        "{", "}", "[", "]", "(", ")", "\"", "#", "..", ".", "-", "*", "/0", "1e308", "1e-9", "\r", "\n", " ",
        "é", "\0",
    ];
    fuzz("specs", 3000, |dice| {
        let mut text: Vec<String> = dice.pick(&tokens).iter().map(|token| token.to_string()).collect();
        for _ in 0..=dice.below(3) {
            let (at, other) = (dice.below(text.len()), dice.pick(&tokens));
            let number = (at..text.len()).find(|&at| text[at].starts_with(|c: char| c.is_ascii_digit()));
            match (dice.below(6), number) {
                (0, _) => text[at].clear(),
                (1, _) => text[at] = dice.pick(other).to_string(),
                (2, _) => text[at] += marks[dice.below(marks.len())],
                (3, _) => {
                    text[at] += &other
                        .iter()
                        .skip(dice.below(other.len()))
                        .take(dice.below(20))
                        .copied()
                        .collect::<String>()
                }
                (_, Some(at)) => {
                    text[at] = dice.pick(&NUMBERS).to_string() + text[at].trim_start_matches(char::is_numeric)
                }
                (_, None) => text[at] = text[at].repeat(40),
            }
        }
        let text = text.concat();
        let spec = parse("m.sw", &text).map_err(|errors| errors.render(false)).ok();
        if let Ok(neat) = format("m.sw", &text) {
            assert_eq!(format("m.sw", &neat).unwrap(), neat);
            assert_eq!(parse("m.sw", &neat).ok(), spec, "{text}");
        }
        spec.inspect(|spec| assert_eq!(&parse("m.sw", &print(spec)).unwrap(), spec)).is_some()
    });
}

#[test]
fn configs() {
    let configs = read_all("tests/fixtures", |path| path.join("config.json"));
    let configs: Vec<Value> = configs.iter().map(|text| serde_json::from_str(text).unwrap()).collect();
    fuzz("configs", 3000, |dice| {
        let mut config = dice.pick(&configs).clone();
        for _ in 0..=dice.below(3) {
            let other = dice.pick(&configs).as_object().unwrap();
            let (key, value) = other.iter().nth(dice.below(other.len())).unwrap();
            if dice.below(4) == 0 { config[key] = value.clone() } else { mutate(&mut config, dice) }
        }
        let imported = hf::import("m", &config.to_string()).map_err(|error| error.to_string());
        imported
            .inspect(|imported| assert_eq!(parse("m.sw", &print(&imported.spec)).unwrap(), imported.spec))
            .is_ok()
    });
}

/// Each is written with a right checksum. A mutated layout is marked as outdated, so that it is compiled again.
#[test]
fn plans() {
    let sparse = QWEN.replace("swiglu(64)", "moe(experts = 4, top_k = 2, ffn = 16)");
    let plans = [(QWEN, 1), (QWEN, 2), (&sparse, 2)].map(|(spec, size)| {
        let (zero, size) = ((size > 1).then_some(3), Some(size));
        let overrides = Overrides { tp: size, pp: size, dp: size, zero, ..Overrides::default() };
        let plan = shardwright_driver::compile(&parse("m.sw", spec).unwrap(), &overrides).unwrap();
        ([json!(plan.body), json!(plan.envelope.layout)], plan)
    });
    fuzz("plans", 200, |dice| {
        let ((parts, plan), outdated) = (dice.pick(&plans), dice.below(8) == 0);
        let (mut part, mut plan) = (parts[usize::from(outdated)].clone(), plan.clone());
        for _ in 0..=dice.below(2) {
            // These hold most of a body's numbers.
            let key = *dice.pick(&["routines", "stages", "state", "all"]);
            if part.get(key).is_some() { mutate(&mut part[key], dice) } else { mutate(&mut part, dice) }
        }
        let typed = match outdated {
            true => serde_json::from_value(part).map(|layout| plan.envelope.layout = layout),
            false => serde_json::from_value(part).map(|body| plan.body = body),
        };
        typed.is_ok()
            && Plan::from_bytes(&plan.to_bytes_as(BODY_VERSION - u32::from(outdated)).unwrap()).is_ok()
    });
}
