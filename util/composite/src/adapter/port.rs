//! A foreign reliable endpoint, with the buffers that it sends from and receives into.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{ptr, slice};

use weft_api::{
    Access, Address, AddressVector, AvAttr, Bind, Buffers, CompletionQueue, Context, Endpoint,
    Errno, Fabric, Flags, Info, MemoryRegion, Message, MrMode, PeerId, QueueAttr, Registration,
    Resource, Result, Segment, Token, WaitObject,
};

/// The most bytes in a packet.
pub const PACKET_LIMIT: usize = 16 << 10;
pub const RECEIVES: usize = 64;
const SENDS: usize = 128;
/// Each slot starts with the `fi_context2` that the provider may use.
const SCRATCH: usize = 64;
const SLOT: usize = SCRATCH + PACKET_LIMIT;

/// The slots, receives first. The provider writes to them, so they are reached by pointer only.
struct Arena(*mut [u64]);

// SAFETY: it owns its memory.
unsafe impl Send for Arena {}

impl Arena {
    fn new() -> Self {
        Self(Box::into_raw(vec![0; (RECEIVES + SENDS) * SLOT / 8].into_boxed_slice()))
    }

    fn context(&self, slot: usize) -> Context {
        Context(self.0.expose_provenance() + slot * SLOT)
    }

    fn slot_of(&self, context: Context) -> Option<usize> {
        Some(context.0.checked_sub(self.0.addr())? / SLOT).filter(|&slot| slot < RECEIVES + SENDS)
    }

