//! Turning a send into a request: an eager message, or an announcement.

use weft_api::{Flags, Message, Result};
use weft_transport::{LinkId, Transport};

use super::Rendezvous;
use crate::completion::{Bindings, Report, TxId, message_kind};
use crate::limits::{ALWAYS_EAGER, INJECT, check_length};
use crate::link::{CreditStatus, Credits, Link, Needs, Request};
use crate::memory::{Buffer, Registrations};
use crate::wire::{Envelope, Frame};

/// Completion levels that need word from the peer.
pub const ACKNOWLEDGED: Flags =
    Flags::TRANSMIT_COMPLETE.union(Flags::DELIVERY_COMPLETE).union(Flags::COMMIT_COMPLETE);

/// That of a message for the peer's first context.
#[inline(always)]
pub fn envelope(len: usize, tag: u64, data: u64, flags: Flags) -> Envelope {
    let tagged = flags.contains(Flags::TAGGED);
    let data = flags.contains(Flags::REMOTE_CQ_DATA).then_some(data);
    Envelope { tagged, context: 0, len, tag: if tagged { tag } else { 0 }, data }
}

#[inline(always)]
pub fn send_report(bindings: &Bindings, message: &Message<'_>) -> Report {
    bindings.send.report(message.context, message_kind(message.flags) | Flags::SEND, message.flags)
}

/// A send that has been checked, and has no link yet.
pub struct Outgoing<'a> {
    message: &'a Message<'a>,
    /// It stands for the message's own buffers.
    payload: &'a Buffer,
    eager_limit: usize,
}

impl<'a> Outgoing<'a> {
    #[inline(always)]
    pub fn new(message: &'a Message<'a>, payload: &'a Buffer, eager_limit: usize) -> Result<Self> {
        check_length(payload.len(), message.flags)?;
        // The receiver's adapter then reads it once, instead of each side's copying it.
        let is_dear = !payload.is_host() && payload.is_copied_by_adapter();
        Ok(Self { message, payload, eager_limit: if is_dear { INJECT } else { eager_limit } })
    }

    fn wants_ack(&self) -> bool {
        self.message.flags.intersects(ACKNOWLEDGED) && !self.message.flags.contains(Flags::SILENT)
    }

    /// Whether it is eager, if there are credits for that.
    fn is_short(&self) -> bool {
        self.payload.len() <= self.eager_limit
            && !self.message.flags.contains(Flags::MATCH_COMPLETE)
    }

    /// What it would like of its link, and the least that will do.
    #[inline(always)]
    pub fn needs(&self) -> [Needs; 2] {
        let len = self.payload.len();
        let copy = self.message.flags.contains(Flags::INJECT) && len > ALWAYS_EAGER;
        let wanted = if self.is_short() { Credits::of(len) } else { Credits::ANNOUNCEMENT };
        let wanted = Needs { credits: wanted, answer: self.wants_ack(), copy, is_patient: false };
        let is_patient = !self.message.flags.contains(Flags::INJECT);
        [wanted, Needs { credits: Credits::ANNOUNCEMENT, is_patient, ..wanted }]
    }

    /// The request for a link that has room.
    #[inline(always)]
    pub fn into_request(
        self,
        bindings: &Bindings,
        (transport, id, link): (&mut dyn Transport, LinkId, &Link),
        (rendezvous, registrations): (&mut Rendezvous, &mut Registrations),
    ) -> Request {
        let (Message { tag, data, flags, .. }, len) = (*self.message, self.payload.len());
        let envelope = Envelope { context: bindings.context, ..envelope(len, tag, data, flags) };
        let (report, ack) = (send_report(bindings, self.message), self.wants_ack());
        let request = |head| Request::message(report, head, *self.payload, flags, ack);
        let eager = Frame::Message { envelope, ack };
        match self.is_short().then(|| link.sender.credit_status(Credits::of(len))) {
            Some(CreditStatus::AtHand) => request(eager.encode()),
            Some(CreditStatus::Later) => request(eager.encode()).unfunded(envelope),
            Some(CreditStatus::Withheld) | None => {
                let is_lasting = !flags.contains(Flags::INJECT)
                    && (bindings.send.tx == TxId::default() || transport.can_revoke(id));
                let payload = (self.payload, registrations, is_lasting);
                let message = (envelope, flags.contains(Flags::MATCH_COMPLETE));
                let (send, head, lead) =
                    rendezvous.announce((transport, id, link), message, payload, self.eager_limit);
                request(head).announcing(send, lead)
            }
        }
    }
}
