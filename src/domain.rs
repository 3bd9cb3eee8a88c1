//! What endpoints on several threads share.

use std::fmt;
use std::sync::Arc;

use weft_api::{AddressVector, AvAttr, AvType, Fabric};

use crate::directory::Directory;
use crate::registrar::Registrar;
use crate::{Buffer, Caps, Errno, Error, Handle, Info, Lease, Offer, Result, Rights};

/// One interface, whose endpoints share its [`Pool`](crate::Pool)s, [`Lease`]s and peers: a
/// [`Peer`](crate::Peer) that one of them has inserted is good on all. Open one with
/// [`Query::open_domain`](crate::Query::open_domain), and give clones of it to any threads.
///
/// Its endpoints take no lock in common when they move data. They keep messages in order, and
/// reads and writes only if [`info`](Self::info) says so.
#[derive(Clone)]
pub struct Domain(Arc<Objects>);

struct Objects {
    addresses: Arc<dyn AddressVector>,
    registrar: Arc<Registrar>,
    fabric: Arc<dyn Fabric>,
    directory: Arc<Directory>,
    offer: Offer,
}

impl Domain {
    /// The offer is for a thread-safe domain.
    pub(crate) fn open(offer: Offer) -> weft_api::Result<Self> {
        let fabric = offer.fabric()?;
        // SAFETY: at that level any calls may overlap.
        let domain = unsafe { Arc::clone(&fabric).domain(&offer) }?;
        let addresses = Arc::clone(&domain).address_vector(&AvAttr::new(AvType::TABLE))?;
        let (registrar, directory) = (Registrar::new(domain, &offer), Arc::default());
        Ok(Self(Arc::new(Objects { addresses, registrar, fabric, directory, offer })))
    }

    /// Its provider, capabilities and limits.
    pub fn info(&self) -> &Info {
        &self.0.offer
    }

    /// Opens an endpoint as the domain's query said. For one with a port, a key or a time-out of
    /// its own, use [`Query::open_in`](crate::Query::open_in).
    pub fn endpoint(&self) -> Result<Handle> {
        self.0.offer.open_in(self)
    }

    /// Lets peers reach the contents of just these buffers. Needs [`Caps::RMA`]. After an error
    /// they are in [`Error::into_buffers`].
    ///
    /// Slices of the domain's pools are the cheapest, and those that are adjacent count as one.
    pub fn lease(
        &self,
        buffers: impl IntoIterator<Item = Buffer>,
        rights: Rights,
    ) -> Result<Lease> {
        let buffers = buffers.into_iter().collect();
        if !self.info().caps.intersects(Caps::RMA | Caps::ATOMIC) {
            let lack = Errno::EOPNOTSUPP.because("the query did not ask for Caps::RMA");
            return Err(Error::with_buffers(lack, buffers));
        }
        Lease::open(self.registrar(), buffers, rights)
    }

    pub(crate) fn registrar(&self) -> &Arc<Registrar> {
        &self.0.registrar
    }

    pub(crate) fn fabric(&self) -> &Arc<dyn Fabric> {
        &self.0.fabric
    }

    pub(crate) fn addresses(&self) -> &Arc<dyn AddressVector> {
        &self.0.addresses
    }

    pub(crate) fn directory(&self) -> &Arc<Directory> {
        &self.0.directory
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain")
            .field("provider", &self.info().fabric.prov_name)
            .field("name", &self.info().domain.name)
            .finish_non_exhaustive()
    }
}
