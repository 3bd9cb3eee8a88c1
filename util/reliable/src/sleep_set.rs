//! One descriptor to sleep on, for an alarm and any number of queues.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use weft_api::Result;

pub struct SleepSet {
    set: OwnedFd,
    alarm: OwnedFd,
}

impl SleepSet {
    pub fn new() -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let alarm = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let this = Self { set, alarm };
        this.add(this.alarm.as_fd())?;
        Ok(this)
    }

    pub fn add(&self, fd: BorrowedFd<'_>) -> Result<()> {
        match epoll::add(&self.set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn remove(&self, fd: BorrowedFd<'_>) {
        // Fails only for one that is not in the set.
        let _ = epoll::delete(&self.set, fd);
    }

    /// Has the set become readable after that time, if any, in place of the last alarm.
    pub fn set_alarm(&self, delay: Option<Duration>) -> Result<()> {
        // Zero would disarm the alarm.
        let delay = delay.map(|delay| delay.max(Duration::from_nanos(1))).unwrap_or_default();
        let it_value = delay.try_into().unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

impl AsFd for SleepSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
