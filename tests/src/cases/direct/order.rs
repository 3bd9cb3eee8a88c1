//! The order between accesses that can go directly and operations that cannot, and what may pass.

use super::{CAPS, DELIVERED, PATIENT, longest, polling_and_absent, sizes};
use crate::harness::buffer::{REMOTE, Remote};
use crate::harness::post::Update;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(write_after_write, Rdm, waits: true),
        case!(read_after_write, Rdm, waits: true),
        case!(read_after_read, Rdm, waits: true),
        case!(send_after_write, Rdm, waits: true),
        case!(write_after_send, Rdm, waits: true),
        case!(read_after_send, Rdm, waits: true),
        case!(immediate_data_follows_its_payload, Rdm, waits: true),
        case!(scattered_writes_in_a_batch, Rdm, waits: true),
        case!(short_messages_pass_a_long_one, Rdm, ranks: 1),
        case!(short_messages_pass_a_long_read, Rdm, ranks: 1),
    ]
}

/// How an operation reaches the target's buffer. Only the first can be direct.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    /// Through a second region, which has a counter.
    Counted,
    Atomic,
    /// Through a receive.
    Message,
}

/// Whether the second operation of a pair writes or reads. The first writes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Second {
    Writes,
    Reads,
}

/// The target's buffer, and the initiator's ways to it.
struct Ways<'a> {
    node: &'a Node<'a>,
    plain: Remote,
    counted: Remote,
    counter: Arc<dyn Counter>,
    _regions: [Arc<dyn MemoryRegion>; 2],
    buffer: Buffer,
}

impl<'a> Ways<'a> {
    fn open(node: &'a Node<'a>) -> Self {
        let buffer = node.buffer(longest(node));
        let regions = [(); 2].map(|()| node.register(&node.request(&[buffer.all().0], REMOTE)));
        let counter = node.domain.clone().counter(CounterEvents::COMP, WaitObject::NONE).unwrap();
        regions[1].bind(Resource::Counter(counter.clone()), Bind::REMOTE_WRITE).unwrap();
        regions[1].enable().unwrap();
        let [plain, counted] = regions.each_ref().map(|region| node.share(buffer.all(), region)[1]);
        Self { node, plain, counted, counter, _regions: regions, buffer }
    }

    /// The last bytes, where operations of all lengths overlap.
    fn tail(&self, len: usize) -> std::ops::Range<usize> {
        self.buffer.len - len..self.buffer.len
    }

    fn remote(&self, way: Way, len: usize) -> [RemoteSegment; 1] {
        let region = if way == Way::Counted { self.counted } else { self.plain };
        [region.at(self.tail(len).start, len)]
    }

    fn write(&self, way: Way, from: &Buffer) -> Op {
        let (peer, remote) = (self.node.to(1).flags(DELIVERED), self.remote(way, from.len));
        match way {
            Way::Plain | Way::Counted => peer.write(from, &remote),
            Way::Atomic => {
                peer.atomic(&Update::new(AtomicOp::WRITE, Datatype::UINT64, from), &remote)
            }
            Way::Message => self.node.to(1).send(from),
        }
    }

    fn read(&self, way: Way, into: &Buffer) -> Op {
        let (peer, remote) = (self.node.to(1), self.remote(way, into.len));
        let fetch = Update::new(AtomicOp::READ, Datatype::UINT64, into).fetching(into);
        match way {
            Way::Atomic => peer.atomic(&fetch, &remote),
            _ => peer.read(into, &remote),
        }
    }

    /// Posts two operations back to back, the second over the end of the first.
    fn race(&self, (first, second): (Way, Way), does: Second, len: usize, seed: usize) {
        let (node, short) = (self.node, len.min(PATIENT));
        let len = if first == Way::Atomic { short } else { len };
        let what = format!("{second:?} that {does:?} behind {first:?} of {len} bytes");
        if node.job.rank == 0 {
            let (earlier, later) = (node.payload(seed, len), node.payload(seed + 1, short));
            node.barrier();
            let mut ops = [
                self.write(first, &earlier),
                match does {
                    Second::Writes => self.write(second, &later),
                    Second::Reads => self.read(second, &later),
                },
            ];
            // A send may need an absent target to come back, which it does when the other has ended.
            if first == Way::Message {
                ops.reverse();
            }
            node.done(ops[0]);
            if ![first, second].contains(&Way::Message) {
                node.done(ops[1]);
                node.barrier();
            } else {
                node.barrier();
                node.done(ops[1]);
            }
            let is_fresh = || later.bytes() == earlier.read(len - short..len);
            return assert!(does == Second::Writes || is_fresh(), "{what}");
        }
        let message = [(first, len), (second, short)].into_iter().find(|it| it.0 == Way::Message);
        let receive = message.map(|(_, len)| node.any().recv(self.buffer.part(self.tail(len))));
        node.barrier();
        node.barrier();
        node.all_done(receive);
        let mut expected = pattern(seed, len);
        if does == Second::Writes {
            expected[len - short..].copy_from_slice(&pattern(seed + 1, short));
        }
        assert!(self.buffer.read(self.tail(len)) == expected, "{what}");
    }
}

