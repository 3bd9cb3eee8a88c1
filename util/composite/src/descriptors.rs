//! One pair of descriptors that stands for those of several transports.
//!
//! The engine watches the [components](Transport::components) instead, which saves each endpoint two
//! descriptors and a level of nesting. So the pair is made only for one who asks.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use weft_transport::Transport;

/// Each is readable while one of those below it is.
#[derive(Default)]
pub struct Descriptors {
    sleep: OnceCell<OwnedFd>,
    upkeep: OnceCell<OwnedFd>,
}

impl Descriptors {
    /// For [`Transport::descriptor`].
    pub fn sleep(&self, transports: &[Box<dyn Transport>]) -> BorrowedFd<'_> {
        self.sleep.get_or_init(|| union(transports.iter().map(|each| each.descriptor()))).as_fd()
    }

    /// For [`Transport::upkeep_descriptor`].
    pub fn upkeep(&self, transports: &[Box<dyn Transport>]) -> BorrowedFd<'_> {
        let members = transports.iter().filter_map(|each| each.upkeep_descriptor());
        self.upkeep.get_or_init(|| union(members)).as_fd()
    }
}

fn union<'a>(mut members: impl Iterator<Item = BorrowedFd<'a>>) -> OwnedFd {
    let filled = epoll::create(CreateFlags::CLOEXEC).and_then(|set| {
        members.try_for_each(|fd| epoll::add(&set, fd, EventData::new_u64(0), EventFlags::IN))?;
        Ok(set)
    });
    filled.expect("joining the descriptors of several providers")
}
