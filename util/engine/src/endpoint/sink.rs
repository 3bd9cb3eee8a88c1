//! What a transport reports to its endpoint, and the call that asks it to.

use std::any::{Any, TypeId};
use std::marker::PhantomData;
use std::ptr;

use weft_api::{Errno, Error, Result};
use weft_domain::Resources;
use weft_transport::{Cell, LinkId, SharedLanding, Sink, Ticket, Transport};

use super::inbound::{self, NoShortcuts, Shortcuts};
use super::{EndpointMut, EndpointState, LOG, WorkerState, lifecycle};

/// How many cells are joined at a time.
const JOINED: usize = 16;

/// An endpoint's way to call [`Transport::progress`], with one set of [`Shortcuts`].
#[derive(Clone, Copy)]
pub struct Poller {
    /// It takes the parts of an [`EndpointMut`] one by one, so that they come in registers.
    poll: unsafe fn(&mut dyn Transport, &mut EndpointState, &mut WorkerState, &mut Resources),
    /// The type of transport that `poll` needs, if it needs one, and the poller for any other.
    needs: Option<(TypeId, fn() -> Self)>,
}

impl Poller {
    pub fn new<S: Shortcuts>() -> Self {
        let poll =
            |transport: &mut dyn Transport, state: &mut _, worker: &mut _, resources: &mut _| {
                transport.progress(&mut EndpointSink::<S>::new(EndpointMut {
                    state,
                    worker,
                    resources,
                }));
            };
        Self { poll, needs: None }
    }

    /// One that is compiled for a type of transport, so that the calls both ways can be inlined.
    pub fn compiled_for<T: Transport, S: Shortcuts>() -> Self {
        /// # Safety
        /// The transport is a `T`.
        unsafe fn poll<T: Transport, S: Shortcuts>(
            transport: &mut dyn Transport,
            state: &mut EndpointState,
            worker: &mut WorkerState,
            resources: &mut Resources,
        ) {
            // SAFETY: the caller's promise.
            let transport = unsafe { &mut *ptr::from_mut(transport).cast::<T>() };
            transport.progress(&mut EndpointSink::<S>::new(EndpointMut {
                state,
                worker,
                resources,
            }));
        }
        Self { poll: poll::<T, S>, needs: Some((TypeId::of::<T>(), Self::new::<S>)) }
    }
}

/// A transport, with a poller that suits it.
pub struct Polled {
    transport: Box<dyn Transport>,
    poller: Poller,
}

impl Polled {
    pub fn new(transport: Box<dyn Transport>, poller: Poller) -> Self {
        let poller = match poller.needs {
            Some((needed, other)) if needed != (&*transport as &dyn Any).type_id() => other(),
            _ => poller,
        };
        Self { transport, poller }
    }

    /// Whether a poll that finds nothing is only a few loads.
    pub(super) fn is_cheap(&self) -> bool {
        self.poller.needs.is_some()
    }

    pub fn get(&self) -> &dyn Transport {
        &*self.transport
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> &mut dyn Transport {
        &mut *self.transport
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, endpoint: &mut EndpointMut<'_>) {
        // SAFETY: `new` has checked the transport's type.
        unsafe {
            (self.poller.poll)(
                &mut *self.transport,
                endpoint.state,
                endpoint.worker,
                endpoint.resources,
            )
        }
    }
}

pub(super) struct EndpointSink<'a, S = NoShortcuts>(EndpointMut<'a>, PhantomData<S>);

impl<'a, S: Shortcuts> EndpointSink<'a, S> {
    #[inline(always)]
    pub(super) fn new(endpoint: EndpointMut<'a>) -> Self {
        Self(endpoint, PhantomData)
    }

    /// Not rare, but saying so leaves the registers to the shortcut.
    #[cold]
    #[inline(never)]
    fn receive_frames(&mut self, id: LinkId, bytes: &[u8]) {
        inbound::receive::<S>(&mut self.0, id, bytes);
    }

    /// Frames cost less as one run of bytes than one by one.
    #[inline(never)]
    fn receive_joined(&mut self, id: LinkId, cells: &[Cell]) {
        if let [only] = cells {
            return inbound::receive::<S>(&mut self.0, id, only.bytes());
        }
        let mut run = [0; JOINED * Cell::ROOM];
        for cells in cells.chunks(JOINED) {
            let mut len = 0;
            for cell in cells {
                run[len..][..Cell::ROOM].copy_from_slice(&cell.room);
                len += cell.bytes().len();
            }
            inbound::receive::<S>(&mut self.0, id, &run[..len]);
        }
    }
}

