//! A small plan without routines, and a back end that logs what it is asked and computes results that are easy to
//! check by eye: a target's loss is its id.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use shardwright_plan::{self as plan, *};
use shardwright_runtime::backend::{Backend, DeviceError, Turn};
use shardwright_runtime::{Plan, PlanInternals, Result, Trainer, TrainerInternals};

const COLUMNS: [Column; 7] = {
    use Column::*;
    [Token, TargetPlace, Target, TargetWeight, LogProb, Loss, Correct]
};
pub const MAX_NORM: u64 = 0x800;
pub const HYPERS: u64 = 0x810;
pub const ROPE: u64 = 0x900;
const SCRATCH: u64 = 0xa00;
const STATE: u64 = 0x1000;

fn column(column: Column) -> u64 {
    256 * COLUMNS.iter().position(|&other| other == column).unwrap() as u64
}

/// Parameters `embed`, `q`, `k` (one transposed tensor in files) and the frozen `norm`, with padding after each.
pub fn body(hidden: u64) -> Body {
    let stride = (10 * hidden * 4 + 4).next_multiple_of(256);
    let place = |kind: u64, at: u64, dtype| Place {
        offset: STATE + (kind * 4 + at) * stride,
        dtype,
        sharded: false,
        codec: None,
    };
    let parameter =
        |at: u64, name: &str, shape: &[u64], init, training: Option<(f64, Option<f64>)>| Parameter {
            name: name.into(),
            slice: Slice::whole(shape),
            init,
            homes: vec![Home {
                stage: 0,
                bucket: at as u32,
                first: 0,
                hyper: training.map(|_| HYPERS + 16 * at),
            }],
            training: training.map(|(lr_scale, weight_decay)| Training {
                lr_scale,
                weight_decay,
                muon: None,
            }),
        };
    let bucket = |at| Bucket {
        elements: stride / 4,
        shards: Span::ONE,
        copies: Group::default(),
        weight: place(0, at, DType::F32),
        compute: Some(place(1, at, DType::Bf16)),
        training: (at < 3).then(|| BucketTraining {
            gradient: place(2, at, DType::F32),
            first_moment: place(3, at, DType::F32),
            second_moment: Some(place(4, at, DType::Bf16)),
        }),
    };
    let normal = Init::Normal { std: 0.5 };
    let mapped = |names: &[&str], transposed, first_row, total_rows| HfTensor {
        names: names.iter().map(|&name| name.into()).collect(),
        transposed,
        first_row,
        total_rows,
        ..HfTensor::default()
    };
    let region = |category, offset, bytes| Region { category, offset, bytes };
    Body {
        chunk_rows: None,
        routers: Vec::new(),
        task: Default::default(),
        delayed_scales: Vec::new(),
        mesh: Mesh::SINGLE,
        batch: Batch { seq: 4, micro_batch: 1, global_batch: 2, vocab: 10 },
        schedule: Schedule::SINGLE,
        state: State {
            parameters: vec![
                parameter(0, "embed", &[10, hidden], normal, Some((1.0, None))),
                parameter(1, "q", &[2, hidden], normal, Some((2.0, Some(0.0)))),
                parameter(2, "k", &[1, hidden], normal, Some((1.0, None))),
                parameter(3, "norm", &[hidden], Init::Constant { value: 1.0 }, None),
            ],
        },
        optimizer: Optimizer {
            lr: Some(0.25),
            weight_decay: 0.5,
            beta1: 0.5,
            beta2: 0.75,
            eps: 1e-8,
            clip: Some(1.0),
            schedule: RateSchedule { decay: Decay::Constant, warmup_steps: 0, total_steps: None, floor: 0.0 },
        },
        routines: Vec::new(),
        stages: vec![Stage {
            pairs: Vec::new(),
            arena_bytes: STATE + 20 * stride,
            regions: vec![
                region(Category::Scratch, SCRATCH, 256),
                region(Category::Activations, SCRATCH + 256, 256),
                region(Category::Moments, STATE + 12 * stride, 8 * stride),
            ],
            slots: 1,
            buckets: (0..4).map(bucket).collect(),
            ports: vec![Ports::default()],
            columns: COLUMNS
                .map(|name| ColumnPlace { column: name, share: Share::ALL, at: Binding::fixed(column(name)) })
                .into(),
            constants: vec![Constant::RopeTable {
                long: Vec::new(),
                offset: ROPE,
                positions: 3,
                frequencies: vec![1.0, 0.5],
                factor: 2.0,
            }],
            dropout_keys: Vec::new(),
            max_norm: MAX_NORM,
            gradient_norm: MAX_NORM + 8,
            programs: Vec::new(),
        }],
        hugging_face: Ok(HfMapping {
            config: Ok(json!({"model_type": "tiny"})),
            adapters: None,
            others: Vec::new(),
            tensors: vec![
                mapped(&["model.wte", "wte"], false, 0, 10),
                mapped(&["qk"], true, 0, 3),
                mapped(&["qk"], true, 2, 3),
                mapped(&["ln"], false, 0, hidden),
            ],
            ignored_suffixes: vec![".inv_freq".into()],
            tied: vec![("lm_head".into(), "embed".into())],
            exported_copies: Vec::new(),
            unused_prefixes: Vec::new(),
        }),
        cuda: Default::default(),
    }
}

