//! Bringing messages and receives together, whichever comes first, and completing the receive.

use std::time::Instant;

use weft_api::{Completion, Errno, Error, Failure, Flags, PeerId, Result};
use weft_domain::{IdMap, Resources};
use weft_transport::{LinkId, Ticket};

use super::delivery::{LongReceive, Purpose};
use super::posted::Assignment;
use super::staging::{Fate, Review, Stage};
use super::{
    Content, Delivery, Label, Origin, Pause, Receive, Rendezvous, RxContext, Unexpected,
    UnexpectedBudget, entry_for,
};
use crate::completion::{EndpointId, NO_SOURCE, RxBinding, RxBindings};
use crate::link::{Credits, Links, Serial};
use crate::memory::{Pool, take};
use crate::wire::{Envelope, Frame, Violation};

/// Matches for one endpoint. It has no state of its own, and borrows the owners that take part.
pub struct Matcher<'a> {
    pub endpoint: EndpointId,
    pub rx: &'a RxBindings,
    pub links: &'a mut Links,
    pub budget: &'a mut UnexpectedBudget,
    pub rendezvous: &'a mut Rendezvous,
    pub pause: &'a mut Pause,
    pub contexts: &'a mut IdMap<RxContext>,
    pub pool: &'a mut Pool,
    pub resources: &'a mut Resources,
}

/// Where the payload of a message goes, if it did not come whole with its head.
pub enum Incoming {
    /// A matched receive.
    Receive(Delivery),
    /// The streamed receive with this number, for its lead or a piece that is not the last.
    Part(u32),
    /// A message that had no receive when it began to arrive.
    Unexpected(Envelope, Vec<u8>),
    /// Nowhere, since the endpoint has no such context, or it is a lead with no place.
    Skipped,
}

