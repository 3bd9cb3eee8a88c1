//! The device's keys of closed regions, for which peers may still hold grants.
//!
//! A peer's engine uses its grant until it hears of the closing, and by then its application may
//! rightly mean a new region with the same key of its own. If the device had given the old key to
//! memory at the old addresses, that access would land there.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use hashbrown::HashMap;
use weft_api::RemoteSegment;

/// What a key has covered, with the [lease](weft_transport::Lease) of that.
type Covered = (Range<u64>, Weak<()>);

#[derive(Default)]
struct Keys {
    ranges: HashMap<u64, Vec<Covered>>,
    /// How many more are added before those whose leases have ended are swept out.
    until_sweep: usize,
}

#[derive(Default)]
pub struct Retired(Mutex<Keys>);

fn addresses(of: RemoteSegment) -> Range<u64> {
    of.address..of.address + of.len as u64
}

impl Retired {
    fn keys(&self) -> MutexGuard<'_, Keys> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, region: RemoteSegment, lease: Weak<()>) {
        let Keys { ranges, until_sweep } = &mut *self.keys();
        if *until_sweep == 0 {
            ranges.retain(|_, own| {
                own.retain(|(_, lease)| lease.strong_count() > 0);
                *until_sweep += own.len();
                !own.is_empty()
            });
        }
        *until_sweep = until_sweep.saturating_sub(1);
        ranges.entry(region.key).or_default().push((addresses(region), lease));
    }

    /// Whether a grant of a closed region could reach this registration.
    pub fn reaches(&self, registration: RemoteSegment) -> bool {
        let (keys, new) = (self.keys(), addresses(registration));
        let mut old = keys.ranges.get(&registration.key).into_iter().flatten();
        old.any(|(old, lease)| {
            lease.strong_count() > 0 && old.start < new.end && new.start < old.end
        })
    }
}

#[cfg(test)]
mod tests {
    use weft_transport::Lease;

    use super::*;

    #[test]
    fn a_key_is_avoided_at_its_old_addresses_until_its_lease_ends() {
        let (retired, [first, second]) = (Retired::default(), [(); 2].map(|()| Lease::default()));
        let at = |key, address| RemoteSegment { key, address, len: 100 };
        retired.add(at(7, 1000), first.watch());
        retired.add(at(8, 1000), first.watch());
        retired.add(at(7, 1100), second.watch());
        let reaches = |key, address| retired.reaches(at(key, address));
        assert_eq!([900, 901, 1199, 1200].map(|at| reaches(7, at)), [false, true, true, false]);
        drop(first);
        assert_eq!([7, 8, 9].map(|key| reaches(key, 1050)), [true, false, false]);
        drop(second);
        assert!(!reaches(7, 1050));
        (10..1000).for_each(|key| retired.add(at(key, 0), Weak::new()));
        assert_eq!(retired.keys().ranges.len(), 1);
    }
}
