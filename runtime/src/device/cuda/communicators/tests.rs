//! Against a library that is only a state for each communicator. An id is its address.

use std::ffi::c_char;
use std::sync::atomic::{AtomicI32, AtomicU32};

use cudarc::nccl::sys::cudaStream_t;

use super::*;

const REMOTE_ERROR: Status = 6;

#[derive(Default)]
struct Mock {
    state: AtomicI32,
    polls: AtomicU32,
    /// One more than the polls that it had when it was aborted.
    aborted: AtomicU32,
    /// Whether it blocks, and its most blocks.
    config: [AtomicI32; 2],
}

fn mock(comm: ncclComm_t) -> &'static Mock {
    // SAFETY: every handle is a `Mock` that is never freed.
    unsafe { &*comm.cast() }
}

unsafe extern "C" fn init_rank(
    comm: *mut ncclComm_t,
    _: c_int,
    id: ncclUniqueId,
    _: c_int,
    config: *const Config,
) -> Status {
    // SAFETY: the caller gives a config, and the id holds a `Mock`.
    unsafe {
        *comm = id.internal.as_ptr().cast::<ncclComm_t>().read_unaligned();
        let kept = &mock(*comm).config;
        kept[0].store((*config).blocking, SeqCst);
        kept[1].store((*config).most_blocks, SeqCst);
    }
    IN_PROGRESS
}

unsafe extern "C" fn state(comm: ncclComm_t, state: *mut Status) -> Status {
    mock(comm).polls.fetch_add(1, SeqCst);
    // SAFETY: the caller gives a place.
    unsafe { *state = mock(comm).state.load(SeqCst) };
    SUCCESS
}

extern "C" fn abort(comm: ncclComm_t) -> Status {
    mock(comm).aborted.store(1 + mock(comm).polls.load(SeqCst), SeqCst);
    SUCCESS
}

extern "C" fn kind(_: Status) -> *const c_char {
    c"remote error".as_ptr()
}

extern "C" fn detail(_: ncclComm_t) -> *const c_char {
    c"mlx5_3 is down".as_ptr()
}

extern "C" fn none() -> Status {
    unreachable!()
}

extern "C" fn one<A>(_: A) -> Status {
    unreachable!()
}

extern "C" fn six<A, B, C, D>(_: A, _: B, _: C, _: D, _: ncclComm_t, _: cudaStream_t) -> Status {
    unreachable!()
}

extern "C" fn seven<A, B, C, D, E>(_: A, _: B, _: C, _: D, _: E, _: ncclComm_t, _: cudaStream_t) -> Status {
    unreachable!()
}

static API: Api = Api {
    version: one,
    error_string: kind,
    last_error: detail,
    unique_id: one,
    init_rank,
    state,
    abort,
    all_reduce: seven,
    reduce_scatter: seven,
    all_gather: six,
    send: six,
    receive: six,
    group_start: none,
    group_end: none,
};

/// Rank 0's communicators, and both ranks' links.
fn job() -> (Arc<Communicators>, Vec<Link>) {
    let links = Link::threads(2);
    (Communicators::of_job(&API, &links[0]).unwrap(), links)
}

fn new(state: Status) -> &'static Mock {
    Box::leak(Box::new(Mock { state: state.into(), ..Mock::default() }))
}

fn add(all: &Communicators, mock: &'static Mock) -> Result<(), DeviceError> {
    let mut id = (std::ptr::from_ref(mock) as usize).to_ne_bytes().to_vec();
    id.resize(128, 0);
    all.add(&id, 2, 0, Some(16))
}

fn until(holds: impl Fn() -> bool) {
    assert!((0..60_000).any(|_| holds() || {
        thread::sleep(Duration::from_millis(1));
        false
    }));
}

/// Runs `work` while the communicator is in progress, and `then` once it has been polled for a while.
fn during(mock: &Mock, work: impl FnOnce() -> Result<(), DeviceError> + Send, then: impl FnOnce()) -> String {
    mock.state.store(IN_PROGRESS, SeqCst);
    let polls = mock.polls.load(SeqCst);
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        until(|| mock.polls.load(SeqCst) > polls + 2);
        assert!(!worker.is_finished());
        then();
        worker.join().unwrap().map_or_else(|error| error.to_string(), |()| "queued".into())
    })
}

#[test]
fn a_call_returns_only_once_its_work_is_queued() {
    let ((all, _links), mock) = (job(), new(SUCCESS));
    assert_eq!(during(mock, || add(&all, mock), || mock.state.store(SUCCESS, SeqCst)), "queued");
    assert_eq!(mock.config.each_ref().map(|value| value.load(SeqCst)), [0, 16]);
    for status in [SUCCESS, IN_PROGRESS] {
        assert_eq!(during(mock, || all.call(0, |_| status), || mock.state.store(SUCCESS, SeqCst)), "queued");
    }
    let failure = during(mock, || all.call(0, |_| IN_PROGRESS), || mock.state.store(REMOTE_ERROR, SeqCst));
    assert_eq!(failure, "NCCL failed: remote error: mlx5_3 is down");
}

#[test]
fn a_failed_job_frees_a_rank_that_is_connecting_or_in_a_call() {
    for connected in [false, true] {
        let ((all, links), [idle, busy]) = (job(), [SUCCESS; 2].map(new));
        add(&all, idle).unwrap();
        connected.then(|| add(&all, busy).unwrap());
        let work = || if connected { all.call(1, |_| IN_PROGRESS) } else { add(&all, busy) };
        assert_eq!(during(busy, work, || links[1].fail("it died")), "NCCL was aborted");
        until(|| [idle, busy].iter().all(|mock| mock.aborted.load(SeqCst) > 0));
        assert!(all.call(0, |_| unreachable!()).is_err() && add(&all, new(SUCCESS)).is_err());
        assert_eq!(busy.aborted.load(SeqCst), 1 + busy.polls.load(SeqCst));
    }
}

#[test]
fn a_fault_of_the_network_ends_the_job_with_its_cause() {
    let ((all, links), mock) = (job(), new(SUCCESS));
    add(&all, mock).unwrap();
    mock.state.store(REMOTE_ERROR, SeqCst);
    let mut fault = None;
    all.watch(&mut fault);
    assert!(fault.is_none());

    let _waiting = links[0].waiting_for_gpu();
    until(|| mock.aborted.load(SeqCst) > 0 && links[1].check().is_err());
    let cause = links[1].check().unwrap_err().to_string();
    assert_eq!(cause, "rank 0 failed: NCCL failed: remote error: mlx5_3 is down");
}
