//! A message's way into its receive: matching on arrival, waiting, and rendezvous.

use weft_api::{Caps, Completion, Errno, Error, Failure, Flags, PeerId, Result};
use weft_domain::{Resources, TableId};

use crate::LinkId;
use crate::credit::Amount;
use crate::inbound::{Place, take};
use crate::inbox::{InboxId, Origin, Unmatched};
use crate::link::Phase;
use crate::matching::{Label, NO_SOURCE};
use crate::memory::Buffer;
use crate::port::{Errand, Receiver, Scope};
use crate::report::Report;
use crate::wire::{Envelope, Frame, Violation};

/// A message that has its receive.
pub struct Delivery {
    /// The part of the receive's buffer that the message fills.
    pub buffer: Buffer,
    pub envelope: Envelope,
    pub origin: Origin,
    pub report: Report,
    /// The multi-receive buffer that it is a part of.
    pub part_of: Option<(InboxId, u32)>,
    pub rendezvous: Rendezvous,
}

/// How an announced payload is getting here.
#[derive(Default)]
pub struct Rendezvous {
    /// The sender's number for the message.
    pub send: u32,
    /// What a direct transfer needs, until it starts.
    pub grant: Vec<u8>,
    /// How much of the lead it has kept, if the receive was ready for one.
    pub kept: Option<usize>,
    /// Whether the sender was asked to stream it.
    pub streamed: bool,
}

#[inline(always)]
pub fn entry_for(report: &Report, envelope: &Envelope, buffer: usize, len: usize) -> Completion {
    let flags =
        report.kind | if envelope.data.is_some() { Flags::REMOTE_CQ_DATA } else { Flags::empty() };
    Completion {
        context: report.context,
        flags,
        len,
        buffer,
        data: envelope.data.unwrap_or(0),
        tag: envelope.tag,
    }
}

