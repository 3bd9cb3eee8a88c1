//! Descriptions of endpoints: hints on the way into discovery, offers on the way out.
//!
//! Fields have libfabric's names. In hints, zero, empty and `None` mean "any".

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::{
    Address, AddressFormat, AvType, Caps, ConnectionRequest, EndpointType, Flags, LinkState, Mode,
    MrMode, Order, PassiveEndpoint, Progress, Protocol, ResourceManagement, Threading,
};

/// The context count of an endpoint that will be bound to a shared context.
pub const SHARED_CONTEXT: usize = usize::MAX;

/// One way to communicate, or a wish for one.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// What the endpoint can do.
    pub caps: Caps,
    /// What the provider needs; in hints, what the application can do.
    pub mode: Mode,
    /// How addresses are written.
    pub addr_format: AddressFormat,
    /// This side's address.
    pub src_addr: Option<Address>,
    /// The peer's address.
    pub dest_addr: Option<Address>,
    /// The connection request or listener that an endpoint is made from.
    #[serde(skip)]
    pub handle: Option<Handle>,
    /// The transmit side.
    pub tx: TxAttr,
    /// The receive side.
    pub rx: RxAttr,
    /// The endpoint.
    pub endpoint: EndpointAttr,
    /// The domain.
    pub domain: DomainAttr,
    /// The fabric and its provider.
    pub fabric: FabricAttr,
    /// The network interface.
    pub nic: Option<Nic>,
}

/// An endpoint's transmit side.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TxAttr {
    /// Capabilities of this direction.
    pub caps: Caps,
    /// Requirements of this direction.
    pub mode: Mode,
    /// Flags of the calls that take none.
    pub op_flags: Flags,
    /// Which operations stay in order.
    pub msg_order: Order,
    /// Which completions stay in order.
    pub comp_order: Order,
    /// The longest operation that can be injected.
    pub inject_size: usize,
    /// How many operations can be outstanding.
    pub size: usize,
    /// The most local segments in one operation.
    pub iov_limit: usize,
    /// The most remote segments in one operation.
    pub rma_iov_limit: usize,
    /// The traffic class.
    pub tclass: u32,
}

/// An endpoint's receive side.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RxAttr {
    /// Capabilities of this direction.
    pub caps: Caps,
    /// Requirements of this direction.
    pub mode: Mode,
    /// Flags of the calls that take none.
    pub op_flags: Flags,
    /// Which operations stay in order.
    pub msg_order: Order,
    /// Which completions stay in order.
    pub comp_order: Order,
    /// Bytes kept for messages that arrive before their receive.
    pub total_buffered_recv: usize,
    /// How many receives can be posted.
    pub size: usize,
    /// The most segments in one receive.
    pub iov_limit: usize,
}

/// An endpoint as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EndpointAttr {
    /// The kind of service.
    pub kind: EndpointType,
    /// The wire protocol.
    pub protocol: Protocol,
    /// Its version.
    pub protocol_version: u32,
    /// The longest transfer.
    pub max_msg_size: usize,
    /// The room that `Mode::MSG_PREFIX` asks for.
    pub msg_prefix_size: usize,
    /// The longest read that stays behind a write.
    pub max_order_raw_size: usize,
    /// The longest write that stays behind a read.
    pub max_order_war_size: usize,
    /// The longest write that stays behind a write.
    pub max_order_waw_size: usize,
    /// The fields of a tag.
    pub mem_tag_format: u64,
    /// Transmit contexts, or [`SHARED_CONTEXT`].
    pub tx_ctx_cnt: usize,
    /// Receive contexts, or [`SHARED_CONTEXT`].
    pub rx_ctx_cnt: usize,
    /// The secret that peers must hold.
    #[serde(skip)]
    pub auth_key: AuthKey,
    /// What stands for `FI_PEER_TIMEOUT` here. C has no such field, so plug-ins do not see it.
    #[doc(hidden)]
    #[serde(skip)]
    pub own_peer_timeout: Option<Duration>,
}

impl EndpointAttr {
    /// How long a peer may be unreachable, or `None` for ever.
    pub fn peer_timeout(&self) -> Option<Duration> {
        let timeout = self.own_peer_timeout.unwrap_or_else(|| crate::settings::PEER_TIMEOUT.get());
        Some(timeout).filter(|timeout| !timeout.is_zero())
    }
}

