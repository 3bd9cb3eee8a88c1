//! What the engine sees as a link: a stream each way, over whichever subflows there are.

use weft_api::{Errno, Error, Result};
use weft_connect::peer_left;
use weft_transport::{LinkId, Sink, Start, Ticket, Transfer, Written};

use super::body::Body;
use super::frame::{BODY_LIMIT, Control, Hello, SHORTEST_STRIPE, WINDOW, malformed};
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::owners::Owners;
use super::plane::{Kind, Transfers};
use super::rail_set::RailSet;
use super::reader::{Item, Piece};
use super::subflow::{Place, Subflow};
use super::subflows::Subflows;
use super::writer::{Data, HEAD_LIMIT};

/// So many bytes are acknowledged at once. Fewer wait for a tick, or for data to ride on.
const ACK_AFTER: u64 = WINDOW / 32;
/// Ticks for which a closed link lets its stripes go on. It is longer than a failover, since taking
/// them back ends their subflows, which may still hold the last bytes of the stream.
const LAST_TICKS: u8 = 20;

/// What the engine has been told.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Nothing,
    Opened,
    Closed,
}

pub struct StripedLink {
    id: LinkId,
    subflows: Subflows,
    outgoing: Outgoing,
    incoming: Incoming,
    transfers: Transfers,
    told: Told,
    /// The last ack that left.
    last_ack: u64,
    /// The offset up to which the engine knows our bytes to be confirmed.
    confirmed: u64,
    /// Whether only the peer's acks confirm bytes.
    is_parting: bool,
    peer_is_parting: bool,
    /// Why it ends for the engine. If the engine closed it, it stays until the peer has our bytes.
    cause: Option<Error>,
    /// What is left of [`LAST_TICKS`].
    last_ticks: u8,
    /// Where the peer's stream ends, once it has said so.
    peer_end: Option<u64>,
    /// Whether its subflows have been given up.
    is_over: bool,
    /// Whether the peer was offered a payload that only the end of a subflow keeps it from.
    has_lasting_offers: bool,
}

impl StripedLink {
    pub fn new(id: LinkId, subflows: Subflows, is_parting: bool) -> Self {
        Self {
            id,
            subflows,
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            transfers: Transfers::default(),
            told: Told::Nothing,
            last_ack: 0,
            confirmed: 0,
            is_parting,
            peer_is_parting: false,
            cause: None,
            last_ticks: LAST_TICKS,
            peer_end: None,
            has_lasting_offers: false,
            is_over: false,
        }
    }

    pub fn subflows(&self) -> &Subflows {
        &self.subflows
    }

    /// We have dialled its first subflow.
    pub fn dialled(&mut self, place: Place) {
        self.subflows.dialled(place);
    }

    /// A rail has opened a subflow that we dialled. Returns whether it is the first.
    pub fn opened(&mut self, place: Place, peer: &[u8]) -> bool {
        self.subflows.find(place).is_some_and(|index| self.subflows.opened(index, peer))
    }

    /// Tells the engine that the link is open, unless it knows.
    pub fn announce(&mut self, sink: &mut dyn Sink) {
        if self.told == Told::Nothing && self.cause.is_none() {
            self.told = Told::Opened;
            sink.opened(self.id, self.subflows.peer(), &[]);
            sink.unconfirmed(self.id, 0);
        }
    }

    /// Whether a caller's hello asks to join this link.
    pub fn is_joined_by(&self, hello: &Hello) -> bool {
        !self.is_over && self.subflows.token() == hello.joins && self.subflows.expects(hello)
    }

    /// Takes in a subflow that the peer has dialled.
    pub fn admit(&mut self, subflow: Subflow, hello: Hello, sink: &mut dyn Sink) {
        let index = self.subflows.admit(subflow, hello);
        self.brief(index, sink);
        // Until our hello has arrived, the peer knows no other way to us.
        self.subflows.get(index).probe(self.incoming.delivered());
    }

