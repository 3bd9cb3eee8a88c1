//! The data path of an enabled endpoint or context: it turns the application's pointers into
//! buffers, takes the worker's lock, and tries a fast path before the general one.

use std::any::{Any, TypeId};
use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, thread};

use weft_api::{
    Atomic, AtomicClass, AtomicOp, Buffers, Collective, Context, Errno, Flags, Message, PeerId,
    Result, Rma, Segment,
};
use weft_connect::polling_pause;
use weft_domain::{Guard, Resources, State};
use weft_transport::CellTransport;

use super::Worker;
use super::domain::DomainHandle;
use crate::completion::Bindings;
use crate::device::Devices;
use crate::endpoint::Poller;
use crate::engine::Engine;
use crate::fast_path::{self, FastPaths, qualify};
use crate::limits::INJECT;
use crate::memory::{Buffer, Run};
use crate::message::send_report;
use crate::post;
use crate::rma::AtomicBuffers;

/// How long posts wait for a scalable peer's first answer, before they get `EAGAIN`.
const INQUIRY: Duration = Duration::from_millis(500);

/// A way to inject, which may take the endpoint's transport to be of a certain type.
type Inject = unsafe fn(&Poster, &[u8], PeerId, u64, u64, Flags) -> Result<()>;

/// Which fast paths the endpoints of a fabric take.
#[derive(Clone, Copy)]
pub struct Paths {
    pub poller: Poller,
    is_fast: bool,
    /// Over shared memory the call to the transport is a large part of an inject's cost. So this
    /// one is compiled for a type of transport.
    inject_cell: Option<(TypeId, Inject)>,
}

impl Paths {
    pub fn general() -> Self {
        let poller = Poller::new::<crate::endpoint::NoShortcuts>();
        Self { poller, is_fast: false, inject_cell: None }
    }

    pub fn fast() -> Self {
        Self { poller: Poller::new::<FastPaths>(), is_fast: true, inject_cell: None }
    }

    pub fn compiled_for<T: CellTransport>() -> Self {
        let inject_cell = Some((TypeId::of::<T>(), Poster::inject_cell::<T> as Inject));
        Self { poller: Poller::compiled_for::<T, FastPaths>(), is_fast: true, inject_cell }
    }
}

pub struct Poster {
    bindings: Bindings,
    worker: Worker,
    devices: Option<Arc<Devices>>,
    has_registrations: Arc<AtomicBool>,
    is_fast: bool,
    inject: Inject,
}

impl Poster {
    pub fn new(bindings: Bindings, worker: Worker, domain: &DomainHandle) -> Self {
        let (devices, paths) = (domain.devices.clone(), domain.paths);
        // An endpoint that is not yet enabled may take another address, and with it another transport.
        let transport = (worker.lock().endpoints.set.get(bindings.endpoint))
            .filter(|endpoint| endpoint.state.is_enabled())
            .map(|endpoint| (endpoint.transport() as &dyn Any).type_id());
        // Without FI_MR_HMEM, an injected payload may be on a device too.
        let is_host = devices.as_ref().is_none_or(|devices| devices.described);
        let inject = match paths.inject_cell {
            _ if !paths.is_fast || !is_host => Self::inject_by_sending,
            Some((kind, inject)) if Some(kind) == transport && bindings.send.counter.is_none() => {
                inject
            }
            _ => Self::inject_plain,
        };
        let has_registrations = domain.has_registrations.clone();
        Self { bindings, worker, devices, has_registrations, is_fast: paths.is_fast, inject }
    }

    pub fn bindings(&self) -> &Bindings {
        &self.bindings
    }

    /// # Safety
    /// As for [`Buffer::new`].
    #[inline(always)]
    unsafe fn buffer(&self, buffers: &Buffers<'_>) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::new(buffers, self.devices.as_deref()) }?;
        Ok(if self.is_described(buffers) {
            buffer.described_by(buffers.descriptors)
        } else {
            buffer
        })
    }

    /// Whether their descriptors may lead to registrations.
    #[inline(always)]
    fn is_described(&self, buffers: &Buffers<'_>) -> bool {
        self.has_registrations.load(Relaxed) && buffers.descriptors.iter().any(|it| it.0 != 0)
    }

    /// The buffers, if they are one range that is known to be the host's, for a fast path. A long
    /// one that is registered has more to gain from that.
    ///
    /// # Safety
    /// As for [`Run::new`].
    #[inline(always)]
    unsafe fn plain(&self, buffers: &Buffers<'_>) -> Option<Run> {
        let (&[only], true) = (buffers.segments, self.is_fast) else { return None };
        let descriptor = || buffers.descriptors.first().copied().unwrap_or_default();
        let is_host = self.devices.as_ref().is_none_or(|devices| devices.means_host(descriptor()));
        let is_plain = is_host && (only.len <= INJECT || !self.is_described(buffers));
        // SAFETY: the caller's promise.
        is_plain.then(|| unsafe { Run::new(only) })
    }

