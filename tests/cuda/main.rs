//! Every CUDA kernel, rendered from the production templates. `compiles::*` needs NVRTC alone; `runs::*` needs a Hopper
//! GPU, and compares with the CPU back end. What cannot run here is reported as ignored.

mod attention;
mod cards;
mod dropout;
mod elementwise;
mod emulated;
mod formulas;
mod fp8;
mod fp8_attention;
mod fp8_inner;
mod fp8_step;
mod gemms;
mod head;
mod large;
mod latent;
mod mixture;
mod packed;
mod ranks;
mod recurrent;
mod rows;
mod sampler;
mod skip;

use std::sync::Arc;

use libtest_mimic::{Arguments, Failed, Trial};
use shardwright_cli::probe::{Probe, relative_error, values};
use shardwright_plan::{Access, Body, DType, Op, Program};
use shardwright_runtime::backend::{Backend, DeviceError};
use shardwright_runtime::cpu::CpuBackend;
use shardwright_runtime::cuda::{self, CudaBackend};
use shardwright_runtime::link::Link;

const HYPER: shardwright_plan::Hyper = shardwright_plan::Hyper {
    step_size: 0.3,
    decay: 0.1,
    second_scale: 1.5,
    key: 0x449a_5000,
    first: [0.9, 0.1],
    second: [0.95, 0.05],
    eps: 1e-8,
};

/// Relative L2 errors. Two correct roundings to BF16 of nearly the same value differ by up to 2^-8.
fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::Bf16 { 4e-3 } else { 2e-5 }
}

pub struct Case {
    ops: Vec<Op>,
    rows: u64,
    seq: u64,
    targets: u32,
    tolerance: f64,
    /// Whether a NaN is right where the CPU has one.
    gives_nan: bool,
    /// Whether it runs as it does beside collectives.
    lends: bool,
}

impl Case {
    fn new(dtype: DType, ops: impl Into<Vec<Op>>) -> Self {
        Case {
            ops: ops.into(),
            rows: 1,
            seq: 1 << 20,
            targets: 0,
            tolerance: tolerance(dtype),
            gives_nan: false,
            lends: false,
        }
    }
}

/// How many ranks there are, and the case of each.
type Build = (u32, Arc<dyn Fn(&mut Probe, u32) -> Case + Send + Sync>);

#[derive(Default)]
pub struct Cases(Vec<(String, Build)>);

impl Cases {
    fn add(&mut self, name: impl Into<String>, build: impl Fn(&mut Probe) -> Case + Send + Sync + 'static) {
        self.add_ranks(name, 1, move |probe, _| build(probe));
    }

    /// A case of that name once more, with kernels that lend multiprocessors.
    fn add_lending(&mut self, name: &str) {
        let (_, (_, build)) = self.0.iter().find(|case| case.0 == name).expect(name).clone();
        self.add(format!("{name}_lending"), move |probe| Case { lends: true, ..build(probe, 0) });
    }

    fn add_ranks(
        &mut self,
        name: impl Into<String>,
        ranks: u32,
        build: impl Fn(&mut Probe, u32) -> Case + Send + Sync + 'static,
    ) {
        self.0.push((name.into(), (ranks, Arc::new(build))));
    }
}

fn prepare((ranks, build): &Build, capability: u32, rank: u32) -> Result<(Probe, Case, Arc<Body>), Failed> {
    let mut probe = Probe::for_capability(capability);
    let case = build(&mut probe, rank);
    let mut body = probe.body(case.ops.clone(), case.rows, case.seq)?;
    Arc::make_mut(&mut body).mesh.tp = *ranks;
    if case.lends {
        Arc::make_mut(&mut body).schedule.paired = true;
        shardwright_codegen::generate(Arc::make_mut(&mut body))?;
    }
    Ok((probe, case, body))
}

