//! The kernel's watch over an endpoint's sockets.
//!
//! One epoll set holds the rare events: a caller, a hello, a hang-up. They are edge-triggered, so
//! one that cannot be dealt with yet causes no spinning. Sleepers wait on a second set, which
//! holds the first, the peers' wake-up calls and our own.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use weft_api::{Error, Result};

use crate::listener::Listener;
use crate::socket::Socket;

const LISTENER: u64 = u64::MAX;
const RARE: u64 = u64::MAX - 1;
const NUDGE: u64 = u64::MAX - 2;
const BATCH: usize = 64;

const HELLO: EventFlags = EventFlags::IN.union(HANG_UP);
const HANG_UP: EventFlags = EventFlags::RDHUP.union(EventFlags::ET);

pub enum Event {
    Caller,
    /// A hello or a hang-up on this link's socket.
    Link(usize),
    /// A wake-up call on this link's socket.
    Woken(usize),
    /// The set of rare events has some.
    Rare,
}

pub struct Sockets {
    rare: OwnedFd,
    sleep: OwnedFd,
    nudge: OwnedFd,
}

impl Sockets {
    pub fn new(listener: &Listener) -> Result<Self> {
        let open = || {
            let rare = epoll::create(CreateFlags::CLOEXEC)?;
            let sleep = epoll::create(CreateFlags::CLOEXEC)?;
            let nudge = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(&rare, listener, EventData::new_u64(LISTENER), HELLO)?;
            epoll::add(&sleep, &rare, EventData::new_u64(RARE), EventFlags::IN)?;
            epoll::add(&sleep, &nudge, EventData::new_u64(NUDGE), EventFlags::IN | EventFlags::ET)?;
            Ok(Self { rare, sleep, nudge })
        };
        open().map_err(|error: Error| error.during("opening an endpoint's descriptors"))
    }

    pub fn for_sleepers(&self) -> BorrowedFd<'_> {
        self.sleep.as_fd()
    }

    pub fn for_upkeep(&self) -> BorrowedFd<'_> {
        self.rare.as_fd()
    }

    pub fn await_hello(&self, id: usize, socket: &Socket) -> Result<()> {
        Ok(epoll::add(&self.rare, socket, EventData::new_u64(id as u64), HELLO)?)
    }

    /// From now on a message is a wake-up call, and only a hang-up is rare.
    pub fn await_wakeups(&self, id: usize, socket: &Socket) -> Result<()> {
        epoll::modify(&self.rare, socket, EventData::new_u64(id as u64), HANG_UP)?;
        Ok(epoll::add(&self.sleep, socket, EventData::new_u64(id as u64), EventFlags::IN)?)
    }

    pub fn ignore_wakeups(&self, socket: &Socket) {
        let _ = epoll::delete(&self.sleep, socket);
    }

    /// Closing is not enough while a child that is about to exec holds the socket too.
    pub fn ignore(&self, socket: &Socket) {
        let _ = epoll::delete(&self.rare, socket);
    }

    /// Wakes our own sleeper.
    pub fn nudge(&self) {
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }

    pub fn rare_events(&self) -> impl Iterator<Item = Event> + use<> {
        ready(&self.rare).map(|key| match key {
            LISTENER => Event::Caller,
            id => Event::Link(id as usize),
        })
    }

    pub fn sleeper_events(&self) -> impl Iterator<Item = Event> + use<> {
        ready(&self.sleep).filter_map(|key| match key {
            NUDGE => None,
            RARE => Some(Event::Rare),
            id => Some(Event::Woken(id as usize)),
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
