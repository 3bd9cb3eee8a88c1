//! Collective operations as rounds of sends and receives on one scratch buffer. Nothing here moves
//! data, so a plan can be checked on its own.
//!
//! Rooted operations use a binomial tree, the barrier dissemination, and allgather Bruck's
//! doubling: each takes a logarithmic number of rounds. Allreduce reduces and then broadcasts, so
//! that every member gets the same bits.

use std::ops::Range;

use weft_api::CollectiveOp;

pub type Bytes = Range<usize>;

/// Transfers that may all be under way at once; each names a member by rank.
#[derive(Default)]
pub struct Round {
    pub sends: Vec<(usize, Bytes)>,
    pub receives: Vec<(usize, Bytes)>,
    /// Afterwards, reduce the second half of the scratch buffer into the first.
    pub reduces: bool,
}

#[derive(Default)]
pub struct Plan {
    pub scratch: usize,
    /// Where the member's input goes, piece by piece.
    pub input: Vec<Bytes>,
    pub rounds: Vec<Round>,
    /// Where its output is found, piece by piece.
    pub output: Vec<Bytes>,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub size: usize,
    pub root: usize,
}

impl Position {
    /// The member's place in a tree whose root is 0.
    fn place(self) -> usize {
        (self.rank + self.size - self.root) % self.size
    }

    fn rank_at(self, place: usize) -> usize {
        (place + self.root) % self.size
    }

    /// The places in the subtree of `place`, itself first.
    fn subtree(self, place: usize) -> Range<usize> {
        place..if place == 0 {
            self.size
        } else {
            (place + (1 << place.trailing_zeros())).min(self.size)
        }
    }

    fn parent(self) -> Option<usize> {
        let place = self.place();
        (place > 0).then(|| self.rank_at(place & (place - 1)))
    }

    /// The places of the children, smallest subtree first.
    fn children(self) -> impl Iterator<Item = usize> {
        let own = self.subtree(self.place());
        doublings(own.len()).map(move |step| own.start + step)
    }

    /// A subtree's blocks, in a buffer that starts with this member's.
    fn blocks(self, place: usize, block: usize) -> Bytes {
        let subtree = self.subtree(place);
        (subtree.start - self.place()) * block..(subtree.end - self.place()) * block
    }

    /// All blocks in order of rank, in a buffer that starts with that of `first`.
    fn by_rank(self, first: usize, block: usize) -> Vec<Bytes> {
        let wrap = (self.size - first) * block;
        vec![wrap..self.size * block, 0..wrap]
    }
}

fn doublings(limit: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |step| Some(step * 2)).take_while(move |&step| step < limit)
}

fn only(bytes: Bytes) -> Vec<Bytes> {
    vec![bytes]
}

/// Data flows from the root to the leaves; `part` gives what a subtree needs.
fn down(position: Position, part: impl Fn(usize) -> Bytes) -> [Round; 2] {
    let receives =
        position.parent().map(|parent| (parent, part(position.place()))).into_iter().collect();
    let mut sends: Vec<_> =
        position.children().map(|child| (position.rank_at(child), part(child))).collect();
    sends.reverse();
    [Round { receives, ..Round::default() }, Round { sends, ..Round::default() }]
}

fn up(position: Position, part: impl Fn(usize) -> Bytes) -> [Round; 2] {
    let [first, second] = down(position, part);
    [
        Round { receives: second.sends, ..Round::default() },
        Round { sends: first.receives, ..Round::default() },
    ]
}

fn reduction(position: Position, len: usize) -> impl Iterator<Item = Round> {
    let from_child = move |child| Round {
        receives: vec![(position.rank_at(child), len..2 * len)],
        reduces: true,
        ..Round::default()
    };
    let to_parent = move |parent| Round { sends: vec![(parent, 0..len)], ..Round::default() };
    position.children().map(from_child).chain(position.parent().map(to_parent))
}

