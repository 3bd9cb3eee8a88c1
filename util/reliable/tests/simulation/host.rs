//! One endpoint of the real engine, on the real transport, on the simulated network.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use weft_api::*;
use weft_auth::Key;
use weft_engine::by_hand;
use weft_reliable::{
    Config, Counts, Datagrams, Delivery, Nanos, PeerTimeout, Policy, ReliableTransport,
};
use weft_transport::{LinkId, Network, Sink, Transport, TransportFabric, Written};

use crate::network::{Net, Plug, SECOND, unused_descriptor};

#[derive(Clone, Debug)]
pub struct Setup {
    pub delivery: Delivery,
    pub sender_len: usize,
    pub datagram: usize,
    pub window: usize,
    pub eager_limit: usize,
    pub peer_timeout: Option<Nanos>,
    pub key: Option<&'static str>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            delivery: Delivery::Lossy,
            sender_len: 1,
            datagram: 1472,
            window: 64 << 10,
            eager_limit: 128 << 10,
            peer_timeout: Some(120 * SECOND),
            key: None,
        }
    }
}

impl Setup {
    pub fn transport(&self, net: &Net, number: u8) -> ReliableTransport<Plug> {
        let timeout = PeerTimeout(self.peer_timeout.map(Duration::from_nanos));
        let config = Config {
            address: vec![number].into(),
            addressing: addressing(),
            sender_len: self.sender_len,
            delivery: self.delivery,
            datagram: self.datagram,
            window: self.window,
            policy: Policy { provider: weft_reliable::Provider::Rxd, timeout },
            key: self.key.map(|key| Key::new(key.as_bytes())),
        };
        ReliableTransport::new(net.plug(number), config).unwrap()
    }
}

/// Lets the engine and the simulation both hold the transport.
#[derive(Clone)]
struct Shared {
    inner: Arc<Mutex<ReliableTransport<Plug>>>,
    eager_limit: usize,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, ReliableTransport<Plug>> {
        self.inner.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

fn addressing() -> Arc<dyn Addressing> {
    Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 })
}

impl TransportFabric for Shared {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Network for Shared {
    fn addressing(&self) -> Arc<dyn Addressing> {
        addressing()
    }

    fn open(&self, _info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.clone()))
    }

    fn wants_service_thread(&self) -> bool {
        false
    }
}

impl Transport for Shared {
    fn address(&self) -> Address {
        self.lock().address()
    }

    fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.lock().connect(peer)
    }

    fn close(&mut self, link: LinkId) {
        self.lock().close(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.lock().write(link, head, body, more)
    }

    fn flush(&mut self) -> bool {
        self.lock().flush()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.lock().progress(sink);
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.lock().upkeep(now, sink);
    }

    fn deadline(&self) -> Option<Instant> {
        self.lock().deadline()
    }

    fn admit_callers(&mut self, admits: bool) {
        self.lock().admit_callers(admits);
    }

    fn part(&mut self) {
        self.lock().part();
    }

    fn drained(&self) -> bool {
        self.lock().drained()
    }

    fn arm(&mut self) -> bool {
        self.lock().arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unused_descriptor()
    }
}

/// A finished operation, and the bytes of its buffer that it covers.
pub struct Outcome {
    pub context: usize,
    pub result: Result<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Application {
    Polling,
    /// Only the service thread runs.
    Away,
    /// It waits in a close, or at exit.
    Parting,
    Parted,
}

pub struct Host {
    pub number: u8,
    /// Before the buffers, so that it is dropped first.
    endpoint: Arc<dyn Endpoint>,
    addresses: Arc<dyn AddressVector>,
    queue: Arc<dyn CompletionQueue>,
    shared: Shared,
    net: Net,
    /// By context; `None` once the operation has completed.
    buffers: Vec<Option<Vec<u8>>>,
    pub outcomes: Vec<Outcome>,
    /// Whether it has called the library since it last went to sleep.
    awake: bool,
    pub application: Application,
    pub is_stopped: bool,
    /// The directions of the errors that name no operation, each of which tells of a loss.
    pub losses: Flags,
}

impl Host {
    pub fn start(net: &Net, number: u8, setup: &Setup) -> Self {
        let transport = setup.transport(net, number);
        let inner = Arc::new(Mutex::new(transport));
        let shared = Shared { inner, eager_limit: setup.eager_limit };

        let mut hints = Info::default();
        hints.caps = Caps::TAGGED;
        (hints.domain.threading, hints.domain.progress) = (Threading::DOMAIN, Progress::MANUAL);
        let query = Query { hints: Some(&hints), ..Query::default() };
        let info = fit(weft_engine::offer(EndpointType::RDM), &query).unwrap();
        // SAFETY: the domain stays with this thread.
        let domain =
            unsafe { weft_engine::fabric(Arc::new(shared.clone())).domain(&info) }.unwrap();
        let queue = domain.clone().completion_queue(&QueueAttr::default()).unwrap();
        let addresses = domain.clone().address_vector(&AvAttr::default()).unwrap();
        let endpoint = domain.endpoint(&info, Token(0)).unwrap();
        endpoint.bind(Resource::AddressVector(addresses.clone()), Bind::empty()).unwrap();
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV).unwrap();
        endpoint.enable().unwrap();
        let (net, buffers, outcomes) = (net.clone(), Vec::new(), Vec::new());
        Self {
            number,
            endpoint,
            addresses,
            queue,
            shared,
            net,
            buffers,
            outcomes,
            awake: true,
            application: Application::Polling,
            is_stopped: false,
            losses: Flags::empty(),
        }
    }

