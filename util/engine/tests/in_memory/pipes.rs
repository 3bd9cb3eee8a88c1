//! Two endpoints joined by byte queues that take and deliver pieces of seeded, awkward sizes.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use weft_api::*;
use weft_transport::{LinkId, Network, Sink, Transport, TransportFabric, Written};

const LINK: LinkId = LinkId(0);

pub struct Wire {
    /// Towards side 0, and towards side 1.
    pub bytes: [VecDeque<u8>; 2],
    /// How many bytes side 0 has written.
    pub written: usize,
    pub capacity: usize,
    pub cut: bool,
    /// Bytes for side 0 on further links from side 1, and those of them that it has closed.
    pub strays: Vec<(LinkId, Vec<u8>)>,
    pub dropped: Vec<LinkId>,
    /// Those that are about to break.
    pub breaking: Vec<LinkId>,
    connected: bool,
    state: u64,
}

impl Wire {
    pub fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % limit
    }

    fn piece(&mut self) -> usize {
        let limit = [9, 200, self.capacity, self.capacity][self.below(4)];
        1 + self.below(limit)
    }
}

#[derive(Clone)]
struct Side(usize, Arc<Mutex<Wire>>);

struct Pipe {
    side: Side,
    open: bool,
    fd: OwnedFd,
}

impl TransportFabric for Side {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Network for Side {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 })
    }

    fn open(&self, _info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Pipe { side: self.clone(), open: false, fd: std::io::pipe()?.0.into() }))
    }

    fn wants_service_thread(&self) -> bool {
        false
    }
}

impl Transport for Pipe {
    fn address(&self) -> Address {
        vec![self.side.0 as u8].into()
    }

    fn connect(&mut self, _peer: &[u8]) -> Result<LinkId> {
        let mut wire = self.side.1.lock().unwrap();
        wire.connected = true;
        if wire.cut { Err(Errno::ECONNREFUSED.into()) } else { Ok(LINK) }
    }

    fn close(&mut self, link: LinkId) {
        let mut wire = self.side.1.lock().unwrap();
        if link == LINK { wire.cut = true } else { wire.dropped.push(link) }
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        if link != LINK {
            return Written { taken: head.len() + body.len(), held: false };
        }
        let mut wire = self.side.1.lock().unwrap();
        let room = if wire.cut { 0 } else { wire.piece() };
        let room = room.min(wire.capacity - wire.bytes[1 - self.side.0].len());
        let (head, body) = (
            &head[..head.len().min(room)],
            &body[..body.len().min(room.saturating_sub(head.len()))],
        );
        wire.bytes[1 - self.side.0].extend(head);
        wire.bytes[1 - self.side.0].extend(body);
        wire.written += if self.side.0 == 0 { head.len() + body.len() } else { 0 };
        Written { taken: head.len() + body.len(), held: false }
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        let mut wire = self.side.1.lock().unwrap();
        if wire.cut {
            return sink.closed(LINK, Errno::ECONNRESET.into());
        }
        for (link, bytes) in wire.strays.extract_if(.., |_| self.side.0 == 0) {
            sink.opened(link, &[1], &[]);
            sink.receive(link, &bytes);
        }
        for link in wire.breaking.extract_if(.., |_| self.side.0 == 0) {
            sink.closed(link, Errno::ECONNRESET.into());
        }
        if wire.connected && !std::mem::replace(&mut self.open, true) {
            sink.opened(LINK, &[1 - self.side.0 as u8], &[]);
        }
        let (piece, lands) = (wire.piece(), wire.below(2) == 0);
        let queue = &mut wire.bytes[self.side.0];
        let bytes = queue.as_slices().0;
        let mut len = piece.min(bytes.len());
        if let Some(landing) = sink.landing(LINK).filter(|_| lands && len > 0) {
            len = len.min(landing.len());
            landing[..len].copy_from_slice(&bytes[..len]);
            sink.landed(LINK, len);
        } else {
            sink.receive(LINK, &bytes[..len]);
        }
        queue.drain(..len);
    }

    fn upkeep(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub struct Peer {
    pub endpoint: Arc<dyn Endpoint>,
    pub domain: Arc<dyn Domain>,
    pub events: Arc<dyn EventQueue>,
    queue: Arc<dyn CompletionQueue>,
    pub outcomes: std::collections::HashMap<usize, Result<Completion, Errno>>,
}

pub const OTHER: PeerId = PeerId(0);
pub const OWN: PeerId = PeerId(1);

impl Peer {
    pub fn poll(&mut self) {
        let outcomes = match self.queue.read(&mut [MaybeUninit::uninit(); 16], &mut []) {
            Ok(entries) => entries.iter().map(|entry| (entry.context, Ok(*entry))).collect(),
            Err(_) => {
                let failure = self.queue.read_failure().unwrap();
                vec![(failure.completion.context, Err(failure.error.errno()))]
            }
        };
        for (context, outcome) in outcomes {
            assert!(
                self.outcomes.insert(context.0, outcome).is_none(),
                "{context:?} completed twice"
            );
        }
    }
}

pub struct Pair {
    pub peers: [Peer; 2],
    pub wire: Arc<Mutex<Wire>>,
}

impl Pair {
    pub fn new(seed: u64, capacity: usize) -> Self {
        let wire = Wire {
            bytes: Default::default(),
            written: 0,
            capacity,
            cut: false,
            strays: vec![],
            dropped: vec![],
            breaking: vec![],
            connected: false,
            state: seed,
        };
        let wire = Arc::new(Mutex::new(wire));
        let peers = [0, 1].map(|side| {
            let mut info = weft_engine::offer(EndpointType::RDM);
            info.caps.remove(Caps::SOURCE_ERR);
            let fabric = weft_engine::fabric(Arc::new(Side(side, wire.clone())));
            let events = fabric.clone().event_queue(&QueueAttr::default()).unwrap();
            // SAFETY: the domain is thread safe.
            let domain = unsafe { fabric.domain(&info) }.unwrap();
            let queue = domain.clone().completion_queue(&QueueAttr::default()).unwrap();
            let vector = domain.clone().address_vector(&AvAttr::default()).unwrap();
            vector.insert(&[1 - side as u8], AvFlags::empty()).unwrap();
            vector.insert(&[side as u8], AvFlags::empty()).unwrap();
            let endpoint = domain.clone().endpoint(&info, Token(0)).unwrap();
            endpoint.bind(Resource::AddressVector(vector), Bind::empty()).unwrap();
            endpoint
                .bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)
                .unwrap();
            endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty()).unwrap();
            endpoint.enable().unwrap();
            Peer { endpoint, domain, events, queue, outcomes: Default::default() }
        });
        Self { peers, wire }
    }

    pub fn poll(&mut self) {
        self.peers.iter_mut().for_each(Peer::poll);
    }

    pub fn outcome(&mut self, side: usize, context: usize) -> Result<Completion, Errno> {
        for _ in 0..1_000_000 {
            if let Some(&outcome) = self.peers[side].outcomes.get(&context) {
                return outcome;
            }
            self.poll();
        }
        panic!("operation {context} of side {side} never completed");
    }
}
