//! Endpoints and buffers, in one process.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, ptr, thread};

use weft_api::*;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

/// Runs the calling test again in a process of its own for each value of a setting, as an
/// ordinary user.
pub fn for_each(setting: &str, values: &[&str], test: impl FnOnce(&str)) {
    if let Ok(value) = env::var("WEFT_TEST_VALUE") {
        // SAFETY: a plain system call, which for a user other than root fails harmlessly.
        unsafe { libc::setuid(65534) };
        return test(&value);
    }
    for value in values {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .envs([("WEFT_TEST_VALUE", value), (setting, value)])
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains("1 passed"), "{value}: {said}");
    }
}

/// A function of a stand-in that is preloaded. Without it the test says that it is skipped.
///
/// # Safety
/// `F` is the type of that function.
pub unsafe fn stand_in<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends in a zero byte.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if function.is_null() {
        eprintln!("skipped: no stand-in has {name:?}");
        return None;
    }
    // SAFETY: the caller's promise.
    Some(unsafe { std::mem::transmute_copy(&function) })
}

pub struct Site {
    pub info: Info,
    pub fabric: Arc<dyn Fabric>,
    pub domain: Arc<dyn Domain>,
}

pub struct End {
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
}

pub struct Listener {
    pub endpoint: Arc<dyn PassiveEndpoint>,
    pub events: Arc<dyn EventQueue>,
}

/// Registered pages.
pub struct Buffer {
    pub segment: Segment,
    pub region: Option<Arc<dyn MemoryRegion>>,
}

// SAFETY: tests look at the bytes only when no operation is writing.
unsafe impl Sync for Buffer {}

pub fn next_event(events: &Arc<dyn EventQueue>) -> Event {
    events.wait(PATIENCE).unwrap();
    events.read(false).unwrap_or_else(|_| panic!("{:?}", events.read_failure(false))).unwrap()
}

impl Site {
    pub fn open(provider: Arc<dyn Provider>, kind: EndpointType) -> Result<Self> {
        Self::offering([provider], kind, Caps::empty())
    }

    pub fn offering(
        providers: impl IntoIterator<Item = Arc<dyn Provider>>,
        kind: EndpointType,
        caps: Caps,
    ) -> Result<Self> {
        let mut registry = Registry::builder();
        providers.into_iter().for_each(|provider| _ = registry.provider(provider));
        let registry = registry.build();
        let mut hints = Info::default();
        (hints.endpoint.kind, hints.caps, hints.mode) = (kind, caps, Mode::RX_CQ_DATA);
        hints.domain.mr_mode =
            MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
        hints.domain.mr_mode.set(MrMode::HMEM, kind == EndpointType::MSG);
        let info = registry.offers(&Query { hints: Some(&hints), ..Query::default() })?.remove(0);
        let fabric = registry.fabric(&info.fabric)?;
        // SAFETY: the offer is thread safe.
        Ok(Self { domain: unsafe { fabric.clone().domain(&info) }?, info, fabric })
    }

    pub fn verbs() -> Self {
        Self::open(weft_verbs::provider(), EndpointType::MSG).unwrap()
    }

