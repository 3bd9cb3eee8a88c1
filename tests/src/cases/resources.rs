//! Memory and descriptors: flat under churn, and survivable when they run out. Rank 0 serves.

use rustix::process::{Resource as Limit, Rlimit, getrlimit, setrlimit};

use crate::harness::prelude::*;
use crate::harness::process::{descriptors, processor_time, resident};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_flood_is_held_back, Reliable),
        case!(clients_come_and_go, Rdm),
        case!(a_peer_costs_one_descriptor_until_it_is_removed, Rdm),
        case!(what_departed_clients_leave_is_bounded, Rdm, only: Some("shm")),
        case!(closing_gives_everything_back, Reliable, ranks: 1),
        case!(descriptors_run_out_and_come_back, Rdm, waits: true),
        case!(memory_runs_out_and_comes_back, Rdm),
        case!(a_limit_on_file_sizes_is_an_error, Rdm, ranks: 1, only: Some("shm")),
    ]
}

/// The peers live on, and nothing that either side sends around a removal is lost.
fn a_peer_costs_one_descriptor_until_it_is_removed(job: &Job) {
    const PEERS: usize = 8;
    const ROUNDS: usize = 60;
    crate::harness::process::set_env("FI_AV_REMOVE_CLEANUP", "1");
    let mut node = job.alone(Caps::TAGGED | Caps::DIRECTED_RECV);
    node.lingers = true;
    if job.rank == 1 {
        let server = node.insert(&node.swap(&node.address())[0]);
        let endpoints: Vec<_> = (0..=PEERS).map(|_| node.sibling(&node.info, &[])).collect();
        endpoints.iter().for_each(|endpoint| job.tell(0, &endpoint.address().unwrap()));
        for round in 0..ROUNDS as u64 {
            let rooms = endpoints.iter().map(|_| node.buffer(8)).collect::<Vec<_>>();
            let post = |(it, room)| node.with(server).via(it).tag(round).recv(room);
            node.all_done(endpoints.iter().zip(&rooms).map(post).collect::<Vec<_>>());
            rooms.iter().for_each(|room| room.holds(round as usize));
        }
        return node.barrier();
    }
    node.swap(&node.address());
    let addresses: Vec<_> = (0..=PEERS).map(|_| node.hear(1)).collect();
    let send = |address: &Vec<u8>, round: usize| {
        let peer = node.insert(address);
        node.with(peer).tag(round as u64).flags(Flags::DELIVERY_COMPLETE).give(round, 8);
        peer
    };
    let first = send(&addresses[0], 0);
    // What the first peer makes, and a parked endpoint, come to stay.
    let base = descriptors().len() + 3;
    let peers: Vec<_> = addresses[1..].iter().map(|address| send(address, 0)).collect();
    let rails = if job.target.provider.contains("mrail") { 2 } else { 1 };
    node.until("one descriptor each", || {
        (descriptors().len() <= base + PEERS * rails).then_some(())
    });
    peers.iter().for_each(|&peer| node.vector().remove(peer).unwrap());
    node.until("return of the descriptors", || (descriptors().len() <= base).then_some(()));
    node.vector().remove(first).unwrap();
    for round in 1..ROUNDS {
        // An address comes back at each stage of its link's closing.
        std::thread::sleep(Duration::from_micros(round as u64 % 20 * 400));
        for address in &addresses {
            let peer = node.insert(address);
            node.with(peer).tag(round as u64).inject(&pattern(round, 8));
            node.vector().remove(peer).unwrap();
        }
    }
    node.barrier();
}

/// Short messages that nobody receives, until the sender can post no more for a while.
fn a_flood_is_held_back(job: &Job) {
    if job.options.largest < 64 * MIB {
        job.skip("transfers this long are left out");
    }
    crate::harness::process::set_env("FI_UNEXPECTED_MEMORY", "32m");
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    let (before, payload) = (resident(), pattern(0, 200));
    // The ranks meet after each batch, so that the patience is for a batch and not for the flood.
    const BATCH: u64 = 4096;
    let mut count = 0;
    while count % BATCH == 0 {
        assert!(count < 1 << 20, "nothing holds the flood back");
        let (start, mut last) = (count, Instant::now());
        if job.rank == 1 {
            node.until("end to the batch", || {
                while count < start + BATCH && node.to(0).tag(count).try_inject(&payload).is_ok() {
                    (count, last) = (count + 1, Instant::now());
                }
                (count == start + BATCH || last.elapsed() > millis(200)).then_some(())
            });
        }
        count = u64::from_ne_bytes(node.swap(&count.to_ne_bytes()).remove(1).try_into().unwrap());
        if count == start {
            break;
        }
    }
    assert!(resident() < before + 128 * MIB, "it took {} MiB", (resident() - before) / MIB);
    // Enough to let the last ones through, which must still be there.
    for tag in (0..count / 6).chain(count - 10..count) {
        if job.rank == 0 {
            node.any().tag(tag).get(0, 200);
        }
        if tag % BATCH == 0 {
            node.barrier();
        }
    }
}

