//! A provider's `FI_EP_DGRAM` endpoint as a source of datagrams.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use weft_api::{
    AddressVector, AvAttr, AvFlags, AvType, Bind, Buffers, Completion, CompletionQueue, Context,
    Domain, Endpoint, EndpointOption, Errno, Fabric, Failure, Flags, Info, Message, PeerId,
    Progress, QueueAttr, Resource, Result, Segment, Threading, Token, WaitObject,
};

use crate::protocol::{Outlet, Receipt, Route, may_need_source};
use crate::slots::{self, Slots};
use crate::transport::{Arrival, Datagrams};

/// The most completions in one read.
const BATCH: usize = 64;

/// The memory for slots in each direction, where a datagram that finds none is dropped.
const SLOT_MEMORY: usize = 2 << 20;

/// The memory for receive slots, where the provider has a buffer of its own. It stays in cache.
const BUFFERED_SLOT_MEMORY: usize = 256 << 10;

/// One endpoint of the provider below, in a domain of its own.
pub struct LowerEndpoint {
    /// First, so that the endpoint is dropped before the memory that it may write.
    sending: Sending,
    receives: Slots,
    /// Receive slots that the provider has yet to take.
    unposted: Vec<usize>,
    receive_queue: Arc<dyn CompletionQueue>,
    domain: Arc<dyn Domain>,
    capacity: usize,
    /// Holds the alarm and, from the first sleep on, the queues: being watched slows them.
    sleep_set: OwnedFd,
    alarm: OwnedFd,
    watching: bool,
}

struct Sending {
    endpoint: Arc<dyn Endpoint>,
    addresses: Arc<dyn AddressVector>,
    /// `None` where every datagram can be injected, which saves a copy and a completion.
    queue: Option<Arc<dyn CompletionQueue>>,
    slots: Slots,
    free: Vec<usize>,
    /// For each slot that is lent out: its destination, and what it carries.
    lent: Vec<Option<(Route, Option<Receipt>)>>,
    /// Routes that were released while a send used them.
    retiring: Vec<Route>,
    bounced: Vec<Receipt>,
    foreign: VecDeque<Result<Completion, Failure>>,
    last_error: Option<Errno>,
}

impl LowerEndpoint {
    /// Opens an endpoint from one of the fabric's `FI_EP_DGRAM` offers.
    pub fn open(fabric: Arc<dyn Fabric>, info: &Info) -> Result<Self> {
        let mut info = info.clone();
        (info.domain.threading, info.domain.progress) = (Threading::DOMAIN, Progress::MANUAL);
        // SAFETY: its objects stay with `self`, whose calls never overlap.
        let domain = unsafe { fabric.domain(&info) }?;
        let endpoint = domain.clone().endpoint(&info, Token::default())?;
        let longest = info.endpoint.max_msg_size;
        let slots_in = |memory: usize, limit: usize| (memory / longest.max(1)).max(4).min(limit);
        let buffer = endpoint.option(EndpointOption::RECV_BUF_SIZE).ok();
        let memory = if buffer.is_some() { BUFFERED_SLOT_MEMORY } else { SLOT_MEMORY };
        let receives = Slots::new(&domain, &info, slots_in(memory, info.rx.size), 1)?;
        let injects = info.tx.inject_size >= longest
            && info.tx.iov_limit >= 3
            && slots::prefix(&info) == 0
            && !slots::needs_registration(&info);
        let send_slots = if injects { 0 } else { slots_in(SLOT_MEMORY, info.tx.size) };
        let slots = Slots::new(&domain, &info, send_slots, 2)?;

        let open_queue =
            |size| domain.clone().completion_queue(&QueueAttr::new(size, WaitObject::FD));
        let receive_queue = open_queue(info.rx.size + if injects { info.tx.size } else { 0 })?;
        let queue = (!injects).then(|| open_queue(info.tx.size)).transpose()?;
        let table = AvAttr::new(AvType::TABLE);
        let addresses = domain.clone().address_vector(&table)?;
        let send_queue = queue.as_ref().unwrap_or(&receive_queue).clone();
        endpoint.bind(Resource::AddressVector(addresses.clone()), Bind::empty())?;
        endpoint.bind(Resource::CompletionQueue(send_queue), Bind::SEND)?;
        endpoint.bind(Resource::CompletionQueue(receive_queue.clone()), Bind::RECV)?;
        endpoint.enable()?;

        let sleep_set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let alarm = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        watch(&sleep_set, alarm.as_fd())?;
        let mut lower = Self {
            sending: Sending {
                endpoint,
                addresses,
                queue,
                slots,
                free: (0..send_slots).collect(),
                lent: vec![None; send_slots],
                retiring: Vec::new(),
                bounced: Vec::new(),
                foreign: VecDeque::new(),
                last_error: None,
            },
            capacity: buffer.unwrap_or(receives.count() * longest),
            unposted: (0..receives.count()).collect(),
            receives,
            receive_queue,
            domain,
            sleep_set,
            alarm,
            watching: false,
        };
        lower.post_receives()?;
        Ok(lower)
    }

