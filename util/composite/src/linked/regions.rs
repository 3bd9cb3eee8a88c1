//! A region that is registered with both sides. Each side is given only its own registration and
//! its own part of a grant.

use std::any::Any;

use weft_transport::{GRANT_LIMIT, Lease, Local, Registered, Remote, Transfer};

use super::transport::{FAR, NEAR};

/// By side. At least one has registered the region.
pub struct LinkedRegion([Option<Box<dyn Registered>>; 2]);

impl LinkedRegion {
    pub fn of(sides: [Option<Box<dyn Registered>>; 2]) -> Option<Box<dyn Registered>> {
        sides.iter().any(Option::is_some).then(|| Box::new(Self(sides)) as _)
    }
}

#[deny(clippy::missing_trait_methods)]
impl Registered for LinkedRegion {
    fn serves_local_transfers(&self) -> bool {
        self.0.iter().flatten().any(|side| side.serves_local_transfers())
    }

    /// A local provider can look any key up, and a device only its own.
    fn key(&self) -> Option<u64> {
        self.0[FAR].as_ref()?.key()
    }

    fn publish(&self, key: u64, base: u64) {
        self.0.iter().flatten().for_each(|side| side.publish(key, base));
    }

    /// The length of the far side's grant in a byte, that grant, and the near side's if it fits.
    fn grant(&self, grant: &mut [u8; GRANT_LIMIT], lease: &Lease) -> Option<usize> {
        let mut append = |side: usize, at: usize| {
            let mut part = [0; GRANT_LIMIT];
            let len = self.0[side].as_ref()?.grant(&mut part, lease)?;
            grant.get_mut(at..at.checked_add(len)?)?.copy_from_slice(&part[..len]);
            Some(len)
        };
        let far = append(FAR, 1).unwrap_or(0);
        let near = append(NEAR, 1 + far).unwrap_or(0);
        grant[0] = far as u8;
        (far + near > 0).then_some(1 + far + near)
    }
}

/// Local memory with one side's registration of it.
#[inline]
pub fn local_for(side: usize, local: Local<'_>) -> Local<'_> {
    let linked =
        local.region.and_then(|region| (region as &dyn Any).downcast_ref::<LinkedRegion>());
    let region = linked.and_then(|linked| linked.0[side].as_deref());
    Local { region: region.filter(|region| region.serves_local_transfers()), ..local }
}

/// A transfer in one side's terms, unless the peer's grant has nothing for that side.
#[inline]
pub fn transfer_for(side: usize, mut transfer: Transfer<'_>) -> Option<Transfer<'_>> {
    if let Remote::Region { grant, .. } = &mut transfer.remote {
        let (&far_len, parts) = grant.split_first()?;
        let (far, near) = parts.split_at_checked(far_len.into())?;
        *grant = Some(if side == FAR { far } else { near }).filter(|part| !part.is_empty())?;
    }
    Some(Transfer { local: local_for(side, transfer.local), ..transfer })
}

#[cfg(test)]
mod tests {
    use weft_api::{Placement, Segment};

    use super::*;

    /// Its key is the length of its grant, and so is each byte of that.
    struct Fake(u8);

    impl Registered for Fake {
        fn serves_local_transfers(&self) -> bool {
            true
        }

        fn key(&self) -> Option<u64> {
            Some(self.0.into())
        }

        fn grant(&self, grant: &mut [u8; GRANT_LIMIT], _: &Lease) -> Option<usize> {
            grant.fill(self.0);
            Some(self.0.into())
        }
    }

    /// For each side that can use the region's grant, the key of the registration that it is given.
    fn served(lens: [Option<u8>; 2]) -> [Option<u64>; 2] {
        let region = LinkedRegion::of(lens.map(|len| Some(Box::new(Fake(len?)) as _))).unwrap();
        assert_eq!(region.key(), lens[FAR].map(u64::from));
        let mut room = [0; GRANT_LIMIT];
        let len = region.grant(&mut room, &Lease::default()).unwrap();
        let (segment, placement) = (Segment::default(), Placement::HOST);
        let local = Local { segment, placement, region: Some(&*region) };
        let remote = Remote::Region { grant: &room[..len], offset: 0 };
        [NEAR, FAR].map(|side| {
            let given = transfer_for(side, Transfer { writes: true, local, remote, more: false })?;
            let (Remote::Region { grant, .. }, len) = (given.remote, lens[side].unwrap()) else {
                panic!("it is no longer a region");
            };
            assert_eq!(grant, vec![len; len.into()]);
            given.local.region?.key()
        })
    }

    #[test]
    fn each_side_gets_its_own_registration_and_grant_if_that_fits() {
        assert_eq!(served([Some(16), Some(103)]), [Some(16), Some(103)]);
        assert_eq!(served([Some(16), Some(104)]), [None, Some(104)]);
        assert_eq!(served([Some(16), Some(120)]), [Some(16), None]);
        assert_eq!(served([Some(16), None]), [Some(16), None]);
        assert_eq!(served([None, Some(24)]), [None, Some(24)]);
        assert!(LinkedRegion::of([None, None]).is_none());
    }
}
