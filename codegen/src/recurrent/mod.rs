//! The causal convolution, and the gated delta rule in chunks.

pub mod relay;

use serde_json::json;
use shardwright_plan::cuda::Lowering;
use shardwright_plan::op::{Convolve, Delta};
use shardwright_plan::{Implementation, Op, Tensor};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::{
    Kernels, Setting, Source, blocks, float, lowering, operands, require_vectorised, unsupported,
    vector_width,
};
use crate::elementwise::sums::column_sum;

/// The tokens of one warp of the convolution's forward pass, which reads a few more.
const FORWARD_RUN: u64 = 32;
/// A block of a scan takes the documents that start within so many tokens.
const SPAN: u64 = 1024;
/// A block of the gradients' kernel takes the chunks that start within so many, and fetches one while it works on another.
const GRADIENT_SPAN: u64 = 256;
/// A scan takes narrower slices of the values where wide ones would leave fewer blocks than this at work.
const ENOUGH_BLOCKS: u64 = 96;

pub fn convolve(op: &Convolve, kernels: &mut Kernels) -> Result<Lowering, Error> {
    let whole = Op::Convolve(op.clone());
    let ((constants, args), x) = (operands(&whole), &op.x);
    // With four channels and not eight, a thread has the registers for its window and its sums.
    let weight = Tensor { rows: 1, cols: op.weight.elements(), ..op.weight };
    let width = vector_width([x, &op.out, &weight].into_iter().chain(&op.dy)).min(4);
    let run = if op.dy.is_some() { Convolve::RUN } else { FORWARD_RUN };
    let source = Source::new("convolve", constants).named(whole.name()).threads(128).with(json!({
        "width": width, "run": run, "gradient": op.dy.is_some(),
        "activation": function("activation", &op.activation, x.dtype),
    }));
    let mut launches =
        vec![kernels.launch(source, blocks(x.rows.div_ceil(run) * x.cols.div_ceil(32 * width), 4)?, args)?];
    // Each run's terms of the weight's gradient, and then each run's terms of the bias's.
    let (runs, mut taken) = (x.rows.div_ceil(run), 0);
    for (sum, scratch) in op.dweight.into_iter().chain(op.dbias).zip(op.scratch.into_iter().cycle()) {
        let cols = sum.elements();
        let terms = Tensor { rows: runs, cols, stride: cols, ..scratch.columns(taken, runs * cols) };
        launches.push(column_sum(&terms, &Tensor { rows: 1, cols, stride: cols, ..sum }, false, kernels)?);
        taken += runs * cols;
    }
    Ok(lowering("generated kernel", launches))
}

/// The sizes in bytes of what the kernels hold in shared memory. Each template asserts its own.
#[derive(Clone, Copy)]
struct Room {
    element: u64,
    /// The width of keys, padded.
    key: u64,
    most: u64,
    wgmma: bool,
}

impl Room {
    const FACTORS: u64 = 32 * Delta::CHUNK;

    fn tile(&self, rows: u64, cols: u64) -> u64 {
        rows * (cols * self.element + if self.wgmma { 0 } else { 16 })
    }

    fn chunk(&self, cols: u64) -> u64 {
        self.tile(Delta::CHUNK, cols)
    }

    fn prepare(&self) -> u64 {
        let floats = |side: u64| 4 * side * (side + 4);
        let inverting = self.chunk(Delta::CHUNK) + floats(Delta::CHUNK) + floats(Delta::CHUNK / 2);
        inverting.max(2 * self.chunk(self.key)) + Self::FACTORS
    }

    fn scan(&self, slice: u64, stages: u64) -> u64 {
        let stage =
            2 * self.chunk(self.key) + self.chunk(slice) + 2 * self.chunk(Delta::CHUNK) + Self::FACTORS;
        stages * stage + self.tile(self.key, slice) + 3 * self.chunk(slice)
    }

    fn hopper_scan(&self, stages: u64) -> u64 {
        let square = self.chunk(Delta::CHUNK);
        stages * (2 * self.chunk(self.key) + 3 * square + Self::FACTORS) + 2 * (square + self.chunk(self.key))
    }

    fn gradient(&self, slice: u64, stages: u64) -> u64 {
        let (stages, pairs) =
            (stages * (4 * self.chunk(slice) + 2 * self.tile(self.key, slice)), 2 * self.chunk(Delta::CHUNK));
        let (own, small) = (2 * self.chunk(self.key) + Self::FACTORS, 6 << 10);
        small + if self.wgmma { 2 * own + stages + pairs } else { own + stages.max(pairs) }
    }

