//! What a worker sends to one peer, one step at a time: a send, a write after a few injects, a read
//! of what was written, an addition.

use super::inbox::Stamp;
use super::{AREAS, LONGEST, SLOT, card};
use crate::harness::buffer::Remote;
use crate::harness::post::Update;
use crate::harness::prelude::*;

pub struct Lane {
    pub rank: usize,
    pub target: Option<(PeerId, Remote)>,
    out: Buffer,
    back: Buffer,
    pub current: Option<(Op, Instant)>,
    pub step: u64,
    len: usize,
    /// The last message that was accepted, and the last that was reported as sent.
    pub stamp: Stamp,
    /// The last message that was accepted before an error without a context.
    pub told: u32,
    /// The least and the most that the peer's word can be, by how the additions ended.
    sum: (u64, u64),
    /// After a failed write its bytes may still land, so the next read proves nothing.
    doubtful: bool,
    pub ended: [u64; 2],
}

impl Lane {
    pub fn new(node: &Node, rank: usize) -> Self {
        Self {
            rank,
            target: None,
            out: node.buffer(LONGEST),
            back: node.buffer(LONGEST),
            current: None,
            step: 0,
            len: 0,
            stamp: Stamp::default(),
            told: 0,
            sum: (0, 0),
            doubtful: false,
            ended: [0; 2],
        }
    }

    fn next_stamp(&self) -> Stamp {
        Stamp { number: self.stamp.number + 1, ..self.stamp }
    }

    /// Injects up to that many messages.
    pub fn inject(&mut self, node: &Node, name: u64, count: usize, random: &mut fastrand::Rng) {
        let Some((peer, _)) = self.target else { return };
        for _ in 0..count {
            let stamp = self.next_stamp();
            let payload = pattern(stamp.seed(name), random.usize(..=4 * KIB));
            if node.with(peer).tag(name).data(stamp.data()).try_inject(&payload).is_ok() {
                self.stamp = Stamp { reported: stamp.number, ..stamp };
            }
        }
    }

    pub fn post(&mut self, node: &Node, name: u64, random: &mut fastrand::Rng) -> Option<Op> {
        if self.target.is_none() || self.step.is_multiple_of(4) {
            let (remote, address) = card(self.rank)?;
            if self.target.is_none_or(|(_, known)| known.key != remote.key) {
                self.sum = (0, 0);
            }
            self.target =
                Some((self.target.map_or_else(|| node.insert(&address), |old| old.0), remote));
        }
        let (peer, remote) = self.target?;
        let (post, slot) = (node.with(peer), node.job.rank * SLOT);
        if self.step % 4 == 1 {
            self.inject(node, name, random.usize(..3), random);
        }
        let stamp = self.next_stamp();
        if self.step % 4 < 2 {
            let bits = random.u32(3..21);
            self.len = random.usize(1..1 << bits).min(LONGEST);
            self.out.fill(0..self.len, stamp.seed(name));
        }
        let area = slot + 8 + (name >> 40) as usize % AREAS * LONGEST;
        let (out, place) = (self.out.part(0..self.len), [remote.at(area, self.len)]);
        let posted = match self.step % 4 {
            0 => post.tag(name).data(stamp.data()).try_send(out).inspect(|_| self.stamp = stamp),
            1 => post.flags(Flags::DELIVERY_COMPLETE).try_write(out, &place),
            2 => post.try_read(self.back.part(0..self.len), &place),
            _ => {
                self.out.write(0, &1u64.to_ne_bytes());
                let add = Update::new(AtomicOp::SUM, Datatype::UINT64, self.out.part(0..8));
                post.try_atomic(&add.fetching(self.back.part(0..8)), &[remote.at(slot, 8)])
            }
        };
        posted.ok()
    }

    pub fn finish(&mut self, name: u64, succeeded: bool, survivor: bool) {
        match (self.step % 4, succeeded) {
            (0, true) => self.stamp.reported = self.stamp.number,
            (1, _) => self.doubtful = !succeeded,
            (2, true) if !self.doubtful => {
                self.back.check(0..self.len, self.next_stamp().seed(name))
            }
            // A restarted worker does not know what its earlier lives added.
            (3, true) if survivor => {
                let old = self.back.word(0);
                assert!(
                    (self.sum.0..=self.sum.1).contains(&old),
                    "{old} is not within {:?}",
                    self.sum
                );
                self.sum = (old + 1, self.sum.1.max(old) + 1);
            }
            (3, false) => self.sum.1 += 1,
            _ => {}
        }
        self.ended[usize::from(!succeeded)] += 1;
        self.step += 1;
    }
}
