//! Test buffers, in host memory, huge pages or a device, and the data that validation expects.

use anyhow::{Context, Result, bail};
use memmap2::{MmapOptions, MmapRaw};
use weft::raw::Segment;
use weft::raw::device::{self, DeviceBuffer, Placement};

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Host,
    HugePages,
    Device(Placement),
}

/// The size of the default huge page on x86-64 and most of arm64; mappings are whole pages.
const HUGE_PAGE: usize = 2 << 20;

pub enum Memory {
    Host(MmapRaw),
    Device(DeviceBuffer),
}

impl Memory {
    pub fn new(place: Place, len: usize) -> Result<Self> {
        let mut mapping = match place {
            Place::Device(placement) => {
                let buffer = DeviceBuffer::new(placement, len);
                return Ok(Self::Device(buffer.context("cannot allocate device memory")?));
            }
            Place::Host => MmapOptions::new().len(len).map_anon().context("cannot allocate")?,
            Place::HugePages => {
                let mapping =
                    MmapOptions::new().len(len.next_multiple_of(HUGE_PAGE)).huge(None).map_anon();
                mapping.context("cannot allocate huge pages (see vm.nr_hugepages)")?
            }
        };
        // Pages that were never written are all one page, which would always be in the cache.
        mapping.fill(1);
        Ok(Self::Host(mapping.into()))
    }

    pub fn placement(&self) -> Placement {
        match self {
            Self::Host(_) => Placement::HOST,
            Self::Device(buffer) => buffer.placement(),
        }
    }

    pub fn whole(&self) -> Segment {
        match self {
            Self::Host(mapping) => Segment { base: mapping.as_mut_ptr(), len: mapping.len() },
            Self::Device(buffer) => buffer.segment(),
        }
    }

    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> Segment {
        let whole = self.whole();
        assert!(offset + len <= whole.len);
        Segment { base: whole.base.wrapping_add(offset), len }
    }

    /// # Safety
    /// No operation, here or at the peer, reaches the range meanwhile.
    pub unsafe fn store(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.range(offset, bytes.len()).base;
        // SAFETY: the range is ours, and the caller's promise keeps others away.
        unsafe {
            match self {
                Self::Host(_) => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
                Self::Device(buffer) => device::write(buffer.placement(), to, bytes)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// No operation, here or at the peer, writes the range meanwhile.
    pub unsafe fn load(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let (from, mut bytes) = (self.range(offset, len).base, vec![0; len]);
        // SAFETY: the range is ours, and the caller's promise keeps writers away.
        unsafe {
            match self {
                Self::Host(_) => from.copy_to_nonoverlapping(bytes.as_mut_ptr(), len),
                Self::Device(buffer) => device::read(buffer.placement(), from, &mut bytes)?,
            }
        }
        Ok(bytes)
    }
}

/// The first byte of an operation's data. It is never zero, which is what a cleared buffer holds.
pub fn seed(operation: u64) -> u8 {
    (operation % 255) as u8 + 1
}

/// Data that follows from its first byte, and does not repeat at any power of two.
pub fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let mixed = |index: u64| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(|index| seed.wrapping_add(mixed(index))).collect()
}

/// The seed of data that arrived whole.
pub fn verify(bytes: &[u8]) -> Result<u8> {
    let (len, Some(&seed @ 1..)) = (bytes.len(), bytes.first()) else {
        bail!("validation failed: a buffer of {} bytes was never filled", bytes.len());
    };
    match bytes.iter().zip(pattern(seed, len)).position(|(&found, expected)| found != expected) {
        Some(byte) => bail!("validation failed: byte {byte} of {len} is wrong"),
        None => Ok(seed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_notices_missing_changed_and_misplaced_bytes() {
        let good = pattern(seed(254), 1 << 17);
        assert_eq!(verify(&good).unwrap(), 255);
        assert!(verify(&[0; 8]).is_err());

        let mut changed = good.clone();
        changed[70_000] ^= 1;
        assert!(verify(&changed).unwrap_err().to_string().contains("byte 70000 "));

        let mut misplaced = good;
        misplaced.rotate_left(1 << 16);
        assert!(verify(&misplaced).is_err());
    }
}
