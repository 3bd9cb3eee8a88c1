//! A foreign reliable endpoint, as packets that are sent and packets that have arrived.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weft_api::{Address, AddressVector, AvAttr, Errno, Fabric, Flags, Info, PeerId, Result, Token};
use weft_lower::{Bindings, Layout, LowerDomain, LowerEndpoint, LowerQueue, Transmitted};
use weft_transport::SharedBytes;

/// The most bytes in a packet.
pub const PACKET_LIMIT: usize = 16 << 10;
pub const RECEIVES: usize = 64;
const SENDS: usize = 128;

pub struct ForeignEndpoint {
    slots: LowerEndpoint,
    queue: LowerQueue,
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
        let queue = domain.queue(2 * (RECEIVES + SENDS))?;
        // It is asked for now, so that asking cannot fail later.
        queue.descriptor()?;
        let peers = domain.address_vector(&AvAttr::default())?;
        let (addresses, receives) = (Some(&peers), Some(&queue));
        let bindings = Bindings { addresses, events: None, transmits: &queue, receives };
        let layout = Layout { receives: RECEIVES, sends: SENDS, reads: 0, capacity: PACKET_LIMIT };
        let slots = domain.endpoint(info, Token(0), bindings)?.with_slots(&domain, layout, 0)?;
        let posted = VecDeque::with_capacity(RECEIVES);
        let mut endpoint = Self { slots, queue, peers, posted, arrived: 0, keys: [0; SENDS] };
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
        let Self { slots, queue, posted, arrived, keys, .. } = self;
        queue.read::<{ RECEIVES + SENDS }>(|completed| match slots.receives.complete(completed) {
            Ok((_, report)) if report.failure().is_none() => *arrived += 1,
            Ok((slot, _)) => {
                // Its link will find a gap in the numbers.
                posted.retain(|&other| other != slot);
                slots.receives.recycle(slot);
            }
            Err(completed) => {
                if let Ok((Transmitted::Send(slot), report)) = slots.transmits.complete(completed) {
                    sent(keys[slot], slot, report.outcome());
                }
            }
        });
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

    pub fn is_sending(&self) -> bool {
        !self.slots.transmits.is_idle()
    }

    pub fn arm(&mut self) -> bool {
        self.post_receives().is_ok() && self.queue.arm()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.descriptor().expect("it was made when the queue was opened")
    }
}
