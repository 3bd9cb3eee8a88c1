//! The beginnings and ends of links: calls, requests, connection events and their timers.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use weft_api::{Address, Errno, Error, Event, Handle, Info, Token};
use weft_connect::{PeerTimeout, Policy, Provider, Redial};
use weft_runtime::service::LINGER;
use weft_transport::{LinkId, Sink};
use zerocopy::IntoBytes;

use crate::connection::Connection;
use crate::link::{Link, Local, Stage, other_key};
use crate::transport::{Rxm, serve};

/// The most callers whose handshake is under way. Others are turned away, and try again.
const GUEST_LIMIT: usize = 256;
/// How long a caller has for its handshake.
const GUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds on the time between looks for a greeting, which wakes no absent application.
const SHORTEST_LOOK: Duration = Duration::from_micros(500);
const LONGEST_LOOK: Duration = Duration::from_millis(50);

pub struct Setup {
    /// The links that are not open, or no longer.
    changing: HashSet<LinkId>,
    guests: usize,
    attempts: usize,
    refusals: u64,
    next_tick: Option<Instant>,
    next_probe: Instant,
}

impl Setup {
    pub fn new(patience: PeerTimeout) -> Self {
        let next_probe = Instant::now() + patience.check_interval();
        Self {
            changing: HashSet::new(),
            guests: 0,
            attempts: 0,
            refusals: 0,
            next_tick: None,
            next_probe,
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.changing.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_tick
    }

    fn tick_by(&mut self, deadline: Option<Instant>) {
        self.next_tick = self.next_tick.into_iter().chain(deadline).min();
    }

    fn watch(&mut self, id: LinkId) {
        self.changing.insert(id);
        self.tick_by(Some(Instant::now() + SHORTEST_LOOK));
    }

    /// The low half names the link, the high half the attempt.
    fn token(&mut self, id: LinkId) -> Token {
        self.attempts += 1;
        Token(self.attempts << (usize::BITS / 2) | id.0 as usize)
    }
}

impl Rxm {
    fn name(&self, address: &[u8]) -> String {
        let socket = Address::parse_socket(address);
        socket.map_or_else(|| self.me.addressing.display(address), |socket| socket.to_string())
    }

    pub fn call(&mut self, peer: Address) -> LinkId {
        let policy = Policy { provider: Provider::Rxm, timeout: self.me.patience };
        let redial = Redial::new(policy, Instant::now());
        let id = LinkId(self.links.insert(Link::new(peer, Some(redial))) as u32);
        self.dial(id);
        id
    }

    fn dial(&mut self, id: LinkId) {
        self.setup.watch(id);
        let link = &mut self.links[id.0 as usize];
        link.token = self.setup.token(id);
        let mut info = self.me.lower.info.clone();
        info.dest_addr = Some(link.peer.clone());
        if let Err(error) = link.start(id, info, None, &self.me) {
            self.set_back(id, error);
        }
        self.list(id);
    }

    /// An attempt has failed, and its connection is gone.
    fn set_back(&mut self, id: LinkId, error: Error) {
        let link = &mut self.links[id.0 as usize];
        let Some(redial) = &mut link.redial else { return };
        link.stage = Stage::Connecting;
        let outcome = redial.set_back(error, Instant::now());
        self.setup.tick_by(redial.deadline());
        outcome.unwrap_or_else(|error| self.give_up(id, error));
    }

    fn give_up(&mut self, id: LinkId, error: Error) {
        tracing::warn!("cannot connect to {}: {error}", self.name(&self.links[id.0 as usize].peer));
        self.end(id, error);
    }

    fn end(&mut self, id: LinkId, cause: Error) {
        if let Some(link) = self.list(id) {
            link.fail(cause.clone());
            link.verdict.get_or_insert(cause);
        }
    }

    fn refuse(&mut self, from: &[u8], error: &Error) {
        self.setup.refusals += 1;
        // Whoever can reach the listener must not be able to fill the log.
        let count = self.setup.refusals;
        if count <= 4 || count.is_power_of_two() {
            tracing::warn!("refused {} (refusal {count}): {error}", self.name(from));
        }
    }

