//! One endpoint on a simulated network, with a domain of its own.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use weft_api::*;
use weft_transport_kit::sim::address;

/// The key of a peer's region.
pub const KEY: u64 = 7;

/// A completion or a failure.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub completion: Completion,
    pub source: PeerId,
    pub error: Option<Errno>,
}

pub struct Peer {
    pub endpoint: Arc<dyn Endpoint>,
    pub domain: Arc<dyn Domain>,
    pub events: Arc<dyn EventQueue>,
    queue: Arc<dyn CompletionQueue>,
    /// What [`poll`](Self::poll) has read, by context.
    pub outcomes: HashMap<usize, Result<Completion, Errno>>,
}

impl Peer {
    /// `known` are the numbers of the endpoints in its address vector.
    pub fn open(fabric: Arc<dyn Fabric>, number: u16, known: &[u16]) -> Self {
        Self::open_as(weft_engine::offer(EndpointType::RDM), fabric, number, known, |_, _| ())
    }

    /// `prepare` may bind more, before the endpoint is enabled.
    pub fn open_as(
        mut info: Info,
        fabric: Arc<dyn Fabric>,
        number: u16,
        known: &[u16],
        prepare: impl FnOnce(&Arc<dyn Domain>, &dyn Endpoint),
    ) -> Self {
        info.caps.remove(Caps::SOURCE_ERR);
        info.src_addr = Some(address(number));
        let events = fabric.clone().event_queue(&QueueAttr::default()).unwrap();
        // SAFETY: the domain is thread safe.
        let domain = unsafe { fabric.domain(&info) }.unwrap();
        let queue = domain.clone().completion_queue(&QueueAttr::default()).unwrap();
        let vector = domain.clone().address_vector(&AvAttr::default()).unwrap();
        for &number in known {
            vector.insert(&address(number), AvFlags::empty()).unwrap();
        }
        let endpoint = domain.clone().endpoint(&info, Token(0)).unwrap();
        endpoint.bind(Resource::AddressVector(vector), Bind::empty()).unwrap();
        endpoint.bind(Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV).unwrap();
        endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty()).unwrap();
        prepare(&domain, &*endpoint);
        endpoint.enable().unwrap();
        Self { endpoint, domain, events, queue, outcomes: HashMap::new() }
    }

    /// Lets peers read and write this memory, under [`KEY`].
    ///
    /// # Safety
    /// The memory outlives the region.
    pub unsafe fn expose(&self, segments: &[Segment]) -> Arc<dyn MemoryRegion> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let request = Registration::new(segments, access).with_key(KEY);
        // SAFETY: the caller's promise.
        unsafe { self.domain.clone().register(&request) }.unwrap()
    }

    /// Reads the queue once.
    pub fn read(&self) -> Vec<Entry> {
        let mut sources = [PeerId::ANY; 16];
        match self.queue.read(&mut [MaybeUninit::uninit(); 16], &mut sources) {
            Ok(entries) => (entries.iter().zip(sources))
                .map(|(&completion, source)| Entry { completion, source, error: None })
                .collect(),
            Err(_) => {
                let Failure { completion, error, source, .. } = self.queue.read_failure().unwrap();
                vec![Entry { completion, source, error: Some(error.errno()) }]
            }
        }
    }

    pub fn poll(&mut self) {
        for Entry { completion, error, .. } in self.read() {
            let earlier =
                self.outcomes.insert(completion.context.0, error.map_or(Ok(completion), Err));
            assert!(earlier.is_none(), "{:?} completed twice", completion.context);
        }
    }
}
