//! Registered memory that takes what nobody wants: routing headers, and the old values of atomics
//! that fetch nothing.

use std::sync::Arc;

use weft_api::Result;
use weft_ibverbs::sys::{IBV_ACCESS_LOCAL_WRITE, ibv_sge};
use weft_ibverbs::{ProtectionDomain, Region};

/// The length of the routing header that precedes each unreliable datagram.
pub(super) const ROUTING_HEADER: usize = 40;

pub(super) struct Scratch {
    region: Region,
    memory: Box<[u64; ROUTING_HEADER / 8]>,
}

impl Scratch {
    pub fn new(domain: &Arc<ProtectionDomain>) -> Result<Self> {
        let mut memory = Box::new([0; ROUTING_HEADER / 8]);
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: peers get no rights, and the region is dropped before the memory.
        let region = unsafe {
            domain.register(start..start + ROUTING_HEADER, None, IBV_ACCESS_LOCAL_WRITE)
        }?;
        Ok(Self { region, memory })
    }

    /// Its first `length` bytes.
    #[inline]
    pub fn segment(&self, length: usize) -> ibv_sge {
        let addr = self.memory.as_ptr().addr() as u64;
        ibv_sge { addr, length: length as u32, lkey: self.region.local_key() }
    }
}
