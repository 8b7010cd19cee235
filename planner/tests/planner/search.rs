//! `search` and `auto`, against compiling every layout.

use std::collections::BTreeMap;

use shardwright_plan::{Envelope, Layout, Recompute as Layer};
use shardwright_planner::{Field, Overrides, compile, compile_envelope, explain, gpu, search};
use shardwright_spec::Recompute;

use crate::refusals::check as refused;
use crate::{example, flags, parse, plan};

const MODEL: &str = "model m { vocab = 8192, hidden = 1024, layers = [b * 6], head lm { tied = true }
  block b { attention = gqa(heads = 8, kv_heads = 2), mlp = swiglu(4096) } }
  train { seq = 4096, global_batch = 6, head_scratch = 64 MiB }";

/// Four GPUs in two nodes.
fn cluster(memory_mib: u64) -> Overrides {
    let mut profile = (*gpu::find("h100-80gb").unwrap()).clone();
    (profile.memory_bytes, profile.node_gpus) = (memory_mib << 20, 2);
    flags!(gpus = 4, gpu_profile = profile)
}

const SPARSE: &str = "model m { vocab = 8192, hidden = 1024, layers = [a, b * 2]
  block a { attention = gqa(heads = 8, kv_heads = 2), mlp = swiglu(2048) }
  block b : a { mlp = moe(experts = 4, top_k = 2, ffn = 2048, shared_ffn = 512, balance = aux(0.01, per = batch)) } }
  precision { default = fp8(tensorwise), layers[2] = bf16 }
  train { seq = 2048, global_batch = 4, head_scratch = 64 MiB }";

/// `tp`, `cp`, `pp`, `ep` and `etp`.
type Mesh = [u32; 5];

/// The fastest step of each mesh, in order, by the rules of docs/search.md.
fn exhaustive(source: &str, cluster: &Overrides) -> Vec<(Mesh, f64)> {
    let (spec, mut best, sparse) = (parse(source), BTreeMap::new(), source == SPARSE);
    let counts =
        [2, if sparse { 1 } else { 2 }, 3, 3, 2, 2, 2, 4, 4, 3, 2, 1 + u32::from(cluster.overlap.is_none())];
    for mut index in 0..counts.iter().product::<u32>() {
        let [tp, cp, pp, ep, etp, sp, zero_bubble, vpp, zero, rows, replicas, overlap] =
            counts.map(|count| {
                let digit = index % count;
                index /= count;
                digit
            });
        let [tp, cp, pp, ep, etp, rows, replicas] = [tp, cp, pp, ep, etp, rows, replicas].map(|log| 1 << log);
        let (dp, hybrid) = (4 / (tp * cp * pp), pp == 1 && tp == 1 && zero >= 2);
        if dp == 0
            || sp == 1 && tp == 1
            || etp > tp
            || u64::from(rows * dp) > spec.train.global_batch.unwrap()
            || replicas > 1 && !hybrid
            || zero > 0 && cp * dp == 1 && !(sparse && tp > ep * etp)
        {
            continue;
        }
        let sizes = flags!(
            tp = tp,
            cp = cp,
            pp = pp,
            ep = ep,
            etp = etp,
            sp = sp == 1,
            zero_bubble = zero_bubble == 1,
            overlap = overlap == 1,
            vpp = 1 + vpp,
            zero = zero as u8,
            replicas = replicas,
            micro_batch = rows.into(),
            recompute = Recompute::Auto
        );
        let flags = Overrides { gpus: cluster.gpus, gpu_profile: cluster.gpu_profile.clone(), ..sizes };
        if let Ok(plan) = compile(&spec, &flags) {
            let least = best.entry([tp, cp, pp, ep, etp]).or_insert(f64::INFINITY);
            *least = explain(&plan).estimate.step_seconds.min(*least);
        }
    }
    let mut best: Vec<_> = best.into_iter().collect();
    best.sort_by(|a, b| a.1.total_cmp(&b.1));
    best
}

fn check_against_every_layout(source: &str, cluster: Overrides, recomputes: bool) {
    let spec = parse(source);
    let found = search(&spec, &cluster, 100).unwrap().candidates;
    let mesh = |&Layout { tp, cp, pp, ep, etp, .. }: &Layout| [tp, cp, pp, ep, etp];
    let times: Vec<_> = found.iter().map(|one| (mesh(&one.layout), one.estimate.step_seconds)).collect();
    assert_eq!(times, exhaustive(source, &cluster));
    assert_eq!(
        found.iter().flat_map(|one| &one.layout.recompute).any(|&layer| layer != Layer::None),
        recomputes
    );
    assert!(recomputes || found.iter().any(|one| one.layout.overlap));
    assert_eq!(search(&spec, &cluster, 1).unwrap().candidates[0].layout, found[0].layout);
    for one in found {
        let report =
            explain(&compile_envelope(&Envelope { spec: source.into(), layout: one.layout }).unwrap());
        assert_eq!((report.peak_bytes, report.estimate), (one.peak_bytes, one.estimate));
    }
}

#[test]
fn the_answer_is_that_of_compiling_every_layout() {
    check_against_every_layout(MODEL, cluster(80_000), false);
    check_against_every_layout(MODEL, Overrides { overlap: Some(false), ..cluster(3_700) }, true);
}

#[test]
fn so_it_is_with_experts_and_fp8() {
    check_against_every_layout(SPARSE, cluster(4_200), true);
}