    pub fn end(&self, info: &Info) -> End {
        let attr = QueueAttr::new(1, WaitObject::FD);
        let endpoint = self.domain.clone().endpoint(info, Token(0)).unwrap();
        let queue = self.domain.clone().completion_queue(&attr).unwrap();
        let events = self.fabric.clone().event_queue(&attr).unwrap();
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV).unwrap();
        endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty()).unwrap();
        End { endpoint, queue, events }
    }

    pub fn listen(&self) -> Listener {
        let events = self.fabric.clone().event_queue(&QueueAttr::default()).unwrap();
        let endpoint = self.fabric.clone().passive_endpoint(&self.info, Token(0)).unwrap();
        endpoint.bind(events.clone()).and_then(|()| endpoint.listen()).unwrap();
        Listener { endpoint, events }
    }

    /// A client and a server, which receives through `shared` if that is given.
    pub fn connection(&self, shared: Option<&Arc<dyn Endpoint>>) -> (End, End) {
        self.connection_from(self, shared)
    }

    /// The same, with the client in the domain of `far`.
    pub fn connection_from(&self, far: &Self, shared: Option<&Arc<dyn Endpoint>>) -> (End, End) {
        let (listener, client) = (self.listen(), far.end(&far.info));
        client.endpoint.connect(&listener.endpoint.address().unwrap(), &[]).unwrap();
        let Event::Request { info, .. } = next_event(&listener.events) else { panic!() };
        let server = self.end(&info);
        if let Some(shared) = shared {
            server.endpoint.bind(Resource::Endpoint(shared.clone()), Bind::empty()).unwrap();
        }
        server.endpoint.accept(&[]).unwrap();
        for end in [&client, &server] {
            assert!(matches!(next_event(&end.events), Event::Connected { .. }));
        }
        (client, server)
    }

    pub fn try_buffer(&self, len: usize, fill: u8, access: Access) -> Result<Buffer> {
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and outlives its region.
        unsafe {
            let base = libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0).cast::<u8>();
            base.write_bytes(fill, len);
            let segment = Segment { base, len };
            let segments = &[segment];
            let request = Registration::new(segments, access);
            Ok(Buffer { segment, region: Some(self.domain.clone().register(&request)?) })
        }
    }

    pub fn buffer(&self, len: usize, fill: u8, access: Access) -> Buffer {
        self.try_buffer(len, fill, access).unwrap()
    }
}

impl Buffer {
    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: tests look only when no operation is writing.
        unsafe { std::slice::from_raw_parts(self.segment.base, self.segment.len) }.to_vec()
    }

    pub fn remote(&self) -> RemoteSegment {
        let key = self.region.as_ref().unwrap().key();
        RemoteSegment { address: self.segment.base as u64, len: self.segment.len, key }
    }

    pub fn with<T>(&self, post: impl FnOnce(Buffers<'_>) -> T) -> T {
        post(Buffers {
            segments: &[self.segment],
            descriptors: &[self.region.as_ref().unwrap().descriptor()],
        })
    }

    pub fn receive_on(&self, endpoint: &Arc<dyn Endpoint>, context: usize) {
        // SAFETY: tests keep a buffer until its operations have completed.
        self.with(|buffers| unsafe {
            endpoint.recv(&Message::new(buffers, PeerId::ANY, Context(context)))
        })
        .unwrap();
    }

    pub fn send_on(&self, end: &End, peer: PeerId) {
        // SAFETY: as above.
        self.with(|buffers| unsafe { end.endpoint.send(&Message::new(buffers, peer, Context(1))) })
            .unwrap();
    }

    pub fn start_write(&self, end: &End, peer: PeerId, target: RemoteSegment) -> Result<()> {
        let (context, flags) = (Context(1), Flags::empty());
        // SAFETY: as above.
        self.with(|buffers| unsafe {
            end.endpoint.write(&Rma { buffers, peer, remote: &[target], data: 0, context, flags })
        })
    }

    pub fn write_on(&self, end: &End, target: RemoteSegment) -> Result<Completion> {
        self.start_write(end, PeerId::ANY, target).and_then(|()| end.completion())
    }

    /// Fills the start of the buffer.
    pub fn start_read(&self, end: &End, peer: PeerId, source: RemoteSegment) -> Result<()> {
        let (context, flags) = (Context(1), Flags::empty());
        let segments = &[Segment { len: source.len, ..self.segment }];
        // SAFETY: as above.
        self.with(|whole| unsafe {
            let buffers = Buffers { segments, ..whole };
            end.endpoint.read(&Rma { buffers, peer, remote: &[source], data: 0, context, flags })
        })
    }

    pub fn read_on(&self, end: &End, source: RemoteSegment) -> Result<Completion> {
        self.start_read(end, PeerId::ANY, source).and_then(|()| end.completion())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: the mapping is the buffer's own.
        unsafe { libc::munmap(self.segment.base.cast(), self.segment.len) };
    }
}

impl End {
    pub fn completion(&self) -> Result<Completion> {
        self.queue.wait(1, PATIENCE)?;
        let mut room = [MaybeUninit::uninit()];
        self.queue
            .read(&mut room, &mut [])
            .map(|read| read[0])
            .map_err(|_| self.queue.read_failure().unwrap().error)
    }
}
