//! Posting operations: `node.to(rank).tag(7).send(&buffer)`.

use std::sync::Arc;

use weft_api::{
    Atomic, AtomicClass, AtomicOp, Buffers, Context, Datatype, Descriptor, Endpoint, Errno, Flags,
    Message, PeerId, RemoteSegment, Result, Rma, Segment,
};

use super::buffer::{Buffer, Span};
use super::ledger::Op;
use super::node::Node;

/// The local memory of an operation.
#[derive(Clone, Default)]
pub struct Local(Vec<Segment>, Vec<Descriptor>);

impl Local {
    pub fn buffers(&self) -> Buffers<'_> {
        let registered = self.1.iter().any(|descriptor| descriptor.0 != 0);
        Buffers { segments: &self.0, descriptors: if registered { &self.1 } else { &[] } }
    }
}

impl From<Vec<Span>> for Local {
    fn from(spans: Vec<Span>) -> Self {
        Self(spans.iter().map(|span| span.0).collect(), spans.iter().map(|span| span.1).collect())
    }
}

impl From<Span> for Local {
    fn from(span: Span) -> Self {
        vec![span].into()
    }
}

impl From<&Buffer> for Local {
    fn from(buffer: &Buffer) -> Self {
        buffer.all().into()
    }
}

impl From<()> for Local {
    fn from((): ()) -> Self {
        Self::default()
    }
}

/// What an atomic operation does, and with which memory.
#[derive(Clone)]
pub struct Update {
    pub class: AtomicClass,
    pub datatype: Datatype,
    pub op: AtomicOp,
    pub operand: Local,
    pub compare: Local,
    pub result: Local,
}

impl Update {
    pub fn new(op: AtomicOp, datatype: Datatype, operand: impl Into<Local>) -> Self {
        let (class, operand) = (AtomicClass::Base, operand.into());
        Self { class, datatype, op, operand, compare: ().into(), result: ().into() }
    }

    pub fn fetching(self, result: impl Into<Local>) -> Self {
        Self { class: AtomicClass::Fetch, result: result.into(), ..self }
    }

    pub fn comparing(self, compare: impl Into<Local>, result: impl Into<Local>) -> Self {
        Self { class: AtomicClass::Compare, compare: compare.into(), result: result.into(), ..self }
    }
}

/// An operation in the making. The `try_` calls post once; the others wait for room.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    node: &'a Node<'a>,
    endpoint: &'a Arc<dyn Endpoint>,
    peer: PeerId,
    tag: u64,
    ignore: u64,
    data: u64,
    flags: Flags,
    again: Option<Op>,
}

