//! An application's region, as each rail has registered it. Transfers only borrow those
//! registrations, so that dropping the region always ends the peers' access.

use std::any::Any;
use std::mem;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use weft_api::{Placement, Segment};
use weft_transport::{GRANT_LIMIT, Local, Registered};

use super::grant::{Joiner, Part};

/// By rail. It is empty once the region is dropped.
type Registrations = Vec<Option<Box<dyn Registered>>>;
type Shared = Arc<RwLock<Registrations>>;

fn read(shared: &Shared) -> RwLockReadGuard<'_, Registrations> {
    shared.read().unwrap_or_else(PoisonError::into_inner)
}

pub struct Region(Shared);

impl Region {
    /// `None` if no rail has registered it.
    pub fn new(registrations: Registrations) -> Option<Self> {
        let has_any = registrations.iter().any(Option::is_some);
        has_any.then(|| Self(Arc::new(RwLock::new(registrations))))
    }
}

#[deny(clippy::missing_trait_methods)]
impl Registered for Region {
    fn serves_local_transfers(&self) -> bool {
        read(&self.0).iter().flatten().any(|it| it.serves_local_transfers())
    }

    /// A key has room for one rail's, so it leads along the main one.
    fn key(&self) -> Option<u64> {
        read(&self.0).first()?.as_ref()?.key()
    }

    fn publish(&self, key: u64, base: u64) {
        read(&self.0).iter().flatten().for_each(|it| it.publish(key, base));
    }

    fn grant(&self, grant: &mut [u8; GRANT_LIMIT]) -> Option<usize> {
        let mut joiner = Joiner::new(grant, 0)?;
        for (rail, registered) in read(&self.0).iter().enumerate() {
            if let Some(part) = Part::new(0, |room| registered.as_ref()?.grant(room)) {
                joiner.push(rail, part);
            }
        }
        joiner.finish()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Transfers need not wait for the system calls.
        let registrations = mem::take(&mut *self.0.write().unwrap_or_else(PoisonError::into_inner));
        drop(registrations);
    }
}

/// This side's memory in a transfer, which may outlive its region.
pub struct Buffer {
    segment: Segment,
    placement: Placement,
    region: Option<Shared>,
}

impl Buffer {
    pub fn new(Local { segment, placement, region }: Local<'_>) -> Self {
        let region = region.and_then(|it| (it as &dyn Any).downcast_ref::<Region>());
        Self { segment, placement, region: region.map(|it| it.0.clone()) }
    }

    pub fn len(&self) -> usize {
        self.segment.len
    }

    /// Lends a rail the `len` bytes from `offset`, or those of them that there are.
    pub fn lend<T>(
        &self,
        rail: usize,
        (offset, len): (usize, usize),
        action: impl FnOnce(Local<'_>) -> T,
    ) -> T {
        assert!(offset < self.len());
        let base = self.segment.base.wrapping_add(offset);
        let segment = Segment { base, len: len.min(self.len() - offset) };
        let registrations = self.region.as_ref().map(read);
        let region = registrations.as_ref().and_then(|all| all.get(rail)?.as_deref());
        let region = region.filter(|it| it.serves_local_transfers());
        action(Local { segment, placement: self.placement, region })
    }
}
