//! Long payloads, which the receiver's device reads straight from the sender's memory.
//!
//! Reads have a queue pair of their own. Closing it is the only way to stop one, which has to
//! happen when its link closes; the engine then has every interrupted payload streamed.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{
    Access, Buffers, Context, Errno, Flags, Info, MemoryRegion, PeerId, Placement, RemoteSegment,
    Result, Rma, Segment,
};
use weft_lower::{BareEndpoint, Completed};
use weft_reliable::DatagramEndpoint;
use weft_transport::{LinkId, Sink, Ticket};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const GRANT_VERSION: u8 = 1;

/// The most reads that the device has at once, and the most bytes in each. Together they bound
/// what one endpoint draws into its link.
const OUTSTANDING: usize = 16;
const PIECE: usize = 1 << 20;

/// What lets the peer read a payload.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    version: u8,
    address: U64,
    len: U64,
    key: U32,
}

impl Grant {
    /// The start of a payload, if the grant is well formed and covers that many bytes.
    pub fn covering(bytes: &[u8], len: usize) -> Option<RemoteSegment> {
        let grant =
            Self::read_from_bytes(bytes).ok().filter(|grant| grant.version == GRANT_VERSION)?;
        let address = grant.address.get();
        let fits =
            len > 0 && len as u64 <= grant.len.get() && address.checked_add(len as u64).is_some();
        fits.then(|| RemoteSegment { address, len, key: grant.key.get().into() })
    }
}

struct Exposed {
    link: LinkId,
    payload: Segment,
    _region: Arc<dyn MemoryRegion>,
}

struct Fetch {
    link: LinkId,
    ticket: Ticket,
    peer: PeerId,
    into: Segment,
    from: RemoteSegment,
    region: Arc<dyn MemoryRegion>,
    posted: usize,
    outstanding: usize,
    outcome: Result<()>,
}

pub struct Reads {
    /// First, so that the device stops before the regions go.
    reader: Option<BareEndpoint>,
    info: Info,
    piece: usize,
    exposed: HashMap<Ticket, Exposed>,
    /// By their context, which is never used again, so that a late completion finds nothing.
    fetches: HashMap<usize, Fetch>,
    /// Those that have pieces left to post.
    waiting: VecDeque<usize>,
    last_context: usize,
    outstanding: usize,
}

/// # Safety
/// The memory must stay valid for the access until the region is dropped.
unsafe fn register(
    below: &DatagramEndpoint,
    memory: (Segment, Placement),
    access: Access,
) -> Option<Arc<dyn MemoryRegion>> {
    // SAFETY: the caller's promise.
    let region = unsafe { below.domain().register(memory, access) };
    region.inspect_err(|error| tracing::debug!("a payload is streamed: {error}")).ok()
}

impl Reads {
    /// `datagrams` is the adapter's offer, and `longest` its longest read.
    pub fn new(mut datagrams: Info, longest: usize) -> Self {
        (datagrams.tx.size, datagrams.rx.size) = (OUTSTANDING, 1);
        Self {
            reader: None,
            info: datagrams,
            piece: longest.min(PIECE),
            exposed: HashMap::new(),
            fetches: HashMap::new(),
            waiting: VecDeque::new(),
            last_context: 0,
            outstanding: 0,
        }
    }

    /// # Safety
    /// The payload stays readable until it is revoked.
    pub unsafe fn expose(
        &mut self,
        below: &DatagramEndpoint,
        link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let (region, payload) =
            (unsafe { register(below, payload, Access::REMOTE_READ) }?, payload.0);
        let (address, len) = ((payload.base.addr() as u64).into(), (payload.len as u64).into());
        Grant { version: GRANT_VERSION, address, len, key: (region.key() as u32).into() }
            .write_to_prefix(grant)
            .ok()?;
        self.exposed.insert(ticket, Exposed { link, payload, _region: region });
        Some(size_of::<Grant>())
    }

    pub fn revoke(&mut self, ticket: Ticket) {
        self.exposed.remove(&ticket);
    }

