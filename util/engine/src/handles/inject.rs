//! Injecting a message, by the shortest way that its endpoint allows.
//!
//! Over shared memory the engine's call to the transport is a large part of the cost. So such a
//! transport can have the shortest way compiled for its type.

use std::any::{Any, TypeId};
use std::hint::cold_path;
use std::ptr;

use weft_api::{Buffers, Context, Endpoint, Flags, Message, PeerId, Result, Segment};
use weft_domain::State;

use super::endpoint::EndpointHandle;
use crate::credit::Amount;
use crate::engine::View;
use crate::limits::INJECT;
use crate::memory::Buffer;
use crate::port::Port;
use crate::transmit::envelope;
use crate::{Cell, Transport};

const WITH_DATA: Flags = Flags::TAGGED.union(Flags::REMOTE_CQ_DATA);

/// [`Endpoint::inject`] for one endpoint, whose transport it may take to be of a certain type.
type Way = unsafe fn(&EndpointHandle, &[u8], PeerId, u64, u64, Flags) -> Result<()>;

/// The engine's code that is compiled for one type of transport.
#[derive(Clone, Copy)]
pub struct Shortcut {
    transport: TypeId,
    inject: Way,
}

impl Shortcut {
    /// That for a transport which has cells.
    pub fn of<T: crate::CellTransport>() -> Self {
        Self { transport: TypeId::of::<T>(), inject: inject_cell::<T> }
    }
}

/// How an enabled endpoint injects.
pub struct Injector(Way);

impl Injector {
    /// `transport` is that of the view's port, for as long as the endpoint lives.
    pub fn choose(
        view: &View,
        transport: Option<&dyn Transport>,
        shortcut: Option<Shortcut>,
        assumes_host: bool,
    ) -> Self {
        if !assumes_host {
            return Self(inject_by_sending);
        }
        let shortcut = transport.filter(|_| view.send.counter.is_none()).and_then(|transport| {
            let kind = (transport as &dyn Any).type_id();
            shortcut.filter(|shortcut| shortcut.transport == kind)
        });
        Self(shortcut.map_or(inject_plainly, |shortcut| shortcut.inject))
    }
}

impl EndpointHandle {
    #[inline(always)]
    pub fn inject_somehow(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        let way = self.injector.get().map_or(inject_by_sending as Way, |injector| injector.0);
        // SAFETY: it was chosen for this endpoint's transport, which stays once that is enabled.
        unsafe { way(self, payload, peer, tag, data, flags) }
    }
}

/// # Safety
/// The endpoint's transport is a `T`.
unsafe fn inject_cell<T: crate::CellTransport>(
    endpoint: &EndpointHandle,
    payload: &[u8],
    peer: PeerId,
    tag: u64,
    data: u64,
    flags: Flags,
) -> Result<()> {
    if payload.len() <= Cell::ROOM
        && let Some(view) = endpoint.view.get()
        && let Some(mut state) = endpoint.core.lock_if_biased()
        && let Some(Port { station, transport }) = state.endpoints.ports.get_mut(view.port)
        && let Some(id) = station.directory.route(peer)
        && let Some(link) = station.links.get_mut(id)
        && link.takes_at_once(Amount::of(payload.len()))
    {
        // SAFETY: the caller's promise.
        let transport = unsafe { &mut *ptr::from_mut(&mut **transport).cast::<T>() };
        let head = |flags| envelope(payload.len(), tag, data, flags).plain_head();
        // The arms are compiled apart, and each is then far shorter.
        let written = match flags {
            Flags::TAGGED => transport.write_cell(id, head(Flags::TAGGED).bytes(), payload),
            WITH_DATA => transport.write_cell(id, head(WITH_DATA).bytes(), payload),
            _ => transport.write_cell(id, head(flags).bytes(), payload),
        };
        if written {
            link.credit.subtract(Amount::of(payload.len()));
            return Ok(());
        }
    }
    cold_path();
    inject_plainly(endpoint, payload, peer, tag, data, flags)
}

#[inline(never)]
fn inject_plainly(
    endpoint: &EndpointHandle,
    payload: &[u8],
    peer: PeerId,
    tag: u64,
    data: u64,
    flags: Flags,
) -> Result<()> {
    let (view, state) = (endpoint.view()?, &mut *endpoint.core.lock());
    let State { endpoints: engine, resources, .. } = state;
    let mut written = 0;
    if payload.len() <= INJECT {
        let (head, more) =
            (envelope(payload.len(), tag, data, flags).plain_head(), flags.contains(Flags::MORE));
        match engine.send_at_once(resources, view.port, peer, head.bytes(), payload, more) {
            Ok(()) => {
                view.send.counter.inspect(|&counter| resources[counter].count(payload.len()));
                return Ok(());
            }
            Err(taken) => written = taken,
        }
    }
    cold_path();
    let message = message(&[], peer, tag, data, flags);
    // SAFETY: an injected payload is only read, and only during the call.
    let payload = unsafe { Buffer::single(payload.into()) };
    endpoint.post_locked(state, view, |engine, resources, view| {
        engine.send_slowly(resources, view, &message, &payload, written)
    })
}

/// The way of any other send, which finds out whether the payload is on a device.
fn inject_by_sending(
    endpoint: &EndpointHandle,
    payload: &[u8],
    peer: PeerId,
    tag: u64,
    data: u64,
    flags: Flags,
) -> Result<()> {
    // SAFETY: an injected payload is only read, and only during the call.
    unsafe { endpoint.send(&message(&[payload.into()], peer, tag, data, flags)) }
}

fn message(payload: &[Segment], peer: PeerId, tag: u64, data: u64, flags: Flags) -> Message<'_> {
    let flags = flags & (WITH_DATA | Flags::MORE) | Flags::INJECT | Flags::SILENT;
    Message { tag, data, flags, ..Message::new(Buffers::new(payload), peer, Context(0)) }
}