    /// The provider's domain. Calls on it must not overlap with calls on the transport.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// The provider's endpoint. A [`Route`] holds one of its peer numbers.
    pub fn endpoint(&self) -> &Arc<dyn Endpoint> {
        &self.sending.endpoint
    }

    /// Opens a second endpoint that knows peers by the same numbers, and whose transmit operations
    /// end in [`take_outcome`](Self::take_outcome).
    pub fn sibling(&self, info: &Info) -> Result<Arc<dyn Endpoint>> {
        let endpoint = self.domain.clone().endpoint(info, Token::default())?;
        let queue = self.sending.queue.as_ref().unwrap_or(&self.receive_queue).clone();
        endpoint.bind(Resource::AddressVector(self.sending.addresses.clone()), Bind::empty())?;
        endpoint.bind(Resource::CompletionQueue(queue), Bind::SEND)?;
        endpoint.enable().map(|()| endpoint)
    }

    /// The outcome of a transmit operation that the caller posted itself.
    pub fn take_outcome(&mut self) -> Option<Result<Completion, Failure>> {
        self.sending.foreign.pop_front()
    }

    /// How many bytes can arrive at once without any being dropped.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(&index) = self.unposted.last() {
            let (segment, descriptor) = self.receives.buffer(index, None);
            let buffers = Buffers { segments: &[segment], descriptors: &[descriptor] };
            let mut message = Message::new(buffers, PeerId::ANY, self.receives.context(index));
            message.flags.set(Flags::MORE, self.unposted.len() > 1);
            // SAFETY: the slot is left alone until its completion, and outlives the endpoint.
            unsafe { self.sending.endpoint.recv(&message) }?;
            self.unposted.pop();
        }
        Ok(())
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<dyn CompletionQueue>> {
        [&self.receive_queue].into_iter().chain(&self.sending.queue)
    }

    fn on_failure(&mut self, failure: Failure, each: impl FnOnce(&mut dyn Outlet, Arrival<'_>)) {
        let Some(index) = self.receives.index(failure.completion.context) else {
            return self.sending.on_outcome(Err(failure));
        };
        // Under `FI_SOURCE_ERR` this is how a stranger's datagram arrives, with its address.
        if failure.error.errno() == Errno::EADDRNOTAVAIL {
            // SAFETY: the receive has completed, and is posted again only later.
            let bytes = unsafe { self.receives.payload(index, failure.completion.len) };
            each(&mut self.sending, Arrival::Datagram(bytes, Some(&failure.data)));
        }
        self.unposted.push(index);
    }
}

