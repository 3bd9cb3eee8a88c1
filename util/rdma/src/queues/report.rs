//! From the device's completions to the application's queues and counters.

use weft_api::{Completion, Errno, Error, Failure, Flags, PeerId, Result};
use weft_domain::{CounterId, QueueId, Resources};
use weft_ibverbs::describe_status;
use weft_ibverbs::sys::*;

/// Where one direction of an endpoint reports.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reporter {
    pub queue: Option<QueueId>,
    pub selective: bool,
    pub messages: Option<CounterId>,
    pub reads: Option<CounterId>,
    pub writes: Option<CounterId>,
}

impl Reporter {
    /// Whether nothing is bound.
    pub fn is_idle(&self) -> bool {
        self.queue.is_none() && self.messages.or(self.reads).or(self.writes).is_none()
    }

    /// Holds an operation back while too much of the queue is unread.
    #[inline]
    pub fn admit(&self, resources: &mut Resources) -> Result<()> {
        self.queue.map_or(Ok(()), |queue| resources[queue].admit())
    }

    /// Whether an operation with these flags gets an entry when it succeeds.
    #[inline]
    pub fn wants_entry(&self, flags: Flags) -> bool {
        self.queue.is_some()
            && !flags.contains(Flags::SILENT)
            && (!self.selective || flags.contains(Flags::COMPLETION))
    }

    #[inline]
    pub fn counter(&self, kind: Flags) -> Option<CounterId> {
        if kind.contains(Flags::MSG) {
            self.messages
        } else if kind.contains(Flags::READ) {
            self.reads
        } else {
            self.writes
        }
    }

    #[inline]
    pub fn succeed(
        &self,
        resources: &mut Resources,
        (completion, source): (Completion, PeerId),
        len: usize,
        entry: bool,
    ) {
        if let Some(queue) = self.queue.filter(|_| entry) {
            resources[queue].push(completion, source);
        }
        if let Some(counter) = self.counter(completion.flags) {
            resources[counter].count(len);
        }
    }

    #[cold]
    pub fn fail(
        &self,
        resources: &mut Resources,
        completion: Completion,
        error: Error,
        status: u32,
    ) {
        if let Some(queue) = self.queue {
            resources[queue]
                .fail(Failure::new(completion, error).with_provider_errno(status as i32));
        }
        if let Some(counter) = self.counter(completion.flags) {
            resources[counter].count_error();
        }
    }
}

/// The error in a completion that failed.
#[cold]
pub(crate) fn error_of(entry: &ibv_wc) -> Error {
    let (errno, meaning) = match entry.status {
        IBV_WC_WR_FLUSH_ERR => return Errno::ECANCELED.because("the queue pair has stopped"),
        // On EFA this is everyday flow control, so it must not allocate.
        IBV_WC_RNR_RETRY_EXC_ERR => return Errno::ENORX.into(),
        IBV_WC_LOC_LEN_ERR => (Errno::ETRUNC, "the message is longer than its buffer"),
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => {
            (Errno::EACCES, "the buffer's descriptor does not allow this")
        }
        IBV_WC_REM_ACCESS_ERR => {
            (Errno::EACCES, "the peer has no region with that key, range and right")
        }
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR | IBV_WC_REM_ABORT_ERR => {
            (Errno::EREMOTEIO, "the peer could not carry it out")
        }
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => {
            (Errno::ETIMEDOUT, "the peer does not answer")
        }
        IBV_WC_REM_INV_RD_REQ_ERR => (Errno::EHOSTUNREACH, "the peer has no such queue pair"),
        _ => (Errno::EIO, "the device failed it"),
    };
    errno.because(format!(
        "{meaning}: {}, vendor code {:#x}",
        describe_status(entry.status),
        entry.vendor_err
    ))
}

/// Whether the request itself was at fault, or one before it.
pub(super) fn is_local(entry: &ibv_wc) -> bool {
    entry.status <= IBV_WC_WR_FLUSH_ERR
}

/// The same for a request on EFA, whose own statuses (`efa_io_defs.h`) say more.
#[cold]
pub(super) fn scalable_error_of(entry: &ibv_wc) -> Error {
    let (errno, meaning) = match entry.vendor_err {
        9 => (Errno::ECONNRESET, "the peer's endpoint has closed, or its process has ended"),
        11 => (Errno::EMSGSIZE, "the message is longer than the peer's receive"),
        13 => (Errno::EHOSTUNREACH, "the peer's device has stopped answering"),
        14 => (Errno::ENOTCONN, "the peer does not have this side in its address vector"),
        15 => (
            Errno::EHOSTUNREACH,
            "the peer's device has never answered; its security group must allow all traffic to and from itself",
        ),
        18 => (Errno::EOPNOTSUPP, "the two sides differ in FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV"),
        _ => return error_of(entry),
    };
    errno.because(format!("{meaning} (EFA status {})", entry.vendor_err))
}
