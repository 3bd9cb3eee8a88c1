//! Memory regions: keys, addressing, and the checks on every remote access.

use crate::harness::buffer::REMOTE;
use crate::harness::post::Update;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(the_caller_chooses_keys, Rdm),
        case!(virtual_addresses_and_the_providers_keys, Rdm),
        case!(several_segments_are_one_region, Rdm),
        case!(the_whole_address_space, Rdm),
        case!(bad_accesses_fail_and_change_nothing, Rdm),
        case!(closing_revokes, Rdm),
        case!(closing_stops_a_transfer, Rdm),
    ]
}

const CAPS: Caps = Caps::MSG.union(Caps::RMA);
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

/// Writes a payload to the other rank and reads it back.
fn round_trip(node: &Node, seed: usize, remote: RemoteSegment) {
    let (out, back) = (node.payload(seed, remote.len), node.buffer(remote.len));
    node.done(node.to(node.job.other()).flags(DELIVERED).write(&out, &[remote]));
    node.done(node.to(node.job.other()).read(&back, &[remote]));
    back.holds(seed);
    node.barrier();
}

fn the_caller_chooses_keys(job: &Job) {
    let node = job.open(Wish::new(CAPS).by_offset());
    for (key, offset) in [(0, 0), (1, 0), (0x7FFF_1234_5678, 0), (u64::MAX - 1, 4096)] {
        let buffer = node.buffer(64);
        let segments = [buffer.all().0];
        let request = node.request(&segments, REMOTE).with_key(key).with_offset(offset);
        let region = node.register(&request);
        assert_eq!(region.key(), key);
        // SAFETY: the buffer outlives any region.
        assert_eq!(refusal(unsafe { node.domain.clone().register(&request) }), Errno::ENOKEY);
        node.barrier();
        round_trip(&node, 3, RemoteSegment { address: offset + 16, len: 32, key });
        buffer.check(16..48, 3);
    }
}

fn virtual_addresses_and_the_providers_keys(job: &Job) {
    let modes = MrMode::VIRT_ADDR | MrMode::PROV_KEY | MrMode::ALLOCATED;
    let node = job.open(Wish::new(CAPS).with(|wish| wish.mr_mode = modes));
    let windows = [(); 8].map(|()| node.window(node.buffer(64)));
    for (seed, window) in windows.iter().enumerate() {
        assert_eq!(window.of[job.rank].address, window.buffer.address() as u64);
        round_trip(&node, seed, window.of[job.other()].at(8, 56));
        window.buffer.check(8..64, seed);
    }
    if job.target.complete {
        // Keys that could be guessed would lie close together, or be the same in each process.
        let mut keys: Vec<u64> =
            windows.iter().flat_map(|w| &w.of).map(|remote| remote.key).collect();
        keys.sort();
        assert!(keys.windows(2).all(|pair| pair[1] - pair[0] > 1 << 24), "{keys:x?}");
    }
}

fn several_segments_are_one_region(job: &Job) {
    let node =
        job.open(Wish::new(CAPS).by_offset().with(|wish| wish.hints.domain.mr_iov_limit = 3));
    for part in [5, 100 * KIB + 1] {
        let buffers = [(); 3].map(|()| node.buffer(part));
        let region = node.register(&node.request(&buffers.each_ref().map(|b| b.all().0), REMOTE));
        let remote = node.share(buffers[0].all(), &region)[job.other()];
        round_trip(&node, part, remote.at(2, 3 * part - 3));
        let whole = buffers.each_ref().map(Buffer::bytes).concat();
        assert!(whole == [vec![0; 2], pattern(part, 3 * part - 3), vec![0]].concat());
    }
}

/// What MPICH does for dynamic windows, and OpenSHMEM for its heap.
fn the_whole_address_space(job: &Job) {
    if job.options.memory != ["host"] {
        job.skip("it is for host memory");
    }
    let wish = Wish::new(CAPS).by_offset();
    let node = job.open(wish.with(|wish| wish.hints.domain.mr_mode -= MrMode::ALLOCATED));
    let everything = [Segment { base: std::ptr::null_mut(), len: usize::MAX }];
    let region = node.register(&node.request(&everything, REMOTE));
    let buffer = node.buffer(MIB);
    let theirs = node.swap(&buffer.address().to_ne_bytes()).remove(job.other());
    let address = u64::from_ne_bytes(theirs.try_into().unwrap());
    let key = node.share(buffer.all(), &region)[job.other()].key;
    round_trip(&node, 1, RemoteSegment { address, len: MIB, key });
    buffer.holds(1);
}

