//! Plans for several ranks: simulated, and as real processes that meet on loopback, die, hang and fail to save.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, ChildStderr, Command, Stdio};

use shardwright::runtime::Checkpoint;

use crate::support::{Folder, Outcome, assert_close};

const MIXED: &str = "--tp 2 --sp --pp 2";
const TRAIN: &str = "train p.plan --data d.jsonl";

/// Holds `m.plan` for one rank, and `p.plan` with `layout`.
fn folder(layout: &str) -> Folder {
    let folder = Folder::with_plan();
    folder.ok(&format!("compile m.sw -o p.plan --precision fp32 {layout}"));
    folder
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Its processes are killed when it is dropped.
pub struct Job(Vec<(Child, BufReader<ChildStderr>)>);

impl Job {
    /// Starts those of `size` ranks that have a command.
    pub fn of(size: u32, command: impl Fn(u32) -> Option<Command>) -> Self {
        Self::at(free_port(), size, command)
    }

    /// A rank's home, where its key is made, is the folder that it runs in.
    fn at(port: u16, size: u32, command: impl Fn(u32) -> Option<Command>) -> Self {
        let start = |rank: u32| {
            let mut command = command(rank)?;
            let home = command.get_current_dir().unwrap().to_owned();
            command.env("HOME", home);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let stderr = BufReader::new(child.stderr.take().unwrap());
            Some((child, stderr))
        };
        Self((0..size).filter_map(start).collect())
    }

    pub fn start(folder: &Folder, size: u32, line: &str) -> Self {
        Self::of(size, |_| Some(folder.command(line)))
    }

    /// Returns once a run with no end in reach has taken a step.
    fn training(folder: &Folder, size: u32, flags: &str) -> Self {
        let mut job = Self::start(folder, size, &format!("{TRAIN} --steps 1000000 {flags}"));
        assert!(job.0[0].1.by_ref().lines().any(|line| line.unwrap().starts_with("step ")));
        job
    }

    #[cfg(unix)]
    fn signal(&self, rank: usize, signal: &str) {
        let line = format!("kill -s {signal} {}", self.0[rank].0.id());
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
    }

    #[track_caller]
    fn exits(&mut self, rank: usize, status: i32) -> Outcome {
        let ((child, errors), mut stdout, mut stderr) = (&mut self.0[rank], String::new(), String::new());
        errors.read_to_string(&mut stderr).unwrap();
        child.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
        let outcome = Outcome { status: child.wait().unwrap().code(), stdout, stderr };
        assert_eq!(outcome.status, Some(status), "rank {rank}: {}", outcome.stderr);
        outcome
    }

    /// Returns what rank 0 printed, and checks that the others printed nothing.
    #[track_caller]
    pub fn ok(mut self) -> Outcome {
        let first = self.exits(0, 0);
        for rank in 1..self.0.len() {
            let outcome = self.exits(rank, 0);
            assert_eq!(outcome.stdout + &outcome.stderr, "");
        }
        first
    }

    #[track_caller]
    pub fn fails(mut self, ranks: &[usize], message: &str) {
        for &rank in ranks {
            self.exits(rank, 1).says(message);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.0 {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

#[track_caller]
fn assert_same_tensors(folder: &Folder, a: &str, b: &str) {
    assert_eq!(folder.entries(a), folder.entries(b));
    for file in folder.entries(a).iter().filter(|name| name.ends_with(".safetensors")) {
        assert!(folder.bytes(&format!("{a}/{file}")) == folder.bytes(&format!("{b}/{file}")), "{file}");
    }
}

#[test]
fn processes_have_the_bits_of_simulated_ranks_and_the_losses_of_one_device() {
    for layout in [MIXED, "--cp 2 --dp 2 --zero 3"] {
        let folder = folder(layout);
        folder.ok("train m.plan --data d.jsonl --steps 3 --log one.jsonl");
        folder.ok(&format!("{TRAIN} --steps 3 --log threads.jsonl --out threads --simulate"));
        Job::start(&folder, 4, &format!("{TRAIN} --steps 3 --log job.jsonl --out job")).ok();
        for key in ["loss", "grad_norm", "accuracy"] {
            assert_eq!(folder.column("job.jsonl", key), folder.column("threads.jsonl", key));
            assert_close(&folder.column("job.jsonl", key), &folder.column("one.jsonl", key), 1e-4);
        }
        assert_same_tensors(&folder, "job/step-00000003", "threads/step-00000003");

        folder.ok("export hf job -o hf");
        let scores = Job::start(&folder, 4, "score p.plan --data d.jsonl --weights hf").ok().logprobs();
        let expected = folder.ok("score m.plan --data d.jsonl --weights job").logprobs();
        assert_close(&scores.concat(), &expected.concat(), 1e-5);
        assert_eq!(Job::start(&folder, 4, "verify p.plan --json").ok().json()["passed"], true);
    }
}

/// GPT-2's files hold joined and transposed tensors, which ranks cut anywhere.
#[test]
fn shards_of_a_hugging_face_model_load_save_and_export_unchanged() {
    let folder = Folder::new();
    for file in ["config.json", "model.safetensors"] {
        let fixture = format!("{}/tests/fixtures/gpt2/{file}", env!("CARGO_MANIFEST_DIR"));
        folder.write(&format!("gpt2/{file}"), std::fs::read(fixture).unwrap());
    }
    folder.write("d.jsonl", "{\"input_ids\": [1, 2, 3]}");
    folder.ok("import gpt2 -o m.sw --force");
    folder.ok("compile m.sw -o p.plan --seq 8 --tp 3 --pp 2 --dp 2 --zero 3");
    folder.ok(&format!("{TRAIN} --weights gpt2 --steps 1 --lr 0 --out run --simulate"));
    folder.ok("export hf run -o hf");
    assert!(folder.tensors("hf/model.safetensors") == folder.tensors("gpt2/model.safetensors"));
}

#[test]
fn a_job_that_cannot_start_says_why() {
    let folder = folder("--dp 3 --global-batch 6");
    folder.refused(TRAIN, "the plan is for 3 ranks. Start a process for each");
    folder.refused("train m.plan --data d.jsonl --timeout 5", "none did");
    Job::start(&folder, 2, TRAIN).fails(&[0, 1], "started 2 processes, but the plan is for 3");

    folder.ok("compile m.sw -o other.plan --precision fp32 --dp 3 --global-batch 6 --zero 1");
    let job = |odd: u32, line: &str| {
        Job::of(3, |rank| Some(folder.command(if rank == odd { line } else { TRAIN })))
    };
    job(0, "train other.plan --data d.jsonl").fails(&[0, 1, 2], "the layout's `zero` of rank 0 (1)");
    job(2, &format!("{TRAIN} --no-shuffle")).fails(&[0, 1, 2], "rank 2 and rank 0 differ");
    job(1, "train p.plan --data none.jsonl").fails(&[0, 2], "rank 1 failed: none.jsonl");
    let without =
        |absent| Job::of(3, |rank| (rank != absent).then(|| folder.command(&format!("{TRAIN} --timeout 2"))));
    let (first, second) = (without(0), without(1));
    first.fails(&[0, 1], "rank 0 did not arrive within 2s");
    second.fails(&[0, 1], "rank 1 did not arrive within 2s");
}

#[test]
fn a_job_admits_only_its_own_users_ranks_of_its_own_launch() {
    let (ours, theirs, port) = (folder("--dp 2"), folder("--dp 2"), free_port());
    let start = |folder: &Folder, rank: u32, variables: &[(&str, &str)]| {
        Job::at(port, 2, |own| {
            let mut command = folder.command("score p.plan --data d.jsonl");
            command.envs(variables.iter().copied());
            (own == rank).then_some(command)
        })
    };
    let [earlier, now] = ["7", "8"].map(|id| [("SLURM_JOB_ID", id)]);
    let (left_over, host) = (start(&ours, 1, &earlier), start(&ours, 0, &now));
    left_over.fails(&[0], "its SLURM_JOB_ID is 8, and this rank's is 7");
    start(&theirs, 1, &now).fails(&[0], "where machines share no home folder");
    start(&ours, 1, &[("SHARDWRIGHT_KEY", "1234")]).fails(&[0], "SHARDWRIGHT_KEY has 4 characters");
    // As the refusal advises.
    let key = ours.text(".config/shardwright/key");
    let visitor = start(&theirs, 1, &[now[0], ("SHARDWRIGHT_KEY", key.trim())]);
    assert_eq!(host.ok().logprobs().len(), 24);
    visitor.ok();
}

#[test]
fn a_rank_that_dies_ends_the_others() {
    let folder = folder(MIXED);
    for (dead, others) in [(2, [0, 1, 3]), (0, [1, 2, 3])] {
        let mut job = Job::training(&folder, 4, "");
        job.0[dead].0.kill().unwrap();
        job.fails(&others, &format!("rank {dead} died"));
    }
}

#[cfg(unix)]
#[test]
fn a_rank_that_is_suspended_or_stuck_ends_the_job() {
    let folder = folder(MIXED);
    assert!(Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success());
    let line = |rank| format!("{TRAIN} --timeout 3 {}", if rank == 0 { "--log pipe" } else { "" });
    // Opening a pipe that has no reader never returns.
    let stuck = Job::of(4, |rank| Some(folder.command(&line(rank))));
    let suspended = [3, 0].map(|rank| {
        let job = Job::training(&folder, 4, &format!("--timeout 3 --out run{rank}"));
        job.signal(rank, "STOP");
        job
    });
    let [last, first] = suspended;
    last.fails(&[0, 1, 2], "rank 3 stopped responding");
    first.fails(&[1, 2, 3], "rank 0 stopped responding");
    stuck.fails(&[0, 1, 2, 3], "rank 0 kept the others waiting");
}

#[cfg(unix)]
#[test]
fn a_signal_to_one_rank_saves_and_stops_all_and_the_run_resumes_to_the_same_bits() {
    let folder = folder("--pp 2 --dp 2 --zero 1");
    let mut job = Job::training(&folder, 4, "--out run");
    job.signal(3, "TERM");
    (0..4).for_each(|rank| drop(job.exits(rank, 143)));
    let last = Checkpoint::open(folder.path("run")).unwrap().step() + 2;
    Job::start(&folder, 4, &format!("{TRAIN} --steps {last} --out run --resume")).ok();
    folder.ok(&format!("{TRAIN} --steps {last} --out whole --simulate"));
    assert_eq!(folder.entries("run"), [format!("step-{last:08}")]);
    assert_same_tensors(&folder, &format!("run/step-{last:08}"), &format!("whole/step-{last:08}"));
}

#[test]
fn background_saves_hold_their_own_step_and_the_last_few_stay() {
    let folder = folder("--dp 2 --zero 1");
    let steps = |numbers: &[u64]| numbers.iter().map(|step| format!("step-{step:08}")).collect::<Vec<_>>();
    Job::start(
        &folder,
        2,
        &format!("{TRAIN} --steps 5 --out run --save-every 1 --save-in-background --keep 3"),
    )
    .ok();
    assert_eq!(folder.entries("run"), steps(&[3, 4, 5]));
    folder.ok(&format!("{TRAIN} --steps 4 --out plain --simulate"));
    assert_same_tensors(&folder, "run/step-00000004", "plain/step-00000004");

    folder.ok("train m.plan --data d.jsonl --steps 7 --out run --resume --save-every 2 --save-in-background");
    assert_eq!(folder.entries("run"), steps(&[5, 6, 7]));
    folder.ok("train m.plan --data d.jsonl --steps 8 --out run --resume --keep 2");
    assert_eq!(folder.entries("run"), steps(&[7, 8]));
}

#[test]
fn a_run_resumes_at_another_data_parallel_size() {
    let folder = folder("--dp 2 --zero 2");
    folder.ok("train m.plan --data d.jsonl --steps 6 --log whole.jsonl");
    folder.ok(&format!("{TRAIN} --steps 2 --out run --log run.jsonl --simulate"));
    folder.ok("train m.plan --data d.jsonl --steps 4 --out run --log run.jsonl --resume");
    folder.ok(&format!("{TRAIN} --steps 6 --out run --log run.jsonl --simulate --resume"));
    assert_eq!(folder.column("run.jsonl", "tokens"), folder.column("whole.jsonl", "tokens"));
    assert_close(&folder.column("run.jsonl", "loss"), &folder.column("whole.jsonl", "loss"), 1e-4);

    let shard = "run/step-00000006/optimizer-00001.safetensors";
    let mut bytes = folder.bytes(shard);
    *bytes.last_mut().unwrap() ^= 1;
    folder.write(shard, bytes);
    folder.refused(
        "train m.plan --data d.jsonl --out run --resume",
        "optimizer-00001.safetensors: the checkpoint is damaged",
    );
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_on_one_rank_is_raised_on_all_and_loses_no_checkpoint() {
    let folder = folder(MIXED);
    folder.ok(&format!("{TRAIN} --steps 1 --out run --simulate"));
    let line = format!("{TRAIN} --steps 2 --out run --resume");
    let command = |rank, flags| {
        let plain = folder.command(&format!("{line} {flags}"));
        let mut limited = Command::new("sh");
        limited.args(["-c", "trap '' XFSZ; ulimit -f 4; exec \"$@\"", "sh"]).current_dir(folder.path("."));
        limited.arg(plain.get_program()).args(plain.get_args());
        Some(if rank == 2 { limited } else { plain })
    };
    for flags in ["", "--save-every 1 --save-in-background"] {
        let mut job = Job::of(4, |rank| command(rank, flags));
        for rank in 0..4 {
            job.exits(rank, 1).says("rank 2").says("weights-00002.safetensors: File too large");
        }
        assert_eq!(folder.entries("run"), ["step-00000001"]);
    }
    Job::start(&folder, 4, &line).ok();
}

#[test]
fn bench_cluster_holds_each_kind_of_layout_against_one_device() {
    let folder = Folder::new();
    let report = Job::start(&folder, 2, "bench cluster --device cpu --repeats 1 --json").ok().json();
    let layouts = report["layouts"].as_array().unwrap();
    assert!(layouts.len() == 14 && layouts.iter().all(|row| row["passed"] == true), "{report}");
    assert!(layouts.iter().any(|row| row["error"].as_f64() > Some(0.0)));
    assert!(report["links"]["host_gb_per_s"].is_f64(), "{report}");

    let table = Job::start(&folder, 4, "bench cluster --device cpu --repeats 1 --only pp").ok().stdout;
    assert!(table.contains("tp 2, sp, pp 2, ep 2") && !table.contains("zero 3"), "{table}");
    folder.refused("bench cluster", "start a process for each GPU");
    folder.refused("calibrate --links -o p.json", "needs a process for each GPU");
}
