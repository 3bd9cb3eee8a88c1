//! Sixteen threads in one domain that post, poll, sleep, insert, register, bind and close, through
//! `weft::raw`. It checks every payload, but is mostly for ThreadSanitizer.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use weft::raw::*;

use crate::PATIENCE;

const THREADS: usize = 16;
const DURATION: Duration = Duration::from_millis(if cfg!(thread_sanitizer) { 2500 } else { 500 });
const LENGTHS: [usize; 4] = [8, 300, 20_000, 600_000];

/// An endpoint and its queues. Any thread may post on it, and read those.
struct Station {
    endpoint: Arc<dyn Endpoint>,
    address: Address,
    /// For sends, and for receives.
    queues: [Arc<dyn CompletionQueue>; 2],
}

/// An operation's context is the address of this, and whoever reads its completion sets it.
#[derive(Default)]
#[repr(transparent)]
struct Flag(AtomicBool);

impl Flag {
    fn context(&self) -> Context {
        Context(std::ptr::from_ref(self).expose_provenance())
    }

    fn is_set(&self) -> bool {
        self.0.load(Acquire)
    }
}

struct Stage {
    /// Each thread's, which that replaces now and then.
    stations: Vec<RwLock<Arc<Station>>>,
    vector: Arc<dyn AddressVector>,
    domain: Arc<dyn Domain>,
    info: Info,
    /// The source of tags and keys.
    serial: AtomicU64,
}

impl Stage {
    fn open(provider: &str) -> Self {
        let mut hints = Info::default();
        hints.caps = Caps::TAGGED | Caps::RMA | Caps::TRIGGER;
        hints.fabric.prov_name = Some(provider.into());
        hints.endpoint.kind = EndpointType::RDM;
        (hints.domain.threading, hints.domain.progress) = (Threading::SAFE, Progress::MANUAL);
        hints.domain.name = (provider == "tcp").then(|| "lo".into());
        let offers = registry().offers(&Query { hints: Some(&hints), ..Query::default() });
        let info = offers.unwrap().remove(0);
        // SAFETY: it is thread safe.
        let domain = unsafe { registry().fabric(&info.fabric).unwrap().domain(&info) }.unwrap();
        let vector = domain.clone().address_vector(&AvAttr::new(AvType::TABLE)).unwrap();
        let mut stage = Self { stations: Vec::new(), vector, domain, info, serial: 1.into() };
        stage.stations = (0..THREADS).map(|_| RwLock::new(stage.station(None))).collect();
        stage
    }

    /// With a queue of its own; but its sends may report to another's.
    fn station(&self, sends: Option<Arc<dyn CompletionQueue>>) -> Arc<Station> {
        let queue =
            self.domain.clone().completion_queue(&QueueAttr::new(0, WaitObject::FD)).unwrap();
        let queues = [sends.unwrap_or(queue.clone()), queue];
        let endpoint = self.domain.clone().endpoint(&self.info, Token(0)).unwrap();
        endpoint.bind(Resource::AddressVector(self.vector.clone()), Bind::empty()).unwrap();
        for (queue, side) in queues.iter().zip([Bind::SEND, Bind::RECV]) {
            endpoint.bind(Resource::CompletionQueue(queue.clone()), side).unwrap();
        }
        endpoint.enable().unwrap();
        Arc::new(Station { address: endpoint.address().unwrap(), endpoint, queues })
    }

    fn counter(&self) -> Arc<dyn Counter> {
        self.domain.clone().counter(CounterEvents::COMP, WaitObject::UNSPEC).unwrap()
    }
}

/// One thread's transfer between two stations, which may be the same.
struct Errand<'a> {
    stage: &'a Stage,
    from: Arc<Station>,
    to: Arc<Station>,
    peer: PeerId,
    serial: u64,
    payload: Vec<u8>,
    sleeps: bool,
}

