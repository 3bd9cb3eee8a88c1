//! The sender's side of a long message: its announcement, and the receiver's verdict.
//!
//! The link would be idle for the round trip between those two. So the start of the payload, the
//! *lead*, goes with the announcement. A receiver with no place for it drops it, and then gets no
//! more leads until it has had a receive ready again.

use weft_api::Errno;

use crate::LinkId;
use crate::answers::refusal;
use crate::link::{Link, Phase};
use crate::outbound::Stage;
use crate::port::Scope;
use crate::wire::{Frame, Violation};

/// A lead leaves this much of the eager limit, so that its head does not cost a packet.
const HEADROOM: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Fetch { delivery: u32, len: usize, ready: bool },
    Done(Option<Errno>),
}

impl Link {
    /// The lead for a message of that length. A link that has other work needs none.
    pub fn lead_for(&self, len: usize, eager_limit: usize) -> usize {
        let is_idle = self.phase == Phase::Idle && self.undecided == 0;
        if len > eager_limit && self.peer_was_ready && is_idle { eager_limit - HEADROOM } else { 0 }
    }
}

impl Scope<'_> {
    /// Notes that the peer has spoken of an announcement, perhaps while its lead is being written.
    fn hear_of(&mut self, id: LinkId, slot: u32) -> Option<&mut Stage> {
        let link = &mut self.station.links[id];
        let request =
            self.station.requests.get_mut(slot as usize).filter(|request| request.link == id)?;
        let is_known = request.awaits_fetch()
            || request.stage == Stage::Announcing && link.writing == Some(slot);
        link.undecided -= usize::from(request.stage == Stage::Announced);
        is_known.then_some(&mut request.stage)
    }

    pub fn unmatched_arrived(&mut self, id: LinkId, slot: u32) -> Result<(), Violation> {
        let stage = self.hear_of(id, slot).filter(|stage| **stage != Stage::Unmatched);
        *stage.ok_or("word of something that was not announced")? = Stage::Unmatched;
        self.station.links[id].peer_was_ready = false;
        Ok(())
    }

    pub fn verdict_arrived(
        &mut self,
        id: LinkId,
        slot: u32,
        verdict: Verdict,
    ) -> Result<(), Violation> {
        if let Verdict::Fetch { len, .. } = verdict
            && self.station.requests.get(slot as usize).is_some_and(|request| len > request.len)
        {
            return Err("a fetch of more than was announced");
        }
        *self.hear_of(id, slot).ok_or("a fetch of something that was not announced")? =
            Stage::Decided(verdict);
        if self.station.links[id].writing != Some(slot) {
            self.carry_out(slot, verdict);
        }
        Ok(())
    }

    /// Acts on a verdict, once the whole announcement is written.
    pub fn carry_out(&mut self, slot: u32, verdict: Verdict) {
        let (delivery, len, ready) = match verdict {
            Verdict::Fetch { delivery, len, ready } => (delivery, len, ready),
            Verdict::Done(error) => {
                return self
                    .finish_request(slot, error.map_or(Ok(()), |errno| Err(refusal(errno))));
            }
        };
        let request = &mut self.station.requests[slot as usize];
        let kept = if ready { request.payload_len.min(len) } else { 0 };
        let (id, len) = (request.link, len - kept);
        request.payload = request.payload.slice(kept, len);
        request.head = Frame::Data { delivery, len, ack: request.answered }.encode();
        request.head.pad_for(request.payload.address(), len);
        (request.payload_len, request.written, request.stage) = (len, 0, Stage::Fetched);
        let link = &mut self.station.links[id];
        link.peer_was_ready = ready;
        link.fetched.push_back(slot);
        self.station.mark_busy(id);
    }
}
