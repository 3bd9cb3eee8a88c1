//! libefa: queue pairs for the Elastic Fabric Adapter's scalable reliable datagrams.

use std::slice;

use weft_api::Result;

use crate::library::{self, checked};
use crate::sys::*;
use crate::{AddressHandle, Context, PairAttr, QueuePair};

/// The most segments that one inline request gathers.
const INLINE_SEGMENTS: usize = 16;

/// An EFA device's limits. Any other device gives `EOPNOTSUPP`.
pub fn attributes(context: &Context) -> Result<efadv_device_attr> {
    let (efa, mut attr) = (library::efa()?, efadv_device_attr::default());
    // SAFETY: the context is open, and the structure is as long as we say.
    let code = unsafe {
        efa.efadv_query_device(context.raw.as_ptr(), &mut attr, size_of_val(&attr) as u32)
    };
    checked(code, "asking libefa about the device").map(|()| attr)
}

/// The number by which completions name the port that a handle leads to.
pub fn handle_number(handle: &AddressHandle) -> Result<u16> {
    let (efa, mut attr) = (library::efa()?, efadv_ah_attr::default());
    // SAFETY: the handle is open, and the structure is as long as we say.
    let code = unsafe { efa.efadv_query_ah(handle.as_ptr(), &mut attr, size_of_val(&attr) as u32) };
    checked(code, "asking libefa about an address handle").map(|()| attr.ahn)
}

/// Opens a pair that can send, and do the `IBV_QP_EX_WITH_RDMA_*` operations in `rma`, with those
/// `EFADV_QP_FLAGS_*` and that service level. Post to it with [`send`].
pub fn queue_pair(attr: PairAttr, rma: u64, flags: u16, sl: u8) -> Result<QueuePair> {
    let efa = library::efa()?;
    let mut init = attr.to_extended(IBV_QPT_DRIVER);
    init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    init.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | rma;
    let driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD;
    let mut srd = efadv_qp_init_attr { driver_qp_type, flags, sl, ..Default::default() };
    let (context, len) = (attr.domain.context.raw.as_ptr(), size_of_val(&srd) as u32);
    QueuePair::adopt(attr, || {
        // SAFETY: everything that `init` points to is open, and `srd` is as long as we say.
        (unsafe { efa.efadv_create_qp_ex(context, &mut init, &mut srd, len) }, init.cap)
    })
}

/// Posts requests, all or none. A read or a write needs both a peer and a remote address, which one
/// `ibv_send_wr` cannot hold, so `remotes` gives the latter for each request.
///
/// # Safety
/// The pair must come from [`queue_pair`] with these operations, and what the requests name must stay
/// valid until they complete.
pub unsafe fn send(pair: &QueuePair, requests: &[ibv_send_wr], remotes: &[rdma_t]) -> Result<()> {
    // SAFETY: the caller's promise. A driver fills in the calls for the operations that the pair
    // was opened with, and only those are made.
    let code = unsafe {
        let qp = pair.attr.domain.context.verbs.ibv_qp_to_qp_ex(pair.raw.as_ptr());
        macro_rules! call {
            ($name:ident $(, $argument:expr)*) => { (*qp).$name.unwrap_unchecked()(qp $(, $argument)*) };
        }
        call!(wr_start);
        for (request, remote) in requests.iter().zip(remotes) {
            (*qp).wr_id = request.wr_id;
            (*qp).wr_flags = request.send_flags & IBV_SEND_SIGNALED;
            match request.opcode {
                IBV_WR_RDMA_READ => call!(wr_rdma_read, remote.rkey, remote.remote_addr),
                IBV_WR_RDMA_WRITE => call!(wr_rdma_write, remote.rkey, remote.remote_addr),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    call!(wr_rdma_write_imm, remote.rkey, remote.remote_addr, request.imm_data)
                }
                IBV_WR_SEND_WITH_IMM => call!(wr_send_imm, request.imm_data),
                _ => call!(wr_send),
            }
            let segments = slice::from_raw_parts(request.sg_list, request.num_sge as usize);
            if request.send_flags & IBV_SEND_INLINE == 0 {
                call!(wr_set_sge_list, segments.len(), segments.as_ptr());
            } else {
                let mut list = [ibv_data_buf::default(); INLINE_SEGMENTS];
                for (entry, segment) in list.iter_mut().zip(segments) {
                    *entry = ibv_data_buf { addr: segment.addr, length: segment.length as usize };
                }
                call!(wr_set_inline_data_list, segments.len().min(INLINE_SEGMENTS), list.as_ptr());
            }
            let ud_t { ah, remote_qpn, remote_qkey } = request.wr.ud;
            call!(wr_set_ud_addr, ah, remote_qpn, remote_qkey);
        }
        call!(wr_complete)
    };
    checked(code, "posting a request")
}