/// Their backward pass casts their weights, which takes longest where a rank has many experts and few tokens.
#[test]
fn the_casts_of_many_fp8_experts_hide_no_layout() {
    let spec = parse(
        "model m { vocab = 8192, hidden = 2048, layers = [b * 4]
           block b { attention = gqa(heads = 16, kv_heads = 4), mlp = moe(experts = 128, top_k = 2, ffn = 1024) } }
         precision { default = fp8(blockwise) }
         train { seq = 512, global_batch = 64 }",
    );
    let found = search(&spec, &flags!(gpus = 16), 3).unwrap().candidates;
    for ep in [1, 2, 4, 8, 16] {
        let best = &search(&spec, &flags!(gpus = 16, ep = ep), 1).unwrap().candidates[0];
        let is_slower = best.estimate.step_seconds > found[2].estimate.step_seconds;
        assert!(is_slower || found.iter().any(|one| one.layout == best.layout), "{:?}", best.layout);
    }
}

#[test]
fn what_is_fixed_stays_fixed() {
    let spec = parse(
        &(MODEL.replace("seq =", "recompute = none, recompute layers[0] = full, seq =")
            + "parallel { pp = 2 }"),
    );
    for one in search(&spec, &Overrides { zero: Some(2), ..cluster(80_000) }, 100).unwrap().candidates {
        assert_eq!(
            (one.layout.pp, one.layout.zero, &one.layout.recompute[..2]),
            (2, 2, &[Layer::Full, Layer::None][..])
        );
    }
}

#[test]
fn auto_is_searched_and_the_unnamed_keeps_its_default() {
    let large =
        example("llama3-8b-8l").replace("* 8]", "* 32]").replace("micro_batch = 4", "micro_batch = 1");
    let chosen = |parallel: &str, auto| {
        let layout = plan(
            &format!("{large} parallel {{ {parallel} }}"),
            &Overrides {
                auto,
                ..flags!(gpus = 4, gpu = "h200".into(), state = shardwright_plan::Precision::Fp32)
            },
        )
        .envelope
        .layout;
        (layout.tp, layout.pp, layout.zero > 0)
    };
    assert_eq!(chosen("tp = auto", vec![]), (2, 1, false));
    assert_eq!(chosen("zero = auto", vec![]), (1, 1, true));
    assert_eq!(chosen("pp = 1", vec![Field::Pp]), (1, 2, false));
    let rows = plan(&MODEL.replace("seq = 4096", "seq = 64, micro_batch = auto"), &flags!(global_batch = 8));
    assert_eq!(rows.envelope.layout.micro_batch, 8);
    refused(&format!("{MODEL} parallel {{ tp = auto }}"), flags!(), "tp = auto needs the number of GPUs");
    refused(
        MODEL,
        Overrides { auto: vec![Field::Sp], ..flags!(sp = true) },
        "--sp is given, and --auto names it too",
    );
}

#[test]
fn only_the_stages_that_need_it_recompute() {
    let flags = flags!(pp = 4, micro_batch = 20, stage_layers = vec![7; 4], recompute = Recompute::Auto);
    let report = explain(&plan(&example("qwen3-0.6b"), &flags));
    let layers: Vec<_> = report.stages.iter().map(|stage| stage.recomputed_layers).collect();
    assert!(layers[0] > 0 && layers[2..] == [0, 0], "{report}");
}

#[test]
fn the_obvious_layouts_lose_for_a_reason() {
    let ranking = search(&parse(MODEL), &cluster(3_700), 1).unwrap();
    assert!(
        ranking.rivals[0].name == "plain data parallel"
            && ranking.rivals[0].why.starts_with("needs at least"),
        "{ranking}"
    );
    let times: Vec<_> = ranking.rivals.iter().filter_map(|rival| rival.step_seconds).collect();
    assert!(
        !times.is_empty() && times.iter().all(|&time| time >= ranking.candidates[0].estimate.step_seconds),
        "{ranking}"
    );
}

#[test]
fn where_nothing_fits_the_cluster_that_is_named_does() {
    let spec = parse(&example("llama3-8b-8l").replace("* 8]", "* 32]").replace("micro_batch = 4", ""));
    let on = |gpus| {
        search(
            &spec,
            &flags!(
                gpus = gpus,
                gpu = "a100-40gb".into(),
                state = shardwright_plan::Precision::Fp32,
                host_bytes = 0
            ),
            1,
        )
    };
    let message = on(2).unwrap_err().to_string();
    assert!(message.contains("its largest part is") && message.contains("is 4 GPUs"), "{message}");
    assert!(on(4).is_ok() && on(3).is_err());
}

#[test]
fn so_does_the_leaner_state_and_so_do_adapters() {
    let large = "model m { vocab = 128256, hidden = 8192, layers = [b * 80]
      block b { attention = gqa(heads = 64, kv_heads = 8), mlp = swiglu(28672) } }";
    let on = |gpus, more: &str| {
        search(&parse(&format!("{large} {more}")), &flags!(gpus = gpus, host_bytes = 0), 1)
    };
    let message = on(8, "").unwrap_err().to_string();
    for remedy in ["is 16 GPUs", "with --state bf16 it fits these 8 (", "with --lora 16 it fits these 8 ("] {
        assert!(message.contains(remedy), "{message}");
    }
    let (lean, adapted) = ("precision { state = bf16 }", "lora { rank = 16, targets = [attention, mlp] }");
    assert!(on(8, lean).is_ok() && on(8, adapted).is_ok());
    let message = on(1, lean).unwrap_err().to_string();
    assert!(!message.contains("--state") && message.contains("with --lora 16 it fits 2 ("), "{message}");
    assert!(on(2, adapted).is_ok());
}
