//! Connected endpoints: listening, asking, accepting and hanging up.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use weft_api::{Event, EventQueue, Fabric, Handle, PassiveEndpoint, QueueAttr, Token, WaitObject};

use crate::driver::{Readiness, SlotId, block_on, wait};
use crate::{
    Address, Buffer, Endpoint, Errno, Error, Local, Messages, Offer, Operation, Peer, Received,
    Result, Shared,
};

/// Waits for peers that ask to connect. Open one with [`Query::listen`](crate::Query::listen).
pub struct Listener {
    readiness: Option<Readiness>,
    passive: Arc<dyn PassiveEndpoint>,
    events: Arc<dyn EventQueue>,
    fabric: Arc<dyn Fabric>,
    offer: Offer,
}

impl Listener {
    pub(crate) fn open(offer: &Offer) -> weft_api::Result<Self> {
        let fabric = offer.fabric()?;
        let open = |wait| Arc::clone(&fabric).event_queue(&QueueAttr::new(0, wait));
        let events = open(WaitObject::FD).or_else(|_| open(WaitObject::NONE))?;
        let passive = Arc::clone(&fabric).passive_endpoint(offer, Token(0))?;
        passive.bind(Arc::clone(&events))?;
        passive.listen()?;
        Ok(Self { readiness: None, passive, events, fabric, offer: offer.clone() })
    }

    /// The address at which peers reach it.
    pub fn address(&self) -> Result<Address> {
        Ok(self.passive.address()?)
    }

    /// The next request. Await it, or block on it with [`wait`](Self::wait). Dropping the future
    /// loses no request.
    pub async fn request(&mut self) -> Result<Request> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Blocks until the next request.
    pub fn wait(&mut self) -> Result<Request> {
        block_on(None, |context| self.poll(context)).expect("there is no deadline")
    }

    /// The next request, if one comes within `timeout`, which may be zero.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<Option<Request>> {
        block_on(Instant::now().checked_add(timeout), |context| self.poll(context)).transpose()
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Request>> {
        loop {
            match self.events.read(false) {
                Ok(Some(Event::Request { info, data, .. })) => {
                    return Poll::Ready(Ok(Request {
                        offer: self.offer.for_request(*info),
                        fabric: Arc::clone(&self.fabric),
                        passive: Arc::clone(&self.passive),
                        data,
                    }));
                }
                Ok(Some(_)) => {}
                Err(error) => {
                    let failure = self.events.read_failure(false);
                    return Poll::Ready(Err(failure.map_or(error, |failure| failure.error).into()));
                }
                Ok(None) if self.events.try_wait().is_err_and(|e| e.errno() == Errno::EAGAIN) => {}
                Ok(None) => {
                    let readiness = || Readiness::new([self.events.descriptor().ok()]);
                    self.readiness.get_or_insert_with(readiness).register(context, false);
                    return Poll::Pending;
                }
            }
        }
    }
}

/// A peer's request to connect. Dropping it rejects it.
pub struct Request {
    offer: Offer,
    fabric: Arc<dyn Fabric>,
    passive: Arc<dyn PassiveEndpoint>,
    data: Vec<u8>,
}

impl Request {
    /// What the peer sent along.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Accepts the request, and sends `data` to the peer.
    pub fn accept(self, data: &[u8]) -> Connecting {
        Connecting::start(&self.offer, Ok(self.fabric), self.data, |endpoint| endpoint.accept(data))
    }

    /// Turns the request down. The peer finds `data` in [`Error::into_buffer`].
    pub fn reject(self, data: &[u8]) -> Result<()> {
        match self.offer.handle.clone() {
            Some(Handle::Request(request)) => Ok(self.passive.reject(request, data)?),
            _ => Err(Errno::EINVAL.because("the provider gave no handle on the request").into()),
        }
    }
}

/// A connection that is being made. Block with [`wait`](Self::wait), or `.await` it.
#[must_use = "dropping it abandons the connection"]
pub struct Connecting(Option<Result<Attempt>>);

struct Attempt {
    /// `Shared` only so that the attempt may move to another thread. Nothing else holds its driver,
    /// and every use needs `&mut`.
    endpoint: Endpoint<Shared>,
    slot: SlotId,
    /// What the peer's request carried, on the accepting side.
    data: Vec<u8>,
}