pub fn wrap(body: Body) -> Plan {
    let layout = json!({
        "role": "actor", "gpu": "h100-80gb", "gpus": 1, "tp": 1, "sp": false, "pp": 1, "vpp": 1, "cp": 1, "ep": 1,
        "etp": 1, "dp": 1, "zero": 0, "seq": 4, "micro_batch": 1, "global_batch": 2, "recompute": [],
        "precision": "bf16", "state": "fp32", "head_scratch_bytes": 0, "fusion": true,
    });
    let envelope = Envelope { spec: "model tiny {}".into(), layout: serde_json::from_value(layout).unwrap() };
    Plan::unverified(plan::Plan { envelope, body })
}

#[derive(Default)]
pub struct Machine {
    pub arena: Vec<u8>,
    pub log: Vec<String>,
    /// How many more fetches succeed.
    pub fetches_left: Option<usize>,
    fetched: Vec<Vec<u8>>,
}

impl Machine {
    pub fn get<T: bytemuck::Pod>(&self, offset: u64, index: u64) -> T {
        bytemuck::pod_read_unaligned(
            &self.arena[offset as usize + index as usize * size_of::<T>()..][..size_of::<T>()],
        )
    }

    fn set(&mut self, offset: u64, index: u64, value: f32) {
        self.arena[(offset + 4 * index) as usize..][..4].copy_from_slice(&value.to_le_bytes());
    }
}

#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Machine>>, Bucket);

impl Recorder {
    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap()
    }

    pub fn take_log(&self) -> String {
        std::mem::take(&mut self.machine().log).join(" ")
    }
}

