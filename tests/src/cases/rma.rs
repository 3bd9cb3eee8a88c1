//! Reads and writes of a peer's memory, and their order. Rank 0 starts them.

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(writes, Reliable),
        case!(reads, Reliable),
        case!(sixty_four_mebibytes, Reliable),
        case!(segments, Reliable),
        case!(injected, Reliable),
        case!(remote_data, Reliable),
        case!(many_at_once_both_ways, Reliable),
        case!(to_oneself, Rdm, ranks: 1),
        case!(later_operations_follow_a_write, Reliable),
        case!(writes_and_reads_follow_a_send, Rdm),
        case!(a_fence_waits_for_a_read, Reliable),
    ]
}

const CAPS: Caps = Caps::MSG.union(Caps::RMA);
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

fn write_each(node: &Node, sizes: &[usize]) {
    for (seed, &len) in sizes.iter().enumerate() {
        let window = node.window(node.buffer(if node.job.rank == 0 { 1 } else { len + 16 }));
        if node.job.rank == 0 {
            let buffer = node.payload(seed, len);
            let write = node.to(1).flags(DELIVERED).write(&buffer, &[window.of[1].at(7, len)]);
            assert_eq!(node.done(write).flags, Flags::RMA | Flags::WRITE);
            node.job.tell(1, &[]);
        } else {
            node.hear(0);
            window.buffer.check(7..len + 7, seed);
            window.buffer.untouched(0..7);
            window.buffer.untouched(len + 7..len + 16);
        }
    }
}

fn read_each(node: &Node, sizes: &[usize]) {
    for (seed, &len) in sizes.iter().enumerate() {
        let buffer = node.buffer(len + 16);
        if node.job.rank == 1 {
            buffer.fill(3..len + 3, seed);
        }
        let window = node.window(buffer);
        if node.job.rank == 0 {
            let read = node.to(1).read(window.buffer.part(8..len + 8), &[window.of[1].at(3, len)]);
            assert_eq!(node.done(read).flags, Flags::RMA | Flags::READ);
            window.buffer.check(8..len + 8, seed);
            window.buffer.untouched(0..8);
            window.buffer.untouched(len + 8..len + 16);
        }
        node.barrier();
    }
}

fn writes(job: &Job) {
    let node = job.open(CAPS);
    write_each(&node, &node.sizes());
}

fn reads(job: &Job) {
    let node = job.open(CAPS);
    read_each(&node, &node.sizes());
}

fn sixty_four_mebibytes(job: &Job) {
    let node = job.open(CAPS);
    if !node.carries(64 * MIB + 1) {
        job.skip("transfers this long are left out");
    }
    write_each(&node, &[64 * MIB + 1]);
    read_each(&node, &[64 * MIB]);
}

/// Local and remote segments that are cut in different places, the remote ones in reverse.
fn segments(job: &Job) {
    let node = job.open(CAPS);
    let (locals, remotes) = (node.info.tx.iov_limit, node.info.tx.rma_iov_limit);
    for part in node.few_sizes().into_iter().map(|len| len.div_ceil(remotes)) {
        let len = part * remotes;
        let window = node.window(node.buffer(len));
        if job.rank == 0 {
            let remote: Vec<_> =
                (0..remotes).rev().map(|at| window.of[1].at(at * part, part)).collect();
            let (out, back) = (node.payload(len, len), node.buffer(len));
            node.done(node.to(1).flags(DELIVERED).write(out.split(locals), &remote));
            node.done(node.to(1).read(back.split(locals), &remote));
            back.holds(len);
        }
        node.barrier();
        let reversed: Vec<u8> = pattern(len, len).rchunks(part).collect::<Vec<_>>().concat();
        assert!(job.rank == 0 || window.buffer.bytes() == reversed, "{len} bytes");
    }
}

fn injected(job: &Job) {
    let node = job.open(Wish::new(CAPS).ordered(Order::SAW));
    let (len, count) = (node.info.tx.inject_size, 400);
    let window = node.window(node.buffer(len * count + 1));
    if job.rank == 0 {
        let buffer = node.buffer(len);
        for seed in 0..count {
            buffer.fill(0..len, seed);
            let post = node.to(1).flags(Flags::INJECT | Flags::SILENT);
            node.forget(post.write(&buffer, &[window.of[1].at(seed * len, len)]));
        }
        node.to(1).give(0, 8);
        node.hear(1);
    } else {
        std::thread::sleep(millis(30));
        node.any().get(0, 8);
        (0..count).for_each(|seed| window.buffer.check(seed * len..(seed + 1) * len, seed));
        job.tell(0, &[]);
    }
}