    /// Repeats on a new subflow what may have been lost with an old one.
    fn brief(&mut self, index: usize, sink: &mut dyn Sink) {
        self.announce(sink);
        if self.cause.is_some() {
            let bye = self.bye();
            self.subflows.get(index).queue(&bye);
        } else if self.is_parting {
            self.subflows.get(index).queue(&Control::Parting(self.incoming.delivered()));
        }
    }

    fn bye(&self) -> Control {
        Control::Bye { end: self.outgoing.end(), ack: self.incoming.delivered() }
    }

    /// Acts on the next bytes of a subflow.
    #[inline]
    pub fn receive(&mut self, place: Place, mut input: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let Some(index) = self.subflows.find(place) else { return Ok(()) };
        self.subflows.get(index).silence.heard();
        loop {
            let subflow = self.subflows.get(index);
            if subflow.is_leaving() {
                return Ok(());
            }
            match (subflow.reader.next(&mut input)?, subflow.is_greeted()) {
                (None, _) => return Ok(()),
                (Some(Item::Data(piece)), true) => self.on_data(index, piece, sink)?,
                (Some(Item::Control(control)), true) => self.on_control(index, control)?,
                (Some(Item::Control(control)), false) => self.on_greeting(index, control, sink)?,
                (Some(Item::Data(_)), false) => return Err(malformed()),
            }
        }
    }

