//! Bad accesses, regions that close and peers that die, while other accesses are under way.

use std::collections::VecDeque;

use super::{CAPS, DELIVERED, linked, longest, polling_and_absent, sizes};
use crate::cases::peers::give_up_quickly;
use crate::harness::buffer::REMOTE;
use crate::harness::faults::kill;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_bad_access_fails_alone, Rdm, waits: true),
        case!(a_write_lands_once_beside_a_refused_access, Rdm, waits: true),
        case!(closing_ends_writes_at_once, Rdm, waits: true),
        case!(closing_ends_reads_at_once, Rdm, waits: true),
        case!(a_key_leads_to_its_newest_region, Rdm, waits: true),
        case!(a_write_reaches_one_region_with_its_key, Rdm, waits: true),
        case!(a_killed_target_fails_its_accesses, Rdm, mortal: true),
    ]
}

/// Each bad access stands between two writes that overlap, and a read of those follows.
fn a_bad_access_fails_alone(job: &Job) {
    polling_and_absent(job, Wish::new(CAPS).ordered(Order::WAW | Order::RAW), |node| {
        for (round, len) in sizes(node).into_iter().enumerate() {
            // New regions, since an initiator learns the bounds of one from its first failure.
            let (good, guarded) = (node.window(node.buffer(len)), node.buffer(len + 8));
            let inside = guarded.part(0..len);
            let open = |access| node.register(&node.request(&[inside.0], access));
            let regions = [REMOTE, REMOTE, Access::REMOTE_READ, Access::REMOTE_WRITE].map(open);
            let [first, second, read_only, write_only] =
                regions.each_ref().map(|region| node.share(inside, region)[1]);
            let closed = node.share(inside, &open(REMOTE))[1];
            node.barrier();
            let mistakes = [
                (true, closed.at(0, len), Errno::EKEYREJECTED),
                (true, first.at(8, len), Errno::EACCES),
                (true, read_only.at(0, len), Errno::EACCES),
                (false, closed.at(0, len), Errno::EKEYREJECTED),
                (false, second.at(8, len), Errno::EACCES),
                (false, write_only.at(0, len), Errno::EACCES),
            ];
            if job.rank == 0 {
                let (peer, remote) = (node.to(1).flags(DELIVERED), good.of[1]);
                let (around, spare) = (len.min(64 * KIB), node.payload(round, len));
                for (seed, (writes, bad, errno)) in mistakes.into_iter().enumerate() {
                    let (old, new) = (node.payload(seed, around), node.payload(9, around / 2));
                    let back = node.buffer(around);
                    let before = peer.write(&old, &[remote.at(0, around)]);
                    let mistake = match writes {
                        true => peer.write(&spare, &[bad]),
                        false => node.to(1).read(&spare, &[bad]),
                    };
                    let after = peer.write(&new, &[remote.at(0, new.len)]);
                    let read = node.to(1).read(&back, &[remote.at(0, around)]);
                    let error = node.failed(mistake).error;
                    assert_eq!(error.errno(), errno, "mistake {seed} of {len} bytes: {error}");
                    node.all_done([before, after, read]);
                    back.check(0..new.len, 9);
                    assert!(back.read(new.len..around) == old.read(new.len..around));
                    job.tell(1, &[]);
                }
                spare.holds(round);
            } else {
                mistakes.iter().for_each(|_| _ = node.hear(0));
            }
            guarded.untouched(0..guarded.len);
        }
    });
}