fn remote_data(job: &Job) {
    let node = job.open(Wish::new(CAPS).with(|wish| wish.hints.domain.cq_data_size = 4));
    let consumes = (node.info.mode | node.info.rx.mode).contains(Mode::RX_CQ_DATA);
    for len in [0].into_iter().chain(node.few_sizes()) {
        let window = node.window(node.buffer(len + 1));
        let data = 0xC000_0000 | len as u64;
        if job.rank == 0 {
            let buffer = node.payload(len, len);
            node.done(node.to(1).data(data).write(&buffer, &[window.of[1].at(1, len)]));
        } else {
            let entry = match consumes {
                true => node.done(node.any().recv(())),
                false => node.until("entry for the write", || node.take_unsolicited()).unwrap().0,
            };
            let flags = Flags::RMA | Flags::REMOTE_WRITE | Flags::REMOTE_CQ_DATA;
            assert_eq!((entry.data, entry.flags & flags, entry.len), (data, flags, len));
            window.buffer.check(1..len + 1, len);
        }
        node.barrier();
    }
}

fn many_at_once_both_ways(job: &Job) {
    let node = job.open(CAPS);
    let (lengths, other) = (super::messages::mixed_lengths(&node, 150), job.other());
    let total = lengths.iter().sum();
    let (source, sink) =
        (node.window(node.payload(job.rank, total)), node.window(node.buffer(total)));
    let (fetched, mut start, mut ops) = (node.buffer(total), 0, Vec::new());
    for len in lengths {
        let (post, range) = (node.to(other).flags(DELIVERED), start..start + len);
        ops.push(post.write(source.buffer.part(range.clone()), &[sink.of[other].at(start, len)]));
        ops.push(node.to(other).read(fetched.part(range), &[source.of[other].at(start, len)]));
        start += len;
    }
    node.all_done(ops);
    node.barrier();
    fetched.holds(other);
    sink.buffer.holds(other);
}

fn to_oneself(job: &Job) {
    let node = job.open(CAPS);
    for len in node.few_sizes() {
        let (window, out, back) =
            (node.window(node.buffer(len)), node.payload(len, len), node.buffer(len));
        node.done(node.to(0).flags(DELIVERED).write(&out, &[window.of[0].at(0, len)]));
        node.done(node.to(0).read(&back, &[window.of[0].at(0, len)]));
        window.buffer.holds(len);
        back.holds(len);
    }
}

/// A short write, a read and a send are posted right behind a write of each length.
fn later_operations_follow_a_write(job: &Job) {
    let node = job.open(Wish::new(CAPS).ordered(Order::WAW | Order::RAW | Order::SAW));
    let limits = &node.info.endpoint;
    let most = limits.max_order_waw_size.min(limits.max_order_raw_size);
    for len in node.sizes().into_iter().filter(|&len| (16..=most).contains(&len)) {
        let window = node.window(node.buffer(len));
        let (tail, peer) = (len - 8, window.of[1]);
        let expected = [pattern(len, tail), pattern(1, 8)].concat();
        if job.rank == 0 {
            let (long, short, back) = (node.payload(len, len), node.payload(1, 8), node.buffer(16));
            node.all_done([
                node.to(1).write(&long, &[peer.at(0, len)]),
                node.to(1).write(&short, &[peer.at(tail, 8)]),
                node.to(1).read(&back, &[peer.at(len - 16, 16)]),
                node.to(1).send(&short),
            ]);
            assert_eq!(back.bytes(), expected[len - 16..], "a read behind {len} bytes");
        } else {
            node.any().get(1, 8);
            assert!(window.buffer.bytes() == expected, "a send behind {len} bytes");
        }
        node.barrier();
    }
}

/// The receive buffer is itself a window, so that the order shows in its bytes.
fn writes_and_reads_follow_a_send(job: &Job) {
    let node = job.open(Wish::new(CAPS).ordered(Order::WAS | Order::RAS));
    for len in node.few_sizes().into_iter().map(|len| len + 8) {
        let window = node.window(node.buffer(len));
        let receive = (job.rank == 1).then(|| node.any().recv(&window.buffer));
        node.barrier();
        let expected = [pattern(len, len - 8), pattern(1, 8)].concat();
        if let Some(receive) = receive {
            node.done(receive);
            node.barrier();
            assert!(window.buffer.bytes() == expected, "a write behind {len} bytes");
        } else {
            let (long, short, back) = (node.payload(len, len), node.payload(1, 8), node.buffer(8));
            node.all_done([
                node.to(1).send(&long),
                node.to(1).read(&back, &[window.of[1].at(len - 16, 8)]),
                node.to(1).flags(DELIVERED).write(&short, &[window.of[1].at(len - 8, 8)]),
            ]);
            node.barrier();
            assert_eq!(back.bytes(), expected[len - 16..len - 8], "a read behind {len} bytes");
        }
    }
}

fn a_fence_waits_for_a_read(job: &Job) {
    let node = job.open(CAPS | Caps::FENCE);
    for len in node.few_sizes() {
        let window = node.window(node.payload(1, len));
        if job.rank == 0 {
            let (old, new) = (node.buffer(len), node.payload(2, 8));
            let read = node.to(1).read(&old, &[window.of[1].at(0, len)]);
            let fenced = node.to(1).flags(Flags::FENCE | DELIVERED);
            node.done(fenced.write(&new, &[window.of[1].at(len - 8, 8)]));
            assert!(!node.pending(read));
            node.done(read);
            old.holds(1);
        }
        node.barrier();
        if job.rank == 1 {
            window.buffer.check(len - 8..len, 2);
        }
    }
}
