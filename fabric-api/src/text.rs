//! Attributes as text, in the form that `fi_tostr` and `fi_info -v` give and scripts parse.

use std::fmt::{Display, Write as _};
use std::net::{Ipv6Addr, SocketAddr};

use crate::{
    Address, AddressFormat, Caps, DomainAttr, EndpointAttr, FabricAttr, Flags, Info, Mode, MrMode,
    Nic, Order, RxAttr, SHARED_CONTEXT, TxAttr,
};

macro_rules! bit_names {
    ($($(#[$doc:meta])* $function:ident($set:ident, $prefix:literal): $($name:ident)*;)*) => {$(
        $(#[$doc])*
        pub fn $function(bits: $set) -> String {
            let all = [$(($set::$name, concat!($prefix, stringify!($name)))),*];
            let present = all.iter().filter(|(bit, _)| bits.contains(*bit)).map(|(_, name)| *name);
            present.collect::<Vec<_>>().join(", ")
        }
    )*};
}

bit_names! {
    /// Capabilities, with commas.
    caps(Caps, "FI_"): MSG RMA TAGGED ATOMIC MULTICAST COLLECTIVE READ WRITE RECV SEND REMOTE_READ
        REMOTE_WRITE MULTI_RECV REMOTE_CQ_DATA TRIGGER FENCE RMA_PMEM SOURCE_ERR LOCAL_COMM
        REMOTE_COMM SHARED_AV RMA_EVENT SOURCE NAMED_RX_CTX DIRECTED_RECV AV_USER_ID PEER HMEM
        TAGGED_DIRECTED_RECV TAGGED_MULTI_RECV EXACT_DIRECTED_RECV XPU;
    /// Mode bits, with commas.
    mode(Mode, "FI_"): CONTEXT MSG_PREFIX ASYNC_IOV RX_CQ_DATA LOCAL_MR CONTEXT2;
    /// An operation's flags, with commas.
    op_flags(Flags, "FI_"): MULTICAST MULTI_RECV REMOTE_CQ_DATA MORE PEEK TRIGGER FENCE COMPLETION
        INJECT INJECT_COMPLETE TRANSMIT_COMPLETE DELIVERY_COMPLETE MATCH_COMPLETE COMMIT_COMPLETE
        CLAIM DISCARD;
    /// A completion's flags, with commas.
    completion_flags(Flags, "FI_"): SEND RECV RMA ATOMIC MSG TAGGED READ WRITE REMOTE_READ
        REMOTE_WRITE REMOTE_CQ_DATA MULTI_RECV MORE CLAIM;
    /// Orders, with commas.
    order(Order, "FI_ORDER_"): RAR RAW RAS WAR WAW WAS SAR SAW SAS RMA_RAR RMA_RAW RMA_WAR RMA_WAW
        ATOMIC_RAR ATOMIC_RAW ATOMIC_WAR ATOMIC_WAW;
    /// Registration modes, with commas.
    mr_mode(MrMode, "FI_MR_"): BASIC SCALABLE LOCAL RAW VIRT_ADDR ALLOCATED PROV_KEY MMU_NOTIFY
        RMA_EVENT ENDPOINT HMEM COLLECTIVE XPU_DESC;
}

macro_rules! serialize_as_names {
    ($($set:ident: $names:ident),*) => {$(
        /// A list of the bits' C names.
        impl serde::Serialize for $set {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq($names(*self).split_terminator(", "))
            }
        }
    )*};
}

serialize_as_names!(Caps: caps, Mode: mode, Flags: op_flags, Order: order, MrMode: mr_mode);

/// The names of some bits, or their number if none has a name.
pub(crate) fn or_number(names: String, bits: u64) -> String {
    if names.is_empty() { format!("{bits:#x}") } else { names }
}

fn known_address(format: AddressFormat, bytes: &[u8]) -> Option<String> {
    fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let gid = |offset| at::<16>(bytes, offset).map(Ipv6Addr::from);
    let short = |offset| at(bytes, offset).map(u16::from_ne_bytes);
    let int = |offset| at(bytes, offset).map(u32::from_ne_bytes);
    let long = |offset| at(bytes, offset).map(u64::from_ne_bytes);
    use AddressFormat as F;
    Some(match format {
        F::SOCKADDR | F::SOCKADDR_IP | F::SOCKADDR_IN | F::SOCKADDR_IN6 => {
            match Address::parse_socket(bytes)? {
                SocketAddr::V4(socket) => format!("fi_sockaddr_in://{socket}"),
                SocketAddr::V6(v6) => format!("fi_sockaddr_in6://[{}]:{}", v6.ip(), v6.port()),
            }
        }
        F::STR => String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned(),
        F::SOCKADDR_IB => {
            let (key, space) = (short(2)?.to_be(), (long(24)?.to_be() >> 16) as u16);
            format!(
                "fi_sockaddr_ib://[{}]:{key:#x}:{space:#x}:{:#x}",
                gid(8)?,
                long(40)?.to_be() as u8
            )
        }
        F::IB_UD => {
            let (gid, queue, lid, key) = (gid(0)?, int(16)?, short(20)?, short(22)?);
            format!("fi_addr_ib_ud://{gid}:{queue:x}/{lid:x}/{key:x}/{:x}", bytes.get(26)?)
        }
        F::EFA => format!("fi_addr_efa://[{}]:{}:{}", gid(0)?, short(16)?, int(20)?),
        F::PSMX2 => format!("fi_addr_psmx2://{:x}:{:x}", long(0)?, long(8)?),
        F::PSMX3 => {
            format!("fi_addr_psmx3://{:x}:{:x}:{:x}:{:x}", long(0)?, long(8)?, long(16)?, long(24)?)
        }
        F::OPX => format!("fi_addr_opx://{:016x}", long(0)?),
        F::CXI => format!("fi_addr_cxi://{:#010x}", int(0)?),
        _ => return None,
    })
}

/// An address as a URI; in hexadecimal if its format says nothing or does not fit it.
pub fn address(format: AddressFormat, bytes: &[u8]) -> String {
    known_address(format, bytes).unwrap_or_else(|| {
        bytes.iter().fold("fi_addr://".to_owned(), |text, byte| format!("{text}{byte:02x}"))
    })
}

/// A heading and its indented lines.
struct Block(String);

impl Block {
    fn new(heading: &str) -> Self {
        Self(format!("{heading}:\n"))
    }

    fn field(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.0, "    {name}: {value}");
        self
    }

    fn list(self, name: &str, items: String) -> Self {
        self.field(name, format_args!("[ {items} ]"))
    }

    fn name(self, name: &str, value: &Option<String>) -> Self {
        self.field(name, value.as_deref().unwrap_or("(null)"))
    }

    fn known(self, name: &str, value: Option<&str>) -> Self {
        self.field(name, value.unwrap_or("Unknown"))
    }

    fn nest(mut self, inner: String) -> Self {
        inner.lines().for_each(|line| _ = writeln!(self.0, "    {line}"));
        self
    }
}

