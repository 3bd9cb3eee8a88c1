//! Eight workers exchange checked messages, RMA and atomics while some are killed and restarted
//! at the same address, and links are cut and restored.
//!
//! Each rank keeps one worker. Pairs share a host, and workers find each other by files.

use std::collections::{HashMap, VecDeque};

use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

use crate::harness::buffer::{REMOTE, Remote};
use crate::harness::hosts::{become_host, join_host, plug};
use crate::harness::post::Update;
use crate::harness::prelude::*;
use crate::harness::process::{descriptors, fork, resident, set_env};

pub fn cases() -> Vec<Case> {
    vec![case!(kills_and_cuts, Rdm, ranks: 8, hosts: true)]
}

const LONGEST: usize = ANNOUNCED + 100 * KIB;
/// A killed worker's last write may land after its successor's first, so lives take turns at these.
const AREAS: usize = 4;
/// A peer's part of a window: a word to add to, and room to write.
const SLOT: usize = 8 + AREAS * LONGEST;
/// Ranks below this are never killed, and so can tell whether anything leaks.
const SURVIVORS: usize = 4;

fn kills_and_cuts(job: &Job) {
    set_env("FI_PEER_TIMEOUT", "1.5");
    let (host, networked) = (job.rank / 2, job.target.provider != "shm");
    if networked && job.rank.is_multiple_of(2) {
        become_host(host);
    }
    let pids = job.pids();
    if networked && !job.rank.is_multiple_of(2) {
        join_host(host, pids[job.rank - 1]);
    }
    let time = job.options.soak.unwrap_or(millis(2500));
    let (end, mut random) = (Instant::now() + time, fastrand::Rng::with_seed(job.rank as u64));
    let start = |life| fork(|| work(job, life, end));
    let (mut life, mut worker) = (1, start(1));
    let pace = time.min(millis(20_000));
    loop {
        let pause = pace.mul_f32(0.2 + 0.3 * random.f32());
        if Instant::now() + pause + pace / 4 > end {
            break;
        }
        std::thread::sleep(pause);
        if job.rank >= SURVIVORS {
            kill_process(worker, Signal::KILL).unwrap();
            let status = waitpid(Some(worker), WaitOptions::empty()).unwrap().unwrap().1;
            assert_eq!(status.terminating_signal(), Some(libc::SIGKILL), "the worker had failed");
            life += 1;
            worker = start(life);
        } else if networked && job.rank == 2 {
            plug(host, false);
            std::thread::sleep(pace.mul_f32(0.15 * random.f32()));
            plug(host, true);
        }
    }
    let status = waitpid(Some(worker), WaitOptions::empty()).unwrap().unwrap().1;
    assert_eq!(status.exit_status(), Some(0), "the worker failed");
}

fn card(rank: usize) -> Option<(Remote, Vec<u8>)> {
    let bytes = std::fs::read(format!("/dev/shm/worker{rank}")).ok()?;
    Some((Remote::from_bytes(&bytes), bytes[16..].to_vec()))
}

/// One operation at a time to one peer: a send, a write, a read of what was written, an addition.
struct Lane {
    rank: usize,
    target: Option<(PeerId, Remote)>,
    out: Buffer,
    back: Buffer,
    current: Option<(Op, Instant)>,
    step: u64,
    len: usize,
    /// The least and the most that the peer's word can be, by how the additions ended.
    sum: (u64, u64),
    /// After a failed write its bytes may still land, so the next read proves nothing.
    doubtful: bool,
    ended: [u64; 2],
}

