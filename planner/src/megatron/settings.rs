//! Reads the arguments that describe the run into a spec's `train`, `precision` and `parallel`.

use shardwright_spec::{
    AdamW, Choice, Compute, Curve, Fp8, Fp8Format, Layers, Recipe, Recompute, Selector, Spec,
};

use super::FP32_SCALES;
use super::words::{Words, repeated};

pub fn read(words: &mut Words, spec: &mut Spec) {
    training(words, spec);
    precision(words, spec);
    let parts = parallel(words, spec);
    recompute(words, spec, &parts);
}

fn training(words: &mut Words, spec: &mut Spec) {
    let (train, default) = (&mut spec.train, AdamW::default());
    train.seq = words.size("seq-length");
    train.micro_batch = words.size("micro-batch-size").map_or(Choice::Unnamed, Choice::Fixed);
    train.global_batch = words.size("global-batch-size");
    words.word("optimizer", &["adam"]);
    let lr = words.number("lr", shardwright_plan::Optimizer::NEW_WEIGHTS_LR);
    train.optimizer = AdamW {
        lr: Some(lr),
        betas: (words.number("adam-beta1", default.betas.0), words.number("adam-beta2", default.betas.1)),
        eps: words.number("adam-eps", default.eps),
        weight_decay: words.number("weight-decay", default.weight_decay),
        eight_bit: false,
    };
    train.clip = Some(words.number("clip-grad", 1.0)).filter(|&norm| norm != 0.0);
    let curve = match words.word("lr-decay-style", &["linear", "cosine", "constant", "WSD"]) {
        "linear" => Curve::Linear,
        "cosine" => Curve::Cosine,
        "WSD" => {
            if words.word("lr-wsd-decay-style", &["exponential", "linear"]) != "linear" {
                words.refuse("lr-decay-style", "needs --lr-wsd-decay-style linear");
            }
            Curve::Wsd { cooldown: words.get("lr-wsd-decay-iters") }
        }
        _ => Curve::Constant,
    };
    let rows = train.global_batch.unwrap_or(1);
    let mut steps = |name: &str| {
        let samples = words.get::<u64>(&format!("{name}-samples")).map(|samples| samples / rows);
        words.get::<u64>(&format!("{name}-iters")).or(samples)
    };
    let (warmup, decay, all) = (steps("lr-warmup"), steps("lr-decay"), steps("train"));
    let (steps, share) = (decay.or(all), words.number("lr-warmup-fraction", 0.0));
    if share > 0.0 && steps.is_none() {
        words.refuse("lr-warmup-fraction", "needs --lr-decay-iters or --train-iters");
    }
    let floor = words.number("min-lr", 0.0);
    let schedule = train.schedule.insert(Default::default());
    schedule.warmup = warmup.unwrap_or((share * steps.unwrap_or(0) as f64) as u64);
    if curve != Curve::Constant {
        let floor = if floor == 0.0 { 0.0 } else { floor / lr };
        (schedule.curve, schedule.steps, schedule.floor) = (curve, steps, floor);
    }
}

fn precision(words: &mut Words, spec: &mut Spec) {
    let (precision, half) = (&mut spec.precision, words.flag("fp16"));
    words.notices.extend(half.then(|| "--fp16 becomes BF16".into()));
    precision.default = if words.flag("bf16") || half { Compute::Bf16 } else { Compute::Fp32 };
    let gradients = match words.word("fp8-format", &["none", "e4m3", "hybrid"]) {
        "none" => return,
        "e4m3" => Fp8Format::E4m3,
        _ => Fp8Format::E5m2,
    };
    let (history, margin) =
        (words.size("fp8-amax-history-len").unwrap_or(1), words.get("fp8-margin").unwrap_or(0));
    let latest = words.word("fp8-amax-compute-algo", &["most_recent", "max"]) == "most_recent";
    let recipe = match words.word("fp8-recipe", &["delayed", "tensorwise", "blockwise", "mxfp8"]) {
        "delayed" => Recipe::Delayed { history: if latest { 1 } else { history }, margin },
        "tensorwise" => Recipe::Tensorwise,
        "blockwise" => {
            let power_of_two = words.variable(FP32_SCALES) != Some("1");
            words.notices.extend(power_of_two.then(|| {
                format!("the blocks' scales are powers of two; if the run has {FP32_SCALES}=1, write that before the arguments")
            }));
            Recipe::Blockwise { power_of_two }
        }
        _ => Recipe::Mxfp8,
    };
    precision.default = Compute::Fp8(Fp8 { recipe, gradients });
    precision.fp8_gather = words.flag("fp8-param-gather");
    let rule = |layers, compute| (Selector { layers: Some(layers), ..Selector::default() }, compute);
    let ends = ["start", "end"]
        .map(|end| i64::from(words.get::<u16>(&format!("num-layers-at-{end}-in-bf16")).unwrap_or(1)));
    if words.flag("first-last-layers-bf16") {
        let ranges = [
            Layers::Range { start: None, end: Some(ends[0]) },
            Layers::Range { start: Some(-ends[1]), end: None },
        ];
        let named = ranges.into_iter().zip(ends).filter(|&(_, count)| count > 0);
        precision.rules.extend(named.map(|(range, _)| rule(range, Compute::Bf16)));
    }
    if !words.flag("keep-mtp-in-bf16") && spec.model.mtp.is_some() {
        precision.rules.push(rule(Layers::Mtp(None), precision.default));
    }
}

