//! Regions that peers may reach. Every access is checked here, and checked again for each piece
//! of a long one, so closing a region revokes it at once.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use hashbrown::HashMap;
use weft_api::{Access, Bind, Errno, RemoteSegment, Result, headroom};
use weft_domain::{CounterId, Resources};
use weft_transport::{GRANT_LIMIT, Lease, LinkId, Registered};

use crate::completion::{EndpointId, RemoteCounters};
use crate::limits::SEGMENTS;
use crate::memory::{RegionMemory, RegionRun, View, take};
use crate::wire::{Remote, Terms};

/// A link whose peer may hold a grant. The number may be another link's by now, which does no harm.
pub type Holder = (EndpointId, LinkId);

#[derive(Clone)]
pub struct Region {
    /// No other region ever has it.
    serial: u64,
    memory: RegionMemory,
    /// The address that peers give for the first byte.
    base: u64,
    access: Access,
    /// Under `FI_MR_SINGLE_USE`, whether it has had its access.
    is_spent: Option<Arc<AtomicBool>>,
    /// The one endpoint that serves it, if it is bound to one.
    endpoint: Option<EndpointId>,
    counters: RemoteCounters,
    /// What lets peers reach it directly.
    registered: Option<Arc<dyn Registered>>,
}

impl Region {
    pub fn new(memory: RegionMemory, base: u64, access: Access, single_use: bool) -> Self {
        let (endpoint, counters, registered) = Default::default();
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let (serial, is_spent) = (OPENED.fetch_add(1, Relaxed), single_use.then(Arc::default));
        Self { serial, memory, base, access, is_spent, endpoint, counters, registered }
    }

    /// Lets peers have grants of this registration from now on, or none.
    pub fn set_registered(&mut self, registered: Option<Arc<dyn Registered>>) {
        self.registered = registered;
    }

    pub fn bind_endpoint(&mut self, endpoint: EndpointId) {
        self.endpoint = Some(endpoint);
    }

    pub fn bind_counter(&mut self, counter: CounterId, flags: Bind) {
        let RemoteCounters { read, write } = &mut self.counters;
        for (flag, slot) in [(Bind::REMOTE_READ, read), (Bind::REMOTE_WRITE, write)] {
            if flags.contains(flag) {
                *slot = Some(counter);
            }
        }
    }

    /// `counts` says whether the endpoint's worker has the counters of regions.
    #[inline(always)]
    fn allows(&self, rights: Access, endpoint: EndpointId, counts: bool) -> bool {
        self.access.contains(rights)
            && self.endpoint.is_none_or(|bound| bound == endpoint)
            && (counts || self.counters.read.or(self.counters.write).is_none())
    }
}

/// The domain's regions, as one worker sees them.
pub struct Regions {
    by_key: View<Region>,
    /// By key.
    holders: HashMap<u64, HashMap<Holder, Lease>>,
    /// Whether this is the worker that the counters of regions are in.
    counts: bool,
}

/// A checked access.
#[derive(Clone, Copy)]
pub struct Span {
    parts: [Part; SEGMENTS],
    count: usize,
    on_device: bool,
}

#[derive(Clone, Copy, Default)]
struct Part {
    key: u64,
    serial: u64,
    offset: usize,
    len: usize,
}

impl Regions {
    pub fn new(by_key: View<Region>) -> Self {
        Self { by_key, holders: HashMap::new(), counts: false }
    }

    /// Takes over what another worker's endpoints have granted.
    pub fn absorb(&mut self, other: Self) {
        for (key, holders) in other.holders {
            self.holders.entry(key).or_default().extend(holders);
        }
        self.counts |= other.counts;
    }

    pub fn start_counting(&mut self) {
        self.counts = true;
    }

    /// How many have ever been opened.
    pub fn opened(&self) -> u64 {
        self.by_key.directory().added()
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.directory().is_empty()
    }

