//! Who is let into a job, on loopback ports of the tests' own.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use super::*;
use crate::job::link::door::MOST_GREETINGS;

const OURS: &str = "the key of this user";

type Met = Result<BTreeMap<u32, Line>, String>;

struct Job {
    address: SocketAddr,
    size: u32,
}

impl Job {
    fn of(size: u32) -> Self {
        Job { address: TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(), size }
    }

    fn start(&self, rank: u32, key: &str, change: impl FnOnce(&mut Rendezvous)) -> JoinHandle<Met> {
        let mut at = Rendezvous::new(rank, self.size, &self.address.to_string()).unwrap();
        change(&mut at);
        let key = Key::of(key.as_bytes(), "key").unwrap();
        thread::spawn(move || Ok(meet(&at, key, Vec::new())?.0))
    }

    fn rank(&self, rank: u32) -> JoinHandle<Met> {
        self.start(rank, OURS, |_| ())
    }

    /// Returns once rank 0 has accepted it, with what that says to anyone.
    fn stranger(&self) -> (TcpStream, [u8; 48]) {
        let (mut stream, mut challenge) = (connected(self.address), [0; 48]);
        stream.read_exact(&mut challenge).unwrap();
        (stream, challenge)
    }
}

fn connected(address: SocketAddr) -> TcpStream {
    let attempt =
        || connect("127.0.0.1", address.port()).inspect_err(|_| sleep(Duration::from_millis(5))).ok();
    let stream = std::iter::repeat_with(attempt).take(10_000).flatten().next().unwrap();
    stream.set_read_timeout(None).unwrap();
    stream
}

#[track_caller]
fn refused(rank: JoinHandle<Met>, expected: &str) {
    let cause = rank.join().unwrap().err().unwrap();
    assert!(cause.contains(expected), "{cause}");
}

/// The visitor is the host's rank 1.
#[track_caller]
fn joined(host: JoinHandle<Met>, visitor: JoinHandle<Met>) {
    let [mut host, mut visitor] = [host, visitor].map(|rank| rank.join().unwrap().unwrap());
    visitor.get_mut(&0).unwrap().send(Head::Left).unwrap();
    assert!(matches!(host.get_mut(&1).unwrap().receive(), Ok(Head::Left)));
}

#[test]
fn another_key_is_turned_away_and_the_job_goes_on() {
    let job = Job::of(2);
    let host = job.rank(0);
    refused(job.start(1, "the key of another user", |_| ()), "give all ranks one SHARDWRIGHT_KEY");
    joined(host, job.rank(1));
}

#[test]
fn a_rank_joins_no_host_that_lacks_the_key_and_its_proof_serves_once() {
    let job = Job::of(2);
    let host = job.rank(0);
    let (_first, challenge) = job.stranger();

    // It repeats rank 0's challenge, and gives the rank's proof back as its own.
    let pretender = TcpListener::bind("127.0.0.1:0").unwrap();
    let misled = Job { address: pretender.local_addr().unwrap(), size: 2 }.rank(1);
    let (mut stream, mut answer) = (pretender.accept().unwrap().0, [0; 80]);
    stream.write_all(&challenge).unwrap();
    stream.read_exact(&mut answer).unwrap();
    stream.write_all(&answer[48..]).unwrap();
    refused(misled, "has another key");
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);

    let (mut second, mut reply) = (job.stranger().0, Vec::new());
    second.write_all(&answer).unwrap();
    second.read_to_end(&mut reply).unwrap();
    assert_eq!(reply, [0; 32]);
    joined(host, job.rank(1));
}

/// Each is accepted while all before it are still open and silent, or halfway through a greeting.
#[test]
fn strangers_hold_up_no_one_and_are_dropped() {
    let job = Job::of(2);
    let host = job.rank(0);
    let stranger = |number: usize| {
        let (mut stream, challenge) = job.stranger();
        stream.write_all(&challenge[..number % 40]).unwrap();
        stream
    };
    let mut strangers: Vec<_> = (0..=MOST_GREETINGS).map(stranger).collect();
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    job.stranger().0.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    joined(host, job.rank(1));
    assert!(strangers.iter_mut().all(|stream| !stream.read(&mut [0]).is_ok_and(|count| count > 0)));
}

#[test]
fn a_rank_of_another_launch_is_turned_away() {
    let step = |id: &'static str| move |at: &mut Rendezvous| at.launch = vec![("STEP".into(), id.into())];
    let job = Job::of(2);
    let (left_over, host) = (job.start(1, OURS, step("1")), job.start(0, OURS, step("2")));
    refused(left_over, "its STEP is 2, and this rank's is 1");
    refused(job.rank(1), "its STEP is 2, and this rank's is none");
    joined(host, job.start(1, OURS, step("2")));
}

#[test]
fn the_younger_of_two_keeps_a_rank_whichever_comes_first() {
    let aged = |at: &mut Rendezvous| at.born -= Duration::from_secs(30);
    let job = Job::of(3);
    let (left_over, host, visitor) = (job.start(1, OURS, aged), job.rank(0), job.rank(1));
    refused(left_over, "a process that started later is rank 1");
    refused(job.start(1, OURS, aged), "a process that started later is rank 1");
    let last = job.rank(2);
    joined(host, visitor);
    assert!(last.join().unwrap().is_ok());
}

#[test]
fn a_job_that_an_old_rank_completes_waits_for_its_successor() {
    let job = Job::of(2);
    let (host, key) = (job.rank(0), Key::of(OURS.as_bytes(), "key").unwrap());
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut left_over = Line::call(connected(job.address), &key, deadline).ok().unwrap();
    let hello = Hello { rank: 1, launch: Vec::new(), setting: Vec::new(), age: Duration::from_secs(60) };
    left_over.send(Head::Hello(hello)).unwrap();
    drop(job.stranger());
    joined(host, job.rank(1));
    assert!(matches!(left_over.receive(), Ok(Head::Failed(_))));
}