#[deny(clippy::missing_trait_methods)]
impl<S: Shortcuts> Sink for EndpointSink<'_, S> {
    fn opened(&mut self, id: LinkId, peer: &[u8], data: &[u8]) {
        lifecycle::opened(&mut self.0, id, peer, data);
    }

    #[inline(always)]
    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        self.0.state.idleness.note_input();
        if !S::whole_frame(&mut self.0, id, bytes, None) {
            self.receive_frames(id, bytes);
        }
    }

    fn receive_split(&mut self, id: LinkId, head: &[u8], body: &[u8]) {
        self.0.state.idleness.note_input();
        self.0.state.pause.note_streamed();
        if !S::whole_frame(&mut self.0, id, head, Some(body)) {
            inbound::receive_split::<S>(&mut self.0, id, head, body);
        }
    }

    fn receive_cells(&mut self, id: LinkId, cells: &[Cell]) {
        self.0.state.idleness.note_input();
        let delivered = S::cells(&mut self.0, id, cells);
        if delivered < cells.len() {
            self.receive_joined(id, &cells[delivered..]);
        }
    }

    fn prefers_pause(&mut self) -> bool {
        let EndpointState { pause, links, rx, .. } = &mut *self.0.state;
        pause.has_reason(links, (rx, &self.0.worker.rx_contexts), self.0.resources)
    }

    fn landing(&mut self, id: LinkId) -> Option<&mut [u8]> {
        let arrival = inbound::arrival_to_land(&mut self.0, id)?;
        let EndpointState { arrivals, rendezvous, .. } = &mut *self.0.state;
        arrivals.get_mut(arrival).landing(rendezvous)
    }

    fn shared_landing(&mut self, id: LinkId) -> Option<SharedLanding<'_>> {
        let arrival = inbound::arrival_to_land(&mut self.0, id)?;
        let EndpointState { arrivals, rendezvous, .. } = &mut *self.0.state;
        arrivals.get_mut(arrival).shared_landing(rendezvous, &mut self.0.worker.regions)
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        self.0.state.idleness.note_input();
        self.0.state.pause.note_streamed();
        inbound::landed(&mut self.0, id, len);
    }

    fn unconfirmed(&mut self, id: LinkId, len: usize) {
        lifecycle::confirmed(&mut self.0, id, len);
    }

    fn awaits_confirmation(&mut self, id: LinkId) -> bool {
        let EndpointState { links, parting, .. } = &*self.0.state;
        parting.is_some() || links.get(id).is_some_and(|link| link.sender.confirmations.sends() > 0)
    }

    fn accessed(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        let failure = outcome
            .err()
            .inspect(|error| tracing::debug!(target: LOG, "streaming an access: {error}"));
        self.0.initiator().accessed(id, ticket, failure.map(|error| error.errno()));
    }

    fn written(&mut self, id: LinkId, len: usize, data: u32) {
        let EndpointState { links, routes, .. } = &mut *self.0.state;
        // The link may be about to close. It only says who the peer is, which counts the write on
        // the link that it has claimed.
        let Some(link) = links.get(id).filter(|link| link.has_opened()) else { return };
        let claimed = routes.claimed_by_peer(link.address()).unwrap_or(id);
        links[claimed].receiver.carried_writes += 1;
        self.0.target().data_arrived(id, len, data.into());
    }

    fn interrupted(&mut self, id: LinkId, ticket: Ticket, stored: usize, cause: Error) {
        tracing::debug!(target: LOG, "a write was interrupted after {stored} bytes: {cause}");
        self.0.initiator().interrupted(id, ticket, stored, cause.errno());
    }

    fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.0.matcher().fetched(id, ticket, outcome);
    }

    fn closed(&mut self, id: LinkId, cause: Error) {
        lifecycle::closed(&mut self.0, id, cause, &[]);
    }

    fn rejected(&mut self, id: LinkId, data: &[u8]) {
        lifecycle::closed(&mut self.0, id, rejection(), data);
    }
}

pub(super) fn rejection() -> Error {
    Errno::ECONNREFUSED.because("the listener rejected the request")
}
