//! One transport over several, which stripes long writes and outlives the loss of rails.
//!
//! An endpoint's address is that of its first rail, the *main* one. Peers learn of the others from
//! a hello, and dial them when they have something long to send, or when the main one fails.
//!
//! What the engine sees as a link is a `StripedLink`. As in multipath TCP, each link of a rail that
//! carries it is a `Subflow`, and bytes are kept until the peer has acknowledged them. When a
//! subflow is lost they are sent again on the others, and the peer drops what it has already.
//!
//! If all rails have a memory plane, so has the link: `plane` stripes direct transfers by range.

#![deny(unsafe_code)]

mod body;
mod frame;
mod fuzz;
mod incoming;
mod link;
mod links;
mod mask;
mod outgoing;
mod owners;
mod path;
#[expect(unsafe_code, reason = "it hands the application's memory on to the rails")]
mod plane;
mod rail_set;
mod reader;
mod receive;
mod silence;
mod subflow;
mod subflows;
#[cfg(test)]
mod tests;
mod transport;
mod work_list;
mod writer;

use std::sync::Arc;

use weft_api::{Access, Addressing, DeviceCopy, Errno, Info, Lookup, Result};
use weft_transport::{Network, RegionSegment, Registered, Transport};

use self::frame::RAIL_LIMIT;
pub use self::fuzz::fuzz;
use self::plane::Region;
pub use self::transport::Rails;
use crate::member::{Member, Standing};

/// Opens one domain over these members, at the address of the composite `info`.
pub fn bundle(below: &dyn Lookup, members: &[Member], info: &Info) -> Result<Arc<dyn Network>> {
    if !(1..=RAIL_LIMIT).contains(&members.len()) {
        let count = members.len();
        return Err(
            Errno::EINVAL.because(format!("there can be 1 to {RAIL_LIMIT} rails, not {count}"))
        );
    }
    let open =
        |(rail, member): (usize, &Member)| member.open(below, info, rail == 0, Standing::Rail);
    Ok(Arc::new(Bundle(members.iter().enumerate().map(open).collect::<Result<_>>()?)))
}

/// The domains of the rails, the main one first.
pub struct Bundle(pub Vec<Arc<dyn Network>>);

#[deny(clippy::missing_trait_methods)]
impl Network for Bundle {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.0[0].addressing()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let mut info = info.clone();
        let mut rails = Vec::new();
        for network in &self.0 {
            rails.push(network.open(&info)?);
            info.src_addr = None;
        }
        let addressing = self.0.iter().map(|network| network.addressing()).collect();
        Ok(Box::new(Rails::new(rails, addressing)?))
    }

    #[expect(unsafe_code, reason = "it hands the application's memory on to the rails")]
    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise, since the region drops each of these.
        let each = self.0.iter().map(|network| unsafe { network.register(memory, access) });
        Some(Box::new(Region::new(each.collect())?))
    }

    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        Err(Errno::EOPNOTSUPP.because("several rails reach device memory through its runtime"))
    }

    fn wants_service_thread(&self) -> bool {
        self.0.iter().any(|network| network.wants_service_thread())
    }
}
