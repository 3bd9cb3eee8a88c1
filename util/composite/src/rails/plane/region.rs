//! An application's region, as each rail has registered it. Transfers only borrow those
//! registrations, so that dropping the region always ends the peers' access.
//!
//! Endpoints in several threads use one region, so a transfer writes nothing of it. It starts with the
//! engine's reference. Only a stripe that is posted later takes a lock, through its link's `Handles`.

use std::any::Any;
use std::sync::{Arc, PoisonError, RwLock};

use weft_api::{Placement, Segment};
use weft_transport::{GRANT_LIMIT, Lease, Local, Registered};

use super::grant::{Joiner, Part};

/// How many regions a link keeps a handle on.
const RECENT: usize = 8;

/// By rail.
type Registrations = Arc<[Option<Box<dyn Registered>>]>;
/// It holds nothing once the region is dropped.
type Shared = Arc<RwLock<Option<Registrations>>>;

pub struct Region {
    registrations: Registrations,
    shared: Shared,
}

impl Region {
    /// `None` if no rail has registered it.
    pub fn new(registrations: Registrations) -> Option<Self> {
        let has_any = registrations.iter().any(Option::is_some);
        has_any
            .then(|| Self { shared: Arc::new(Some(registrations.clone()).into()), registrations })
    }

    fn of(local: Local<'_>) -> Option<&Self> {
        (local.region? as &dyn Any).downcast_ref()
    }
}

#[deny(clippy::missing_trait_methods)]
impl Registered for Region {
    fn serves_local_transfers(&self) -> bool {
        self.registrations.iter().flatten().any(|it| it.serves_local_transfers())
    }

    /// A key has room for one rail's, so it leads along the main one.
    fn key(&self) -> Option<u64> {
        self.registrations.first()?.as_ref()?.key()
    }

    fn publish(&self, key: u64, base: u64) {
        self.registrations.iter().flatten().for_each(|it| it.publish(key, base));
    }

    fn grant(&self, grant: &mut [u8; GRANT_LIMIT], lease: &Lease) -> Option<usize> {
        let mut joiner = Joiner::new(grant, 0)?;
        for (rail, registered) in self.registrations.iter().enumerate() {
            if let Some(part) = Part::new(0, |room| registered.as_ref()?.grant(room, lease)) {
                joiner.push(rail, part);
            }
        }
        joiner.finish()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Our own reference is the last, so transfers need not wait for the system calls.
        *self.shared.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// A rail's part of some memory: the `len` bytes from `offset`, or those of them that there are.
pub fn part_of(whole: Local<'_>, rail: usize, range: (usize, usize)) -> Local<'_> {
    let registrations = Region::of(whole).map(|region| &region.registrations);
    part((whole.segment, whole.placement), registrations, rail, range)
}

fn part(
    (whole, placement): (Segment, Placement),
    registrations: Option<&Registrations>,
    rail: usize,
    (offset, len): (usize, usize),
) -> Local<'_> {
    assert!(offset < whole.len);
    let segment =
        Segment { base: whole.base.wrapping_add(offset), len: len.min(whole.len - offset) };
    let region = registrations.and_then(|all| all.get(rail)?.as_deref());
    Local { segment, placement, region: region.filter(|it| it.serves_local_transfers()) }
}

/// One link's references to the regions that it has used lately, each with a count of its own.
#[derive(Default)]
pub struct Handles(Vec<Arc<Shared>>);

impl Handles {
    pub fn keep(&mut self, local: Local<'_>) -> Buffer {
        let region = Region::of(local).map(|region| self.get(&region.shared));
        Buffer { segment: local.segment, placement: local.placement, region }
    }

    fn get(&mut self, shared: &Shared) -> Arc<Shared> {
        if let Some(known) = self.0.iter().find(|known| Arc::ptr_eq(known.as_ref(), shared)) {
            return known.clone();
        }
        // One that no transfer has is used again, which spares an allocation.
        if self.0.len() == RECENT {
            self.0.rotate_left(1);
            match Arc::get_mut(&mut self.0[RECENT - 1]) {
                Some(spare) => *spare = shared.clone(),
                None => self.0[RECENT - 1] = Arc::new(shared.clone()),
            }
        } else {
            self.0.push(Arc::new(shared.clone()));
        }
        self.0[self.0.len() - 1].clone()
    }
}

/// This side's memory in a transfer, which may outlive its region.
pub struct Buffer {
    segment: Segment,
    placement: Placement,
    region: Option<Arc<Shared>>,
}

impl Buffer {
    /// Lends what [`part_of`] would give.
    pub fn lend<T>(
        &self,
        rail: usize,
        range: (usize, usize),
        action: impl FnOnce(Local<'_>) -> T,
    ) -> T {
        let open = self.region.as_ref().map(|it| it.read().unwrap_or_else(PoisonError::into_inner));
        let registrations = open.as_deref().and_then(Option::as_ref);
        action(part((self.segment, self.placement), registrations, rail, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Rail(#[expect(dead_code, reason = "its count shows the drop")] Arc<()>);

    impl Registered for Rail {
        fn serves_local_transfers(&self) -> bool {
            true
        }
    }

    fn local(region: &Region) -> Local<'_> {
        Local { segment: b"memory"[..].into(), placement: Placement::HOST, region: Some(region) }
    }

    #[test]
    fn transfers_leave_their_region_untouched_and_do_not_keep_it_open() {
        let (alive, mut handles) = (Arc::new(()), Handles::default());
        let register =
            || Region::new(Arc::new([Some(Box::new(Rail(alive.clone())) as _)])).unwrap();
        let region = register();
        let buffers: Vec<_> = (0..100).map(|_| handles.keep(local(&region))).collect();
        assert_eq!(Arc::strong_count(&region.shared), 2);
        let locked = region.shared.write().unwrap();
        assert!(part_of(local(&region), 0, (1, 2)).region.is_some());
        drop(locked);
        for other in (0..3 * RECENT).map(|_| register()) {
            assert!(handles.keep(local(&other)).lend(0, (0, 1), |it| it.region.is_some()));
        }
        let is_open = || buffers[0].lend(0, (1, 2), |it| it.region.is_some());
        assert!(is_open() && handles.0.len() == RECENT);
        drop(region);
        assert!(!is_open() && Arc::strong_count(&alive) == 1);
    }
}
