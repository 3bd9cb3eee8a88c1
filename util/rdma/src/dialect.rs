//! What tells one provider's datagrams from another's.

use weft_api::{Access, Address, Addressing, EndpointOption, Errno, Info, Result};
use weft_ibverbs::sys::ibv_ah_attr;
use weft_ibverbs::{PairAttr, QueuePair};

use crate::{Limits, Service};

/// Where an address leads.
pub struct Destination {
    /// The path to the peer's port.
    pub path: ibv_ah_attr,
    /// The number of its queue pair.
    pub pair: u32,
    /// That pair's key.
    pub key: u32,
}

/// What an endpoint's description and options choose of its queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// How often the device retries a peer that has no receive posted; 7 is for ever.
    pub retries: u8,
    /// Whether a write's immediate data arrives without taking a receive.
    pub is_unsolicited: bool,
    /// Whether it asks for the service level of short messages.
    pub wants_low_latency: bool,
}

/// A provider's addresses and queue pairs.
pub trait Dialect: Addressing {
    /// The kind of its queue pairs.
    fn service(&self) -> Service;

    /// The most that an endpoint can have.
    fn limits(&self) -> Limits;

    /// Which of reading and writing its pairs can do.
    fn rma(&self) -> Access {
        Access::empty()
    }

    /// What an endpoint has before any option is set.
    fn tuning(&self, _info: &Info) -> Tuning {
        Tuning::default()
    }

    /// Answers an option of the provider's own.
    fn option(&self, _tuning: &Tuning, _option: EndpointOption) -> Result<usize> {
        Err(Errno::ENOPROTOOPT.into())
    }

    /// Sets one, for an endpoint of that description.
    fn set_option(
        &self,
        _endpoint: (&Info, &mut Tuning),
        _option: EndpointOption,
        _value: usize,
    ) -> Result<()> {
        Err(Errno::ENOPROTOOPT.into())
    }

    /// Opens a queue pair that is ready to send, and gives its address.
    fn open(&self, attr: PairAttr, tuning: Tuning) -> Result<(QueuePair, Address)>;

    /// Reads a canonical address.
    fn destination(&self, address: &[u8]) -> Result<Destination>;
}
