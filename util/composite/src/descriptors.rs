//! One pair of descriptors that stands for those of several transports.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use weft_api::{Error, Result};
use weft_transport::Transport;

/// Each is readable while one of those below it is.
pub struct Descriptors {
    sleep: OwnedFd,
    upkeep: OwnedFd,
}

impl Descriptors {
    /// Watches these transports for as long as they live.
    pub fn of(transports: &[Box<dyn Transport>]) -> Result<Self> {
        Ok(Self {
            sleep: union(transports.iter().map(|each| each.descriptor()))?,
            upkeep: union(transports.iter().filter_map(|each| each.upkeep_descriptor()))?,
        })
    }

    /// For [`Transport::descriptor`].
    pub fn sleep(&self) -> BorrowedFd<'_> {
        self.sleep.as_fd()
    }

    /// For [`Transport::upkeep_descriptor`].
    pub fn upkeep(&self) -> BorrowedFd<'_> {
        self.upkeep.as_fd()
    }
}

fn union<'a>(mut members: impl Iterator<Item = BorrowedFd<'a>>) -> Result<OwnedFd> {
    let filled = epoll::create(CreateFlags::CLOEXEC).and_then(|set| {
        members.try_for_each(|fd| epoll::add(&set, fd, EventData::new_u64(0), EventFlags::IN))?;
        Ok(set)
    });
    filled
        .map_err(|error| Error::from(error).during("joining the descriptors of several providers"))
}
