//! The buffers that an endpoint's connections share, and how many each may have.
//!
//! On InfiniBand and RoCE a send waits for a receive, so all connections take theirs from one shared
//! context, and the windows together may promise more than it holds. Elsewhere a send that finds no
//! receive may end its connection. Each then has its whole window posted, and where that pins
//! memory only the first few windows are wide.
//!
//! Each connection keeps one buffer to send from, so that stopped peers cannot starve it. It
//! borrows more while it is busy.

use weft_api::Result;
use weft_lower::{BareEndpoint, SlotPool};

use crate::lower::{CREDIT_RECEIVES, Limits, Lower, Queues};

/// The whole windows that an endpoint has buffers for, however few its peers.
const WIDE_WINDOWS: usize = 3;
/// The window of further connections, where it must all be posted and pinned.
const NARROW_WINDOW: u16 = 3;
/// The most receives in the shared context, which gets one more for each connection.
const SHARED_RECEIVES: usize = 2048;
/// How many connections can borrow all that they may send at once.
const FULL_BORROWERS: usize = 4;
/// What any other can still borrow, if its receives cost no memory.
const LEAST_LOAN: usize = 3;

/// The pool's name for the shared context. A connection's is the number of its link.
pub const SHARED_USER: u32 = u32::MAX;

struct SharedReceives {
    context: BareEndpoint,
    /// Its slots, and the most that it takes.
    count: usize,
    limit: usize,
    /// Those that it has refused for now.
    unposted: Vec<usize>,
}

/// Connections are closed before this is dropped.
pub struct Buffers {
    /// Before the pool, so that it is closed first.
    shared: Option<SharedReceives>,
    pub pool: SlotPool,
    limits: Limits,
    connections: usize,
    wide_windows: usize,
    borrowed: usize,
}

impl Buffers {
    /// It has no memory until the first connection.
    pub fn new(lower: &Lower) -> Self {
        let (domain, limits) = (lower.domain(), *lower.limits());
        let context = limits.is_infiniband.then(|| domain.shared_receives(SHARED_RECEIVES));
        let shared = context.and_then(|context| {
            let context = context.inspect_err(|error| tracing::info!("{error}")).ok()?;
            let limit = context.room().map_or(SHARED_RECEIVES, |(_, receives)| receives);
            let limit = limit.min(SHARED_RECEIVES);
            Some(SharedReceives { context, count: 0, limit, unposted: Vec::new() })
        });
        let pool = SlotPool::new(domain.clone(), limits.capacity);
        Self { shared, pool, limits, connections: 0, wide_windows: 0, borrowed: 0 }
    }

    /// The longest frame and the window that the next connection can offer.
    pub fn room(&self) -> (usize, u16) {
        let Limits { window, capacity, pins, .. } = self.limits;
        let is_narrow = pins && self.shared.is_none() && self.wide_windows >= WIDE_WINDOWS;
        (capacity, if is_narrow { window.min(NARROW_WINDOW) } else { window })
    }

    /// The work queues of a connection with that window.
    pub fn queues(&self, window: u16) -> Queues<'_> {
        let shared = self.shared.as_ref().map(|shared| &shared.context);
        let receives = usize::from(window) + CREDIT_RECEIVES;
        Queues { transmits: self.limits.sends, receives, shared }
    }

    /// Counts a new connection in. Returns the slot that it keeps to send from, and then those
    /// that it must post to receive.
    pub fn join(&mut self, window: u16) -> Result<(usize, Vec<usize>)> {
        let wide = WIDE_WINDOWS * (usize::from(self.limits.window) + CREDIT_RECEIVES);
        if let Some(shared) = &mut self.shared {
            while shared.count < shared.limit.min(wide + self.connections) {
                shared.unposted.push(self.pool.claim()?);
                shared.count += 1;
            }
            self.post_shared();
        } else if self.limits.pins {
            self.pool.grow_to(wide + self.limits.sends)?;
        }
        let receives = if self.shared.is_some() { 0 } else { self.queues(window).receives };
        let mut slots = Vec::with_capacity(receives + 1);
        let claimed = (0..=receives).try_for_each(|_| self.pool.claim().map(|it| slots.push(it)));
        claimed.inspect_err(|_| slots.iter().for_each(|&slot| self.pool.release(slot)))?;
        self.connections += 1;
        self.wide_windows += usize::from(window == self.limits.window);
        Ok((slots.swap_remove(0), slots))
    }

    /// Counts a connection out, and frees its slots, of which it had `borrowed` some.
    ///
    /// # Safety
    /// Its endpoint is closed, and its completions have left the queue.
    pub unsafe fn leave(
        &mut self,
        window: u16,
        own: impl Iterator<Item = usize>,
        borrowed: &[usize],
    ) {
        // SAFETY: the caller's promise.
        own.chain(borrowed.iter().copied()).for_each(|slot| unsafe { self.pool.reclaim(slot) });
        self.borrowed -= borrowed.len();
        self.connections -= 1;
        self.wide_windows -= usize::from(window == self.limits.window);
    }

    /// Lends a slot to send from, to a connection that has borrowed `held` others.
    #[inline]
    pub fn borrow(&mut self, held: usize) -> Option<usize> {
        let Limits { sends, pins, .. } = self.limits;
        let is_plenty = !pins || self.borrowed < FULL_BORROWERS * sends;
        if held + 1 >= sends || !(is_plenty || (held < LEAST_LOAN && self.shared.is_some())) {
            return None;
        }
        self.pool.claim().ok().inspect(|_| self.borrowed += 1)
    }

    #[inline]
    pub fn give_back(&mut self, slot: usize) {
        self.pool.release(slot);
        self.borrowed -= 1;
    }

    /// Closes the shared context, once no connection takes from it.
    pub fn close(&mut self) {
        self.shared = None;
    }

    /// Returns a slot to the shared context, which it came from.
    #[inline]
    pub fn recycle_shared(&mut self, slot: usize) {
        self.shared.as_mut().expect("the slot came from there").unposted.push(slot);
        self.post_shared();
    }

    /// Posts what the shared context lacks. It may refuse while the queue has much to be read.
    #[inline]
    pub fn post_shared(&mut self) {
        while let Some(SharedReceives { context, unposted, .. }) = &mut self.shared
            && let Some(&slot) = unposted.last()
            // SAFETY: the context is closed before the pool, and the connections before that.
            && unsafe { self.pool.receive(slot, &**context, SHARED_USER) }.is_ok()
        {
            unposted.pop();
        }
    }
}
