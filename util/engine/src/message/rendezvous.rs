//! The whole protocol of a long message, whose payload moves once a receive has matched.
//!
//! ```text
//! sender                                           receiver
//! Announcing ── ReadyToSend, grant or lead ──────> has a receive?
//! Announced                                        │ no
//! Unexpected <─ Unexpected ────────────────────────┤ (keeps it until one is posted, or stages it)
//!     │                                            │ yes
//!     │                                            ├─ with a grant: its transport fetches
//! completes <── Finish ────────────────────────────┤    completes
//!     │                                            │ without one, or if the fetch fails
//! cleared <──── ClearToSend ───────────────────────┘
//! completes ─── Data, in pieces ─────────────────> completes
//! ```
//!
//! `Finish` and `ClearToSend` are the two *verdicts*. `Finish` also ends a message that is
//! discarded, or of which no byte is wanted.
//!
//! An inject is announced when its receiver is full. A sender that parts cannot wait for the
//! verdict, so it sends the payload in a `Handover`, which the receiver keeps until the goodbye.
//!
//! The link would be idle for the round trip to the verdict. So where there is no grant the start
//! of the payload, the *lead*, follows the announcement, and the verdict may come while that is
//! being written. A receiver with no place for a lead drops it, and gets no more until it has had a
//! receive ready again.

use std::ops::Range;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use slab::Slab;
use weft_api::{Errno, Result};
use weft_domain::Resources;
use weft_transport::{GRANT_LIMIT, LinkId, Ticket, Transport};

use super::Incoming;
use super::delivery::{Delivery, LongReceive};
use super::staging::Staging;
use super::transfer::Transfers;
use super::turns::Turns;
use crate::link::{Kind, Link, Links, Request, Serial};
use crate::memory::{Buffer, Pool, Registrations};
use crate::wire::{Envelope, Frame, Head, Violation, refusal};

/// A lead leaves this much of the eager limit, so that its head does not cost a packet.
const HEADROOM: usize = 1 << 10;

/// One endpoint's long messages.
#[derive(Default)]
pub struct Rendezvous {
    /// Our sends from their posting to their verdict, by the number that the peer knows.
    sends: Slab<LongSend>,
    /// The receives that have sent `ClearToSend`, likewise. `transfers` holds those that fetch.
    receives: Slab<LongReceive>,
    pub transfers: Transfers,
    pub staging: Staging,
    pub turns: Turns,
}

struct LongSend {
    link: Serial,
    len: usize,
    exposed: Option<Ticket>,
    /// `None` until the announcement has left: the link's sender has the request until then.
    request: Option<Box<Request>>,
    heard: Heard,
    /// Where and when it was announced.
    announced: Option<(LinkId, Duration)>,
}

/// A clock that costs a few instructions, and is some milliseconds late.
fn coarse_time() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

/// What the peer has said of an announcement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Heard {
    Nothing,
    Unexpected,
    /// It came early, and waits for the end of the lead.
    Verdict(Verdict),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    ClearToSend { receive: u32, len: usize, kept_lead: bool },
    Finish(Option<Errno>),
}

/// The sender's side.
impl Rendezvous {
    /// Starts a long send. Returns its number, its head, and the length of its lead. Only a payload
    /// that is `lasting` can be exposed: it stays until it is revoked.
    pub(super) fn announce(
        &mut self,
        (transport, id, link): (&mut dyn Transport, LinkId, &Link),
        (envelope, awaits_match): (Envelope, bool),
        (payload, registrations, lasting): (&Buffer, &mut Registrations, bool),
        eager_limit: usize,
    ) -> (u32, Head, usize) {
        let mut room = [0; GRANT_LIMIT];
        let may_expose = lasting && link.is_usable() && payload.len() > 0;
        let exposed = may_expose
            .then(|| self.transfers.expose((transport, id), (payload, registrations), &mut room));
        let (ticket, grant) = exposed.flatten().unzip();
        // A lead may be dropped, and a copy from a device is too dear for that. A link that has
        // other work needs none.
        let leads = ticket.is_none()
            && payload.is_host()
            && payload.len() > eager_limit
            && link.is_idle()
            && link.sender.announcements.invites_lead();
        let lead = if leads { eager_limit - HEADROOM } else { 0 };
        let send = self.number(link, payload.len());
        self.sends[send as usize].exposed = ticket;
        let grant = grant.unwrap_or_default();
        (send, Frame::ReadyToSend { envelope, send, grant, lead, awaits_match }.encode(), lead)
    }

