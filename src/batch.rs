//! Many reads and writes as one operation.

use std::fmt;

use weft_api::Completion;

use crate::driver::{SlotId, State};
use crate::operation::Finish;
use crate::{Buffer, Key};

/// Reads and writes of one peer's memory, which [`submit`](crate::Endpoint::submit) starts together,
/// in no order, and hands back with one result. Submit it again, or drain and refill it: neither
/// allocates.
///
/// ```no_run
/// # use weft::{Batch, Buffer, Endpoint, Key, Peer};
/// # fn f(endpoint: &Endpoint, peer: Peer, keys: &[Key], pages: Vec<Buffer>) -> weft::Result<()> {
/// let mut batch = Batch::new();
/// for (&key, page) in keys.iter().zip(pages) {
///     batch.write(key, page);
/// }
/// batch.notify(7);
/// let pages: Vec<Buffer> = endpoint.submit(peer, batch).wait()?.drain().collect();
/// # Ok(()) }
/// ```
///
/// A slice in flight cannot be touched:
///
/// ```compile_fail,E0382
/// # fn f(endpoint: &weft::Endpoint, peer: weft::Peer, mut batch: weft::Batch) {
/// let transfer = endpoint.submit(peer, batch);
/// let page = batch.drain().next();
/// # }
/// ```
///
/// Nor can a view of it be kept from before:
///
/// ```compile_fail,E0505
/// # fn f(endpoint: &weft::Endpoint, peer: weft::Peer, batch: weft::Batch) {
/// let page = batch.buffers().next().unwrap();
/// let transfer = endpoint.submit(peer, batch);
/// println!("{}", page[0]);
/// # }
/// ```
#[derive(Default)]
pub struct Batch {
    pub(crate) accesses: Vec<Access>,
    pub(crate) notification: Option<u64>,
}

pub(crate) struct Access {
    pub(crate) writes: bool,
    pub(crate) key: Key,
    pub(crate) buffer: Buffer,
}

impl Batch {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a write of the buffer's contents.
    pub fn write(&mut self, to: Key, buffer: impl Into<Buffer>) -> &mut Self {
        self.accesses.push(Access { writes: true, key: to, buffer: buffer.into() });
        self
    }

    /// Adds a read that fills the buffer's length.
    pub fn read(&mut self, from: Key, buffer: Buffer) -> &mut Self {
        self.accesses.push(Access { writes: false, key: from, buffer });
        self
    }

    /// Has the peer get an empty message with this tag once all has landed, and none if anything
    /// fails. It awaits that with `recv(peer.tag(tag), Buffer::default())`. Needs
    /// [`Caps::TAGGED`](crate::Caps::TAGGED).
    ///
    /// The message leaves when this endpoint is driven, as by waiting for the batch. If that is
    /// dropped instead, Weft sees to it.
    pub fn notify(&mut self, tag: u64) -> &mut Self {
        self.notification = Some(tag);
        self
    }

    /// How many reads and writes it has.
    pub fn len(&self) -> usize {
        self.accesses.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.accesses.is_empty()
    }

    /// The buffers, in the order in which they were added.
    pub fn buffers(&self) -> impl DoubleEndedIterator<Item = &Buffer> + ExactSizeIterator {
        self.accesses.iter().map(|access| &access.buffer)
    }

    /// The same, to change.
    pub fn buffers_mut(
        &mut self,
    ) -> impl DoubleEndedIterator<Item = &mut Buffer> + ExactSizeIterator {
        self.accesses.iter_mut().map(|access| &mut access.buffer)
    }

    /// Takes the buffers out, and leaves it empty and without a notification.
    pub fn drain(&mut self) -> impl DoubleEndedIterator<Item = Buffer> + ExactSizeIterator {
        self.notification = None;
        self.accesses.drain(..).map(|access| access.buffer)
    }
}

impl Finish for Batch {
    fn finish(state: &mut State, slot: SlotId, _: Completion) -> Self {
        let batch = state.operations.take_batch(slot);
        state.operations.release(slot);
        batch
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} reads and writes)", self.len())
    }
}
