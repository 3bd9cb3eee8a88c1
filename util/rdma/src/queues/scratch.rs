//! Registered memory that takes what nobody wants: routing headers, the old values of atomics that
//! fetch nothing, and iWARP's receipts. On iWARP it is also the landmark that peers read.

use std::sync::Arc;

use weft_api::{Message, Result};
use weft_ibverbs::sys::*;
use weft_ibverbs::{ProtectionDomain, Region};

use super::Service;
use crate::Port;

/// The length of the routing header that precedes each unreliable datagram.
pub(super) const ROUTING_HEADER: usize = 40;

pub(super) struct Scratch {
    region: Region,
    memory: Box<[u64; ROUTING_HEADER / 8]>,
    /// libefa loses a receive that has no segment, and siw refuses it. To some others a segment of
    /// no bytes means 2 GiB.
    receives_need_segment: bool,
}

impl Scratch {
    pub fn new(domain: &Arc<ProtectionDomain>, port: &Port, service: Service) -> Result<Self> {
        let receives_need_segment = service == Service::Scalable || port.is_iwarp();
        let remote =
            if port.is_iwarp() { IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE } else { 0 };
        let mut memory = Box::new([0; ROUTING_HEADER / 8]);
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: nothing reads the bytes, and the region is dropped before the memory.
        let region = unsafe {
            domain.register(start..start + ROUTING_HEADER, None, IBV_ACCESS_LOCAL_WRITE | remote)
        }?;
        Ok(Self { region, memory, receives_need_segment })
    }

    /// The segment that stands in for a receive's, if it has no bytes and the driver needs one.
    #[inline]
    pub fn for_empty_receive(&self, message: &Message<'_>) -> Option<ibv_sge> {
        (self.receives_need_segment && message.buffers.total() == 0).then(|| self.segment(0))
    }

    /// What a peer gives to read it.
    pub fn landmark(&self) -> rdma_t {
        rdma_t { remote_addr: self.memory.as_ptr().addr() as u64, rkey: self.region.remote_key() }
    }

    /// Its first `length` bytes.
    #[inline]
    pub fn segment(&self, length: usize) -> ibv_sge {
        let addr = self.memory.as_ptr().addr() as u64;
        ibv_sge { addr, length: length as u32, lkey: self.region.local_key() }
    }
}
