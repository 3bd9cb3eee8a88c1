//! One endpoint with its registered memory, on the unsafe layer, which alone takes device buffers.

use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use weft::raw::{
    self, Access, Atomic, AtomicClass, AtomicOp, Bind, Buffers, Completion, Context, Datatype,
    Descriptor, Errno, Flags, MemoryRegion, Message, MrMode, Parts, PeerId, Registration,
    RemoteSegment, Resource, Rma,
};

use super::memory::{Memory, Place};
use super::plan::{self, Plan, Verb};
use crate::control::Control;
use crate::session::Session;

/// The session's one peer, as the first entry of its table.
const PEER: PeerId = PeerId(0);

/// Where an atomic operation's result goes, counted from its operand.
const RESULT_OFFSET: usize = 16;

/// Fields drop in order: the endpoint, then the region, and only then the memory.
pub struct Link {
    pub parts: Parts,
    _region: Option<Arc<dyn MemoryRegion>>,
    descriptor: Option<Descriptor>,
    pub memory: Memory,
    /// A `fi_context2` for each operation in flight, which only the provider touches.
    contexts: Vec<[usize; 8]>,
    /// The key of the peer's memory, and the address of its first byte.
    remote: (u64, u64),
    verb: Verb,
    tagged: Flags,
}

impl Link {
    pub fn new(session: Session, plan: &Plan, place: Place, control: &Control) -> Result<Self> {
        // SAFETY: only this thread uses the parts.
        let parts = unsafe { session.endpoint.into_raw() };
        let memory = Memory::new(place, plan.memory())?;
        let (mode, placement) = (parts.info.domain.mr_mode, memory.placement());
        let mut access = Access::SEND | Access::RECV | Access::READ | Access::WRITE;
        access.set(Access::REMOTE_READ | Access::REMOTE_WRITE, plan.test.is_one_sided());
        let mut region = None;
        if plan.test.is_one_sided() || mode.contains(MrMode::LOCAL) || !placement.is_host() {
            let (kind, device) = (placement.kind, placement.device);
            let segments = &[memory.whole()];
            let request = Registration::new(segments, access).on_device(kind, device);
            // SAFETY: the memory is dropped after the region, here and in `Link`.
            let registered = unsafe { Arc::clone(&parts.domain).register(&request) };
            let region = region.insert(registered.context("cannot register the buffers")?);
            if mode.contains(MrMode::ENDPOINT) {
                region.bind(Resource::Endpoint(Arc::clone(&parts.endpoint)), Bind::empty())?;
                region.enable()?;
            }
        }
        let base = if mode.contains(MrMode::VIRT_ADDR) { memory.whole().base as u64 } else { 0 };
        plan::send(control, &(region.as_ref().map_or(0, |region| region.key()), base))?;
        Ok(Self {
            remote: plan::receive(control)?,
            descriptor: region.as_ref().map(|region| region.descriptor()),
            contexts: vec![[0; 8]; plan.depth + plan.receive_depth() + 1],
            verb: plan.test.verb(),
            tagged: if plan.test.verb() == Verb::Tagged { Flags::TAGGED } else { Flags::empty() },
            _region: region,
            parts,
            memory,
        })
    }

    #[inline]
    fn context(&mut self, ticket: usize) -> Context {
        assert!(ticket < self.contexts.len());
        Context(self.contexts.as_mut_ptr().wrapping_add(ticket).expose_provenance())
    }

    /// The ticket that a completed operation was posted with.
    #[inline]
    pub fn ticket(&self, completion: &Completion) -> usize {
        (completion.context.0 - self.contexts.as_ptr().addr()) / size_of::<[usize; 8]>()
    }

    /// Posts a receive. Like the other posting calls, it returns false if there is no room.
    #[inline]
    pub fn receive(&mut self, ticket: usize, offset: usize, len: usize) -> Result<bool> {
        let (context, segments) = (self.context(ticket), [self.memory.range(offset, len)]);
        let buffers = Buffers { segments: &segments, descriptors: self.descriptor.as_slice() };
        let message = Message { flags: self.tagged, ..Message::new(buffers, PeerId::ANY, context) };
        // SAFETY: the memory outlives the endpoint, and Rust code only copies it between uses.
        accepted(unsafe { self.parts.endpoint.recv(&message) })
    }

    #[inline]
    pub fn send(&mut self, ticket: usize, offset: usize, len: usize) -> Result<bool> {
        let (context, segments) = (self.context(ticket), [self.memory.range(offset, len)]);
        let buffers = Buffers { segments: &segments, descriptors: self.descriptor.as_slice() };
        let message = Message { flags: self.tagged, ..Message::new(buffers, PEER, context) };
        // SAFETY: as for a receive.
        accepted(unsafe { self.parts.endpoint.send(&message) })
    }

    #[inline]
    pub fn inject(&self, offset: usize, len: usize) -> Result<bool> {
        assert!(self.memory.placement().is_host());
        // SAFETY: this is host memory, and nothing writes the buffers that sends start from.
        let payload =
            unsafe { std::slice::from_raw_parts(self.memory.range(offset, len).base, len) };
        accepted(self.parts.endpoint.inject(payload, PEER, 0, 0, self.tagged))
    }

    /// Posts the test's one-sided operation, which completes once it has taken effect.
    #[inline]
    pub fn reach(
        &mut self,
        ticket: usize,
        offset: usize,
        target: usize,
        len: usize,
    ) -> Result<bool> {
        let (context, segments) = (self.context(ticket), [self.memory.range(offset, len)]);
        let descriptors = self.descriptor.as_slice();
        let (key, base) = self.remote;
        let rma = Rma {
            buffers: Buffers { segments: &segments, descriptors },
            peer: PEER,
            remote: &[RemoteSegment { address: base.wrapping_add(target as u64), len, key }],
            data: 0,
            context,
            flags: Flags::empty(),
        };
        let endpoint = &self.parts.endpoint;
        // SAFETY: as for a receive.
        accepted(unsafe {
            match self.verb {
                Verb::Read => endpoint.read(&rma),
                Verb::Atomic => endpoint.atomic(&Atomic {
                    rma,
                    class: AtomicClass::Fetch,
                    datatype: Datatype::UINT64,
                    op: AtomicOp::SUM,
                    compare: Buffers::default(),
                    result: Buffers {
                        segments: &[self.memory.range(offset + RESULT_OFFSET, len)],
                        descriptors,
                    },
                }),
                _ => endpoint.write(&Rma { flags: Flags::DELIVERY_COMPLETE, ..rma }),
            }
        })
    }

    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<Completion>]) -> Result<&'a [Completion]> {
        match self.parts.queue.read(room, &mut []) {
            Ok(completions) => Ok(completions),
            Err(error) => {
                let failure = self.parts.queue.read_failure();
                Err(failure.map_or(error, |failure| failure.error)).context("an operation failed")
            }
        }
    }
}

#[inline]
fn accepted(outcome: raw::Result<()>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.errno() == Errno::EAGAIN => Ok(false),
        Err(error) => Err(error).context("an operation was refused"),
    }
}
