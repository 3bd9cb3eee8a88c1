//! Queue pairs and shared receive queues.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use weft_api::Result;

use crate::library::{checked, created, destroyed, driver, thread_safe};
use crate::sys::*;
use crate::{CompletionQueue, ProtectionDomain};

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
    /// The least sizes.
    pub cap: ibv_qp_cap,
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
        Ok(Self { domain: domain.clone(), sent, received, shared: None, cap, label: 0 })
    }

    pub(crate) fn to_c(&self, qp_type: u32) -> ibv_qp_init_attr {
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

/// # Safety
/// `post` must be the driver's call for `queue`, and the memory must stay writable until the
/// receive completes.
#[inline]
unsafe fn post_receive<Q>(
    post: Post<Q, ibv_recv_wr>,
    queue: NonNull<Q>,
    id: u64,
    into: &[ibv_sge],
) -> Result<()> {
    let (sg_list, num_sge) = (into.as_ptr().cast_mut(), into.len() as i32);
    let mut request = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge };
    // SAFETY: the caller's promise; the driver copies the request.
    checked(
        unsafe { post(queue.as_ptr(), &mut request, &mut ptr::null_mut()) },
        "posting a receive",
    )
}

impl QueuePair {
    /// Opens a pair of an `IBV_QPT_*` type.
    pub fn new(attr: PairAttr, qp_type: u32) -> Result<Self> {
        let domain = attr.domain.clone();
        let mut init = attr.to_c(qp_type);
        // SAFETY: everything that `init` points to is open.
        Self::adopt(attr, || unsafe {
            domain.context.verbs.ibv_create_qp(domain.raw.as_ptr(), &mut init)
        })
    }

    pub(crate) fn adopt(attr: PairAttr, create: impl FnOnce() -> *mut ibv_qp) -> Result<Self> {
        let ibv_qp_cap { max_send_wr, max_recv_wr, .. } = attr.cap;
        let action =
            format!("opening a queue pair for {max_send_wr} sends and {max_recv_wr} receives");
        Ok(Self { raw: created(create(), &action)?, attr })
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
    /// leave the device. It serves no remote access.
    pub fn connect_to_itself(&self, ah_attr: ibv_ah_attr, path_mtu: u32) -> Result<()> {
        let (port_num, dest_qp_num) = (ah_attr.port_num, self.number());
        let attr = ibv_qp_attr { port_num, ah_attr, path_mtu, dest_qp_num, ..Default::default() };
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

    /// Posts a chain of requests. On failure it also gives the first one that was not taken.
    ///
    /// # Safety
    /// The chain must be well formed, and what it names must stay valid until it completes.
    #[inline]
    pub unsafe fn send(
        &self,
        first: *mut ibv_send_wr,
    ) -> Result<(), (weft_api::Error, *mut ibv_send_wr)> {
        let mut refused = first;
        // SAFETY: the caller's promise.
        let code = unsafe { driver!(self.raw, post_send)(self.raw.as_ptr(), first, &mut refused) };
        checked(code, "posting a request").map_err(|error| (error, refused))
    }

    /// Posts a receive.
    ///
    /// # Safety
    /// The memory must stay writable until the receive completes or the pair is dropped.
    #[inline]
    pub unsafe fn receive(&self, id: u64, into: &[ibv_sge]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post_receive(driver!(self.raw, post_recv), self.raw, id, into) }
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

    /// Posts a receive.
    ///
    /// # Safety
    /// The memory must stay writable until the receive completes or the queue is dropped.
    #[inline]
    pub unsafe fn receive(&self, id: u64, into: &[ibv_sge]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post_receive(driver!(self.raw, post_srq_recv), self.raw, id, into) }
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
