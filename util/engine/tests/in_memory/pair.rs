//! Two endpoints in one thread, and the operations that tests post on them.

use std::sync::Arc;

use weft_api::*;
use weft_transport::{LinkId, TransportFabric};
use weft_transport_kit::sim::{Conditions, World, address};
use weft_transport_kit::{Clock, Liar, Node};

use crate::peer::{KEY, Peer};

pub const OTHER: PeerId = PeerId(0);
pub const OWN: PeerId = PeerId(1);

/// Declared before the pair that uses it, so that it outlives every operation.
pub type Memory = Vec<u8>;

pub fn pattern(seed: usize, len: usize) -> Memory {
    weft_transport_kit::pattern(251 * seed, len).to_vec()
}

/// In three segments, the middle one empty.
pub fn segments(memory: &mut [u8]) -> [Segment; 3] {
    let (base, third) = (memory.as_mut_ptr(), memory.len() / 3);
    [(0, third), (third, 0), (third, memory.len() - third)]
        .map(|(at, len)| Segment { base: base.wrapping_add(at), len })
}

pub fn message(
    peer: &Peer,
    sends: bool,
    memory: &mut Memory,
    tag: u64,
    context: usize,
    flags: Flags,
) -> Result<()> {
    message_in(peer, sends, &segments(memory), tag, context, flags)
}

/// A message of one segment, which can be fetched directly or take a fast path.
pub fn plain_message(peer: &Peer, sends: bool, memory: &mut [u8], context: usize) -> Result<()> {
    message_in(peer, sends, &[memory.into()], 1, context, Flags::empty())
}

fn message_in(
    peer: &Peer,
    sends: bool,
    segments: &[Segment],
    tag: u64,
    context: usize,
    flags: Flags,
) -> Result<()> {
    let other = if sends { OTHER } else { PeerId::ANY };
    let plain = Message::new(Buffers::new(segments), other, Context(context));
    let message = Message { tag, flags: flags | Flags::TAGGED, ..plain };
    // SAFETY: see `Memory`.
    unsafe { if sends { peer.endpoint.send(&message) } else { peer.endpoint.recv(&message) } }
}

pub fn access(peer: &Peer, writes: bool, memory: &mut Memory, context: usize, flags: Flags) {
    access_in(peer, writes, &segments(memory), 0, context, flags);
}

/// An access of one segment at each end, which can take a fast path.
pub fn plain_access(peer: &Peer, writes: bool, memory: &mut [u8], address: usize, context: usize) {
    access_in(peer, writes, &[memory.into()], address, context, Flags::empty());
}

fn access_in(
    peer: &Peer,
    writes: bool,
    segments: &[Segment],
    address: usize,
    context: usize,
    flags: Flags,
) {
    let buffers = Buffers::new(segments);
    let remote = &[RemoteSegment { address: address as u64, len: buffers.total(), key: KEY }];
    let rma = Rma { buffers, peer: OTHER, remote, data: 0, context: Context(context), flags };
    // SAFETY: see `Memory`.
    unsafe { if writes { peer.endpoint.write(&rma) } else { peer.endpoint.read(&rma) } }.unwrap();
}

/// Reads or writes a place of the other side's. Immediate data is the context.
pub fn access_at(
    peer: &Peer,
    (writes, context, flags): (bool, usize, Flags),
    (memory, descriptor): (&mut [u8], Descriptor),
    (key, address): (u64, u64),
) {
    let remote = &[RemoteSegment { address, len: memory.len(), key }];
    let buffers = Buffers { segments: &[memory.into()], descriptors: &[descriptor] };
    let (data, context) = (context as u64, Context(context));
    let rma = Rma { buffers, peer: OTHER, remote, data, context, flags };
    // SAFETY: see `Memory`.
    unsafe { if writes { peer.endpoint.write(&rma) } else { peer.endpoint.read(&rma) } }.unwrap();
}

/// Exposes memory as one segment, which a memory plane can reach.
pub fn expose_whole(peer: &Peer, memory: &mut [u8]) -> Arc<dyn MemoryRegion> {
    // SAFETY: see `Memory`.
    unsafe { peer.expose(&[memory.into()]) }
}

pub fn expose(peer: &Peer, memory: &mut Memory) -> Arc<dyn MemoryRegion> {
    // SAFETY: see `Memory`.
    unsafe { peer.expose(&segments(memory)) }
}

fn open(fabric: impl TransportFabric, side: u16) -> Peer {
    Peer::open(weft_engine::fabric(Arc::new(fabric)), side, &[1 - side, side])
}