    /// Numbers a send of `len` bytes that is about to be announced.
    pub fn number(&mut self, link: &Link, len: usize) -> u32 {
        let link = link.serial();
        let send = LongSend {
            link,
            len,
            exposed: None,
            request: None,
            heard: Heard::Nothing,
            announced: None,
        };
        self.sends.insert(send) as u32
    }

    /// All of an announcement has left, with its lead.
    pub fn announced(
        &mut self,
        (links, id): (&mut Links, LinkId),
        (send, request): (u32, Box<Request>),
        pool: &mut Pool,
        resources: &mut Resources,
    ) {
        let long = &mut self.sends[send as usize];
        links[id].sender.turns.announced(&request);
        assert!(long.request.replace(request).is_none());
        long.announced = Some((id, coarse_time()));
        links[id].sender.announcements.sent(long.heard != Heard::Nothing);
        if let Heard::Verdict(verdict) = long.heard {
            self.carry_out((links, id), send, verdict, pool, resources);
        }
    }

    /// Records what the peer says of an announcement, which it must have seen the start of.
    fn hear(&mut self, link: &mut Link, send: u32, news: Heard) -> Option<&LongSend> {
        let long = self.sends.get_mut(send as usize).filter(|long| long.link == link.serial())?;
        let has_seen = long.request.is_some() || link.sender.is_announcing(send);
        // An absent peer says `Unexpected` before it has looked, and perhaps again when it has.
        if !has_seen || matches!(long.heard, Heard::Verdict(_)) {
            return None;
        }
        if std::mem::replace(&mut long.heard, news) == Heard::Nothing && long.request.is_some() {
            link.sender.announcements.decided();
        }
        Some(long)
    }

    pub fn unexpected_arrived(&mut self, link: &mut Link, send: u32) -> Result<(), Violation> {
        self.hear(link, send, Heard::Unexpected)
            .ok_or("word of something that was not announced")?;
        link.sender.announcements.set_peer_ready(false);
        Ok(())
    }

    pub fn verdict_arrived(
        &mut self,
        (links, id): (&mut Links, LinkId),
        (send, verdict): (u32, Verdict),
        pool: &mut Pool,
        resources: &mut Resources,
    ) -> Result<(), Violation> {
        if let Verdict::ClearToSend { len, .. } = verdict
            && self.sends.get(send as usize).is_some_and(|long| len > long.len)
        {
            return Err("a request for more than was announced");
        }
        let long = self.hear(&mut links[id], send, Heard::Verdict(verdict));
        if long.ok_or("a verdict on something that was not announced")?.request.is_some() {
            self.carry_out((links, id), send, verdict, pool, resources);
        }
        Ok(())
    }

    fn carry_out(
        &mut self,
        (links, id): (&mut Links, LinkId),
        send: u32,
        verdict: Verdict,
        pool: &mut Pool,
        resources: &mut Resources,
    ) {
        let mut request = self.end_send(send).expect("the announcement has left");
        links[id].sender.announcements.ended();
        match verdict {
            Verdict::ClearToSend { receive, len, kept_lead } => {
                request.clear_to_send(receive, len, kept_lead);
                links[id].sender.announcements.set_peer_ready(kept_lead);
                links.send_data(id, request);
            }
            Verdict::Finish(error) => {
                links[id].sender.moved_directly += request.reported_len() as u64;
                let outcome = error.map_or(Ok(()), |errno| Err(refusal(errno)));
                links.finish((id, request), outcome, pool, resources);
            }
        }
    }

    fn end_send(&mut self, send: u32) -> Option<Box<Request>> {
        let LongSend { exposed, request, .. } = self.sends.remove(send as usize);
        exposed.into_iter().for_each(|ticket| self.transfers.revoke(ticket));
        request
    }

    /// A request is cancelled or fails before all of its frame has left.
    pub fn forget(&mut self, request: &Request) {
        if let Kind::ReadyToSend(send) = request.kind() {
            assert!(self.end_send(send).is_none());
        }
    }