    /// The first slice of values and count of stages that fit, as constants, and the bytes that they take.
    fn first(&self, slices: &[u64], bytes: impl Fn(u64, u64) -> u64) -> Result<(u64, u64, u64), Error> {
        let all = [2, 1].into_iter().flat_map(|stages| slices.iter().map(move |&slice| (slice, stages)));
        match all
            .map(|(slice, stages)| (slice, stages, bytes(slice, stages)))
            .find(|found| found.2 <= self.most)
        {
            Some(found) => Ok(found),
            None => unsupported("in FP32 it needs more shared memory than this card has; train in BF16"),
        }
    }
}

pub fn delta(
    op: &Delta,
    chosen: Implementation,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let of_gradients = op.gradients.iter().flat_map(|own| [&own.dy, &own.dqueries, &own.dkeys]);
    require_vectorised([&op.q, &op.k, &op.v, &op.out].into_iter().chain(of_gradients))?;
    let (tokens, heads, value_dim) = (op.v.rows, op.heads(), op.value_dim());
    if !op.key_dim.is_multiple_of(8) || !value_dim.is_multiple_of(8) {
        return unsupported("the widths of keys and values must be multiples of 8");
    }
    let room = Room {
        element: op.v.dtype.bytes(),
        key: op.key_dim.next_multiple_of(64),
        most: setting.target.shared_bytes.into(),
        wgmma: chosen == Implementation::Tuned,
    };
    let seq = if tokens.is_multiple_of(setting.seq) { setting.seq } else { tokens };
    let (constants, args) = operands(&Op::Delta(op.clone()));
    let mut launch = |template, entry: &str, (slice, stages, bytes): (u64, u64, u64), grid: u64| {
        let source = Source::new(template, constants.clone()).named(entry).shared_bytes(bytes as u32).with(json!({
            "heads": heads, "key_dim": op.key_dim, "padded_key": room.key, "offsets": op.memory(), "seq": seq,
            "wgmma": room.wgmma && entry != "delta_prepare", "mma_widths": [32, 64, 128],
            "span": if entry == "delta_gradients" { GRADIENT_SPAN } else { SPAN }, "eps": float(Delta::EPS), "scale": float(1.0 / (op.key_dim as f32).sqrt()),
            "corrects": op.corrects, "keeps": op.keeps_states, "gradient": op.gradients.is_some(), "slice": slice, "stages": stages, "shared_bytes": bytes,
        }));
        kernels.launch(source, blocks(grid, 1)?, args.clone())
    };
    let is_wide = value_dim > 32 && tokens / seq * heads * value_dim.div_ceil(64) >= ENOUGH_BLOCKS;
    let (scanner, scan) = match room.wgmma {
        true => ("delta_hopper", (64, 3, room.hopper_scan(3))),
        false => (
            "delta_scan",
            room.first(if is_wide { &[64, 32] } else { &[32] }, |slice, stages| room.scan(slice, stages))?,
        ),
    };
    let (windows, scans) = (
        tokens.div_ceil(Delta::CHUNK),
        tokens / seq * seq.div_ceil(SPAN) * heads * value_dim.div_ceil(scan.0),
    );
    let mut launches = if op.gradients.is_some() {
        let tiling =
            room.first(if room.wgmma { &[64] } else { &[32] }, |slice, stages| room.gradient(slice, stages))?;
        let states = (!op.keeps_states).then(|| launch(scanner, "delta_states", scan, scans)).transpose()?;
        let spans = tokens.div_ceil(GRADIENT_SPAN) * op.key_heads();
        let rest = [
            launch(scanner, "delta_backward", scan, scans)?,
            launch("delta_gradients", "delta_gradients", tiling, spans)?,
        ];
        states.into_iter().chain(rest).collect()
    } else {
        vec![
            launch(
                "delta_prepare",
                "delta_prepare",
                room.first(&[32], |_, _| Room { wgmma: false, ..room }.prepare())?,
                windows * heads,
            )?,
            launch(scanner, "delta_forward", scan, scans)?,
        ]
    };
    launches.push(launch("delta_alone", "delta_alone", (32, 1, 0), tokens.div_ceil(8))?);
    let cores = match chosen {
        Implementation::Tuned => "on tensor cores (wgmma)",
        Implementation::Untuned => "on tensor cores (mma)",
        _ => "without tensor cores",
    };
    Ok(lowering(&format!("in chunks of {} tokens, {cores}", Delta::CHUNK), launches))
}
