//! A simulated network. The same seed and the same calls give the same run.

mod accesses;
mod conditions;
mod direct;
mod links;
mod medium;
mod pipe;
mod region;
mod transport;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_api::{
    Access, Address, AddressFormat, Addressing, Errno, Info, OpaqueAddressing, Result, Segment,
};
use weft_transport::{LinkId, Network, RegionSegment, Registered, Transport, TransportFabric};

pub use self::conditions::{Conditions, Counts, Direct, NOTICE, Plane};
use self::links::{HostKey, Links};
use self::medium::Medium;
use self::region::Region;
pub use self::transport::Simulated;
use crate::Clock;

/// How long a simulated transport calls a peer that is not there.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// The address of the simulated endpoint with that number.
pub fn address(number: u16) -> Address {
    number.to_be_bytes().to_vec().into()
}

fn number(address: &[u8]) -> Result<u16> {
    let bytes = address.try_into().map_err(|_| Errno::EINVAL.because("an address has two bytes"));
    bytes.map(u16::from_be_bytes)
}

/// A network of [`Simulated`] transports, and its clock, which moves only when it is told to.
///
/// Endpoints are numbered from zero as they open, unless they ask for an [`address`]. Its domains
/// have no service thread.
#[derive(Clone)]
pub struct World(Arc<Mutex<State>>, Leases);

/// They are apart from the state, since grants are made while that is locked.
type Leases = Arc<Mutex<Vec<Weak<()>>>>;

struct State {
    links: Links,
    /// The armed hosts, with their eventfds.
    sleepers: BTreeMap<HostKey, Arc<OwnedFd>>,
}

impl World {
    /// An empty network.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let links = Links::new(Medium::new(seed, conditions));
        Self(Arc::new(Mutex::new(State { links, sleepers: BTreeMap::new() })), Leases::default())
    }

    /// Opens an endpoint's transport, with that number or with the next.
    pub fn transport(&self, number: Option<u16>) -> Result<Simulated> {
        Simulated::open(self.clone(), number)
    }

    /// Changes the conditions from now on.
    pub fn set(&self, change: impl FnOnce(&mut Conditions)) {
        self.with(|state| change(&mut state.links.medium.conditions));
    }

    /// Lets time pass.
    pub fn advance(&self, span: Duration) {
        self.with(|state| state.links.medium.now += span);
    }

    /// How long it is until the next call, retry or end of a link is due.
    pub fn next_timer(&self) -> Option<Duration> {
        self.with(|state| state.links.next_timer())
    }

    /// Whether no bytes, calls, ends or transfers are under way, except those that are stalled.
    pub fn is_quiet(&self) -> bool {
        self.with(|state| state.links.is_quiet())
    }

    /// Lets nothing pass between two endpoints, until [`resume`](Self::resume) or
    /// [`reset`](Self::reset).
    pub fn stall(&self, a: u16, b: u16) {
        self.with(|state| state.links.stall(a, b));
    }

    /// Ends a stall, with nothing lost.
    pub fn resume(&self, a: u16, b: u16) {
        self.with(|state| state.links.resume(a, b));
    }

    /// Breaks the links between two endpoints. Of the bytes under way only some start arrives, and
    /// after a stall none.
    pub fn reset(&self, a: u16, b: u16) {
        self.with(|state| state.links.reset(a, b));
    }

    /// Cuts an endpoint off as its process's death would, just before it is dropped.
    #[track_caller]
    pub fn kill(&self, number: u16) {
        self.with(|State { links, .. }| {
            links.kill(links.host_at(number).expect("no endpoint has that number"));
        });
    }

    /// Sends bytes as if an endpoint had written them to its link, whatever the room.
    #[track_caller]
    pub fn inject(&self, from: u16, link: LinkId, bytes: &[u8]) {
        self.with(|State { links, .. }| {
            let host = links.host_at(from).expect("no endpoint has that number");
            links.send(links.key(host, link), bytes.to_vec(), 0);
        });
    }

    /// Has [`Counts::watched_slices`] count the slices of this memory that transports are given.
    pub fn watch(&self, memory: Segment) {
        let start = memory.base.addr();
        self.with(|state| state.links.medium.watched.push(start..start + memory.len));
    }

    /// What has happened so far.
    pub fn counts(&self) -> Counts {
        self.with(|state| state.links.medium.counts)
    }

    /// How many grants of regions have a lease that has not ended.
    pub fn leases(&self) -> usize {
        self.1.lock().unwrap().iter().filter(|lease| lease.strong_count() > 0).count()
    }

    /// How many payloads are exposed, and not yet revoked.
    pub fn exposed(&self) -> usize {
        self.with(|state| state.links.transfers.exposed())
    }

    /// Acts on the state, and wakes the sleepers that this gives work.
    fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        // A test may go on after a sink has panicked.
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = action(state);
        for (_, bell) in state.sleepers.extract_if(.., |&host, _| state.links.has_work(host)) {
            rustix::io::write(bell, &1u64.to_ne_bytes()).expect("an eventfd takes a count");
        }
        result
    }
}

impl Clock for World {
    fn now(&self) -> Instant {
        self.with(|state| state.links.medium.now)
    }

    fn wait(&self) {
        self.advance(Duration::from_micros(100));
    }
}

impl TransportFabric for World {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Network for World {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: size_of::<u16>() })
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.transport(info.src_addr.as_deref().map(number).transpose()?)?))
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise.
        Some(Box::new(unsafe { Region::register(self, memory, access) }?))
    }

    fn wants_service_thread(&self) -> bool {
        false
    }
}