    /// Takes out the sends of a closed link that wait for their verdict.
    #[expect(clippy::vec_box, reason = "requests always travel in their boxes")]
    pub fn take_announced(&mut self, link: &mut Link) -> Vec<Box<Request>> {
        if link.sender.announcements.outstanding() == 0 {
            return Vec::new();
        }
        self.take_sends(link, |_| true)
    }

    /// Queues the payloads of a parting link's announced injects.
    pub fn hand_over(&mut self, links: &mut Links, id: LinkId) {
        let sender = &links[id].sender;
        if sender.announcements.outstanding() > 0 && sender.unsent_injects().0 > 0 {
            for mut request in self.take_sends(&mut links[id], Request::is_unsent_inject) {
                request.hand_over();
                links.send_data(id, request);
            }
        }
    }

    #[expect(clippy::vec_box, reason = "requests always travel in their boxes")]
    fn take_sends(&mut self, link: &mut Link, chosen: fn(&Request) -> bool) -> Vec<Box<Request>> {
        let waits = |long: &LongSend| {
            long.link == link.serial() && long.request.as_deref().is_some_and(chosen)
        };
        let sends = self.sends.iter().filter(|(_, long)| waits(long));
        let sends: Vec<_> = sends.map(|(send, long)| (send as u32, long.heard)).collect();
        let take = |(send, heard)| {
            if heard == Heard::Nothing {
                link.sender.announcements.decided();
            }
            link.sender.announcements.ended();
            self.end_send(send)
        };
        sends.into_iter().filter_map(take).collect()
    }

    /// The requests that wait for their verdict, each with its link.
    pub fn requests_mut(&mut self) -> impl Iterator<Item = (Serial, &mut Request)> {
        self.sends
            .iter_mut()
            .filter_map(|(_, long)| Some((long.link, long.request.as_deref_mut()?)))
    }

    /// One more than the highest number that a send may have.
    pub fn slots(&self) -> usize {
        if self.sends.is_empty() { 0 } else { self.sends.capacity() }
    }

    /// The sends with those numbers that wait for their verdict, each with its link and its age.
    pub fn waiting(
        &self,
        slots: Range<usize>,
    ) -> impl Iterator<Item = (LinkId, Envelope, Duration)> {
        let now = coarse_time();
        slots.filter_map(move |slot| {
            let long = self.sends.get(slot)?;
            let (link, since) = long.announced?;
            Some((link, long.request.as_ref()?.announced()?, now.saturating_sub(since)))
        })
    }

    /// Withdraws a send's payload from direct transfers, so that its peer asks for the stream.
    pub fn conceal(&mut self, send: u32) {
        let exposed = self.sends[send as usize].exposed.take();
        exposed.into_iter().for_each(|ticket| self.transfers.revoke(ticket));
    }

    /// Whether something that the application takes as sent waits for a verdict.
    pub fn holds_inject(&self) -> bool {
        let mut requests = self.sends.iter().filter_map(|(_, long)| long.request.as_ref());
        requests.any(|request| request.is_unsent_inject())
    }
}

/// The receiver's side.
impl Rendezvous {
    /// Sets out to get the payload of a message whose link lives. Returns the receive's number if
    /// the payload will be streamed.
    pub(super) fn receive(
        &mut self,
        links: &mut Links,
        receive: LongReceive,
        grant: Vec<u8>,
    ) -> Option<u32> {
        let receive = match grant.is_empty() {
            true => receive,
            false => self.transfers.fetch(receive, grant)?,
        };
        Some(clear_to_send(&mut self.receives, links, receive))
    }

    /// The delivery of a streamed message, for any part of it but the last.
    pub fn delivery(&mut self, receive: u32) -> &mut Delivery {
        &mut self.receives[receive as usize].delivery
    }

    /// The receives that wait for their payloads.
    pub fn deliveries(&self) -> impl Iterator<Item = &Delivery> {
        let streamed = self.receives.iter().map(|(_, receive)| receive);
        let receives = streamed.chain(self.transfers.receives());
        receives.map(|receive| &receive.delivery).chain(self.staging.deliveries())
    }

