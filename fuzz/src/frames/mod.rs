//! The engine's frames. The input is peers that say what they like, and an application that posts
//! operations meanwhile. Each must complete once, and nothing outside a buffer may change. The
//! application may stay away, so that its input is spooled, and its endpoint may begin to part.

mod head;
mod peers;

use std::mem::MaybeUninit;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arbitrary::Unstructured;
use weft_api::{
    Access, Atomic, AtomicClass, AtomicOp, AvFlags, Bind, Buffers, Completion, CompletionQueue,
    Context, Datatype, Endpoint, EndpointType, Flags, Info, MemoryRegion, Message, PeerId,
    Progress, Query, Registration, RemoteSegment, Resource, Result, Rma, Segment, Token, fit,
};
use weft_engine::by_hand;
use weft_transport_kit::Clock;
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

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Polling,
    Absent,
    Parting,
}

struct Application {
    activity: Activity,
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
        let activity = Activity::Polling;
        Ok(Self { activity, endpoint, queue, region, peer, peers, buffers: vec![exposed] })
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
        for _ in 0..3 {
            self.peers.poll();
            let now = self.peers.world.now();
            match self.activity {
                Activity::Polling => while self.poll() {},
                Activity::Absent => by_hand::visit(&self.endpoint, now, true),
                Activity::Parting => _ = by_hand::part(&self.endpoint, now),
            }
        }
    }

    fn turn_to(&mut self, activity: Activity) {
        if self.activity != Activity::Parting {
            self.activity = activity;
        }
    }

    /// Parts on a clock that runs fast, so that closing has nothing left to wait for.
    fn finish_parting(&mut self) {
        let start = self.peers.world.now();
        let is_over = (0..10_000).any(|step| {
            self.peers.poll();
            by_hand::part(&self.endpoint, start + step * Duration::from_millis(250))
        });
        assert!(is_over, "the parting never ends");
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
            _ => match amount % 8 {
                0 => self.close_region(),
                1..4 => self.turn_to(Activity::Absent),
                4..7 => self.turn_to(Activity::Polling),
                _ => self.turn_to(Activity::Parting),
            },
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
    let has_parted = application.activity == Activity::Parting;
    if !has_parted {
        application.turn_to(Activity::Polling);
        application.peers.make_room(None);
        application.peers.break_links();
        while application.poll() || !application.peers.world.is_quiet() {}
        for context in 1..application.buffers.len() {
            if application.buffers[context].returned.is_none() {
                drop(application.endpoint.cancel(Context(context)));
            }
        }
        application.settle();
    }
    application.close_region();
    application.finish_parting();

    let Application { endpoint, mut buffers, mut peers, .. } = application;
    drop(endpoint);
    // Closing gives back, without a word, the buffers of operations that have not completed.
    let open = buffers.iter_mut().filter(|buffer| has_parted && buffer.returned.is_none());
    open.for_each(Guarded::give_back);
    peers.poll();
    buffers.iter().for_each(Guarded::check);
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
            (13, 0, 4),
            (14, 0, 1),
            (16, 0, 1),
            (17, 0, 1),
        ] {
            let head = [&[HEAD, kind - 1, flags, 0][..], &vec![0; words]].concat();
            let application = play(&[&[0][..], &receive, &head, &message].concat());
            assert!(application.buffers[1].returned.is_some(), "kind {kind}");
            assert_eq!(application.peers.links().len(), 1, "kind {kind}");
        }
    }

    fn has_completed(application: &Application) -> bool {
        application.buffers[1].returned.is_some()
    }

    /// With only their first credits, peers could reach few of the states that a flood makes.
    #[test]
    fn a_peer_is_given_its_windows() {
        let application = play(&[&[0], &CALL[..]].concat());
        let (words, _) = application.peers.heard().as_chunks::<8>();
        let (open, credit, messages) = (words[0], words[2], words[3]);
        assert_eq!((open[0], credit[0]), (14, 10));
        assert_eq!(u64::from_le_bytes(credit) >> 24, 768 << 10);
        assert_eq!(u64::from_le_bytes(messages), 15 << 10);
    }

    #[test]
    fn spooled_input_is_delivered_at_the_next_poll() {
        let absent = [&[0, 0x10, 0][..], &CALL, &[15, 1], &[HEAD, 0, 1, 0, 1]].concat();
        assert!(!has_completed(&play(&absent)));
        assert!(has_completed(&play(&[&absent[..], &[15, 4]].concat())));
    }

    #[test]
    fn a_parting_endpoint_says_goodbye() {
        let application = play(&[&[0], &CALL[..], &[15, 7]].concat());
        assert_eq!(application.peers.heard().last_chunk::<16>().map(|head| head[0]), Some(17));
    }

    #[test]
    fn a_payload_that_is_handed_over_fills_the_receive_of_its_announcement() {
        let (announce, payload) = ([HEAD, 1, 1, 4, 1, 3], [7, 4]);
        let (handover, goodbye, receive) = ([HEAD, 15, 0, 4, 3], [HEAD, 16, 0, 0, 0], [0x10, 4]);
        let steps = [&[0][..], &announce, &handover, &payload, &goodbye, &receive];
        let application = play(&steps.concat());
        assert!(has_completed(&application));
        assert_eq!(application.buffers[1].bytes[GUARD..][..4], [0; 4]);
    }

    #[test]
    fn an_answer_to_no_claim_ends_its_link() {
        assert_eq!(open_links(&[&CALL, &[HEAD, 14, 0, 0, 1]]), 0);
    }

    #[test]
    fn a_route_on_one_link_can_end_another() {
        let route = |number| [HEAD, 12, 0, number, 5, 6, 0, 0];
        assert_eq!(open_links(&[&CALL, &CALL, &route(1)]), 2);
        assert_eq!(open_links(&[&CALL, &CALL, &route(1), &[11, 1], &route(2)]), 1);
    }
}
