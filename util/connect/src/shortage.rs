//! A lack of descriptors or memory. It fails nothing: new links wait until it has passed.

use std::mem;
use std::time::Duration;

use weft_api::Error;

use crate::policy::{Provider, log};

/// How long a listener that cannot take a caller waits before it tries again.
pub const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

/// Whether an error comes from a lack of resources on this side.
pub fn is_shortage(error: &Error) -> bool {
    use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    matches!(error.errno().raw(), EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS)
}

/// Warns once for each shortage.
#[derive(Debug)]
pub struct Shortage {
    provider: Provider,
    reported: bool,
}

impl Shortage {
    /// For one endpoint.
    pub fn new(provider: Provider) -> Self {
        Self { provider, reported: false }
    }

    /// A link cannot be opened for now.
    pub fn report(&mut self, cause: &Error) {
        if cause.errno().raw() == libc::ETOOMANYREFS {
            // It comes and goes whenever a large job starts. A call that it holds up for long warns.
            log!(self.provider, debug, "new links must wait: {cause}");
        } else if !mem::replace(&mut self.reported, true) {
            log!(self.provider, warn, "new links must wait: {cause}");
        }
    }

    /// Links open again.
    pub fn passed(&mut self) {
        self.reported = false;
    }
}
