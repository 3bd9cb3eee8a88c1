//! rxm's fabric and domain, as the engine sees them.

use std::sync::Arc;

use weft_api::{
    Access, Addressing, Caps, DeviceCopy, EndpointType, Errno, Fabric, Flags, Info, Lookup, Mode,
    MrMode, Order, Progress, Protocol, Query, Result, Threading,
};
use weft_auth::Key;
use weft_transport::{Network, RegionSegment, Registered, Transport, TransportFabric};

use crate::handshake::Identity;
use crate::lower::{Lower, Shared};
use crate::transport::Rxm;

/// What this layer needs below, and can put up with, at the place that `upper` names.
pub fn lower_hints(upper: &Info, extra: Caps) -> Info {
    let mut hints = Info::default();
    hints.caps = Caps::MSG | extra;
    hints.mode = Mode::CONTEXT | Mode::CONTEXT2 | Mode::RX_CQ_DATA | Mode::LOCAL_MR;
    hints.addr_format = upper.addr_format;
    (hints.src_addr, hints.dest_addr) = (upper.src_addr.clone(), upper.dest_addr.clone());
    (hints.tx.msg_order, hints.rx.msg_order) = (Order::SAS, Order::SAS);
    hints.endpoint.kind = EndpointType::MSG;
    hints.domain.name = upper.domain.name.clone();
    (hints.domain.threading, hints.domain.progress) = (Threading::SAFE, Progress::MANUAL);
    hints.domain.mr_mode =
        MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY | MrMode::HMEM;
    hints.fabric.name = upper.fabric.name.clone();
    hints
}

pub struct RxmFabric {
    pub fabric: Arc<dyn Fabric>,
    pub below: Arc<dyn Lookup>,
}

impl RxmFabric {
    /// The most capable connected offer at the place that `upper` was made from.
    fn lower_offer(&self, upper: &Info) -> Result<Info> {
        let find = |extra, op_flags| -> Result<Info> {
            let mut hints = lower_hints(upper, extra);
            (hints.dest_addr, hints.tx.op_flags) = (None, op_flags);
            let offers = self.below.offers(&Query { hints: Some(&hints), ..Query::default() })?;
            offers.into_iter().next().ok_or(Errno::ENODATA.into())
        };
        let mut offer = find(Caps::RMA | (upper.caps & Caps::HMEM), Flags::empty())
            .or_else(|_| find(Caps::RMA, Flags::empty()))
            .or_else(|_| find(Caps::empty(), Flags::empty()))
            .map_err(|error| error.during("finding the connected endpoints below ofi_rxm"))?;
        // With libfabric's verbs, no completion on iWARP says that a write has arrived.
        let is_iwarp = offer.endpoint.protocol == Protocol::IWARP;
        if is_iwarp && find(Caps::RMA, Flags::DELIVERY_COMPLETE).is_err() {
            offer.caps -= Caps::RMA;
        }
        Ok(offer)
    }
}

impl TransportFabric for RxmFabric {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let offer = self.lower_offer(info)?;
        let addressing = weft_lower::addressing(&offer, || {
            let len = offer.src_addr.as_ref().map(|own| own.len());
            len.ok_or_else(|| Errno::EINVAL.because("the provider below ofi_rxm gave no address"))
        })?;
        let shared = Shared::open(self.fabric.clone(), offer, info)?;
        Ok(Arc::new(RxmNetwork { shared, addressing }))
    }
}

struct RxmNetwork {
    shared: Shared,
    addressing: Arc<dyn Addressing>,
}

impl Network for RxmNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.addressing.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        if info.endpoint.kind == EndpointType::MSG {
            return Err(Errno::EINVAL.because("ofi_rxm has only FI_EP_RDM endpoints"));
        }
        let key = Key::choose(&info.endpoint.auth_key)?;
        let lower = Lower::open(&self.shared, info)?;
        let identity = Identity::new(lower.listener().address()?, self.addressing.clone(), key);
        Ok(Box::new(Rxm::new(lower, identity)))
    }

    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        let lacks = || Errno::EOPNOTSUPP.because("the device does not read");
        self.shared.registrar.as_ref().ok_or_else(lacks)?.device_copy()
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise.
        unsafe { self.shared.registrar.as_ref()?.register(memory, access) }
    }
}