/// `len` is one member's share for gather, allgather and scatter, and its whole input otherwise.
/// Operations without a root have rank 0 as theirs.
pub fn plan(kind: CollectiveOp, position: Position, len: usize) -> Plan {
    let Position { rank, size, root } = position;
    let at_root = |pieces: Vec<Bytes>| if rank == root { pieces } else { Vec::new() };
    let (ahead, behind) = (|step| (rank + step) % size, |step| (rank + size - step) % size);
    let exchange = |to, sent, from, received| Round {
        sends: vec![(to, sent)],
        receives: vec![(from, received)],
        reduces: false,
    };
    let (whole, share) = (|_| 0..len, len / size);
    let subtree = position.subtree(position.place()).len();
    let (scratch, input, rounds, output) = match kind {
        CollectiveOp::BROADCAST => {
            let output = if rank == root { Vec::new() } else { only(0..len) };
            (len, at_root(only(0..len)), down(position, whole).into(), output)
        }
        CollectiveOp::REDUCE => {
            (2 * len, only(0..len), reduction(position, len).collect(), at_root(only(0..len)))
        }
        CollectiveOp::ALLREDUCE => (
            2 * len,
            only(0..len),
            reduction(position, len).chain(down(position, whole)).collect(),
            only(0..len),
        ),
        CollectiveOp::REDUCE_SCATTER => {
            let rounds = reduction(position, len)
                .chain(down(position, |place| position.blocks(place, share)));
            (2 * len, only(0..len), rounds.collect(), only(0..share))
        }
        CollectiveOp::SCATTER => (
            subtree * len,
            at_root(position.by_rank(root, len)),
            down(position, |place| position.blocks(place, len)).into(),
            only(0..len),
        ),
        CollectiveOp::GATHER => (
            subtree * len,
            only(0..len),
            up(position, |place| position.blocks(place, len)).into(),
            at_root(position.by_rank(root, len)),
        ),
        CollectiveOp::ALLGATHER => {
            let round = |step: usize| {
                let moved = step.min(size - step) * len;
                exchange(behind(step), 0..moved, ahead(step), step * len..step * len + moved)
            };
            (
                size * len,
                only(0..len),
                doublings(size).map(round).collect(),
                position.by_rank(rank, len),
            )
        }
        CollectiveOp::ALLTOALL => {
            // Every byte must cross once anyway, so all of them go in one round.
            let slice = |base: usize, member: usize| {
                (member, base + member * share..base + (member + 1) * share)
            };
            let sends = (1..size).map(|step| slice(0, ahead(step))).collect();
            let receives = (1..size).map(|step| slice(len, behind(step))).collect();
            let output =
                vec![len..len + rank * share, slice(0, rank).1, len + (rank + 1) * share..2 * len];
            (2 * len, only(0..len), vec![Round { sends, receives, reduces: false }], output)
        }
        _ => (
            0,
            Vec::new(),
            doublings(size).map(|step| exchange(ahead(step), 0..0, behind(step), 0..0)).collect(),
            Vec::new(),
        ),
    };
    Plan { scratch, input, rounds, output }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use super::*;

    fn input(rank: usize, len: usize) -> Vec<u8> {
        (0..len).map(|at| (rank * 31 + at * 7 + 1) as u8).collect()
    }

    /// Runs every member's plan over ordered channels, and returns their outputs.
    fn run(kind: CollectiveOp, size: usize, root: usize, len: usize) -> Vec<Vec<u8>> {
        let plans: Vec<_> =
            (0..size).map(|rank| plan(kind, Position { rank, size, root }, len)).collect();
        let mut scratches: Vec<_> = plans.iter().map(|plan| vec![0u8; plan.scratch]).collect();
        for (rank, plan) in plans.iter().enumerate() {
            assert!(plan.rounds.len() <= size.next_power_of_two().ilog2() as usize + 3);
            let positions = plan.input.iter().cloned().flatten();
            positions
                .zip(input(rank, size * len))
                .for_each(|(at, byte)| scratches[rank][at] = byte);
        }
        let mut channels: HashMap<(usize, usize), VecDeque<Vec<u8>>> = HashMap::new();
        let mut steps = vec![(0, false); size];
        for rank in (0..size).cycle().take(size * 20) {
            let ((index, sent), scratch) = (&mut steps[rank], &mut scratches[rank]);
            let Some(round) = plans[rank].rounds.get(*index) else { continue };
            if !std::mem::replace(sent, true) {
                for (to, bytes) in &round.sends {
                    channels
                        .entry((rank, *to))
                        .or_default()
                        .push_back(scratch[bytes.clone()].to_vec());
                }
            }
            if round.receives.iter().all(|(from, _)| {
                channels.get(&(*from, rank)).is_some_and(|queue| !queue.is_empty())
            }) {
                for (from, bytes) in &round.receives {
                    scratch[bytes.clone()].copy_from_slice(
                        &channels.get_mut(&(*from, rank)).unwrap().pop_front().unwrap(),
                    );
                }
                for at in (0..len).filter(|_| round.reduces) {
                    scratch[at] = scratch[at].wrapping_add(scratch[len + at]);
                }
                (*index, *sent) = (*index + 1, false);
            }
        }
        assert!(
            plans.iter().zip(&steps).all(|(plan, step)| step.0 == plan.rounds.len()),
            "{kind} is stuck"
        );
        assert!(channels.values().all(VecDeque::is_empty), "{kind} left a message behind");
        let output = |(plan, scratch): (&Plan, &Vec<u8>)| {
            plan.output.iter().cloned().flatten().map(|at| scratch[at]).collect()
        };
        plans.iter().zip(&scratches).map(output).collect()
    }

    #[test]
    fn every_plan_gives_the_defined_result() {
        for size in 1..=13 {
            let len = 2 * size;
            let all: Vec<_> = (0..size).map(|rank| input(rank, len)).collect();
            let sum: Vec<_> = (0..len)
                .map(|at| all.iter().fold(0u8, |sum, one| sum.wrapping_add(one[at])))
                .collect();
            let check = |kind, root, expected: &dyn Fn(usize) -> Vec<u8>| {
                assert_eq!(
                    run(kind, size, root, len),
                    (0..size).map(expected).collect::<Vec<_>>(),
                    "{kind} of {size}"
                );
            };
            check(CollectiveOp::BARRIER, 0, &|_| Vec::new());
            check(CollectiveOp::ALLREDUCE, 0, &|_| sum.clone());
            check(CollectiveOp::ALLGATHER, 0, &|_| all.concat());
            check(CollectiveOp::REDUCE_SCATTER, 0, &|rank| sum[2 * rank..][..2].to_vec());
            check(CollectiveOp::ALLTOALL, 0, &|rank| {
                all.iter().flat_map(|one| one[2 * rank..][..2].to_vec()).collect()
            });
            for root in 0..size {
                check(CollectiveOp::BROADCAST, root, &|rank| {
                    if rank == root { Vec::new() } else { all[root].clone() }
                });
                check(CollectiveOp::REDUCE, root, &|rank| {
                    if rank == root { sum.clone() } else { Vec::new() }
                });
                check(CollectiveOp::GATHER, root, &|rank| {
                    if rank == root { all.concat() } else { Vec::new() }
                });
                check(CollectiveOp::SCATTER, root, &|rank| {
                    input(root, size * len)[rank * len..][..len].to_vec()
                });
            }
        }
    }
}
