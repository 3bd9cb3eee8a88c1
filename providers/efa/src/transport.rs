//! The engine's transport: ordered links from `weft_reliable`, with the device's reads added.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::{
    Address, Addressing, EndpointOption, Errno, Info, PeerId, Placement, Result, Segment,
};
use weft_rdma::Dialect;
use weft_reliable::{DatagramEndpoint, Delivery, Provider, ReliableTransport};
use weft_transport::{
    GRANT_LIMIT, Intercept, LinkId, Network, Relay, RemoteMemory, SharedBytes, Sink, Ticket,
    Transport, TransportFabric, Written,
};

use crate::adapter::Adapter;
use crate::reads::Reads;
use crate::{Efa, offers, options, settings};

/// The reliable endpoints of one adapter.
pub struct Reliable(pub Arc<Adapter>);

impl TransportFabric for Reliable {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(Self(self.0.clone())))
    }
}

impl Network for Reliable {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.0.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let datagrams = offers::datagrams(&self.0, &Info::default());
        let links = weft_reliable::open(
            Arc::new(Efa),
            &datagrams,
            info,
            self.addressing(),
            (Provider::Efa, Delivery::Unordered),
        )?;
        let longest_read = self.0.limits().rma;
        let (reads, can_read) = (Reads::new(datagrams, longest_read), longest_read > 0);
        Ok(Box::new(EfaTransport {
            reads,
            links,
            can_read,
            uses_reads: can_read && settings::USE_DEVICE_RDMA.get(),
        }))
    }
}

struct EfaTransport {
    reads: Reads,
    links: ReliableTransport<DatagramEndpoint>,
    can_read: bool,
    uses_reads: bool,
}

/// Ends a link's reads before the engine hears that it has closed.
impl Intercept for &mut Reads {
    fn closing(&mut self, sink: &mut dyn Sink, link: LinkId) {
        self.abandon(link, sink);
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for EfaTransport {
    fn address(&self) -> Address {
        self.links.address()
    }

    fn eager_limit(&self) -> usize {
        self.links.eager_limit()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.links.connect(peer)
    }

    fn admit_callers(&mut self, admits: bool) {
        self.links.admit_callers(admits);
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.links.is_listening(peer)
    }

    fn close(&mut self, link: LinkId) {
        self.links.close(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.links.write(link, head, body, more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        self.links.write_shared(link, head, body, more)
    }

    fn flush(&mut self) -> bool {
        self.links.flush()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.links.progress(&mut Relay { sink, intercept: &mut self.reads });
        let below = self.links.below();
        self.reads.advance(std::iter::from_fn(|| below.take_sibling_completion()), sink);
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.links.upkeep(now, &mut Relay { sink, intercept: &mut self.reads });
    }

    fn deadline(&self) -> Option<Instant> {
        self.links.deadline()
    }

    fn part(&mut self) {
        self.links.part();
    }

    fn drained(&self) -> bool {
        self.links.drained()
    }

    fn awaits_input(&self) -> bool {
        self.links.awaits_input()
    }

    fn arm(&mut self) -> bool {
        !self.reads.has_news() && self.links.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.links.descriptor()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.links.upkeep_descriptor()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        None
    }

    unsafe fn expose(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        self.uses_reads.then(|| unsafe {
            self.reads.expose(self.links.below(), link, ticket, payload, grant)
        })?
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        // The cache keeps the registration, and its key stays valid.
        false
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.reads.revoke(ticket);
    }

    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> bool {
        let Some(route) = self.links.route(link).filter(|_| self.uses_reads) else { return false };
        // SAFETY: the caller's promise.
        unsafe {
            self.reads.fetch(self.links.below(), (link, PeerId(route.0)), ticket, grant, into)
        }
        .is_some()
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        if option == options::USE_DEVICE_RDMA {
            Ok(self.uses_reads.into())
        } else {
            options::get(option)
        }
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        let wanted = value != 0;
        match option {
            options::USE_DEVICE_RDMA if settings::USE_DEVICE_RDMA.given() == Some(!wanted) => {
                Err(Errno::EINVAL.because("FI_EFA_USE_DEVICE_RDMA says otherwise"))
            }
            options::USE_DEVICE_RDMA if wanted && !self.can_read => {
                Err(Errno::EOPNOTSUPP.because("this EFA device cannot read"))
            }
            options::USE_DEVICE_RDMA => {
                self.uses_reads = wanted;
                Ok(())
            }
            _ => options::set(option, value),
        }
    }

    fn connection_data_limit(&self) -> usize {
        self.links.connection_data_limit()
    }

    fn request(&mut self, listener: &[u8], data: &[u8]) -> Result<LinkId> {
        self.links.request(listener, data)
    }

    fn accept(&mut self, data: &[u8]) -> Result<LinkId> {
        self.links.accept(data)
    }
}
