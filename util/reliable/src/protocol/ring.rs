//! A queue of bytes that grows as needed. Unlike a `VecDeque`, it can be filled from shared memory
//! with one copy.

use std::ops::Range;

use weft_transport::SharedBytes;

#[derive(Debug, Default)]
pub struct Ring {
    /// Its length is zero or a power of two.
    room: Box<[u8]>,
    start: usize,
    len: usize,
}

impl Ring {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn position(&self, index: usize) -> usize {
        (self.start + index) & self.room.len().wrapping_sub(1)
    }

    #[inline]
    pub fn push(&mut self, bytes: SharedBytes<'_>) {
        if self.len + bytes.len() > self.room.len() {
            self.resize(self.len + bytes.len());
        }
        let end = self.position(self.len);
        let before_wrap = bytes.copy_to(&mut self.room[end..]);
        if before_wrap < bytes.len() {
            bytes.skip(before_wrap).copy_to(&mut self.room);
        }
        self.len += bytes.len();
    }

    /// Discards the oldest bytes.
    pub fn consume(&mut self, len: usize) {
        self.len = self.len.checked_sub(len).expect("no more is consumed than was pushed");
        // Starting over keeps a link with little traffic on the same cache lines.
        self.start = if self.len == 0 { 0 } else { self.position(len) };
    }

    /// A range of its bytes, as one or two pieces.
    pub fn slices(&self, range: Range<usize>) -> [&[u8]; 2] {
        assert!(range.end <= self.len);
        let rest = &self.room[self.position(range.start)..];
        let front = &rest[..range.len().min(rest.len())];
        [front, &self.room[..range.len() - front.len()]]
    }

    /// Gives back the room that is unused, beyond `least` bytes.
    pub fn shrink_to(&mut self, least: usize) {
        if self.len.max(least) <= self.room.len() / 2 {
            self.resize(self.len.max(least));
        }
    }

    #[cold]
    fn resize(&mut self, least: usize) {
        let mut room = vec![0; least.next_power_of_two()];
        let [front, back] = self.slices(0..self.len);
        room[..front.len()].copy_from_slice(front);
        room[front.len()..self.len].copy_from_slice(back);
        (self.room, self.start) = (room.into(), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_plain_vector_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ring, mut model) = (Ring::default(), Vec::new());
        for _ in 0..5000 {
            match rng.u8(..8) {
                0 => ring.shrink_to(rng.usize(..16)),
                1..4 => ring.consume(model.drain(..rng.usize(..=model.len())).len()),
                _ => {
                    let bytes: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
                    ring.push(bytes[..].into());
                    model.extend(bytes);
                }
            }
            let start = rng.usize(..=model.len());
            assert_eq!(ring.slices(start..ring.len()).concat(), model[start..]);
        }
    }
}