    /// # Safety
    /// The memory stays writable until the fetch is reported.
    pub unsafe fn fetch(
        &mut self,
        below: &DatagramEndpoint,
        (link, peer): (LinkId, PeerId),
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> Option<()> {
        let from = Grant::covering(grant, into.0.len)?;
        // SAFETY: the caller's promise.
        let region = unsafe { register(below, into, Access::READ) }?;
        if self.reader.is_none() {
            let reader = below.sibling(&self.info);
            self.reader = Some(
                reader
                    .inspect_err(|error| tracing::debug!("a payload is streamed: {error}"))
                    .ok()?,
            );
        }
        self.last_context += 1;
        let fetch = Fetch {
            link,
            ticket,
            peer,
            into: into.0,
            from,
            region,
            posted: 0,
            outstanding: 0,
            outcome: Ok(()),
        };
        self.fetches.insert(self.last_context, fetch);
        self.waiting.push_back(self.last_context);
        self.post();
        Some(())
    }

    /// Whether a fetch has failed without the device, which no completion will announce.
    pub fn has_news(&self) -> bool {
        self.waiting.front().is_some_and(|context| self.fetches[context].outcome.is_err())
    }

    fn post(&mut self) {
        while self.outstanding < OUTSTANDING
            && let (Some(reader), Some(&context)) = (&self.reader, self.waiting.front())
            && let Some(fetch) =
                self.fetches.get_mut(&context).filter(|fetch| fetch.outcome.is_ok())
        {
            let len = self.piece.min(fetch.into.len - fetch.posted);
            let segments = [Segment { base: fetch.into.base.wrapping_add(fetch.posted), len }];
            let buffers =
                Buffers { segments: &segments, descriptors: &[fetch.region.descriptor()] };
            let remote = [RemoteSegment {
                address: fetch.from.address + fetch.posted as u64,
                len,
                ..fetch.from
            }];
            let rma = Rma {
                buffers,
                peer: fetch.peer,
                remote: &remote,
                data: 0,
                context: Context(context),
                flags: Flags::empty(),
            };
            // SAFETY: the fetch is reported only once its reads have completed or the reader is closed.
            match unsafe { reader.read(&rma) } {
                // The queue has room again when its oldest read ends, which may be the last to.
                Err(error) if error.errno() == Errno::EAGAIN => return,
                Err(error) => fetch.outcome = Err(error),
                Ok(()) => {
                    (fetch.posted, fetch.outstanding) = (fetch.posted + len, fetch.outstanding + 1);
                    self.outstanding += 1;
                    if fetch.posted == fetch.into.len {
                        self.waiting.pop_front();
                    }
                }
            }
        }
    }

    /// Takes in the reads that have completed, reports the fetches that have, and posts more.
    pub fn advance(&mut self, completions: impl Iterator<Item = Completed>, sink: &mut dyn Sink) {
        for completed in completions {
            let Context(context) = completed.context();
            let Some(fetch) = self.fetches.get_mut(&context) else { continue };
            (fetch.outstanding, self.outstanding) = (fetch.outstanding - 1, self.outstanding - 1);
            if let Err(error) = completed.report().outcome() {
                fetch.outcome = Err(error);
            }
            self.report_if_over(context, sink);
        }
        self.post();
        while self.has_news()
            && let Some(context) = self.waiting.pop_front()
        {
            self.report_if_over(context, sink);
            self.post();
        }
    }

    fn report_if_over(&mut self, context: usize, sink: &mut dyn Sink) {
        let fetch = &self.fetches[&context];
        if fetch.outstanding == 0
            && (fetch.posted == fetch.into.len || fetch.outcome.is_err())
            && let Some(Fetch { link, ticket, outcome, .. }) = self.fetches.remove(&context)
        {
            // Only the oldest can have been started.
            self.waiting.pop_front_if(|oldest| *oldest == context);
            sink.fetched(link, ticket, outcome);
        }
    }

    /// Ends all access to memory on behalf of a link that has closed, in both directions.
    pub fn abandon(&mut self, link: LinkId, sink: &mut dyn Sink) {
        let exposed = self.exposed.extract_if(|_, exposed| exposed.link == link);
        let payloads: Vec<_> = exposed.map(|(_, exposed)| exposed.payload).collect();
        // The peer may be alive and still reading, and must not get what the buffer holds next.
        payloads.iter().for_each(|payload| weft_memory::evict(payload.base.addr(), payload.len));
        if self.fetches.values().any(|fetch| fetch.link == link) {
            (self.reader, self.outstanding) = (None, 0);
            self.waiting.clear();
            for (_, fetch) in self.fetches.drain() {
                sink.fetched(
                    fetch.link,
                    fetch.ticket,
                    Err(Errno::ECANCELED.because("a link closed during the read")),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_grant_that_covers_the_buffer_is_followed() {
        let grant = |version, address: u64| Grant {
            version,
            address: address.into(),
            len: 100.into(),
            key: 7.into(),
        };
        let good = grant(GRANT_VERSION, 4096);
        assert_eq!(
            Grant::covering(good.as_bytes(), 60),
            Some(RemoteSegment { address: 4096, len: 60, key: 7 })
        );
        assert_eq!(Grant::covering(good.as_bytes(), 101), None);
        assert_eq!(Grant::covering(&good.as_bytes()[1..], 60), None);
        assert_eq!(Grant::covering(grant(2, 4096).as_bytes(), 60), None);
        assert_eq!(Grant::covering(grant(GRANT_VERSION, u64::MAX).as_bytes(), 60), None);
    }
}