fn bad_accesses_fail_and_change_nothing(job: &Job) {
    let node = job.open(CAPS | Caps::ATOMIC);
    for len in [8, ANNOUNCED] {
        let memory = node.buffer(3 * len);
        let middle = memory.part(len..2 * len);
        let open = |access| node.register(&node.request(&[middle.0], access));
        let regions = [REMOTE, Access::REMOTE_READ, Access::REMOTE_WRITE].map(open);
        let [both, read_only, write_only] = regions.each_ref().map(|r| node.share(middle, r)[1]);
        if job.rank == 0 {
            let (out, back, good) = (node.payload(1, len), node.buffer(len), both.at(0, len));
            let peer = node.to(1).flags(DELIVERED);
            let sum = Update::new(AtomicOp::SUM, Datatype::UINT64, out.part(0..8));
            for bad in [
                RemoteSegment { key: good.key ^ 0x5555, ..good },
                RemoteSegment { address: good.address + 8, ..good },
                RemoteSegment { address: good.address.wrapping_sub(8), ..good },
                RemoteSegment { address: u64::MAX - 7, ..good },
            ] {
                let flags = node.failed(peer.write(&out, &[bad])).completion.flags;
                assert!(flags.contains(Flags::RMA | Flags::WRITE), "{flags:?}");
                node.failed(node.to(1).read(&back, &[bad]));
                if len == 8 {
                    node.failed(peer.atomic(&sum, &[bad]));
                }
                if node.info.tx.rma_iov_limit > 1 {
                    let split = [RemoteSegment { len: len / 2, ..good }, bad];
                    node.failed(peer.write(vec![out.part(0..len / 2), out.all()], &split));
                }
            }
            node.failed(peer.write(&out, &[read_only.at(0, len)]));
            node.failed(peer.atomic(&sum, &[read_only.at(0, 8)]));
            node.failed(node.to(1).read(&back, &[write_only.at(0, len)]));
            back.untouched(0..len);
        }
        node.barrier();
        memory.untouched(0..3 * len);
        node.barrier();
        let both = node.share(middle, &regions[0])[job.other()];
        round_trip(&node, 2, both.at(0, len));
        memory.check(len..2 * len, 2);
    }
}

fn closing_revokes(job: &Job) {
    let node = job.open(CAPS);
    let mut window = node.window(node.buffer(64));
    let remote = window.of[job.other()].at(0, 64);
    round_trip(&node, 1, remote);
    window.region = None;
    node.barrier();
    let buffer = node.payload(2, 64);
    node.failed(node.to(job.other()).flags(DELIVERED).write(&buffer, &[remote]));
    node.failed(node.to(job.other()).read(&buffer, &[remote]));
    node.barrier();
    window.buffer.holds(1);
    node.greet(job.other());
}

fn closing_stops_a_transfer(job: &Job) {
    let node = job.open(CAPS);
    let len = job.options.largest.min(32 * MIB);
    let mut window = node.window(node.buffer(len));
    if job.rank == 0 {
        let buffer = node.payload(1, len);
        let write = node.to(1).flags(DELIVERED).write(&buffer, &[window.of[1].at(0, len)]);
        let succeeded = node.outcome(write).is_ok();
        job.tell(1, &[succeeded.into()]);
    } else {
        node.until("first bytes", || (window.buffer.word(0) != 0).then_some(()));
        window.region = None;
        let at_closing = window.buffer.bytes();
        let succeeded = node.hear(0) == [1];
        assert!(window.buffer.bytes() == at_closing, "a closed region was written to");
        assert!(!succeeded || at_closing == pattern(1, len), "success without the bytes");
    }
    node.greet(job.other());
}
