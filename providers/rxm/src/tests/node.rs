use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::*;

use weft_transport::{LinkId, Network};

use super::strict::{Kind, Strict};

pub fn registry() -> Registry {
    let mut builder = Registry::builder();
    builder.provider(weft_tcp::provider()).provider(crate::provider());
    for kind in [Kind::Meagre, Kind::InfiniBand, Kind::Iwarp, Kind::Siw] {
        builder.provider(Arc::new(Strict(weft_tcp::provider(), kind)));
    }
    builder.build()
}

pub fn offer(provider: &str, kind: EndpointType) -> Info {
    let mut hints = Info::default();
    (hints.caps, hints.endpoint.kind) = (Caps::MSG, kind);
    hints.domain.progress = Progress::MANUAL;
    hints.fabric.prov_name = Some(provider.into());
    let query = Query {
        node: Some("127.0.0.1"),
        flags: QueryFlags::SOURCE,
        hints: Some(&hints),
        ..Query::default()
    };
    registry().offers(&query).unwrap().remove(0)
}

/// rxm's part of a domain with this registration mode, and the offer to open transports with.
pub fn network(lower: &str, mode: MrMode) -> (Arc<dyn Network>, Info) {
    let mut info = offer(&format!("{lower};ofi_rxm"), EndpointType::RDM);
    info.domain.mr_mode = mode;
    let fabric = weft_engine::transport_fabric_of(registry().fabric(&info.fabric).unwrap());
    (fabric.unwrap().network(&info).unwrap(), info)
}

pub fn connect(
    caller: &mut weft_transport_kit::Node,
    callee: &mut weft_transport_kit::Node,
) -> LinkId {
    let link = caller.connect(&callee.transport.address());
    until(|| {
        [&mut *caller, &mut *callee].into_iter().for_each(|node| node.upkeep(Instant::now()));
        caller.record.link(link).is_open()
    });
    link
}

/// An endpoint that owns the buffers of its operations.
pub struct Node {
    endpoint: Arc<dyn Endpoint>,
    vector: Arc<dyn AddressVector>,
    pub queue: Arc<dyn CompletionQueue>,
    sent: Vec<Vec<u8>>,
    received: Vec<Vec<u8>>,
    pending: usize,
    pub failures: Vec<Error>,
}

impl Node {
    pub fn open(lower: &str, key: &str, address: Option<SocketAddr>) -> Self {
        let mut info = offer(&format!("{lower};ofi_rxm"), EndpointType::RDM);
        info.endpoint.auth_key = AuthKey(key.into());
        info.src_addr = address.map(Address::from).or(info.src_addr);
        // SAFETY: the offer is for `FI_THREAD_SAFE`.
        let domain = unsafe { registry().fabric(&info.fabric).unwrap().domain(&info) }.unwrap();
        Self::open_in(domain, &info)
    }

    /// Endpoints of one domain, with a queue each.
    pub fn open_many(lower: &str, count: usize) -> Vec<Self> {
        let info = offer(&format!("{lower};ofi_rxm"), EndpointType::RDM);
        // SAFETY: the offer is for `FI_THREAD_SAFE`.
        let domain = unsafe { registry().fabric(&info.fabric).unwrap().domain(&info) }.unwrap();
        (0..count).map(|_| Self::open_in(domain.clone(), &info)).collect()
    }

    fn open_in(domain: Arc<dyn Domain>, info: &Info) -> Self {
        let queue =
            domain.clone().completion_queue(&QueueAttr::new(0, WaitObject::UNSPEC)).unwrap();
        let vector = domain.clone().address_vector(&AvAttr::default()).unwrap();
        let endpoint = domain.endpoint(info, Token(0)).unwrap();
        endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty()).unwrap();
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV).unwrap();
        endpoint.enable().unwrap();
        Self {
            endpoint,
            vector,
            queue,
            sent: vec![],
            received: vec![],
            pending: 0,
            failures: vec![],
        }
    }

    pub fn address(&self) -> Address {
        self.endpoint.address().unwrap()
    }

    pub fn meet(&self, address: &[u8]) -> PeerId {
        self.vector.insert(address, AvFlags::empty()).unwrap()
    }

    pub fn send(&mut self, peer: PeerId, bytes: Vec<u8>) {
        self.try_send(peer, bytes).unwrap();
    }

    pub fn try_send(&mut self, peer: PeerId, bytes: Vec<u8>) -> Result<()> {
        let segments = [bytes[..].into()];
        // SAFETY: the node keeps the bytes for longer than its endpoint.
        unsafe { self.endpoint.send(&Message::new(Buffers::new(&segments), peer, Context(1))) }?;
        self.sent.push(bytes);
        self.pending += 1;
        Ok(())
    }

    pub fn receive(&mut self, len: usize) {
        let mut bytes = vec![0; len];
        let segments = [(&mut bytes[..]).into()];
        // SAFETY: the node keeps the bytes until the receive is done.
        unsafe {
            self.endpoint.recv(&Message::new(Buffers::new(&segments), PeerId::ANY, Context(2)))
        }
        .unwrap();
        self.received.push(bytes);
        self.pending += 1;
    }

    /// Polls, and says whether every operation has ended.
    pub fn is_done(&mut self) -> bool {
        match self.queue.read(&mut [MaybeUninit::uninit(); 64], &mut []) {
            Ok(entries) => self.pending -= entries.len(),
            Err(_) => {
                self.failures.push(self.queue.read_failure().unwrap().error);
                self.pending -= 1;
            }
        }
        self.pending == 0
    }

    pub fn take_received(&mut self) -> Vec<Vec<u8>> {
        assert_eq!((self.pending, &self.failures[..]), (0, &[][..]));
        std::mem::take(&mut self.received)
    }
}

/// Bytes that depend on their place and on the length.
pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251.min(len)).map(|index| (index * 7 + len) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(50));
    }
}
