//! Waking a sleeper for work of which no socket gives notice.

use std::mem;
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use weft_api::Result;
use weft_runtime::CloseOnFork;

use crate::poller::Poller;

/// A timer that makes the progress set readable. It has a descriptor only while it is set.
#[derive(Debug, Default)]
pub struct Alarm {
    timer: Option<CloseOnFork>,
    /// Whether somebody may be asleep.
    is_armed: bool,
}

impl Alarm {
    /// Somebody is about to sleep, for at most that long.
    pub fn arm(&mut self, longest: Option<Duration>, poller: &Poller) {
        self.is_armed = true;
        longest.into_iter().for_each(|after| self.set(after, poller));
    }

    /// Wakes the sleeper, if there is one.
    #[inline]
    pub fn ring(&mut self, poller: &Poller) {
        if mem::take(&mut self.is_armed) {
            // Zero would stop the timer.
            self.set(Duration::from_nanos(1), poller);
        }
    }

    /// The sleep is over. Returns whether the timer was set.
    #[inline]
    pub fn disarm(&mut self, poller: &Poller) -> bool {
        self.is_armed = false;
        self.timer.take().inspect(|timer| poller.progress.forget(timer)).is_some()
    }

    #[cold]
    fn set(&mut self, after: Duration, poller: &Poller) {
        // While descriptors are lacking, the service thread's visits stand in for it.
        self.timer = self.timer.take().or_else(|| Self::create(poller).ok());
        let Some(timer) = &self.timer else { return };
        let it_value =
            Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // Fails only in a forked child, which has no timer.
        let _ = time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once);
    }

    fn create(poller: &Poller) -> Result<CloseOnFork> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poller.watch_alarm(&timer)?;
        Ok(timer.into())
    }
}