    fn answer(&mut self, info: Info, data: &[u8]) {
        let Some(Handle::Request(request)) = info.handle.clone() else { return };
        let from = info.dest_addr.clone().unwrap_or_default();
        let theirs = match self.me.read_terms(data) {
            Ok(theirs) => theirs,
            Err(error) => {
                self.refuse(&from, &error);
                // Our terms let the caller find the same fault. Dropping it rejects it otherwise.
                let _ = self
                    .me
                    .terms()
                    .map(|ours| self.me.lower.listener.reject(request, ours.as_bytes()));
                return;
            }
        };
        if self.setup.guests == GUEST_LIMIT {
            return;
        }
        let id = LinkId(self.links.vacant_key() as u32);
        let mut link = Link::new(from, None);
        link.token = self.setup.token(id);
        if let Err(error) = link.start(id, info, Some(theirs), &self.me) {
            return self.refuse(&link.peer, &error);
        }
        self.links.insert(link);
        self.setup.guests += 1;
        self.setup.watch(id);
        self.list(id);
    }

    fn with_link(&mut self, token: Token, action: impl FnOnce(&mut Link, &Local)) {
        let index = token.0 & ((1 << (usize::BITS / 2)) - 1);
        if let Some(link) = self.links.get_mut(index).filter(|link| link.token == token) {
            action(link, &self.me);
            self.list(LinkId(index as u32));
        }
    }

    pub fn read_events(&mut self) {
        loop {
            match self.me.lower.events.read(false) {
                Ok(None) => return,
                Ok(Some(Event::Request { info, data, .. })) => self.answer(*info, &data),
                Ok(Some(Event::Connected { source, data })) => {
                    self.with_link(source, |link, me| {
                        link.connected(&data, me).unwrap_or_else(|error| link.fail(error));
                    })
                }
                Ok(Some(Event::Shutdown { source })) => {
                    self.with_link(source, |link, _| link.fail(Errno::ECONNRESET.into()));
                }
                Ok(Some(_)) => {}
                Err(_) => {
                    let Some(failure) = self.me.lower.events.read_failure(false) else { return };
                    self.with_link(failure.source, |link, me| link.failed(failure, me));
                }
            }
        }
    }

    pub fn read_events_and_arm(&mut self) {
        self.read_events();
        while self.me.lower.events.try_wait().is_err_and(|error| error.errno() == Errno::EAGAIN) {
            self.read_events();
        }
    }

    pub fn begin_closing(&mut self, id: LinkId) {
        let Some(link) = self.list(id) else { return };
        if link.stage == Stage::Open {
            (link.stage, link.since) = (Stage::Closing, Instant::now());
            self.setup.watch(id);
        } else {
            self.end(id, closed_here());
        }
    }

    /// Attends to a link that is opening or ending. Returns whether it has more to do.
    #[cold]
    pub fn attend_to_change(&mut self, id: LinkId, sink: &mut dyn Sink, deliver: bool) -> bool {
        let link = &mut self.links[id.0 as usize];
        if link.stage == Stage::Closing
            && let Some(connection) = &mut link.connection
        {
            while connection.take_input(|_| ()).is_some() {}
            connection.pump();
            if connection.is_drained() {
                connection.fail(closed_here());
            }
        }
        if link
            .connection
            .as_ref()
            .is_some_and(|below| below.fault.is_some() && !below.is_severed())
        {
            // What came before the end still counts, and closing an endpoint may discard it.
            while self.harvest() {}
            self.read_events();
            self.links[id.0 as usize].connection.iter_mut().for_each(Connection::sever);
            while self.harvest() {}
        }
        self.advance_handshake(id, sink);

        let link = &mut self.links[id.0 as usize];
        let mut fault = None;
        if let Some(connection) = &mut link.connection {
            if !connection.is_severed() {
                connection.pump();
                let has_more = link.stage == Stage::Open && serve(connection, id, sink, deliver);
                return has_more || connection.fault.is_some();
            }
            connection.abort_reads();
            if matches!(link.stage, Stage::Open | Stage::Closing) {
                while link.stage == Stage::Closing && connection.take_input(|_| ()).is_some() {}
                serve(connection, id, sink, deliver);
                if connection.has_input() || !connection.finished_reads.is_empty() {
                    return true;
                }
            }
            fault = link.connection.take().and_then(|connection| connection.fault.clone());
        }
        self.conclude(id, fault, sink);
        false
    }