/// Returns the layers of each part.
fn parallel(words: &mut Words, spec: &mut Spec) -> Vec<u64> {
    let names = ["tensor-model", "context", "pipeline-model", "expert-model"];
    let [tp, cp, pp, ep] = names.map(|name| words.size(&format!("{name}-parallel-size")).unwrap_or(1));
    let sparse = spec.model.blocks.iter().any(|block| block.mixture().is_some());
    let etp = Some(words.size("expert-tensor-parallel-size").unwrap_or(tp)).filter(|_| sparse).unwrap_or(1);
    let (fsdp, torch) = (words.flag("use-megatron-fsdp"), words.flag("use-torch-fsdp2"));
    let strategies = ["optim_grads_params", "optim_grads", "optim", "no_shard"];
    let strategy = words.word("data-parallel-sharding-strategy", &strategies);
    let zero = match words.flag("use-distributed-optimizer") {
        _ if torch => 3,
        _ if fsdp => 3 - strategies.iter().position(|&known| known == strategy).unwrap_or(0) as u64,
        distributed => distributed.into(),
    };
    let parts = parts(words, spec.model.layers.len() as u64, pp);
    let size = |size: u64| if size > 1 { Choice::Fixed(size) } else { Choice::Unnamed };
    let parallel = &mut spec.parallel;
    [parallel.tp, parallel.cp, parallel.pp, parallel.ep, parallel.etp] = [tp, cp, pp, ep, etp].map(size);
    parallel.vpp = size(parts.len() as u64 / pp);
    parallel.replicas = size(words.size("num-distributed-optimizer-instances").unwrap_or(1));
    parallel.zero = if zero > 0 { Choice::Fixed(zero) } else { Choice::Unnamed };
    parallel.sp =
        if words.flag("sequence-parallel") && tp > 1 { Choice::Fixed(true) } else { Choice::Unnamed };
    parallel.stage_layers = (pp > 1).then(|| parts.clone());
    parts
}

fn parts(words: &mut Words, layers: u64, pp: u64) -> Vec<u64> {
    let written = words.read("pipeline-model-parallel-layout", |text| {
        let marks = repeated(text).filter(|marks| marks.iter().all(|&mark| "EtmL|".contains(mark)))?;
        let counts = marks
            .split(|&mark| mark == '|')
            .map(|part| part.iter().filter(|&&mark| mark == 't').count() as u64);
        Some(counts.collect::<Vec<_>>()).filter(|counts| (counts.len() as u64).is_multiple_of(pp))
    });
    let ends = ["first", "last"].map(|end| words.size(&format!("decoder-{end}-pipeline-num-layers")));
    let extra = ["embedding", "loss"]
        .map(|end| u64::from(words.flag(&format!("account-for-{end}-in-pipeline-split"))));
    let (each, chunks) = (
        words.size("num-layers-per-virtual-pipeline-stage"),
        words.size("num-virtual-stages-per-pipeline-rank"),
    );
    if let Some(counts) = written {
        return counts;
    }
    let all = layers + extra[0] + extra[1];
    let even = || {
        let (given, stages) =
            (ends.iter().flatten().sum::<u64>(), pp.checked_sub(ends.iter().flatten().count() as u64)?);
        let (middle, chunks) = (
            all.checked_sub(given)? / stages.max(1),
            chunks.or(each.map(|each| all / pp / each)).unwrap_or(1),
        );
        (1..=all).contains(&(pp * chunks)).then_some(())?;
        let stage =
            |at: u64| ends[0].filter(|_| at == 0).or(ends[1].filter(|_| at + 1 == pp)).unwrap_or(middle);
        let mut counts: Vec<_> = (0..pp * chunks).map(|part| stage(part % pp) / chunks).collect();
        (counts.iter().sum::<u64>() == all).then_some(())?;
        counts[0] = counts[0].checked_sub(extra[0])?;
        *counts.last_mut()? = counts.last()?.checked_sub(extra[1])?;
        Some(counts)
    };
    even().unwrap_or_else(|| {
        words.refuse("pipeline-model-parallel-size", "and the virtual stages do not divide the layers");
        vec![layers]
    })
}

fn recompute(words: &mut Words, spec: &mut Spec, parts: &[u64]) {
    let granularity = words.word("recompute-granularity", &["none", "selective", "full"]);
    let (method, count) =
        (words.word("recompute-method", &["uniform", "block"]), words.size("recompute-num-layers"));
    let (modules, train) = (words.list("recompute-modules"), &mut spec.train);
    if words.flag("recompute-activations") || granularity == "selective" {
        // By default it repeats attention's scores, which a fused kernel never keeps.
        let others = modules.iter().flatten().any(|module| module != "core_attn");
        train.recompute = others.then_some(Recompute::Selective);
        words.notices.extend(others.then(|| {
            "selective recompute repeats norms and activations, whichever modules were named".into()
        }));
    } else if granularity == "full" && method == "uniform" {
        train.recompute = Some(Recompute::Full);
    } else if granularity == "full" {
        let mut start = 0;
        for &layers in parts.iter().filter(|&&layers| layers > 0) {
            let end = start + layers.min(count.unwrap_or(1)) as i64;
            train
                .recompute_rules
                .push((Layers::Range { start: Some(start), end: Some(end) }, Recompute::Full));
            start += layers as i64;
        }
    }
}
