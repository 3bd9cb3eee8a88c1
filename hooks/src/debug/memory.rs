//! What the debug hook knows of the application's memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashMap};
use weft_api::{Descriptor, Segment};

use crate::observer::{Object, Summary};

pub fn range(segment: &Segment) -> Range<usize> {
    segment.base as usize..(segment.base as usize).saturating_add(segment.len)
}

/// A hash of the bytes, or `None` if they cannot be read. The kernel reads them, so memory that
/// was unmapped too early, or is a device's, causes no crash.
pub fn fingerprint(hashers: &DefaultHashBuilder, segments: &[Segment]) -> Option<u64> {
    const PIECE: usize = 64 << 10;
    let longest = segments.iter().map(|segment| segment.len).max().unwrap_or(0);
    let (mut hasher, mut copy) = (hashers.build_hasher(), vec![0u8; longest.min(PIECE)]);
    for whole in segments.iter().map(range) {
        for start in whole.clone().step_by(PIECE) {
            let len = PIECE.min(whole.end - start);
            let to = libc::iovec { iov_base: copy.as_mut_ptr().cast(), iov_len: len };
            let from = libc::iovec { iov_base: start as *mut _, iov_len: len };
            // SAFETY: `to` is our own buffer, and the kernel checks `from`.
            if unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) }
                != len as isize
            {
                return None;
            }
            hasher.write(&copy[..len]);
        }
    }
    Some(hasher.finish())
}

/// The ranges that operations in flight may write, by their start. They never overlap.
#[derive(Default)]
pub struct Claims(BTreeMap<usize, (usize, Summary)>);

impl Claims {
    /// Claims a range, or gives the operation that has part of it.
    pub fn claim(&mut self, wanted: Range<usize>, claimant: Summary) -> Result<(), Summary> {
        match self.0.range(..wanted.end).next_back() {
            Some((_, &(end, holder))) if end > wanted.start => Err(holder),
            _ => {
                self.0.insert(wanted.start, (wanted.end, claimant));
                Ok(())
            }
        }
    }

    pub fn release(&mut self, starts: impl IntoIterator<Item = usize>) {
        starts.into_iter().for_each(|start| _ = self.0.remove(&start));
    }
}

/// The open regions. A provider may give several the same descriptor.
#[derive(Default)]
pub struct Regions {
    ranges: HashMap<usize, HashMap<Object, Vec<Range<usize>>>>,
    descriptors: HashMap<Object, usize>,
}

impl Regions {
    pub fn add(&mut self, region: Object, descriptor: Descriptor, segments: &[Segment]) {
        self.descriptors.insert(region, descriptor.0);
        let ranges = segments.iter().map(range).collect();
        self.ranges.entry(descriptor.0).or_default().insert(region, ranges);
    }

    pub fn remove(&mut self, region: Object) {
        let Some(descriptor) = self.descriptors.remove(&region) else { return };
        self.ranges.entry(descriptor).and_replace_entry_with(|_, mut regions| {
            regions.remove(&region);
            (!regions.is_empty()).then_some(regions)
        });
    }

    /// Whether the descriptor's region holds the segment; `None` if no open region has it.
    pub fn covers(&self, descriptor: Descriptor, segment: &Segment) -> Option<bool> {
        let (mut ranges, used) =
            (self.ranges.get(&descriptor.0)?.values().flatten(), range(segment));
        Some(ranges.any(|range| range.start <= used.start && used.end <= range.end))
    }
}
