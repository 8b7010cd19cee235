//! Each op of the CPU back end against a naive FP64 formula, and each gradient against finite differences of it.
//! Every run also shows that the op writes only its outputs, and gives the same bits on 1, 3 and 16 threads.

mod attention;
mod dropout;
mod head;
mod limits;
mod optimizer;
mod products;
mod ranks;
mod rows;

use std::sync::Arc;

use half::bf16;
use shardwright_plan::formula::{Binary, Formula, Unary};
use shardwright_plan::*;
use shardwright_runtime::backend::{Backend, DeviceError};
use shardwright_runtime::cpu::CpuBackend;

const FLOATS: [DType; 2] = [DType::F32, DType::Bf16];

/// `silu(gate) * up`.
fn swiglu() -> Formula {
    Formula::of(2, |builder, inputs| {
        let share = builder.unary(Unary::Sigmoid, inputs[0]);
        let silu = builder.binary(Binary::Multiply, inputs[0], share);
        vec![builder.binary(Binary::Multiply, silu, inputs[1])]
    })
}

/// With its slope.
fn soft_cap(cap: f32) -> Formula {
    let capped = Formula::of(1, |builder, inputs| {
        let cap = builder.constant(cap);
        let share = builder.binary(Binary::Divide, inputs[0], cap);
        let bent = builder.unary(Unary::Tanh, share);
        vec![builder.binary(Binary::Multiply, cap, bent)]
    });
    capped.with_slopes(1)
}

type Matrix = Vec<Vec<f64>>;

fn matrix(rows: usize, cols: usize, f: impl Fn(usize, usize) -> f64) -> Matrix {
    (0..rows).map(|row| (0..cols).map(|col| f(row, col)).collect()).collect()
}

fn zip(a: &Matrix, b: &Matrix, f: impl Fn(f64, f64) -> f64) -> Matrix {
    matrix(a.len(), a[0].len(), |row, col| f(a[row][col], b[row % b.len()][col]))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn inner(a: &Matrix, b: &Matrix) -> f64 {
    a.iter().zip(b).map(|(a, b)| dot(a, b)).sum()
}

fn transpose(a: &Matrix) -> Matrix {
    matrix(a[0].len(), a.len(), |row, col| a[col][row])
}

/// `a bᵀ`.
fn linear(a: &Matrix, b: &Matrix) -> Matrix {
    matrix(a.len(), b.len(), |row, col| dot(&a[row], &b[col]))
}

fn column_sums(a: &Matrix) -> Matrix {
    matrix(1, a[0].len(), |_, col| a.iter().map(|row| row[col]).sum())
}

/// A back end whose `Forward` is the one op.
fn backend(op: &Op, arena_bytes: u64) -> Result<CpuBackend, DeviceError> {
    CpuBackend::new(body(op, arena_bytes), 0)
}

/// For any of a few ranks.
fn body(op: &Op, arena_bytes: u64) -> Arc<Body> {
    let mut body = crate::support::body(1);
    body.mesh.tp = 12;
    let (name, bases) = ("test".to_owned(), vec![Base { role: BaseRole::Scratch, bytes: arena_bytes }]);
    let bindings = vec![Binding::fixed(0)];
    let call =
        Call { routine: RoutineId(0), unit: name.clone(), bindings, stream: Stream::Compute, after: None };
    body.routines =
        vec![Routine { name, phase: Phase::Forward, bases, ops: vec![op.clone()], labels: vec![] }];
    body.stages[0].arena_bytes = arena_bytes;
    body.stages[0].regions.clear();
    body.stages[0].programs = vec![Listing { program: Program::Forward, chunk: 0, calls: vec![call] }];
    Arc::new(body)
}

fn bytes_at(tensor: Tensor, row: usize, col: usize) -> std::ops::Range<usize> {
    let size = tensor.dtype.bytes() as usize;
    let start = tensor.offset as usize + (row * tensor.stride as usize + col) * size;
    start..start + size
}

/// An arena under construction. All that no input covers is NaN.
#[derive(Clone, Default)]
struct Rig {
    rank: u32,
    arena: Vec<u8>,
    seed: u64,
}

impl Rig {
    fn blank(&mut self, dtype: DType, rows: usize, cols: usize) -> Tensor {
        let tensor = Tensor::dense(BaseId(0), self.arena.len() as u64, dtype, rows as u64, cols as u64);
        self.arena
            .resize(self.arena.len() + tensor.extent_bytes().next_multiple_of(ALIGNMENT) as usize, 0xff);
        tensor
    }

    /// Columns of a wider matrix.
    fn blank_view(&mut self, dtype: DType, rows: usize, cols: usize) -> Tensor {
        self.blank(dtype, rows, cols + 5).columns(3, cols as u64)
    }

    fn set(&mut self, tensor: Tensor, mut f: impl FnMut(usize, usize) -> f64) -> Tensor {
        for row in 0..tensor.rows as usize {
            for col in 0..tensor.cols as usize {
                let (value, bytes) = (f(row, col), &mut self.arena[bytes_at(tensor, row, col)]);
                match tensor.dtype {
                    DType::F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
                    DType::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_le_bytes()),
                    DType::I32 => bytes.copy_from_slice(&(value as i32).to_le_bytes()),
                    DType::E4m3 | DType::E5m2 => unreachable!("FP8 values come from casts"),
                }
            }
        }
        tensor
    }

    fn dense(
        &mut self,
        dtype: DType,
        rows: usize,
        cols: usize,
        f: impl FnMut(usize, usize) -> f64,
    ) -> Tensor {
        let tensor = self.blank(dtype, rows, cols);
        self.set(tensor, f)
    }

    fn indices(&mut self, values: &[usize]) -> Tensor {
        self.dense(DType::I32, values.len(), 1, |row, _| values[row] as f64)
    }

    /// Uniform in -2..2.
    fn noise(&mut self) -> impl FnMut(usize, usize) -> f64 + use<> {
        self.seed += 1;
        let mut state = self.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        move |_, _| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f64 / f64::from(1 << 22) - 2.0
        }
    }

    fn random(&mut self, dtype: DType, rows: usize, cols: usize) -> Tensor {
        let noise = self.noise();
        self.dense(dtype, rows, cols, noise)
    }

    fn random_view(&mut self, dtype: DType, rows: usize, cols: usize) -> Tensor {
        let (tensor, noise) = (self.blank_view(dtype, rows, cols), self.noise());
        self.set(tensor, noise)
    }

    fn get(&self, tensor: Tensor) -> Matrix {
        matrix(tensor.rows as usize, tensor.cols as usize, |row, col| {
            let bytes = &self.arena[bytes_at(tensor, row, col)];
            match tensor.dtype {
                DType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
                DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
                DType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
                DType::E4m3 | DType::E5m2 => unreachable!("FP8 values go to products"),
            }
        })
    }

    fn run(&mut self, op: Op) {
        self.try_run(op, 0).unwrap();
    }

    fn try_run(&mut self, op: Op, targets: usize) -> Result<(), DeviceError> {
        check_op(&op).unwrap();
        let [first, second, third] = [1, 3, 16].map(|threads| {
            let mut device = CpuBackend::new(body(&op, self.arena.len() as u64), self.rank)?;
            device.write(0, &self.arena)?;
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| device.run(Program::Forward, 0, targets as u32))?;
            device.read(0, self.arena.len() as u64)
        });
        let after = first?;
        assert!(after == second? && after == third?, "{} depends on the thread count", op.name());
        for (_, _, &tensor) in op.operands().into_iter().filter(|(_, access, _)| *access != Access::Read) {
            for row in 0..tensor.rows as usize {
                let bytes = bytes_at(tensor, row, 0).start..bytes_at(tensor, row, tensor.cols as usize).start;
                self.arena[bytes.clone()].copy_from_slice(&after[bytes]);
            }
        }
        assert!(self.arena == after, "{} wrote outside its outputs", op.name());
        Ok(())
    }

    #[track_caller]
    fn check(&self, tensor: Tensor, expected: &Matrix) {
        close(&self.get(tensor), expected, tensor.dtype, 0.0);
    }
}

