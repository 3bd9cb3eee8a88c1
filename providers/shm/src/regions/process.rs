//! What the kernel tells of the thread that copies, and the wait for its piece to end.
//!
//! A thread stops only on its way into or out of the kernel, never within a copy. So once its piece
//! is voided, seeing it stopped or dead is as good as seeing it leave its slot. For a piece that a
//! device writes, only its death is.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{fs, hint, io, process, thread};

use weft_connect::{POLLING_STEP, PeerTimeout, Stopwatch, polling_pause};

use super::slot::UNSTOPPABLE;
use super::visitors::Visit;
use crate::memory::Memory;

/// About what a piece takes. Until then its thread is not asked about.
const SPIN: Duration = Duration::from_micros(100);
/// The longest wait where peers never time out, since a slot that is never left must not hang a close.
const LAST_RESORT: Duration = Duration::from_secs(120);

/// The process that made something. A forked child has copies, and must leave their memory alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    pub fn current() -> Self {
        Self(process::id())
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    pub fn is(self, process: libc::pid_t) -> bool {
        u32::try_from(process) == Ok(self.0)
    }

    /// The id of the calling thread, which belongs to this process.
    pub fn thread(self) -> u64 {
        thread_local! {
            /// With its process, since a forked child has the same variable and another id.
            static KNOWN: Cell<(Owner, u64)> = const { Cell::new((Owner(0), 0)) };
        }
        if KNOWN.get().0 != self {
            KNOWN.set((self, rustix::thread::gettid().as_raw_pid() as u64));
        }
        KNOWN.get().1
    }
}

/// Whether the kernel may still be copying a voided piece.
pub fn goes_on(visit: &Visit<impl Memory>) -> bool {
    let (process, word) = (visit.visitor.process, visit.visitor.slot.thread());
    let thread = word as libc::pid_t;
    let halted: &[u8] = if word & UNSTOPPABLE == 0 { b"TtZX" } else { b"ZX" };
    // If the id is that of a later piece's thread, this piece has ended anyway.
    !visit.has_ended() && exists(process, thread) && !is_in_state(process, thread, halted)
}

fn exists(process: libc::pid_t, thread: libc::pid_t) -> bool {
    // SAFETY: signal zero only asks.
    let is_found = unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) } == 0;
    is_found
        || !matches!(io::Error::last_os_error().raw_os_error(), Some(libc::ESRCH | libc::EINVAL))
}

/// Whether a thread is known to be in one of these states of proc_pid_stat(5).
fn is_in_state(process: libc::pid_t, thread: libc::pid_t, states: &[u8]) -> bool {
    // The `/proc` of another namespace has other processes under these numbers.
    let is_ours = |own: std::path::PathBuf| own.as_os_str() == &*process::id().to_string();
    let state = |stat: Vec<u8>| stat.rsplit(|&byte| byte == b')').next()?.get(1).copied();
    fs::read_link("/proc/self").is_ok_and(is_ours)
        && fs::read(format!("/proc/{process}/task/{thread}/stat"))
            .is_ok_and(|stat| state(stat).is_some_and(|state| states.contains(&state)))
}

/// Waits until none of these pieces goes on. A peer that outlasts the timeout is given up.
pub fn await_end(mut visits: Vec<Visit<impl Memory>>, timeout: PeerTimeout) {
    if visits.is_empty() {
        return;
    }
    let mut stopwatch = Stopwatch::start(POLLING_STEP, Instant::now());
    while stopwatch.read(Instant::now()) < SPIN && !visits.iter().all(Visit::has_ended) {
        hint::spin_loop();
    }
    let limit = timeout.0.unwrap_or(LAST_RESORT);
    for waited in std::iter::repeat_with(|| stopwatch.read(Instant::now())) {
        visits.retain(goes_on);
        if visits.is_empty() || waited >= limit {
            break;
        }
        thread::sleep(polling_pause(waited));
    }
    for Visit { visitor, .. } in visits {
        let process = visitor.process;
        tracing::warn!(
            "process {process} has not ended its copy of a closed region within {limit:?}, and \
             may make no other"
        );
        visitor.give_up();
    }
}