fn asking_for(order: Order) -> Wish {
    Wish::new(CAPS | Caps::ATOMIC | Caps::RMA_EVENT).ordered(order)
}

/// Races each pair at each length, on an endpoint that has asked for that order alone.
fn keeps(job: &Job, order: Order, does: Second, pairs: &[(Way, Way)]) {
    polling_and_absent(job, asking_for(order), |node| {
        let (ways, mut counted) = (Ways::open(node), 0);
        for (round, len) in sizes(node).into_iter().enumerate() {
            for (index, &pair) in pairs.iter().enumerate() {
                ways.race(pair, does, len, 2 * (round * pairs.len() + index));
                counted += u64::from(pair.0 == Way::Counted);
                counted += u64::from(pair.1 == Way::Counted && does == Second::Writes);
            }
        }
        assert_eq!(ways.counter.read(), counted * job.rank as u64);
    });
}

const ACCESSES: &[(Way, Way)] = &[
    (Way::Plain, Way::Plain),
    (Way::Plain, Way::Counted),
    (Way::Counted, Way::Plain),
    (Way::Plain, Way::Atomic),
    (Way::Atomic, Way::Plain),
];

fn write_after_write(job: &Job) {
    keeps(job, Order::WAW, Second::Writes, ACCESSES);
}

fn read_after_write(job: &Job) {
    keeps(job, Order::RAW, Second::Reads, ACCESSES);
}

fn send_after_write(job: &Job) {
    keeps(job, Order::SAW, Second::Writes, &[(Way::Plain, Way::Message)]);
}

fn write_after_send(job: &Job) {
    keeps(job, Order::WAS, Second::Writes, &[(Way::Message, Way::Plain)]);
}

fn read_after_send(job: &Job) {
    keeps(job, Order::RAS, Second::Reads, &[(Way::Message, Way::Plain)]);
}

/// Only a read that also changes the memory can show that a later one came after it.
fn read_after_read(job: &Job) {
    polling_and_absent(job, asking_for(Order::RAR), |node| {
        let (ways, old) = (Ways::open(node), node.buffer(8));
        for len in sizes(node).into_iter().filter(|_| job.rank == 0) {
            let (new, back) = (node.payload(len, 8), node.buffer(len));
            let swap = Update::new(AtomicOp::WRITE, Datatype::UINT64, &new).fetching(&old);
            let first = node.to(1).atomic(&swap, &ways.remote(Way::Atomic, 8));
            node.all_done([first, ways.read(Way::Plain, &back)]);
            back.check(len - 8..len, len);
        }
        node.barrier();
    });
}

/// Short writes stand behind long ones, which they would pass if they could.
fn immediate_data_follows_its_payload(job: &Job) {
    let wish = Wish::new(CAPS).ordered(Order::WAW).with(|wish| wish.hints.domain.cq_data_size = 4);
    polling_and_absent(job, wish, |node| {
        let lengths = [vec![64 * KIB], sizes(node).into_iter().rev().collect(), vec![PATIENT, 8]];
        let mut end = 0;
        let place = |len| (end..end + len, end += len).0;
        let ranges: Vec<_> = lengths.concat().into_iter().map(place).collect();
        let window = node.window(node.buffer(end));
        if job.rank == 0 {
            let write = |(seed, range): (usize, std::ops::Range<usize>)| {
                window.buffer.fill(range.clone(), seed);
                let remote = [window.of[1].at(range.start, range.len())];
                node.to(1).data(seed as u64).write(window.buffer.part(range), &remote)
            };
            node.all_done(ranges.into_iter().enumerate().map(write));
            job.tell(1, &[]);
        } else {
            if node.is_absent {
                node.hear(0);
            }
            for (seed, range) in ranges.into_iter().enumerate() {
                // The first entries may have been read while the window was being shared.
                let read = || node.read_one().then(|| node.take_unsolicited()).flatten();
                let next = || node.take_unsolicited().or_else(read);
                let entry = job.until("entry for a write", next).unwrap().0;
                assert_eq!((entry.data, entry.len), (seed as u64, range.len()));
                window.buffer.check(range, seed);
            }
            if !node.is_absent {
                node.hear(0);
            }
        }
        node.barrier();
    });
}

