//! The application's handle on a connection.

use std::net::SocketAddr;
use std::sync::Arc;

use weft_api::{
    Address, Atomic, Bind, Context, Endpoint, EndpointOption, EndpointType, Errno, Flags, Handle,
    Info, Message, PeerId, Resource, Result, Rma, SHARED_CONTEXT, Token, downcast,
};
use weft_domain::{Events, State};
use weft_ibverbs::sys::*;
use weft_ibverbs::{QueuePair, cm};
use weft_rdma::{EndpointBase, Request, Service};

use super::connection::{Connection, Connections, Stage};
use super::listener::{Listener, PendingRequest};
use super::private_data::DATA_LIMIT;
use super::shared::SharedReceives;
use super::{ConnectedDomain, atomic, own_address, socket};
use crate::device;

pub(super) struct Connected {
    base: EndpointBase<Connections>,
    domain: Arc<ConnectedDomain>,
    /// Where to connect if the application gives no address.
    destination: Option<Address>,
    wants_shared: bool,
    type_of_service: Option<u8>,
}

impl Connected {
    pub fn open(domain: Arc<ConnectedDomain>, info: &Info, token: Token) -> Result<Self> {
        if info.endpoint.kind != EndpointType::MSG {
            let asked = info.endpoint.kind;
            return Err(
                Errno::EINVAL.because(format!("this domain has FI_EP_MSG endpoints, not {asked}"))
            );
        }
        let peer_timeout = info.endpoint.peer_timeout();
        let mut connection = Connection { token, peer_timeout, ..Connection::default() };
        match &info.handle {
            Some(Handle::Request(request)) => {
                let (id, peer) =
                    downcast::<PendingRequest>(request.clone())?.take_for(&domain.port.device)?;
                (connection.local, connection.peer) = (id.local_address(), id.peer_address());
                (connection.id, connection.stage) = (Some(id), Stage::Requested(peer));
            }
            Some(Handle::Listener(listener)) => {
                connection.local = Some(downcast::<Listener>(listener.clone())?.give_up_address()?)
            }
            _ => {
                connection.local =
                    Some(own_address(&domain.port.device.name, info, &domain.channel)?)
            }
        }
        let kind = (Service::Connected, domain.limits);
        let base = EndpointBase::new(&domain.core, kind, info, |connections, label| {
            connections.all.insert(label, connection);
        })?;
        let endpoint = Self {
            base,
            destination: info.dest_addr.clone(),
            wants_shared: info.endpoint.rx_ctx_cnt == SHARED_CONTEXT,
            type_of_service: device::type_of_service(info),
            domain,
        };
        endpoint.adopt_request().map(|()| endpoint)
    }

    fn adopt_request(&self) -> Result<()> {
        let (Connections { queues, all, .. }, label) =
            (&mut self.base.worker().lock().endpoints, self.base.label());
        all[label].id.iter_mut().try_for_each(|id| queues.adopt(id, label))
    }

    fn with<T>(&self, action: impl FnOnce(&mut Connection) -> T) -> T {
        action(&mut self.base.worker().lock().endpoints.all[self.base.label()])
    }

    /// Whether an operation with these flags carries immediate data.
    #[inline]
    fn has_data(&self, flags: Flags) -> Result<bool> {
        match flags.contains(Flags::REMOTE_CQ_DATA) {
            true if self.domain.port.is_iwarp() => {
                Err(Errno::EOPNOTSUPP.because("iWARP has no immediate data"))
            }
            with_data => Ok(with_data),
        }
    }

    /// Takes an address, and with it a place on the device, unless the connection has one.
    fn bind_address(&self, connection: &mut Connection, address: Option<SocketAddr>) -> Result<()> {
        let (None, Stage::Idle, Some(address)) = (&connection.id, &connection.stage, address)
        else {
            return Ok(());
        };
        let id = cm::Id::new(&self.domain.channel, self.base.label().to_bits() as usize)?;
        self.type_of_service.map(|value| id.set_type_of_service(value)).transpose()?;
        id.bind(address)?;
        let device = &self.domain.port.device;
        if id.port().is_none_or(|(behind, _)| behind.name != device.name) {
            return Err(Errno::EADDRNOTAVAIL.because(format!(
                "{} is not an address of {}",
                address.ip(),
                device.name
            )));
        }
        (connection.local, connection.id) = (id.local_address(), Some(id));
        Ok(())
    }
}

