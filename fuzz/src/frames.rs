//! The engine's frames. The input is a peer that says what it likes, and an application that
//! posts operations meanwhile. Each must complete once, and nothing outside a buffer may change.

use std::collections::VecDeque;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use arbitrary::Unstructured;
use weft_api::{
    Access, Address, AddressFormat, Addressing, Atomic, AtomicClass, AtomicOp, AvFlags, Bind,
    Buffers, Completion, CompletionQueue, Context, Datatype, Endpoint, EndpointType, Errno, Flags,
    Info, MemoryRegion, Message, OpaqueAddressing, PeerId, Progress, Query, Registration,
    RemoteSegment, Resource, Result, Rma, Segment, Token, fit,
};
use weft_transport::{Cell, LinkId, Network, Sink, Transport, TransportFabric, Written};

const LINK: LinkId = LinkId(0);
const PEER: [u8; 1] = [1];
const GUARD: usize = 32;

enum Event {
    Opened,
    Bytes(Vec<u8>),
    Closed,
}

#[derive(Default)]
struct Line {
    events: VecDeque<Event>,
    /// From the link's start until its end is reported.
    taken: bool,
    /// Whether no end is among the events yet.
    alive: bool,
    room: usize,
}

impl Line {
    fn open(&mut self) {
        (self.taken, self.alive) = (true, true);
        self.events.push_back(Event::Opened);
    }

    fn close(&mut self) {
        if std::mem::take(&mut self.alive) {
            self.events.push_back(Event::Closed);
        }
    }
}

/// A transport with one link.
#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Line>>);

impl Fake {
    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Cut so that a message with one word of payload can fill a cell.
fn cells(bytes: &[u8]) -> Vec<Cell> {
    let cell = |bytes: &[u8]| {
        let mut room = [0; Cell::ROOM];
        room[..bytes.len()].copy_from_slice(bytes);
        Cell { mark: (bytes.len() as u64) << 32, room }
    };
    bytes.chunks(24).map(cell).collect()
}

impl TransportFabric for Fake {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Network for Fake {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 })
    }

    fn open(&self, _info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.clone()))
    }

    fn wants_service_thread(&self) -> bool {
        false
    }
}

impl Transport for Fake {
    fn address(&self) -> Address {
        vec![2].into()
    }

    fn eager_limit(&self) -> usize {
        0
    }

    fn connect(&mut self, _peer: &[u8]) -> Result<LinkId> {
        if self.line().taken {
            return Err(Errno::EAGAIN.into());
        }
        self.line().open();
        Ok(LINK)
    }

    fn close(&mut self, _link: LinkId) {
        let mut line = self.line();
        line.events.retain(|event| !matches!(event, Event::Bytes(_)));
        line.close();
    }

    fn write(&mut self, _link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        let mut line = self.line();
        let taken = line.room.min(head.len() + body.len());
        line.room -= taken;
        Written { taken, held: false }
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        let event = self.line().events.pop_front();
        match event {
            Some(Event::Opened) => sink.opened(LINK, &PEER, &[]),
            Some(Event::Bytes(bytes)) => {
                match sink.landing(LINK).filter(|_| bytes.len() % 2 == 1) {
                    Some(landing) if landing.len() >= bytes.len() => {
                        landing[..bytes.len()].copy_from_slice(&bytes);
                        sink.landed(LINK, bytes.len());
                    }
                    _ if bytes.len() % 4 == 0 => sink.receive_cells(LINK, &cells(&bytes)),
                    _ => sink.receive(LINK, &bytes),
                }
            }
            Some(Event::Closed) => {
                self.line().taken = false;
                sink.closed(LINK, Errno::ECONNRESET.into());
            }
            None => {}
        }
    }

    fn upkeep(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        static UNUSED: LazyLock<File> = LazyLock::new(|| File::open("/dev/null").unwrap());
        UNUSED.as_fd()
    }
}

/// Memory between two guards, and what it held when the library last had a right to it.
struct Guarded {
    bytes: Vec<u8>,
    returned: Option<Vec<u8>>,
    multiple: bool,
}

impl Guarded {
    fn new(len: usize, multiple: bool) -> Self {
        Self { bytes: vec![0xA5; len + 2 * GUARD], returned: None, multiple }
    }

    fn segment(&mut self) -> Segment {
        let len = self.bytes.len() - 2 * GUARD;
        Segment { base: self.bytes.as_mut_ptr().wrapping_add(GUARD), len }
    }

    fn give_back(&mut self) {
        assert!(self.returned.replace(self.bytes.clone()).is_none(), "it completed twice");
    }

    fn check(&self) {
        assert!(self.returned.as_ref() == Some(&self.bytes), "it is pending, or changed late");
        let guards = [&self.bytes[..GUARD], &self.bytes[self.bytes.len() - GUARD..]];
        assert_eq!(guards, [[0xA5; GUARD]; 2]);
    }
}

struct Application {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    region: Option<Arc<dyn MemoryRegion>>,
    peer: PeerId,
    fake: Fake,
    /// By context. The first is the region's.
    buffers: Vec<Guarded>,
}