    /// Takes the general path, and again in case the peer is new in a shared address vector.
    #[inline(always)]
    fn post<'a>(
        &'a self,
        mut state: Guard<'a, State<Engine>>,
        post: impl Fn(&mut Engine, &mut Resources, &Bindings) -> Result<()>,
    ) -> Result<()> {
        let attempt = |state: &mut State<Engine>| {
            post(&mut state.endpoints, &mut state.resources, &self.bindings)
        };
        let mut is_first = true;
        loop {
            match attempt(&mut state) {
                Err(error) if error.errno() == Errno::EINVAL && std::mem::take(&mut is_first) => {
                    state = self.learn_addresses(state).ok_or(error)?;
                }
                Err(error) if error.errno() == Errno::EAGAIN => {
                    state = self.await_member(state).ok_or(error)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Pauses without the lock while a scalable peer's head is about to say where a context is.
    /// Programs do not expect their first post to be refused.
    #[cold]
    fn await_member(
        &self,
        mut state: Guard<'_, State<Engine>>,
    ) -> Option<Guard<'_, State<Engine>>> {
        let routes = &mut state.endpoints.set.get_mut(self.bindings.endpoint)?.state.routes;
        let waited = routes.take_awaited()?.elapsed();
        drop(state);
        (waited < INQUIRY).then(|| thread::sleep(polling_pause(waited)))?;
        Some(self.worker.lock())
    }

    /// Lets go of the lock meanwhile.
    #[cold]
    fn learn_addresses(&self, state: Guard<'_, State<Engine>>) -> Option<Guard<'_, State<Engine>>> {
        let set = &state.endpoints.set;
        let table = match self.bindings.rx {
            Some(rx) => set.worker.rx_contexts[rx].table(),
            None => set.get(self.bindings.endpoint).and_then(|endpoint| endpoint.state.rx.table()),
        };
        drop(state);
        self.worker.refresh_addresses(table?).ok().map(|_| self.worker.lock())
    }

    /// # Safety
    /// As for posting the send.
    #[inline(always)]
    pub unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise; the engine copies an injected payload before returning.
        match unsafe { self.plain(&message.buffers) } {
            Some(payload) if qualify::is_plain_send(message.flags, payload.len()) => {
                self.send_plain(payload, || *message)
            }
            // SAFETY: as above.
            _ => unsafe { self.send_otherwise(message) },
        }
    }

    /// `message` makes the description, of which the fast path needs little.
    #[inline(always)]
    fn send_plain<'a>(&self, payload: Run, message: impl Fn() -> Message<'a>) -> Result<()> {
        let (mut guard, Message { peer, tag, data, flags, .. }) = (self.worker.lock(), message());
        let state = &mut *guard;
        if qualify::has_room_for_entry(&self.bindings.send, &mut state.resources, flags)
            && fast_path::send(
                (&mut state.endpoints.set, &mut state.resources),
                (self.bindings.endpoint, peer),
                (payload, (tag, data), flags),
                || send_report(&self.bindings, &message()),
            )
        {
            return Ok(());
        }
        cold_path();
        self.send_generally(guard, &message(), &payload.into())
    }

    /// # Safety
    /// As for posting the send.
    #[inline(never)]
    unsafe fn send_otherwise(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise; the engine copies an injected payload before returning.
        let payload = unsafe { self.buffer(&message.buffers) }?;
        match payload.as_run().filter(|_| !payload.is_registered()) {
            // Its descriptor did not say that it is the host's.
            Some(run) if self.is_fast && qualify::is_plain_send(message.flags, run.len()) => {
                self.send_plain(run, || *message)
            }
            _ => self.send_generally(self.worker.lock(), message, &payload),
        }
    }

    #[inline(never)]
    fn send_generally(
        &self,
        state: Guard<'_, State<Engine>>,
        message: &Message<'_>,
        payload: &Buffer,
    ) -> Result<()> {
        self.post(state, |engine, resources, bindings| {
            post::send(&mut engine.set, resources, bindings, message, payload)
        })
    }

    #[inline(always)]
    pub fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        // SAFETY: `new` chose it for the transport of an enabled endpoint, which stays.
        unsafe { (self.inject)(self, payload, peer, tag, data, flags) }
    }

    /// # Safety
    /// The endpoint's transport is a `T`.
    unsafe fn inject_cell<T: CellTransport>(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        if let Some(mut state) = self.worker.lock_if_biased()
            && let Some(endpoint) = state.endpoints.set.get_mut(self.bindings.endpoint)
        {
            let (endpoint, transport) = endpoint.parts();
            // SAFETY: the caller's promise.
            let transport = unsafe { &mut *ptr::from_mut(transport).cast::<T>() };
            if fast_path::inject_cell((endpoint, transport), peer, (payload, (tag, data), flags)) {
                return Ok(());
            }
        }
        cold_path();
        self.inject_plain(payload, peer, tag, data, flags)
    }

    #[inline(never)]
    fn inject_plain(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        if !qualify::is_plain_send(Flags::INJECT, payload.len()) {
            return self.inject_by_sending(payload, peer, tag, data, flags);
        }
        // SAFETY: an injected payload is only read, and only during the call.
        let payload = unsafe { Run::new(payload.into()) };
        self.send_plain(payload, || injected(&[], peer, tag, data, flags))
    }

    /// The way of any other send, which finds out whether the payload is on a device.
    #[inline(never)]
    fn inject_by_sending(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        // SAFETY: an injected payload is only read, and only during the call.
        unsafe { self.send_otherwise(&injected(&[payload.into()], peer, tag, data, flags)) }
    }

    /// # Safety
    /// As for posting the receive.
    #[inline(always)]
    unsafe fn plain_room(&self, message: &Message<'_>) -> Option<Run> {
        // SAFETY: the caller's promise.
        unsafe { self.plain(&message.buffers) }.filter(|_| qualify::is_plain_receive(message.flags))
    }

    /// # Safety
    /// As for posting the receive.
    #[inline(always)]
    pub unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Some(room) = unsafe { self.plain_room(message) }
            && let Some(mut state) = self.worker.lock_if_biased()
            && let State { endpoints: Engine { set, .. }, resources, .. } = &mut *state
            // The arms are compiled apart, and each is then far shorter.
            && match message.flags.contains(Flags::TAGGED) {
                true => fast_path::post_receive((set, resources), &self.bindings, message, (room, true)),
                false => fast_path::post_receive((set, resources), &self.bindings, message, (room, false)),
            }
        {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.recv_otherwise(message) }
    }

    /// # Safety
    /// As for posting the receive.
    #[cold]
    #[inline(never)]
    unsafe fn recv_otherwise(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let (buffer, room) = unsafe { (self.buffer(&message.buffers)?, self.plain_room(message)) };
        self.post(self.worker.lock(), |Engine { set, .. }, resources, bindings| {
            let post = |room| {
                fast_path::post_receive_after_search((set, resources), bindings, message, room)
            };
            match room.is_some_and(post) {
                true => Ok(()),
                false => post::receive(set, resources, bindings, message, buffer),
            }
        })
    }

    /// # Safety
    /// As for posting the read or write.
    #[inline(always)]
    pub unsafe fn access(&self, rma: &Rma<'_>, writes: bool) -> Result<()> {
        // SAFETY: the caller's promise; the engine copies an injected payload before returning.
        let Some(local) = (unsafe { self.plain(&rma.buffers) }) else {
            // SAFETY: as above.
            let local = unsafe { self.buffer(&rma.buffers) }?;
            return self.access_generally(self.worker.lock(), rma, &local, writes);
        };
        let mut state = self.worker.lock();
        let State { endpoints, resources } = &mut *state;
        let parts = (&mut endpoints.set, resources);
        if fast_path::access(parts, &self.bindings, rma, (local, writes)) {
            return Ok(());
        }
        // SAFETY: as above.
        self.access_generally(state, rma, &unsafe { self.buffer(&rma.buffers) }?, writes)
    }

    #[inline(never)]
    fn access_generally(
        &self,
        state: Guard<'_, State<Engine>>,
        rma: &Rma<'_>,
        local: &Buffer,
        writes: bool,
    ) -> Result<()> {
        self.post(state, |engine, resources, bindings| match writes {
            true => post::write(&mut engine.set, resources, bindings, rma, local),
            false => post::read(&mut engine.set, resources, bindings, rma, local),
        })
    }

    /// # Safety
    /// As for posting the operation.
    pub unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        let used = [
            (atomic.op != AtomicOp::READ, atomic.rma.buffers),
            (atomic.class == AtomicClass::Compare, atomic.compare),
            (atomic.class != AtomicClass::Base, atomic.result),
        ];
        // SAFETY: the caller's promise covers the buffers that the operation uses.
        let [operand, compare, result] = used.map(|(used, buffers)| unsafe {
            self.buffer(&if used { buffers } else { Buffers::default() })
        });
        let buffers = AtomicBuffers { operand: operand?, compare: compare?, result: result? };
        self.post(self.worker.lock(), |engine, resources, bindings| {
            post::atomic(&mut engine.set, resources, bindings, atomic, &buffers)
        })
    }

    /// # Safety
    /// As for posting the operation.
    pub unsafe fn collective(&self, collective: &Collective<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.post(self.worker.lock(), |Engine { set, groups, .. }, resources, bindings| unsafe {
            groups.post(set, resources, bindings, collective)
        })
    }
}

/// An inject, as the send that it stands for.
#[inline(always)]
fn injected(payload: &[Segment], peer: PeerId, tag: u64, data: u64, flags: Flags) -> Message<'_> {
    let kept = Flags::TAGGED | Flags::REMOTE_CQ_DATA | Flags::MORE;
    let flags = flags & kept | Flags::INJECT | Flags::SILENT;
    Message { tag, data, flags, ..Message::new(Buffers::new(payload), peer, Context(0)) }
}