impl Connecting {
    pub(crate) fn failed(error: Error) -> Self {
        Self(Some(Err(error)))
    }

    pub(crate) fn start(
        offer: &Offer,
        fabric: weft_api::Result<Arc<dyn Fabric>>,
        data: Vec<u8>,
        begin: impl FnOnce(&dyn weft_api::Endpoint) -> weft_api::Result<()>,
    ) -> Self {
        let attempt = fabric.and_then(|fabric| {
            let (state, slot) = offer.open_on(fabric)?;
            begin(&*state.parts.endpoint)?;
            Ok(Attempt { endpoint: Endpoint::new(state), slot, data })
        });
        Self(Some(attempt.map_err(Error::from)))
    }

    /// Blocks until the connection is made or has failed.
    pub fn wait(mut self) -> Result<Connection> {
        self.ends_within(Duration::MAX);
        self.outcome()
    }

    /// Blocks for at most `timeout`, and says whether [`wait`](Self::wait) would return at once.
    pub fn ends_within(&mut self, timeout: Duration) -> bool {
        let Some(Ok(Attempt { endpoint, slot, .. })) = &self.0 else { return true };
        wait::block(&endpoint.driver, *slot, Instant::now().checked_add(timeout))
    }

    fn outcome(&mut self) -> Result<Connection> {
        let Attempt { endpoint, slot, data } = self.0.take().expect("the outcome was taken")?;
        let (peer, answer) = endpoint.driver.with(|state| {
            let answer = std::mem::take(&mut state.operations[slot].buffer);
            match state.operations[slot].error.take() {
                Some(cause) => Err(Error::new(cause.during("connecting"), Some(answer))),
                None => Ok((state.peers.directory.add_only()?, answer.into_vec())),
            }
        })?;
        let data = if data.is_empty() { answer } else { data };
        Ok(Connection { endpoint: endpoint.at_level(), peer, data })
    }
}

impl Future for Connecting {
    type Output = Result<Connection>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(Ok(Attempt { endpoint, slot, .. })) = &self.0 {
            ready!(wait::poll(&endpoint.driver, *slot, context.waker()));
        }
        Poll::Ready(self.outcome())
    }
}

/// An endpoint with exactly one peer. Once either side hangs up or is dropped, operations fail.
#[derive(Debug)]
pub struct Connection<T = Local> {
    endpoint: Endpoint<T>,
    peer: Peer,
    data: Vec<u8>,
}

impl Connection<Local> {
    /// As [`Endpoint::into_shared`].
    pub fn into_shared(self) -> Connection<Shared> {
        Connection { endpoint: self.endpoint.into_shared(), peer: self.peer, data: self.data }
    }
}

impl<T> Connection<T> {
    /// Sends the buffer's contents as one message.
    #[inline]
    pub fn send(&self, buffer: impl Into<Buffer>) -> Operation<'_, Buffer, T> {
        self.endpoint.send(self.peer, buffer)
    }

    /// Receives the next message into the buffer's capacity.
    #[inline]
    pub fn recv(&self, buffer: Buffer) -> Operation<'_, Received, T> {
        self.endpoint.recv(self.peer, buffer)
    }

    /// As [`Endpoint::messages`].
    pub fn messages(&self, first: Buffer) -> Messages<'_, T> {
        self.endpoint.messages(self.peer, first)
    }

    /// The endpoint, for tags and one-sided operations with [`peer`](Self::peer).
    pub fn endpoint(&self) -> &Endpoint<T> {
        &self.endpoint
    }

    /// The endpoint alone, which stays connected.
    pub fn into_endpoint(self) -> Endpoint<T> {
        self.endpoint
    }

    /// The other side.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// What the other side sent along when it asked or accepted.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Hangs up. Operations in flight end, most of them with an error.
    pub fn shutdown(&self) -> Result<()> {
        let hang_up = |state: &mut crate::driver::State| {
            state.parts.endpoint.shutdown().map(|()| state.disconnect())
        };
        Ok(self.endpoint.driver.with(hang_up)?)
    }
}

macro_rules! opaque_debug {
    ($($type:ident),*) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque_debug!(Listener, Request, Connecting);
