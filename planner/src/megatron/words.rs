//! A list of Megatron-LM's arguments, read flag by flag. Nothing in it is run or expanded.

use std::collections::BTreeMap;
use std::str::FromStr;

use shardwright_spec::limits;

/// How the flags start that leave the model's maths and layout alone.
const HARMLESS: &str = "log- no-log- tensorboard- wandb- timing- profile eval- save no-save- load no-load- ckpt- dist-ckpt- async-save \
    auto-detect-ckpt data-path data-cache train-data valid-data test-data split mock-data num-workers num-dataset no-mmap dataloader- \
    tokenizer- vocab-file merge-file seed exit- distributed- overlap- no-overlap- tp-comm- ddp- \
    use-flash-attn attention-backend attention-softmax-in-fp32 transformer-impl use-mcore-models no-masked-softmax-fusion \
    no-rope-fusion no-bias-swiglu-fusion no-bias-dropout-fusion no-gradient-accumulation-fusion no-persist-layer-norm \
    cross-entropy-loss-fusion cross-entropy-fusion-impl manual-gc empty-unused no-check-for-nan no-create-attention-mask \
    accumulate-allreduce-grads-in-fp32 grad-reduce-in-bf16 calculate-per-token-loss cp-comm-type cuda-graph- enable-cuda-graph \
    moe-grouped-gemm moe-token-dispatcher-type moe-permute-fusion moe-router-fusion moe-router-dtype moe-enable-deepep \
    moe-flex-dispatcher moe-shared-expert-overlap moe-per-layer-logging finetune \
    nproc nnodes node-rank master- rdzv- standalone";

/// Whether a text is such a list, and not a JSON config.
pub fn is_argument_list(text: &str) -> bool {
    !text.trim_start_matches('\u{feff}').trim_start().starts_with('{') && text.contains("--")
}

pub struct Words {
    flags: BTreeMap<String, Vec<String>>,
    /// The environment that the command is given.
    variables: BTreeMap<String, String>,
    pub problems: Vec<String>,
    pub notices: Vec<String>,
}

impl Words {
    /// Words before the first flag are the command's. A later flag replaces an earlier one. `NAME=value` in capitals is
    /// a variable wherever it stands, and `"$@"` is nothing.
    pub fn of(text: &str) -> Option<Self> {
        let (mut flags, mut last) = (BTreeMap::<String, Vec<String>>::new(), None);
        let mut variables = BTreeMap::new();
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
        };
        for word in shlex::split(&text.replace("\\\r\n", " ").replace("\\\n", " ").replace('\r', " "))? {
            match word.strip_prefix("--") {
                Some(flag) => {
                    let (name, value) =
                        flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
                    let name = name.replace('_', "-");
                    flags.insert(name.clone(), value.map(String::from).into_iter().collect());
                    last = Some(name);
                }
                None if word == "$@" => {}
                None => {
                    if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_name(name)) {
                        variables.insert(name.into(), value.into());
                        continue;
                    }
                    last.iter().for_each(|name| flags.entry(name.clone()).or_default().push(word.clone()))
                }
            }
        }
        Some(Words { flags, variables, problems: Vec::new(), notices: Vec::new() })
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn refuse(&mut self, name: &str, why: &str) {
        self.problems.push(format!("`--{name}` {why}"));
    }

    pub fn flag(&mut self, name: &str) -> bool {
        let values = self.flags.remove(name);
        if let Some(extra) = values.iter().flatten().next() {
            self.refuse(name, &format!("takes no value, and is followed by `{extra}`"));
        }
        values.is_some()
    }

    pub fn list(&mut self, name: &str) -> Option<Vec<String>> {
        self.flags.remove(name)
    }

    pub fn get<T: FromStr>(&mut self, name: &str) -> Option<T> {
        self.read(name, |text| text.parse().ok())
    }

    pub fn number(&mut self, name: &str, default: f64) -> f64 {
        self.read(name, |text| text.parse().ok().filter(|number: &f64| number.is_finite())).unwrap_or(default)
    }

    /// From 1 to 2^31, so that sums and products of two cannot wrap.
    pub fn size(&mut self, name: &str) -> Option<u64> {
        self.read(name, |text| text.parse().ok().filter(|size| (1..=1 << 31).contains(size)))
    }

    pub fn required(&mut self, name: &str) -> u64 {
        if !self.flags.contains_key(name) {
            self.refuse(name, "is missing");
        }
        self.size(name).unwrap_or(1)
    }

    /// The first of `choices` is the default.
    pub fn word(&mut self, name: &str, choices: &[&'static str]) -> &'static str {
        let Some(text) = self.get::<String>(name) else { return choices[0] };
        choices.iter().copied().find(|&choice| choice == text).unwrap_or_else(|| {
            self.refuse(
                name,
                &format!("is `{text}`, which is not supported; it can be {}", choices.join(", ")),
            );
            choices[0]
        })
    }

    pub fn read<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let values = self.flags.remove(name)?;
        let value = if let [text] = &values[..] { parse(text) } else { None };
        if value.is_none() {
            let hint =
                if values.concat().contains('$') { "; write the variable's value in its place" } else { "" };
            self.refuse(name, &format!("cannot be `{}`{hint}", values.join(" ")));
        }
        value
    }

    /// A setting of each layer: one of `every` layers by `rule`, or a list such as `[0]*3+[1]*58`.
    pub fn pattern(
        &mut self,
        name: &str,
        layers: usize,
        rule: fn(usize, usize) -> bool,
    ) -> Option<Vec<bool>> {
        self.read(name, |text| match text.parse::<usize>() {
            Ok(every) => (every > 0).then(|| (0..layers).map(|layer| rule(layer, every)).collect()),
            Err(_) => {
                let marks = repeated(text).filter(|marks| marks.len() == layers)?;
                marks.into_iter().map(|mark| ['0', '1'].contains(&mark).then_some(mark == '1')).collect()
            }
        })
    }

    /// Refuses each flag that was not read, unless it is harmless.
    pub fn finish(&mut self) {
        let harmless = |name: &String| HARMLESS.split_whitespace().any(|start| name.starts_with(start));
        let (left_out, unknown): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.flags).into_keys().partition(harmless);
        for name in unknown {
            self.refuse(&name, "is not supported here, and may change the maths; remove it if it does not");
        }
        if !left_out.is_empty() {
            self.notices.push(format!("a spec has no place for --{}", left_out.join(", --")));
        }
    }
}

/// The marks of an expression in which `*N` repeats the mark or the bracketed group before it, and `+` and `,` only join.
pub fn repeated(text: &str) -> Option<Vec<char>> {
    let (mut marks, mut open, mut last) = (Vec::new(), Vec::new(), 0);
    let mut rest = text.chars().filter(|c| !c.is_whitespace()).peekable();
    while let Some(c) = rest.next() {
        match c {
            '(' | '[' => open.push(marks.len()),
            ')' | ']' => last = open.pop()?,
            '+' | ',' => {}
            '*' => {
                let count: usize = std::iter::from_fn(|| rest.next_if(char::is_ascii_digit))
                    .collect::<String>()
                    .parse()
                    .ok()?;
                let group = marks.split_off(last.min(marks.len()));
                (group.len().checked_mul(count)?.saturating_add(last) <= 4 * limits::LAYERS).then_some(())?;
                marks.extend(group.repeat(count));
            }
            mark => {
                last = marks.len();
                marks.push(mark);
            }
        }
    }
    open.is_empty().then_some(marks)
}
