//! A provider whose writes go wrong on request.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use weft_api::*;

#[derive(Default)]
pub struct Faults {
    /// The endpoint of the next write refuses that and all later ones.
    pub stops: AtomicBool,
    /// Writes are taken, and end only with their endpoint.
    pub swallows: AtomicBool,
    /// How many of those the open endpoints have.
    pub swallowed: AtomicUsize,
    /// The next write times out.
    pub loses_answers: AtomicBool,
}

pub struct Faulty<T: ?Sized>(pub Arc<T>, pub Arc<Faults>);

impl Fabric for Faulty<dyn Fabric> {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(Faulty(unsafe { self.0.clone().domain(info) }?, self.1.clone())))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        self.0.clone().event_queue(attr)
    }
}

impl Domain for Faulty<dyn Domain> {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let (inner, faults) = (self.0.clone().endpoint(info, token)?, self.1.clone());
        let (has_stopped, swallowed, queue) = Default::default();
        Ok(Arc::new(FaultyEndpoint { inner, faults, has_stopped, swallowed, queue }))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        let inner = self.0.clone().completion_queue(attr)?;
        Ok(Arc::new(FaultyQueue { inner, timed_out: Mutex::default() }))
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.0.clone().address_vector(attr)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the caller's promise.
        unsafe { self.0.clone().register(request) }
    }
}

struct FaultyQueue {
    inner: Arc<dyn CompletionQueue>,
    timed_out: Mutex<Option<Context>>,
}

impl Waitable for FaultyQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.inner.try_wait()
    }
}

impl CompletionQueue for FaultyQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        match *self.timed_out.lock().unwrap() {
            Some(_) => Err(Errno::EAVAIL.into()),
            None => self.inner.read(entries, sources),
        }
    }

    fn read_failure(&self) -> Option<Failure> {
        let failure = |context| {
            Failure::new(
                Completion { context, ..Default::default() },
                Error::from(Errno::ETIMEDOUT),
            )
        };
        self.timed_out.lock().unwrap().take().map(failure).or_else(|| self.inner.read_failure())
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        self.inner.wait(threshold, timeout)
    }

    fn signal(&self) -> Result<()> {
        self.inner.signal()
    }
}

struct FaultyEndpoint {
    inner: Arc<dyn Endpoint>,
    faults: Arc<Faults>,
    has_stopped: AtomicBool,
    swallowed: AtomicUsize,
    queue: OnceLock<Arc<FaultyQueue>>,
}

impl Endpoint for FaultyEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let Resource::CompletionQueue(queue) = resource else {
            return self.inner.bind(resource, flags);
        };
        let queue = self.queue.get_or_init(|| downcast(queue).unwrap());
        self.inner.bind(Resource::CompletionQueue(queue.inner.clone()), flags)
    }

    fn enable(&self) -> Result<()> {
        self.inner.enable()
    }

    fn address(&self) -> Result<Address> {
        self.inner.address()
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.inner.cancel(context)
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.send(message) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.recv(message) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        self.has_stopped.fetch_or(self.faults.stops.swap(false, SeqCst), SeqCst);
        if self.has_stopped.load(SeqCst) {
            return Err(Errno::EOPBADSTATE.into());
        } else if self.faults.swallows.load(SeqCst) {
            self.swallowed.fetch_add(1, SeqCst);
            self.faults.swallowed.fetch_add(1, SeqCst);
            return Ok(());
        } else if self.faults.loses_answers.swap(false, SeqCst) {
            *self.queue.get().unwrap().timed_out.lock().unwrap() = Some(rma.context);
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.write(rma) }
    }
}

impl Drop for FaultyEndpoint {
    fn drop(&mut self) {
        self.faults.swallowed.fetch_sub(*self.swallowed.get_mut(), SeqCst);
    }
}