fn a_limit_on_file_sizes_is_an_error(job: &Job) {
    let (wish, before) = (Wish::new(Caps::TAGGED), getrlimit(Limit::Fsize));
    let info = job.offer(&wish);
    setrlimit(Limit::Fsize, Rlimit { current: Some(MIB as u64), ..before }).unwrap();
    let error = job.build(&wish, info.clone(), None).err().expect("its pool is larger");
    assert_eq!(error.errno(), Errno::ENOSPC);
    assert!(error.to_string().contains("`ulimit -f` allows 1048576"), "{error}");
    setrlimit(Limit::Fsize, before).unwrap();
    job.build(&wish, info, None).unwrap();
}

fn clients_come_and_go(job: &Job) {
    const BATCH: usize = 25;
    if job.rank == 1 {
        let server = job.hear(0);
        for seed in 0..3 * BATCH {
            let node = job.alone(Caps::TAGGED);
            let (peer, address) = (node.with(node.insert(&server)), node.address());
            peer.tag(0).inject(&address);
            peer.tag(1).give(seed, ANNOUNCED);
            node.get(seed, ANNOUNCED);
        }
        return job.tell(0, &[]);
    }
    let node = job.alone(Caps::TAGGED);
    job.tell(1, &node.address());
    let (idle, address) = (descriptors().len(), node.buffer(256));
    let mut sizes = Vec::new();
    for seed in 0..3 * BATCH {
        let len = node.done(node.any().tag(0).recv(&address)).len;
        let client = node.insert(&address.read(0..len));
        node.any().tag(1).get(seed, ANNOUNCED);
        let reply = node.payload(seed, ANNOUNCED);
        // The client may close before its last acknowledgement is through.
        let _ = node.outcome(node.with(client).tag(seed as u64).send(&reply));
        node.vector().remove(client).unwrap();
        sizes.push(resident());
    }
    node.hear(1);
    node.until("return of the descriptors", || (descriptors().len() <= idle + 4).then_some(()));
    let grown = resident().saturating_sub(sizes[BATCH]);
    assert!(grown < 2 * MIB, "{} clients left {} KiB behind", 2 * BATCH, grown / KIB);
}

/// Each client brings a window of its own, and nobody receives until one is held back.
fn what_departed_clients_leave_is_bounded(job: &Job) {
    crate::harness::process::set_env("FI_UNEXPECTED_MEMORY", "64m");
    if job.options.largest < 64 * MIB {
        job.skip("transfers this long are left out");
    }
    const LEN: usize = 100 * KIB;
    const EACH: usize = 10;
    const CALL: usize = 1000;
    if job.rank == 0 {
        let node = job.alone(Caps::TAGGED);
        job.tell(1, &node.address());
        let mut clients = 0;
        while clients == 0 || node.hear(1).is_empty() {
            (0..2).for_each(|_| node.get(CALL, 8));
            clients += 1;
        }
        assert_eq!(job.log().matches("new peers are held back").count(), 1);
        (0..clients * EACH).for_each(|number| _ = node.any().tag(0).get(number / EACH, LEN));
        // The service thread opens the window, now that there is room.
        node.linger(millis(300));
        node.get(CALL, 8);
        node.hear(1);
        job.tell(1, &[]);
        job.hear(1);
        return (0..EACH / 2).for_each(|_| _ = node.any().tag(0).get(clients - 1, LEN));
    }
    let server = job.hear(0);
    for client in 0..140 {
        let node = job.alone(Caps::TAGGED);
        let (peer, buffer) = (node.with(node.insert(&server)), node.payload(client, LEN));
        // Its answer follows those to all that was sent before.
        let call = || peer.tag(CALL as u64).flags(Flags::MATCH_COMPLETE).give(CALL, 8);
        call();
        let sends = [(); EACH].map(|()| peer.tag(0).flags(Flags::DELIVERY_COMPLETE).send(&buffer));
        call();
        let kept = sends.iter().filter(|&&send| !node.pending(send)).count();
        if kept == EACH {
            node.all_done(sends);
            job.tell(0, &[]);
            continue;
        }
        assert!(client >= 128, "client {client} was held back");
        assert_eq!(kept, 256 * KIB / LEN, "its first credits");
        job.tell(0, &[1]);
        node.all_done(sends);
        call();
        // More than its first credits, to a server that is out of the library and repays none.
        job.barrier();
        node.all_done((0..EACH / 2).map(|_| peer.tag(0).send(&buffer)));
        return job.tell(0, &[]);
    }
    panic!("no client was held back");
}