/// Adds the named numbers of a structure to a block.
macro_rules! numbers {
    ($block:expr, $attr:ident: $($field:ident)*) => {
        $block$(.field(stringify!($field), $attr.$field))*
    };
}

/// `FI_TYPE_TX_ATTR`.
pub fn tx_attr(attr: &TxAttr) -> String {
    let block = Block::new("fi_tx_attr")
        .list("caps", caps(attr.caps))
        .list("mode", mode(attr.mode))
        .list("op_flags", op_flags(attr.op_flags))
        .list("msg_order", order(attr.msg_order));
    numbers!(block, attr: inject_size size iov_limit rma_iov_limit)
        .field("tclass", format_args!("{:#x}", attr.tclass))
        .0
}

/// `FI_TYPE_RX_ATTR`.
pub fn rx_attr(attr: &RxAttr) -> String {
    let block = Block::new("fi_rx_attr")
        .list("caps", caps(attr.caps))
        .list("mode", mode(attr.mode))
        .list("op_flags", op_flags(attr.op_flags))
        .list("msg_order", order(attr.msg_order));
    numbers!(block, attr: size iov_limit).0
}

/// `FI_TYPE_EP_ATTR`.
pub fn endpoint_attr(attr: &EndpointAttr) -> String {
    let contexts = |count| match count {
        SHARED_CONTEXT => "FI_SHARED_CONTEXT".to_owned(),
        count => count.to_string(),
    };
    let block = Block::new("fi_ep_attr")
        .known("type", attr.kind.name())
        .known("protocol", attr.protocol.name());
    numbers!(block, attr: protocol_version max_msg_size msg_prefix_size max_order_raw_size
        max_order_war_size max_order_waw_size)
    .field("mem_tag_format", format_args!("{:#018x}", attr.mem_tag_format))
    .field("tx_ctx_cnt", contexts(attr.tx_ctx_cnt))
    .field("rx_ctx_cnt", contexts(attr.rx_ctx_cnt))
    .field("auth_key_size", attr.auth_key.0.len())
    .0
}

/// `FI_TYPE_DOMAIN_ATTR`.
pub fn domain_attr(attr: &DomainAttr) -> String {
    let block = Block::new("fi_domain_attr")
        .field("domain", "(nil)")
        .name("name", &attr.name)
        .known("threading", attr.threading.name())
        .known("progress", attr.progress.name())
        .known("resource_mgmt", attr.resource_mgmt.name())
        .known("av_type", attr.av_type.name())
        .list("mr_mode", mr_mode(attr.mr_mode));
    let block = numbers!(block, attr: mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt
        max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx cntr_cnt mr_iov_limit)
    .list("caps", caps(attr.caps))
    .list("mode", mode(attr.mode))
    .field("auth_key_size", attr.auth_key.0.len());
    let block = numbers!(block, attr: max_err_data mr_cnt)
        .field("tclass", format_args!("{:#x}", attr.tclass));
    numbers!(block, attr: max_ep_auth_key max_group_id max_cntr_value max_err_cntr_value).0
}

