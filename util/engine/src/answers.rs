//! The peer's answers, which come in the order of our requests.

use weft_api::{Errno, Error, Result};

use crate::LinkId;
use crate::inbound::{Place, take};
use crate::memory::{Buffer, Run};
use crate::port::Scope;
use crate::report::Report;
use crate::wire::Violation;

/// What an answer completes.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// A slot of the endpoint's requests.
    Request(u32),
    /// An access that left at once. The result of a write is empty.
    Plain { report: Report, len: usize, result: Run },
}

impl Scope<'_> {
    /// The head of a result has arrived; `bytes` follow it.
    #[inline(always)]
    pub fn reply_arrived(
        &mut self,
        id: LinkId,
        len: usize,
        last: bool,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let whole = last && len <= bytes.len();
        match self.station.links[id].awaiting.front() {
            Some(&Awaited::Plain { result, .. }) if whole && result.len() == len => {
                result.fill(take(bytes, len));
                self.ack_arrived(id, 1, None)
            }
            _ => self.place_reply(id, len, last, bytes),
        }
    }

    #[inline(never)]
    fn place_reply(
        &mut self,
        id: LinkId,
        len: usize,
        last: bool,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let result = self.station.links[id].awaiting.front().map(|oldest| match *oldest {
            Awaited::Request(slot) => self.station.requests[slot as usize].result,
            Awaited::Plain { result, .. } => Buffer::from(result),
        });
        let result =
            result.filter(|room| room.len() == len).ok_or("a reply that fits no request")?;
        if !last || len > bytes.len() || !result.is_host() {
            return self.expect_payload(id, len, Place::Result(result, last), false);
        }
        result.write(0, take(bytes, len));
        self.ack_arrived(id, 1, None)
    }

    #[inline]
    pub fn ack_arrived(
        &mut self,
        id: LinkId,
        count: usize,
        error: Option<Errno>,
    ) -> Result<(), Violation> {
        for _ in 0..count {
            let oldest = self.station.links[id].awaiting.pop_front();
            let outcome = error.map_or(Ok(()), |errno| Err(refusal(errno)));
            self.finish_awaited(id, oldest.ok_or("an answer to no request")?, outcome);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn finish_awaited(&mut self, id: LinkId, awaited: Awaited, outcome: Result<()>) {
        match awaited {
            Awaited::Request(slot) => self.finish_request(slot, outcome),
            Awaited::Plain { report, len, .. } => {
                let link = &mut self.station.links[id];
                link.requests -= 1;
                link.unanswered -= 1;
                report.finish(self.resources, len, outcome);
            }
        }
    }
}

#[cold]
pub fn refusal(errno: Errno) -> Error {
    errno.because(match errno {
        Errno::EKEYREJECTED => "the peer has no region with that key",
        Errno::EACCES => "the access is outside the region's bounds or rights",
        Errno::EADDRNOTAVAIL => "the peer has no such receive context",
        Errno::EOVERRUN => "the peer has too many unread completions for more immediate data",
        Errno::EIO => "the peer could not reach its device memory",
        Errno::EINVAL => "an element straddles two segments of the target",
        _ => "the peer refused the operation",
    })
}