    fn packet(&self, slot: usize, len: usize) -> Segment {
        Segment { base: self.0.cast::<u8>().wrapping_add(slot * SLOT + SCRATCH), len }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the port has closed its endpoint.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

pub struct Port {
    region: Option<Arc<dyn MemoryRegion>>,
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    pub peers: Arc<dyn AddressVector>,
    pub address: Address,
    descriptor: OwnedFd,
    /// Receives in the order of posting, which is that of each peer's sends.
    posted: VecDeque<usize>,
    unposted: Vec<usize>,
    /// The length that each finished receive got.
    received: [Option<usize>; RECEIVES],
    arrived: usize,
    idle_sends: Vec<usize>,
    /// The caller's key for each send under way.
    keys: [u64; SENDS],
    /// Dropped last, once nothing can reach it.
    arena: Arena,
}

impl Port {
    pub fn open(fabric: Arc<dyn Fabric>, info: &Info) -> Result<Self> {
        let arena = Arena::new();
        // SAFETY: only this port uses the domain, and a transport's calls never overlap.
        let domain = unsafe { fabric.domain(info) }?;
        let attr = QueueAttr::new(2 * (RECEIVES + SENDS), WaitObject::FD);
        let queue = domain.clone().completion_queue(&attr);
        let queue = queue.map_err(|error| error.during("opening a queue with FI_WAIT_FD"))?;
        let peers = domain.clone().address_vector(&AvAttr::default())?;
        let endpoint = domain.clone().endpoint(info, Token::default())?;
        endpoint.bind(Resource::AddressVector(peers.clone()), Bind::empty())?;
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)?;
        endpoint.enable()?;
        let mut region = None;
        if info.domain.mr_mode.contains(MrMode::LOCAL) {
            let segments = &[Segment { base: arena.0.cast(), len: (RECEIVES + SENDS) * SLOT }];
            let access = Access::SEND | Access::RECV;
            // SAFETY: the arena outlives the region.
            let registered = unsafe { domain.register(&Registration::new(segments, access)) }?;
            if info.domain.mr_mode.contains(MrMode::ENDPOINT) {
                registered.bind(Resource::Endpoint(endpoint.clone()), Bind::empty())?;
                registered.enable()?;
            }
            region = Some(registered);
        }
        let mut port = Self {
            region,
            address: endpoint.address()?,
            descriptor: queue.descriptor()?.try_clone_to_owned()?,
            endpoint,
            queue,
            peers,
            posted: VecDeque::with_capacity(RECEIVES),
            unposted: (0..RECEIVES).collect(),
            received: [None; RECEIVES],
            arrived: 0,
            idle_sends: (RECEIVES..RECEIVES + SENDS).collect(),
            keys: [0; SENDS],
            arena,
        };
        port.post_receives()?;
        Ok(port)
    }

    /// Posts a slot that nothing else uses.
    fn post(&self, slot: usize, len: usize, peer: PeerId) -> Result<()> {
        let descriptor = self.region.as_ref().map(|region| region.descriptor());
        let buffers = Buffers {
            segments: &[self.arena.packet(slot, len)],
            descriptors: descriptor.as_slice(),
        };
        let message = Message {
            flags: Flags::COMPLETION,
            ..Message::new(buffers, peer, self.arena.context(slot))
        };
        // SAFETY: the slot is left alone until its completion, and outlives the endpoint.
        unsafe {
            if slot < RECEIVES {
                self.endpoint.recv(&message)
            } else {
                self.endpoint
                    .send(&Message { flags: message.flags | Flags::TRANSMIT_COMPLETE, ..message })
            }
        }
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(&slot) = self.unposted.last() {
            match self.post(slot, PACKET_LIMIT, PeerId::ANY) {
                Ok(()) => self.posted.extend(self.unposted.pop()),
                Err(error) if error.errno() == Errno::EAGAIN => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sends the parts as one packet. `EAGAIN` says that there is no room.
    pub fn send(&mut self, peer: PeerId, key: u64, parts: &[&[u8]]) -> Result<()> {
        let slot = *self.idle_sends.last().ok_or(Errno::EAGAIN)?;
        let mut len = 0;
        for part in parts {
            assert!(part.len() <= PACKET_LIMIT - len);
            let base = self.arena.packet(slot, 0).base;
            // SAFETY: the slot is idle and has the room.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), base.add(len), part.len()) };
            len += part.len();
        }
        self.post(slot, len, peer)?;
        self.idle_sends.pop();
        self.keys[slot - RECEIVES] = key;
        Ok(())
    }

    /// Drives the endpoint, and reports each send that has ended by its key.
    pub fn poll(&mut self, mut sent: impl FnMut(u64, Result<()>)) {
        if let Err(error) = self.post_receives() {
            tracing::info!("cannot post a receive: {error}");
        }
        let mut finish = |context, outcome: Result<usize>| match self.arena.slot_of(context) {
            Some(slot @ ..RECEIVES) => {
                self.received[slot] = Some(outcome.unwrap_or(0).min(PACKET_LIMIT));
                self.arrived += 1;
            }
            Some(slot) => {
                self.idle_sends.push(slot);
                sent(self.keys[slot - RECEIVES], outcome.map(drop));
            }
            None => {}
        };
        match self.queue.read(&mut [MaybeUninit::uninit(); RECEIVES + SENDS], &mut []) {
            Ok(entries) => entries.iter().for_each(|entry| finish(entry.context, Ok(entry.len))),
            Err(_) => {
                while let Some(failure) = self.queue.read_failure() {
                    finish(failure.completion.context, Err(failure.error));
                }
            }
        }
    }

    /// The first packet that has arrived from `place` on in the order of posting, and its place.
    /// It is empty if its receive failed.
    pub fn packet(&self, place: usize) -> Option<(usize, &[u8])> {
        let mut slots = self.posted.iter().enumerate().skip(place).take_while(|_| self.arrived > 0);
        let (place, packet) = slots.find_map(|(place, &slot)| {
            Some((place, self.arena.packet(slot, self.received[slot]?)))
        })?;
        // SAFETY: its receive has ended, and only `discard_packet` has it posted again.
        Some((place, unsafe { slice::from_raw_parts(packet.base, packet.len) }))
    }

    pub fn discard_packet(&mut self, place: usize) {
        if self.received[self.posted[place]].take().is_some() {
            self.unposted.extend(self.posted.remove(place));
            self.arrived -= 1;
        }
    }

    pub fn is_sending(&self) -> bool {
        self.idle_sends.len() < SENDS
    }

    pub fn arm(&mut self) -> bool {
        self.post_receives().is_ok() && self.queue.try_wait().is_ok()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
