//! One answer to a query, and opening what it describes.

use std::ops::Deref;
use std::sync::Arc;

use weft_api::layer_options::PEER_TIMEOUT;
use weft_api::{
    AddressVector, AvAttr, AvType, Bind, Fabric, QueueAttr, Resource, Threading, WaitObject,
};

use crate::directory::Directory;
use crate::driver::{SlotId, State};
use crate::raw::Parts;
use crate::registrar::Registrar;
use crate::{
    Caps, Connecting, Domain, Endpoint, EndpointType, Errno, Handle, Info, Listener, Result,
    builtin,
};

/// One way to communicate that a provider offers. It dereferences to its attributes.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Never changed by the user, since providers take its sizes and modes on trust.
    info: Box<Info>,
    may_sleep: bool,
}

impl Offer {
    pub(crate) fn new(info: Info, may_sleep: bool) -> Self {
        Self { info: Box::new(info), may_sleep }
    }

    /// The offer that a request to this one's listener stands for.
    pub(crate) fn for_request(&self, mut info: Info) -> Self {
        info.endpoint.own_peer_timeout = self.info.endpoint.own_peer_timeout;
        Self::new(info, self.may_sleep)
    }

    /// Opens an unconnected endpoint.
    pub fn open(&self) -> Result<Endpoint> {
        if self.is_connected() {
            return Err(Errno::EINVAL
                .because("an FI_EP_MSG offer is for listen or connect")
                .into());
        }
        Ok(Endpoint::new(self.open_on(self.fabric()?)?.0))
    }

    /// Listens for connections.
    pub fn listen(&self) -> Result<Listener> {
        Ok(Listener::open(self).map_err(|error| error.during("opening a listener"))?)
    }

    /// Asks the listener that the query named for a connection, and sends `data` along.
    pub fn connect(&self, data: &[u8]) -> Connecting {
        match (&self.info.dest_addr, self.is_connected()) {
            (Some(listener), true) => {
                Connecting::start(self, self.fabric(), Vec::new(), |endpoint| {
                    endpoint.connect(listener, data)
                })
            }
            _ => {
                let reason = "to connect, query for FI_EP_MSG and name the remote side";
                Connecting::failed(Errno::EINVAL.because(reason).into())
            }
        }
    }

    fn is_connected(&self) -> bool {
        self.info.endpoint.kind == EndpointType::MSG
    }

    pub(crate) fn fabric(&self) -> weft_api::Result<Arc<dyn Fabric>> {
        builtin::registry().fabric(&self.info.fabric)
    }

    /// Opens an endpoint in a domain of its own. The slot ends when a connection is made.
    pub(crate) fn open_on(&self, fabric: Arc<dyn Fabric>) -> weft_api::Result<(State, SlotId)> {
        let mut info = Info::clone(&self.info);
        info.domain.threading = Threading::DOMAIN;
        let open = || {
            // SAFETY: the driver never lets two calls into the domain overlap.
            let domain = unsafe { Arc::clone(&fabric).domain(&info) }?;
            let table = || Arc::clone(&domain).address_vector(&AvAttr::new(AvType::TABLE));
            let addresses = (!self.is_connected()).then(table).transpose()?;
            let shared = (Registrar::new(domain, &info), Arc::default());
            self.open_with(info, (fabric, addresses), shared)
        };
        open().map_err(|error| error.during("opening an endpoint"))
    }

    /// Opens an endpoint in a domain that others share.
    pub(crate) fn open_in(&self, domain: &Domain) -> Result<Handle> {
        let mut info = Info::clone(&self.info);
        info.domain = domain.info().domain.clone();
        let objects = (Arc::clone(domain.fabric()), Some(Arc::clone(domain.addresses())));
        let shared = (Arc::clone(domain.registrar()), Arc::clone(domain.directory()));
        let opened = self.open_with(info, objects, shared);
        let (state, _) = opened.map_err(|error| error.during("opening an endpoint"))?;
        Ok(Handle::new(Endpoint::new(state)))
    }

    fn open_with(
        &self,
        mut info: Info,
        (fabric, addresses): (Arc<dyn Fabric>, Option<Arc<dyn AddressVector>>),
        shared: (Arc<Registrar>, Arc<Directory>),
    ) -> weft_api::Result<(State, SlotId)> {
        let domain = Arc::clone(shared.0.domain());
        State::new(self.may_sleep, shared, |connection| {
            let endpoint = Arc::clone(&domain).endpoint(&info, connection.token())?;
            if let Some(timeout) = info.endpoint.own_peer_timeout
                && endpoint.option(PEER_TIMEOUT).ok() != Some(timeout.as_millis() as usize)
            {
                return Err(Errno::EOPNOTSUPP.because("this provider takes no peer_timeout"));
            }

            let size = info.tx.size.saturating_add(info.rx.size);
            let queue = self.waitable(size, |attr| Arc::clone(&domain).completion_queue(attr))?;
            endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)?;

            let mut events = None;
            if self.is_connected() || info.caps.contains(Caps::COLLECTIVE) {
                let queue = self.waitable(0, |attr| Arc::clone(&fabric).event_queue(attr))?;
                endpoint.bind(Resource::EventQueue(events.insert(queue).clone()), Bind::empty())?;
            }
            if let Some(table) = &addresses {
                endpoint.bind(Resource::AddressVector(table.clone()), Bind::empty())?;
            }
            endpoint.enable()?;
            info.handle = None;
            Ok(Parts { endpoint, queue, events, addresses, domain, fabric, info })
        })
    }

    /// Opens a queue to sleep on. Some vendors' queues have no descriptor, and are polled.
    fn waitable<Q>(
        &self,
        size: usize,
        open: impl Fn(&QueueAttr) -> weft_api::Result<Q>,
    ) -> weft_api::Result<Q> {
        let sleeping = self.may_sleep.then(|| open(&QueueAttr::new(size, WaitObject::FD)));
        match sleeping {
            Some(Ok(queue)) => Ok(queue),
            _ => open(&QueueAttr::new(size, WaitObject::NONE)),
        }
    }
}

impl Deref for Offer {
    type Target = Info;

    fn deref(&self) -> &Info {
        &self.info
    }
}