/// The target changes what was written as soon as it sees it. The initiator stays out of the library
/// from before the other region closes, so it still has what it learnt of that.
fn a_write_lands_once_beside_a_refused_access(job: &Job) {
    let node = linked(job, CAPS);
    let len = 4 * KIB;
    for round in 0..6 {
        let (good, mut closing) =
            (node.window(node.buffer(len)), node.window(node.payload(0, len)));
        if job.rank == 1 {
            node.hear(0);
            closing.region = None;
            job.tell(0, &[]);
            node.until("write", || (good.buffer.bytes() == pattern(1, len)).then_some(()));
            good.buffer.fill(0..len, 2);
            job.tell(0, &[]);
            node.barrier();
            good.buffer.holds(2);
            continue;
        }
        let (peer, out, spare) =
            (node.to(1).flags(DELIVERED), node.payload(1, len), node.payload(0, len));
        let (open, closed) = ([good.of[1].at(0, len)], [closing.of[1].at(0, len)]);
        // The first accesses ask for the regions, and the later ones connect.
        (0..3).for_each(|_| node.all_done([&open, &closed].map(|to| peer.write(&spare, to))));
        job.tell(1, &[]);
        job.hear(1);
        let write = node.to(1).flags(DELIVERED | Flags::MORE).write(&out, &open);
        let refused = match round % 2 {
            0 => peer.write(&spare, &closed),
            _ => node.to(1).read(&spare, &closed),
        };
        node.hear(1);
        node.done(write);
        assert_eq!(node.failed(refused).error.errno(), Errno::EKEYREJECTED);
        node.barrier();
    }
}

/// Keeps an access going on each buffer until one fails, and tells the target once one has ended.
fn repeat_until_refused(node: &Node, buffers: &[Buffer], post: impl Fn(&Buffer) -> Op) {
    node.done(post(&buffers[0]));
    let mut under_way: VecDeque<_> = buffers.iter().map(|buffer| (post(buffer), buffer)).collect();
    node.job.tell(1, &[]);
    let mut is_refused = false;
    while let Some((op, buffer)) = under_way.pop_front() {
        if let Err(failure) = node.outcome(op) {
            assert_eq!(failure.error.errno(), Errno::EKEYREJECTED, "{failure:?}");
            is_refused = true;
        } else if !is_refused {
            under_way.push_back((post(buffer), buffer));
        }
    }
}

fn closing_ends_writes_at_once(job: &Job) {
    polling_and_absent(job, CAPS, |node| {
        for len in sizes(node) {
            let mut window = node.window(node.buffer(len));
            if job.rank == 0 {
                let (remote, buffers) =
                    ([window.of[1].at(0, len)], [1, 1].map(|seed| node.payload(seed, len)));
                let peer = node.to(1).flags(DELIVERED);
                repeat_until_refused(node, &buffers, |buffer| peer.write(buffer, &remote));
                node.barrier();
            } else {
                node.hear(0);
                window.region = None;
                window.buffer.fill(0..len, 2);
                node.barrier();
                window.buffer.holds(2);
            }
        }
    });
}

fn closing_ends_reads_at_once(job: &Job) {
    polling_and_absent(job, CAPS, |node| {
        for len in sizes(node) {
            let mut window = node.window(node.payload(1, len));
            if job.rank == 0 {
                let (remote, buffers) =
                    ([window.of[1].at(0, len)], [len; 2].map(|len| node.buffer(len)));
                repeat_until_refused(node, &buffers, |buffer| node.to(1).read(buffer, &remote));
                buffers.iter().for_each(|buffer| buffer.holds_parts_of(1));
            } else {
                node.hear(0);
                window.region = None;
                // The end first, which a read that went on would have yet to reach.
                window.buffer.fill(len - 8..len, 2);
                window.buffer.fill(0..len, 2);
            }
            node.barrier();
        }
    });
}

/// The initiator does not poll between the regions, so it still has what it learnt of the last.
fn a_key_leads_to_its_newest_region(job: &Job) {
    const KEY: u64 = 7;
    polling_and_absent(job, Wish::new(CAPS).by_offset(), |node| {
        let lengths = [sizes(node), vec![64 * KIB, 8]].concat();
        let buffers: Vec<_> = lengths.iter().map(|&len| node.buffer(len)).collect();
        for (seed, buffer) in buffers.iter().enumerate() {
            let (len, segments) = (buffer.len, [buffer.all().0]);
            let _region = node.register(&node.request(&segments, REMOTE).with_key(KEY));
            job.barrier();
            if job.rank == 0 {
                let (out, peer) = (node.payload(seed, len), node.to(1).flags(DELIVERED));
                let remote = RemoteSegment { address: 0, len, key: KEY };
                node.done(peer.write(&out, &[remote]));
                node.done(node.to(1).read(buffer, &[remote]));
                node.failed(peer.write(&out, &[RemoteSegment { address: 8, ..remote }]));
            }
            node.barrier();
        }
        buffers.iter().enumerate().for_each(|(seed, buffer)| buffer.holds(seed));
    });
}

