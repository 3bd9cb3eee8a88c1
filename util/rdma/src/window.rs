//! Memory windows, each of which is bound or unbound before the call returns.
//!
//! The requests go through pairs of the domain's own. On a connection they would wait behind sends
//! to a slow peer, and one that failed would end it. That takes type 1 windows, since type 2 belongs
//! to the pair that bound it. iWARP has none, since a pair cannot be connected to itself there.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;
use weft_api::{Errno, Result};
use weft_ibverbs::sys::*;
use weft_ibverbs::{MemoryWindow, PairAttr, ProtectionDomain, QueuePair, Region};

use crate::Port;
use crate::queues::error_of;

/// How long a request is waited for without giving up the processor, which Soft-RoCE needs.
const SPIN: Duration = Duration::from_micros(20);
/// How long before the device is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(5);

/// How often a window is used. It has 256 keys, and each use takes two.
const USES: u8 = 127;
/// How many windows are kept after that. The device may give the keys of one that closes to the
/// next, and then a late peer's stale key would be good again.
const SPENT: usize = 1024;

/// A domain's windows.
pub(crate) struct Windows {
    domain: Arc<ProtectionDomain>,
    path: ibv_ah_attr,
    mtu: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that have no request outstanding. Threads that bind at once take one each.
    idle_pairs: Vec<QueuePair>,
    /// Opening a window is a system call and a firmware command, so unbound ones are kept.
    /// Each has the count of its uses, and the one that has rested longest comes first.
    unbound: VecDeque<(MemoryWindow, u8)>,
    bound: Slab<(MemoryWindow, u8)>,
    spent: VecDeque<MemoryWindow>,
}

impl Windows {
    /// Tries a window, since some drivers claim them and have them only for the kernel.
    pub fn open(domain: &Arc<ProtectionDomain>, port: &Port) -> Result<Self> {
        let claimed = port.limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW != 0;
        if !claimed || port.is_iwarp() {
            return Err(Errno::EOPNOTSUPP.because("the device has none that can be used"));
        }
        let (path, mtu) = (port.path_to_itself(), port.attr.active_mtu);
        let windows = Self { domain: domain.clone(), path, mtu, state: Mutex::default() };
        let mut memory = [0_u8; 8];
        let start = memory.as_mut_ptr().expose_provenance();
        let part = start..start + memory.len();
        // SAFETY: the window is unbound before the region goes, and that before the memory.
        unsafe {
            let region = domain.register(part.clone(), None, IBV_ACCESS_MW_BIND)?;
            windows.unbind(windows.bind(&region, (part, IBV_ACCESS_REMOTE_READ))?.1, &region)?;
        }
        Ok(windows)
    }

    /// Gives peers rights to a part of a region. Gives the window's key, and its number here.
    ///
    /// # Safety
    /// The region is of this domain, and stays until the window is unbound.
    pub unsafe fn bind(&self, region: &Region, part: (Range<usize>, u32)) -> Result<(u32, usize)> {
        let kept = self.state().unbound.pop_front();
        let (mut window, uses) = kept.map_or_else(|| self.domain.window().map(|it| (it, 0)), Ok)?;
        // SAFETY: the caller's promise.
        unsafe { self.rebind(&mut window, region, part) }?;
        Ok((window.remote_key(), self.state().bound.insert((window, uses + 1))))
    }

    /// Ends the access. It does so on failure too, by closing the window.
    ///
    /// # Safety
    /// The window was bound to that region by [`bind`](Self::bind).
    pub unsafe fn unbind(&self, number: usize, region: &Region) -> Result<()> {
        let (mut window, uses) = self.state().bound.remove(number);
        // SAFETY: the caller's promise.
        unsafe { self.rebind(&mut window, region, (0..0, 0)) }?;
        let state = &mut *self.state();
        if uses < USES {
            state.unbound.push_back((window, uses));
        } else {
            state.spent.push_back(window);
            state.spent.drain(..state.spent.len().saturating_sub(SPENT));
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A failure destroys the pair, and with it a request that might yet take effect.
    unsafe fn rebind(
        &self,
        window: &mut MemoryWindow,
        region: &Region,
        part: (Range<usize>, u32),
    ) -> Result<()> {
        let idle = self.state().idle_pairs.pop();
        let pair = idle.map_or_else(|| self.open_pair(), Ok)?;
        // SAFETY: the caller's promise.
        unsafe { window.bind(&pair, region, part) }?;
        wait_for_completion(&pair).map_err(|error| error.during("binding a memory window"))?;
        self.state().idle_pairs.push(pair);
        Ok(())
    }

    fn open_pair(&self) -> Result<QueuePair> {
        let pair = QueuePair::new(PairAttr::minimal(&self.domain)?, IBV_QPT_RC)?;
        pair.connect_to_itself(self.path, self.mtu, false).map(|()| pair)
    }
}

pub(crate) fn wait_for_completion(pair: &QueuePair) -> Result<()> {
    let start = Instant::now();
    loop {
        // Read before the poll, so that a process that was stopped does not blame the device.
        let waited = start.elapsed();
        match pair.attr().sent.poll(&mut [MaybeUninit::uninit()]) {
            Some([entry]) if entry.status == IBV_WC_SUCCESS => return Ok(()),
            Some([entry]) => return Err(error_of(entry)),
            _ if waited < SPIN => std::hint::spin_loop(),
            _ if waited < PATIENCE => std::thread::yield_now(),
            _ => return Err(Errno::ETIMEDOUT.because("the device does not answer")),
        }
    }
}
