//! Which accesses may be on a connection together.
//!
//! A refusal ends the connection, and what it cancels is carried out again by the stream. So no write
//! that may have landed is on it together with an access that could be refused alone. Accesses under
//! one key are refused alike, since no write is streamed that has landed in a region which has closed.

/// The reads, or the writes, that the provider has.
#[derive(Clone, Copy, Default)]
struct Group {
    count: usize,
    /// `None` once they have differed.
    key: Option<u64>,
}

impl Group {
    #[inline]
    fn add(&mut self, key: u64) {
        self.key = self.is_all_under(key).then_some(key);
        self.count += 1;
    }

    #[inline]
    fn is_all_under(&self, key: u64) -> bool {
        self.count == 0 || self.key == Some(key)
    }
}

/// What a refusal does to the other accesses of an endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fallout {
    /// Nothing.
    None,
    /// Those before it succeed, and those behind it are cancelled. But a write may have overtaken a
    /// read whose region closed in mid-answer.
    Later,
    /// All that have yet to complete are cancelled, whether or not they took effect: iWARP.
    All,
}

#[derive(Clone, Copy)]
pub struct InFlight {
    pub fallout: Fallout,
    /// The reads and the writes.
    groups: [Group; 2],
}

impl InFlight {
    pub fn new(fallout: Fallout) -> Self {
        Self { fallout, groups: Default::default() }
    }

    /// Whether an access may join them.
    #[inline]
    pub fn admits(&self, writes: bool, key: u64) -> bool {
        let [reads, written] = &self.groups;
        let follows_reads = !writes || reads.is_all_under(key);
        match self.fallout {
            Fallout::None => true,
            Fallout::Later => follows_reads,
            Fallout::All => follows_reads && written.is_all_under(key),
        }
    }

    /// Whether a write could land although an access before it is refused.
    #[inline]
    pub fn may_be_overtaken(&self) -> bool {
        self.fallout != Fallout::None && self.groups[0].count > 0
    }

    #[inline]
    pub fn with(mut self, writes: bool, key: u64) -> Self {
        self.groups[usize::from(writes)].add(key);
        self
    }

    #[inline]
    pub fn remove(&mut self, writes: bool) {
        self.groups[usize::from(writes)].count -= 1;
    }
}