    fn advance_handshake(&mut self, id: LinkId, sink: &mut dyn Sink) {
        let link = &mut self.links[id.0 as usize];
        if link.stage == Stage::Greeting {
            link.greet(&self.me).unwrap_or_else(|error| link.blame(error));
            if link.stage == Stage::Refused {
                let from = link.peer.clone();
                return self.refuse(&from, &other_key());
            }
        }
        if link.stage == Stage::Ready && link.verdict.is_none() {
            link.stage = Stage::Open;
            self.setup.guests -= usize::from(link.redial.is_none());
            self.setup.changing.remove(&id);
            self.setup.tick_by(Some(self.setup.next_probe));
            sink.opened(id, &link.peer, &[]);
        }
    }

    /// A link without a connection tries again, or ends.
    fn conclude(&mut self, id: LinkId, fault: Option<Error>, sink: &mut dyn Sink) {
        let link = &self.links[id.0 as usize];
        let was_open = matches!(link.stage, Stage::Open | Stage::Closing);
        let is_call = link.redial.is_some();
        let cause = match fault {
            Some(fault) if is_call && !was_open && link.verdict.is_none() => {
                self.set_back(id, fault);
                None
            }
            fault => fault,
        };
        let Some(cause) = self.links[id.0 as usize].verdict.take().or(cause) else { return };
        let link = self.links.remove(id.0 as usize);
        self.setup.changing.remove(&id);
        if is_call || was_open {
            sink.closed(id, cause.during(format_args!("ofi_rxm peer {}", self.name(&link.peer))));
        } else {
            self.setup.guests -= 1;
            tracing::info!("{} connected and left: {cause}", self.name(&link.peer));
        }
    }

    pub fn tick(&mut self, now: Instant) {
        if self.setup.next_tick.take_if(|due| *due <= now).is_none() {
            return;
        }
        for id in self.setup.changing.iter().copied().collect::<Vec<_>>() {
            self.review(id, now);
        }
        if self.setup.next_probe <= now {
            self.setup.next_probe = now + self.me.patience.check_interval();
            for index in self.links.iter().map(|(index, _)| index).collect::<Vec<_>>() {
                if let Some(Link { connection: Some(connection), stage: Stage::Open, .. }) =
                    self.list(LinkId(index as u32))
                {
                    connection.probe();
                }
            }
        }
        self.setup.tick_by((!self.links.is_empty()).then_some(self.setup.next_probe));
    }

    fn review(&mut self, id: LinkId, now: Instant) {
        let name = self.name(&self.links[id.0 as usize].peer);
        let Some(link) = self.list(id).filter(|link| link.verdict.is_none()) else { return };
        let age = now.saturating_duration_since(link.since);
        let look =
            link.connection.is_some().then(|| now + (age / 4).clamp(SHORTEST_LOOK, LONGEST_LOOK));
        let mut deadline = None;
        match &mut link.redial {
            _ if link.stage == Stage::Closing && age > LINGER => self.end(id, closed_here()),
            _ if matches!(link.stage, Stage::Closing | Stage::Ready) => {}
            None if age > GUEST_TIMEOUT => {
                self.end(id, Errno::ETIMEDOUT.because("it stayed silent"))
            }
            None => {}
            Some(redial) => match redial.review(name, now) {
                Ok(false) => deadline = redial.deadline(),
                Ok(true) => self.dial(id),
                Err(error) => self.give_up(id, error),
            },
        }
        self.setup.tick_by(look.into_iter().chain(deadline).min());
    }
}

fn closed_here() -> Error {
    Errno::ECONNABORTED.because("this side closed the connection")
}
