//! The handle on one operation, and the three ways to wait for it.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use weft_api::Completion;

use crate::driver::{Driver, Guard, SlotId, State, wait};
use crate::{Buffer, Endpoint, Error, Local, Result};

/// What an [`Operation`] can end with: a [`Buffer`], a [`Received`](crate::Received),
/// a [`Batch`](crate::Batch), a [`Group`](crate::Group), an [`Element`](crate::Element), a vector of those, or nothing.
pub trait Outcome: Finish {}

impl<R: Finish> Outcome for R {}

/// Seals [`Outcome`]. Dispatch on the type lets `wait` build the outcome in its caller's registers.
pub trait Finish {
    /// Turns the slot of an operation that succeeded into its outcome, and releases it.
    fn finish(state: &mut State, slot: SlotId, completion: Completion) -> Self;
}

impl Finish for Buffer {
    #[inline(always)]
    fn finish(state: &mut State, slot: SlotId, _: Completion) -> Self {
        state.operations.release(slot)
    }
}

/// An operation that has started. It owns its buffer, and hands it back with its outcome `R`.
///
/// Block with [`wait`](Self::wait), poll with [`is_done`](Self::is_done), or `.await` it on any
/// executor. Each of these drives all operations of the endpoint.
///
/// Dropping it cancels a receive. A message that has already matched is left, in order, for the
/// next receive that accepts it, so `select!` and time-outs lose none. Any other operation runs
/// on, unobserved.
///
/// A buffer in flight cannot be touched:
///
/// ```compile_fail,E0382
/// # fn f(endpoint: &weft::Endpoint, peer: weft::Peer) {
/// let mut buffer = weft::Buffer::zeroed(8);
/// let send = endpoint.send(peer, buffer);
/// buffer[0] = 1;
/// # }
/// ```
///
/// Nor can a view of it be kept from before:
///
/// ```compile_fail,E0505
/// # fn f(endpoint: &weft::Endpoint) {
/// let buffer = weft::Buffer::zeroed(8);
/// let view = &buffer[..];
/// let receive = endpoint.recv(weft::Peer::ANY, buffer);
/// println!("{view:?}");
/// # }
/// ```
///
/// Nor can the endpoint go first:
///
/// ```compile_fail,E0505
/// # fn f(endpoint: weft::Endpoint) {
/// let receive = endpoint.recv(weft::Peer::ANY, weft::Buffer::zeroed(8));
/// drop(endpoint);
/// receive.wait();
/// # }
/// ```
#[must_use = "an operation reports its failure only to those who wait for it"]
pub struct Operation<'a, R, T = Local> {
    endpoint: &'a Endpoint<T>,
    /// `None` once `.await` has taken the outcome.
    slot: Option<SlotId>,
    outcome: PhantomData<fn() -> R>,
}

impl<'a, R: Outcome, T> Operation<'a, R, T> {
    #[inline(always)]
    pub(crate) fn start(
        endpoint: &'a Endpoint<T>,
        start: impl FnOnce(&mut State) -> SlotId,
    ) -> Self {
        Self { endpoint, slot: Some(endpoint.driver.with(start)), outcome: PhantomData }
    }

    /// Gives up the duty to end an operation of that endpoint.
    pub(crate) fn take_slot(mut self, endpoint: &Endpoint<T>) -> Option<SlotId> {
        assert!(std::ptr::eq(self.endpoint, endpoint), "the operation is another endpoint's");
        self.slot.take()
    }

    /// A handle on what [`take_slot`](Self::take_slot) gave for that endpoint and outcome.
    pub(crate) fn resume(endpoint: &'a Endpoint<T>, slot: Option<SlotId>) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { endpoint, slot, outcome: PhantomData })
    }

    /// Drives the endpoint once, and takes the outcome if there is one.
    pub(crate) fn try_take(&mut self) -> Option<Result<R>> {
        try_take(&self.endpoint.driver, &mut self.slot)
    }

