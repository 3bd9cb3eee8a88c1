//! What the application binds to an endpoint or context before it enables that.

use std::sync::Arc;

use weft_api::{Bind, Errno, Result};
use weft_domain::{CounterId, Events, QueueId, TableId};

use super::endpoint::EndpointHandle;
use crate::completion::{RemoteCounters, Reporter};

#[derive(Default)]
pub struct PendingBindings {
    pub is_enabled: bool,
    pub table: Option<TableId>,
    pub events: Option<Arc<Events>>,
    pub shared_rx: Option<Arc<EndpointHandle>>,
    pub send: Reporter,
    pub read: Reporter,
    pub write: Reporter,
    pub recv: Reporter,
    pub remote: RemoteCounters,
}

impl PendingBindings {
    pub fn bind_queue(&mut self, queue: QueueId, flags: Bind) -> Result<()> {
        let (transmits, receives) = (flags.contains(Bind::SEND), flags.contains(Bind::RECV));
        if !(transmits || receives)
            || !(Bind::SEND | Bind::RECV | Bind::SELECTIVE_COMPLETION).contains(flags)
        {
            return Err(Errno::EBADFLAGS
                .because("a completion queue is bound with FI_TRANSMIT, FI_RECV or both"));
        }
        if transmits && self.send.queue.is_some() || receives && self.recv.queue.is_some() {
            return Err(Errno::EINVAL.because("that direction already has a completion queue"));
        }
        let reporters = [
            (transmits, &mut self.send),
            (transmits, &mut self.read),
            (transmits, &mut self.write),
            (receives, &mut self.recv),
        ];
        for (_, reporter) in reporters.into_iter().filter(|(chosen, _)| *chosen) {
            reporter.queue = Some(queue);
            reporter.selective = flags.contains(Bind::SELECTIVE_COMPLETION);
        }
        Ok(())
    }

    pub fn bind_counter(&mut self, counter: CounterId, flags: Bind) -> Result<()> {
        let slots = [
            (Bind::SEND, &mut self.send.counter),
            (Bind::READ, &mut self.read.counter),
            (Bind::WRITE, &mut self.write.counter),
            (Bind::RECV, &mut self.recv.counter),
            (Bind::REMOTE_READ, &mut self.remote.read),
            (Bind::REMOTE_WRITE, &mut self.remote.write),
        ];
        if !slots.iter().map(|slot| slot.0).collect::<Bind>().contains(flags) {
            return Err(Errno::EBADFLAGS.because(format!("a counter cannot count {flags:?}")));
        }
        if slots.iter().any(|(flag, slot)| flags.contains(*flag) && slot.is_some()) {
            return Err(Errno::EINVAL.because("those operations already have a counter"));
        }
        slots
            .into_iter()
            .filter(|(flag, _)| flags.contains(*flag))
            .for_each(|(_, slot)| *slot = Some(counter));
        Ok(())
    }

    /// Whether the outcome of any operation could be learnt.
    pub fn reports_anything(&self) -> bool {
        [self.send, self.read, self.write, self.recv]
            .iter()
            .any(|reporter| reporter.queue.is_some() || reporter.counter.is_some())
            || self.remote.read.or(self.remote.write).is_some()
    }
}
