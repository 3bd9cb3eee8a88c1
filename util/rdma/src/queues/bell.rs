//! What wakes those who sleep on the device's completion queues.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use weft_api::{Errno, Result};
use weft_domain::Id;
use weft_ibverbs::{CompletionChannel, CompletionQueue, Context};
use weft_runtime::CloseOnFork;

/// How often a sleeper looks, where the device cannot wake it.
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(super) enum Bell {
    Channel(Arc<CompletionChannel>),
    /// The first EFAs have no completion events.
    Timer(Arc<CloseOnFork>),
}

impl Bell {
    /// Opens a queue that rings that bell, or a new one.
    pub fn open_queue(
        bell: Option<&Self>,
        context: &Arc<Context>,
        size: usize,
        id: Id,
    ) -> Result<(Arc<CompletionQueue>, Self)> {
        let open = |bell: Self| {
            let channel = match &bell {
                Self::Channel(channel) => Some((channel, id.to_bits() as usize)),
                Self::Timer(_) => None,
            };
            Ok((CompletionQueue::new(context, size, channel)?, bell))
        };
        if let Some(bell) = bell {
            return open(bell.clone());
        }
        open(Self::Channel(CompletionChannel::new(context)?)).or_else(|error: weft_api::Error| {
            if error.errno() != Errno::EOPNOTSUPP {
                return Err(error);
            }
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            open(Self::Timer(Arc::new(timerfd_create(TimerfdClockId::Monotonic, flags)?.into())))
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        match self {
            Self::Channel(channel) => channel.as_fd(),
            Self::Timer(timer) => timer.as_fd(),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.descriptor().as_raw_fd() == other.descriptor().as_raw_fd()
    }

    /// Has it ring once one of its queues may have a new entry, and says whether it will.
    pub fn arm(&self, queue: &CompletionQueue) -> bool {
        match self {
            Self::Channel(_) => queue.arm().is_ok(),
            Self::Timer(timer) => {
                let it_value = Timespec { tv_sec: 0, tv_nsec: TICK.as_nanos() as _ };
                let once = Itimerspec { it_interval: Timespec::default(), it_value };
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).is_ok()
            }
        }
    }

    /// Silences it, and names each queue that is no longer armed; `None` stands for all.
    pub fn take_rings(&self, mut rung: impl FnMut(Option<Id>)) {
        match self {
            Self::Channel(channel) => {
                while let Some(label) = channel.next_announced() {
                    rung(Some(Id::from_bits(label as u64)));
                }
            }
            Self::Timer(timer) if rustix::io::read(timer, &mut [0; 8]).is_ok() => rung(None),
            Self::Timer(_) => {}
        }
    }
}
