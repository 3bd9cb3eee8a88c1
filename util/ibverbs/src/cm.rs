//! librdmacm, the connection manager.
//!
//! It is never given a queue pair to manage, since that would have to live in the one context
//! that it shares with everything else in the process. Callers move their own pair through the
//! states, with the attributes that [`Id::pair_attributes`] gives.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use weft_api::{Address, Result};

use crate::Device;
use crate::library::{self, Cm, KeptFromChildren, checked, created, destroyed, thread_safe};
use crate::sys::*;

const RESOLVE_MILLISECONDS: i32 = 2000;

/// Where the events of identifiers arrive. Its descriptor is readable while it has one.
pub struct Channel {
    cm: &'static Cm,
    raw: NonNull<rdma_event_channel>,
    descriptor: KeptFromChildren,
}

/// One end of a connection, or a listener: the counterpart of a socket.
pub struct Id {
    channel: Arc<Channel>,
    raw: NonNull<rdma_cm_id>,
}

thread_safe!(Channel, Id);

/// What one side asks for or grants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// The number of its queue pair.
    pub pair: u32,
    /// How many of the peer's reads and atomics it serves at once.
    pub reads_in: u8,
    /// How many of its own it has outstanding.
    pub reads_out: u8,
    /// Whether it receives through a shared queue.
    pub shared: bool,
}

/// Something that happened to an identifier.
pub struct Event {
    /// One of `RDMA_CM_EVENT_*`.
    pub kind: u32,
    /// A negative error number, or the transport's reason for a rejection.
    pub status: i32,
    /// The identifier's label.
    pub label: usize,
    /// What the peer sent along, padded as its transport pads.
    pub data: Vec<u8>,
    /// The most that the peer's terms leave for this side.
    pub terms: Terms,
    /// The new identifier of a connection request.
    pub request: Option<Id>,
}

impl Channel {
    /// Opens one.
    pub fn new() -> Result<Arc<Self>> {
        let cm = library::cm()?;
        // SAFETY: the call has no argument.
        let raw =
            created(unsafe { cm.rdma_create_event_channel() }, "opening /dev/infiniband/rdma_cm")?;
        // SAFETY: the channel is open, and releases the descriptor before it closes.
        let descriptor = unsafe { KeptFromChildren::new(raw.as_ref().fd) };
        let channel = Self { cm, raw, descriptor };
        library::never_block(channel.as_fd().as_raw_fd())?;
        Ok(Arc::new(channel))
    }

    /// Takes the oldest event.
    pub fn next_event(self: &Arc<Self>) -> Option<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event, its data and its identifier live until it is acknowledged.
        unsafe {
            if self.cm.rdma_get_cm_event(self.raw.as_ptr(), &mut raw) != 0 {
                return None;
            }
            let rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let data = match param.private_data.is_null() {
                true => Vec::new(),
                false => slice::from_raw_parts(param.private_data, param.private_data_len.into())
                    .to_vec(),
            };
            let terms = Terms {
                pair: param.qp_num,
                reads_in: param.responder_resources,
                reads_out: param.initiator_depth,
                shared: param.srq != 0,
            };
            let label = (*id).context;
            let request = NonNull::new(id).filter(|_| kind == RDMA_CM_EVENT_CONNECT_REQUEST);
            self.cm.rdma_ack_cm_event(raw);
            let request = request.map(|raw| Id { channel: self.clone(), raw });
            Some(Event { kind, status, label, data, terms, request })
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

/// A socket address, aligned and padded as C wants it.
fn storage(socket: SocketAddr) -> [u64; 16] {
    let mut bytes = [0; 128];
    let address = Address::from(socket);
    bytes[..address.len()].copy_from_slice(&address);
    let words = bytes.as_chunks::<8>().0;
    std::array::from_fn(|index| u64::from_ne_bytes(words[index]))
}

fn socket_in(storage: [u64; 16]) -> Option<SocketAddr> {
    Address::parse_socket(storage.map(u64::to_ne_bytes).as_flattened())
}

impl Terms {
    fn to_c(self, data: &[u8]) -> rdma_conn_param {
        rdma_conn_param {
            private_data: data.as_ptr(),
            private_data_len: data.len() as u8,
            responder_resources: self.reads_in,
            initiator_depth: self.reads_out,
            flow_control: 1,
            // The most retries there can be; for a receiver that is not ready, that means no end.
            retry_count: 7,
            rnr_retry_count: 7,
            srq: self.shared.into(),
            qp_num: self.pair,
        }
    }
}

/// Calls the library on an identifier.
macro_rules! call {
    ($id:expr, $action:expr, $function:ident $(, $argument:expr)*) => {
        // SAFETY: the identifier is open, and the library keeps no pointer that it is given.
        checked(unsafe { $id.channel.cm.$function($id.raw.as_ptr() $(, $argument)*) }, $action)
    };
}

impl Id {
    /// Opens an identifier for reliable connections, whose events carry `label`.
    pub fn new(channel: &Arc<Channel>, label: usize) -> Result<Self> {
        let (action, mut raw) = ("opening a connection identifier", ptr::null_mut());
        // SAFETY: the channel is open.
        let code = unsafe {
            channel.cm.rdma_create_id(channel.raw.as_ptr(), &mut raw, label, RDMA_PS_TCP)
        };
        checked(code, action)?;
        Ok(Self { channel: channel.clone(), raw: created(raw, action)? })
    }

    /// Has its events, those that wait included, arrive on another channel under a new label.
    pub fn move_to(&mut self, channel: &Arc<Channel>, label: usize) -> Result<()> {
        call!(self, "moving a connection", rdma_migrate_id, channel.raw.as_ptr())?;
        // SAFETY: the field is the caller's own, and the old channel's reader has finished with it.
        unsafe { (*self.raw.as_ptr()).context = label };
        self.channel = channel.clone();
        Ok(())
    }

    /// The device and the port that its address belongs to, if it belongs to one.
    pub fn port(&self) -> Option<(Device, u8)> {
        // SAFETY: the identifier is open, and keeps its device open.
        unsafe {
            let rdma_cm_id { verbs, port_num, .. } = *self.raw.as_ptr();
            (!verbs.is_null()).then(|| (Device::describe((*verbs).device), port_num))
        }
    }

    /// Its own address, once it has one.
    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the identifier is open.
        socket_in(unsafe { (*self.raw.as_ptr()).route.addr.src_storage })
    }

    /// Its peer's address, once it has one.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: the identifier is open.
        socket_in(unsafe { (*self.raw.as_ptr()).route.addr.dst_storage })
    }

