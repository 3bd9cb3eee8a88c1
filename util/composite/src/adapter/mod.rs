//! A transport over any provider's reliable endpoint, for providers that have no transport to lend.
//!
//! It needs only `FI_MSG` in send order and `FI_WAIT_FD`, and copies through its own buffers.

mod links;
mod packet;
mod port;

use std::sync::Arc;

use weft_api::{
    Address, AddressFormat, Addressing, Errno, Fabric, Info, OpaqueAddressing, Result,
    SocketAddressing, ip,
};
use weft_transport::{Network, Transport};

use self::links::Links;
use self::port::Port;

pub struct Adapted {
    fabric: Arc<dyn Fabric>,
    addressing: Arc<dyn Addressing>,
}

impl Adapted {
    pub fn new(fabric: Arc<dyn Fabric>, offer: &Info) -> Result<Self> {
        let addressing: Arc<dyn Addressing> = match offer.addr_format {
            AddressFormat::STR => Arc::new(Text),
            format @ (AddressFormat::SOCKADDR
            | AddressFormat::SOCKADDR_IN
            | AddressFormat::SOCKADDR_IN6
            | AddressFormat::SOCKADDR_IP) => Arc::new(SocketAddressing(format)),
            // Only an endpoint knows how long its address is.
            format => Arc::new(OpaqueAddressing {
                format,
                len: Port::open(fabric.clone(), offer)?.address.len(),
            }),
        };
        Ok(Self { fabric, addressing })
    }
}

impl Network for Adapted {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.addressing.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let mut port = Port::open(self.fabric.clone(), info)?;
        if let Some(bound) = port.address.to_socket().filter(|bound| bound.ip().is_unspecified()) {
            port.address = ip::advertised(bound).into();
        }
        Ok(Box::new(Links::new(port, self.addressing.clone())))
    }
}

/// Addresses that are text up to a zero byte.
struct Text;

impl Addressing for Text {
    fn format(&self) -> AddressFormat {
        AddressFormat::STR
    }

    fn address_len(&self) -> Option<usize> {
        None
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        match self.display(address).trim() {
            "" => Err(Errno::EINVAL.because("the address is empty")),
            text => Ok(format!("{text}\0").into_bytes().into()),
        }
    }

    fn display(&self, address: &[u8]) -> String {
        String::from_utf8_lossy(address.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }
}

pub fn fuzz(bytes: &[u8]) {
    if let Some((_, address, payload)) = packet::parse(bytes) {
        assert_eq!(size_of::<packet::Header>() + address.len() + payload.len(), bytes.len());
        let _ = Text.canonical(address);
    }
}