/// More than a device's queue holds, with a gap behind each.
fn scattered_writes_in_a_batch(job: &Job) {
    const COUNT: usize = 600;
    const SLOT: usize = 5 * KIB;
    let range = |at: usize| at * SLOT..at * SLOT + if at % 50 == 7 { SLOT - 8 } else { 1 + at };
    polling_and_absent(job, CAPS, |node| {
        let window = node.window(node.buffer(COUNT * SLOT));
        if job.rank == 0 {
            let write = |at: usize, flags| {
                window.buffer.fill(range(at), at);
                let remote = [window.of[1].at(at * SLOT, range(at).len())];
                node.to(1).flags(DELIVERED | flags).write(window.buffer.part(range(at)), &remote)
            };
            node.done(write(7, Flags::empty()));
            let mut slots: Vec<_> = (0..COUNT).collect();
            fastrand::Rng::with_seed(1).shuffle(&mut slots);
            let last = slots.pop().unwrap();
            let mut ops: Vec<_> = slots.into_iter().map(|at| write(at, Flags::MORE)).collect();
            ops.push(write(last, Flags::empty()));
            node.all_done(ops);
        }
        node.barrier();
        for at in 0..COUNT {
            window.buffer.check(range(at), at);
            window.buffer.untouched(range(at).end..range(at).end + 8);
        }
    });
}

/// Once a long transfer's first bytes have reached the first endpoint, a short message goes each
/// way before its last. One thread polls both, so that the outcome does not depend on the scheduler.
fn short_messages_pass(job: &Job, start: fn(&[Node; 2], &Buffer, &Buffer, Remote) -> Op) {
    // More than any queue on the way holds. Little of it moves, so even a brief run can afford it.
    const LONG: usize = 64 * MIB;
    if job.options.largest < LONG && !job.options.brief || job.options.memory != ["host"] {
        job.skip("transfers this long are left out");
    }
    let (into, from, _region);
    let nodes = [(); 2].map(|()| job.alone(CAPS | Caps::TAGGED));
    for at in 0..2 {
        assert_eq!(nodes[at].insert(&nodes[1 - at].address()), PeerId(0));
    }
    let drive = |what, is_reached: &dyn Fn() -> bool| {
        job.until(what, || {
            is_reached().then_some(()).or_else(|| {
                nodes.iter().for_each(|node| _ = node.read_one());
                None
            })
        });
    };
    let exchange = || {
        let receives = nodes.each_ref().map(|node| node.any().tag(1).recv(()));
        nodes.iter().for_each(|node| node.with(PeerId(0)).tag(1).inject(&[]));
        drive("short message", &|| (0..2).all(|at| !nodes[at].pending(receives[at])));
        (0..2).for_each(|at| _ = nodes[at].done(receives[at]));
    };
    exchange();
    (into, from) = (nodes[0].buffer(LONG), nodes[1].buffer(LONG));
    from.fill(0..8, 1);
    _region = nodes[1].register(&nodes[1].request(&[from.all().0], REMOTE));
    let long = start(&nodes, &into, &from, nodes[1].remote(from.all(), &_region));
    drive("first bytes", &|| into.word(0) != 0);
    exchange();
    assert!(nodes[0].pending(long), "the short messages waited for {LONG} bytes");
}

fn short_messages_pass_a_long_one(job: &Job) {
    short_messages_pass(job, |nodes, into, from, _| {
        nodes[1].with(PeerId(0)).tag(0).send(from);
        nodes[0].any().tag(0).recv(into)
    });
}

fn short_messages_pass_a_long_read(job: &Job) {
    short_messages_pass(job, |nodes, into, _, remote| {
        nodes[0].with(PeerId(0)).read(into, &[remote.at(0, into.len)])
    });
}