impl Errand<'_> {
    #[track_caller]
    fn until(&self, what: &str, mut is_done: impl FnMut() -> bool) {
        let start = Instant::now();
        for queue in [&self.from.queues[0], &self.to.queues[1]].into_iter().cycle() {
            if is_done() {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "no {what} in errand {}", self.serial);
            let mut entries = [MaybeUninit::uninit(); 4];
            let entries = queue.read(&mut entries, &mut []);
            let entries = entries.unwrap_or_else(|_| panic!("{:?}", queue.read_failure()));
            for entry in &*entries {
                // SAFETY: a flag stays until it is set, and this is the last use of it.
                let flag = unsafe {
                    AtomicBool::from_ptr(std::ptr::with_exposed_provenance_mut(entry.context.0))
                };
                assert!(!flag.swap(true, Release), "a second completion");
            }
            match (entries.is_empty(), self.sleeps) {
                (false, _) => {}
                // Another thread may take this one's completion, so the sleep is short.
                (true, true) => _ = queue.wait(1, Some(Duration::from_millis(1))),
                (true, false) => thread::yield_now(),
            }
        }
    }

    #[track_caller]
    fn post(&self, mut call: impl FnMut() -> Result<()>) {
        let is_full = |error: &Error| assert_eq!(error.errno(), Errno::EAGAIN, "{error}");
        self.until("room", || call().inspect_err(is_full).is_ok());
    }

    /// A message, which a counter starts if there is one.
    fn send(&self, trigger: Option<&Arc<dyn Counter>>) {
        let (mut inbox, flags) = (vec![0; self.payload.len()], [Flag::default(), Flag::default()]);
        let segments = [[Segment::from(&self.payload[..])], [Segment::from(&mut inbox[..])]];
        let [send, receive] = [0, 1].map(|side| Message {
            tag: self.serial,
            flags: Flags::TAGGED | Flags::COMPLETION,
            ..Message::new(Buffers::new(&segments[side]), self.peer, flags[side].context())
        });
        // SAFETY: the buffers stay untouched until both flags are set.
        self.post(|| unsafe { self.to.endpoint.recv(&receive) });
        if let Some(trigger) = trigger {
            let work = Work::Triggered(&self.from.endpoint, Operation::Send(send));
            let deferred = Deferred { id: send.context, trigger, threshold: 1, work };
            // SAFETY: as above.
            unsafe { self.stage.domain.defer(&deferred) }.and_then(|()| trigger.add(1)).unwrap();
        } else {
            // SAFETY: as above.
            self.post(|| unsafe { self.from.endpoint.send(&send) });
        }
        self.until("completion", || flags.iter().all(Flag::is_set));
        assert!(inbox == self.payload, "message {}", self.serial);
    }

    /// A write to a region that is opened for it.
    fn write(&self, counter: Option<&Arc<dyn Counter>>) {
        let (mut memory, flag) = (vec![0; self.payload.len()], Flag::default());
        let (source, target) =
            ([Segment::from(&self.payload[..])], [Segment::from(&mut memory[..])]);
        let request = Registration::new(&target, Access::REMOTE_WRITE).with_key(self.serial);
        // SAFETY: the memory is left alone until the region has closed.
        let region = unsafe { self.stage.domain.clone().register(&request) }.unwrap();
        counter
            .inspect(|&it| region.bind(Resource::Counter(it.clone()), Bind::REMOTE_WRITE).unwrap());
        let write = Rma {
            buffers: Buffers::new(&source),
            peer: self.peer,
            remote: &[RemoteSegment { address: 0, len: source[0].len, key: region.key() }],
            data: 0,
            context: flag.context(),
            flags: Flags::COMPLETION | Flags::DELIVERY_COMPLETE,
        };
        // SAFETY: the payload stays until the flag is set.
        self.post(|| unsafe { self.from.endpoint.write(&write) });
        self.until("completion", || flag.is_set() && counter.is_none_or(|it| it.read() == 1));
        drop(region);
        assert!(memory == self.payload, "write {}", self.serial);
    }
}

#[derive(Clone, Copy)]
enum Step {
    Send,
    TriggeredSend,
    Write,
    CountedWrite,
    Reopen,
    /// With sends that report to another station's queue.
    ReopenBound,
}

/// A region's counter ties together all endpoints that serve regions, so that comes only at the end.
fn steps(seed: u64, end: Instant) -> impl Iterator<Item = Step> {
    use Step::*;
    const MIX: [Step; 9] =
        [Send, Send, Send, Send, Write, Write, TriggeredSend, Reopen, ReopenBound];
    let mut random = fastrand::Rng::with_seed(seed);
    let timed = std::iter::from_fn(move || random.choice(MIX).filter(|_| Instant::now() < end));
    timed.chain([Reopen, CountedWrite]).chain(MIX).chain([CountedWrite])
}

fn work(stage: &Stage, thread: usize, end: Instant) {
    let mut random = fastrand::Rng::with_seed(thread as u64);
    let station = |at: usize| stage.stations[at].read().unwrap().clone();
    for step in steps(random.u64(..), end) {
        if let Step::Reopen | Step::ReopenBound = step {
            let other = station(random.usize(..THREADS));
            let sends = matches!(step, Step::ReopenBound).then(|| other.queues[1].clone());
            let new = stage.station(sends);
            let old = std::mem::replace(&mut *stage.stations[thread].write().unwrap(), new);
            drop(old);
            continue;
        }
        let (from, to) = (station(thread), station(random.usize(..THREADS)));
        let peer = stage.vector.insert(&to.address, AvFlags::empty()).unwrap();
        assert_eq!(stage.vector.lookup(peer).as_ref(), Ok(&to.address));
        let serial = stage.serial.fetch_add(1, Relaxed);
        let payload = serial.to_le_bytes().repeat(random.choice(LENGTHS).unwrap() / 8);
        let errand = Errand { stage, from, to, peer, serial, payload, sleeps: random.bool() };
        match step {
            Step::TriggeredSend => errand.send(Some(&stage.counter())),
            Step::CountedWrite => errand.write(Some(&stage.counter())),
            Step::Write => errand.write(None),
            _ => errand.send(None),
        }
        stage.vector.remove(peer).unwrap();
    }
}

#[test]
fn sixteen_threads_share_a_domain() {
    for provider in ["shm", "tcp"] {
        let stage = &Stage::open(provider);
        let end = Instant::now() + DURATION;
        thread::scope(|scope| {
            (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(stage, thread, end)))
        });
        assert_eq!(stage.vector.peers(), Ok(Vec::new()), "{provider}");
    }
}
