//! The grants of several rails, joined into the room of one. It comes back untrusted.
//!
//! Grants for the same memory differ in little but a key, so each is written as its differences
//! from the one before it, and the first from zeros.
//!
//! ```text
//! joined = rails (2 bytes), stripe (4), a part for each of those rails
//! part   = tag (1), length (1), and for each 8 bytes: a bit for each that differs, then those
//! ```

use weft_transport::GRANT_LIMIT;

use super::STRIPE_UNIT;
use crate::rails::mask::RailMask;

const HEADER: usize = 6;

/// One rail's grant.
#[derive(Clone)]
pub struct Part {
    /// For a payload, the [tag](crate::rails::subflow::Subflow::tag) of the subflow that it is for.
    pub tag: u8,
    len: usize,
    bytes: [u8; GRANT_LIMIT],
}

impl Part {
    const ZEROS: Self = Self { tag: 0, len: 0, bytes: [0; GRANT_LIMIT] };

    /// What a rail writes.
    pub fn new(
        tag: u8,
        write: impl FnOnce(&mut [u8; GRANT_LIMIT]) -> Option<usize>,
    ) -> Option<Self> {
        let mut bytes = [0; GRANT_LIMIT];
        let len = write(&mut bytes)?;
        bytes.get_mut(len..)?.fill(0);
        Some(Self { tag, len, bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// Turns into the part that follows it.
    fn advance(&mut self, input: &mut &[u8]) -> Option<()> {
        let mut next = || input.split_off_first().copied();
        (self.tag, self.len) = (next()?, next()?.into());
        let (ours, beyond) = self.bytes.split_at_mut_checked(self.len)?;
        beyond.fill(0);
        for group in ours.chunks_mut(8) {
            let differs = next()?;
            for (bit, byte) in group.iter_mut().enumerate() {
                if differs >> bit & 1 == 1 {
                    *byte = next()?;
                }
            }
        }
        Some(())
    }
}

/// Writes a joined grant.
pub struct Joiner<'a> {
    room: &'a mut [u8; GRANT_LIMIT],
    len: usize,
    rails: RailMask,
    last: Part,
}

impl<'a> Joiner<'a> {
    /// For a payload that is cut into stripes of this length, or with zero for a region.
    pub fn new(room: &'a mut [u8; GRANT_LIMIT], stripe: usize) -> Option<Self> {
        room[2..HEADER].copy_from_slice(&u32::try_from(stripe / STRIPE_UNIT).ok()?.to_le_bytes());
        Some(Self { room, len: HEADER, rails: RailMask::default(), last: Part::ZEROS })
    }

    /// Adds the part of a rail above all earlier ones, if it fits.
    pub fn push(&mut self, rail: usize, part: Part) {
        let Some(len) = self.write(&part) else { return };
        (self.len, self.rails, self.last) = (len, self.rails | RailMask::only(rail), part);
    }

    fn write(&mut self, part: &Part) -> Option<usize> {
        let mut room = self.room[self.len..].iter_mut();
        (*room.next()?, *room.next()?) = (part.tag, part.len as u8);
        for (group, last) in part.bytes().chunks(8).zip(self.last.bytes.chunks(8)) {
            let differs = room.next()?;
            *differs = 0;
            for (bit, &byte) in group.iter().enumerate().filter(|&(bit, &byte)| byte != last[bit]) {
                *differs |= 1 << bit;
                *room.next()? = byte;
            }
        }
        Some(GRANT_LIMIT - room.len())
    }

    /// The rails whose parts have fitted.
    pub fn rails(&self) -> RailMask {
        self.rails
    }

    /// Gives the grant's length, unless it has no part.
    pub fn finish(self) -> Option<usize> {
        self.room[..2].copy_from_slice(&self.rails.0.to_le_bytes());
        self.rails.first().map(|_| self.len)
    }
}

/// A peer's joined grant, which is well formed.
pub struct Joined {
    pub rails: RailMask,
    /// The length of a payload's stripes.
    pub stripe: usize,
    parts: [u8; GRANT_LIMIT],
}

impl Joined {
    pub fn parse(grant: &[u8]) -> Option<Self> {
        let (&rails, rest) = grant.split_first_chunk()?;
        let (&stripe, mut rest) = rest.split_first_chunk()?;
        let rails = RailMask(u16::from_le_bytes(rails));
        let stripe = (u32::from_le_bytes(stripe) as usize).checked_mul(STRIPE_UNIT)?;
        let (mut parts, mut part) = ([0; GRANT_LIMIT], Part::ZEROS);
        parts.get_mut(..rest.len())?.copy_from_slice(rest);
        rails.iter().try_for_each(|_| part.advance(&mut rest))?;
        rest.is_empty().then_some(Self { rails, stripe, parts })
    }

    /// The part of one of its rails.
    pub fn part(&self, rail: usize) -> Part {
        let (mut rest, mut part) = (&self.parts[..], Part::ZEROS);
        for _ in self.rails.iter().take_while(|&other| other <= rail) {
            part.advance(&mut rest).expect("it has been parsed");
        }
        part
    }
}

pub fn fuzz(bytes: &[u8]) {
    if let Some(joined) = Joined::parse(bytes) {
        joined.rails.iter().for_each(|rail| _ = joined.part(rail).bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn join(grants: &[Vec<u8>]) -> Vec<u8> {
        let mut room = [0xff; GRANT_LIMIT];
        let mut joiner = Joiner::new(&mut room, 3 * STRIPE_UNIT).unwrap();
        for (rail, grant) in grants.iter().enumerate() {
            let write = |room: &mut [u8; GRANT_LIMIT]| {
                room.fill(7);
                room[..grant.len()].copy_from_slice(grant);
                Some(grant.len())
            };
            joiner.push(rail, Part::new(rail as u8, write).unwrap());
        }
        let len = joiner.finish().unwrap_or(0);
        room[..len].to_vec()
    }

    #[test]
    fn the_grants_of_ten_devices_fit() {
        let mut rng = fastrand::Rng::with_seed(1);
        let grant = |_| {
            let words = [rng.u32(..).into(), 0x7f12_3456_789a, 0x1234_5678_u64];
            words.into_iter().flat_map(u64::to_le_bytes).chain([3]).collect()
        };
        let grants: Vec<_> = (0..16).map(grant).collect();
        assert!(Joined::parse(&join(&grants)).unwrap().rails.len() >= 10);
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(200))]

        #[test]
        fn the_parts_that_fit_come_back_and_a_cut_grant_is_refused(
            grants in prop::collection::vec(prop::collection::vec(0..3u8, 0..=60), 1..=16),
        ) {
            let bytes = join(&grants);
            let joined = Joined::parse(&bytes).unwrap();
            prop_assert!(joined.rails.contains(0) && joined.stripe == 3 * STRIPE_UNIT);
            for rail in joined.rails.iter() {
                let part = joined.part(rail);
                prop_assert_eq!((part.tag, part.bytes()), (rail as u8, &grants[rail][..]));
            }
            prop_assert!((0..bytes.len()).all(|len| Joined::parse(&bytes[..len]).is_none()));
        }
    }
}
