//! Each check of the verifier can fail: a sound plan is damaged in one way, and the message must name that way.

mod host;
mod ranks;
mod single;

use serde_json::Value;
use shardwright_plan::cuda::{Arg, Blocks, Kernel, KernelId, Launch, Lowering};
use shardwright_plan::*;

use crate::random::Random;
use crate::{flags, plan, qwen};

#[track_caller]
fn refused<T>(sound: &Body, damage: impl FnOnce(&mut Body) -> T, expected: &str) {
    let mut body = sound.clone();
    damage(&mut body);
    let message = verify(&body).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn routine<'a>(body: &'a mut Body, name: &str) -> &'a mut Routine {
    body.routines.iter_mut().find(|routine| routine.name == name).expect(name)
}

fn base(routine: &Routine, role: BaseRole) -> usize {
    routine.bases.iter().position(|base| base.role == role).unwrap()
}

fn op<'a>(body: &'a mut Body, name: &str, label: &str) -> &'a mut Op {
    let routine = routine(body, name);
    &mut routine.ops[routine.labels.iter().position(|known| known == label).expect(label)]
}

fn operand(body: &mut Body, name: &str, label: &str, field: &str) -> Tensor {
    *op(body, name, label).operands().into_iter().find(|operand| operand.0 == field).expect(field).2
}

fn edit(body: &mut Body, name: &str, label: &str, field: &str, change: impl FnOnce(&mut Tensor)) {
    let mut new = operand(body, name, label, field);
    change(&mut new);
    let op = op(body, name, label);
    *op = op.map(|name, _, &old| if name == field { new } else { old });
}

fn calls(body: &mut Body, program: Program) -> &mut Vec<Call> {
    calls_on(body, 0, program)
}

fn calls_on(body: &mut Body, stage: usize, program: Program) -> &mut Vec<Call> {
    &mut body.stages[stage].programs.iter_mut().find(|listing| listing.program == program).unwrap().calls
}

fn binding(body: &mut Body, program: Program, call: usize, role: BaseRole) -> &mut Binding {
    let id = calls(body, program)[call].routine;
    let base = base(&body.routines[id.0 as usize], role);
    &mut calls(body, program)[call].bindings[base]
}

/// Binds one base where another lies. Each is a program, a call's index in it, and a role.
fn rebind(body: &mut Body, moved: (Program, usize, BaseRole), onto: (Program, usize, BaseRole)) {
    *binding(body, moved.0, moved.1, moved.2) = *binding(body, onto.0, onto.1, onto.2);
}

/// A CUDA table that passes. Returns the part for the first routine.
fn with_kernels(body: &mut Body) -> &mut Vec<Lowering> {
    let lowering = |op: &Op| {
        let args = op.operands().into_iter().map(|(_, _, &tensor)| Arg::Pointer(Some(tensor))).collect();
        let kernel = Launch::Kernel { kernel: KernelId(0), blocks: Blocks::Fixed(1), args };
        let launch = if let Op::Collective(op) = op { Launch::Collective(op.clone()) } else { kernel };
        Lowering { launches: vec![launch], ..Lowering::default() }
    };
    body.cuda.routines =
        body.routines.iter().map(|routine| routine.ops.iter().map(lowering).collect()).collect();
    body.cuda.kernels = vec![Kernel {
        entry: "any".into(),
        source: String::new(),
        threads: 32,
        shared_bytes: 0,
        chained: false,
    }];
    &mut body.cuda.routines[0]
}

fn numbers<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| numbers(item, found)),
        Value::Object(fields) => fields.values_mut().for_each(|field| numbers(field, found)),
        _ if value.is_u64() => found.push(value),
        _ => {}
    }
}

#[test]
fn no_damaged_number_makes_the_verifier_the_printer_or_the_report_panic() {
    damage_numbers(plan(&qwen("").replace("b * 2", "b"), &flags!(seq = 16)), 1500);
}

#[test]
fn nor_does_one_in_a_plan_for_several_ranks() {
    let flags = flags!(
        seq = 16,
        tp = 2,
        sp = true,
        cp = 4,
        dp = 2,
        pp = 2,
        zero = 3,
        replicas = 2,
        zero_bubble = true
    );
    damage_numbers(plan(&qwen(""), &flags), 600);
}

fn damage_numbers(sound: Plan, count: usize) {
    let (json, mut random, mut refused) = (serde_json::to_value(&sound.body).unwrap(), Random::new(0), 0);
    for _ in 0..count {
        let (mut json, mut found) = (json.clone(), Vec::new());
        numbers(&mut json, &mut found);
        let number = found.swap_remove(random.below(found.len()));
        let old = number.as_u64().unwrap();
        *number = random.pick(&[0, old + 1, old + 256, old / 2, old * 2, 1 << 31, 1 << 56, u64::MAX]).into();
        let Ok(body) = serde_json::from_value::<Body>(json) else { continue };
        assert!(body.to_string().contains("stage 0"));
        match verify(&body) {
            Ok(()) => assert!(shardwright_planner::explain(&Plan { body, ..sound.clone() }).peak_bytes > 0),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > count * 2 / 3, "{refused}");
}