    /// Ends it without a word to its peers.
    pub fn kill(self) {
        self.shared.lock().below().pull();
    }

    pub fn set_away(&mut self, away: bool) {
        self.set_application(if away { Application::Away } else { Application::Polling });
    }

    pub fn set_application(&mut self, application: Application) {
        (self.application, self.awake) = (application, !self.is_stopped);
    }

    /// As a debugger does.
    pub fn set_stopped(&mut self, is_stopped: bool) {
        (self.is_stopped, self.awake) = (is_stopped, !is_stopped);
        self.net.world().cancel_alarm(self.number);
    }

    pub fn counts(&self) -> Counts {
        self.shared.lock().counts()
    }

    pub fn pending(&self) -> usize {
        self.buffers.iter().flatten().count()
    }

    /// Sends with this host's number as the tag. Returns the context.
    pub fn send(&mut self, to: u8, payload: Vec<u8>, flags: Flags) -> Result<usize> {
        let peer = self.addresses.insert(&[to], AvFlags::empty()).unwrap();
        self.post(payload, peer, self.number, flags | Flags::SEND)
    }

    pub fn inject(&mut self, to: u8, payload: &[u8]) -> Result<()> {
        let peer = self.addresses.insert(&[to], AvFlags::empty()).unwrap();
        self.awake = true;
        self.endpoint.inject(payload, peer, self.number.into(), 0, Flags::TAGGED)
    }

    pub fn receive(&mut self, from: u8, room: usize) -> usize {
        self.post(vec![0; room], PeerId::ANY, from, Flags::RECV).unwrap()
    }

    fn post(&mut self, mut buffer: Vec<u8>, peer: PeerId, tag: u8, flags: Flags) -> Result<usize> {
        let (segments, context) = ([Segment::from(&mut buffer[..])], self.buffers.len());
        let mut message = Message::new(Buffers::new(&segments), peer, Context(context + 1));
        message.tag = tag.into();
        message.flags = (flags - Flags::SEND - Flags::RECV) | Flags::TAGGED;
        self.awake = true;
        // SAFETY: the buffer is kept until the operation completes or the endpoint is dropped.
        unsafe {
            match flags.contains(Flags::SEND) {
                true => self.endpoint.send(&message),
                false => self.endpoint.recv(&message),
            }
        }?;
        self.buffers.push(Some(buffer));
        Ok(context)
    }

    /// Does its work if a sleeper would have been woken, so that a lost wake-up is a hang.
    pub fn poll(&mut self) {
        if self.is_stopped || !self.awake && !self.net.world().wakes(self.number) {
            return;
        }
        let now = self.shared.lock().below().now();
        match self.application {
            Application::Polling => self.read_queue(),
            Application::Away => by_hand::visit(&self.endpoint, now, true),
            Application::Parting if by_hand::part(&self.endpoint, now) => {
                self.application = Application::Parted;
            }
            Application::Parting | Application::Parted => {}
        }
        self.awake = self.application != Application::Parted && !self.shared.lock().arm();
        if self.application == Application::Parted {
            self.set_stopped(true);
        }
    }

    fn read_queue(&mut self) {
        loop {
            match self.queue.read(&mut [MaybeUninit::uninit(); 16], &mut []) {
                Ok([]) => break,
                Ok(entries) => entries.iter().for_each(|entry| self.complete(entry, Ok(()))),
                Err(_) => {
                    let failure = self.queue.read_failure().unwrap();
                    self.complete(&failure.completion, Err(failure.error));
                }
            }
        }
    }

    /// What the service thread does now and then, whatever the application does.
    pub fn visit(&mut self) {
        if !self.is_stopped {
            let now = self.shared.lock().below().now();
            by_hand::visit(&self.endpoint, now, self.application == Application::Away);
            self.awake = true;
        }
    }

    pub fn is_awake(&self) -> bool {
        self.awake
    }

    fn complete(&mut self, entry: &Completion, result: Result<()>) {
        let Some(context) = entry.context.0.checked_sub(1) else {
            assert!(result.is_err());
            return self.losses |= entry.flags;
        };
        let mut buffer = self.buffers[context].take().expect("an operation completed twice");
        buffer.truncate(if entry.flags.contains(Flags::RECV) { entry.len } else { 0 });
        self.outcomes.push(Outcome { context, result: result.map(|()| buffer) });
    }

    pub fn outcome(&self, context: usize) -> Option<&Result<Vec<u8>>> {
        self.outcomes.iter().find(|outcome| outcome.context == context).map(|o| &o.result)
    }
}

pub fn start(net: &Net, count: u8, setup: &Setup) -> Vec<Host> {
    (0..count).map(|number| Host::start(net, number, setup)).collect()
}

/// Runs the hosts until `done`, or for at most `span` of virtual time, and says which.
pub fn run(net: &Net, hosts: &mut [Host], span: Nanos, done: impl Fn(&[Host]) -> bool) -> bool {
    let end = net.world().now + span;
    loop {
        hosts.iter_mut().for_each(Host::poll);
        let now = net.world().now;
        if done(hosts) || now >= end {
            return done(hosts);
        }
        let busy = hosts.iter().any(Host::is_awake);
        net.world().advance(if busy { now } else { end });
    }
}
