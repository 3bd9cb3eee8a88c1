//! Regions that peers may reach. Every access is checked here, and checked again for each piece
//! of a long one, so closing a region revokes it at once.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use slab::Slab;
use weft_api::{Access, Bind, Errno, RemoteSegment, Result, headroom};
use weft_domain::{CounterId, Resources};
use weft_transport::{GRANT_LIMIT, LinkId, Registered};

use crate::completion::{EndpointId, RemoteCounters};
use crate::limits::SEGMENTS;
use crate::memory::{RegionMemory, RegionRun, take};
use crate::wire::{Remote, Terms};

/// A link whose peer may hold a grant. The number may be another link's by now, which does no harm.
pub type Holder = (EndpointId, LinkId);

pub struct Region {
    memory: RegionMemory,
    /// The address that peers give for the first byte.
    base: u64,
    access: Access,
    single_use: bool,
    /// The one endpoint that serves it, if it is bound to one.
    endpoint: Option<EndpointId>,
    counters: RemoteCounters,
    /// What lets peers reach it directly.
    registered: Option<Arc<dyn Registered>>,
}

impl Region {
    pub fn new(memory: RegionMemory, base: u64, access: Access, single_use: bool) -> Self {
        let (endpoint, counters, registered) = Default::default();
        Self { memory, base, access, single_use, endpoint, counters, registered }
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

    #[inline(always)]
    fn allows(&self, rights: Access, endpoint: EndpointId) -> bool {
        self.access.contains(rights) && self.endpoint.is_none_or(|bound| bound == endpoint)
    }
}

#[derive(Default)]
pub struct Regions {
    by_key: HashMap<u64, usize>,
    /// Each with a number that no other region ever has.
    slots: Slab<(u64, Region)>,
    opened: u64,
    /// By key.
    holders: HashMap<u64, HashSet<Holder>>,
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
    slot: usize,
    serial: u64,
    offset: usize,
    len: usize,
}

impl Regions {
    pub fn has(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn open(&mut self, key: u64, region: Region) -> Result<()> {
        if self.has(key) {
            return Err(Errno::ENOKEY.because(format!("another region has the key {key:#x}")));
        }
        headroom::charge_doubling::<(u64, usize)>(self.by_key.len(), self.by_key.capacity())?;
        self.by_key.try_reserve(1).map_err(headroom::refused)?;
        headroom::charge_doubling::<(u64, Region)>(self.slots.len(), self.slots.capacity())?;
        self.opened += 1;
        self.by_key.insert(key, self.slots.insert((self.opened, region)));
        Ok(())
    }

    pub fn close(&mut self, key: u64) {
        if let Some(slot) = self.by_key.remove(&key) {
            self.slots.remove(slot);
        }
    }

    /// How many have ever been opened.
    pub fn opened(&self) -> u64 {
        self.opened
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Answers a peer that asks for direct access, if there is such a region. The grant is empty
    /// if that takes none.
    pub fn grant<'a>(
        &mut self,
        key: u64,
        holder: Holder,
        room: &'a mut [u8; GRANT_LIMIT],
    ) -> Option<(Terms, &'a [u8])> {
        let (_, region) = &self.slots[*self.by_key.get(&key)?];
        headroom::charge_doubling::<(u64, HashSet<Holder>)>(
            self.holders.len(),
            self.holders.capacity(),
        )
        .ok()?;
        self.holders.entry(key).or_default().insert(holder);
        let len = region.registered.as_ref().and_then(|registered| registered.grant(room));
        let terms =
            Terms { base: region.base, len: region.memory.len() as u64, rights: region.access };
        Some((terms, room.get(..len.unwrap_or(0)).unwrap_or_default()))
    }

    /// Takes out the links that are to be told that their grants for a key hold no more.
    pub fn take_holders(&mut self, key: u64) -> HashSet<Holder> {
        self.holders.remove(&key).unwrap_or_default()
    }

    /// The addresses that an access names, as far as they are in regions.
    pub fn addresses_of(&self, remote: &Remote) -> impl Iterator<Item = Range<usize>> {
        let memory = |segment: &RemoteSegment| {
            let (_, region) = &self.slots[*self.by_key.get(&segment.key)?];
            Some(
                region
                    .memory
                    .slice(segment.address.checked_sub(region.base)? as usize, segment.len),
            )
        };
        remote.segments[..remote.count].iter().filter_map(memory).flat_map(|it| it.addresses())
    }

    /// The addresses of all regions.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        self.slots.iter().flat_map(|(_, (_, region))| region.memory.addresses())
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut Region> {
        Some(&mut self.slots[*self.by_key.get(&key)?].1)
    }

    /// Shuts the regions of an endpoint that is closing, whose number will be used again.
    pub fn orphan(&mut self, endpoint: EndpointId) {
        for (_, (_, region)) in
            self.slots.iter_mut().filter(|(_, (_, region))| region.endpoint == Some(endpoint))
        {
            region.access = Access::empty();
        }
    }

    /// The memory and counters of an access that is allowed, and needs nothing but a copy.
    #[inline(always)]
    pub fn plain_run(
        &self,
        range: RemoteSegment,
        rights: Access,
        endpoint: EndpointId,
    ) -> Option<(RegionRun, RemoteCounters)> {
        let (_, region) = self.slots.get(*self.by_key.get(&range.key)?)?;
        let offset = range.address.checked_sub(region.base)? as usize;
        let memory = region.memory.run(offset, range.len)?;
        (region.allows(rights, endpoint) && !region.single_use).then_some((memory, region.counters))
    }

    /// Checks key, rights and bounds of every segment.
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
        for (part, segment) in span.parts.iter_mut().zip(&remote.segments[..remote.count]) {
            let slot = *self.by_key.get(&segment.key).ok_or(Errno::EKEYREJECTED)?;
            let (serial, region) = &self.slots[slot];
            let offset = segment.address.checked_sub(region.base).ok_or(Errno::EACCES)? as usize;
            if !region.allows(rights, endpoint)
                || offset.checked_add(segment.len).is_none_or(|end| end > region.memory.len())
            {
                return Err(Errno::EACCES);
            }
            single_use |= region.single_use;
            span.on_device |= !region.memory.is_host();
            *part = Part { slot, serial: *serial, offset, len: segment.len };
        }
        for part in span.parts().iter().filter(|_| single_use) {
            let region = &mut self.slots[part.slot].1;
            if region.single_use {
                region.access = Access::empty();
            }
        }
        Ok(span)
    }

    fn region(&self, part: &Part) -> Option<&Region> {
        self.slots
            .get(part.slot)
            .filter(|(serial, _)| *serial == part.serial)
            .map(|(_, region)| region)
    }

    /// The memory from `offset` of the span to the end of that segment; `None` if its region has
    /// closed, or at the span's end.
    #[inline]
    pub fn window(&self, span: &Span, mut offset: usize) -> Option<RegionMemory> {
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
        &self,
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
    pub fn windows(&self, span: &Span) -> impl Iterator<Item = RegionMemory> {
        span.parts()
            .iter()
            .filter_map(|part| Some(self.region(part)?.memory.slice(part.offset, part.len)))
    }

    /// Counts a finished access once for each region that it touched.
    #[inline]
    pub fn count(&self, span: &Span, resources: &mut Resources, wrote: bool) {
        for (index, part) in span.parts().iter().enumerate() {
            let same_region = |other: &&Part| other.slot == part.slot;
            if let Some(region) = self.region(part)
                && !span.parts[..index].iter().any(|other| same_region(&other))
            {
                let len = span.parts().iter().filter(same_region).map(|part| part.len).sum();
                region.counters.count(resources, wrote, len);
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
}
