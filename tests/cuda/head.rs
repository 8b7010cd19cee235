//! The fused head on both of its paths, with masks, uneven weights, repeated targets and a padded vocabulary.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{self, Bf16, F32};
use shardwright_plan::op::Head;
use shardwright_plan::task::Rule;
use shardwright_plan::{Column, HeadScratch, HeadSize, Op, Span};

use crate::formulas::{role, single};
use crate::{Case, Cases};

const TOKENS: u64 = 900;

type Edit = fn(&mut Probe, &mut Head);

/// `spread` is the logits' standard deviation, and `targets` how many tokens have one.
fn case(probe: &mut Probe, dtype: DType, spread: f32, targets: u32, edit: Edit) -> Case {
    let (hidden, vocab, stored) = (72, 1001, 1024);
    let x = probe.normal(dtype, TOKENS, hidden, 1.0);
    let noise = probe.noise(spread / (hidden as f32).sqrt()).take((vocab * hidden) as usize);
    let weight = probe.floats(dtype, stored, hidden, noise.chain(std::iter::repeat(0.0)));
    let pair = |(id, index): (u32, u32)| (if index % 3 == 0 { 1000 } else { id }, index * 7 % TOKENS as u32);
    let pairs = probe.ids(vocab).zip(0..targets).map(pair).collect();
    let mut head = Head { vocab, ..probe.head(x, weight, 512, pairs) };
    if let Some(gradients) = &mut head.gradients {
        gradients.weights = probe.floats(F32, TOKENS, 1, [0.0, 1.0, 2.0, 0.5, -1.0].into_iter().cycle());
    }
    edit(probe, &mut head);
    Case { targets, ..Case::new(dtype, [Op::Head(head)]) }
}

fn every_option(probe: &mut Probe, head: &mut Head) {
    (head.transform, head.z_loss, head.label_smoothing) =
        (Some(single("soft_cap(a, 5)").with_slopes(1)), 0.01, 0.1);
    head.bias = Some(probe.normal(head.x.dtype, 1, head.weight.rows, 1.0));
    if let Some(gradients) = &mut head.gradients {
        gradients.dbias = Some(probe.normal(F32, 1, head.weight.rows, 0.1));
    }
}

fn frozen(_: &mut Probe, head: &mut Head) {
    head.gradients.iter_mut().for_each(|gradients| gradients.dweight = None);
}

/// As for an adapter.
fn last_columns(probe: &mut Probe, head: &mut Head) {
    let dweight = Some(probe.normal(F32, head.weight.rows, 8, 0.1));
    head.gradients.iter_mut().for_each(|gradients| gradients.dweight = dweight);
}

/// With random inputs. The teacher's lists are a few entries short.
fn with_rule(probe: &mut Probe, head: &mut Head, rule: Rule) {
    let (top_k, listed) = (rule.top_k(), rule.top_k().saturating_sub(3));
    let teacher = (0..TOKENS)
        .flat_map(move |row| (0..top_k).map(move |at| (at < listed).then_some(at * 25 + row % 25)));
    head.rule = rule;
    for (extra, &column) in head.extras.iter_mut().zip(rule.columns()) {
        let width = rule.width(column);
        *extra = Some(match column {
            Column::Inputs => {
                let middle = if rule.is_value() { [0.0; 4] } else { [-8.0, 0.0, -8.0, 1.0] };
                let values =
                    probe.noise(1.0).zip(middle.into_iter().cycle()).map(|(noise, middle)| noise + middle);
                probe.floats(F32, TOKENS, width, values)
            }
            Column::TeacherMass => probe.floats(
                F32,
                TOKENS,
                width,
                teacher.clone().map(|id| id.map_or(0.0, |_| 1.0 / listed as f32)),
            ),
            Column::TeacherIds | Column::TopIds => {
                let ids: Vec<_> =
                    teacher.clone().map(|id| id.map_or(i32::MAX as u32, |id| id as u32)).collect();
                shardwright_plan::Tensor {
                    rows: TOKENS,
                    cols: width,
                    stride: width,
                    ..probe.column(TOKENS * width, &ids)
                }
            }
            Column::EntropyWeight => probe.floats(F32, TOKENS, 1, [0.0, 0.0, 0.7, -0.4].into_iter().cycle()),
            _ => probe.floats(F32, TOKENS, width, std::iter::repeat(0.0)),
        });
    }
}

fn policy(probe: &mut Probe, head: &mut Head) {
    every_option(probe, head);
    (head.z_loss, head.label_smoothing) = (0.0, 0.0);
    grpo(probe, head, 0.2);
}

fn with_loss(probe: &mut Probe, head: &mut Head, loss: &str) {
    let role = role(loss);
    head.loss = shardwright_planner::head_loss(&role);
    with_rule(probe, head, shardwright_planner::head_rule(&role));
}

fn grpo(probe: &mut Probe, head: &mut Head, entropy: f32) {
    let options = "temperature = 0.8, clip_high = 0.3, kl = 0.1, importance_weights = true";
    with_loss(probe, head, &format!("grpo({options}, entropy = {entropy})"));
}

fn taught(probe: &mut Probe, head: &mut Head, temperature: f32, cross_entropy: f32) {
    with_rule(probe, head, Rule::Distill { temperature, cross_entropy, top_k: 40 });
}

fn distill(probe: &mut Probe, head: &mut Head) {
    taught(probe, head, 2.0, 0.25);
}

