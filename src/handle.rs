//! Endpoints and operations that borrow nothing, for tasks.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::driver::SlotId;
use crate::{
    AtomicOp, Batch, Buffer, Element, Endpoint, Envelope, Key, Operation, Outcome, Peer, Received,
    Result, Shared, operation,
};

/// An endpoint that is cheap to clone, and whose operations can be given to `tokio::spawn` as they
/// are. It closes with the last of its clones and operations.
///
/// A [`Domain`](crate::Domain) opens these, and [`Endpoint::into_handle`] makes one. It
/// dereferences to the endpoint, for all other calls.
#[derive(Clone, Debug)]
pub struct Handle(Arc<Endpoint<Shared>>);

macro_rules! owned {
    ($($name:ident $(<$element:ident>)? ($($argument:ident: $type:ty),*) -> $outcome:ty;)*) => {$(
        #[doc = concat!("As [`Endpoint::", stringify!($name), "`].")]
        pub fn $name $(<$element: Element>)? (&self, $($argument: $type),*) -> OwnedOperation<$outcome> {
            self.start(|endpoint| endpoint.$name($($argument),*))
        }
    )*};
}

impl Handle {
    pub(crate) fn new(endpoint: Endpoint<Shared>) -> Self {
        Self(Arc::new(endpoint))
    }

    owned! {
        send(to: impl Into<Envelope>, buffer: impl Into<Buffer>) -> Buffer;
        recv(from: impl Into<Envelope>, buffer: Buffer) -> Received;
        read(peer: Peer, from: Key, buffer: Buffer) -> Buffer;
        write(peer: Peer, to: Key, buffer: impl Into<Buffer>) -> Buffer;
        submit(peer: Peer, batch: Batch) -> Batch;
        update<N>(peer: Peer, at: Key, op: AtomicOp, operand: N) -> ();
        fetch_update<N>(peer: Peer, at: Key, op: AtomicOp, operand: N) -> N;
        compare_swap<N>(peer: Peer, at: Key, expected: N, new: N) -> N;
    }

    /// Any other operation, as in `handle.start(|endpoint| endpoint.barrier(group))`.
    ///
    /// # Panics
    /// If the operation is another endpoint's.
    pub fn start<'a, R: Outcome>(
        &'a self,
        start: impl FnOnce(&'a Endpoint<Shared>) -> Operation<'a, R, Shared>,
    ) -> OwnedOperation<R> {
        let slot = start(&self.0).take_slot(&self.0);
        OwnedOperation { handle: self.clone(), slot, outcome: PhantomData }
    }
}

impl Deref for Handle {
    type Target = Endpoint<Shared>;

    fn deref(&self) -> &Endpoint<Shared> {
        &self.0
    }
}

/// An [`Operation`] that keeps its endpoint open, and so may go to any thread or task.
#[must_use = "an operation reports its failure only to those who wait for it"]
#[derive(Debug)]
pub struct OwnedOperation<R> {
    handle: Handle,
    slot: Option<SlotId>,
    outcome: PhantomData<fn() -> R>,
}

impl<R: Outcome> OwnedOperation<R> {
    /// As [`Operation::is_done`].
    pub fn is_done(&self) -> bool {
        Operation::<R, _>::resume(&self.handle, self.slot).is_done()
    }

    /// As [`Operation::wait`].
    pub fn wait(mut self) -> Result<R> {
        ManuallyDrop::into_inner(Operation::resume(&self.handle, self.slot.take())).wait()
    }

    /// As [`Operation::ends_within`].
    pub fn ends_within(&self, timeout: Duration) -> bool {
        Operation::<R, _>::resume(&self.handle, self.slot).ends_within(timeout)
    }

    /// As [`Operation::cancel`].
    pub fn cancel(&self) {
        Operation::<R, _>::resume(&self.handle, self.slot).cancel();
    }
}

impl<R: Outcome> Future for OwnedOperation<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { handle, slot, .. } = &mut *self;
        operation::poll(&handle.driver, slot, context)
    }
}

impl<R> Drop for OwnedOperation<R> {
    fn drop(&mut self) {
        self.slot.inspect(|&slot| operation::abandon(&self.handle.driver, slot));
    }
}
