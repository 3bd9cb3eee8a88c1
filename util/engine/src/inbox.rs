//! A receive context: its posted receives, and the messages that came before theirs.

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Completion, Context, Error, Flags, PeerId};
use weft_domain::{Fifo, Resources, TableId};

use crate::LinkId;
use crate::credit::Amount;
use crate::express::Expected;
use crate::link::PeerAddress;
use crate::matching::{Label, NO_SOURCE, Pattern, Posted, Waiting};
use crate::memory::Buffer;
use crate::port::PortId;
use crate::report::{Owner, Report, Reporter};
use crate::wire::Envelope;

pub type InboxId = usize;

/// `FI_OPT_MIN_MULTI_RECV` until the application sets it.
const DEFAULT_MIN_MULTI_RECV: usize = 64;

pub struct Receive {
    pub buffer: Buffer,
    pub context: Context,
    pub flags: Flags,
    pub owner: Owner,
    /// Multi-receive: the bytes given to messages.
    pub used: usize,
    /// Multi-receive: the messages whose payload is still on its way in.
    pub filling: u32,
    /// Whether it can still match.
    pub open: bool,
}

impl Receive {
    #[inline(always)]
    pub fn report(&self, reporter: Reporter) -> Report {
        let kind = if self.flags.contains(Flags::TAGGED) { Flags::TAGGED } else { Flags::MSG };
        reporter.under(self.owner).report(self.context, kind | Flags::RECV, self.flags)
    }
}

/// Who sent a message.
#[derive(Clone)]
pub struct Origin {
    pub port: PortId,
    pub link: LinkId,
    /// The link's, which may have closed since.
    pub serial: u64,
    pub address: PeerAddress,
    pub source: u32,
}

/// A message that no receive has matched yet.
pub struct Unmatched {
    pub envelope: Envelope,
    pub origin: Origin,
    /// For an announced message, the sender's number for it.
    pub announced: Option<u32>,
    /// The payload, or an announcement's grant.
    pub bytes: Vec<u8>,
}

impl Unmatched {
    pub fn cost(&self) -> Amount {
        if self.announced.is_some() { Amount::ANNOUNCEMENT } else { Amount::of(self.envelope.len) }
    }
}

pub struct Inbox {
    pub receives: Slab<Receive>,
    /// Untagged, then tagged.
    pub posted: [Posted; 2],
    /// Likewise, newer receives that are in neither of those yet.
    pub lines: [Fifo<Expected>; 2],
    pub messages: Slab<Unmatched>,
    /// Likewise. A claimed message is in neither.
    pub waiting: [Waiting; 2],
    pub claimed: HashMap<Context, u32>,
    pub min_multi_recv: usize,
    /// For a receive that ends without a message. One that gets a message is reported by the
    /// endpoint on which that arrived.
    pub reporter: Reporter,
    /// The address vector of its endpoints.
    pub table: Option<TableId>,
    /// Whether that has changed since the waiting messages got their sources.
    pub stale: bool,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            receives: Slab::new(),
            posted: Default::default(),
            lines: Default::default(),
            messages: Slab::new(),
            waiting: Default::default(),
            claimed: HashMap::new(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            reporter: Reporter::default(),
            table: None,
            stale: false,
        }
    }

    #[inline(always)]
    pub fn post(&mut self, receive: Receive, pattern: Pattern) -> u32 {
        self.index_lines();
        self.index(receive, pattern)
    }

    #[inline(always)]
    pub fn index(&mut self, receive: Receive, pattern: Pattern) -> u32 {
        let tagged = receive.flags.contains(Flags::TAGGED);
        let slot = self.receives.insert(receive) as u32;
        self.posted[usize::from(tagged)].push(slot, pattern);
        slot
    }

    /// Stops a receive from matching any more.
    #[inline(always)]
    pub fn close(&mut self, slot: u32) {
        let receive = &mut self.receives[slot as usize];
        receive.open = false;
        self.posted[usize::from(receive.flags.contains(Flags::TAGGED))].remove(slot);
    }

    /// Ends an open receive without a message: with an error, or else by releasing it. A buffer that
    /// is still being filled is released by its last message instead.
    pub fn withdraw(
        &mut self,
        resources: &mut Resources,
        slot: u32,
        reporter: Reporter,
        error: Option<Error>,
    ) {
        self.close(slot);
        if self.receives[slot as usize].filling > 0 {
            return;
        }
        let receive = self.receives.remove(slot as usize);
        let mut report = receive.report(reporter);
        report.kind |= receive.flags & Flags::MULTI_RECV;
        match (error, report.queue) {
            (Some(error), _) => report.fail(resources, error),
            (None, Some(queue)) => {
                resources[queue]
                    .push(Completion { flags: Flags::MULTI_RECV, ..report.entry() }, PeerId::ANY);
            }
            (None, None) => {}
        }
    }

    /// Fails the open receives whose source, or `NO_SOURCE`, is `chosen`.
    pub fn fail_receives(
        &mut self,
        resources: &mut Resources,
        error: &Error,
        chosen: impl Fn(u32) -> bool,
    ) {
        self.index_lines();
        let source = |slot: usize, receive: &Receive| {
            self.posted[usize::from(receive.flags.contains(Flags::TAGGED))].source(slot as u32)
        };
        let doomed = self
            .receives
            .iter()
            .filter(|&(slot, receive)| receive.open && chosen(source(slot, receive)));
        for slot in doomed.map(|(slot, _)| slot as u32).collect::<Vec<_>>() {
            self.withdraw(resources, slot, self.reporter, Some(error.clone()));
        }
    }

    pub fn fail_receives_from(&mut self, resources: &mut Resources, error: &Error, source: u32) {
        self.index_lines();
        if self.posted.iter().any(Posted::names_any_source) {
            self.fail_receives(resources, error, |named| named == source);
        }
    }

    pub fn keep(&mut self, message: Unmatched) {
        let label = Label { tag: message.envelope.tag, source: message.origin.source };
        let waiting = &mut self.waiting[usize::from(message.envelope.tagged)];
        waiting.push(self.messages.insert(message) as u32, label);
    }

    /// The oldest waiting message that the pattern accepts.
    pub fn find(&mut self, resources: &Resources, tagged: bool, pattern: Pattern) -> Option<u32> {
        if pattern.label.source != NO_SOURCE
            && std::mem::take(&mut self.stale)
            && let Some(table) = self.table
        {
            for waiting in &mut self.waiting {
                let address = |slot: u32| &self.messages[slot as usize].origin.address;
                waiting.relabel(|slot| resources[table].find(address(slot)).unwrap_or(NO_SOURCE));
            }
        }
        self.waiting[usize::from(tagged)].first(pattern)
    }

    /// Drops the messages that came through an endpoint which is closing.
    pub fn forget_port(&mut self, port: PortId) {
        let claimed: hashbrown::HashSet<u32> = self.claimed.values().copied().collect();
        self.claimed.retain(|_, slot| self.messages[*slot as usize].origin.port != port);
        self.messages.retain(|slot, message| {
            let stays = message.origin.port != port;
            if !stays && !claimed.contains(&(slot as u32)) {
                self.waiting[usize::from(message.envelope.tagged)].remove(slot as u32);
            }
            stays
        });
    }
}