/// Rules that work on the exponentials in BF16, each with a spread of logits.
const IN_EPILOGUE: &[(&str, f32, Edit)] = &[
    ("grpo", 2.0, |probe, head| grpo(probe, head, 0.0)),
    ("grpo_bonus", 2.0, |probe, head| grpo(probe, head, 0.2)),
    ("upstream", 2.0, upstream),
    ("upstream_overflowing", 40.0, upstream),
    ("upstream_score", 2.0, |probe, head| {
        head.gradients = None;
        upstream(probe, head)
    }),
    ("distill_mixed", 2.0, distill),
    ("distill_cold", 2.0, |probe, head| taught(probe, head, 0.5, 0.0)),
    ("distill_overflowing", 40.0, |probe, head| taught(probe, head, 1.0, 0.25)),
];

fn upstream(probe: &mut Probe, head: &mut Head) {
    with_rule(probe, head, Rule::LogProb { temperature: 1.5, top_k: 0 });
}

fn top(probe: &mut Probe, head: &mut Head) {
    head.gradients = None;
    with_rule(probe, head, Rule::LogProb { temperature: 1.0, top_k: 8 });
}

fn value(probe: &mut Probe, head: &mut Head, loss: Option<&str>) {
    (head.vocab, head.weight, head.bias) =
        (1, head.weight.row_range(0, 8), Some(probe.normal(head.x.dtype, 1, 8, 1.0)));
    if let Some(gradients) = &mut head.gradients {
        gradients.dweight = gradients.dweight.map(|dweight| dweight.row_range(0, 8));
        gradients.dbias = Some(probe.normal(F32, 1, 8, 0.1));
    }
    match loss {
        Some(loss) => with_loss(probe, head, loss),
        None => with_rule(probe, head, Rule::Value { inputs: 0 }),
    }
}

/// The rank's 512 rows of a vocabulary of 1,001, of which a third rank has only padding.
fn share(probe: &mut Probe, mut case: Case, rank: u32) -> Case {
    let Op::Head(head) = &mut case.ops[0] else { unreachable!("the case is one head") };
    let Head { chunk_rows, weight, .. } = *head;
    let (first, ranks) = (512 * u64::from(rank % 2), 3);
    head.ranks = Span::new(1, ranks);
    head.weight = weight.row_range(first, 512);
    head.bias = head.bias.map(|bias| bias.columns(first, 512));
    let size = HeadSize { chunk_rows, hidden: weight.cols, stored_vocab: 512, ranks, dtype: weight.dtype };
    head.scratch = probe.blank(F32, 1, HeadScratch::bytes(size) / 4);
    if let Some(gradients) = &mut head.gradients {
        gradients.dweight = gradients.dweight.map(|dweight| dweight.row_range(first, 512));
        gradients.dbias = gradients.dbias.map(|dbias| dbias.columns(first, 512));
    }
    case
}

pub fn add(cases: &mut Cases) {
    cases.add("head::plain", |probe| case(probe, Bf16, 2.0, 900, |_, _| {}));
    cases.add("head::masked_z_loss", |probe| case(probe, Bf16, 2.0, 601, |_, head| head.z_loss = 0.01));
    cases.add("head::all_masked", |probe| case(probe, Bf16, 2.0, 0, |_, _| {}));
    cases.add("head::overflowing", |probe| case(probe, Bf16, 40.0, 700, |_, _| {}));
    cases.add("head::last_columns", |probe| case(probe, Bf16, 2.0, 300, last_columns));
    cases.add("head::frozen", |probe| case(probe, Bf16, 2.0, 300, frozen));
    cases.add("head::score", |probe| case(probe, Bf16, 2.0, 777, |_, head| head.gradients = None));
    cases.add("head::bf16_options", |probe| case(probe, Bf16, 2.0, 601, every_option));
    cases.add("head::fp32", |probe| case(probe, F32, 2.0, 601, |_, _| {}));
    cases.add("head::fp32_options", |probe| case(probe, F32, 2.0, 900, every_option));

    cases.add("head::policy", |probe| case(probe, F32, 2.0, 601, policy));
    cases.add("head::distill", |probe| case(probe, F32, 2.0, 601, distill));
    cases.add("head::upstream_fp32", |probe| case(probe, F32, 2.0, 601, upstream));
    for &(name, spread, edit) in IN_EPILOGUE {
        cases.add(format!("head::{name}"), move |probe| case(probe, Bf16, spread, 601, edit));
    }
    // With no spread every logit is zero, so only the ids decide.
    cases.add("head::top_of_equals", |probe| case(probe, F32, 0.0, 300, top));
    cases.add("head::top", |probe| case(probe, F32, 2.0, 300, top));
    cases.add("head::value", |probe| case(probe, Bf16, 1.0, 601, |probe, head| value(probe, head, None)));
    cases.add("head::value_clipped", |probe| {
        case(probe, F32, 1.0, 900, |probe, head| value(probe, head, Some("value_mse(clip = 0.5)")))
    });

    let mut parallel = |name: &str, dtype, spread, targets, edit: Edit| {
        cases.add_ranks(format!("head::parallel_{name}"), 3, move |probe, rank| {
            let whole = case(probe, dtype, spread, targets, edit);
            share(probe, whole, rank)
        });
    };
    parallel("z_loss", Bf16, 2.0, 601, |_, head| head.z_loss = 0.01);
    parallel("overflowing", Bf16, 40.0, 700, |_, _| {});
    parallel("score", Bf16, 2.0, 777, |_, head| head.gradients = None);
    parallel("bf16_options", Bf16, 2.0, 601, every_option);
    parallel("fp32_options", F32, 2.0, 900, every_option);
    parallel("policy", F32, 2.0, 601, policy);
    parallel("distill", F32, 2.0, 601, distill);
    parallel("top", F32, 2.0, 300, top);
    for &(name, spread, edit) in
        IN_EPILOGUE.iter().filter(|case| !["upstream", "upstream_score"].contains(&case.0))
    {
        parallel(name, Bf16, spread, 601, edit);
    }
    cases.add_lending("head::overflowing");
}
