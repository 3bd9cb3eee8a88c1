//! Keeps our background calls out of a runtime that its own exit handlers are taking down.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static DELAYS: AtomicUsize = AtomicUsize::new(0);

/// Exiting waits until this is dropped, but for no more than a second.
pub struct Delay(());

/// Nothing if the process is exiting. A runtime has been loaded, so our handler runs before its own.
pub fn delay() -> Option<Delay> {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler is sound to call at any time.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(begin) });
    DELAYS.fetch_add(1, SeqCst);
    Some(Delay(())).filter(|_| !HAS_BEGUN.load(SeqCst))
}

impl Drop for Delay {
    fn drop(&mut self) {
        DELAYS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn begin() {
    HAS_BEGUN.store(true, SeqCst);
    for _ in (0..1000).take_while(|_| DELAYS.load(SeqCst) > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
}