fn closing_gives_everything_back(job: &Job) {
    let cycle = || {
        let node = job.alone(Wish::new(Caps::MSG).waiting(WaitObject::FD));
        let buffer = node.buffer(8);
        node.any().recv(&buffer);
        drop(node);
    };
    (0..3).for_each(|_| cycle());
    let before = (descriptors().len(), resident());
    (0..30).for_each(|_| cycle());
    job.until("return of the descriptors", || (descriptors().len() <= before.0).then_some(()));
    assert!(resident() < before.1 + 2 * MIB, "memory grew from {} to {}", before.1, resident());
}

/// Lowers a limit for the length of `body`.
fn limited<T>(resource: Limit, limit: usize, body: impl FnOnce() -> T) -> T {
    let usual = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..usual }).unwrap();
    let value = body();
    setrlimit(resource, usual).unwrap();
    value
}

fn descriptors_run_out_and_come_back(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED).waiting(WaitObject::UNSPEC));
    if job.rank == 1 {
        node.hear(0);
        let payload = node.payload(1, 8);
        let send = node.to(0).tag(1).flags(Flags::MATCH_COMPLETE).send(&payload);
        job.tell(0, &[]);
        return node.all_done([send]);
    }
    let _ = node.queue.wait(1, Some(millis(1)));
    // Not below what is open: poll(2) refuses to watch more descriptors than the limit.
    let limit = descriptors().len() + 8;
    let used = limited(Limit::Nofile, limit, || {
        let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        if let Ok(info) = job.discover(&Wish::new(Caps::TAGGED), Query::default()) {
            refusal(job.build(&Wish::new(Caps::TAGGED), info, None));
        }
        job.tell(1, &[]);
        job.hear(1);
        let before = processor_time();
        let _ = node.queue.wait(1, Some(millis(400)));
        processor_time() - before
    });
    // A device needs no descriptor for the caller, so this has a handshake in it, which is slow on
    // the emulator that the patience is raised for.
    let allowed = millis(60) * job.options.patience.as_secs().div_ceil(20).pow(2).min(4) as u32;
    assert!(used < allowed, "it spun for {used:?}");
    node.get(1, 8);
    let complaints = job.log().lines().filter(|line| line.contains("escriptor")).count();
    // A transport with one socket or one device for all peers needs no further descriptor.
    let needed = !["ofi_rxd", "verbs", "efa"].iter().any(|name| job.target.provider.contains(name));
    assert!(!needed || (1..=2).contains(&complaints), "{complaints} messages about descriptors");
}

fn memory_runs_out_and_comes_back(job: &Job) {
    if job.options.memory.iter().any(|kind| kind != "host") {
        job.skip("the device runtimes need memory too");
    }
    let node = job.open(Caps::TAGGED);
    let (len, count) = (job.options.largest.min(30 * KIB), 800);
    node.greet(job.other());
    if job.rank == 1 {
        let buffer = node.payload(0, len);
        node.hear(0);
        let mut sends = Vec::new();
        for number in 0..count {
            sends.push(node.to(0).tag(0).send(&buffer));
            // Paced, so that it always has the credit that the receiver gives.
            if number % 8 == 7 {
                node.to(0).tag(1).flags(Flags::MATCH_COMPLETE).give(0, 0);
            }
        }
        return node.all_done(sends);
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
    let data: usize = data.trim_end_matches("kB").trim().parse().unwrap();
    limited(Limit::Data, data * KIB + 12 * MIB, || {
        job.tell(1, &[]);
        (0..count / 8).for_each(|_| node.get(1, 0));
    });
    (0..count).for_each(|_| node.get(0, len));
    assert_eq!(job.log().matches("memory is running out").count(), 1);
}