/// The key goes to a new region as soon as the first of several writes shows in the old one.
fn a_write_reaches_one_region_with_its_key(job: &Job) {
    const KEY: u64 = 7;
    const WRITES: usize = 4;
    polling_and_absent(job, Wish::new(CAPS).by_offset(), |node| {
        for len in sizes(node).repeat(2) {
            let (out, buffers) =
                (node.payload(1, len), [(); 2].map(|()| node.buffer(WRITES * len)));
            let open =
                |it: &Buffer| node.register(&node.request(&[it.all().0], REMOTE).with_key(KEY));
            let at = |slot: usize| [RemoteSegment { address: (slot * len) as u64, len, key: KEY }];
            let (blank, mut region) = (buffers[0].read(0..len), open(&buffers[0]));
            node.barrier();
            if job.rank == 0 {
                // The first accesses ask for the region, and the later ones connect.
                let peer = node.to(1).flags(DELIVERED);
                (0..3).for_each(|_| _ = node.done(peer.write(buffers[0].part(0..len), &at(0))));
                let writes: Vec<_> = (0..WRITES).map(|slot| peer.write(&out, &at(slot))).collect();
                let errors = writes.into_iter().map(|write| node.outcome(write).err());
                let errors: Vec<_> = errors.map(|it| it.map(|it| it.error.errno())).collect();
                assert!(errors.iter().flatten().all(|&it| it == Errno::EKEYREJECTED), "{errors:?}");
                job.tell(1, &errors.iter().map(|it| it.is_none().into()).collect::<Vec<_>>());
            } else {
                let shows = || (buffers[0].read(0..8) != blank[..8]).then_some(());
                if node.is_absent {
                    job.until("write", shows)
                } else {
                    node.until("write", shows)
                }
                drop(region);
                region = open(&buffers[1]);
                for (slot, has_succeeded) in node.hear(0).into_iter().enumerate() {
                    let found = buffers.each_ref().map(|it| it.read(slot * len..(slot + 1) * len));
                    assert!(found.contains(&blank), "write {slot} of {len} bytes reached both");
                    assert!(has_succeeded == 0 || found.contains(&out.bytes()));
                }
            }
            node.barrier();
            drop(region);
        }
    });
}

fn a_killed_target_fails_its_accesses(job: &Job) {
    give_up_quickly(job);
    let (pids, mut node) = (job.pids(), linked(job, CAPS));
    node.lingers = false;
    let len = longest(&node);
    let window = node.window(node.payload(1, len));
    if job.rank == 1 {
        node.hear(0);
        unreachable!("no word comes");
    }
    // Writes change nothing, so a read has one right result.
    let post_each = |lengths: Vec<usize>| -> Vec<_> {
        let post = |len| {
            let (remote, back) = ([window.of[1].at(0, len)], node.buffer(len));
            let write = node.to(1).flags(DELIVERED).try_write(window.buffer.part(0..len), &remote);
            (write, node.to(1).try_read(&back, &remote), back)
        };
        lengths.into_iter().map(post).collect()
    };
    let succeeds = |op: Result<Op>| op.is_ok_and(|op| node.outcome(op).is_ok());
    for (write, read, _back) in post_each(vec![64 * KIB]) {
        assert!(succeeds(write) && succeeds(read));
    }
    let under_way = post_each(sizes(&node).into_iter().rev().collect());
    kill(job, pids[1]);
    let late = post_each(sizes(&node));
    for (write, read, back) in under_way {
        succeeds(write);
        if succeeds(read) {
            back.holds(1);
        }
    }
    for (write, read, back) in late {
        assert!(!succeeds(write) && !succeeds(read), "{} bytes reached a dead peer", back.len);
    }
}
