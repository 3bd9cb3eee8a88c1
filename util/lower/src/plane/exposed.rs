//! The payloads of long messages, which peers may read.
//!
//! A window lets a peer read one payload, until it is revoked. Without one the peer gets the key of
//! a registration that lasts: the payload's region, or an entry of the provider's cache.

use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{Access, Caps, MemoryRegion, Registration, RemoteSegment, Segment, Window};
use weft_transport::{GRANT_LIMIT, LinkId, Local, Ticket};

use super::Registrar;
use super::region::LentWindow;
use super::wire::Grant;

/// What keeps a payload readable.
#[expect(dead_code, reason = "each is only there to be dropped")]
enum Opening {
    RegionWindow(LentWindow),
    Window(Window),
    Region,
    Registration(Arc<dyn MemoryRegion>),
}

/// How a peer reaches a payload.
struct Way {
    opening: Opening,
    key: u64,
    /// The registered range that the payload lies in.
    within: Segment,
}

/// One transport's offers.
pub struct Exposed {
    payloads: HashMap<Ticket, (LinkId, Segment, Opening)>,
    registrar: Arc<Registrar>,
}

impl Exposed {
    /// No payloads yet.
    pub fn new(registrar: Arc<Registrar>) -> Self {
        Self { payloads: HashMap::new(), registrar }
    }

    /// Whether [`revoke`](Self::revoke) always keeps the peer from the payload.
    pub fn can_revoke(&self) -> bool {
        let domain = self.registrar.domain();
        // Device memory may have no windows, and is too slow to register for each message.
        !self.registrar.is_device()
            || (domain.has_windows() && !domain.info().caps.contains(Caps::HMEM))
    }

    /// Carries out [`weft_transport::RemoteMemory::offer`].
    ///
    /// # Safety
    /// The memory stays readable until it is revoked, or this is dropped.
    pub unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        if !self.registrar.reaches(payload.placement) || !self.registrar.serves_reads() {
            return None;
        }
        // SAFETY: the caller keeps the memory until the opening is dropped.
        let Way { opening, key, within } =
            unsafe { self.by_window(&payload).or_else(|| self.by_registration(&payload)) }?;
        let whole = self.registrar.remote(within, key);
        if self.registrar.is_stale(whole) {
            return None;
        }
        let Segment { base, len } = payload.segment;
        let address = whole.address + base.addr().checked_sub(within.base.addr())? as u64;
        self.payloads.insert(ticket, (link, payload.segment, opening));
        Some(Grant::write(RemoteSegment { address, len, key }, Access::REMOTE_READ, grant))
    }

    /// # Safety
    /// The memory stays readable until the result is dropped.
    unsafe fn by_window(&self, payload: &Local<'_>) -> Option<Way> {
        if !payload.placement.is_host() || !self.registrar.domain().has_windows() {
            return None;
        }
        if let Some(region) = self.registrar.region_of(payload)
            && let Some(pinned) = region.pinned_for(Access::empty())
            && let Some(window) = pinned.while_open().window(payload.segment, Access::REMOTE_READ)
        {
            let (key, within) = (window.key(), region.memory().segment);
            return Some(Way { opening: Opening::RegionWindow(window), key, within });
        }
        // SAFETY: the caller's promise.
        let (registration, within) = unsafe { self.registrar.cached(payload, Access::SEND, true) }?;
        let window = registration.window(payload.segment, Access::REMOTE_READ).ok()?;
        Some(Way { key: window.key(), opening: Opening::Window(window), within })
    }

    /// # Safety
    /// The memory stays readable until the result is dropped.
    unsafe fn by_registration(&self, payload: &Local<'_>) -> Option<Way> {
        let (registrar, access) = (&self.registrar, Access::REMOTE_READ);
        let (registration, within) = if self.can_revoke() {
            let (segments, place) = ([payload.segment], payload.placement);
            let request = Registration::new(&segments, access).on_device(place.kind, place.device);
            // SAFETY: the caller's promise.
            (unsafe { registrar.domain().register_as(request) }.ok()?, payload.segment)
        } else if let Some(region) = registrar.region_of(payload)
            && let Some(pinned) = region.pinned_for(access)
        {
            let (key, within) = (pinned.remote.key, region.memory().segment);
            return Some(Way { opening: Opening::Region, key, within });
        } else {
            // SAFETY: the caller's promise.
            unsafe { registrar.cached(payload, access, false) }?
        };
        Some(Way { key: registration.key(), opening: Opening::Registration(registration), within })
    }

    /// Whether a payload is offered on a link by a key that only its region's closing takes back.
    pub fn lends_region_on(&self, link: LinkId) -> bool {
        self.payloads.values().any(|(other, _, it)| *other == link && matches!(it, Opening::Region))
    }

    /// Whether any payload is offered on a link.
    pub fn has_offer_on(&self, link: LinkId) -> bool {
        self.payloads.values().any(|(other, ..)| *other == link)
    }

    /// Withdraws a payload.
    pub fn revoke(&mut self, ticket: Ticket) {
        self.payloads.remove(&ticket);
    }

    /// Withdraws all that was offered on a link, and returns the payloads that stay readable until
    /// they are evicted from the provider's cache.
    pub fn revoke_link(&mut self, link: LinkId) -> Vec<Segment> {
        let offered = self.payloads.extract_if(|_, (other, ..)| *other == link);
        let cached = offered.filter(|(_, (.., it))| matches!(it, Opening::Registration(_)));
        cached.map(|(_, (_, payload, _))| payload).collect()
    }
}