impl Endpoint for Connected {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        match resource {
            Resource::EventQueue(queue) => {
                let events = downcast::<Events>(queue)?;
                self.base.worker().feed(&events);
                self.with(|connection| connection.events = Some(events));
                Ok(())
            }
            Resource::Endpoint(shared) => {
                let shared = downcast::<SharedReceives>(shared)?;
                self.base.bind_shared(shared.place_in(&self.domain)?, shared.clone())?;
                self.with(|connection| connection.shares_receives = true);
                Ok(())
            }
            other => self.base.bind(other, flags),
        }
    }

    fn enable(&self) -> Result<()> {
        if self.base.pair().is_ok() {
            return Ok(());
        }
        self.with(|connection| match &connection.stage {
            _ if connection.events.is_none() => {
                Err(Errno::ENOEQ.because("a connected endpoint needs an event queue"))
            }
            _ if self.wants_shared && !connection.shares_receives => {
                Err(Errno::EINVAL.because("no shared receive context is bound"))
            }
            Stage::Ended(cause) => Err(cause.clone()),
            _ => self.bind_address(connection, connection.local),
        })?;
        let pair = self.base.enable(|attr| QueuePair::new(attr, IBV_QPT_RC))?;
        let connections = &mut self.base.worker().lock().endpoints;
        connections.all[self.base.label()].pair = Some(pair);
        connections.prepare(self.base.label())
    }

    fn address(&self) -> Result<Address> {
        self.with(|connection| {
            self.bind_address(connection, connection.local)?;
            connection.local.map(Address::from).ok_or_else(|| Errno::EADDRNOTAVAIL.into())
        })
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let address = socket(address)?;
        self.with(|connection| {
            if connection.pair.is_some() || !matches!(connection.stage, Stage::Idle) {
                return Err(Errno::EOPBADSTATE.because("the endpoint's address is in use already"));
            }
            connection.id = None;
            self.bind_address(connection, Some(address))
        })
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        match option {
            EndpointOption::CM_DATA_SIZE => Ok(DATA_LIMIT),
            EndpointOption::MAX_ATOMIC_SIZE | EndpointOption::INJECT_ATOMIC_SIZE => {
                Ok(if device::has_atomics(&self.domain.port) { atomic::SIZE } else { 0 })
            }
            _ => self.base.option(option),
        }
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        self.base.set_option(option, value)
    }

    fn cancel(&self, _context: Context) -> Result<()> {
        Err(weft_rdma::cannot_cancel())
    }

    fn room(&self) -> Result<(usize, usize)> {
        self.base.room()
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        self.has_data(message.flags)?;
        // SAFETY: the caller's promise.
        unsafe { self.base.post(&Request::send(message)) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // Programs post receives before the call that connects, and only a queue pair can take them.
        self.enable()?;
        // SAFETY: the caller's promise.
        unsafe { self.base.receive(message) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.base.post(&Request::rma(IBV_WR_RDMA_READ, Flags::RMA | Flags::READ, rma)?) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        let with_data = self.has_data(rma.flags)?;
        let opcode = if with_data { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_RDMA_WRITE };
        // SAFETY: the caller's promise.
        unsafe { self.base.post(&Request::rma(opcode, Flags::RMA | Flags::WRITE, rma)?) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        if !device::has_atomics(&self.domain.port) {
            return Err(Errno::EOPNOTSUPP.because("the device has no atomics"));
        }
        // SAFETY: the caller's promise.
        unsafe { self.base.post(&atomic::request(atomic)?) }
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        let address = self.destination.as_deref().filter(|_| address.is_empty()).unwrap_or(address);
        let peer = socket(address)?;
        self.enable()?;
        self.base.worker().lock().endpoints.connect(self.base.label(), peer, data)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        self.enable()?;
        self.base.worker().lock().endpoints.accept(self.base.label(), data)
    }

    fn shutdown(&self) -> Result<()> {
        if self.with(|connection| matches!(connection.stage, Stage::Idle)) {
            return Err(Errno::ENOTCONN.into());
        }
        self.base.linger();
        let State { endpoints, resources, .. } = &mut *self.base.worker().lock();
        endpoints.shut_down(resources, self.base.label());
        Ok(())
    }

    fn evict(&self, _peer: PeerId) -> Result<()> {
        let State { endpoints, resources, .. } = &mut *self.base.worker().lock();
        endpoints.all[self.base.label()].is_evicted = true;
        endpoints.end(
            resources,
            self.base.label(),
            &Errno::ECONNABORTED.because("the peer was evicted"),
        );
        Ok(())
    }

    fn peer_address(&self) -> Result<Address> {
        self.with(|connection| connection.peer)
            .map(Address::from)
            .ok_or_else(|| Errno::ENOTCONN.into())
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        if !self.with(|connection| connection.is_evicted) {
            self.base.linger();
        }
        let state = &mut *self.base.worker().lock();
        self.base.close(state);
        state.endpoints.all[self.base.label()].pair = None;
        state.endpoints.end(&mut state.resources, self.base.label(), &Errno::ESHUTDOWN.into());
        state.endpoints.all.remove(self.base.label());
    }
}