fn watch(set: &OwnedFd, fd: BorrowedFd<'_>) -> Result<()> {
    match epoll::add(set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Datagrams for LowerEndpoint {
    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut self.sending
    }

    fn poll(&mut self, mut each: impl FnMut(&mut dyn Outlet, Arrival<'_>)) -> bool {
        self.sending.reap();
        while let Some(receipt) = self.sending.bounced.pop() {
            each(&mut self.sending, Arrival::Bounced(receipt));
        }
        let mut entries = [MaybeUninit::uninit(); BATCH];
        let mut sources = [PeerId::ANY; BATCH];
        let mut failed = false;
        match self.receive_queue.read(&mut entries, &mut sources) {
            Ok(completions) => {
                for (completion, &source) in completions.iter().zip(&sources) {
                    let Some(index) = self.receives.index(completion.context) else {
                        self.sending.on_outcome(Ok(*completion));
                        continue;
                    };
                    // SAFETY: the receive has completed, and is posted again only below.
                    let bytes = unsafe { self.receives.payload(index, completion.len) };
                    let wanted = source != PeerId::ANY && may_need_source(bytes);
                    let source = wanted.then(|| self.sending.addresses.lookup(source).ok());
                    each(&mut self.sending, Arrival::Datagram(bytes, source.flatten().as_deref()));
                    self.unposted.push(index);
                }
            }
            Err(_) => {
                while let Some(failure) = self.receive_queue.read_failure() {
                    self.on_failure(failure, &mut each);
                    failed = true;
                }
            }
        }
        let arrived = failed || !self.unposted.is_empty();
        if let Err(error) = self.post_receives() {
            self.sending.mention(&error);
        }
        arrived
    }

    fn arm(&mut self, at_most: Option<Duration>) -> bool {
        if !self.watching {
            let watched = self.queues().try_for_each(|q| watch(&self.sleep_set, q.descriptor()?));
            self.watching = watched.inspect_err(|error| self.sending.mention(error)).is_ok();
        }
        // Out of descriptors, a sleeper looks again every millisecond.
        let at_most = if self.watching { at_most } else { Some(Duration::from_millis(1)) };
        // Zero would disarm the alarm.
        let delay = at_most.map(|delay| delay.max(Duration::from_nanos(1))).unwrap_or_default();
        let it_value = delay.try_into().unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &setting).is_ok()
            && self.sending.bounced.is_empty()
            && self.sending.foreign.is_empty()
            && (!self.watching || self.queues().all(|queue| queue.try_wait().is_ok()))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sleep_set.as_fd()
    }
}

impl Sending {
    /// Takes back the slots of finished sends.
    #[inline]
    fn reap(&mut self) {
        let mut entries = [MaybeUninit::uninit(); BATCH];
        while let Some(queue) = &self.queue {
            match queue.read(&mut entries, &mut []) {
                Ok(completions) => {
                    completions.iter().for_each(|&completion| self.on_outcome(Ok(completion)));
                    if completions.len() < BATCH {
                        break;
                    }
                }
                Err(_) => match queue.read_failure() {
                    Some(failure) => self.on_outcome(Err(failure)),
                    None => break,
                },
            }
        }
        for route in std::mem::take(&mut self.retiring) {
            self.release(route);
        }
    }

    fn on_outcome(&mut self, outcome: Result<Completion, Failure>) {
        let context = outcome.as_ref().unwrap_or_else(|failure| &failure.completion).context;
        let slot = self.slots.index(context);
        if slot.is_none() && context != Context::default() {
            return self.foreign.push_back(outcome);
        }
        let receipt = slot.and_then(|index| self.lent[index].take()?.1);
        self.free.extend(slot);
        if let Err(failure) = outcome {
            self.bounced.extend(receipt);
            self.mention(&failure.error);
        }
    }

    /// The protocol treats every error as a loss, so each kind is only logged.
    #[cold]
    fn mention(&mut self, error: &weft_api::Error) {
        if error.errno() != Errno::EAGAIN && self.last_error != Some(error.errno()) {
            self.last_error = Some(error.errno());
            tracing::info!("the datagram provider reports: {error}");
        }
    }

    fn inject(&self, to: PeerId, parts: [&[u8]; 3], flags: Flags) -> Result<()> {
        let segments = parts.map(Segment::from);
        let count = parts.iter().rposition(|part| !part.is_empty()).map_or(0, |last| last + 1);
        let plain = Message::new(Buffers::new(&segments[..count]), to, Context::default());
        let flags = flags | Flags::INJECT | Flags::SILENT;
        // SAFETY: an injected payload is only read, and only during the call.
        unsafe { self.endpoint.send(&Message { flags, ..plain }) }
    }

    fn lend(&mut self, to: Route, parts: [&[u8]; 3], flags: Flags) -> Result<usize> {
        if self.free.is_empty() {
            self.reap();
        }
        let index = *self.free.last().ok_or(Errno::EAGAIN)?;
        // SAFETY: the slot is free.
        let len = unsafe { self.slots.fill(index, parts) };
        let (segment, descriptor) = self.slots.buffer(index, Some(len));
        let buffers = Buffers { segments: &[segment], descriptors: &[descriptor] };
        let plain = Message::new(buffers, PeerId(to.0), self.slots.context(index));
        // SAFETY: the slot is left alone until its completion, and outlives the endpoint.
        unsafe { self.endpoint.send(&Message { flags, ..plain }) }?;
        self.free.pop();
        Ok(index)
    }
}

impl Outlet for Sending {
    fn route(&mut self, address: &[u8]) -> Result<Route> {
        Ok(Route(self.addresses.insert(address, AvFlags::empty())?.0))
    }

    fn release(&mut self, route: Route) {
        if self.lent.iter().flatten().any(|(to, _)| *to == route) {
            self.retiring.push(route);
        } else if let Err(error) = self.addresses.remove(PeerId(route.0)) {
            self.mention(&error);
        }
    }

    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, more: bool) -> bool {
        let flags = if more { Flags::MORE } else { Flags::empty() };
        let sent = match self.queue {
            None => self.inject(PeerId(to.0), parts, flags),
            Some(_) => {
                self.lend(to, parts, flags).map(|slot| self.lent[slot] = Some((to, receipt)))
            }
        };
        sent.inspect_err(|error| self.mention(error)).is_ok()
    }

    fn entropy(&mut self) -> Result<[u8; 16]> {
        weft_auth::challenge()
    }
}
