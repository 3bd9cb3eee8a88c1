//! The engine's frames. The input is peers that say what they like, and an application that posts
//! operations meanwhile. Each must complete once, and nothing outside a buffer may change.

mod head;
mod peers;

use std::mem::MaybeUninit;
use std::sync::{Arc, LazyLock};

use arbitrary::Unstructured;
use weft_api::{
    Access, Atomic, AtomicClass, AtomicOp, AvFlags, Bind, Buffers, Completion, CompletionQueue,
    Context, Datatype, Endpoint, EndpointType, Flags, Info, MemoryRegion, Message, PeerId,
    Progress, Query, Registration, RemoteSegment, Resource, Result, Rma, Segment, Token, fit,
};
use weft_transport_kit::sim::{Simulated, address};

use self::peers::{KNOWN, OURS, Peers};

const GUARD: usize = 32;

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
    peers: Peers,
    /// By context. The first is the region's.
    buffers: Vec<Guarded>,
}

impl Application {
    fn open(seed: u8) -> Result<Self> {
        static INFO: LazyLock<Info> = LazyLock::new(|| {
            let mut info = fit(weft_engine::offer(EndpointType::RDM), &Query::default()).unwrap();
            info.domain.progress = Progress::MANUAL;
            info.src_addr = Some(address(OURS));
            info
        });
        let peers = Peers::new(seed);
        let fabric = weft_engine::cell_fabric::<Simulated>(Arc::new(peers.world.clone()));
        // SAFETY: the domain stays with this thread.
        let domain = unsafe { fabric.domain(&INFO) }?;
        let queue = domain.clone().completion_queue(&Default::default())?;
        let addresses = domain.clone().address_vector(&Default::default())?;
        let peer = addresses.insert(&address(KNOWN), AvFlags::empty())?;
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
        Ok(Self { endpoint, queue, region, peer, peers, buffers: vec![exposed] })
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

    /// Polls both sides, and says whether anything has completed.
    fn poll(&mut self) -> bool {
        self.peers.poll();
        let entry = match self.queue.read(&mut [MaybeUninit::uninit()], &mut []) {
            Ok(entries) => entries.first().copied(),
            Err(_) => Some(self.queue.read_failure().expect("a failure").completion),
        };
        entry.map(|entry| self.complete(entry)).is_some()
    }

    /// Polls for as long as it takes to open a link, and until the queue is empty. A slow direct
    /// transfer stays under way.
    fn settle(&mut self) {
        (0..3).for_each(|_| while self.poll() {});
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

    fn hear(&mut self, bytes: &[u8]) {
        if self.peers.links().is_empty() {
            self.peers.call(false);
            self.settle();
        }
        self.peers.say(bytes);
    }

    fn act(&mut self, script: &mut Unstructured<'_>) -> arbitrary::Result<()> {
        let &[step, amount] = script.bytes(2)? else { return Ok(()) };
        let len = usize::from(amount);
        match step & 15 {
            kind @ 0..6 => self.post(kind, step >> 4, if len > 250 { 20 * len } else { len }),
            6 => self.hear(script.bytes(len % 64)?),
            7 => self.hear(&vec![step >> 4; if len > 250 { 20 * len } else { len }]),
            8..11 => self.hear(&head::make(amount, script)?),
            11 => self.peers.choose(len),
            12 => self.peers.make_room((len < 255).then_some(len)),
            13 => drop(self.endpoint.cancel(Context(1 + len % 8))),
            14 => match amount % 8 {
                0..3 => self.peers.call(false),
                3 => self.peers.call(true),
                4..7 => self.peers.close_link(),
                _ => self.peers.break_links(),
            },
            _ => self.close_region(),
        }
        self.settle();
        Ok(())
    }
}

fn play(input: &[u8]) -> Application {
    let mut script = Unstructured::new(input);
    let seed = script.arbitrary().unwrap_or_default();
    let mut application = Application::open(seed).expect("an endpoint");
    while application.act(&mut script).is_ok() {}
    application
}

pub fn run(input: &[u8]) {
    let mut application = play(input);
    application.peers.make_room(None);
    application.peers.break_links();
    while application.poll() || !application.peers.world.is_quiet() {}
    application.close_region();
    for context in 1..application.buffers.len() {
        if application.buffers[context].returned.is_none() {
            drop(application.endpoint.cancel(Context(context)));
        }
    }
    application.settle();
    application.buffers.iter().for_each(Guarded::check);
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: u8 = 8;
    const CALL: [u8; 2] = [14, 0];

    fn open_links(steps: &[&[u8]]) -> usize {
        play(&[&[0], &steps.concat()[..]].concat()).peers.links().len()
    }

    /// A wrong count of words would make the receive take another tag, or the link break.
    #[test]
    fn a_message_is_understood_after_each_head_that_needs_no_request() {
        let (receive, message) = ([0x10, 0], [HEAD, 0, 1, 0, 1]);
        // By kind, flags and the count of further words. The atomic is FI_MIN on FI_INT8.
        for (kind, flags, words) in [
            (1, 2, 2),
            (2, 0, 2),
            (2, 6, 18),
            (5, 0x22, 6),
            (6, 0, 2),
            (7, 0, 3),
            (10, 0, 1),
            (12, 0, 3),
            (13, 0, 2),
        ] {
            let head = [&[HEAD, kind - 1, flags, 0][..], &vec![0; words]].concat();
            let application = play(&[&[0][..], &receive, &head, &message].concat());
            assert!(application.buffers[1].returned.is_some(), "kind {kind}");
            assert_eq!(application.peers.links().len(), 1, "kind {kind}");
        }
    }

    #[test]
    fn a_route_on_one_link_can_end_another() {
        let route = |number| [HEAD, head::KINDS - 1, 0, number, 5, 6];
        assert_eq!(open_links(&[&CALL, &CALL, &route(1)]), 2);
        assert_eq!(open_links(&[&CALL, &CALL, &route(1), &[11, 1], &route(2)]), 1);
    }
}