/// The ranks share the GPU, a thread each.
fn runs(build: &Build) -> Result<(), Failed> {
    let rank = |links: [Link; 2]| {
        let failed =
            |failure: &Failed| links.iter().for_each(|link| link.fail(failure.message().unwrap_or_default()));
        run_rank(build, links.clone()).inspect_err(failed)
    };
    std::thread::scope(|scope| {
        let links = Link::threads(build.0).into_iter().zip(Link::threads(build.0));
        let threads: Vec<_> = links.map(|links| scope.spawn(move || rank(links.into()))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a rank panicked")?)
    })
}

fn run_rank(build: &Build, [cpu_link, gpu_link]: [Link; 2]) -> Result<(), Failed> {
    let (probe, case, body) = prepare(build, cards::under_test(), cpu_link.rank())?;
    let run = |backend: &mut dyn Backend| -> Result<_, DeviceError> {
        probe.load(backend)?;
        backend.run(Program::Forward, 0, case.targets)?;
        backend.read(0, probe.bytes())
    };
    let mut expected = run(&mut CpuBackend::linked(body.clone(), cpu_link)?)?;
    // The second run shows that a kernel leaves nothing behind for the next launch.
    let mut gpu = match build.0 {
        1 if case.lends => CudaBackend::emulated(body, Some(emulated::slow_links())),
        1 => CudaBackend::new(body, 0),
        _ => CudaBackend::linked(body, gpu_link),
    }?;
    let first = run(&mut gpu)?;
    let mut got = run(&mut gpu)?;

    let written: Vec<_> =
        case.ops.iter().flat_map(Op::operands).filter(|(_, access, _)| *access != Access::Read).collect();
    let mut faults =
        Vec::from_iter((probe.deterministic && got != first).then(|| "two runs differ".to_string()));
    for &(name, access, tensor) in &written {
        let (mut got, mut expected) = (values(&got, 0, tensor), values(&expected, 0, tensor));
        if name == "partials" {
            let cols = if tensor.rows == 1 { 1 } else { tensor.cols as usize };
            let sums =
                |values: &[f32]| (0..cols).map(|col| values.iter().skip(col).step_by(cols).sum()).collect();
            (got, expected) = (sums(&got), sums(&expected));
        }
        // A head lists its likeliest tokens in any order.
        if name.starts_with("extra") {
            for row in
                [&mut got, &mut expected].into_iter().flat_map(|all| all.chunks_mut(tensor.cols as usize))
            {
                row.sort_by(f32::total_cmp);
            }
        }
        if case.gives_nan {
            let both = got.iter_mut().zip(&mut expected).filter(|(a, b)| a.is_nan() && b.is_nan());
            both.for_each(|(a, b)| (*a, *b) = (0.0, 0.0));
        }
        let error = relative_error(&got, &expected);
        // Codes are held by what the next op makes of them.
        let is_blocks = name.ends_with("_moment") && tensor.dtype == shardwright_plan::DType::I32;
        let holds = access == Access::Scratch
            || matches!(name, "stats" | "saved")
            || is_blocks
            || error <= case.tolerance;
        faults.extend((!holds).then(|| format!("{name} is off by {error:.2e}")));
    }
    for (_, _, tensor) in written {
        for row in (0..tensor.rows).map(|row| tensor.row_range(row, 1)) {
            let bytes = row.offset as usize..(row.offset + row.extent_bytes()) as usize;
            got[bytes.clone()].fill(0);
            expected[bytes].fill(0);
        }
    }
    let stray = got.iter().zip(&expected).position(|(got, expected)| got != expected);
    faults.extend(stray.map(|offset| format!("byte {offset} is no output, and was written")));
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ").into()) }
}

fn idle() -> Result<CudaBackend, Failed> {
    let mut probe = Probe::default();
    let [x, out] = [(); 2].map(|()| probe.blank(DType::F32, 1, 64));
    Ok(CudaBackend::new(probe.body(vec![Op::Copy { x, out }], 1, 1)?, 0)?)
}

fn main() {
    let mut cases = Cases::default();
    for add in [
        attention::add,
        dropout::add,
        elementwise::add,
        formulas::add,
        fp8::add,
        fp8_attention::add,
        fp8_inner::add,
        gemms::add,
        head::add,
        latent::add,
        mixture::add,
        ranks::add,
        recurrent::add,
        rows::add,
    ] {
        add(&mut cases);
    }
    let no_nvrtc =
        cuda::libraries::nvrtc().is_err() && std::env::var_os("SHARDWRIGHT_REQUIRE_NVRTC").is_none();
    if std::env::var("SHARDWRIGHT_REQUIRE_NVRTC").is_ok_and(|major| major == "12") {
        let found = cuda::libraries::nvrtc().expect("NVRTC is required");
        assert!(found.version.starts_with("12."), "{found:?} is not of CUDA 12");
    }
    let no_gpu = !matches!(cuda::describe_gpu(), Ok((_, 90, _)));
    // Without it, the driver would make and end a context for each test.
    let _open = (!no_gpu).then(idle).transpose().expect("the GPU opens");
    let mut trials =
        vec![Trial::test("runs::past_two_billion_elements", large::norm).with_ignored_flag(no_gpu)];
    trials.extend(fp8_step::trials().chain(skip::trials()).map(|trial| trial.with_ignored_flag(no_gpu)));
    trials.extend(sampler::trials(no_nvrtc, no_gpu));
    trials.extend(packed::trials(no_nvrtc, no_gpu));
    trials.extend(emulated::trials(no_nvrtc, no_gpu));
    let cases = Arc::new(cases);
    trials.extend(cards::trials(&cases).map(|trial| trial.with_ignored_flag(no_nvrtc)));
    for (name, build) in cases.0.clone() {
        let other = build.clone();
        trials.push(
            Trial::test(format!("compiles::{name}"), move || {
                cards::compiles(&prepare(&other, cards::under_test(), 0)?.2)
            })
            .with_ignored_flag(no_nvrtc),
        );
        trials.push(Trial::test(format!("runs::{name}"), move || runs(&build)).with_ignored_flag(no_gpu));
    }
    let skip = |trial: Trial| {
        if cards::lacks(cards::under_test(), trial.name()) { trial.with_ignored_flag(true) } else { trial }
    };
    let trials = trials.into_iter().map(skip).collect();
    // The trials run on several threads, which also shows that back ends can open and close beside each other.
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
