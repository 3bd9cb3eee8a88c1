//! A stream of messages, for which receives are always posted.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_io::Timer;
use futures_core::Stream;
use weft_api::Completion;

use crate::driver::{SlotId, State};
use crate::operation::Finish;
use crate::{Address, Buffer, Endpoint, Envelope, Local, Operation, Pool, Received, Result};

/// The most receives that are posted, and the most memory that more than two may take.
const DEPTH: usize = 16;
const MEMORY: usize = 64 << 20;

/// How long a message may be on its way in before those of other senders pass it.
const STALL: Duration = Duration::from_secs(1);

/// The messages that match one envelope, each sender's in order. Open it with [`Endpoint::messages`].
///
/// Each has its [`source`](Received::source), since a new sender becomes a peer. An error is about
/// one message or one lost link, and the stream goes on after it. Dropping it or its futures loses
/// no message: those that have come are left for the next receive. A sender that stops in
/// mid-message holds the others up for about a second.
#[must_use = "dropping it withdraws its receives"]
pub struct Messages<'a, T = Local> {
    endpoint: &'a Endpoint<T>,
    from: Envelope,
    /// Oldest first.
    posted: VecDeque<Operation<'a, Arrival, T>>,
    depth: usize,
    /// What its buffers are like.
    capacity: usize,
    pool: Option<Pool>,
    spare: Vec<Buffer>,
    /// When to look whether the oldest receive has stalled. Nothing reads the clock while messages flow.
    stall_due: Option<Instant>,
    timer: Timer,
}

/// A message, with its sender's address if that is no peer yet.
pub struct Arrival(Received, Option<Address>);

impl Finish for Arrival {
    fn finish(state: &mut State, slot: SlotId, completion: Completion) -> Self {
        let sender = state.sender_of(slot);
        let received = Received::finish(state, slot, completion);
        match sender {
            Ok(peer) => Self(Received { source: Some(peer), ..received }, None),
            Err(address) => Self(received, address),
        }
    }
}

impl<'a, T> Messages<'a, T> {
    pub(crate) fn open(endpoint: &'a Endpoint<T>, from: Envelope, first: Buffer) -> Self {
        endpoint.driver.with(State::welcome_strangers);
        let (capacity, pool) = (first.capacity(), first.pool().cloned());
        let depth = (MEMORY / capacity.max(1)).clamp(2, DEPTH);
        let (posted, spare) = (VecDeque::with_capacity(depth), vec![first]);
        let (stall_due, timer) = (None, Timer::never());
        let mut messages =
            Self { endpoint, from, posted, depth, capacity, pool, spare, stall_due, timer };
        // It has a buffer, so one receive is posted.
        _ = messages.refill();
        messages
    }

    /// The next message.
    pub async fn recv(&mut self) -> Result<Received> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Blocks until the next message.
    pub fn wait(&mut self) -> Result<Received> {
        self.wait_for(Duration::MAX).map(|message| message.expect("there is no deadline"))
    }

    /// The next message, if one comes within `timeout`, which may be zero.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<Option<Received>> {
        let mut start = None;
        loop {
            self.refill()?;
            if let Some(outcome) = self.posted[0].try_take() {
                return self.hand_out(outcome).map(Some);
            }
            let now = Instant::now();
            let left = timeout.saturating_sub(now - *start.get_or_insert(now));
            let Some(stall_due) = self.check_for_stall(now) else { continue };
            if left.is_zero() {
                return Ok(None);
            }
            self.posted[0].ends_within(left.min(stall_due - now));
        }
    }

    /// Gives a message's buffer back, which spares the stream a new one.
    pub fn recycle(&mut self, buffer: Buffer) {
        if buffer.capacity() >= self.capacity && self.spare.len() < self.depth {
            self.spare.push(buffer);
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Received>> {
        loop {
            self.refill()?;
            if let Poll::Ready(outcome) = Pin::new(&mut self.posted[0]).poll(context) {
                return Poll::Ready(self.hand_out(outcome));
            }
            // One that is set for earlier only wakes the task once in vain.
            if let Some(stall_due) = self.check_for_stall(Instant::now()) {
                if !self.timer.will_fire() {
                    self.timer.set_at(stall_due);
                }
                ready!(Pin::new(&mut self.timer).poll(context));
            }
        }
    }

    /// Returns when to look again, or `None` if it has withdrawn the receives. That keeps the order of
    /// the stalled sender's messages, and lets the next receives take those of the others.
    fn check_for_stall(&mut self, now: Instant) -> Option<Instant> {
        if self.stall_due.take_if(|due| *due <= now).is_some() && self.posted[0].is_incoming() {
            self.withdraw();
            return None;
        }
        Some(*self.stall_due.get_or_insert(now + STALL))
    }

    /// Newest first, so that none is given the message of another.
    fn withdraw(&mut self) {
        while self.posted.pop_back().is_some() {}
    }

    fn hand_out(&mut self, outcome: Result<Arrival>) -> Result<Received> {
        self.posted.pop_front();
        self.stall_due = None;
        let Arrival(mut received, stranger) = outcome?;
        if let Some(address) = stranger {
            received.source = self.endpoint.insert(&address).ok();
        }
        Ok(received)
    }

    /// Posts what there are buffers for. An error says that nothing is posted.
    fn refill(&mut self) -> Result<()> {
        while self.posted.len() < self.depth {
            let buffer = match (self.spare.pop(), &self.pool) {
                (Some(buffer), _) => buffer,
                (None, None) => Buffer::zeroed(self.capacity),
                (None, Some(pool)) => match pool.take(self.capacity) {
                    Ok(buffer) => buffer,
                    Err(_) if !self.posted.is_empty() => break,
                    Err(_) if pool.placement().is_host() => Buffer::zeroed(self.capacity),
                    Err(error) => return Err(error),
                },
            };
            self.posted.push_back(self.endpoint.receive(self.from, buffer, true));
        }
        Ok(())
    }
}

impl<T> Drop for Messages<'_, T> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// It never ends.
impl<T> Stream for Messages<'_, T> {
    type Item = Result<Received>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll(context).map(Some)
    }
}

impl<T> fmt::Debug for Messages<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messages").field("from", &self.from).finish_non_exhaustive()
    }
}
