//! The layer on loopback, over udp and over a wrapper that demands all that a provider may.

use std::any::Any;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weft_api::*;
use weft_transport::{LinkId, Transport};
use weft_transport_kit::{Node, is_readable};

const PREFIX: usize = 40;

/// udp with a prefix, registered buffers, scribbled contexts and no source addresses.
struct Strict<T: ?Sized>(Arc<T>);

/// The registered ranges of all strict domains, by descriptor.
static REGIONS: Mutex<Option<HashMap<usize, Segment>>> = Mutex::new(None);

impl Provider for Strict<dyn Provider> {
    fn name(&self) -> &str {
        "strict"
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut offers = self.0.offers(query, below)?;
        for info in &mut offers {
            info.caps -= Caps::SOURCE | Caps::SOURCE_ERR;
            info.mode = Mode::MSG_PREFIX | Mode::CONTEXT2;
            info.domain.mr_mode = MrMode::LOCAL;
            (info.endpoint.msg_prefix_size, info.endpoint.max_msg_size) = (PREFIX, 1024);
            (info.tx.inject_size, info.tx.iov_limit, info.tx.size) = (0, 1, 8);
        }
        Ok(offers)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(Strict(self.0.fabric(attr, below)?)))
    }
}

impl Fabric for Strict<dyn Fabric> {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        // SAFETY: the caller's promise is passed on.
        Ok(Arc::new(Strict(unsafe { self.0.clone().domain(info) }?)))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        self.0.clone().event_queue(attr)
    }
}

impl Domain for Strict<dyn Domain> {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(Strict(self.0.clone().endpoint(info, token)?)))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(Strict(self.0.clone().completion_queue(attr)?)))
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.0.clone().address_vector(attr)
    }

    unsafe fn register(self: Arc<Self>, with: &Registration<'_>) -> Result<Arc<dyn MemoryRegion>> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let number = NEXT.fetch_add(1, Relaxed);
        REGIONS.lock().unwrap().get_or_insert_default().insert(number, with.segments[0]);
        Ok(Arc::new(Region(number)))
    }
}

struct Region(usize);

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.0 as u64
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor(self.0)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        REGIONS.lock().unwrap().as_mut().unwrap().remove(&self.0);
    }
}

/// Checks the demands, overwrites what a provider may, and gives the buffer after its prefix.
fn past_prefix(message: &Message<'_>) -> [Segment; 1] {
    let (&[buffer], &[descriptor]) = (message.buffers.segments, message.buffers.descriptors) else {
        panic!("one segment and its descriptor are required");
    };
    let region = REGIONS.lock().unwrap().as_ref().unwrap()[&descriptor.0];
    let end = |segment: Segment| segment.base.addr() + segment.len;
    assert!(region.base <= buffer.base && end(buffer) <= end(region), "not registered");
    assert!(!message.flags.contains(Flags::INJECT));
    // SAFETY: the modes lend both to the provider.
    unsafe {
        buffer.base.write_bytes(0xEE, PREFIX);
        std::ptr::with_exposed_provenance_mut::<[usize; 8]>(message.context.0).write([!0; 8]);
    }
    [Segment { base: buffer.base.wrapping_add(PREFIX), len: buffer.len - PREFIX }]
}

impl Endpoint for Strict<dyn Endpoint> {
    fn bind(&self, mut resource: Resource, flags: Bind) -> Result<()> {
        if let Resource::CompletionQueue(queue) = &mut resource {
            let wrapper: &dyn Any = &**queue;
            *queue = wrapper.downcast_ref::<Strict<dyn CompletionQueue>>().unwrap().0.clone();
        }
        self.0.bind(resource, flags)
    }

    fn enable(&self) -> Result<()> {
        self.0.enable()
    }

    fn address(&self) -> Result<Address> {
        self.0.address()
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.0.cancel(context)
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.0.send(&Message { buffers: Buffers::new(&past_prefix(message)), ..*message })
        }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.0.recv(&Message { buffers: Buffers::new(&past_prefix(message)), ..*message })
        }
    }
}

impl CompletionQueue for Strict<dyn CompletionQueue> {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let entries = self.0.read(entries, sources)?;
        entries.iter_mut().for_each(|entry| entry.len += PREFIX);
        Ok(entries)
    }

    fn read_failure(&self) -> Option<Failure> {
        self.0.read_failure()
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        self.0.wait(threshold, timeout)
    }

    fn signal(&self) -> Result<()> {
        self.0.signal()
    }
}