    #[inline]
    fn on_data(&mut self, index: usize, piece: Piece<'_>, sink: &mut dyn Sink) -> Result<()> {
        self.subflows.get(index).owe_ack();
        self.outgoing.acknowledge(piece.ack)?;
        if self.cause.is_some() {
            return Ok(());
        }
        match self.incoming.accept(piece.offset, piece.bytes, |it| sink.receive(self.id, it)) {
            Err(cause) if cause.errno() == Errno::ENOMEM => {
                self.subflows.abandon(index, cause, self.incoming.delivered());
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn on_greeting(&mut self, index: usize, control: Control, sink: &mut dyn Sink) -> Result<()> {
        match control {
            Control::Hello(hello) if self.subflows.expects(&hello) => {
                self.subflows.greeted(index, hello);
                self.brief(index, sink);
            }
            Control::Unknown => self.subflows.disowned(index, self.incoming.delivered()),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn on_control(&mut self, index: usize, control: Control) -> Result<()> {
        let ours = self.incoming.delivered();
        let theirs = match control {
            Control::Ack(ack) => ack,
            Control::Probe(ack) => {
                self.subflows.get(index).queue(&Control::Answer(ours));
                ack
            }
            Control::Answer(ack) => {
                self.subflows.get(index).silence.answered();
                self.subflows.peer_lives();
                ack
            }
            Control::Parting(ack) => {
                self.peer_is_parting = true;
                self.subflows.get(index).owe_ack();
                ack
            }
            Control::Bye { end, ack } => {
                self.peer_end = Some(end);
                ack
            }
            Control::Leave(name) => {
                self.subflows.left(name, ours);
                if !self.subflows.has(name) {
                    self.subflows.get(index).queue(&Control::Gone(name));
                }
                return Ok(());
            }
            Control::Gone(name) => {
                self.transfers.clear_doubts(|other| other == name);
                return Ok(());
            }
            Control::Hello(_) | Control::Unknown | Control::Seek(_) => return Err(malformed()),
        };
        self.outgoing.acknowledge(theirs)
    }

    /// If a subflow is within a data frame whose turn it is: how many of its bytes are left.
    pub fn in_turn(&mut self, place: Place) -> Option<usize> {
        let index = self.subflows.find(place).filter(|_| self.cause.is_none())?;
        let (offset, left) = self.subflows.get(index).reader.within_data()?;
        (offset == self.incoming.delivered()).then_some(left)
    }

    /// That many of those bytes have been written to the engine's landing.
    pub fn landed(&mut self, place: Place, len: usize, sink: &mut dyn Sink) -> Result<()> {
        let fits = self.in_turn(place).is_some_and(|left| len <= left);
        let Some(index) = self.subflows.find(place).filter(|_| fits) else {
            return Err(Errno::EIO.because("a rail reported more bytes than its landing holds"));
        };
        let subflow = self.subflows.get(index);
        subflow.reader.skip(len);
        subflow.silence.heard();
        subflow.owe_ack();
        sink.landed(self.id, len);
        self.incoming.landed(len, |bytes| sink.receive(self.id, bytes));
        Ok(())
    }

    /// A rail has given its figure of unconfirmed bytes for a subflow.
    pub fn set_unconfirmed(&mut self, place: Place, len: usize) {
        if let Some(index) = self.subflows.find(place) {
            self.subflows.get(index).writer.set_unconfirmed(len);
        }
    }

    /// Whether the engine waits for bytes that a rail's word would confirm.
    pub fn awaits_rails(&self, sink: &mut dyn Sink) -> bool {
        self.told == Told::Opened && !self.is_parting && sink.awaits_confirmation(self.id)
    }

    /// A rail has ended a subflow.
    pub fn closed(&mut self, place: Place, cause: Error) {
        self.subflows.closed(place, cause, self.incoming.delivered());
        self.transfers.subflow_closed(place);
    }

    /// Has the other rails dialled, if that many bytes are worth it. Returns whether that is news.
    pub fn prepare_for(&mut self, len: usize) -> bool {
        len > SHORTEST_STRIPE && !self.is_over && self.subflows.want_all_rails()
    }

    /// # Safety
    /// As for [`Transfers::start`].
    #[expect(unsafe_code, reason = "it hands the application's memory on")]
    pub unsafe fn start(
        &mut self,
        rails: &mut RailSet,
        ticket: Ticket,
        transfer: Transfer<'_>,
    ) -> Start {
        // SAFETY: the caller's promise.
        unsafe { self.transfers.start((rails, &self.subflows), ticket, transfer) }
    }

    pub fn note_lasting_offer(&mut self) {
        self.has_lasting_offers = true;
    }

    /// A rail has reported the end of a direct transfer.
    pub fn stripe_began(&mut self, place: Place, ticket: Ticket) {
        self.transfers.stripe_began(place, ticket);
    }

    pub fn stripe_ended(&mut self, place: Place, ticket: (Kind, Ticket), outcome: Result<()>) {
        if let Some(index) = self.subflows.find(place).filter(|_| outcome.is_ok()) {
            self.subflows.get(index).silence.moved();
        }
        self.transfers.stripe_ended(place, ticket, outcome);
    }

    /// Takes as much as there is room for.
    #[inline]
    pub fn write(
        &mut self,
        rails: &mut RailSet,
        head: &[u8],
        body: impl Body,
        more: bool,
    ) -> Written {
        let is_open = self.cause.is_none() && self.peer_end.is_none();
        let Some(primary) = self.subflows.primary().filter(|_| is_open) else {
            return Written::default();
        };
        if head.len() > HEAD_LIMIT {
            let first = self.write(rails, &[], head, more);
            if first.taken < head.len() {
                return first;
            }
            let second = self.write(rails, &[], body, more);
            return Written { taken: first.taken + second.taken, held: first.held | second.held };
        }
        match body.len() {
            0 if head.is_empty() => Written::default(),
            ..=SHORTEST_STRIPE => self.write_frame(rails, primary, (head, body), more),
            _ => self.write_stripes(rails, head, body),
        }
    }

    /// Writes one data frame, or none of it.
    #[inline]
    fn write_frame(
        &mut self,
        rails: &mut RailSet,
        index: usize,
        (head, body): (&[u8], impl Body),
        more: bool,
    ) -> Written {
        if !self.outgoing.reserve(head.len() + body.len()) {
            return Written::default();
        }
        let data = Data { offset: self.outgoing.end(), ack: self.incoming.delivered(), head, body };
        let subflow = self.subflows.get(index);
        let written = subflow.write(&mut *rails.transports[subflow.rail()], data, more);
        if written.taken > 0 {
            self.outgoing.push(head, body);
            self.last_ack = data.ack;
        }
        written
    }

    fn write_stripes(
        &mut self,
        rails: &mut RailSet,
        mut head: &[u8],
        mut body: impl Body,
    ) -> Written {
        // The calls are made by the next flush or poll.
        let mut total = Written { taken: 0, held: self.subflows.want_all_rails() };
        let (count, mut refusals) = (self.subflows.usable_count(), 0);
        let stripe = body.len().div_ceil(count).clamp(SHORTEST_STRIPE, BODY_LIMIT - HEAD_LIMIT);
        while body.len() > 0 && refusals < count {
            let (index, (part, rest)) = (self.subflows.next_in_turn(), body.split(stripe));
            let written = self.write_frame(rails, index, (head, part), false);
            total = Written { taken: total.taken + written.taken, held: total.held | written.held };
            if written.taken == 0 {
                refusals += 1;
            } else {
                (head, body, refusals) = (&[], rest, 0);
            }
        }
        total
    }

    /// Sends again what may have been lost. Returns whether any of it has left.
    #[cold]
    fn resend(&mut self, rails: &mut RailSet) -> bool {
        let (start, ack, mut refusals) = (self.outgoing.next(), self.incoming.delivered(), 0);
        while refusals < self.subflows.usable_count()
            && let Some(body) = self.outgoing.unsent()
        {
            let index = self.subflows.next_in_turn();
            let subflow = self.subflows.get(index);
            let rail = &mut *rails.transports[subflow.rail()];
            let data = Data { offset: self.outgoing.next(), ack, head: &[], body };
            let written = subflow.write(rail, data, false);
            if written.held {
                rail.flush();
            }
            self.outgoing.resent(written.taken);
            refusals = if written.taken == 0 { refusals + 1 } else { 0 };
        }
        self.outgoing.next() > start
    }

    /// Whether it takes no more until the peer's acks have been read.
    pub fn lacks_window(&self) -> bool {
        self.cause.is_none() && !self.outgoing.has_window_for(BODY_LIMIT)
    }

    /// Whether frames wait for room on a rail.
    pub fn has_output(&self) -> bool {
        self.subflows.have_backlog() || self.must_resend() && self.subflows.usable_count() > 0
    }

    /// Whether some of our bytes are on no rail, and the peer wants them.
    pub fn must_resend(&self) -> bool {
        self.outgoing.next() < self.outgoing.end() && self.peer_end.is_none() && !self.is_over
    }

    /// From now on only the peer's acks confirm bytes, and each side sends them at once.
    pub fn part(&mut self) {
        // No offset is so high, so the next figure is reported.
        (self.is_parting, self.confirmed) = (true, u64::MAX);
        let parting = Control::Parting(self.incoming.delivered());
        self.subflows.established().for_each(|it| it.queue(&parting));
    }

    /// Ends it for the engine. What it has taken is still seen through.
    pub fn close(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.cause = Some(cause);
            self.incoming.discard();
            self.transfers.close();
            let bye = self.bye();
            self.subflows.established().for_each(|it| it.queue(&bye));
        }
    }

    /// Ends it now. What its rails have taken still leaves.
    pub fn abort(&mut self, cause: Error) {
        let bye = self.bye();
        self.subflows.established().for_each(|it| it.queue(&bye));
        self.subflows.leave_all();
        self.transfers.close();
        self.cause.get_or_insert(cause);
        self.is_over = true;
    }

    /// The same, but its rails discard what they have taken.
    pub fn evict(&mut self, cause: Error) {
        self.subflows.discard_on_leaving();
        self.close(cause.clone());
        self.abort(cause);
    }

    /// Returns whether further ticks are needed. Silence counts only if we `have_looked` for input.
    pub fn tick(&mut self, have_looked: bool) -> bool {
        self.subflows.lose_patience();
        if !have_looked {
            return true;
        }
        self.review_transfers();
        if self.cause.is_some() {
            // A cut must not keep our bye from the peer.
            self.subflows.established().for_each(|it| it.probe(self.incoming.delivered()));
        }
        let is_busy = self.subflows.tick(self.outgoing.acked(), self.incoming.delivered())
            || self.outgoing.acked() < self.outgoing.end()
            || !self.transfers.is_idle()
            || self.cause.is_some();
        let goes_on = is_busy && !self.is_over;
        self.acknowledge();
        if !goes_on {
            self.outgoing.shrink();
            self.incoming.shrink();
            self.transfers.shrink();
            self.subflows.established().for_each(|it| it.writer.shrink());
        }
        goes_on
    }

    /// Probes the subflows whose stripes stand still. A link that was closed takes them back.
    fn review_transfers(&mut self) {
        let ack = self.incoming.delivered();
        self.last_ticks = self.last_ticks.saturating_sub(self.cause.is_some().into());
        for place in self.transfers.tick() {
            let Some(index) = self.subflows.find(place) else { continue };
            if let Some(cause) = self.cause.as_ref().filter(|_| self.last_ticks == 0) {
                self.subflows.abandon(index, cause.clone(), ack);
            } else if !self.subflows.get(index).silence.has_moved() {
                self.subflows.get(index).probe(ack);
            }
        }
    }

    fn acknowledge(&mut self) {
        self.last_ack = self.incoming.delivered();
        self.subflows.established().for_each(|it| it.acknowledge(self.last_ack));
    }

    /// Does all that needs the rails. Returns whether the engine may have something to do.
    pub fn serve(&mut self, rails: &mut RailSet, owners: &mut Owners) -> bool {
        let (was_over, delivered) = (self.is_over, self.incoming.delivered());
        // A call that is closed before it opens has nothing to see through.
        let is_done = self.cause.is_some() && self.told == Told::Nothing
            || self.peer_end.is_some_and(|end| delivered >= end || self.cause.is_some());
        if let Some(cause) = is_done.then(peer_left).or_else(|| self.subflows.verdict(rails)) {
            self.abort(cause);
        }
        if self.subflows.take_loss() {
            self.outgoing.rewind();
        }
        if self.is_parting || self.peer_is_parting || delivered - self.last_ack >= ACK_AFTER {
            self.acknowledge();
        }
        self.transfers.serve(rails, &mut self.subflows);
        let has_sent = self.subflows.serve(self.id.0 as usize, rails, owners);
        let has_resent = self.must_resend() && self.resend(rails);
        has_sent || has_resent || self.transfers.has_ended() || self.is_over != was_over
    }

    /// Tells the engine of transfers, confirmations and the end. Returns whether it can be freed.
    pub fn report(&mut self, sink: &mut dyn Sink) -> bool {
        self.transfers.report(self.id, sink);
        let (acked, end) = (self.outgoing.acked(), self.outgoing.end());
        // The end gives the memory of transfers back, so it waits until no rail has any.
        let is_readable = self.has_lasting_offers && !self.subflows.is_empty();
        let may_end = self.told != Told::Closed && self.transfers.is_idle() && !is_readable;
        if let Some(cause) = self.cause.as_ref().filter(|_| may_end) {
            if self.told == Told::Opened {
                sink.unconfirmed(self.id, (end - acked) as usize);
            }
            sink.closed(self.id, cause.clone());
            self.told = Told::Closed;
        }
        let on_rails =
            self.subflows.established().filter_map(|it| it.writer.first_unconfirmed(acked));
        let on_rails = on_rails.fold(self.outgoing.next(), u64::min).max(self.confirmed);
        let confirmed = if self.is_parting { acked } else { on_rails.max(acked) };
        if self.told == Told::Opened && confirmed != self.confirmed {
            self.confirmed = confirmed;
            sink.unconfirmed(self.id, (end - confirmed) as usize);
        }
        self.is_over && self.subflows.is_empty()
    }
}
