//! Queue pairs and shared receive queues.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use weft_api::{Error, Result};

use crate::library::{checked, created, destroyed, driver, thread_safe};
use crate::sys::*;
use crate::{CompletionQueue, ProtectionDomain, mlx5};

/// What a queue pair is made from.
#[derive(Clone)]
pub struct PairAttr {
    /// The regions that it may use.
    pub domain: Arc<ProtectionDomain>,
    /// Where its sends complete.
    pub sent: Arc<CompletionQueue>,
    /// Where its receives complete.
    pub received: Arc<CompletionQueue>,
    /// Where it takes receives from, if not from a queue of its own.
    pub shared: Option<Arc<SharedReceiveQueue>>,
    /// The sizes that are asked for, or in an open pair those that were granted.
    pub cap: ibv_qp_cap,
    /// Whether its buffers may be memory that the processor cannot touch.
    pub device_memory: bool,
    /// What its asynchronous events carry.
    pub label: usize,
}

impl PairAttr {
    /// The smallest pair, with a completion queue of its own that is only polled.
    pub fn minimal(domain: &Arc<ProtectionDomain>) -> Result<Self> {
        let queue = CompletionQueue::new(&domain.context, 2, None)?;
        let cap = ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (sent, received) = (queue.clone(), queue);
        let domain = domain.clone();
        Ok(Self { domain, sent, received, shared: None, cap, device_memory: false, label: 0 })
    }

    fn to_c(&self, qp_type: u32) -> ibv_qp_init_attr {
        ibv_qp_init_attr {
            qp_context: self.label,
            send_cq: self.sent.raw.as_ptr(),
            recv_cq: self.received.raw.as_ptr(),
            srq: self.shared.as_ref().map_or(ptr::null_mut(), |shared| shared.raw.as_ptr()),
            cap: self.cap,
            qp_type,
            sq_sig_all: 0,
        }
    }

    pub(crate) fn to_extended(&self, qp_type: u32) -> ibv_qp_init_attr_ex {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, .. } = self.to_c(qp_type);
        ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: self.domain.raw.as_ptr(),
            ..Default::default()
        }
    }
}

/// A send queue and a receive queue. Dropping it ends the device's access to their buffers.
pub struct QueuePair {
    pub(crate) raw: NonNull<ibv_qp>,
    pub(crate) attr: PairAttr,
}

/// Receives for several queue pairs.
pub struct SharedReceiveQueue {
    domain: Arc<ProtectionDomain>,
    raw: NonNull<ibv_srq>,
}

thread_safe!(QueuePair, SharedReceiveQueue);

/// A chain of requests that was not all taken.
pub struct Refusal {
    /// Why not.
    pub error: Error,
    /// How many at its start were taken.
    pub taken: usize,
}

/// # Safety
/// `post` must be the driver's call for `queue`. Each request must lead to the next in the slice,
/// and what it names must stay valid until it completes.
#[inline]
unsafe fn post_chain<Q, R>(
    post: Post<Q, R>,
    queue: NonNull<Q>,
    chain: *mut [R],
) -> Result<(), Refusal> {
    let first = chain.cast::<R>();
    let mut refused = first;
    // SAFETY: the caller's promise; the driver copies the requests.
    let code = unsafe { post(queue.as_ptr(), first, &mut refused) };
    checked(code, "posting a request").map_err(|error| {
        // siw names none if it has taken all, and then finds the connection gone.
        let distance = refused.addr().checked_sub(first.addr());
        Refusal { error, taken: distance.map_or(chain.len(), |bytes| bytes / size_of::<R>()) }
    })
}

impl QueuePair {
    /// Opens a pair of an `IBV_QPT_*` type.
    pub fn new(attr: PairAttr, qp_type: u32) -> Result<Self> {
        if attr.device_memory
            && let Some(outcome) = mlx5::queue_pair(&attr, qp_type)
        {
            return outcome;
        }
        let domain = attr.domain.clone();
        let mut init = attr.to_c(qp_type);
        Self::adopt(attr, || {
            // SAFETY: everything that `init` points to is open.
            (
                unsafe { domain.context.verbs.ibv_create_qp(domain.raw.as_ptr(), &mut init) },
                init.cap,
            )
        })
    }

    pub(crate) fn adopt(
        attr: PairAttr,
        create: impl FnOnce() -> (*mut ibv_qp, ibv_qp_cap),
    ) -> Result<Self> {
        let ibv_qp_cap { max_send_wr, max_recv_wr, .. } = attr.cap;
        let action =
            format!("opening a queue pair for {max_send_wr} sends and {max_recv_wr} receives");
        let (raw, cap) = create();
        Ok(Self { raw: created(raw, &action)?, attr: PairAttr { cap, ..attr } })
    }

    /// What it was made from.
    pub fn attr(&self) -> &PairAttr {
        &self.attr
    }

    /// The number by which peers know it.
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is open, and this field does not change.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// Sets the attributes that the `IBV_QP_*` mask names.
    pub fn modify(&self, mut attr: ibv_qp_attr, mask: u32) -> Result<()> {
        // SAFETY: the pair is open.
        let code = unsafe {
            self.attr.domain.context.verbs.ibv_modify_qp(self.raw.as_ptr(), &mut attr, mask)
        };
        checked(code, "changing a queue pair's state")
    }

