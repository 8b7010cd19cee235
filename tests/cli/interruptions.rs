//! Runs that are stopped, killed or out of room, and checkpoints that are damaged afterwards.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use shardwright::runtime::Checkpoint;
use shardwright_runtime::random::Key;

use crate::support::Folder;

const TRAIN: &str = "train m.plan --data d.jsonl";

/// A run with no end in reach. It is killed when dropped.
struct Run(Child, Lines<BufReader<ChildStderr>>);

impl Run {
    /// Returns once the run has reported `steps` steps.
    fn start(folder: &Folder, flags: &str, steps: usize) -> Self {
        let mut command = folder.command(&format!("{TRAIN} --steps 1000000 --out run {flags}"));
        // The tests may themselves run under `nohup`.
        #[cfg(unix)]
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut run = Self(child, lines);
        let reports = run.1.by_ref().map(Result::unwrap).filter(|line| line.starts_with("step "));
        assert_eq!(reports.take(steps).count(), steps, "{flags}");
        run
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn saved_step(folder: &Folder) -> u64 {
    Checkpoint::open(folder.path("run")).unwrap().step()
}

fn assert_resumes_to_the_unbroken_run(folder: &Folder) {
    let last = saved_step(folder) + 3;
    folder.ok(&format!("{TRAIN} --steps {last} --out run --resume"));
    folder.ok(&format!("{TRAIN} --steps {last} --out whole"));
    for file in ["weights.safetensors", "optimizer.safetensors"] {
        let [run, whole] = ["run", "whole"].map(|run| folder.bytes(&format!("{run}/step-{last:08}/{file}")));
        assert!(run == whole, "{file}");
    }
    assert!(folder.entries("run").iter().all(|name| name.starts_with("step-")));
}

/// A save starts as each step is reported, so the kills fall in and around saves.
#[test]
fn runs_killed_at_random_moments_resume_to_the_unbroken_weights() {
    let kills = std::env::var("SHARDWRIGHT_TEST_KILLS").map_or(8, |count| count.parse().unwrap());
    let folder = Folder::with_plan();
    folder.ok(&format!("{TRAIN} --steps 1 --out run"));
    for kill in 0..kills {
        let before = saved_step(&folder);
        let run = Run::start(&folder, "--resume --save-every 1", 2);
        std::thread::sleep(Duration::from_micros(Key::new(0, "kills").bits(kill) % 8000));
        drop(run);
        assert!(saved_step(&folder) > before);
    }
    assert_resumes_to_the_unbroken_run(&folder);
}

#[cfg(unix)]
#[test]
fn a_signal_saves_every_finished_step_and_stops() {
    for (signal, times, status) in [("INT", 1, 130), ("TERM", 1, 143), ("TERM", 3, 143), ("HUP", 1, 129)] {
        let folder = Folder::with_plan();
        let mut run = Run::start(&folder, "--log log", 3);
        let kill = format!("kill -s {signal} {};", run.0.id()).repeat(times);
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let said: Vec<_> = run.1.by_ref().map(Result::unwrap).collect();
        assert_eq!(run.0.wait().unwrap().code(), Some(status), "{said:?}");
        assert!(said.iter().any(|line| line.contains("--resume")), "{said:?}");
        assert_eq!(saved_step(&folder), folder.lines("log").len() as u64);
        assert_resumes_to_the_unbroken_run(&folder);
    }
}

/// A limit on the size of files fails a write midway, as a full disk does: in the weights, then in the moments.
#[cfg(unix)]
#[test]
fn a_failed_write_loses_no_earlier_checkpoint() {
    let folder = Folder::with_plan();
    folder.ok(&format!("{TRAIN} --steps 2 --out run"));
    for (blocks, flag, file) in
        [(20, "--resume", "weights"), (256, "--resume", "optimizer"), (20, "--force", "weights")]
    {
        let script =
            format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" {TRAIN} --steps 4 --out run {flag}");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_shardwright")]).current_dir(folder.path("."));
        let output = shell.output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{said}");
        assert!(
            said.contains("cannot save step 4") && said.contains(&format!("{file}.safetensors")),
            "{said}"
        );
        assert_eq!(folder.entries("run"), ["step-00000002"]);
    }
    assert_resumes_to_the_unbroken_run(&folder);
}

#[cfg(target_os = "linux")]
#[test]
fn a_log_that_cannot_be_written_does_not_cost_the_step() {
    let folder = Folder::with_plan();
    folder.refused(&format!("{TRAIN} --steps 5 --out run --log /dev/full"), "cannot write /dev/full");
    assert_eq!(saved_step(&folder), 1);
    assert_resumes_to_the_unbroken_run(&folder);
}

#[test]
fn damage_to_any_file_is_refused_before_a_step() {
    let folder = Folder::with_plan();
    folder.ok(&format!("{TRAIN} --steps 2 --tokenizer tok --out run"));
    let resume = format!("{TRAIN} --steps 3 --out run --resume --log log");
    let files = folder.entries("run/step-00000002");
    assert_eq!(files.len(), 6);
    for file in files {
        let path = format!("run/step-00000002/{file}");
        let (good, message) = (folder.bytes(&path), format!("{file}: the checkpoint is damaged"));
        let mut flipped = good.clone();
        flipped[good.len() * 3 / 4] ^= 1;
        for bad in [&flipped[..], &good[..good.len() / 2], &[]] {
            folder.write(&path, bad);
            folder.refused(&resume, &message);
        }
        folder.write(&path, flipped);
        if file != "optimizer.safetensors" {
            folder.refused("score m.plan --data d.jsonl --weights run", &message);
            folder.refused("export hf run -o hf", &message);
        }
        folder.write(&path, good);
    }
    assert!(!folder.path("log").exists() && !folder.path("hf").exists());

    // The moments are most of a checkpoint, and only resuming needs them.
    std::fs::remove_file(folder.path("run/step-00000002/optimizer.safetensors")).unwrap();
    folder.refused(&resume, "this file is missing");
    folder.ok("export hf run -o hf");
}
