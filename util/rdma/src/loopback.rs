//! Copies that the device makes within this host, by reading from itself.
//!
//! They go through pairs of the domain's own, where they wait behind nothing, and where a failure
//! stops nothing else.

use std::sync::{Mutex, PoisonError};

use weft_api::{Descriptor, RemoteSegment, Result, Segment};
use weft_ibverbs::sys::*;
use weft_ibverbs::{QueuePair, efa};

use crate::paths::Route;
use crate::window::wait_for_completion;

/// A pair that has no request outstanding, and on EFA the way to itself.
pub(crate) type Reader = (QueuePair, Option<Route>);

/// Threads that copy at once take a pair each.
#[derive(Default)]
pub(crate) struct Loopback(Mutex<Vec<Reader>>);

impl Loopback {
    /// Carries out [`weft_api::Domain::read_own`]. A failure destroys the pair, and with it a
    /// request that might yet take effect.
    ///
    /// # Safety
    /// As for that call. A route stays valid as long as this does.
    pub unsafe fn read(
        &self,
        (into, descriptor): (Segment, Descriptor),
        from: RemoteSegment,
        open: impl FnOnce() -> Result<Reader>,
    ) -> Result<()> {
        let idle = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = idle().pop();
        let (pair, route) = kept.map_or_else(open, Ok)?;
        if from.len > 0 {
            let addr = into.base.expose_provenance() as u64;
            let mut segment = ibv_sge { addr, length: from.len as u32, lkey: descriptor.0 as u32 };
            let rdma = rdma_t { remote_addr: from.address, rkey: from.key as u32 };
            let mut request = [ibv_send_wr {
                opcode: IBV_WR_RDMA_READ,
                send_flags: IBV_SEND_SIGNALED,
                sg_list: &mut segment,
                num_sge: 1,
                wr: route.map_or(wr_t { rdma }, |Route(ud)| wr_t { ud }),
                ..Default::default()
            }];
            // SAFETY: the caller's promise; the request ends before this returns.
            unsafe {
                match route {
                    Some(_) => efa::send(&pair, &request, &[rdma]),
                    None => pair.send(&mut request[..]).map_err(|refusal| refusal.error),
                }
            }?;
            wait_for_completion(&pair)?;
        }
        idle().push((pair, route));
        Ok(())
    }
}
