//! Endpoints, their contexts, and the description of what is posted to them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use weft_api::insight::{Census, DataPath};
use weft_api::{
    Address, Atomic, AtomicClass, AtomicOp, Bind, Buffers, Collective, Context, Endpoint,
    EndpointOption, Flags, Group, Message, MrMode, Operation, PeerId, Resource, Result, Rma,
    RxAttr, Token, TxAttr, downcast,
};

use super::{Hooked, Tag, unwrap_resource};
use crate::observer::{Kind, Post, Summary};

/// Which operations a bound queue or counter reports, each as `Bind` bits.
#[derive(Default)]
struct Reporting {
    queued: AtomicU64,
    selective: AtomicU64,
    counted: AtomicU64,
    /// The endpoint whose bindings serve a context that has none of its own.
    fallback: OnceLock<Arc<Reporting>>,
}

impl Reporting {
    fn has(&self, bits: fn(&Self) -> &AtomicU64, events: Bind) -> bool {
        bits(self).load(Ordering::Relaxed) & events.bits() != 0
            || self.fallback.get().is_some_and(|other| other.has(bits, events))
    }
}

pub struct HookedEndpoint {
    pub endpoint: Hooked<dyn Endpoint>,
    reporting: Arc<Reporting>,
    mr_mode: MrMode,
}

impl HookedEndpoint {
    pub fn new(endpoint: Hooked<dyn Endpoint>, mr_mode: MrMode) -> Self {
        Self { endpoint, reporting: Arc::default(), mr_mode }
    }

    pub fn post_triggered(
        &self,
        operation: Operation<'_>,
        proceed: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut post = self.describe(operation);
        post.summary.flags |= Flags::TRIGGER;
        self.tag().observer().post(&post, proceed)
    }

    fn tag(&self) -> &Tag {
        &self.endpoint.tag
    }

    fn inner(&self) -> &Arc<dyn Endpoint> {
        &self.endpoint.inner
    }

    fn post(&self, operation: Operation<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        self.tag().observer().post(&self.describe(operation), proceed)
    }

    fn describe<'a>(&self, operation: Operation<'a>) -> Post<'a> {
        let none = Buffers::default();
        let message = |kind, message: &Message<'_>| Summary {
            tag: message.tag,
            ignore: message.ignore,
            len: message.buffers.total(),
            ..self.summary(kind, message.peer, message.context, message.flags)
        };
        let rma = |kind, rma: &Rma<'_>| Summary {
            len: rma.remote.iter().fold(0, |sum, segment| segment.len.saturating_add(sum)),
            ..self.summary(kind, rma.peer, rma.context, rma.flags)
        };
        match operation {
            Operation::Send(send) => {
                self.with_buffers(message(Kind::Send, &send), [send.buffers, none], none)
            }
            Operation::Recv(recv) => {
                let fills = !recv.flags.intersects(Flags::PEEK | Flags::DISCARD);
                let output = if fills { recv.buffers } else { none };
                self.with_buffers(message(Kind::Recv, &recv), [none; 2], output)
            }
            Operation::Read(read) => {
                self.with_buffers(rma(Kind::Read, &read), [none; 2], read.buffers)
            }
            Operation::Write(write) => {
                self.with_buffers(rma(Kind::Write, &write), [write.buffers, none], none)
            }
            Operation::Atomic(Atomic { rma: base, class, op, compare, result, .. }) => {
                let operands = if op == AtomicOp::READ { none } else { base.buffers };
                let compare = if class == AtomicClass::Compare { compare } else { none };
                let result = if class == AtomicClass::Base { none } else { result };
                self.with_buffers(rma(Kind::Atomic, &base), [operands, compare], result)
            }
        }
    }

    fn summary(&self, kind: Kind, peer: PeerId, context: Context, flags: Flags) -> Summary {
        let endpoint = self.tag().object;
        Summary { endpoint, kind, peer, tag: 0, ignore: 0, context, flags, len: 0 }
    }

    fn with_buffers<'a>(
        &self,
        summary: Summary,
        inputs: [Buffers<'a>; 2],
        output: Buffers<'a>,
    ) -> Post<'a> {
        let (direction, events) = match summary.kind {
            Kind::Recv => (Bind::RECV, Bind::RECV),
            Kind::Send | Kind::Collective => (Bind::SEND, Bind::SEND),
            Kind::Read | Kind::Write | Kind::Atomic => (Bind::SEND, Bind::READ | Bind::WRITE),
        };
        let reported = !summary.flags.contains(Flags::SILENT)
            && self.reporting.has(|bound| &bound.queued, direction)
            && (summary.flags.contains(Flags::COMPLETION)
                || !self.reporting.has(|bound| &bound.selective, direction));
        let counted = self.reporting.has(|bound| &bound.counted, events);
        Post { summary, inputs, output, reported, counted, mr_mode: self.mr_mode }
    }

    fn adopt_context(&self, class: &'static str, inner: Arc<dyn Endpoint>) -> Arc<dyn Endpoint> {
        let context = Self::new(self.tag().adopt(class, inner), self.mr_mode);
        _ = context.reporting.fallback.set(self.reporting.clone());
        self.tag().observer().uses_addresses(context.tag().object, self.tag().object);
        Arc::new(context)
    }
}

