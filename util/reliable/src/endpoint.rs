//! A provider's `FI_EP_DGRAM` endpoint as a source of datagrams.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::layer_options::{NEVER_FRAGMENT, REPORT_UNREACHABLE, WAKE_ON_ARRIVAL};
use weft_api::{
    Address, AvAttr, AvType, Endpoint, EndpointOption, Errno, Fabric, Info, Progress, Result,
    Threading, Token,
};
use weft_lower::{
    Bindings, Completed, Layout, LowerDomain, LowerEndpoint, LowerQueue, ReceiveSlots,
};

use crate::bad_news::BadNews;
use crate::outlet::{BATCH, EndpointOutlet, Fate};
use crate::protocol::{Delivery, Outlet, Route, may_need_source};
use crate::sleep_set::SleepSet;
use crate::transport::{Arrival, Datagrams};

/// The memory for slots in each direction, where a datagram that finds none is dropped.
const SLOT_MEMORY: usize = 2 << 20;

/// The memory for receive slots, where the provider has a buffer of its own. It stays in cache.
const BUFFERED_SLOT_MEMORY: usize = 256 << 10;

/// Polls without a sleep after which the queues are no longer watched. Together they take far
/// longer than the system calls that end a watch and begin the next.
const POLLS_WHILE_WATCHED: u32 = 1024;

/// How long a closing endpoint waits for its device.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// One endpoint of the provider below.
pub struct DatagramEndpoint {
    receives: ReceiveSlots,
    outlet: EndpointOutlet,
    receive_queue: LowerQueue,
    _domain: Arc<LowerDomain>,
    longest: usize,
    capacity: usize,
    delivery: Delivery,
    bad_news: BadNews,
    sleep_set: SleepSet,
    /// How many more polls the queues stay in that set. Being watched slows every datagram.
    watched_for: u32,
    /// Whether the provider was told that nobody sleeps.
    is_muted: bool,
}

impl DatagramEndpoint {
    /// Opens an endpoint from one of the fabric's `FI_EP_DGRAM` offers, in a domain of its own.
    pub fn open(fabric: Arc<dyn Fabric>, info: &Info) -> Result<Self> {
        let mut info = info.clone();
        (info.domain.threading, info.domain.progress) = (Threading::DOMAIN, Progress::MANUAL);
        // SAFETY: its objects stay with `self`, whose calls never overlap.
        let domain = Arc::new(unsafe { LowerDomain::open(fabric, info) }?);
        Self::open_in(&domain, domain.info(), Delivery::Lossy)
    }

    /// The same in a domain that it may share. On a reliable device each receive has a slot, and
    /// half of the sends have.
    pub fn open_in(domain: &Arc<LowerDomain>, info: &Info, delivery: Delivery) -> Result<Self> {
        let longest = info.endpoint.max_msg_size;
        let injects = delivery == Delivery::Lossy
            && info.tx.inject_size >= longest
            && info.tx.iov_limit >= 3
            && domain.prefix() == 0
            && !domain.needs_registration();

        let receive_queue = domain.queue(info.rx.size + if injects { info.tx.size } else { 0 })?;
        let send_queue = (!injects).then(|| domain.queue(info.tx.size)).transpose()?;
        let addresses = domain.address_vector(&AvAttr::new(AvType::TABLE))?;
        let bindings = Bindings {
            addresses: Some(&addresses),
            events: None,
            transmits: send_queue.as_ref().unwrap_or(&receive_queue),
            receives: Some(&receive_queue),
        };
        let endpoint = domain.endpoint(info, Token::default(), bindings)?;

        let slots_in = |memory: usize, limit: usize| (memory / longest.max(1)).max(4).min(limit);
        let buffer = endpoint.option(EndpointOption::RECV_BUF_SIZE).ok();
        let memory = if buffer.is_some() { BUFFERED_SLOT_MEMORY } else { SLOT_MEMORY };
        let (receives, sends) = match delivery {
            Delivery::Lossy if injects => (slots_in(memory, info.rx.size), 0),
            Delivery::Lossy => {
                (slots_in(memory, info.rx.size), slots_in(SLOT_MEMORY, info.tx.size))
            }
            Delivery::Unordered => (info.rx.size, info.tx.size.div_ceil(2)),
        };
        let layout = Layout { receives, sends, capacity: longest };
        let LowerEndpoint { mut receives, transmits } = endpoint.with_slots(domain, layout, 0)?;
        receives.post(drop)?;

        let outlet = EndpointOutlet::new(transmits, layout.sends, addresses, send_queue);
        // Without this a killed peer is only given up later.
        if let Err(error) = outlet.switch(REPORT_UNREACHABLE, true) {
            tracing::info!("the datagram provider cannot report closed ports: {error}");
        }
        // Without this the search for the path's size may settle on one that needs fragments.
        if let Err(error) = outlet.switch(NEVER_FRAGMENT, true) {
            tracing::info!("the datagram provider may fragment: {error}");
        }
        Ok(Self {
            receives,
            outlet,
            receive_queue,
            _domain: domain.clone(),
            longest,
            capacity: buffer.unwrap_or(layout.receives * longest),
            delivery,
            bad_news: BadNews::default(),
            sleep_set: SleepSet::new()?,
            watched_for: 0,
            is_muted: false,
        })
    }