    /// The head of a piece of `len` bytes has arrived. Says where it goes, and at which offset.
    pub fn data_arrived(
        &mut self,
        link: &mut Link,
        receive: u32,
        len: usize,
    ) -> Result<(Incoming, usize), Violation> {
        let is_asked_for = |LongReceive { delivery, kept, .. }: &&mut LongReceive| {
            delivery.origin.serial == link.serial()
                && len <= delivery.buffer.len() - kept.unwrap_or(0)
        };
        let long = self.receives.get_mut(receive as usize).filter(is_asked_for);
        let long = long.ok_or("a payload that was not asked for")?;
        let start = long.kept.unwrap_or(0);
        if start + len < long.delivery.buffer.len() {
            long.kept = Some(start + len);
            return Ok((Incoming::Part(receive), start));
        }
        link.receiver.note_long_receive_ended();
        Ok((Incoming::Receive(self.receives.remove(receive as usize).delivery), start))
    }

    /// Starts the fetches and makes the revocations that are due.
    pub fn call_transport(
        &mut self,
        transport: &mut dyn Transport,
        links: &mut Links,
        memory: (&mut Registrations, &mut Pool),
    ) {
        self.transfers.call_transport(transport, links, memory, |links, receive| {
            clear_to_send(&mut self.receives, links, receive);
        });
    }

    /// The transport says that a fetch has ended. Returns a delivery that is over, and its outcome.
    pub(super) fn fetched(
        &mut self,
        (links, id): (&mut Links, LinkId),
        ticket: Ticket,
        outcome: Result<()>,
    ) -> Option<(Delivery, Result<()>)> {
        let receive = self.transfers.end_fetch(id, ticket)?;
        if receive.delivery.origin.link_in(links).is_none() {
            return Some((receive.delivery, outcome));
        }
        if let Err(error) = outcome {
            tracing::debug!("streaming a payload that could not be fetched: {error}");
            clear_to_send(&mut self.receives, links, receive);
            return None;
        }
        links.reply(id, Frame::Finish { send: receive.send, error: None });
        Some((receive.delivery, Ok(())))
    }

    /// Takes out the receives of a closed link. One that the transport is filling stays.
    pub(super) fn take_receives(&mut self, link: &mut Link) -> Vec<Delivery> {
        let mut taken = self.transfers.take_unstarted(link.serial());
        taken.extend(self.take_streamed(link, |_| true));
        taken.into_iter().map(|receive| receive.delivery).collect()
    }

    /// Takes out the chosen ones of the receives that wait for a link's `Data`.
    pub(super) fn take_streamed(
        &mut self,
        link: &mut Link,
        chosen: impl Fn(&LongReceive) -> bool,
    ) -> Vec<LongReceive> {
        if link.receiver.long_receives() == 0 {
            return Vec::new();
        }
        let of_link = |receive: &LongReceive| receive.delivery.origin.serial == link.serial();
        let slots = self.receives.iter().filter(|(_, receive)| of_link(receive) && chosen(receive));
        let slots: Vec<usize> = slots.map(|(slot, _)| slot).collect();
        slots.iter().for_each(|_| link.receiver.note_long_receive_ended());
        slots.into_iter().map(|slot| self.receives.remove(slot)).collect()
    }

    /// Takes out all receives. The transport has been dropped.
    pub(super) fn take_all_receives(&mut self) -> Vec<Delivery> {
        let receives = self.transfers.take_all().chain(self.receives.drain());
        receives.map(|receive| receive.delivery).collect()
    }

    /// [Disowns](Delivery::disown) the application's receives. Returns the links whose transport is still
    /// filling some of them.
    pub fn disown_receives(&mut self) -> Vec<LinkId> {
        self.receives.iter_mut().for_each(|(_, receive)| _ = receive.delivery.disown());
        self.staging.disown_receives();
        self.turns.disown_receives();
        self.transfers.disown_receives()
    }

    /// Whether any receive waits for its payload.
    pub fn is_receiving(&self) -> bool {
        !self.receives.is_empty() || self.transfers.is_fetching()
    }
}

/// Asks the sender to stream a payload, and returns the receive's number.
fn clear_to_send(receives: &mut Slab<LongReceive>, links: &mut Links, long: LongReceive) -> u32 {
    let (id, receive) = (long.delivery.origin.link, receives.vacant_key() as u32);
    let (send, len, kept_lead) = (long.send, long.delivery.buffer.len(), long.kept.is_some());
    receives.insert(long);
    links[id].receiver.note_long_receive();
    links.reply(id, Frame::ClearToSend { send, receive, len, kept_lead });
    receive
}
