//! A fence on all threads of the process.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};

/// Far longer than any processor keeps a store to itself.
const DRAIN: Duration = Duration::from_millis(10);

static IS_REGISTERED: LazyLock<AtomicBool> = LazyLock::new(|| register().into());

fn register() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Whether [`heavy`] is quick here; a seccomp filter may forbid the call.
pub fn is_available() -> bool {
    IS_REGISTERED.load(Relaxed)
}

/// Makes all that the process's threads have stored so far visible to this one, and the reverse.
pub fn heavy() {
    let fence = || loop {
        match membarrier(MembarrierCommand::PrivateExpedited) {
            Err(Errno::NOMEM) => {}
            outcome => break outcome.is_ok(),
        }
    };
    // Under gVisor a forked child is not registered.
    if !(fence() || register() && fence()) {
        // A seccomp filter has come since. Nobody relies on the call from now on.
        IS_REGISTERED.store(false, Relaxed);
        std::thread::sleep(DRAIN);
    }
}