    /// Sets the IP type of service, from which the network derives a service level.
    pub fn set_type_of_service(&self, mut value: u8) -> Result<()> {
        let value = (&raw mut value).cast();
        call!(
            self,
            "setting the traffic class",
            rdma_set_option,
            RDMA_OPTION_ID,
            RDMA_OPTION_ID_TOS,
            value,
            1
        )
    }

    /// Gives it an address.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        call!(self, &format!("binding to {address}"), rdma_bind_addr, storage(address).as_ptr())
    }

    /// Starts to take requests.
    pub fn listen(&self, backlog: i32) -> Result<()> {
        call!(self, "listening", rdma_listen, backlog)
    }

    /// Starts to look for a peer. `ADDR_RESOLVED` or `ADDR_ERROR` follows.
    pub fn resolve_address(&self, peer: SocketAddr) -> Result<()> {
        let (action, peer) = (format!("looking for {peer}"), storage(peer));
        call!(self, &action, rdma_resolve_addr, ptr::null(), peer.as_ptr(), RESOLVE_MILLISECONDS)
    }

    /// Starts to look for a path. `ROUTE_RESOLVED` or `ROUTE_ERROR` follows.
    pub fn resolve_route(&self) -> Result<()> {
        call!(self, "looking for a route", rdma_resolve_route, RESOLVE_MILLISECONDS)
    }

    /// The attributes, and their mask, that take this connection's pair to an `IBV_QPS_*` state.
    pub fn pair_attributes(&self, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        call!(self, "asking for the connection's path", rdma_init_qp_attr, &mut attr, &mut mask)?;
        Ok((attr, mask))
    }

    /// Has its request, or its answer, carry a pair's [vendor options](crate::QueuePair::vendor_options).
    pub fn offer_options(&self, mut options: ibv_ece) -> Result<()> {
        call!(self, "offering connection options", rdma_set_local_ece, &mut options)
    }

    /// Those in the peer's request or answer. Their vendor is zero if there were none.
    pub fn peer_options(&self) -> Result<ibv_ece> {
        let mut options = ibv_ece::default();
        call!(self, "reading the peer's connection options", rdma_get_remote_ece, &mut options)?;
        Ok(options)
    }

    /// Sends a request. `CONNECT_RESPONSE` follows, or on iWARP `ESTABLISHED`, or else an error.
    pub fn connect(&self, terms: Terms, data: &[u8]) -> Result<()> {
        call!(self, "connecting", rdma_connect, &mut terms.to_c(data))
    }

    /// Confirms a `CONNECT_RESPONSE`, once the pair is ready.
    pub fn establish(&self) -> Result<()> {
        call!(self, "confirming the connection", rdma_establish)
    }

    /// Grants a request, once the pair is ready. `ESTABLISHED` or an error follows.
    pub fn accept(&self, terms: Terms, data: &[u8]) -> Result<()> {
        call!(self, "accepting a connection", rdma_accept, &mut terms.to_c(data))
    }

    /// Turns a request down.
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        call!(self, "rejecting a connection", rdma_reject, data.as_ptr(), data.len() as u8)
    }

    /// Says that data has arrived, which makes up for a lost confirmation.
    pub fn data_arrived(&self) -> Result<()> {
        call!(self, "reporting the first data", rdma_notify, IBV_EVENT_COMM_EST)
    }

    /// Tells the peer that the connection has ended.
    pub fn disconnect(&self) -> Result<()> {
        call!(self, "disconnecting", rdma_disconnect)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is not used again, and each of its events was acknowledged when it was read.
        destroyed(
            unsafe { self.channel.cm.rdma_destroy_id(self.raw.as_ptr()) },
            "closing a connection identifier",
        );
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.descriptor.release();
        // SAFETY: its identifiers own it, so they are gone.
        unsafe { self.cm.rdma_destroy_event_channel(self.raw.as_ptr()) }
    }
}