impl Endpoint for HookedEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let (inner, object) = unwrap_resource(resource.clone())?;
        if matches!(inner, Resource::AddressVector(_)) {
            self.tag().observer().uses_addresses(self.tag().object, object);
        }
        let bind = || self.inner().bind(inner, flags);
        self.tag().control("ep_bind", format_args!("{object}, {flags:?}"), bind)?;
        let note = |bits: &AtomicU64| _ = bits.fetch_or(flags.bits(), Ordering::Relaxed);
        match resource {
            Resource::CompletionQueue(_) => {
                note(&self.reporting.queued);
                if flags.contains(Bind::SELECTIVE_COMPLETION) {
                    note(&self.reporting.selective);
                }
            }
            Resource::Counter(_) => note(&self.reporting.counted),
            Resource::Endpoint(shared) => {
                _ = downcast::<Self>(shared)?.reporting.fallback.set(self.reporting.clone());
            }
            _ => {}
        }
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        self.tag().control("enable", format_args!(""), || self.inner().enable())
    }

    fn address(&self) -> Result<Address> {
        self.tag().control("getname", format_args!(""), || self.inner().address())
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let set = || self.inner().set_address(address);
        self.tag().control("setname", format_args!("{address:02x?}"), set)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        self.tag().control("getopt", format_args!("{option}"), || self.inner().option(option))
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        let set = || self.inner().set_option(option, value);
        self.tag().control("setopt", format_args!("{option}, {value}"), set)
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let cancel = || self.inner().cancel(context);
        self.tag().control("cancel", format_args!("context {:#x}", context.0), cancel)
    }

    fn evict(&self, peer: PeerId) -> Result<()> {
        self.tag().control("evict", format_args!("peer {}", peer.0), || self.inner().evict(peer))
    }

    fn incoming(&self) -> Vec<(Context, Address, u64)> {
        self.inner().incoming()
    }

    fn census(&self, envelopes: usize) -> Result<Census> {
        self.inner().census(envelopes)
    }

    fn data_paths(&self) -> Result<Vec<DataPath>> {
        self.inner().data_paths()
    }

    fn room(&self) -> Result<(usize, usize)> {
        self.tag().control("size_left", format_args!(""), || self.inner().room())
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's own operation, unchanged.
        self.post(Operation::Send(*message), &|| unsafe { self.inner().send(message) })
    }

    fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        let segments = [payload.into()];
        let plain = Message::new(Buffers::new(&segments), peer, Context(0));
        let message = Message { tag, data, flags: flags | Flags::INJECT | Flags::SILENT, ..plain };
        self.post(Operation::Send(message), &|| {
            self.inner().inject(payload, peer, tag, data, flags)
        })
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's own operation, unchanged.
        self.post(Operation::Recv(*message), &|| unsafe { self.inner().recv(message) })
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's own operation, unchanged.
        self.post(Operation::Read(*rma), &|| unsafe { self.inner().read(rma) })
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's own operation, unchanged.
        self.post(Operation::Write(*rma), &|| unsafe { self.inner().write(rma) })
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        // SAFETY: the caller's own operation, unchanged.
        self.post(Operation::Atomic(*atomic), &|| unsafe { self.inner().atomic(atomic) })
    }

    unsafe fn collective(&self, collective: &Collective<'_>) -> Result<()> {
        let Collective { group, context, flags, count, datatype, .. } = *collective;
        let len = count.saturating_mul(datatype.size().unwrap_or(0));
        let summary = Summary { len, ..self.summary(Kind::Collective, group, context, flags) };
        let post = self.with_buffers(summary, Default::default(), Buffers::default());
        // SAFETY: the caller's own operation, unchanged.
        self.tag().observer().post(&post, &|| unsafe { self.inner().collective(collective) })
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        let connect = || self.inner().connect(address, data);
        self.tag().control("connect", format_args!("{address:02x?}"), connect)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        self.tag().control("accept", format_args!(""), || self.inner().accept(data))
    }

    fn shutdown(&self) -> Result<()> {
        self.tag().control("shutdown", format_args!(""), || self.inner().shutdown())
    }

    fn peer_address(&self) -> Result<Address> {
        self.tag().control("getpeer", format_args!(""), || self.inner().peer_address())
    }

    fn join_multicast(
        self: Arc<Self>,
        address: &[u8],
        flags: Flags,
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        let join = || self.inner().clone().join_multicast(address, flags, token);
        let group = self.tag().control("join", format_args!("{address:02x?}"), join)?;
        Ok(Arc::new(self.tag().adopt("group", group)))
    }

    fn join_collective(
        self: Arc<Self>,
        members: &[PeerId],
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        let join = || self.inner().clone().join_collective(members, token);
        let arguments = format_args!("{} members", members.len());
        let group = self.tag().control("join_collective", arguments, join)?;
        Ok(Arc::new(self.tag().adopt("group", group)))
    }

    fn tx_context(
        self: Arc<Self>,
        index: usize,
        attr: Option<&TxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().clone().tx_context(index, attr);
        let inner = self.tag().control("tx_context", format_args!("{index}"), open)?;
        Ok(self.adopt_context("transmit context", inner))
    }

    fn rx_context(
        self: Arc<Self>,
        index: usize,
        attr: Option<&RxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().clone().rx_context(index, attr);
        let inner = self.tag().control("rx_context", format_args!("{index}"), open)?;
        Ok(self.adopt_context("receive context", inner))
    }
}

impl Group for Hooked<dyn Group> {
    fn address(&self) -> PeerId {
        self.inner.address()
    }
}