    /// The longest datagram.
    pub fn longest(&self) -> usize {
        self.longest
    }

    /// The address at which peers reach it.
    pub fn address(&self) -> Result<Address> {
        self.outlet.endpoint()?.address()
    }

    /// The endpoint itself, for reads and writes. Its peer numbers are those in a
    /// [`Route`](crate::Route), and it is closed when this is dropped.
    #[inline]
    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.outlet.endpoint()
    }

    /// The next of those reads and writes that has ended.
    #[inline]
    pub fn take_rma_completion(&mut self) -> Option<Completed> {
        self.outlet.take_rma_completion()
    }

    /// How many bytes can arrive at once without any being dropped.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn queues(&self) -> impl Iterator<Item = &LowerQueue> {
        [&self.receive_queue].into_iter().chain(self.outlet.queue())
    }

    fn watch(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_muted) {
            self.outlet.switch(WAKE_ON_ARRIVAL, true).inspect_err(|_| self.is_muted = true)?;
        }
        self.queues().try_for_each(|queue| self.sleep_set.add(queue.descriptor()?))
    }

    #[cold]
    fn unwatch(&mut self) {
        self.queues().flat_map(LowerQueue::descriptor).for_each(|fd| self.sleep_set.remove(fd));
        self.is_muted = self.outlet.switch(WAKE_ON_ARRIVAL, false).is_ok();
    }
}

impl Drop for DatagramEndpoint {
    /// A device drops what it has yet to send, which is the resets that tell the peers.
    fn drop(&mut self) {
        let deadline = Instant::now() + LAST_WORDS;
        while self.delivery == Delivery::Unordered
            && !self.outlet.is_idle()
            && Instant::now() < deadline
        {
            self.outlet.reap();
            std::thread::sleep(LAST_WORDS / 1000);
        }
    }
}

impl Datagrams for DatagramEndpoint {
    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut self.outlet
    }

    fn poll(&mut self, mut each: impl FnMut(&mut dyn Outlet, Arrival<'_>)) -> bool {
        if self.watched_for == 1 {
            self.unwatch();
        }
        self.watched_for = self.watched_for.saturating_sub(1);
        let Self { receives, outlet, receive_queue, delivery, bad_news, .. } = self;
        outlet.reap();
        let mut is_busy = false;
        while let Some((receipt, fate)) = outlet.take_ended() {
            is_busy = true;
            match fate {
                Fate::Delivered => each(outlet, Arrival::Delivered(receipt)),
                Fate::Bounced => each(outlet, Arrival::Bounced(receipt)),
                Fate::Failed(cause) => bad_news.hold_failure(receipt, cause),
            }
        }
        let count = receive_queue.read_with_sources::<BATCH>(|completed| {
            let written = completed.written();
            let (slot, report) = match receives.complete(completed) {
                Ok(received) => received,
                Err(other) if bad_news.hold_quote(other.report()) => return,
                Err(other) => return outlet.complete(other),
            };
            if let Some((len, data)) = written {
                report
                    .source()
                    .into_iter()
                    .for_each(|from| each(outlet, Arrival::Written(Route(from.0), len, data)));
                return receives.recycle(slot);
            } else if *delivery == Delivery::Unordered && report.failure().is_none() {
                return receives.consume(slot, |slot| each(outlet, Arrival::InSlot(slot)));
            }
            let bytes = receives.received(slot).unwrap_or_default();
            match report.failure() {
                None => {
                    let source = report.source().filter(|_| may_need_source(bytes));
                    let source = source.and_then(|peer| outlet.addresses().lookup(peer).ok());
                    each(outlet, Arrival::Datagram(bytes, source.as_deref()));
                }
                // Under `FI_SOURCE_ERR` this is how a stranger's datagram arrives, with its address.
                Some(failure) if failure.error.errno() == Errno::EADDRNOTAVAIL => {
                    each(outlet, Arrival::Datagram(bytes, Some(&failure.data)));
                }
                Some(_) => {}
            }
            receives.recycle(slot);
        });
        if let Err(error) = receives.post(drop) {
            outlet.log(&error);
        }
        bad_news.release(count == 0, |news| each(outlet, news));
        count > 0 || is_busy
    }

    fn arm(&mut self, at_most: Option<Duration>) -> bool {
        let is_watched = self.watched_for > 0
            || self.watch().inspect_err(|error| self.outlet.log(error)).is_ok();
        self.watched_for = if is_watched { POLLS_WHILE_WATCHED } else { 0 };
        // Out of descriptors, a sleeper looks again every millisecond.
        let at_most = if is_watched { at_most } else { Some(Duration::from_millis(1)) };
        self.sleep_set.set_alarm(at_most).is_ok()
            && !self.outlet.has_news()
            && self.bad_news.is_empty()
            && (!is_watched || self.queues().all(LowerQueue::arm))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sleep_set.as_fd()
    }
}