impl<'a> Post<'a> {
    pub fn new(node: &'a Node<'a>, peer: PeerId) -> Self {
        let (endpoint, flags) = (&node.endpoint, Flags::empty());
        Self { node, endpoint, peer, tag: 0, ignore: 0, data: 0, flags, again: None }
    }

    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self.flags(Flags::TAGGED) }
    }

    /// Sets the tag, and leaves it to the flags whether that counts.
    pub fn tag_bits(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// With a tag, or without.
    pub fn maybe(self, tag: Option<u64>) -> Self {
        tag.map_or(self, |tag| self.tag(tag))
    }

    pub fn ignore(self, ignore: u64) -> Self {
        Self { ignore, ..self }
    }

    pub fn data(self, data: u64) -> Self {
        Self { data, ..self.flags(Flags::REMOTE_CQ_DATA) }
    }

    pub fn flags(self, flags: Flags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub fn via(self, endpoint: &'a Arc<dyn Endpoint>) -> Self {
        Self { endpoint, ..self }
    }

    /// Under the context of an operation that has ended, as a claim is.
    pub fn again(self, op: Op) -> Self {
        Self { again: Some(op), ..self }
    }

    pub fn message(self, local: &Local, context: Context) -> Message<'_> {
        let Self { peer, tag, ignore, data, flags, .. } = self;
        Message { buffers: local.buffers(), peer, tag, ignore, data, context, flags }
    }

    pub fn rma<'b>(
        self,
        local: &'b Local,
        remote: &'b [RemoteSegment],
        context: Context,
    ) -> Rma<'b> {
        let Self { peer, data, flags, .. } = self;
        Rma { buffers: local.buffers(), peer, remote, data, context, flags }
    }

    fn once(self, call: impl FnOnce(Context) -> Result<()>) -> Result<Op> {
        let op = match self.again {
            Some(op) => self.node.reopen(op),
            None => self.node.expect(self.flags.contains(Flags::MULTI_RECV)),
        };
        call(op.0).map(|()| op).inspect_err(|_| self.node.forget(op))
    }

    #[track_caller]
    fn retry<T>(self, mut attempt: impl FnMut() -> Result<T>) -> T {
        let outcome = self.node.until("room to post", || match attempt() {
            Err(error) if error.errno() == Errno::EAGAIN => None,
            outcome => Some(outcome),
        });
        outcome.unwrap()
    }

    fn with_credit<T>(self, send: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.node.job.credits(&self.node.info) {
            Some((_, theirs)) => theirs.spend(send),
            None => send(),
        }
    }

    pub fn try_send(self, local: impl Into<Local>) -> Result<Op> {
        // SAFETY: cases keep a buffer until the operations on it have ended.
        self.once(|context| unsafe { self.endpoint.send(&self.message(&local.into(), context)) })
    }

    pub fn try_recv(self, local: impl Into<Local>) -> Result<Op> {
        // SAFETY: as for a send.
        let posted = self
            .once(|context| unsafe { self.endpoint.recv(&self.message(&local.into(), context)) })?;
        self.node.job.credits(&self.node.info).inspect(|(ours, _)| ours.grant());
        Ok(posted)
    }

    pub fn try_write(self, local: impl Into<Local>, remote: &[RemoteSegment]) -> Result<Op> {
        // SAFETY: as for a send.
        self.once(|context| unsafe {
            self.endpoint.write(&self.rma(&local.into(), remote, context))
        })
    }

    pub fn try_read(self, local: impl Into<Local>, remote: &[RemoteSegment]) -> Result<Op> {
        // SAFETY: as for a send.
        self.once(|context| unsafe {
            self.endpoint.read(&self.rma(&local.into(), remote, context))
        })
    }

    pub fn try_atomic(self, update: &Update, remote: &[RemoteSegment]) -> Result<Op> {
        let Update { class, datatype, op, .. } = *update;
        let (compare, result) = (update.compare.buffers(), update.result.buffers());
        self.once(|context| {
            let rma = self.rma(&update.operand, remote, context);
            // SAFETY: as for a send.
            unsafe { self.endpoint.atomic(&Atomic { rma, class, datatype, op, compare, result }) }
        })
    }

    pub fn try_inject(self, payload: &[u8]) -> Result<()> {
        self.endpoint.inject(payload, self.peer, self.tag, self.data, self.flags)
    }

    #[track_caller]
    pub fn send(self, local: impl Into<Local>) -> Op {
        let local = local.into();
        self.retry(|| self.with_credit(|| self.try_send(local.clone())))
    }

    #[track_caller]
    pub fn recv(self, local: impl Into<Local>) -> Op {
        let local = local.into();
        self.retry(|| self.try_recv(local.clone()))
    }

    #[track_caller]
    pub fn write(self, local: impl Into<Local>, remote: &[RemoteSegment]) -> Op {
        let local = local.into();
        self.retry(|| self.try_write(local.clone(), remote))
    }

    #[track_caller]
    pub fn read(self, local: impl Into<Local>, remote: &[RemoteSegment]) -> Op {
        let local = local.into();
        self.retry(|| self.try_read(local.clone(), remote))
    }

    #[track_caller]
    pub fn atomic(self, update: &Update, remote: &[RemoteSegment]) -> Op {
        self.retry(|| self.try_atomic(update, remote))
    }

    #[track_caller]
    pub fn inject(self, payload: &[u8]) {
        self.retry(|| self.with_credit(|| self.try_inject(payload)));
    }

    /// Sends the payload of a seed, and waits until it has left.
    #[track_caller]
    pub fn give(self, seed: usize, len: usize) {
        let buffer = self.node.payload(seed, len);
        self.node.done(self.flags(Flags::COMPLETION).send(&buffer));
    }

    /// Receives the payload of a seed, and checks it.
    #[track_caller]
    pub fn get(self, seed: usize, len: usize) -> (weft_api::Completion, PeerId) {
        let buffer = self.node.buffer(len);
        let outcome = self.node.outcome(self.flags(Flags::COMPLETION).recv(&buffer)).unwrap();
        assert_eq!(outcome.0.len, len, "the length of message {seed}");
        buffer.holds(seed);
        outcome
    }
}