/// Allows FP32's error relative to the largest element, one rounding to `dtype`, and `slack` times the largest.
#[track_caller]
fn close(got: &Matrix, expected: &Matrix, dtype: DType, slack: f64) {
    assert_eq!((got.len(), got[0].len()), (expected.len(), expected[0].len()));
    let largest = expected.iter().flatten().fold(0.0, |largest, value| value.abs().max(largest));
    let rounding = if dtype == DType::Bf16 { 1.0 / 256.0 } else { 0.0 };
    for (at, (got, expected)) in got.iter().flatten().zip(expected.iter().flatten()).enumerate() {
        let tolerance = (4e-6 + slack) * largest + rounding * expected.abs();
        assert!((got - expected).abs() <= tolerance, "{dtype} element {at} is {got}, not {expected}");
    }
}

/// Compares about 60 elements of a gradient, the first and last among them, with central differences of `loss`.
#[track_caller]
fn check_gradient(got: &Matrix, dtype: DType, slack: f64, at: &Matrix, loss: impl Fn(&Matrix) -> f64) {
    const STEP: f64 = 1e-4;
    let (cols, count) = (at[0].len(), at.len() * at[0].len());
    let places = (0..count).step_by((count / 60) | 1).chain([count - 1]);
    let (got, expected) = places
        .map(|place| {
            let (row, col) = (place / cols, place % cols);
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut moved = at.clone();
                moved[row][col] += step;
                loss(&moved)
            });
            (got[row][col], (above - below) / (2.0 * STEP))
        })
        .unzip();
    close(&vec![got], &vec![expected], dtype, slack);
}

/// Both types, each with both answers to a question.
fn cases() -> impl Iterator<Item = (DType, bool)> {
    FLOATS.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)])
}