/// A domain: one interface, and the objects opened on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DomainAttr {
    /// The interface's name.
    pub name: Option<String>,
    /// Which calls may be made at the same time.
    pub threading: Threading,
    /// Who drives connections.
    pub control_progress: Progress,
    /// Who drives transfers.
    pub progress: Progress,
    /// Whether queues are guarded against overrun.
    pub resource_mgmt: ResourceManagement,
    /// How addresses are numbered.
    pub av_type: AvType,
    /// What registration needs; in hints, what the application can do.
    pub mr_mode: MrMode,
    /// Bytes in a region's key.
    pub mr_key_size: usize,
    /// Bytes of immediate data.
    pub cq_data_size: usize,
    /// How many completion queues it serves well.
    pub cq_cnt: usize,
    /// How many endpoints it serves.
    pub ep_cnt: usize,
    /// How many transmit contexts it serves well.
    pub tx_ctx_cnt: usize,
    /// How many receive contexts it serves well.
    pub rx_ctx_cnt: usize,
    /// The most transmit contexts of one endpoint.
    pub max_ep_tx_ctx: usize,
    /// The most receive contexts of one endpoint.
    pub max_ep_rx_ctx: usize,
    /// The most endpoints on one shared transmit context.
    pub max_ep_stx_ctx: usize,
    /// The most endpoints on one shared receive context.
    pub max_ep_srx_ctx: usize,
    /// How many counters it serves well.
    pub cntr_cnt: usize,
    /// The most segments in one region.
    pub mr_iov_limit: usize,
    /// Capabilities of the domain.
    pub caps: Caps,
    /// Requirements of the domain.
    pub mode: Mode,
    /// The secret of endpoints that set none.
    #[serde(skip)]
    pub auth_key: AuthKey,
    /// The most provider data in an error entry.
    pub max_err_data: usize,
    /// How many regions it serves well.
    pub mr_cnt: usize,
    /// The traffic class of endpoints that set none.
    pub tclass: u32,
    /// The most authorization keys of one endpoint.
    pub max_ep_auth_key: usize,
    /// The highest peer group.
    pub max_group_id: u32,
    /// The highest value of a counter.
    pub max_cntr_value: u64,
    /// The highest error count of a counter.
    pub max_err_cntr_value: u64,
    /// The most contexts through which accelerators post operations. Only a plug-in may have any.
    pub max_xpu_ctx_cnt: usize,
    /// Whether a layer opens it, and not the application. C has no such field.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_lower: bool,
}

/// A fabric: a network, and the provider that reaches it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FabricAttr {
    /// The network's name.
    pub name: Option<String>,
    /// The provider's name; layers follow their core, as in `tcp;ofi_rxm`.
    pub prov_name: Option<String>,
    /// The provider's version.
    pub prov_version: Version,
    /// The API version that the application asked for.
    pub api_version: Version,
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Nic {
    /// The device's name.
    pub name: Option<String>,
    /// Its model.
    pub device_id: Option<String>,
    /// Its revision.
    pub device_version: Option<String>,
    /// Its maker.
    pub vendor_id: Option<String>,
    /// Its driver.
    pub driver: Option<String>,
    /// Its firmware version.
    pub firmware: Option<String>,
    /// Where it sits on the PCI bus.
    pub pci: Option<PciAddress>,
    /// Its link address.
    pub address: Option<String>,
    /// The longest packet.
    pub mtu: usize,
    /// Bits per second.
    pub speed: usize,
    /// Whether the link is up.
    pub state: LinkState,
    /// The kind of network, such as Ethernet.
    pub network_type: Option<String>,
    #[doc(hidden)]
    #[serde(skip)]
    pub original: Option<Original>,
}

/// A C provider's own form of a description, where that holds more than ours can.
#[derive(Clone, Debug)]
pub struct Original(pub Arc<dyn std::any::Any + Send + Sync>);

impl PartialEq for Original {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A place on the PCI bus.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PciAddress {
    /// The PCI domain.
    pub domain: u16,
    /// The bus.
    pub bus: u8,
    /// The device on the bus.
    pub device: u8,
    /// The function of the device.
    pub function: u8,
}

/// A secret shared by the endpoints of one job; empty for none. It is never printed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct AuthKey(pub Vec<u8>);

impl fmt::Debug for AuthKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AuthKey({} bytes)", self.0.len())
    }
}

/// An object that an [`Info`] refers to.
#[derive(Clone)]
#[non_exhaustive]
pub enum Handle {
    /// A peer's request, which the new endpoint will accept.
    Request(Arc<dyn ConnectionRequest>),
    /// A listener, whose address the new endpoint takes over.
    Listener(Arc<dyn PassiveEndpoint>),
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Request(ours), Self::Request(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Listener(ours), Self::Listener(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Request(_) => "Request",
            Self::Listener(_) => "Listener",
        })
    }
}

/// A major and a minor number, packed as `FI_VERSION` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Version(pub u32);

impl Version {
    /// The libfabric API that Weft implements.
    pub const API: Self = Self::new(2, 7);
    /// The version that our providers report: libfabric 2.7.0's, since clients compare it.
    #[doc(hidden)]
    pub const PROVIDER: Self = Self::new(207, 0);

    /// The version `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self((major as u32) << 16 | minor as u32)
    }

    /// The major number.
    pub const fn major(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The minor number.
    pub const fn minor(self) -> u16 {
        self.0 as u16
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major(), self.minor())
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