impl Matcher<'_> {
    /// The head of an eager message has arrived, and `bytes` follow. Takes its payload from them,
    /// or says where that goes.
    #[inline(always)]
    pub fn message_arrived(
        &mut self,
        id: LinkId,
        envelope: Envelope,
        bytes: &mut &[u8],
    ) -> Result<Option<Incoming>, Violation> {
        let cost = Credits::of(envelope.len);
        self.links[id].receiver.credits.admit(cost)?;
        let Some(&binding) = self.rx.get(envelope.context) else {
            self.links.owe(id, cost);
            return Ok(Some(Incoming::Skipped));
        };
        let whole = envelope.len <= bytes.len();
        match self.match_receive(id, binding, envelope, cost) {
            Some(delivery) if whole => {
                let stored = delivery.buffer.store(0, take(bytes, envelope.len));
                self.finish(delivery, stored);
            }
            Some(delivery) => return Ok(Some(Incoming::Receive(delivery))),
            None if whole => {
                let payload = self.pool.copy(take(bytes, envelope.len));
                self.keep(id, binding, envelope, Content::Payload(payload));
            }
            None => {
                self.pause.note_unexpected(binding.reporter.queue);
                return Ok(Some(Incoming::Unexpected(envelope, self.pool.take(envelope.len))));
            }
        }
        Ok(None)
    }

    /// The receive of a message that had none when it began to arrive, if one has come meanwhile.
    pub fn match_late(&mut self, id: LinkId, envelope: Envelope) -> Option<Delivery> {
        self.match_receive(id, self.binding_of(&envelope), envelope, Credits::of(envelope.len))
    }

    /// The announcement of a long message has arrived. Says where its `lead` goes.
    pub fn announcement_arrived(
        &mut self,
        id: LinkId,
        (envelope, awaits_match): (Envelope, bool),
        (send, grant, lead): (u32, &[u8], usize),
    ) -> Result<Incoming, Violation> {
        self.links[id].receiver.credits.admit(Credits::ANNOUNCEMENT)?;
        let Some(&binding) = self.rx.get(envelope.context) else {
            self.links.owe(id, Credits::ANNOUNCEMENT);
            self.links.reply(id, Frame::Finish { send, error: Some(Errno::EADDRNOTAVAIL) });
            return Ok(Incoming::Skipped);
        };
        if lead > 0 {
            self.pause.note_lead();
        }
        let grant = self.pool.copy(grant);
        let Some(delivery) = self.match_receive(id, binding, envelope, Credits::ANNOUNCEMENT)
        else {
            self.links.reply(id, Frame::Unexpected { send });
            let slot = self.contexts[binding.rx].unexpected.next_slot();
            let may_stage = !awaits_match && envelope.context == 0;
            let arrival = may_stage.then(|| self.rendezvous.staging.add_candidate(slot));
            self.keep(id, binding, envelope, Content::Announcement { send, grant, arrival });
            return Ok(Incoming::Skipped);
        };
        let kept = delivery.buffer.is_host().then(|| delivery.buffer.len().min(lead));
        let streamed = self.receive_long(LongReceive { delivery, send, kept }, grant);
        Ok(streamed
            .and_then(|receive| kept.map(|_| receive))
            .map_or(Incoming::Skipped, Incoming::Part))
    }

    /// All of a payload has arrived; `stored` says whether it reached its buffer. Returns the
    /// answer, in case the sender wants one.
    #[inline(always)]
    pub fn payload_arrived(
        &mut self,
        id: LinkId,
        incoming: Incoming,
        stored: Result<()>,
    ) -> Result<(), Errno> {
        match incoming {
            Incoming::Receive(delivery) => self.finish(delivery, stored),
            Incoming::Part(receive) => {
                if stored.is_err() {
                    let delivery = self.rendezvous.delivery(receive).take();
                    self.finish(delivery, stored);
                }
            }
            Incoming::Unexpected(envelope, payload) => match self.match_late(id, envelope) {
                Some(delivery) => self.deliver(delivery, Content::Payload(payload)),
                None => {
                    self.keep(id, self.binding_of(&envelope), envelope, Content::Payload(payload))
                }
            },
            Incoming::Skipped => return Err(Errno::EADDRNOTAVAIL),
        }
        Ok(())
    }

    /// The context of a message that has been accepted.
    pub fn binding_of(&self, envelope: &Envelope) -> RxBinding {
        *self.rx.get(envelope.context).expect("a message is kept only for a context that exists")
    }

    /// Finds an arriving message's receive. If it has one, its `cost` goes back to the sender.
    #[inline(always)]
    fn match_receive(
        &mut self,
        id: LinkId,
        binding: RxBinding,
        envelope: Envelope,
        cost: Credits,
    ) -> Option<Delivery> {
        let label = Label { tag: envelope.tag, source: self.links[id].source() };
        let posted = &mut self.contexts[binding.rx].posted;
        loop {
            let slot = posted.first(envelope.tagged, label)?;
            if let Some(given) = posted.assign(self.resources, slot, envelope.len, binding.reporter)
            {
                self.links.owe(id, cost);
                let origin = Origin::new(self.endpoint, id, &self.links[id]);
                return Some(delivery(given, (binding, slot), envelope, origin));
            }
        }
    }

    /// Keeps an unexpected message. Over the budget, its sender does not get the credits back.
    fn keep(&mut self, id: LinkId, binding: RxBinding, envelope: Envelope, content: Content) {
        self.pause.note_unexpected(binding.reporter.queue);
        let origin = Origin::new(self.endpoint, id, &self.links[id]);
        let message = Unexpected { envelope, origin, content };
        let mut cost = message.cost();
        let withheld = self.budget.add(cost);
        cost.subtract(withheld);
        let credits = &mut self.links[id].receiver.credits;
        credits.withhold(withheld);
        // The sender must hear of it, and should not stop early for credits that we owe.
        if credits.owe(cost) || withheld != Credits::default() {
            self.links.repay(id);
        }
        self.contexts[binding.rx].unexpected.push(message);
    }

    /// Settles the accounts of a message that has left the unexpected queue.
    #[inline]
    pub fn release(&mut self, message: &Unexpected) {
        self.budget.subtract(message.cost());
        if let Some(id) = message.origin.live_link(self.links)
            && self.links[id].receiver.credits.release(message.cost())
        {
            self.links.repay(id);
        }
    }

    /// Gives the posted receive in slot `receive` the message that `take` takes out of the
    /// unexpected queue, unless a multi-receive buffer turns out to have too little room left.
    pub fn consume(
        &mut self,
        envelope: Envelope,
        receive: u32,
        take: impl FnOnce(&mut RxContext) -> Unexpected,
    ) {
        let binding = self.binding_of(&envelope);
        let context = &mut self.contexts[binding.rx];
        let given = context.posted.assign(self.resources, receive, envelope.len, binding.reporter);
        let Some(given) = given else { return };
        let message = take(context);
        self.release(&message);
        self.deliver(
            delivery(given, (binding, receive), envelope, message.origin),
            message.content,
        );
    }

    /// Drops a message that has left the unexpected queue.
    #[inline(always)]
    pub fn discard(&mut self, message: Unexpected) {
        self.release(&message);
        match (message.content, message.origin.live_link(self.links)) {
            (Content::Payload(payload), _) => self.pool.give(payload),
            (Content::Announcement { send, .. }, Some(id)) => {
                self.links.reply(id, Frame::Finish { send, error: None })
            }
            (Content::Announcement { .. }, None) => {}
            (Content::Staged(stage), _) => self.rendezvous.staging.settle(stage, Fate::Discarded),
        }
    }

    /// Answers a peek. The entry is the answer, so it is written even under selective completion.
    pub fn describe(&mut self, envelope: &Envelope, origin: &Origin, peek: &Receive) {
        let mut report = peek.report(self.binding_of(envelope).reporter);
        (report.writes_entry, report.counter) = (true, None);
        let entry = entry_for(&report, envelope, 0, envelope.len);
        report.succeed_with(self.resources, entry, self.name_of(origin));
    }

    /// Fills a receive from a message that was unexpected.
    fn deliver(&mut self, mut delivery: Delivery, content: Content) {
        match content {
            Content::Payload(payload) => {
                let stored = delivery.buffer.store(0, &payload);
                self.pool.give(payload);
                self.finish(delivery, stored);
            }
            Content::Announcement { send, grant, .. } => {
                self.receive_long(LongReceive { delivery, send, kept: None }, grant);
            }
            Content::Staged(stage) => {
                self.rendezvous.turns.begin(&mut delivery);
                self.rendezvous.staging.settle(stage, Fate::Matched(delivery));
            }
        }
    }

    /// Asks for the payloads of the announcements that have waited long, as far as there is room.
    pub fn stage_waiting(&mut self, now: Instant) {
        let Some(mut candidates) = self.rendezvous.staging.end_period(now) else { return };
        let mut lacks_room = false;
        candidates.retain(|&slot| {
            let review = self.try_stage(slot);
            if review == Review::Over {
                self.rendezvous.staging.unlist(slot);
            }
            lacks_room |= review == Review::NoRoom;
            review != Review::Over
        });
        self.rendezvous.staging.start_period(candidates, lacks_room, now);
    }

    fn try_stage(&mut self, slot: u32) -> Review {
        let (rx, most) = (self.rx.own().rx, self.budget.optional_bytes());
        let message = self.contexts[rx].unexpected.get_mut(slot);
        let Some(Unexpected { envelope, origin, content }) = message else { return Review::Over };
        let &mut Content::Announcement { send, arrival: Some(arrival), .. } = content else {
            return Review::Over;
        };
        if origin.endpoint != self.endpoint
            || !(1..=most).contains(&envelope.len)
            || origin.link_in(self.links).is_none_or(|link| !link.is_usable())
        {
            return Review::Over;
        } else if !self.rendezvous.staging.is_old(arrival) {
            return Review::Young;
        }
        let has_room = self.budget.held_bytes() + envelope.len <= most;
        let begin = || self.rendezvous.staging.begin(envelope.len, send, Fate::Waiting(rx, slot));
        let Some((stage, buffer)) = has_room.then(begin).flatten() else { return Review::NoRoom };
        *content = Content::Staged(stage);
        self.budget.add(staged_cost(envelope.len));
        let delivery =
            Delivery::unreported(buffer, *envelope, origin.clone(), Purpose::Stage(stage));
        // It is streamed, since a transport would have to register the memory to fetch into it.
        self.rendezvous.receive(self.links, LongReceive { delivery, send, kept: None }, Vec::new());
        Review::Over
    }

    /// A payload is whole in its stage, or its link has ended.
    fn stage_ended(&mut self, stage: u32, outcome: Result<()>) {
        let Stage { payload, send, fate } = self.rendezvous.staging.end(stage);
        if outcome.is_err() || !matches!(fate, Fate::Waiting(..)) {
            self.budget.subtract(staged_cost(payload.len()));
        }
        match (fate, outcome) {
            (Fate::Waiting(rx, slot), outcome) => {
                let message = self.contexts[rx].unexpected.get_mut(slot).expect("it is waiting");
                if outcome.is_err() {
                    // Its sender has had a verdict, and must get no second one.
                    message.origin.serial = Serial::NONE;
                }
                message.content = match outcome {
                    Ok(()) => Content::Payload(payload),
                    Err(_) => Content::Announcement { send, grant: Vec::new(), arrival: None },
                };
            }
            (Fate::Matched(delivery), Ok(())) => self.deliver(delivery, Content::Payload(payload)),
            (Fate::Matched(delivery), failure) => self.finish(delivery, failure),
            (Fate::Discarded, _) => {}
        }
    }

    /// Returns the receive's number if its payload will be streamed.
    fn receive_long(&mut self, mut receive: LongReceive, grant: Vec<u8>) -> Option<u32> {
        let outcome =
            match receive.delivery.origin.live_link(self.links) {
                Some(_) if receive.delivery.buffer.len() > 0 => {
                    self.rendezvous.turns.begin(&mut receive.delivery);
                    return self.rendezvous.receive(self.links, receive, grant);
                }
                Some(id) => {
                    self.links.reply(id, Frame::Finish { send: receive.send, error: None });
                    Ok(())
                }
                None => Err(Errno::ECONNRESET
                    .because("the sender went away before its message was matched")),
            };
        self.finish(receive.delivery, outcome);
        None
    }

    /// The transport says that a direct transfer has ended.
    pub fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        if let Some((delivery, outcome)) =
            self.rendezvous.fetched((self.links, id), ticket, outcome)
        {
            self.finish(delivery, outcome);
        }
    }

    /// Fails the receives that wait for a payload from a closed link, or else from any link of a
    /// transport that has been dropped.
    pub fn fail_long_receives(&mut self, link: Option<LinkId>, cause: &Error) {
        let deliveries = match link {
            Some(id) => self.rendezvous.take_receives(&mut self.links[id]),
            None => self.rendezvous.take_all_receives(),
        };
        deliveries.into_iter().for_each(|delivery| self.finish(delivery, Err(cause.clone())));
    }

    /// Gives the payloads that a link's peer has handed over to their announcements. The link has
    /// ended, or its peer has said goodbye.
    pub fn settle_handovers(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let (mut payloads, serial) = (link.receiver.take_handed_over(), link.serial());
        if payloads.is_empty() {
            return;
        }
        let has = |send, len| payloads.get(&send).is_some_and(|payload| payload.len() == len);
        for long in self.rendezvous.take_streamed(link, |it| has(it.send, it.delivery.envelope.len))
        {
            let payload = payloads.remove(&long.send).unwrap_or_default();
            self.deliver(long.delivery, Content::Payload(payload));
        }
        for binding in self.rx.all() {
            for message in self.contexts[binding.rx].unexpected.messages_mut() {
                if (message.origin.endpoint, message.origin.serial) == (self.endpoint, serial)
                    && let Content::Announcement { send, .. } = message.content
                    && let Some(payload) = payloads.remove(&send)
                    && payload.len() == message.envelope.len
                {
                    self.budget.subtract(message.cost());
                    message.content = Content::Payload(payload);
                    self.budget.add(message.cost());
                }
            }
        }
    }

    /// Ends a delivery.
    #[inline]
    pub fn finish(&mut self, delivery: Delivery, outcome: Result<()>) {
        match delivery.purpose {
            Purpose::Stage(stage) => self.stage_ended(stage, outcome),
            _ if self.rendezvous.turns.is_empty() => self.complete(delivery, outcome),
            _ => self.complete_in_turn(delivery, outcome),
        }
    }

    #[cold]
    fn complete_in_turn(&mut self, delivery: Delivery, outcome: Result<()>) {
        let link = delivery.origin.serial;
        let mut own = self.rendezvous.turns.end((delivery, outcome));
        while let Some((delivery, outcome)) =
            own.take().or_else(|| self.rendezvous.turns.next(link))
        {
            self.complete(delivery, outcome);
        }
    }

    fn complete(&mut self, delivery: Delivery, outcome: Result<()>) {
        let Delivery { buffer, envelope, origin, mut report, part_of, .. } = delivery;
        if part_of.is_some_and(|(rx, slot)| self.contexts[rx].posted.part_filled(slot)) {
            report.kind |= Flags::MULTI_RECV;
            report.writes_entry = true;
        }
        let entry = entry_for(&report, &envelope, buffer.address(), buffer.len());
        let source = self.present_source(&origin);
        let name = self.rx.name_of(self.resources, source);
        let failure = match outcome {
            Err(error) => Failure::new(Completion { len: 0, ..entry }, error),
            Ok(()) if envelope.len > buffer.len() => {
                let reason =
                    format!("a message of {} bytes met a buffer of {}", envelope.len, buffer.len());
                Failure::new(entry, Errno::ETRUNC.because(reason))
                    .with_overflow(envelope.len - buffer.len())
            }
            Ok(()) if source == NO_SOURCE && self.rx.reports_strangers() => {
                Failure::new(entry, Errno::EADDRNOTAVAIL).with_data(origin.address.to_vec())
            }
            Ok(()) => return report.succeed_with(self.resources, entry, name),
        };
        report.fail_with(self.resources, failure.with_source(name));
    }

    /// The sender's entry in the address vector, which may have changed since the message came.
    #[inline]
    fn present_source(&self, origin: &Origin) -> u32 {
        match origin.live_link(self.links) {
            Some(id) => self.links[id].source(),
            None => self.rx.source_of(self.resources, &origin.address),
        }
    }

    /// The name by which the application now knows a message's sender.
    #[inline(always)]
    pub fn name_of(&self, origin: &Origin) -> PeerId {
        self.rx.name_of(self.resources, self.present_source(origin))
    }
}

#[inline(always)]
fn delivery(
    Assignment { buffer, report, is_part }: Assignment,
    (binding, slot): (RxBinding, u32),
    envelope: Envelope,
    origin: Origin,
) -> Delivery {
    let part_of = is_part.then_some((binding.rx, slot));
    Delivery { buffer, envelope, origin, report, part_of, purpose: Purpose::Receive }
}

/// What a payload adds to the cost of its announcement.
fn staged_cost(len: usize) -> Credits {
    Credits { messages: 0, ..Credits::of(len) }
}
