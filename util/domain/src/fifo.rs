//! A queue that is usually emptied as fast as it fills.

use weft_api::{Result, headroom};

/// Its items are one slice, so adding and taking cost half the instructions of a `VecDeque`'s.
#[derive(Debug)]
pub struct Fifo<T> {
    items: Vec<T>,
    /// How many of `items` have been taken.
    taken: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), taken: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    /// The items, oldest first.
    #[inline(always)]
    pub fn items(&self) -> &[T] {
        &self.items[self.taken..]
    }

    /// The oldest item.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.items.get(self.taken)
    }

    /// Whether it holds nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Whether a push would have to move or grow the items.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.items.len() == self.items.capacity()
    }

    /// Appends an item.
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        if self.is_full() {
            self.make_room();
        }
        self.items.push(item);
    }

    /// Appends `make(source)` for each of `sources`, up to the first `None`. Returns how many.
    #[inline(always)]
    pub fn push_while<S>(
        &mut self,
        sources: impl ExactSizeIterator<Item = S>,
        mut make: impl FnMut(S) -> Option<T>,
    ) -> usize {
        if self.items.capacity() - self.items.len() < sources.len() {
            self.make_room();
            self.items.reserve(sources.len());
        }
        let mut count = 0;
        for (slot, source) in self.items.spare_capacity_mut().iter_mut().zip(sources) {
            let Some(item) = make(source) else { break };
            slot.write(item);
            count += 1;
        }
        // SAFETY: the loop wrote `count` more items.
        unsafe { self.items.set_len(self.items.len() + count) };
        count
    }

    /// Drops the taken items, and grows until half is free, so that moves cost a constant per push.
    #[cold]
    #[inline(never)]
    pub fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.taken));
        self.items.reserve(self.items.len().max(16));
    }

    /// Makes sure that the next `additional` pushes allocate nothing, or fails with `ENOMEM`.
    #[inline(always)]
    pub fn try_reserve(&mut self, additional: usize) -> Result<()> {
        if self.items.capacity() - self.items.len() >= additional {
            return Ok(());
        }
        self.try_make_room(additional)
    }

    #[cold]
    #[inline(never)]
    fn try_make_room(&mut self, additional: usize) -> Result<()> {
        // Taken items are moved out only once they pay for it, so that a refusal is cheap too.
        if self.taken >= self.items.len() / 4 {
            self.items.drain(..std::mem::take(&mut self.taken));
        }
        headroom::reserve(&mut self.items, additional)
    }

    /// Drops that many of the oldest items.
    #[inline(always)]
    pub fn discard(&mut self, count: usize) {
        self.taken += count;
        if self.taken >= self.items.len() {
            self.items.clear();
            self.taken = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_is_never_empty_keeps_its_order_and_its_size() {
        let mut fifo = Fifo::default();
        (0..100).for_each(|item| fifo.push(item));
        for oldest in 0..10_000 {
            assert_eq!((fifo.front(), fifo.items().len()), (Some(&oldest), 100));
            fifo.push(oldest + 100);
            fifo.discard(1);
        }
        assert!(fifo.items.capacity() <= 400);
        fifo.discard(100);
        assert!(fifo.is_empty());
    }

    #[test]
    fn reserved_room_is_used_without_growing() {
        let mut fifo = Fifo::default();
        for round in 0..1000 {
            fifo.try_reserve(30).unwrap();
            let capacity = fifo.items.capacity();
            (0..30).for_each(|item| fifo.push(round * 30 + item));
            assert_eq!(fifo.items.capacity(), capacity);
            fifo.discard(fifo.items().len().saturating_sub(100));
        }
        assert!(fifo.items.capacity() <= 400);
        assert_eq!(fifo.try_reserve(usize::MAX).unwrap_err().errno(), weft_api::Errno::ENOMEM);
        assert!(fifo.items().iter().copied().eq(29_900..30_000));
    }
}
