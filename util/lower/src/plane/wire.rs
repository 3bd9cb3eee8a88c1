//! What tells a peer's device where to go: keys and grants. Both come back untrusted.

use weft_api::{Access, RemoteSegment};
use weft_transport::GRANT_LIMIT;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The rights that concern peers.
pub const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
const RIGHTS_SHIFT: u32 = REMOTE.bits().trailing_zeros();

fn pack(access: Access) -> u8 {
    ((access & REMOTE).bits() >> RIGHTS_SHIFT) as u8
}

fn allows(rights: u8, writes: bool) -> bool {
    rights & pack(if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ }) != 0
}

/// A region's key that describes itself: 32 bits of the device's key, 2 of rights, 8 of a generation
/// and 22 that are fixed, scrambled. A change to any bit upsets the fixed ones, so they serve as a
/// checksum. The generation tells a new region from a closed one whose key the device has given it.
pub struct Key {
    device: u32,
    rights: u8,
}

const FIXED: u64 = 0x2b_7e15;
/// An odd factor, and its inverse modulo 2^64.
const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
const INVERSE: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(FACTOR.wrapping_mul(INVERSE) == 1);

/// A bijection, which the inverse factor undoes.
fn scramble(word: u64, factor: u64) -> u64 {
    let fold = |word: u64| word ^ word >> 32;
    fold(fold(fold(word).wrapping_mul(factor)).wrapping_mul(factor))
}

impl Key {
    /// `None` if the device's key is too long, or the result would be `FI_KEY_NOTAVAIL`.
    pub fn encode(device: u64, access: Access, generation: u8) -> Option<u64> {
        let plain =
            FIXED << 42 | u64::from(generation) << 34 | u64::from(pack(access)) << 32 | device;
        Some(scramble(plain, FACTOR)).filter(|&key| device >> 32 == 0 && key != u64::MAX)
    }

    #[inline]
    pub fn decode(key: u64) -> Option<Self> {
        let plain = scramble(key, INVERSE);
        (plain >> 42 == FIXED)
            .then_some(Self { device: plain as u32, rights: (plain >> 32) as u8 & 3 })
    }

    /// The device's key, if the region has the right.
    #[inline]
    pub fn for_access(&self, writes: bool) -> Option<u64> {
        allows(self.rights, writes).then_some(self.device.into())
    }
}

/// A region, or the payload of a long message, in the device's terms.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    key: U64,
    address: U64,
    len: U64,
    rights: u8,
}

impl Grant {
    /// Writes one, and returns its length.
    pub fn write(of: RemoteSegment, access: Access, into: &mut [u8; GRANT_LIMIT]) -> usize {
        let (key, address, len) = (of.key.into(), of.address.into(), (of.len as u64).into());
        let grant = Self { key, address, len, rights: pack(access) };
        into[..size_of::<Self>()].copy_from_slice(grant.as_bytes());
        size_of::<Self>()
    }

    /// A part of what is granted, if the grant is well formed, covers it and has the right.
    #[inline]
    pub fn part(bytes: &[u8], offset: u64, len: usize, writes: bool) -> Option<RemoteSegment> {
        let grant = Self::read_from_bytes(bytes).ok().filter(|it| allows(it.rights, writes))?;
        let end = offset.checked_add(len as u64).filter(|&end| end <= grant.len.get())?;
        let address = grant.address.get().checked_add(end)? - len as u64;
        Some(RemoteSegment { address, len, key: grant.key.get() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_back_the_devices_key_for_its_rights_only() {
        for device in [0, 1, 0x1234_5678, u32::MAX.into()] {
            let key = Key::decode(Key::encode(device, Access::REMOTE_READ, 255).unwrap()).unwrap();
            assert_eq!((key.for_access(false), key.for_access(true)), (Some(device), None));
        }
        assert_eq!(Key::encode(1 << 32, REMOTE, 0), None);
    }

    #[test]
    fn a_garbled_key_is_caught() {
        for key in (0..2000).map(|device| Key::encode(device, REMOTE, 0).unwrap()) {
            let flipped = (0..64).map(|bit| key ^ 1 << bit);
            let near = (1..50).flat_map(|step| [key.wrapping_add(step), key.wrapping_sub(step)]);
            let others = [0, !key, key >> 32, key & 0xffff_ffff, key.swap_bytes()];
            assert!(flipped.chain(near).chain(others).all(|key| Key::decode(key).is_none()));
        }
    }

    #[test]
    fn only_a_whole_grant_that_covers_the_access_is_followed() {
        let grant = |address| {
            let (of, mut bytes) = (RemoteSegment { address, len: 100, key: 7 }, [0; GRANT_LIMIT]);
            let len = Grant::write(of, Access::REMOTE_READ, &mut bytes);
            bytes[..len].to_vec()
        };
        let part = RemoteSegment { address: 4136, len: 60, key: 7 };
        assert_eq!(Grant::part(&grant(4096), 40, 60, false), Some(part));
        assert_eq!(Grant::part(&grant(4096), 40, 60, true), None);
        assert_eq!(Grant::part(&grant(4096), 41, 60, false), None);
        assert_eq!(Grant::part(&grant(4096), u64::MAX, 60, false), None);
        assert_eq!(Grant::part(&grant(4096)[1..], 0, 60, false), None);
        assert_eq!(Grant::part(&grant(u64::MAX), 0, 60, false), None);
    }
}
