//! One answer to a query, and opening what it describes.

use std::ops::Deref;
use std::sync::Arc;

use weft_api::{AvAttr, AvType, Bind, Fabric, QueueAttr, Resource, Threading, WaitObject};

use crate::driver::{SlotId, State};
use crate::raw::Parts;
use crate::{Caps, Connecting, Endpoint, EndpointType, Errno, Info, Listener, Result, builtin};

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
    pub(crate) fn for_request(&self, info: Info) -> Self {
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
        State::new(self.may_sleep, |connection| {
            // SAFETY: the driver never lets two calls into the domain overlap.
            let domain = unsafe { Arc::clone(&fabric).domain(&info) }?;
            let endpoint = Arc::clone(&domain).endpoint(&info, connection.token())?;

            let size = info.tx.size.saturating_add(info.rx.size);
            let queue = self.waitable(size, |attr| Arc::clone(&domain).completion_queue(attr))?;
            endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)?;

            let (mut events, mut addresses) = (None, None);
            if self.is_connected() || info.caps.contains(Caps::COLLECTIVE) {
                let queue = self.waitable(0, |attr| Arc::clone(&fabric).event_queue(attr))?;
                endpoint.bind(Resource::EventQueue(events.insert(queue).clone()), Bind::empty())?;
            }
            if !self.is_connected() {
                let attr = AvAttr::new(AvType::TABLE);
                let table = addresses.insert(Arc::clone(&domain).address_vector(&attr)?);
                endpoint.bind(Resource::AddressVector(table.clone()), Bind::empty())?;
            }
            endpoint.enable()?;
            info.handle = None;
            Ok(Parts { endpoint, queue, events, addresses, domain, fabric, info })
        })
        .map_err(|error| error.during("opening an endpoint"))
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