    /// Answers a peer that asks for direct access, if there is such a region. The grant is empty
    /// if that takes none.
    pub fn grant<'a>(
        &mut self,
        key: u64,
        holder: Holder,
        room: &'a mut [u8; GRANT_LIMIT],
    ) -> Option<(Terms, &'a [u8])> {
        let region = self.by_key.trim().get(key)?;
        headroom::charge_doubling::<(u64, HashMap<Holder, Lease>)>(
            self.holders.len(),
            self.holders.capacity(),
        )
        .ok()?;
        let lease = self.holders.entry(key).or_default().entry(holder).or_default();
        let len = region.registered.as_ref().and_then(|registered| registered.grant(room, lease));
        let terms =
            Terms { base: region.base, len: region.memory.len() as u64, rights: region.access };
        Some((terms, room.get(..len.unwrap_or(0)).unwrap_or_default()))
    }

    /// A region has closed or changed. Gives the links whose grants for it hold no more.
    pub fn forget(&mut self, key: u64) -> HashMap<Holder, Lease> {
        self.by_key.forget(key);
        self.holders.remove(&key).unwrap_or_default()
    }

    pub fn forget_endpoint(&mut self, endpoint: EndpointId) {
        self.holders.retain(|_, holders| {
            holders.retain(|holder, _| holder.0 != endpoint);
            !holders.is_empty()
        });
    }

    /// The addresses that an access names, as far as they are in regions.
    pub fn addresses_of(&mut self, remote: &Remote) -> impl Iterator<Item = Range<usize>> {
        let memory = |segment: &RemoteSegment| {
            let region = self.by_key.trim().get(segment.key)?;
            let offset = segment.address.checked_sub(region.base)?;
            Some(region.memory.slice(offset as usize, segment.len))
        };
        remote.segments[..remote.count].iter().filter_map(memory).flat_map(|it| it.addresses())
    }

    /// Whether any range of any region passes the test.
    pub fn any_address(&self, test: impl Fn(Range<usize>) -> bool) -> bool {
        self.by_key.directory().any(|region| region.memory.addresses().any(&test))
    }

    /// The memory and counters of an access that is allowed, and needs nothing but a copy.
    #[inline(always)]
    pub fn plain_run(
        &mut self,
        range: RemoteSegment,
        rights: Access,
        endpoint: EndpointId,
    ) -> Option<(RegionRun, RemoteCounters)> {
        let region = self.by_key.trim().get(range.key)?;
        let offset = range.address.checked_sub(region.base)? as usize;
        let memory = region.memory.run(offset, range.len)?;
        let is_plain = region.allows(rights, endpoint, self.counts) && region.is_spent.is_none();
        is_plain.then_some((memory, region.counters))
    }

    /// Checks key, rights and bounds of every segment. The regions stay open for the rest of the call.
    #[inline]
    pub fn check(
        &mut self,
        remote: &Remote,
        rights: Access,
        endpoint: EndpointId,
    ) -> Result<Span, Errno> {
        let mut span =
            Span { parts: [Part::default(); SEGMENTS], count: remote.count, on_device: false };
        let mut single_use = false;
        self.by_key.trim();
        for (part, segment) in span.parts.iter_mut().zip(&remote.segments[..remote.count]) {
            let region = self.by_key.get(segment.key).ok_or(Errno::EKEYREJECTED)?;
            let offset = segment.address.checked_sub(region.base).ok_or(Errno::EACCES)? as usize;
            if !region.allows(rights, endpoint, self.counts)
                || region.is_spent.as_ref().is_some_and(|is_spent| is_spent.load(Relaxed))
                || offset.checked_add(segment.len).is_none_or(|end| end > region.memory.len())
            {
                return Err(Errno::EACCES);
            }
            single_use |= region.is_spent.is_some();
            span.on_device |= !region.memory.is_host();
            *part = Part { key: segment.key, serial: region.serial, offset, len: segment.len };
        }
        for part in span.regions().filter(|_| single_use) {
            // Another worker may be serving an access to it right now.
            let is_spent = self.region(part).and_then(|region| region.is_spent.as_ref());
            if is_spent.is_some_and(|is_spent| is_spent.swap(true, Relaxed)) {
                return Err(Errno::EACCES);
            }
        }
        Ok(span)
    }

    fn region(&mut self, part: &Part) -> Option<&Region> {
        self.by_key.get(part.key).filter(|region| region.serial == part.serial)
    }

    /// The memory from `offset` of the span to the end of that segment; `None` if its region has
    /// closed, or at the span's end.
    #[inline]
    pub fn window(&mut self, span: &Span, mut offset: usize) -> Option<RegionMemory> {
        for part in span.parts() {
            if offset < part.len {
                return Some(
                    self.region(part)?.memory.slice(part.offset + offset, part.len - offset),
                );
            }
            offset -= part.len;
        }
        None
    }

    /// Has `write` copy bytes to `offset` of the span. Returns false if a region has closed.
    #[inline]
    pub fn write(
        &mut self,
        span: &Span,
        mut offset: usize,
        mut bytes: &[u8],
        mut write: impl FnMut(&RegionMemory, &[u8]),
    ) -> bool {
        while !bytes.is_empty() {
            let Some(window) = self.window(span, offset) else { return false };
            let piece = take(&mut bytes, window.len());
            write(&window, piece);
            offset += piece.len();
        }
        true
    }

    /// The memory of each segment whose region is still open.
    pub fn windows(&mut self, span: &Span) -> impl Iterator<Item = RegionMemory> {
        span.parts()
            .iter()
            .filter_map(|part| Some(self.region(part)?.memory.slice(part.offset, part.len)))
    }

    /// Counts a finished access once for each region that it touched.
    #[inline]
    pub fn count(&mut self, span: &Span, resources: &mut Resources, wrote: bool) {
        // Without the counters it has let no counted access begin.
        for part in span.regions().take(if self.counts { SEGMENTS } else { 0 }) {
            if let Some(region) = self.region(part) {
                let own = span.parts().iter().filter(|other| other.key == part.key);
                region.counters.count(resources, wrote, own.map(|part| part.len).sum());
            }
        }
    }
}

impl Span {
    pub fn is_on_device(&self) -> bool {
        self.on_device
    }

    fn parts(&self) -> &[Part] {
        &self.parts[..self.count]
    }

    /// The first part in each region.
    fn regions(&self) -> impl Iterator<Item = &Part> {
        let is_first =
            |&(at, part): &(usize, &Part)| self.parts[..at].iter().all(|it| it.key != part.key);
        self.parts().iter().enumerate().filter(is_first).map(|(_, part)| part)
    }
}
