//! A fence on all threads of the process.

use std::sync::LazyLock;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether [`heavy`] works here; a seccomp filter may forbid it.
pub fn is_available() -> bool {
    static REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    *REGISTERED
}

/// Makes every running thread of the process pass a full fence.
pub fn heavy() {
    // Once registered, the call fails only while the kernel is short of memory.
    while let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
        assert_eq!(error, rustix::io::Errno::NOMEM, "membarrier was withdrawn");
    }
}
