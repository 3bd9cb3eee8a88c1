//! Many first-in, first-out queues of slot numbers, found by key in constant time.
//!
//! The slots of one key form a ring. Only each ring's oldest slot is chained into its hash bucket,
//! so a long queue does not slow down the keys that share the bucket.

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(pub u64, pub u64);

#[derive(Clone, Copy, Default)]
struct Node {
    key: Key,
    newer: u32,
    older: u32,
    /// For a ring's oldest slot, the next ring in the bucket.
    chain: u32,
}

pub struct KeyedQueues {
    /// A power of two of them, and at least twice as many as there are keys.
    buckets: Vec<u32>,
    nodes: Vec<Node>,
    keys: usize,
}

impl Default for KeyedQueues {
    fn default() -> Self {
        Self { buckets: vec![NONE; 8], nodes: Vec::new(), keys: 0 }
    }
}

impl KeyedQueues {
    #[inline(always)]
    fn bucket(&self, key: Key) -> usize {
        // Both halves of a wide product depend on every bit, so tags may differ in any field.
        let product = u128::from(key.0 ^ 0x2545_f491_4f6c_dd1d)
            * u128::from(key.1.wrapping_mul(2) ^ 0x9e37_79b9_7f4a_7c15);
        let mixed = (product >> 64) as u64 ^ product as u64;
        (mixed ^ mixed >> 32) as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.keys == 0
    }

    /// The oldest slot of a key.
    #[inline(always)]
    pub fn front(&self, key: Key) -> Option<u32> {
        let mut slot = self.buckets[self.bucket(key)];
        loop {
            let node = self.nodes.get(slot as usize)?;
            if node.key == key {
                return Some(slot);
            }
            slot = node.chain;
        }
    }

    /// The slots of a key, oldest first.
    pub fn iter(&self, key: Key) -> impl Iterator<Item = u32> {
        let front = self.front(key);
        std::iter::successors(front, move |&slot| {
            Some(self.nodes[slot as usize].newer).filter(|&next| Some(next) != front)
        })
    }

    /// The key that a queued slot has.
    #[inline(always)]
    pub fn key(&self, slot: u32) -> Key {
        self.nodes[slot as usize].key
    }

    /// Appends a slot that is in no queue.
    #[inline(always)]
    pub fn push(&mut self, slot: u32, key: Key) {
        if slot as usize >= self.nodes.len() {
            self.grow_nodes(slot);
        }
        if let Some(front) = self.front(key) {
            let back = std::mem::replace(&mut self.nodes[front as usize].older, slot);
            self.nodes[back as usize].newer = slot;
            self.nodes[slot as usize] = Node { key, newer: front, older: back, chain: NONE };
            return;
        }
        let bucket = self.bucket(key);
        let chain = std::mem::replace(&mut self.buckets[bucket], slot);
        self.nodes[slot as usize] = Node { key, newer: slot, older: slot, chain };
        self.keys += 1;
        if 2 * self.keys > self.buckets.len() {
            self.rehash(4 * self.buckets.len());
        }
    }

    /// Takes a queued slot out, wherever it stands.
    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        let Node { key, newer, older, chain } = self.nodes[slot as usize];
        let bucket = self.bucket(key);
        let (mut previous, mut front) = (NONE, self.buckets[bucket]);
        while front != slot && self.nodes[front as usize].key != key {
            (previous, front) = (front, self.nodes[front as usize].chain);
        }
        let successor = if newer == slot {
            self.keys -= 1;
            chain
        } else {
            self.nodes[older as usize].newer = newer;
            self.nodes[newer as usize].older = older;
            if front != slot {
                return;
            }
            self.nodes[newer as usize].chain = chain;
            newer
        };
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.chain = successor,
            None => self.buckets[bucket] = successor,
        }
    }

    /// Makes room for the slots below `count`, each with a key of its own.
    pub fn reserve(&mut self, count: usize) {
        self.nodes.reserve_exact(count.saturating_sub(self.nodes.len()));
        if 2 * count > self.buckets.len() {
            self.rehash((2 * count).next_power_of_two());
        }
    }

    #[cold]
    fn grow_nodes(&mut self, slot: u32) {
        self.nodes.resize(slot as usize + 1, Node::default());
    }

    #[cold]
    fn rehash(&mut self, buckets: usize) {
        let larger = vec![NONE; buckets];
        for mut slot in std::mem::replace(&mut self.buckets, larger) {
            while slot != NONE {
                let bucket = self.bucket(self.key(slot));
                let chain = std::mem::replace(&mut self.buckets[bucket], slot);
                slot = std::mem::replace(&mut self.nodes[slot as usize].chain, chain);
            }
        }
    }
}
