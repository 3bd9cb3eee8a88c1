//! Eight workers exchange checked messages, RMA and atomics while some are killed or leave in order
//! and are restarted at the same address, connections are reset, and links are cut and restored.
//!
//! Each rank keeps one worker. Pairs share a host, and workers find each other by files.

mod inbox;
mod lane;

use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

use self::inbox::Inbox;
use self::lane::Lane;
use crate::harness::buffer::{REMOTE, Remote};
use crate::harness::faults::reset_connections;
use crate::harness::hosts::{become_host, join_host, plug};
use crate::harness::prelude::*;
use crate::harness::process::{descriptors, fork, resident, set_env};

pub fn cases() -> Vec<Case> {
    vec![case!(kills_and_cuts, Rdm, ranks: RANKS, hosts: true)]
}

const RANKS: usize = 8;
const LONGEST: usize = ANNOUNCED + 100 * KIB;
/// A killed worker's last write may land after its successor's first, so lives take turns at these.
const AREAS: usize = 4;
/// A peer's part of a window: a word to add to, and room to write.
const SLOT: usize = 8 + AREAS * LONGEST;
/// Ranks below this are never killed, and so can tell whether anything leaks.
const SURVIVORS: usize = 4;
/// Ranks below this meet no fault of their own, so all that a leaving worker owes them arrives.
const SHELTERED: usize = 2;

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
        std::thread::sleep(pause / 2);
        if job.rank >= SHELTERED && random.bool() {
            reset_connections(worker);
        }
        std::thread::sleep(pause / 2);
        if job.rank >= SURVIVORS {
            let is_killed = (life + job.rank as u64).is_multiple_of(2);
            match is_killed {
                true => kill_process(worker, Signal::KILL).unwrap(),
                false => job.tell(job.rank, &[]),
            }
            let status = waitpid(Some(worker), WaitOptions::empty()).unwrap().unwrap().1;
            let expected = if is_killed { (None, Some(libc::SIGKILL)) } else { (Some(0), None) };
            let found = (status.exit_status(), status.terminating_signal());
            assert_eq!(found, expected, "the worker had failed");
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

/// Leaves the number of each lane's last message that is owed to its peer.
fn write_farewell(name: u64, lanes: &[Lane]) {
    let mut owed = [0; RANKS];
    // Of a peer that was never reached, closing only warns.
    for lane in lanes.iter().filter(|lane| lane.ended[0] > 0 && lane.stamp.reported > lane.told) {
        owed[lane.rank] = lane.stamp.reported;
    }
    write_whole(&format!("farewell{name}"), &owed.map(u32::to_ne_bytes).concat());
}

/// The names of the workers that have left in order, each with its last message to this rank.
fn farewells(rank: usize) -> Vec<(u64, u32)> {
    let read = |file: std::fs::DirEntry| {
        let name = file.file_name().to_str()?.strip_prefix("farewell")?.parse().ok()?;
        let owed = std::fs::read(file.path()).unwrap();
        Some((name, u32::from_ne_bytes(owed.as_chunks().0[rank])))
    };
    std::fs::read_dir("/dev/shm").unwrap().flatten().filter_map(read).collect()
}

fn write_whole(file: &str, bytes: &[u8]) {
    std::fs::write(format!("/dev/shm/{file}.new"), bytes).unwrap();
    std::fs::rename(format!("/dev/shm/{file}.new"), format!("/dev/shm/{file}")).unwrap();
}

fn rank_of(name: u64) -> usize {
    (name >> 56) as usize
}

/// Reads the queue, and checks the messages and the errors that have no context.
fn take_in(node: &Node, inbox: &mut Inbox, lanes: &mut [Lane]) {
    node.progress();
    while let Some(entry) = node.take_unsolicited() {
        let failure = entry.expect_err("an entry that nobody expected");
        let concerns = |lane: &&mut Lane| {
            failure.source == PeerId::ANY || lane.target.is_some_and(|it| it.0 == failure.source)
        };
        for lane in lanes.iter_mut().filter(concerns) {
            match failure.completion.flags.contains(Flags::RECV) {
                true => inbox.note_loss(lane.rank),
                false => lane.told = lane.stamp.number,
            }
        }
    }
    inbox.check(node);
}

fn work(job: &Job, life: u64, end: Instant) -> i32 {
    let caps = Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::SOURCE;
    let mut wish = Wish::new(caps).waiting(WaitObject::UNSPEC);
    wish.address = card(job.rank).map(|(_, address)| address);
    let node = job.until("free address", || job.build(&wish, job.offer(&wish), None).ok());
    let (name, survivor) = ((job.rank as u64) << 56 | life << 40, job.rank < SURVIVORS);
    let memory = node.buffer(job.size * SLOT);
    let segments = [memory.all().0];
    let region = node.register(&node.request(&segments, REMOTE).with_key(name));
    let ours = node.remote(memory.all(), &region);
    write_whole(&format!("worker{}", job.rank), &[ours.to_bytes(), node.address()].concat());

    let mut lanes: Vec<Lane> = job.others().map(|rank| Lane::new(&node, rank)).collect();
    let (mut inbox, mut random) = (Inbox::new(&node), fastrand::Rng::with_seed(name));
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
        take_in(&node, &mut inbox, &mut lanes);
        if !survivor && job.try_hear(job.rank).is_some() {
            lanes.iter_mut().for_each(|lane| lane.inject(&node, name, 20, &mut random));
            write_farewell(name, &lanes);
            if random.bool() {
                std::process::exit(0);
            }
            break;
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

    let farewells = if job.rank < SHELTERED { farewells(job.rank) } else { Vec::new() };
    for &(name, last) in &farewells {
        job.until(format!("message {last} of {name:#x}, which left in order"), || {
            take_in(&node, &mut inbox, &mut lanes);
            inbox.accounts_for(name, last).then_some(())
        });
    }

    let [succeeded, failed] = [0, 1].map(|at| lanes.iter().map(|lane| lane.ended[at]).sum::<u64>());
    let (then, now) = (baseline.unwrap_or((usize::MAX / 2, 0)), (resident(), descriptors().len()));
    if survivor {
        let line = format!(
            "worker {}: {succeeded} succeeded, {failed} failed, {} gaps reported; \
             halfway and at the end, {} and {} KiB, {} and {} descriptors\n",
            job.rank,
            inbox.gaps,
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
