//! The provider on loopback, against itself and against plain sockets.

use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use weft_api::*;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(5));

struct Peer {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    addresses: Arc<dyn AddressVector>,
    events: Arc<dyn EventQueue>,
    info: Info,
}

fn open(node: &str, hints: &Info) -> Result<Peer> {
    let mut registry = Registry::builder();
    registry.provider(weft_udp::provider());
    let registry = registry.build();
    let (node, hints) = (Some(node), Some(hints));
    let query = Query { node, hints, flags: QueryFlags::SOURCE, ..Query::default() };
    let info = registry.offers(&query)?.remove(0);
    let fabric = registry.fabric(&info.fabric)?;
    // SAFETY: the domain is thread safe.
    let domain = unsafe { fabric.clone().domain(&info) }?;
    let attr = QueueAttr::new(0, WaitObject::FD);
    let (queue, events) = (domain.clone().completion_queue(&attr)?, fabric.event_queue(&attr)?);
    let addresses = domain.clone().address_vector(&AvAttr::default())?;
    let endpoint = domain.endpoint(&info, Token(0))?;
    endpoint.bind(Resource::AddressVector(addresses.clone()), Bind::empty())?;
    endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV)?;
    endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty())?;
    endpoint.enable()?;
    Ok(Peer { endpoint, queue, addresses, events, info })
}

fn with_caps(caps: Caps) -> Peer {
    let mut hints = Info::default();
    hints.caps = Caps::MSG | caps;
    open("127.0.0.1", &hints).unwrap()
}

impl Peer {
    fn socket(&self) -> SocketAddr {
        self.endpoint.address().unwrap().to_socket().unwrap()
    }

    fn insert(&self, socket: SocketAddr) -> PeerId {
        self.addresses.insert(&Address::from(socket), AvFlags::empty()).unwrap()
    }

    fn inject(&self, bytes: &[u8], to: PeerId, flags: Flags) {
        self.endpoint.inject(bytes, to, 0, 0, flags).unwrap();
    }

    /// Receives into two segments that together have `room` bytes.
    fn receive(&self, room: usize) -> (Vec<u8>, Result<PeerId, Box<Failure>>) {
        let mut buffer = vec![0; room];
        let (front, back) = buffer.split_at_mut(room / 3);
        let segments = [front.into(), back.into()];
        let message = Message::new(Buffers::new(&segments), PeerId::ANY, Context(7));
        // SAFETY: the buffer is left alone until the completion below.
        unsafe { self.endpoint.recv(&message) }.unwrap();
        self.queue.wait(1, PATIENCE).unwrap();
        let mut source = [PeerId(99)];
        let (completion, outcome) = match self.queue.read(&mut [MaybeUninit::uninit()], &mut source)
        {
            Ok(entries) => (entries[0], Ok(source[0])),
            Err(_) => self.queue.read_failure().map(|f| (f.completion, Err(f.into()))).unwrap(),
        };
        assert_eq!((completion.context, completion.flags), (Context(7), Flags::MSG | Flags::RECV));
        buffer.truncate(completion.len);
        (buffer, outcome)
    }
}

#[test]
fn payloads_are_bare_in_both_families() {
    for node in ["127.0.0.1", "::1"] {
        let Ok(plain) = UdpSocket::bind((node, 0)) else {
            eprintln!("skipped: this host has no {node}");
            continue;
        };
        plain.set_read_timeout(PATIENCE).unwrap();
        let peer = open(node, &Info::default()).unwrap();
        let id = peer.insert(plain.local_addr().unwrap());
        peer.inject(b"ping", id, Flags::empty());
        let mut buffer = [0; 16];
        assert_eq!(plain.recv_from(&mut buffer).unwrap(), (4, peer.socket()));
        assert_eq!(&buffer[..4], b"ping");
        for payload in [&b"pong"[..], b""] {
            plain.send_to(payload, peer.socket()).unwrap();
            assert_eq!(peer.receive(9), (payload.to_vec(), Ok(id)));
        }
    }
}

#[test]
fn gathered_sends_arrive_as_they_were_sent() {
    let (sender, receiver) = (with_caps(Caps::SEND), with_caps(Caps::RECV));
    let to = sender.insert(receiver.socket());
    let lengths = [[100; 70].as_slice(), &[40, 100, 0, 1472, 1472, 1]].concat();
    for (index, &len) in lengths.iter().enumerate() {
        let more = if index + 1 < lengths.len() { Flags::MORE } else { Flags::empty() };
        sender.inject(&vec![index as u8; len], to, more);
    }
    for (index, &len) in lengths.iter().enumerate() {
        assert_eq!(receiver.receive(2000), (vec![index as u8; len], Ok(PeerId::ANY)));
    }
}

#[test]
fn strangers_and_long_datagrams_are_reported() {
    let (sender, receiver) = (with_caps(Caps::SEND), with_caps(Caps::SOURCE | Caps::SOURCE_ERR));
    let to = sender.insert(receiver.socket());
    sender.inject(b"who", to, Flags::empty());
    let (bytes, outcome) = receiver.receive(8);
    let failure = outcome.unwrap_err();
    assert_eq!((&bytes[..], failure.error.errno()), (&b"who"[..], Errno::EADDRNOTAVAIL));
    let id = receiver.addresses.insert(&failure.data, AvFlags::empty()).unwrap();

    sender.inject(b"0123456789", to, Flags::empty());
    let (bytes, outcome) = receiver.receive(6);
    let Failure { error, overflow, source, .. } = *outcome.unwrap_err();
    assert_eq!(
        (&bytes[..], error.errno(), overflow, source),
        (&b"012345"[..], Errno::ETRUNC, 4, id)
    );
}