pub struct Pair {
    pub peers: [Peer; 2],
    pub world: World,
}

impl Pair {
    /// Over links that hold that many bytes, and cut them anywhere.
    pub fn new(seed: u64, capacity: usize) -> Self {
        Self::under(seed, Conditions { capacity, cuts: 0.7, ..Conditions::default() })
    }

    pub fn under(seed: u64, conditions: Conditions) -> Self {
        let world = World::new(seed, conditions);
        Self { peers: [0, 1].map(|side| open(world.clone(), side)), world }
    }

    /// With endpoints that `change` describes otherwise.
    pub fn described(seed: u64, conditions: Conditions, change: impl Fn(&mut Info)) -> Self {
        let (world, mut info) =
            (World::new(seed, conditions), weft_engine::offer(EndpointType::RDM));
        change(&mut info);
        let fabric = weft_engine::fabric(Arc::new(world.clone()));
        let open =
            |side| Peer::open_as(info.clone(), fabric.clone(), side, &[1 - side, side], |_, _| ());
        Self { peers: [0, 1].map(open), world }
    }

    /// With a transport that can lie on one side.
    pub fn with_liar(conditions: Conditions, lying_side: u16) -> (Self, Liar) {
        let world = World::new(1, conditions);
        let liar = Liar::new(world.clone(), 1);
        let peers = [0, 1].map(|side| match side == lying_side {
            true => open(liar.clone(), side),
            false => open(world.clone(), side),
        });
        (Self { peers, world }, liar)
    }

    /// Opens the link, which is number 0 at both ends, and leaves it idle.
    pub fn connect(&mut self) {
        self.assert_works(900);
    }

    /// Sends an empty message from side 0, and waits until it is delivered.
    #[track_caller]
    pub fn assert_works(&mut self, context: usize) {
        message(&self.peers[1], false, &mut vec![], 9, context, Flags::empty()).unwrap();
        message(&self.peers[0], true, &mut vec![], 9, context, Flags::DELIVERY_COMPLETE).unwrap();
        assert!(self.outcome(0, context).is_ok());
    }

    pub fn poll(&mut self) {
        self.peers.iter_mut().for_each(Peer::poll);
    }

    #[track_caller]
    pub fn outcome(&mut self, side: usize, context: usize) -> Result<Completion, Errno> {
        let outcome = self.outcome_by(side, context, 100_000, Self::poll);
        outcome.unwrap_or_else(|| panic!("operation {context} of side {side} never completed"))
    }

    /// The outcome of an operation of side 0, while side 1 is stopped.
    pub fn outcome_alone(&mut self, context: usize) -> Option<Result<Completion, Errno>> {
        self.outcome_by(0, context, 1000, |pair| pair.peers[0].poll())
    }

    /// The same while only the service thread attends to side 1.
    pub fn outcome_in_absence(&mut self, context: usize) -> Option<Result<Completion, Errno>> {
        self.outcome_by(0, context, 20_000, |pair| {
            pair.peers[0].poll();
            weft_engine::by_hand::visit(&pair.peers[1].endpoint, pair.world.now(), true);
        })
    }

    fn outcome_by(
        &mut self,
        side: usize,
        context: usize,
        turns: usize,
        turn: impl Fn(&mut Self),
    ) -> Option<Result<Completion, Errno>> {
        (0..turns).find_map(|_| {
            let outcome = self.peers[side].outcomes.get(&context).copied();
            outcome.or_else(|| {
                turn(self);
                None
            })
        })
    }
}

/// An endpoint whose peer is a bare transport, on which a test writes frames by hand.
pub struct Scripted {
    pub ours: Peer,
    pub theirs: Node,
    pub world: World,
}

impl Scripted {
    pub fn new(seed: u64) -> Self {
        let world = World::new(seed, Conditions::default());
        let theirs: Node = Node::new(Box::new(world.transport(Some(1)).unwrap()));
        Self { ours: open(world.clone(), 0), theirs, world }
    }

    /// Opens a further link from the peer.
    pub fn call(&mut self) -> LinkId {
        let link = self.theirs.connect(&address(0));
        self.settle();
        link
    }

    pub fn say(&mut self, link: LinkId, words: &[u64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.world.inject(1, link, &bytes);
    }

    pub fn settle(&mut self) {
        for _ in 0..20 {
            self.ours.poll();
            self.theirs.progress();
        }
    }
}
