//! A step in the Chrome trace format, which Perfetto opens: a process for each stage, and a track for each stream.

use serde_json::{Value, json};
use shardwright_plan::{Body, Flow, Plan, Program, Routine, RoutineId, Stream, Work, forks};

use super::{micro_batches, times};
use crate::Error;
use crate::cost::time::{Event, Prices, Timer};
use crate::target::gpu;

const TRACKS: [&str; 5] = ["programs", "compute", "communication", "transfers", "beside the computing"];
/// A longer step is shortened to one that just fills the pipeline.
const MICRO_BATCHES: u64 = 64;

#[derive(Default)]
struct Trace(Vec<Value>);

impl Trace {
    fn stage(&mut self, stage: usize) {
        let name = json!({ "name": format!("stage {stage}") });
        self.0.push(json!({ "ph": "M", "name": "process_name", "pid": stage + 1, "args": name }));
        for (track, name) in TRACKS.iter().enumerate() {
            let (tid, args) = (stage * TRACKS.len() + track + 1, json!({ "name": name }));
            self.0.push(
                json!({ "ph": "M", "name": "thread_name", "pid": stage + 1, "tid": tid, "args": args }),
            );
        }
    }

    /// Times are whole nanoseconds, so that rounding never makes neighbours overlap.
    fn span(&mut self, (stage, track): (usize, usize), name: &str, (start, end): (f64, f64), args: Value) {
        let [start, end] = [start, end].map(|seconds| (seconds * 1e9).round());
        let (pid, tid) = (stage + 1, stage * TRACKS.len() + track + 1);
        if end > start {
            let (ts, dur) = (start / 1e3, (end - start) / 1e3);
            self.0.push(json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args }));
        }
    }

    /// A routine's, within its call. A collective that has others beside it goes on a track of its own.
    fn ops(
        &mut self,
        track: (usize, usize),
        prices: &Prices,
        routine: &Routine,
        (mut now, last): (f64, f64),
    ) {
        let (times, mut windows) = (prices.in_routine(&routine.ops), forks(&routine.ops).peekable());
        let mut wait = (0, 0.0);
        for (at, (op, label)) in routine.ops.iter().zip(&routine.labels).enumerate() {
            let args = json!({ "op": op.name() });
            now = last.min(now + if at == wait.0 { wait.1 } else { 0.0 });
            if let Some(window) = windows.next_if(|window| window.start == at) {
                self.span((track.0, 4), label, (now, last.min(now + prices.op(op).total())), args);
                wait = (window.end, times[at].total());
            } else {
                let then = last.min(now + times[at].total());
                self.span(track, label, (std::mem::replace(&mut now, then), then), args);
            }
        }
    }

    fn finish(self, about: Value) -> String {
        json!({ "traceEvents": self.0, "displayTimeUnit": "ms", "otherData": about }).to_string()
    }
}

fn work_name(work: Work) -> String {
    let flow = |flow| if flow == Flow::Activations { "activations" } else { "gradients" };
    match work {
        Work::Run(program) => json!(program).as_str().unwrap_or_default().replace('_', " "),
        Work::Send(sent) => format!("send {}", flow(sent)),
        Work::Receive(received) => format!("receive {}", flow(received)),
    }
}

/// Calls are shown for the first and the last micro-batch, and ops for the first.
pub fn predicted_trace(plan: &Plan) -> Result<String, Error> {
    let (body, gpu) = (&plan.body, gpu::of(&plan.envelope.layout)?);
    let prices = Prices::of(&gpu, body);
    let ((routines, stages), asked) = (times(body, &prices), micro_batches(&body.batch, body.mesh.dp));
    let timeline = Timer::default().timeline(body.schedule, &stages, asked, MICRO_BATCHES);
    let mut trace = Trace::default();
    for (stage, events) in timeline.stages.iter().enumerate() {
        trace.stage(stage);
        // Sums of gradients may outlast their program, and then delay the next one's.
        let mut ended = [0.0f64; TRACKS.len()];
        for &Event { action, start, end } in events.iter().filter(|event| event.end > event.start) {
            let args = json!({ "micro_batch": action.micro_batch, "chunk": action.chunk });
            let track = if matches!(action.work, Work::Run(_)) { 0 } else { 3 };
            trace.span((stage, track), &work_name(action.work), (start, end), args);
            let shown = [0, timeline.micro_batches - 1].contains(&action.micro_batch.into());
            let (Work::Run(program), true) = (action.work, shown) else { continue };
            let calls = body.stages[stage].calls(program, action.chunk);
            let paging = shardwright_plan::Paging::of(&body.routines, &body.stages[stage], program, calls);
            for (call, (from, to)) in calls.iter().zip(prices.play(calls, &paging, &routines).1) {
                let routine = &body.routines[call.routine.0 as usize];
                let seconds = to - from;
                let track = (stage, if call.stream == Stream::Compute { 1 } else { 2 });
                let name = format!("{} {}", call.unit, routine.name.rsplit('.').next().unwrap_or_default());
                let bound = if call.stream == Stream::Compute { end } else { f64::INFINITY };
                let from = (start + from).max(ended[track.1]);
                let last = bound.min(from + seconds);
                ended[track.1] = last;
                trace.span(track, &name, (from, last), json!({ "routine": routine.name }));
                if action.micro_batch > 0 || program == Program::Update {
                    continue;
                }
                trace.ops(track, &prices, routine, (from, last));
            }
        }
    }
    let shown = timeline.micro_batches;
    Ok(trace.finish(json!({ "times": "predicted", "micro_batches": asked, "micro_batches_shown": shown })))
}

/// One launch of a profiled step.
pub struct Launch<'a> {
    pub routine: RoutineId,
    pub op: usize,
    pub kernel: &'a str,
    pub seconds: f64,
}

/// A profile times each launch by itself, so they are laid end to end.
pub fn measured_trace<'a>(body: &Body, launches: impl IntoIterator<Item = Launch<'a>>) -> String {
    let (mut trace, mut now) = (Trace::default(), 0.0);
    trace.stage(0);
    for Launch { routine, op, kernel, seconds } in launches {
        let routine = &body.routines[routine.0 as usize];
        let args = json!({ "routine": routine.name, "op": routine.ops[op].name(), "kernel": kernel });
        trace.span((0, 1), &routine.labels[op], (now, now + seconds), args);
        now += seconds;
    }
    trace.finish(json!({ "times": "measured" }))
}
