//! A foreign reliable endpoint, as packets that are sent and packets that have arrived.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weft_api::{Address, AddressVector, AvAttr, Errno, Fabric, Flags, Info, PeerId, Result, Token};
use weft_lower::{Bindings, Layout, LowerDomain, LowerEndpoint, LowerQueue, Registrar};
use weft_transport::SharedBytes;

use super::direct::{self, DirectTransfers};

/// What the provider is asked to keep of packets that have no receive. Only it holds senders back.
const UNREAD_BYTES: usize = 64 << 20;

/// The most bytes in a packet.
pub const PACKET_LIMIT: usize = 16 << 10;
pub const RECEIVES: usize = 64;
const SENDS: usize = 128;
const OPERATIONS: usize = RECEIVES + SENDS + direct::DEPTH;

pub struct ForeignEndpoint {
    /// Present if there is a memory plane. It shares the queue.
    pub direct: Option<DirectTransfers>,
    slots: LowerEndpoint,
    queue: Arc<LowerQueue>,
    peers: Arc<dyn AddressVector>,
    /// Receives in the order of posting, which is that of each peer's sends.
    posted: VecDeque<usize>,
    /// How many of them hold a packet.
    arrived: usize,
    /// The caller's key for each send under way.
    keys: [u64; SENDS],
}

impl ForeignEndpoint {
    pub fn open(fabric: Arc<dyn Fabric>, info: &Info) -> Result<Self> {
        // SAFETY: only this endpoint uses the domain, and a transport's calls never overlap.
        let domain = unsafe { LowerDomain::open(fabric, info.clone()) }?;
        Self::open_in(&domain, info)
    }

    /// Opens one with a memory plane, in the domain that has the regions.
    pub fn with_plane(registrar: &Arc<Registrar>, info: &Info) -> Result<Self> {
        let mut endpoint = Self::open_in(registrar.domain(), info)?;
        // The endpoint for transfers takes the same interface, but any port or name.
        let mut info = info.clone();
        info.src_addr = endpoint.address()?.to_socket().map(|mut socket| {
            socket.set_port(0);
            socket.into()
        });
        let (peers, queue) = (endpoint.peers.clone(), endpoint.queue.clone());
        endpoint.direct = Some(DirectTransfers::new(registrar.clone(), info, peers, queue));
        Ok(endpoint)
    }

    fn open_in(domain: &LowerDomain, info: &Info) -> Result<Self> {
        let queue = Arc::new(domain.queue(2 * OPERATIONS)?);
        // It is asked for now, so that asking cannot fail later.
        queue.descriptor()?;
        let peers = domain.address_vector(&AvAttr::default())?;
        let (addresses, receives) = (Some(&peers), Some(&*queue));
        let bindings = Bindings { addresses, events: None, transmits: &queue, receives };
        let layout = Layout { receives: RECEIVES, sends: SENDS, capacity: PACKET_LIMIT };
        let mut info = info.clone();
        info.rx.total_buffered_recv = info.rx.total_buffered_recv.min(UNREAD_BYTES);
        let slots = domain.endpoint(&info, Token(0), bindings)?.with_slots(domain, layout, 0)?;
        let posted = VecDeque::with_capacity(RECEIVES);
        let mut endpoint =
            Self { direct: None, slots, queue, peers, posted, arrived: 0, keys: [0; SENDS] };
        endpoint.post_receives()?;
        Ok(endpoint)
    }

    pub fn address(&self) -> Result<Address> {
        self.slots.transmits.endpoint()?.address()
    }

    pub fn peers(&self) -> &dyn AddressVector {
        &*self.peers
    }

    fn post_receives(&mut self) -> Result<()> {
        match self.slots.receives.post(|slot| self.posted.push_back(slot)) {
            Err(error) if error.errno() == Errno::EAGAIN => Ok(()),
            outcome => outcome,
        }
    }

    /// Sends the parts as one packet, and returns its slot. `EAGAIN` says that there is no room.
    pub fn send(&mut self, peer: PeerId, key: u64, parts: &[SharedBytes<'_>]) -> Result<usize> {
        let slot = self.slots.transmits.send(parts, peer, Flags::TRANSMIT_COMPLETE)?;
        self.keys[slot] = key;
        Ok(slot)
    }

    /// Drives the endpoint, and reports each send that has ended by its key and slot.
    pub fn poll(&mut self, mut sent: impl FnMut(u64, usize, Result<()>)) {
        if let Err(error) = self.post_receives() {
            tracing::info!("cannot post a receive: {error}");
        }
        let Self { direct, slots, queue, posted, arrived, keys, .. } = self;
        let count =
            queue.read::<OPERATIONS>(|completed| match slots.receives.complete(completed) {
                Ok((_, report)) if report.failure().is_none() => *arrived += 1,
                Ok((slot, _)) => {
                    // Its link will find a gap in the numbers.
                    posted.retain(|&other| other != slot);
                    slots.receives.recycle(slot);
                }
                Err(completed) => match (slots.transmits.complete(completed), &mut *direct) {
                    (Ok((slot, report)), _) => sent(keys[slot], slot, report.outcome()),
                    (Err(completed), Some(direct)) => direct.complete(completed),
                    _ => {}
                },
            });
        direct.iter_mut().for_each(|direct| direct.advance(count, OPERATIONS));
    }

    /// The first packet that has arrived from `position` on in the order of posting, and its own.
    pub fn packet(&self, position: usize) -> Option<(usize, &[u8])> {
        let slots = self.posted.iter().enumerate().skip(position);
        (slots.take_while(|_| self.arrived > 0))
            .find_map(|(position, &slot)| Some((position, self.slots.receives.received(slot)?)))
    }

    /// Discards what [`packet`](Self::packet) found at that position.
    pub fn discard_packet(&mut self, position: usize) {
        let slot = self.posted.remove(position).expect("a packet was found there");
        self.slots.receives.recycle(slot);
        self.arrived -= 1;
    }

    /// Whether a send or a transfer is under way.
    pub fn is_busy(&self) -> bool {
        !self.slots.transmits.is_idle()
            || self.direct.as_ref().is_some_and(DirectTransfers::is_busy)
    }

    pub fn arm(&mut self) -> bool {
        !self.direct.as_ref().is_some_and(DirectTransfers::has_ended)
            && self.post_receives().is_ok()
            && self.queue.arm()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.descriptor().expect("it was made when the queue was opened")
    }
}
