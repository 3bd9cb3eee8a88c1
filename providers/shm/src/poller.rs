//! An endpoint's two epoll sets.
//!
//! The upkeep set holds the rare events: a caller, a hello, a hang-up. They are edge-triggered, so
//! one that cannot be dealt with yet causes no spinning. Sleepers wait on the second set, which
//! holds the first, the peers' wake-up calls and our own.

use std::cell::OnceCell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use weft_api::{Error, Result};

use crate::socket::Socket;

// An event's key is a link's number, `HALF_OPEN` plus a caller's index, or one of the others.
const HALF_OPEN: u64 = 1 << 32;
const LISTENER: u64 = u64::MAX;
const UPKEEP_SET: u64 = u64::MAX - 1;
const WAKER: u64 = u64::MAX - 2;
const BATCH: usize = 64;

const HELLO: EventFlags = EventFlags::IN.union(HANG_UP);
const HANG_UP: EventFlags = EventFlags::RDHUP.union(EventFlags::ET);

/// What an event of the upkeep set is about.
#[derive(Clone, Copy)]
pub enum Source {
    Listener,
    /// The acceptor's caller with this index.
    HalfOpen(usize),
    /// The call or the open link with this number.
    Link(usize),
}

/// Why a sleeper was woken.
pub enum Wakeup {
    /// The peer of this link has sent a wake-up call.
    Link(usize),
    /// The upkeep set has events.
    Upkeep,
}

pub struct Poller {
    upkeep: OwnedFd,
    sleep: OwnedFd,
    /// Only calls and links need it. Timers see to all else.
    waker: OnceCell<OwnedFd>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let open = || {
            let upkeep = epoll::create(CreateFlags::CLOEXEC)?;
            let sleep = epoll::create(CreateFlags::CLOEXEC)?;
            epoll::add(&sleep, &upkeep, EventData::new_u64(UPKEEP_SET), EventFlags::IN)?;
            Ok(Self { upkeep, sleep, waker: OnceCell::new() })
        };
        open().map_err(|error: Error| error.during("opening an endpoint's descriptors"))
    }

    /// Must come before a call or a link.
    pub fn prepare_waker(&self) -> Result<()> {
        if self.waker.get().is_none() {
            let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(
                &self.sleep,
                &waker,
                EventData::new_u64(WAKER),
                EventFlags::IN | EventFlags::ET,
            )?;
            self.waker.get_or_init(|| waker);
        }
        Ok(())
    }

    pub fn sleep_descriptor(&self) -> BorrowedFd<'_> {
        self.sleep.as_fd()
    }

    pub fn upkeep_descriptor(&self) -> BorrowedFd<'_> {
        self.upkeep.as_fd()
    }

    /// Watches the listener, or a socket on which a hello is to come.
    pub fn watch_handshake(&self, source: Source, socket: impl AsFd) -> Result<()> {
        let key = match source {
            Source::Listener => LISTENER,
            Source::HalfOpen(index) => HALF_OPEN + index as u64,
            Source::Link(id) => id as u64,
        };
        Ok(epoll::add(&self.upkeep, socket, EventData::new_u64(key), HELLO)?)
    }

    /// A handshake's socket becomes a link's: a message wakes sleepers, and upkeep sees a hang-up.
    pub fn watch_link(&self, id: usize, socket: &Socket) -> Result<()> {
        self.prepare_waker()?;
        let key = EventData::new_u64(id as u64);
        epoll::modify(&self.upkeep, socket, key, HANG_UP)?;
        Ok(epoll::add(&self.sleep, socket, key, EventFlags::IN)?)
    }

    /// Takes a socket out of the sleepers' set.
    pub fn forget_wakeups(&self, socket: &Socket) {
        let _ = epoll::delete(&self.sleep, socket);
    }

    /// Takes a socket out of the upkeep set. Closing it is not enough while a child that is about
    /// to exec holds it too.
    pub fn forget(&self, socket: &Socket) {
        let _ = epoll::delete(&self.upkeep, socket);
    }

    /// Wakes our own sleeper.
    pub fn wake(&self) {
        let _ = self.waker.get().map(|waker| rustix::io::write(waker, &1u64.to_ne_bytes()));
    }

    pub fn upkeep_events(&self) -> impl Iterator<Item = Source> + use<> {
        ready(&self.upkeep).map(|key| match key {
            LISTENER => Source::Listener,
            HALF_OPEN.. => Source::HalfOpen((key - HALF_OPEN) as usize),
            id => Source::Link(id as usize),
        })
    }

    pub fn wakeups(&self) -> impl Iterator<Item = Wakeup> + use<> {
        ready(&self.sleep).filter_map(|key| match key {
            WAKER => None,
            UPKEEP_SET => Some(Wakeup::Upkeep),
            id => Some(Wakeup::Link(id as usize)),
        })
    }
}

fn ready(set: &OwnedFd) -> impl Iterator<Item = u64> + use<> {
    let (mut space, mut keys) = ([MaybeUninit::uninit(); BATCH], [0; BATCH]);
    let at_once = Timespec { tv_sec: 0, tv_nsec: 0 };
    let events = epoll::wait(set, &mut space, Some(&at_once)).map_or(&mut [][..], |found| found.0);
    keys.iter_mut().zip(&*events).for_each(|(key, event)| *key = { event.data }.u64());
    keys.into_iter().take(events.len())
}
