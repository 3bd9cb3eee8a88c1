//! Fabrics and listeners.

use std::sync::Arc;

use weft_api::{
    Address, ConnectionRequest, Domain, EndpointOption, EventQueue, Fabric, Info, PassiveEndpoint,
    QueueAttr, Result, Token,
};

use super::domain::HookedDomain;
use super::{Hooked, unwrap, unwrap_info};

impl Fabric for Hooked<dyn Fabric> {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let inner = self.tag.control("domain", format_args!("{:?}", info.domain.name), || {
            // SAFETY: the wrapper makes only the calls that the caller makes.
            unsafe { self.inner.clone().domain(&unwrap_info(info)?) }
        })?;
        let domain = self.tag.adopt("domain", inner);
        Ok(Arc::new(HookedDomain { domain, mr_mode: info.domain.mr_mode }))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        let open = || self.inner.clone().event_queue(attr);
        let inner = self.tag.control("eq_open", format_args!("{attr:?}"), open)?;
        Ok(Arc::new(self.tag.adopt("event queue", inner)))
    }

    fn passive_endpoint(
        self: Arc<Self>,
        info: &Info,
        token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        let open = || self.inner.clone().passive_endpoint(&unwrap_info(info)?, token);
        let inner = self.tag.control("passive_ep", format_args!(""), open)?;
        Ok(Arc::new(self.tag.adopt("passive endpoint", inner)))
    }
}

impl PassiveEndpoint for Hooked<dyn PassiveEndpoint> {
    fn bind(&self, queue: Arc<dyn EventQueue>) -> Result<()> {
        self.tag.control("pep_bind", format_args!(""), || self.inner.bind(unwrap(queue)?))
    }

    fn listen(&self) -> Result<()> {
        self.tag.control("listen", format_args!(""), || self.inner.listen())
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.tag.control("backlog", format_args!("{backlog}"), || self.inner.set_backlog(backlog))
    }

    fn reject(&self, request: Arc<dyn ConnectionRequest>, data: &[u8]) -> Result<()> {
        self.tag.control("reject", format_args!(""), || self.inner.reject(request, data))
    }

    fn address(&self) -> Result<Address> {
        self.tag.control("getname", format_args!(""), || self.inner.address())
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let set = || self.inner.set_address(address);
        self.tag.control("setname", format_args!("{address:02x?}"), set)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        self.tag.control("getopt", format_args!("{option}"), || self.inner.option(option))
    }
}