impl Waitable for Strict<dyn CompletionQueue> {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.0.try_wait()
    }
}

struct Peer {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    addresses: Arc<dyn AddressVector>,
}

/// A provider's fabric, and its offer on this host.
fn find(provider: &str, host: &str) -> (Arc<dyn Fabric>, Info) {
    let mut registry = Registry::builder();
    registry.provider(weft_udp::provider());
    registry.provider(Arc::new(Strict(weft_udp::provider())));
    registry.provider(weft_rxd::provider());
    let registry = registry.build();
    let mut hints = Info::default();
    (hints.caps, hints.fabric.prov_name) = (Caps::MSG, Some(provider.into()));
    let (node, flags) = (Some(host), QueryFlags::SOURCE);
    let query = Query { node, flags, hints: Some(&hints), ..Query::default() };
    let info = registry.offers(&query).unwrap().remove(0);
    assert_eq!(info.fabric.prov_name.as_deref(), Some(provider));
    assert_eq!((info.mode, info.domain.mr_mode), (Mode::empty(), MrMode::empty()));
    (registry.fabric(&info.fabric).unwrap(), info)
}

impl Peer {
    fn open(provider: &str) -> Self {
        let (fabric, info) = find(provider, "127.0.0.1");
        // SAFETY: the domain is thread safe.
        let domain = unsafe { fabric.domain(&info) }.unwrap();
        let attr = QueueAttr::new(0, WaitObject::UNSPEC);
        let queue = domain.clone().completion_queue(&attr).unwrap();
        let addresses = domain.clone().address_vector(&AvAttr::default()).unwrap();
        let endpoint = domain.endpoint(&info, Token(0)).unwrap();
        endpoint.bind(Resource::AddressVector(addresses.clone()), Bind::empty()).unwrap();
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, queue, addresses }
    }

    fn insert(&self, other: &Self) -> PeerId {
        self.addresses.insert(&other.endpoint.address().unwrap(), AvFlags::empty()).unwrap()
    }

    /// Sleeps until the one outstanding operation completes.
    fn finish(&self) -> Completion {
        self.queue.wait(1, Some(Duration::from_secs(20))).unwrap();
        self.queue.read(&mut [MaybeUninit::uninit()], &mut []).unwrap()[0]
    }

    fn send(&self, to: PeerId, payload: &[u8], flags: Flags) {
        let segments = [payload.into()];
        let message = Message { flags, ..Message::new(Buffers::new(&segments), to, Context(1)) };
        // SAFETY: the payload outlives the operation.
        unsafe { self.endpoint.send(&message) }.unwrap();
        self.finish();
    }

    fn receive(&self, room: usize) -> Vec<u8> {
        let mut buffer = vec![0; room];
        let segments = [Segment::from(&mut buffer[..])];
        let message = Message::new(Buffers::new(&segments), PeerId::ANY, Context(2));
        // SAFETY: the buffer is left alone until the operation completes.
        unsafe { self.endpoint.recv(&message) }.unwrap();
        buffer.truncate(self.finish().len);
        buffer
    }
}

fn echo_all_sizes(client: &Peer, server: &Peer) {
    const SIZES: [usize; 6] = [0, 8, 1024, 5000, 70_000, 3 << 20];
    let (to_server, to_client) = (client.insert(server), server.insert(client));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for size in SIZES {
                server.send(to_client, &server.receive(size), Flags::empty());
            }
        });
        for size in SIZES {
            let payload: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
            client.send(to_server, &payload, Flags::empty());
            assert!(client.receive(size + 1) == payload, "{size} bytes came back changed");
        }
    });
}

#[test]
fn a_provider_that_demands_prefixes_and_registration_is_served() {
    let strict = Peer::open("strict;ofi_rxd");
    echo_all_sizes(&strict, &Peer::open("strict;ofi_rxd"));
    echo_all_sizes(&Peer::open("udp;ofi_rxd"), &strict);
}

#[test]
fn junk_on_the_port_disturbs_nothing() {
    let [client, server] = ["udp;ofi_rxd"; 2].map(Peer::open);
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for kind in 0..12 {
        for len in [0, 3, 12, 42, 59, 2000] {
            let junk = [&[0xF7, b'W', 2, kind][..], &[kind; 2000]].concat();
            let target = server.endpoint.address().unwrap().to_socket().unwrap();
            stranger.send_to(&junk[..len], target).unwrap();
        }
    }
    echo_all_sizes(&client, &server);
    assert_eq!(server.queue.read_failure(), None);
}

