//! This process's monitor, as plug-ins use it. Each has caches of its own, but no monitor.

use std::ops::Range;
use std::sync::OnceLock;

use weft_api::{Errno, Result};

use super::{Monitor, current, settle};

type Follower = Box<dyn Fn(usize, usize) + Send + Sync>;

/// Read from inside allocators, so it is a list that only grows and takes no lock.
static FOLLOWERS: [OnceLock<Follower>; 64] = [const { OnceLock::new() }; _];

/// Has every change from now on reported to `notify`, which must neither lock nor allocate.
pub fn follow(notify: impl Fn(usize, usize) + Send + Sync + 'static) -> Result<()> {
    let mut follower: Follower = Box::new(notify);
    for place in &FOLLOWERS {
        match place.set(follower) {
            Ok(()) => return Ok(()),
            Err(refused) => follower = refused,
        }
    }
    Err(Errno::ENOSPC.because("at most 64 plug-ins share the memory monitor"))
}

pub(crate) fn tell_followers(address: usize, len: usize) {
    FOLLOWERS.iter().map_while(OnceLock::get).for_each(|notify| notify(address, len));
}

/// The monitor that was in charge when a plug-in first needed one.
pub struct Shared;

fn chosen() -> Option<&'static dyn Monitor> {
    static CHOSEN: OnceLock<Option<&'static dyn Monitor>> = OnceLock::new();
    *CHOSEN.get_or_init(current)
}

impl Monitor for Shared {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        chosen().ok_or(Errno::ENOSYS)?.watch(pages)
    }

    fn unwatch(&self, pages: Range<usize>) {
        chosen().into_iter().for_each(|monitor| monitor.unwatch(pages.clone()));
    }

    fn vouches_for(&self, range: Range<usize>) -> bool {
        let vouched = chosen().is_some_and(|monitor| monitor.vouches_for(range));
        settle();
        vouched
    }
}