impl Lane {
    fn post(&mut self, node: &Node, name: u64, random: &mut fastrand::Rng) -> Option<Op> {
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
        if self.step % 4 < 2 {
            let bits = random.u32(3..21);
            self.len = random.usize(1..1 << bits).min(LONGEST);
            self.out.fill(0..self.len, (name + self.step) as usize);
        }
        let area = slot + 8 + (name >> 40) as usize % AREAS * LONGEST;
        let (out, place) = (self.out.part(0..self.len), [remote.at(area, self.len)]);
        let posted = match self.step % 4 {
            0 => post.tag(name).data(self.step).try_send(out),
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

    fn finish(&mut self, name: u64, succeeded: bool, survivor: bool) {
        match (self.step % 4, succeeded) {
            (1, _) => self.doubtful = !succeeded,
            (2, true) if !self.doubtful => {
                self.back.check(0..self.len, (name + self.step - 1) as usize)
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

fn work(job: &Job, life: u64, end: Instant) -> i32 {
    let mut wish = Wish::new(Caps::TAGGED | Caps::RMA | Caps::ATOMIC).waiting(WaitObject::UNSPEC);
    wish.address = card(job.rank).map(|(_, address)| address);
    let node = job.until("free address", || job.build(&wish, job.offer(&wish), None).ok());
    let (name, survivor) = ((job.rank as u64) << 56 | life << 40, job.rank < SURVIVORS);
    let memory = node.buffer(job.size * SLOT);
    let segments = [memory.all().0];
    let region = node.register(&node.request(&segments, REMOTE).with_key(name));
    let (path, ours) = (format!("/dev/shm/worker{}", job.rank), node.remote(memory.all(), &region));
    std::fs::write(format!("{path}.new"), [ours.to_bytes(), node.address()].concat()).unwrap();
    std::fs::rename(format!("{path}.new"), path).unwrap();

    let lane = |rank| {
        let (out, back) = (node.buffer(LONGEST), node.buffer(LONGEST));
        let (target, current) = (None, None);
        Lane {
            rank,
            target,
            out,
            back,
            current,
            step: 0,
            len: 0,
            sum: (0, 0),
            doubtful: false,
            ended: [0; 2],
        }
    };
    let mut lanes: Vec<Lane> = job.others().map(lane).collect();
    let receive = |buffer: Buffer| (node.any().tag(0).ignore(u64::MAX).recv(&buffer), buffer);
    let mut inbox: VecDeque<_> = (0..16).map(|_| receive(node.buffer(LONGEST))).collect();
    let (mut last_steps, mut random) = (HashMap::new(), fastrand::Rng::with_seed(name));
    let (settled, mut baseline) = (end - end.saturating_duration_since(Instant::now()) / 2, None);

    // However slow the machine, each survivor gets some work done, and the others stay to serve it.
    let mut awaited: Vec<usize> = (0..SURVIVORS).filter(|_| survivor).collect();
    let mut finished = false;
    while !finished || !awaited.is_empty() {
        let successes: u64 = lanes.iter().map(|lane| lane.ended[0]).sum();
        let goes_on = Instant::now() < end || (survivor && successes < 100);
        if !goes_on && !finished && lanes.iter().all(|lane| lane.current.is_none()) {
            (0..SURVIVORS).filter(|_| survivor).for_each(|rank| job.tell(rank, &[]));
            finished = true;
        }
        awaited.retain(|&rank| job.try_hear(rank).is_none());
        let _ = node.queue.wait(1, Some(millis(10)));
        node.progress();
        // In the order of posting, which is the order of matching.
        while let Some(outcome) = node.take(inbox[0].0) {
            let (_, buffer) = inbox.pop_front().unwrap();
            if let Ok((entry, _)) = outcome {
                buffer.check(0..entry.len, (entry.tag + entry.data) as usize);
                let last = last_steps.insert(entry.tag, entry.data);
                assert!(last < Some(entry.data), "message {} came after {last:?}", entry.data);
            }
            inbox.push_back(receive(buffer));
        }
        for lane in &mut lanes {
            if let Some((op, since)) = lane.current {
                let Some(outcome) = node.take(op) else {
                    let (kind, rank) = (lane.step % 4, lane.rank);
                    assert!(
                        since.elapsed() < job.options.patience,
                        "step {kind} to {rank} never ended"
                    );
                    continue;
                };
                lane.finish(name, outcome.is_ok(), survivor);
            }
            let next = goes_on.then(|| lane.post(&node, name, &mut random));
            lane.current = next.flatten().map(|op| (op, Instant::now()));
        }
        if baseline.is_none() && Instant::now() > settled {
            baseline = Some((resident(), descriptors().len()));
        }
    }

    let [succeeded, failed] = [0, 1].map(|at| lanes.iter().map(|lane| lane.ended[at]).sum::<u64>());
    let (then, now) = (baseline.unwrap_or((usize::MAX / 2, 0)), (resident(), descriptors().len()));
    if survivor {
        let line = format!(
            "worker {}: {succeeded} succeeded, {failed} failed; halfway and at the end, \
             {} and {} KiB, {} and {} descriptors\n",
            job.rank,
            then.0 / KIB,
            now.0 / KIB,
            then.1,
            now.1
        );
        eprint!("{line}");
        // Halfway through the suite's few seconds, links and buffers are still being set up.
        if job.options.soak.is_some() {
            assert!(succeeded > failed, "hardly anything got through");
            assert!(now.0 < then.0 + 24 * MIB && now.1 < then.1 + 32, "something leaks");
        }
    }
    drop(node);
    0
}
