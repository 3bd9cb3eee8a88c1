//! An endpoint's two epoll sets.
//!
//! Handshakes are in both, rather than one set in the other, because the kernel allows few levels
//! of nesting and the layers above need them.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use weft_api::Result;
use weft_runtime::CloseOnFork;
use weft_transport::LinkId;

use crate::socket::{Socket, explained};

/// Room for the events of one poll.
pub type Batch = [MaybeUninit<Event>; 64];

pub const EMPTY_BATCH: Batch = [MaybeUninit::uninit(); _];

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Link(LinkId),
    Call(LinkId),
    HalfOpen(u32),
    Listener,
    Alarm,
}

impl Source {
    fn data(self) -> EventData {
        let (kind, number): (u64, u32) = match self {
            Self::Link(link) => (0, link.0),
            Self::Call(link) => (1, link.0),
            Self::HalfOpen(index) => (2, index),
            Self::Listener => (3, 0),
            Self::Alarm => (4, 0),
        };
        EventData::new_u64(kind << 32 | u64::from(number))
    }

    pub fn of(event: &Event) -> Self {
        let data = event.data.u64();
        match data >> 32 {
            0 => Self::Link(LinkId(data as u32)),
            1 => Self::Call(LinkId(data as u32)),
            2 => Self::HalfOpen(data as u32),
            3 => Self::Listener,
            _ => Self::Alarm,
        }
    }
}

#[derive(Debug)]
pub struct EpollSet(CloseOnFork);

impl EpollSet {
    pub fn new() -> Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC).map_err(|error| explained(error.into()))?;
        Ok(Self(set.into()))
    }

    /// The events that are ready now.
    #[inline]
    pub fn ready<'a>(&self, batch: &'a mut Batch) -> &'a [Event] {
        // Fails only in a forked child, which has no events.
        epoll::wait(self, batch, Some(&Timespec::default())).map_or(&[], |(events, _)| events)
    }

    pub fn forget(&self, fd: impl AsFd) {
        // Fails only for one that is not in the set.
        let _ = epoll::delete(self, fd);
    }
}

impl AsFd for EpollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Debug)]
pub struct Poller {
    /// What progress acts on.
    pub progress: EpollSet,
    /// What upkeep acts on: handshakes, and links whose peer has hung up.
    pub upkeep: EpollSet,
}

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self { progress: EpollSet::new()?, upkeep: EpollSet::new()? })
    }

    /// Watches a listener or a handshake.
    pub fn watch(&self, socket: &Socket, source: Source, events: EventFlags) -> Result<()> {
        epoll::add(&self.progress, socket, source.data(), events)?;
        Ok(epoll::add(&self.upkeep, socket, source.data(), events)?)
    }

    /// Gives upkeep one event when the link's peer hangs up.
    pub fn watch_hangup(&self, socket: &Socket, link: LinkId) -> Result<()> {
        let events = EventFlags::RDHUP | EventFlags::ONESHOT;
        Ok(epoll::add(&self.upkeep, socket, Source::Link(link).data(), events)?)
    }

    pub fn watch_alarm(&self, timer: impl AsFd) -> Result<()> {
        Ok(epoll::add(&self.progress, timer, Source::Alarm.data(), EventFlags::IN)?)
    }

    /// Changes the events that progress gets of a link. With none it leaves the set, so that a packet
    /// costs its sender no wake-up.
    pub fn change(
        &self,
        socket: &Socket,
        link: LinkId,
        from: EventFlags,
        to: EventFlags,
    ) -> Result<()> {
        let data = Source::Link(link).data();
        Ok(match (from.is_empty(), to.is_empty()) {
            _ if from == to => Ok(()),
            (true, _) => epoll::add(&self.progress, socket, data, to),
            (_, true) => epoll::delete(&self.progress, socket),
            _ => epoll::modify(&self.progress, socket, data, to),
        }?)
    }

    pub fn forget(&self, socket: &Socket) {
        self.progress.forget(socket);
        self.upkeep.forget(socket);
    }
}