    /// Moves it to an `IBV_QPS_*` state that needs no other attribute.
    pub fn enter(&self, qp_state: u32) -> Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    /// Takes a new datagram pair to where it sends and receives. Only EFA's can be told how often
    /// to retry a peer that has no receive posted.
    pub fn ready_for_datagrams(
        &self,
        port_num: u8,
        qkey: u32,
        rnr_retry: Option<u8>,
    ) -> Result<()> {
        let first = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num, qkey, ..Default::default() };
        self.modify(first, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR)?;
        let mask = IBV_QP_STATE | IBV_QP_SQ_PSN | rnr_retry.map_or(0, |_| IBV_QP_RNR_RETRY);
        self.modify(
            ibv_qp_attr {
                qp_state: IBV_QPS_RTS,
                rnr_retry: rnr_retry.unwrap_or(0),
                ..Default::default()
            },
            mask,
        )
    }

    /// Connects a new reliable pair to itself, by a path to its own port, for requests that never
    /// leave the device. It serves no remote access but its own `reads`.
    pub fn connect_to_itself(
        &self,
        ah_attr: ibv_ah_attr,
        path_mtu: u32,
        reads: bool,
    ) -> Result<()> {
        let (port_num, dest_qp_num) = (ah_attr.port_num, self.number());
        let mut attr =
            ibv_qp_attr { port_num, ah_attr, path_mtu, dest_qp_num, ..Default::default() };
        if reads {
            (attr.qp_access_flags, attr.max_rd_atomic, attr.max_dest_rd_atomic) =
                (IBV_ACCESS_REMOTE_READ, 1, 1);
            (attr.timeout, attr.retry_cnt) = (14, 7);
        }
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ]
        .into_iter()
        .try_for_each(|(qp_state, mask)| {
            self.modify(ibv_qp_attr { qp_state, ..attr }, IBV_QP_STATE | mask)
        })
    }

    /// Its `IBV_QPS_*` state.
    pub fn state(&self) -> Result<u32> {
        let (verbs, mut attr, mut init) =
            (self.attr.domain.context.verbs, Default::default(), Default::default());
        // SAFETY: the pair is open.
        let code =
            unsafe { verbs.ibv_query_qp(self.raw.as_ptr(), &mut attr, IBV_QP_STATE, &mut init) };
        checked(code, "querying a queue pair").map(|()| attr.qp_state)
    }

    /// Whether the data of an `IBV_WR_*` operation lands in order within each aligned 128 bytes.
    pub fn keeps_lines_in_order(&self, opcode: u32) -> bool {
        let (verbs, flags) =
            (self.attr.domain.context.verbs, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);
        // SAFETY: the pair is open.
        let orders = unsafe { verbs.ibv_query_qp_data_in_order(self.raw.as_ptr(), opcode, flags) };
        orders.is_some_and(|bits| bits as u32 & IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES != 0)
    }

    /// The vendor's options for enhanced connection establishment (ECE), if the driver has any.
    pub fn vendor_options(&self) -> Option<ibv_ece> {
        let (verbs, mut ece) = (self.attr.domain.context.verbs, ibv_ece::default());
        // SAFETY: the pair is open.
        let code = unsafe { verbs.ibv_query_ece(self.raw.as_ptr(), &mut ece) };
        (code == 0 && ece.vendor_id != 0).then_some(ece)
    }

    /// Has the next change of state keep only the options that the peer has too.
    pub fn agree_to(&self, peer: ibv_ece) -> Result<()> {
        let Some(own) = self.vendor_options() else { return Ok(()) };
        let options = if peer.vendor_id == own.vendor_id { peer.options } else { 0 };
        let (verbs, mut ece) = (self.attr.domain.context.verbs, ibv_ece { options, ..own });
        // SAFETY: the pair is open.
        match unsafe { verbs.ibv_set_ece(self.raw.as_ptr(), &mut ece) } {
            libc::EOPNOTSUPP => Ok(()),
            code => checked(code, "taking the peer's connection options"),
        }
    }

    /// Posts a chain of transmit requests.
    ///
    /// # Safety
    /// Each must lead to the next in the slice, and what it names stay valid until it completes or
    /// the pair is dropped.
    #[inline]
    pub unsafe fn send(&self, chain: *mut [ibv_send_wr]) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe { post_chain(driver!(self.raw, post_send), self.raw, chain) }
    }

    /// Posts a chain of receives.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub unsafe fn receive(&self, chain: *mut [ibv_recv_wr]) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe { post_chain(driver!(self.raw, post_recv), self.raw, chain) }
    }
}

impl SharedReceiveQueue {
    /// Opens a queue for that many receives, of that many segments each.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        receives: usize,
        segments: usize,
    ) -> Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: receives as u32, max_sge: segments as u32, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is open.
        let raw = unsafe { domain.context.verbs.ibv_create_srq(domain.raw.as_ptr(), &mut init) };
        Ok(Arc::new(Self {
            domain: domain.clone(),
            raw: created(raw, "opening a shared receive queue")?,
        }))
    }

    /// Posts a chain of receives.
    ///
    /// # Safety
    /// As for [`QueuePair::send`].
    #[inline]
    pub unsafe fn receive(&self, chain: *mut [ibv_recv_wr]) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe { post_chain(driver!(self.raw, post_srq_recv), self.raw, chain) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        destroyed(
            unsafe { self.attr.domain.context.verbs.ibv_destroy_qp(self.raw.as_ptr()) },
            "closing a queue pair",
        );
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs own it, so they are gone.
        destroyed(
            unsafe { self.domain.context.verbs.ibv_destroy_srq(self.raw.as_ptr()) },
            "closing a shared receive queue",
        );
    }
}
