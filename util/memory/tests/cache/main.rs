//! The cache under each monitor. A "registration" here is the stamp that the memory held when it
//! was made, so a stale one shows as an old stamp, as pinned pages would.

mod monitors;
mod rules;

use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{env, thread};

use weft_api::Errno;
use weft_memory::{Cache, Limits, Origin, Request};

const MIB: usize = 1 << 20;
const ROOMY: Limits = Limits { count: 20_000, bytes: usize::MAX };

/// A process has one monitor, so each test runs again by itself, as an ordinary user, under each.
fn under(monitors: &[&str], test: impl FnOnce()) {
    if env::var_os("WEFT_TEST_CHILD").is_some() {
        // SAFETY: plain system calls; for a user other than root the first fails, harmlessly.
        unsafe {
            libc::setuid(65534);
            libc::alarm(120);
        }
        return test();
    }
    for monitor in monitors {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .envs([("WEFT_TEST_CHILD", "1"), ("FI_MR_CACHE_MONITOR", monitor)])
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains("1 passed"), "{monitor}: {said}");
        said.lines().filter(|line| line.contains("skipped")).for_each(say);
    }
}

/// The test harness would swallow what `eprintln` says.
fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

const BOTH: &[&str] = &["userfaultfd", " MemHooks "];

fn map(at: usize, len: usize) -> usize {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | if at == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: callers replace only their own mappings.
    let mapped =
        unsafe { libc::mmap(at as _, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped as usize
}

fn unmap(at: usize, len: usize) {
    // SAFETY: callers unmap only their own mappings.
    assert_eq!(unsafe { libc::munmap(at as _, len) }, 0);
}

fn host(at: usize, len: usize) -> Request {
    Request { range: at..at + len, rights: 1, origin: Origin::Host }
}

/// Gives the memory a new stamp, and checks that a registration sees it.
fn stamp_and_register(cache: &Cache<u64>, at: usize, len: usize) {
    static STAMPS: AtomicU64 = AtomicU64::new(1);
    let stamp = STAMPS.fetch_add(1, SeqCst);
    // SAFETY: callers own the memory.
    unsafe { (at as *mut u64).write_volatile(stamp) };
    assert_eq!(*cache.get(&host(at, len), || Ok(stamp)).unwrap(), stamp, "a stale registration");
}

fn is_cached<T: Default + Send + Sync + 'static>(cache: &Cache<T>, request: &Request) -> bool {
    cache.get(request, || Err(Errno::ENOENT.into())).is_ok()
}