impl Backend for Recorder {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        self.machine().arena[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn fill(&mut self, offset: u64, bytes: u64, value: u8) -> Result<(), DeviceError> {
        let mut machine = self.machine();
        machine.arena[offset as usize..][..bytes as usize].fill(value);
        if value == 0xff {
            machine.log.push(if offset == SCRATCH { "nan-scratch" } else { "nan-activations" }.into());
        }
        Ok(())
    }

    /// Element `t` of `embed`'s gradient is the sum of the weights of target `t`; an update is SGD with momentum.
    fn take(&mut self, Turn { program, targets: [targets, ..], .. }: Turn) -> Result<(), DeviceError> {
        let (mut m, weight, training) = (self.machine(), self.1.weight.offset, self.1.training.unwrap());
        let (gradient, moment) = (training.gradient.offset, training.first_moment.offset);
        m.log.push(format!("{program:?}{targets}"));
        match program {
            Program::Prepare => (0..10).for_each(|at| m.set(gradient, at, 0.0)),
            Program::Forward => {}
            Program::Score | Program::Backward => {
                for at in 0..u64::from(targets) {
                    let target: u32 = m.get(column(Column::Target), at);
                    let place: u32 = m.get(column(Column::TargetPlace), at);
                    let token: u32 = m.get(column(Column::Token), place.into());
                    m.set(column(Column::Loss), at, target as f32);
                    m.set(column(Column::Correct), at, f32::from(target == token));
                    m.set(column(Column::LogProb), at, -((10 * token + target) as f32));
                    let sum = m.get::<f32>(gradient, target.into())
                        + m.get::<f32>(column(Column::TargetWeight), at);
                    if program == Program::Backward {
                        m.set(gradient, target.into(), sum);
                    }
                }
            }
            Program::Update => {
                for at in 0..10 {
                    let velocity = 0.9 * m.get::<f32>(moment, at) + m.get::<f32>(gradient, at);
                    let value = m.get::<f32>(weight, at) - m.get::<f32>(HYPERS, 0) * velocity;
                    m.set(moment, at, velocity);
                    m.set(weight, at, value);
                }
                let norm = (0..10).map(|at| m.get::<f32>(gradient, at).powi(2)).sum::<f32>().sqrt();
                m.set(MAX_NORM, 2, norm);
            }
            other => panic!("one rank never runs {other:?}"),
        }
        Ok(())
    }

    fn fetch(&mut self, offset: u64, bytes: u64) -> Result<(), DeviceError> {
        let mut machine = self.machine();
        if let Some(left) = &mut machine.fetches_left {
            *left = left.checked_sub(1).ok_or(DeviceError::Failed("unplugged".into()))?;
        }
        let copy = machine.arena[offset as usize..][..bytes as usize].to_vec();
        machine.fetched.push(copy);
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: u64) -> Result<Vec<u8>, DeviceError> {
        self.fetch(offset, bytes)?;
        Ok(self.machine().fetched.pop().unwrap())
    }

    fn finish(&mut self) -> Result<Vec<Vec<u8>>, DeviceError> {
        let mut machine = self.machine();
        machine.log.push("wait".into());
        Ok(std::mem::take(&mut machine.fetched))
    }
}

/// A trainer without weights.
pub fn bare(body: Body) -> (Trainer, Recorder) {
    let machine = Machine { arena: vec![0; body.stages[0].arena_bytes as usize], ..Default::default() };
    let recorder = Recorder(Arc::new(Mutex::new(machine)), body.stages[0].buckets[0].clone());
    (Trainer::with_backend(&wrap(body), Box::new(recorder.clone())).unwrap(), recorder)
}

/// A trainer with random weights, and an empty log.
pub fn ready() -> (Trainer, Recorder) {
    let (mut trainer, recorder) = bare(body(2));
    trainer.init_weights().unwrap();
    recorder.take_log();
    (trainer, recorder)
}

#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

/// A tensor's name, type and shape; its elements count up from the last number.
pub type Stored<'a> = (&'a str, Dtype, &'a [usize], usize);

pub const TENSORS: [Stored; 3] =
    [("model.wte", Dtype::F32, &[10, 2], 0), ("qk", Dtype::BF16, &[2, 3], 0), ("ln", Dtype::F16, &[2], 7)];

pub fn counting(first: usize, count: usize) -> Vec<f32> {
    (first..first + count).map(|value| value as f32).collect()
}

pub fn write_tensors(path: &Path, tensors: &[Stored]) {
    let encode = |&(_, dtype, shape, first): &Stored| -> Vec<u8> {
        let values = counting(first, shape.iter().product()).into_iter();
        match dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        }
    };
    let bytes: Vec<_> = tensors.iter().map(encode).collect();
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|(t, bytes)| (t.0, TensorView::new(t.1, t.2.to_vec(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}

pub fn model(tensors: &[Stored]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_tensors(&folder.path().join("model.safetensors"), tensors);
    folder
}