impl Scope<'_> {
    /// The head of an eager message has arrived, and the short way did not take it; `bytes` follow.
    #[inline(always)]
    pub fn message_arrived(
        &mut self,
        id: LinkId,
        envelope: Envelope,
        ack: bool,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let station = &mut *self.station;
        let source = station.links[id].source;
        if !ack
            && envelope.len <= bytes.len()
            && !station.caps.contains(Caps::SOURCE_ERR)
            && let Some(receiver) = station.receivers.get(usize::from(envelope.context))
            && let inbox = &mut self.common.inboxes[receiver.inbox]
            && let posted = &mut inbox.posted[usize::from(envelope.tagged)]
            && let Some(slot) = posted.first(Label { tag: envelope.tag, source })
            && let receive = &inbox.receives[slot as usize]
            && envelope.len <= receive.buffer.len()
            && !receive.flags.contains(Flags::MULTI_RECV)
            && receive.buffer.is_host()
        {
            receive.buffer.write(0, take(bytes, envelope.len));
            let report = receive.report(receiver.reporter);
            let entry = entry_for(&report, &envelope, receive.buffer.address(), envelope.len);
            posted.remove(slot);
            inbox.receives.remove(slot as usize);
            let source = self.reported_source(source);
            report.succeed_with(self.resources, entry, source);
            self.owe(id, Amount::of(envelope.len));
            return Ok(());
        }
        self.place_message(id, envelope, ack, bytes)
    }

    #[inline(never)]
    fn place_message(
        &mut self,
        id: LinkId,
        envelope: Envelope,
        ack: bool,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let cost = Amount::of(envelope.len);
        self.station.links[id].debt.admit(cost)?;
        let Some(&receiver) = self.station.receiver(envelope.context) else {
            self.owe(id, cost);
            return self.expect_payload(
                id,
                envelope.len,
                Place::Nowhere(Errno::EADDRNOTAVAIL),
                ack,
            );
        };
        let origin = self.origin(id);
        let whole = envelope.len <= bytes.len();
        match self.match_receive(receiver, envelope, origin) {
            Ok(delivery) => {
                self.owe(id, cost);
                if !whole {
                    return self.expect_payload(id, envelope.len, Place::Receive(delivery), ack);
                }
                let stored = delivery.buffer.store(0, take(bytes, envelope.len));
                self.finish_delivery(delivery, stored);
            }
            Err(origin) if whole => {
                let bytes = self.common.pool.copy(take(bytes, envelope.len));
                self.keep(receiver, envelope, origin, None, bytes);
            }
            Err(_) => {
                let staged = self.common.pool.take(envelope.len);
                return self.expect_payload(
                    id,
                    envelope.len,
                    Place::Unmatched(envelope, staged),
                    ack,
                );
            }
        }
        if ack {
            self.answer(id, Ok(()));
        }
        Ok(())
    }

    /// A message that began to arrive unmatched is whole. Its receive may have come meanwhile.
    pub fn staged_message_arrived(&mut self, id: LinkId, envelope: Envelope, bytes: Vec<u8>) {
        let Some(&receiver) = self.station.receiver(envelope.context) else { return };
        match self.match_receive(receiver, envelope, self.origin(id)) {
            Ok(delivery) => {
                self.owe(id, Amount::of(envelope.len));
                self.deliver(delivery, None, bytes);
            }
            Err(origin) => self.keep(receiver, envelope, origin, None, bytes),
        }
    }

    pub fn announcement_arrived(
        &mut self,
        id: LinkId,
        envelope: Envelope,
        send: u32,
        grant: &[u8],
        lead: usize,
    ) -> Result<(), Violation> {
        self.station.links[id].debt.admit(Amount::ANNOUNCEMENT)?;
        let Some(&receiver) = self.station.receiver(envelope.context) else {
            self.owe(id, Amount::ANNOUNCEMENT);
            self.reply(id, Frame::Done { send, error: Some(Errno::EADDRNOTAVAIL) });
            return self.expect_payload(id, lead, Place::Lead(Buffer::default()), false);
        };
        let grant = self.common.pool.copy(grant);
        let mut place = Buffer::default();
        match self.match_receive(receiver, envelope, self.origin(id)) {
            Ok(mut delivery) => {
                self.owe(id, Amount::ANNOUNCEMENT);
                if delivery.buffer.is_host() {
                    place = delivery.buffer.slice(0, lead);
                    delivery.rendezvous.kept = Some(place.len());
                }
                self.deliver(delivery, Some(send), grant);
            }
            Err(origin) => {
                self.reply(id, Frame::Unmatched { send });
                self.keep(receiver, envelope, origin, Some(send), grant);
            }
        }
        self.station.pause.verdict_due |= lead > 0;
        self.expect_payload(id, lead, Place::Lead(place), false)
    }

    fn origin(&self, id: LinkId) -> Origin {
        let link = &self.station.links[id];
        Origin {
            port: self.station.id,
            link: id,
            serial: link.serial,
            address: link.address.clone(),
            source: link.source,
        }
    }

    /// The link that a message came on, unless it has closed.
    pub fn live_link(&self, origin: &Origin) -> Option<LinkId> {
        let link = self.station.links.get(origin.link)?;
        (link.serial == origin.serial && link.phase != Phase::Abandoned).then_some(origin.link)
    }

    /// Finds the message's receive, or hands the origin back.
    fn match_receive(
        &mut self,
        receiver: Receiver,
        envelope: Envelope,
        origin: Origin,
    ) -> Result<Delivery, Origin> {
        let label = Label { tag: envelope.tag, source: origin.source };
        self.common.inboxes[receiver.inbox].index_lines();
        while let Some(slot) =
            self.common.inboxes[receiver.inbox].posted[usize::from(envelope.tagged)].first(label)
        {
            if self.has_room(receiver, slot, envelope.len) {
                return Ok(self.assign(receiver, slot, envelope, origin));
            }
        }
        Err(origin)
    }

    /// Whether a receive takes a message. A partly used multi-receive buffer that would cut it
    /// short is released instead.
    pub fn has_room(&mut self, receiver: Receiver, slot: u32, len: usize) -> bool {
        let inbox = &mut self.common.inboxes[receiver.inbox];
        let receive = &inbox.receives[slot as usize];
        let fits = receive.used == 0 || len <= receive.buffer.len() - receive.used;
        if !fits {
            inbox.withdraw(self.resources, slot, receiver.reporter, None);
        }
        fits
    }

    /// Gives a posted receive, or the next part of it, to a message.
    pub fn assign(
        &mut self,
        receiver: Receiver,
        slot: u32,
        envelope: Envelope,
        origin: Origin,
    ) -> Delivery {
        let inbox = &mut self.common.inboxes[receiver.inbox];
        let receive = &mut inbox.receives[slot as usize];
        let buffer = receive.buffer.slice(receive.used, envelope.len);
        let report = receive.report(receiver.reporter);
        let mut part_of = None;
        if receive.flags.contains(Flags::MULTI_RECV) {
            part_of = Some((receiver.inbox, slot));
            receive.used += buffer.len();
            receive.filling += 1;
            if receive.buffer.len() - receive.used < inbox.min_multi_recv.max(1) {
                inbox.close(slot);
            }
        } else {
            inbox.close(slot);
            inbox.receives.remove(slot as usize);
        }
        Delivery { buffer, envelope, origin, report, part_of, rendezvous: Rendezvous::default() }
    }

    fn keep(
        &mut self,
        receiver: Receiver,
        envelope: Envelope,
        origin: Origin,
        announced: Option<u32>,
        bytes: Vec<u8>,
    ) {
        self.station.pause.kept = receiver.reporter.queue;
        let id = origin.link;
        let message = Unmatched { envelope, origin, announced, bytes };
        let mut cost = message.cost();
        let withheld = self.station.unmatched.add(cost);
        cost.subtract(withheld);
        self.station.links[id].debt.withhold(withheld);
        // The sender must hear of it, and should not stop early for credit that we owe.
        if self.station.links[id].debt.owe(cost) || withheld != Amount::default() {
            self.repay(id);
        }
        self.common.inboxes[receiver.inbox].keep(message);
    }

    /// Settles the accounts of a message that stops waiting.
    pub fn unkeep(&mut self, message: &Unmatched) {
        self.station.unmatched.subtract(message.cost());
        if let Some(id) = self.live_link(&message.origin)
            && self.station.links[id].debt.release(message.cost())
        {
            self.repay(id);
        }
    }

    #[inline(always)]
    fn owe(&mut self, id: LinkId, amount: Amount) {
        if self.station.links[id].debt.owe(amount) {
            self.repay(id);
        }
    }

    #[cold]
    pub fn repay(&mut self, id: LinkId) {
        let credit = self.station.links[id].debt.repay();
        self.reply(id, credit);
    }

    pub fn reply(&mut self, id: LinkId, frame: Frame<'_>) {
        self.station.links[id].replies.push(frame);
        self.station.mark_busy(id);
    }

    /// Fills a receive from a payload that we hold, or sets out to get an announced one.
    pub fn deliver(&mut self, mut delivery: Delivery, announced: Option<u32>, bytes: Vec<u8>) {
        let Some(send) = announced else {
            let stored = delivery.buffer.store(0, &bytes);
            self.common.pool.give(bytes);
            return self.finish_delivery(delivery, stored);
        };
        let Some(id) = self.live_link(&delivery.origin) else {
            let cause =
                Errno::ECONNRESET.because("the sender went away before its message was matched");
            return self.finish_delivery(delivery, Err(cause));
        };
        if delivery.buffer.len() == 0 {
            self.reply(id, Frame::Done { send, error: None });
            return self.finish_delivery(delivery, Ok(()));
        }
        let direct = !bytes.is_empty();
        (delivery.rendezvous.send, delivery.rendezvous.grant) = (send, bytes);
        let slot = self.station.deliveries.insert(delivery) as u32;
        self.station.links[id].deliveries += 1;
        if direct {
            self.station.errands.push(Errand::Fetch(slot));
        } else {
            self.ask_to_stream(slot);
        }
    }

    pub fn ask_to_stream(&mut self, slot: u32) {
        let delivery = &mut self.station.deliveries[slot as usize];
        delivery.rendezvous.streamed = true;
        let fetch = Frame::Fetch {
            send: delivery.rendezvous.send,
            delivery: slot,
            len: delivery.buffer.len(),
            ready: delivery.rendezvous.kept.is_some(),
        };
        let id = delivery.origin.link;
        self.reply(id, fetch);
    }

    pub fn take_delivery(&mut self, slot: u32) -> Delivery {
        let delivery = self.station.deliveries.remove(slot as usize);
        self.station.links[delivery.origin.link].deliveries -= 1;
        delivery
    }

    pub fn data_arrived(
        &mut self,
        id: LinkId,
        slot: u32,
        len: usize,
        ack: bool,
    ) -> Result<(), Violation> {
        let delivery = self.station.deliveries.get(slot as usize);
        if !delivery.is_some_and(|asked| {
            let missing = asked.buffer.len() - asked.rendezvous.kept.unwrap_or(0);
            asked.origin.link == id && asked.rendezvous.streamed && missing == len
        }) {
            return Err("a payload that was not asked for");
        }
        let delivery = self.take_delivery(slot);
        let whole = delivery.buffer.len();
        self.expect_payload(id, whole, Place::Receive(delivery), ack)?;
        // The lead is there already.
        self.advance_payload(id, whole - len)
    }

    pub fn fail_deliveries(&mut self, id: LinkId, cause: &Error) {
        if self.station.links[id].deliveries == 0 {
            return;
        }
        let station = &mut *self.station;
        let of_link = |slot: u32| station.deliveries[slot as usize].origin.link == id;
        station.errands.retain(|errand| !matches!(*errand, Errand::Fetch(slot) if of_link(slot)));
        let slots =
            station.deliveries.iter().map(|(slot, _)| slot as u32).filter(|&slot| of_link(slot));
        for slot in slots.collect::<Vec<_>>() {
            let delivery = self.take_delivery(slot);
            self.finish_delivery(delivery, Err(cause.clone()));
        }
    }

    pub fn finish_delivery(&mut self, delivery: Delivery, outcome: Result<()>) {
        let Delivery { buffer, envelope, origin, mut report, part_of, .. } = delivery;
        if let Some((inbox, slot)) = part_of {
            let receives = &mut self.common.inboxes[inbox].receives;
            let receive = &mut receives[slot as usize];
            receive.filling -= 1;
            if receive.filling == 0 && !receive.open {
                receives.remove(slot as usize);
                report.kind |= Flags::MULTI_RECV;
                report.writes_entry = true;
            }
        }
        let entry = entry_for(&report, &envelope, buffer.address(), buffer.len());
        let source = self.present_source(&origin);
        let unknown = source == NO_SOURCE
            && self.station.caps.contains(Caps::SOURCE_ERR)
            && !self.station.connected;
        let source = self.reported_source(source);
        let failure = match outcome {
            Err(error) => Failure::new(Completion { len: 0, ..entry }, error),
            Ok(()) if envelope.len > buffer.len() => {
                let reason =
                    format!("a message of {} bytes met a buffer of {}", envelope.len, buffer.len());
                Failure::new(entry, Errno::ETRUNC.because(reason))
                    .with_overflow(envelope.len - buffer.len())
            }
            Ok(()) if unknown => {
                Failure::new(entry, Errno::EADDRNOTAVAIL).with_data(origin.address.to_vec())
            }
            Ok(()) => return report.succeed_with(self.resources, entry, source),
        };
        report.fail_with(self.resources, failure.with_source(source));
    }

    /// The sender's entry in the address vector, which may have changed since the message came.
    pub fn present_source(&self, origin: &Origin) -> u32 {
        match (self.live_link(origin), self.station.table) {
            (Some(id), _) => self.station.links[id].source,
            (None, table) => table
                .and_then(|table| self.resources[table].find(&origin.address))
                .unwrap_or(NO_SOURCE),
        }
    }

    #[inline(always)]
    pub fn reported_source(&self, source: u32) -> PeerId {
        let table = self.station.table.filter(|_| self.station.caps.contains(Caps::SOURCE));
        source_in(self.resources, table, source)
    }
}

/// The name by which the application knows an entry of its address vector.
#[inline(always)]
pub fn source_in(resources: &Resources, table: Option<TableId>, source: u32) -> PeerId {
    match table {
        Some(table) if source != NO_SOURCE => resources[table].source(source),
        _ => PeerId::ANY,
    }
}
