//! Listeners. The service thread turns their requests into events.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use weft_api::{
    Address, ConnectionRequest, EndpointOption, Errno, Event, EventQueue, Handle, Info,
    PassiveEndpoint, Result, Token, downcast,
};
use weft_domain::Events;
use weft_ibverbs::{Device, cm};
use weft_runtime::service::{self, Task, TaskHandle};

use super::connection::Peer;
use super::private_data::{DATA_LIMIT, unwrap, wrap};
use super::{own_address, socket};
use crate::{device, offers};

/// The kernel's default limit on the backlog.
const DEFAULT_BACKLOG: i32 = 1024;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A peer's request, until an endpoint takes it or it is rejected.
pub(super) struct PendingRequest {
    id: Mutex<Option<cm::Id>>,
    device: Device,
    peer: Peer,
}

impl ConnectionRequest for PendingRequest {}

impl PendingRequest {
    fn take(&self) -> Result<cm::Id> {
        lock(&self.id)
            .take()
            .ok_or_else(|| Errno::EINVAL.because("the request has been answered already"))
    }

    pub fn take_for(&self, device: &Device) -> Result<(cm::Id, Peer)> {
        if device.name != self.device.name {
            return Err(Errno::EDOMAIN.because(format!(
                "the request came in on {}, not {}",
                self.device.name, device.name
            )));
        }
        Ok((self.take()?, self.peer))
    }
}

struct State {
    id: Option<cm::Id>,
    events: Option<Arc<Events>>,
    backlog: i32,
    /// Present once it listens.
    attendance: Option<TaskHandle>,
}

pub struct Listener {
    this: Weak<Self>,
    info: Info,
    token: Token,
    channel: Arc<cm::Channel>,
    state: Mutex<State>,
}

impl Listener {
    pub fn open(info: &Info, token: Token) -> Result<Arc<Self>> {
        let channel = cm::Channel::new()?;
        let state = Mutex::new(State {
            id: None,
            events: None,
            backlog: DEFAULT_BACKLOG,
            attendance: None,
        });
        let mut info = info.clone();
        info.handle = None;
        Ok(Arc::new_cyclic(|this| Self { this: this.clone(), info, token, channel, state }))
    }

    fn device(&self) -> &str {
        self.info.domain.name.as_deref().unwrap_or_default().trim()
    }

    fn bound_to(&self, address: SocketAddr) -> Result<cm::Id> {
        let id = cm::Id::new(&self.channel, 0)?;
        device::type_of_service(&self.info)
            .map(|value| id.set_type_of_service(value))
            .transpose()?;
        id.bind(address).map(|()| id)
    }

    /// Binding waits until now, since the application may first choose another address.
    fn id<'a>(&self, state: &'a mut State) -> Result<&'a cm::Id> {
        let id = match (state.id.take(), &self.info.src_addr) {
            (Some(id), _) => id,
            (None, Some(given)) => self.bound_to(socket(given)?)?,
            (None, None) => {
                self.bound_to(own_address(self.device(), &self.info, &self.channel)?)?
            }
        };
        Ok(state.id.insert(id))
    }

    /// The address to tell peers, which a wildcard is not.
    fn advertised(&self, state: &mut State) -> Result<SocketAddr> {
        let mut bound = self.info.clone();
        bound.src_addr = self.id(state)?.local_address().map(Address::from);
        own_address(self.device(), &bound, &self.channel)
    }

    /// Frees the address for an endpoint to take.
    pub(super) fn give_up_address(&self) -> Result<SocketAddr> {
        let mut state = self.not_listening()?;
        let address = self.advertised(&mut state)?;
        state.id = None;
        Ok(address)
    }

    fn not_listening(&self) -> Result<MutexGuard<'_, State>> {
        let state = lock(&self.state);
        match state.attendance {
            Some(_) => Err(Errno::EOPBADSTATE.because("the passive endpoint listens already")),
            None => Ok(state),
        }
    }

    /// Describes the endpoint for a request, unless it came in on a device that we may not use.
    fn describe(&self, id: cm::Id, peer: Peer) -> Option<Info> {
        let (device, _) = id.port()?;
        let mut info = self.info.clone();
        if device.name != self.device() {
            let port = device::ports_of(&device.name).ok()?.swap_remove(0);
            (info.fabric.name, info.nic) = (Some(offers::fabric_name(&port)), port.offer().nic);
            info.domain.name = Some(device.name.clone());
        }
        (info.src_addr, info.dest_addr) =
            (id.local_address().map(Address::from), id.peer_address().map(Address::from));
        info.handle = Some(Handle::Request(Arc::new(PendingRequest {
            id: Mutex::new(Some(id)),
            device,
            peer,
        })));
        Some(info)
    }
}

impl Task for Listener {
    fn run(&self, _now: Instant, _prompted: bool) -> Option<Instant> {
        let events = lock(&self.state).events.clone()?;
        // Other events are of requests that their peers withdrew; accepting those fails later.
        while let Some(mut event) = self.channel.next_event() {
            if let Some(info) =
                event.request.take().and_then(|id| self.describe(id, Peer::of(&event)))
            {
                events.push(Event::Request {
                    source: self.token,
                    info: Box::new(info),
                    data: unwrap(&event.data),
                });
            }
        }
        None
    }
}

impl PassiveEndpoint for Listener {
    fn bind(&self, queue: Arc<dyn EventQueue>) -> Result<()> {
        self.not_listening()?.events = Some(downcast(queue)?);
        Ok(())
    }

    fn listen(&self) -> Result<()> {
        let mut state = self.not_listening()?;
        if state.events.is_none() {
            return Err(Errno::ENOEQ.because("a passive endpoint needs an event queue"));
        }
        let backlog = state.backlog;
        let attendance = service::register(self.this.clone())?;
        attendance.watch(self.channel.as_fd())?;
        self.id(&mut state)?.listen(backlog)?;
        state.attendance = Some(attendance);
        Ok(())
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.not_listening()?.backlog = backlog.try_into().unwrap_or(i32::MAX);
        Ok(())
    }

    fn reject(&self, request: Arc<dyn ConnectionRequest>, data: &[u8]) -> Result<()> {
        let data = wrap(data, None)?;
        downcast::<PendingRequest>(request)?.take()?.reject(&data)
    }

    fn address(&self) -> Result<Address> {
        self.advertised(&mut lock(&self.state)).map(Address::from)
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let (address, mut state) = (socket(address)?, self.not_listening()?);
        state.id = None;
        state.id = Some(self.bound_to(address)?);
        Ok(())
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        (option == EndpointOption::CM_DATA_SIZE)
            .then_some(DATA_LIMIT)
            .ok_or_else(|| Errno::ENOPROTOOPT.into())
    }
}