#[test]
fn the_size_is_ethernets_unless_one_is_asked_for() {
    let usual = with_caps(Caps::SEND);
    let refused =
        usual.endpoint.inject(&[0; 1473], usual.insert(usual.socket()), 0, 0, Flags::empty());
    assert_eq!(refused.unwrap_err().errno(), Errno::EMSGSIZE);

    let mut hints = Info::default();
    hints.endpoint.max_msg_size = 2000;
    let peer = open("127.0.0.1", &hints).unwrap();
    assert_eq!(peer.info.endpoint.max_msg_size, 65507);
    peer.inject(&[5; 65507], peer.insert(peer.socket()), Flags::empty());
    assert_eq!(peer.receive(65507).0, [5; 65507]);
}

#[test]
fn a_removed_address_gives_way_to_its_successor() {
    let [sender, first, second] = [(); 3].map(|()| with_caps(Caps::empty()));
    for receiver in [first, second] {
        let to = sender.insert(receiver.socket());
        sender.inject(b"mine", to, Flags::empty());
        assert_eq!((to, receiver.receive(8).0), (PeerId(0), b"mine".to_vec()));
        sender.addresses.remove(to).unwrap();
    }
    let refused = sender.endpoint.inject(b"", PeerId(0), 0, 0, Flags::empty());
    assert_eq!(refused.unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn every_member_of_a_group_gets_its_datagrams() {
    let peers = [(); 3].map(|()| with_caps(Caps::MULTICAST));
    let group = Address::from(SocketAddr::from(([239, 255, 7, 7], peers[0].socket().port())));
    let join = |peer: &Peer, flags| {
        let member = peer.endpoint.clone().join_multicast(&group, flags, Token(3)).unwrap();
        assert_eq!(peer.events.read(false), Ok(Some(Event::Joined { source: Token(3) })));
        member
    };
    let members = [(0, Flags::SEND), (1, Flags::RECV), (2, Flags::empty())]
        .map(|(index, flags)| join(&peers[index], flags));
    let payload = [Segment::from(&b"all"[..])];
    let mut message = Message::new(Buffers::new(&payload), members[0].address(), Context(0));
    message.flags = Flags::MULTICAST | Flags::SILENT;
    // SAFETY: the payload is static.
    unsafe { peers[0].endpoint.send(&message) }.unwrap();
    for peer in &peers[1..] {
        assert_eq!(peer.receive(8).0, b"all");
    }
    let refused = peers[1].endpoint.inject(b"", members[1].address(), 0, 0, Flags::empty());
    assert_eq!(refused.unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn an_unwanted_datagram_wakes_no_sleeper() {
    let peer = with_caps(Caps::empty());
    let own = peer.insert(peer.socket());
    peer.inject(b"first", own, Flags::empty());
    peer.inject(b"second", own, Flags::empty());
    assert_eq!(peer.receive(8).0, b"first");
    peer.inject(b"third", own, Flags::empty());
    peer.queue.try_wait().unwrap();
    let descriptor = peer.queue.descriptor().unwrap();
    let mut watched = [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut watched, Some(&Default::default())), Ok(0));
    assert_eq!(peer.receive(8).0, b"second");
    assert_eq!(peer.receive(8).0, b"third");
}

#[test]
fn closed_ports_are_reported_only_on_request_and_cost_no_other_datagram() {
    // Other tests do not use this IPv4 address, so its port stays closed.
    for (node, asks) in [("127.0.48.3", false), ("127.0.48.3", true), ("::1", true)] {
        let Ok(plain) = UdpSocket::bind((node, 0)) else {
            eprintln!("skipped: this host has no {node}");
            continue;
        };
        plain.set_read_timeout(PATIENCE).unwrap();
        let peer = open(node, &Info::default()).unwrap();
        let closed = peer.insert(UdpSocket::bind((node, 0)).unwrap().local_addr().unwrap());
        let living = peer.insert(plain.local_addr().unwrap());
        if asks {
            peer.endpoint.set_option(layer_options::REPORT_UNREACHABLE, 1).unwrap();
        }
        for more in [Flags::empty(), Flags::MORE] {
            peer.inject(&[5; 100], closed, Flags::empty());
            peer.inject(b"ping", living, more);
            peer.inject(b"ping", living, Flags::empty());
            assert_eq!([(); 2].map(|()| plain.recv(&mut [0; 8]).unwrap()), [4, 4]);
            if asks {
                peer.queue.wait(1, PATIENCE).unwrap();
                let failure = peer.queue.read_failure().unwrap();
                assert_eq!(failure.error.errno(), Errno::ECONNREFUSED);
                assert_eq!(failure.data[..], [5; 28]);
            }
            assert_eq!(peer.queue.try_wait(), Ok(()));
        }
    }
}
