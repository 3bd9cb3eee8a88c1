//! An endpoint's two epoll sets.
//!
//! Handshakes are in both, rather than one set in the other, because the kernel allows few levels
//! of nesting and the layers above need them.
//!
//! A connected endpoint has one socket, and two sets of its own would triple its cost in
//! descriptors. So it shares its worker's, which only serve for sleeping, and polls its socket.

use std::cell::RefCell;
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_api::Result;
use weft_runtime::CloseOnFork;
use weft_transport::{LinkId, SharedSets};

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

pub struct EpollSet {
    set: Arc<dyn AsFd + Send + Sync>,
    share: Option<Share>,
}

/// An endpoint's part of a set that others use too.
struct Share {
    token: u64,
    /// A socket, and perhaps the alarm.
    members: RefCell<Vec<(RawFd, Source, EventFlags)>>,
}

impl EpollSet {
    fn new() -> Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC).map_err(|error| explained(error.into()))?;
        Ok(Self { set: Arc::new(CloseOnFork::from(set)), share: None })
    }

    fn shared(set: &Arc<dyn AsFd + Send + Sync>, token: u64) -> Self {
        Self { set: set.clone(), share: Some(Share { token, members: RefCell::default() }) }
    }

    fn data(&self, source: Source) -> EventData {
        self.share.as_ref().map_or(source.data(), |share| EventData::new_u64(share.token))
    }

    fn note(&self, fd: BorrowedFd<'_>, watched: Option<(Source, EventFlags)>) {
        if let Some(Share { members, .. }) = &self.share {
            let (members, fd) = (&mut *members.borrow_mut(), fd.as_raw_fd());
            members.retain(|member| member.0 != fd);
            members.extend(watched.map(|(source, events)| (fd, source, events)));
        }
    }

    fn add(&self, fd: impl AsFd, source: Source, events: EventFlags) -> Result<()> {
        epoll::add(self, &fd, self.data(source), events)?;
        self.note(fd.as_fd(), Some((source, events)));
        Ok(())
    }

    fn modify(&self, fd: impl AsFd, source: Source, events: EventFlags) -> Result<()> {
        epoll::modify(self, &fd, self.data(source), events)?;
        self.note(fd.as_fd(), Some((source, events)));
        Ok(())
    }

    pub fn forget(&self, fd: impl AsFd) {
        // Fails only for one that is not in the set.
        let _ = epoll::delete(self, &fd);
        self.note(fd.as_fd(), None);
    }

    /// The events that are ready now.
    #[inline]
    pub fn ready<'a>(&self, batch: &'a mut Batch) -> &'a [Event] {
        match &self.share {
            Some(share) => self.poll_share(share, batch),
            // Fails only in a forked child, which has no events.
            None => epoll::wait(self, batch, Some(&Timespec::default())).map_or(&[], |it| it.0),
        }
    }

    fn poll_share<'a>(&self, share: &Share, batch: &'a mut Batch) -> &'a [Event] {
        let mut count = 0;
        share.members.borrow_mut().retain(|&(fd, source, events)| {
            // SAFETY: a member is forgotten before it is closed.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            // The two calls have the same bits for the events that both know.
            let wanted = PollFlags::from_bits_truncate(events.bits() as _);
            let mut polled = [PollFd::from_borrowed_fd(fd, wanted)];
            if poll(&mut polled, Some(&Timespec::default())) != Ok(1) {
                return true;
            }
            let flags = EventFlags::from_bits_truncate(polled[0].revents().bits() as _);
            batch[count].write(Event { flags, data: source.data() });
            count += 1;
            !events.contains(EventFlags::ONESHOT) || epoll::delete(self, fd).is_err()
        });
        // SAFETY: that many were written.
        unsafe { batch[..count].assume_init_ref() }
    }
}

impl AsFd for EpollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl fmt::Debug for EpollSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_fd().fmt(out)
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

    pub fn shared(sets: &SharedSets, token: u64) -> Self {
        let share = |set| EpollSet::shared(set, token);
        Self { progress: share(&sets.progress), upkeep: share(&sets.upkeep) }
    }

    /// Watches a listener or a handshake.
    pub fn watch(&self, socket: &Socket, source: Source, events: EventFlags) -> Result<()> {
        self.progress.add(socket, source, events)?;
        self.upkeep.add(socket, source, events)
    }

    /// Gives upkeep one event when the link's peer hangs up.
    pub fn watch_hangup(&self, socket: &Socket, link: LinkId) -> Result<()> {
        let events = EventFlags::RDHUP | EventFlags::ONESHOT;
        self.upkeep.add(socket, Source::Link(link), events)
    }

    pub fn watch_alarm(&self, timer: impl AsFd) -> Result<()> {
        self.progress.add(timer, Source::Alarm, EventFlags::IN)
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
        match (from.is_empty(), to.is_empty()) {
            _ if from == to => {}
            (true, _) => self.progress.add(socket, Source::Link(link), to)?,
            (_, true) => self.progress.forget(socket),
            _ => self.progress.modify(socket, Source::Link(link), to)?,
        }
        Ok(())
    }

    pub fn forget(&self, socket: &Socket) {
        self.progress.forget(socket);
        self.upkeep.forget(socket);
    }
}