impl Application {
    fn open() -> Result<Self> {
        static INFO: LazyLock<Info> = LazyLock::new(|| {
            let mut info = fit(weft_engine::offer(EndpointType::RDM), &Query::default()).unwrap();
            info.domain.progress = Progress::MANUAL;
            info
        });
        let fake = Fake::default();
        fake.line().room = usize::MAX;
        // SAFETY: the domain stays with this thread.
        let domain = unsafe { weft_engine::fabric(Arc::new(fake.clone())).domain(&INFO) }?;
        let queue = domain.clone().completion_queue(&Default::default())?;
        let addresses = domain.clone().address_vector(&Default::default())?;
        let peer = addresses.insert(&PEER, AvFlags::empty())?;
        let endpoint = domain.clone().endpoint(&INFO, Token(0))?;
        endpoint.bind(Resource::AddressVector(addresses), Bind::empty())?;
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)?;
        endpoint.enable()?;
        let mut exposed = Guarded::new(100, false);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let segments = &[exposed.segment()];
        let request = Registration::new(segments, access);
        // SAFETY: the memory outlives the region.
        let region = Some(unsafe { domain.register(&request) }?);
        Ok(Self { endpoint, queue, region, peer, fake, buffers: vec![exposed] })
    }

    fn post(&mut self, kind: u8, options: u8, len: usize) {
        let optional = [Flags::TAGGED, Flags::DELIVERY_COMPLETE, Flags::FENCE, Flags::INJECT];
        let chosen = optional.into_iter().enumerate().filter(|(bit, _)| options >> bit & 1 == 1);
        let flags: Flags = chosen.map(|(_, flag)| flag).collect();
        let mut buffer = Guarded::new(len, kind == 1);
        let (segments, context) = ([buffer.segment()], Context(self.buffers.len()));
        let (buffers, peer) = (Buffers::new(&segments), self.peer);
        let message = Message { flags, ..Message::new(buffers, peer, context) };
        let receive = Message { flags: flags & Flags::TAGGED, ignore: 1, ..message };
        let remote = &[RemoteSegment { address: 0, len, key: 0 }];
        let rma = Rma { buffers, peer, remote, data: 0, context, flags: flags & Flags::FENCE };
        let (class, datatype, op) = (AtomicClass::Fetch, Datatype::UINT8, AtomicOp::READ);
        let fetch =
            Atomic { rma, class, datatype, op, compare: Buffers::default(), result: buffers };
        // SAFETY: the buffer is kept, and left alone until the operation completes.
        let posted = unsafe {
            match kind {
                0 => self.endpoint.recv(&receive),
                1 => self.endpoint.recv(&Message { flags: Flags::MULTI_RECV, ..receive }),
                2 => self.endpoint.send(&message),
                3 => self.endpoint.write(&rma),
                4 => self.endpoint.read(&rma),
                _ => self.endpoint.atomic(&fetch),
            }
        };
        self.buffers.extend(posted.ok().map(|()| buffer));
    }

    /// Polls until the transport has nothing more to tell and the queue is empty.
    fn settle(&mut self) {
        loop {
            let entry = match self.queue.read(&mut [MaybeUninit::uninit()], &mut []) {
                Ok([entry]) => *entry,
                Ok(_) if self.fake.line().events.is_empty() => return,
                Ok(_) => continue,
                Err(_) => self.queue.read_failure().expect("a failure").completion,
            };
            self.complete(entry);
        }
    }

    fn complete(&mut self, entry: Completion) {
        // The peer's writes with immediate data have no context.
        let buffer = self.buffers.get_mut(entry.context.0).filter(|_| entry.context.0 > 0);
        if let Some(buffer) = buffer
            && (!buffer.multiple || entry.flags.contains(Flags::MULTI_RECV))
        {
            buffer.give_back();
        }
    }

    fn close_region(&mut self) {
        if self.region.take().is_some() {
            self.buffers[0].give_back();
        }
    }

    fn hear(&mut self, bytes: Vec<u8>) {
        let mut line = self.fake.line();
        if !line.taken {
            line.open();
        }
        if line.alive && !bytes.is_empty() {
            line.events.push_back(Event::Bytes(bytes));
        }
    }

    fn act(&mut self, script: &mut Unstructured<'_>) -> arbitrary::Result<()> {
        let &[step, amount] = script.bytes(2)? else { return Ok(()) };
        let len = usize::from(amount);
        match step & 15 {
            kind @ 0..6 => self.post(kind, step >> 4, if len > 250 { 20 * len } else { len }),
            6 => self.hear(script.bytes(len % 64)?.into()),
            7 => self.hear(vec![step >> 4; if len > 250 { 20 * len } else { len }]),
            // A head of mostly small numbers: its first word, then one byte for each further word.
            8..12 => {
                let first = [amount % 12, script.arbitrary()?, 0, script.arbitrary()?, 0, 0, 0, 0];
                let small = script.bytes((step >> 4).into())?.iter().map(|&byte| match byte {
                    0..128 => u64::from(byte),
                    128..224 => u64::from(byte & 7) | u64::from(byte >> 3 & 15) << 32,
                    224..248 => u64::from(amount / 12) | u64::from(byte - 224) << 40,
                    _ => u64::MAX - u64::from(!byte),
                });
                self.hear(first.into_iter().chain(small.flat_map(u64::to_le_bytes)).collect());
            }
            12 => self.fake.line().room = if len == 255 { usize::MAX } else { len },
            13 => drop(self.endpoint.cancel(Context(1 + len % 8))),
            14 => self.fake.line().close(),
            _ => self.close_region(),
        }
        self.settle();
        Ok(())
    }
}

pub fn run(input: &[u8]) {
    let mut application = Application::open().expect("an endpoint");
    let mut script = Unstructured::new(input);
    while application.act(&mut script).is_ok() {}

    application.fake.line().close();
    application.settle();
    application.close_region();
    for context in 1..application.buffers.len() {
        if application.buffers[context].returned.is_none() {
            drop(application.endpoint.cancel(Context(context)));
        }
    }
    application.settle();
    application.buffers.iter().for_each(Guarded::check);
}