    /// Whether it is a receive whose message is on its way in.
    pub(crate) fn is_incoming(&self) -> bool {
        self.endpoint.driver.with(|state| state.is_incoming(self.slot()))
    }

    /// Drives the endpoint once, and says whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.endpoint.driver.with(|state| state.poll_once(self.slot()))
    }

    /// Blocks until the operation ends. It polls for some microseconds, and then sleeps.
    #[inline(always)]
    pub fn wait(self) -> Result<R> {
        let this = ManuallyDrop::new(self);
        let (driver, slot) = (&this.endpoint.driver, this.slot());
        let mut guard = driver.enter();
        let completion = loop {
            match guard.take_success(slot) {
                Some(completion) => break completion,
                None => guard = success(driver, guard, slot)?,
            }
        };
        Ok(guard.finish(
            #[inline(always)]
            |state| R::finish(state, slot, completion),
        ))
    }

    /// Blocks for at most `timeout`, and says whether [`wait`](Self::wait) would return at once.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        wait::block(&self.endpoint.driver, self.slot(), Instant::now().checked_add(timeout))
    }

    /// Makes the operation end with [`Errno::ECANCELED`](crate::Errno::ECANCELED), unless it is
    /// too far along. Wait for it either way.
    pub fn cancel(&self) {
        self.endpoint.driver.with(|state| state.cancel(self.slot()));
    }

    #[inline]
    fn slot(&self) -> SlotId {
        self.slot.expect("the operation's outcome was already taken")
    }
}

/// Waits for the operation to end, and stays inside if it has succeeded.
#[inline(never)]
fn success<'a>(driver: &'a Arc<Driver>, guard: Guard<'a>, slot: SlotId) -> Result<Guard<'a>> {
    let guard = wait::block_inside(driver, guard, slot, None).expect("there is no deadline");
    match guard.operations[slot].error {
        None => Ok(guard),
        Some(_) => Err(guard.finish(|state| failure(state, slot))),
    }
}

#[cold]
fn failure(state: &mut State, slot: SlotId) -> Error {
    let mut batch = state.operations.take_batch(slot);
    match state.operations.release_failed(slot) {
        (cause, buffer) if batch.is_empty() => Error::new(cause, buffer),
        (cause, _) => Error::with_buffers(cause, batch.drain().collect()),
    }
}

impl<R: Outcome, T> Future for Operation<'_, R, T> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        poll(&self.endpoint.driver, &mut self.slot, context)
    }
}

/// Takes the slot along with its outcome, if it has one. That is one call, since another thread that
/// drops a receive may take this one's message back.
fn try_take<R: Outcome>(driver: &Driver, held: &mut Option<SlotId>) -> Option<Result<R>> {
    let slot = held.expect("the operation's outcome was already taken");
    driver.with(|state| {
        state.advance_to(slot, 1).then(|| {
            *held = None;
            match state.take_success(slot) {
                Some(completion) => Ok(R::finish(state, slot, completion)),
                None => Err(failure(state, slot)),
            }
        })
    })
}

/// The same for a task, which is woken once there is one.
pub(crate) fn poll<R: Outcome>(
    driver: &Arc<Driver>,
    held: &mut Option<SlotId>,
    context: &mut Context<'_>,
) -> Poll<Result<R>> {
    loop {
        match (*held, try_take(driver, held)) {
            (Some(slot), None) => ready!(wait::subscribe(driver, slot, context.waker())),
            (_, outcome) => return outcome.map_or(Poll::Pending, Poll::Ready),
        }
    }
}

impl<R, T> Drop for Operation<'_, R, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            abandon(&self.endpoint.driver, slot);
        }
    }
}

#[inline(never)]
pub(crate) fn abandon(driver: &Arc<Driver>, slot: SlotId) {
    if driver.with(|state| state.abandon(slot)) {
        wait::leave_to_reactor(driver);
    }
}

impl<R, T> fmt::Debug for Operation<'_, R, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
