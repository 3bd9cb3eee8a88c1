//! Byte vectors for unmatched and injected payloads, kept so that steady traffic allocates nothing.

const SMALLEST: usize = 32;
const KEPT_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Pool {
    /// By the logarithm of their capacity.
    spare: [Vec<Vec<u8>>; 24],
    kept: usize,
}

impl Pool {
    /// An empty vector with room for `len` bytes, and for less than twice that.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        let capacity = len.max(SMALLEST).next_power_of_two();
        let spare = self.spare.get_mut(capacity.ilog2() as usize).and_then(Vec::pop);
        self.kept -= spare.as_ref().map_or(0, Vec::capacity);
        spare.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut copy = self.take(bytes.len());
        copy.extend_from_slice(bytes);
        copy
    }

    #[inline]
    pub fn give(&mut self, mut bytes: Vec<u8>) {
        let capacity = bytes.capacity();
        if capacity >= SMALLEST && (self.kept + capacity <= KEPT_BYTES || self.evict(capacity)) {
            bytes.clear();
            self.kept += capacity;
            self.spare[capacity.ilog2() as usize].push(bytes);
        }
    }

    /// Drops a larger vector, which may never be asked for again. Says whether there was one.
    #[cold]
    fn evict(&mut self, capacity: usize) -> bool {
        let mut larger = self.spare.iter_mut().skip(capacity.ilog2() as usize + 1).rev();
        larger.find_map(Vec::pop).inspect(|dropped| self.kept -= dropped.capacity()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_vectors_make_way_for_short_ones() {
        let mut pool = Pool::default();
        (0..3).for_each(|_| pool.give(Vec::with_capacity(1 << 20)));
        assert_eq!(pool.kept, KEPT_BYTES);
        pool.give(Vec::with_capacity(64));
        assert_eq!(pool.kept, (1 << 20) + 64);
    }
}