#[test]
fn a_message_outlives_its_sender_and_waits_for_an_absent_receiver() {
    let [client, server] = ["udp;ofi_rxd"; 2].map(Peer::open);
    client.endpoint.inject(b"last words", client.insert(&server), 0, 0, Flags::empty()).unwrap();
    let closing = Instant::now();
    drop(client);
    assert!(closing.elapsed() < Duration::from_secs(5), "nobody acknowledged it");
    assert_eq!(server.receive(16), b"last words");
}

fn open_transport(provider: &str, host: &str, address: Option<&Address>) -> Box<dyn Transport> {
    let (fabric, mut info) = find(provider, host);
    info.src_addr = address.cloned().or(info.src_addr);
    weft_engine::transport_fabric_of(fabric).unwrap().network(&info).unwrap().open(&info).unwrap()
}

fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(20), "waited in vain");
    }
}

/// Two transports, and each one's number for a link between them.
fn linked(host: &str) -> ([Node; 2], [LinkId; 2]) {
    let [mut a, mut b] = [(); 2].map(|()| Node::new(open_transport("udp;ofi_rxd", host, None)));
    let link = a.connect(&b.transport.address());
    until(|| {
        a.progress();
        b.progress();
        a.record.link(link).is_open()
    });
    let links = [link, b.record.links()[0].id];
    ([a, b], links)
}

/// Closes the socket under a transport without its knowledge, as a kill does.
fn kill(node: Node) {
    let address = node.transport.address().to_socket().unwrap();
    let spare = UdpSocket::bind((address.ip(), 0)).unwrap();
    let is_its_socket = |&fd: &i32| {
        let mut name = [0_u8; 16];
        // SAFETY: the name is writable for that length, and any number may be asked about.
        let found = unsafe { libc::getsockname(fd, name.as_mut_ptr().cast(), &mut 16) } == 0;
        found && Address::parse_socket(&name) == Some(address)
    };
    // SAFETY: the number stays open, and its owner is never used or dropped again.
    assert!(unsafe { libc::dup2(spare.as_raw_fd(), (0..1024).find(is_its_socket).unwrap()) } >= 0);
    std::mem::forget(node);
}

#[test]
fn a_killed_peers_port_ends_its_link_after_its_last_words() {
    for sleeps in [false, true] {
        let ([mut a, mut b], [ours, theirs]) = linked("127.0.48.4");
        a.write(ours, 16, 84);
        until(|| {
            b.progress();
            b.received(theirs) == 100
        });
        for _ in 0..30 {
            b.write(theirs, 8, 0);
            b.transport.flush();
        }
        kill(b);
        a.write(ours, 8, 0);
        a.transport.flush();
        until(|| {
            if sleeps && a.transport.arm() {
                until(|| is_readable(a.transport.descriptor()));
            }
            a.progress();
            a.cause(ours).is_some()
        });
        let link = a.record.link(ours);
        assert_eq!(link.closed.as_ref().unwrap().errno(), Errno::ECONNRESET);
        assert_eq!(link.unconfirmed, Some(8));
        // The congestion window lets no more leave.
        assert!(link.bytes.len() >= 20 * 8, "{} bytes", link.bytes.len());
        until(|| {
            a.progress();
            a.transport.arm() && !is_readable(a.transport.descriptor())
        });
    }
}

#[test]
fn the_socket_is_watched_only_around_sleeps() {
    let ([mut a, mut b], [ours, _]) = linked("127.0.48.5");
    for (polls, wakes) in [(0, true), (2000, false), (0, true)] {
        until(|| {
            b.progress();
            b.transport.arm()
        });
        (0..polls).for_each(|_| b.progress());
        let set = b.transport.descriptor().as_raw_fd();
        let members = std::fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap();
        assert_eq!(members.matches("tfd:").count() > 1, wakes, "{members}");
        a.write(ours, 8, 0);
        a.transport.flush();
        until(|| !wakes || is_readable(b.transport.descriptor()));
    }
}

/// Other tests do not use the host, so the port of a dropped endpoint stays free.
fn check_contract(provider: &str, host: &str) {
    let open = |address: Option<&Address>| open_transport(provider, host, address);
    weft_transport_kit::Contract::new(|| open(None))
        .reopening(|address| open(Some(address)))
        .with_admission()
        .check();
}

#[test]
fn the_contract_holds_over_udp() {
    check_contract("udp;ofi_rxd", "127.0.48.1");
}

#[test]
fn the_contract_holds_with_prefixes_and_registration() {
    check_contract("strict;ofi_rxd", "127.0.48.2");
}