/// `FI_TYPE_FABRIC_ATTR`.
pub fn fabric_attr(attr: &FabricAttr) -> String {
    let block =
        Block::new("fi_fabric_attr").name("name", &attr.name).name("prov_name", &attr.prov_name);
    numbers!(block, attr: prov_version api_version).0
}

/// A network interface.
pub fn nic(nic: &Nic) -> String {
    let device = Block::new("fi_device_attr")
        .name("name", &nic.name)
        .name("device_id", &nic.device_id)
        .name("device_version", &nic.device_version)
        .name("vendor_id", &nic.vendor_id)
        .name("driver", &nic.driver)
        .name("firmware", &nic.firmware);
    let bus = Block::new("fi_bus_attr");
    let bus = match nic.pci {
        None => bus.field("bus_type", "FI_BUS_UNKNOWN"),
        Some(pci) => bus.field("bus_type", "FI_BUS_PCI").nest(
            Block::new("fi_pci_attr")
                .field("domain_id", pci.domain)
                .field("bus_id", pci.bus)
                .field("device_id", pci.device)
                .field("function_id", pci.function)
                .0,
        ),
    };
    let link = numbers!(Block::new("fi_link_attr").name("address", &nic.address), nic: mtu speed)
        .known("state", nic.state.name())
        .name("network_type", &nic.network_type);
    Block::new("nic").nest(device.0).nest(bus.0).nest(link.0).0
}

/// `FI_TYPE_INFO`.
pub fn info(info: &Info) -> String {
    let len = |bytes: &Option<Address>| bytes.as_ref().map_or(0, |bytes| bytes.len());
    let uri = |bytes: &Option<Address>| bytes.as_ref().map(|b| address(info.addr_format, b));
    let block = Block::new("fi_info")
        .list("caps", caps(info.caps))
        .list("mode", mode(info.mode))
        .known("addr_format", info.addr_format.name())
        .field("src_addrlen", len(&info.src_addr))
        .field("dest_addrlen", len(&info.dest_addr))
        .name("src_addr", &uri(&info.src_addr))
        .name("dest_addr", &uri(&info.dest_addr))
        .field("handle", info.handle.as_ref().map_or("(nil)".into(), |h| format!("{h:?}")))
        .nest(tx_attr(&info.tx))
        .nest(rx_attr(&info.rx))
        .nest(endpoint_attr(&info.endpoint))
        .nest(domain_attr(&info.domain))
        .nest(fabric_attr(&info.fabric));
    match &info.nic {
        Some(present) => block.nest(nic(present)).0,
        None => block.field("nic", "(nil)").0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_info_nests_its_parts() {
        let mut described = Info { caps: Caps::TAGGED | Caps::MSG, ..Info::default() };
        described.endpoint.tx_ctx_cnt = SHARED_CONTEXT;
        described.endpoint.mem_tag_format = 5;
        let text = info(&described);
        assert!(text.starts_with("fi_info:\n    caps: [ FI_MSG, FI_TAGGED ]\n    mode: [  ]\n"));
        assert!(text.contains(
            "\n        mem_tag_format: 0x0000000000000005\n        tx_ctx_cnt: FI_SHARED_CONTEXT\n"
        ));
        assert!(text.ends_with("        api_version: 0.0\n    nic: (nil)\n"));
    }

    #[test]
    fn addresses_read_as_libfabric_writes_them() {
        let bytes: Vec<u8> = (1..=48).collect();
        for (format, text) in [
            (AddressFormat::EFA, "fi_addr_efa://[102:304:506:708:90a:b0c:d0e:f10]:4625:404166165"),
            (AddressFormat::CXI, "fi_addr_cxi://0x04030201"),
            (AddressFormat::PSMX2, "fi_addr_psmx2://807060504030201:100f0e0d0c0b0a09"),
        ] {
            assert_eq!(address(format, &bytes), text);
        }
        assert_eq!(address(AddressFormat::STR, b"fi_shm://a\0\0"), "fi_shm://a");
        assert_eq!(address(AddressFormat::EFA, &[1, 255]), "fi_addr://01ff");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_have_a_text(format in 0u32..20, bytes in prop::collection::vec(any::<u8>(), 0..60)) {
            let format = AddressFormat(format);
            prop_assert!(format == AddressFormat::STR || address(format, &bytes).starts_with("fi_"));
        }
    }
}
