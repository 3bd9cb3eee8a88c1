//! Sends and receives: lengths, call forms, completion levels and order. Rank 0 sends.

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(posted_first, All),
        case!(every_short_length, All),
        case!(tagged_and_posted_first, Reliable),
        case!(sent_first, Rdm),
        case!(sixty_four_mebibytes, Reliable),
        case!(segments, All),
        case!(injected, All),
        case!(inject_flag_frees_the_buffer, Reliable),
        case!(remote_data, Reliable),
        case!(mixed_lengths_stay_in_order, Reliable),
        case!(bursts_of_short_messages, Rdm),
        case!(both_ways_at_once, Reliable),
        case!(all_to_all, Rdm, ranks: 4),
        case!(to_oneself, Rdm, ranks: 1),
        case!(truncated, Rdm),
        case!(an_entry_vouches_for_an_earlier_silent_send, Reliable),
        case!(selective_completion, Reliable),
        case!(an_entry_vouches_for_an_earlier_silent_receive, Rdm),
        case!(completion_levels, Rdm),
        case!(a_small_queue_absorbs_overflow, Rdm),
        case!(a_full_endpoint_says_try_again, Rdm),
        case!(multi_receive, Rdm),
        case!(tagged_multi_receive, Rdm),
        case!(multi_receive_buffer_is_cancelled, Rdm, ranks: 1),
        case!(a_receive_is_cancelled, Rdm),
        case!(many_receives_are_cancelled, Rdm, ranks: 1),
        case!(a_waiting_send_is_cancelled, Rdm),
        case!(many_waiting_sends_are_cancelled, Rdm),
        case!(bad_calls_are_refused, Rdm),
    ]
}

const BOTH: Caps = Caps::MSG.union(Caps::TAGGED);

/// One message of each length, into a longer buffer that is posted before or after it is sent.
fn transfer(node: &Node, sizes: &[usize], tag: Option<u64>, posted_first: bool) {
    let kind = if tag.is_some() { Flags::TAGGED } else { Flags::MSG };
    for (seed, &len) in sizes.iter().enumerate() {
        if node.job.rank == 0 {
            let buffer = node.payload(seed, len);
            if posted_first {
                node.hear(1);
            }
            let send = node.to(1).maybe(tag).send(&buffer);
            node.job.tell(1, &[]);
            let flags = node.done(send).flags;
            assert!(flags.contains(kind | Flags::SEND), "{flags:?}");
            buffer.holds(seed);
        } else {
            let buffer = node.buffer(len + 16);
            if !posted_first {
                node.hear(0);
                node.linger(millis(2));
            }
            let receive = node.any().maybe(tag).recv(buffer.part(8..len + 12));
            if posted_first {
                node.job.tell(0, &[]);
                node.hear(0);
            }
            let entry = node.done(receive);
            assert_eq!((entry.len, entry.flags), (len, kind | Flags::RECV));
            assert!(tag.is_none_or(|tag| entry.tag == tag));
            buffer.check(8..len + 8, seed);
            buffer.untouched(0..8);
            buffer.untouched(len + 8..len + 16);
        }
    }
}

fn posted_first(job: &Job) {
    let node = job.open(Caps::MSG);
    transfer(&node, &node.sizes(), None, true);
}

fn every_short_length(job: &Job) {
    transfer(&job.open(Caps::MSG), &(0..=130).collect::<Vec<_>>(), None, true);
}

fn tagged_and_posted_first(job: &Job) {
    let node = job.open(Caps::TAGGED);
    transfer(&node, &node.sizes(), Some(0x0123_4567_89AB_CDEF), true);
}

fn sent_first(job: &Job) {
    let node = job.open(BOTH);
    transfer(&node, &node.sizes(), Some(3), false);
    transfer(&node, &node.few_sizes(), None, false);
}

fn sixty_four_mebibytes(job: &Job) {
    let node = job.open(Caps::MSG);
    if !node.carries(64 * MIB + 1) {
        job.skip("transfers this long are left out");
    }
    transfer(&node, &[64 * MIB], None, true);
    transfer(&node, &[64 * MIB + 1], None, job.target.kind == EndpointType::MSG);
}

fn segments(job: &Job) {
    let node = job.open(Caps::MSG);
    for (seed, len) in node.few_sizes().into_iter().enumerate() {
        for narrow in [false, true] {
            let buffer = if job.rank == 0 { node.payload(seed, len) } else { node.buffer(len) };
            if job.rank == 0 {
                node.hear(1);
                let count = if narrow { 1 } else { node.info.tx.iov_limit };
                node.done(node.to(1).send(buffer.split(count)));
            } else {
                let count = node.info.rx.iov_limit.min(if narrow { usize::MAX } else { 3 });
                let mut parts = buffer.split(count);
                // The last part comes first in memory, so that running over one shows.
                let last = parts[count - 1].0.len;
                let mut at = last;
                for (index, part) in parts.iter_mut().enumerate() {
                    let start = if index == count - 1 { 0 } else { at };
                    (at, *part) = (at + part.0.len, buffer.part(start..start + part.0.len));
                }
                let receive = node.any().recv(parts);
                job.tell(0, &[]);
                assert_eq!(node.done(receive).len, len);
                assert!(
                    [buffer.read(last..len), buffer.read(0..last)].concat() == pattern(seed, len)
                );
            }
        }
    }
}

fn injected(job: &Job) {
    let node = job.open(Caps::MSG);
    let most = node.info.tx.inject_size.min(node.info.endpoint.max_msg_size);
    for len in [0, 1, 255, 256, 257, most.saturating_sub(1), most] {
        if len <= most && job.rank == 0 {
            node.hear(1);
            node.to(1).inject(&pattern(len, len));
        } else if len <= most {
            let buffer = node.buffer(len);
            let receive = node.any().recv(&buffer);
            job.tell(0, &[]);
            assert_eq!(node.done(receive).len, len);
            buffer.holds(len);
        }
    }
    let errno = refusal(node.to(job.other()).try_inject(&pattern(0, node.info.tx.inject_size + 1)));
    assert!([Errno::EMSGSIZE, Errno::EINVAL].contains(&errno), "{errno:?}");
}

fn inject_flag_frees_the_buffer(job: &Job) {
    let node = job.open(Caps::MSG);
    let (len, count) = (node.info.tx.inject_size, 600);
    if job.rank == 0 {
        let buffer = node.buffer(len);
        node.all_done((0..count).map(|seed| {
            buffer.fill(0..len, seed);
            node.to(1).flags(Flags::INJECT).send(&buffer)
        }));
    } else {
        // Absent for a moment, so that the sender has to keep copies.
        std::thread::sleep(millis(30));
        (0..count).for_each(|seed| _ = node.any().get(seed, len));
    }
}

fn remote_data(job: &Job) {
    let node = job.open(Wish::new(Caps::MSG).with(|wish| wish.hints.domain.cq_data_size = 4));
    let mask = u64::MAX >> (64 - 8 * node.info.domain.cq_data_size.min(8));
    for len in [0].into_iter().chain(node.few_sizes()) {
        let data = (0xFEDC_BA98_7654_3210 ^ len as u64) & mask;
        if job.rank == 0 {
            node.to(1).data(data).give(len, len);
            node.to(1).data(0).inject(&[]);
            node.to(1).give(len, len);
        } else {
            for (len, expected) in [(len, Some(data)), (0, Some(0)), (len, None)] {
                let (entry, _) = node.any().get(len, len);
                assert_eq!(
                    entry.flags.contains(Flags::REMOTE_CQ_DATA).then_some(entry.data),
                    expected
                );
            }
        }
    }
}

/// Lengths of every order of magnitude, the same in each process.
pub fn mixed_lengths(node: &Node, count: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut length = || {
        let bits = random.u32(0..20);
        random.usize(0..1 << bits)
    };
    (0..count).map(|_| length()).filter(|&len| node.carries(len)).collect()
}

fn mixed_lengths_stay_in_order(job: &Job) {
    let node = job.open(Caps::MSG);
    let lengths = mixed_lengths(&node, 300);
    let numbered = lengths.iter().copied().enumerate();
    if job.rank == 0 {
        let buffers: Vec<_> = numbered.map(|(seed, len)| node.payload(seed, len)).collect();
        let more = |at: usize| {
            if at % 3 == 1 && at + 1 < buffers.len() { Flags::MORE } else { Flags::empty() }
        };
        node.all_done((0..buffers.len()).map(|at| node.to(1).flags(more(at)).send(&buffers[at])));
    } else {
        for batch in numbered.collect::<Vec<_>>().chunks(7) {
            let buffers: Vec<_> = batch.iter().map(|&(_, len)| node.buffer(len)).collect();
            let receives: Vec<_> = buffers.iter().map(|buffer| node.any().recv(buffer)).collect();
            for (at, &(seed, len)) in batch.iter().enumerate() {
                assert_eq!(node.done(receives[at]).len, len);
                buffers[at].holds(seed);
            }
        }
    }
}

/// Runs of messages of one form, all there before the first poll. Now and then a receive is too
/// short, or is posted only afterwards.
fn bursts_of_short_messages(job: &Job) {
    let node = job.open(Wish::new(BOTH).with(|wish| wish.hints.domain.cq_data_size = 4));
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..24 {
        let mut form = 0;
        let messages: Vec<_> = (0..random.usize(2..150))
            .map(|seed| {
                form = if random.u8(..12) == 0 { random.u8(..4) } else { form };
                let len = random.usize(..if round % 4 == 0 { 64 } else { 33 });
                let room = if random.u8(..60) == 0 { len / 2 } else { len + random.usize(..3) };
                let word = |bit: u8| (form & bit != 0).then_some(seed as u64 + u64::from(bit));
                (seed, len, room, word(1), word(2))
            })
            .collect();
        let early = if round % 3 == 0 { random.usize(..messages.len()) } else { messages.len() };
        if job.rank == 0 {
            node.hear(1);
            for &(seed, len, _, tag, data) in &messages {
                let to = tag.map_or(node.to(1), |tag| node.to(1).tag(tag));
                data.map_or(to, |data| to.data(data)).inject(&pattern(seed, len));
            }
            job.tell(1, &[]);
            continue;
        }
        let buffers: Vec<_> = messages.iter().map(|_| node.buffer(70)).collect();
        let post = |&(seed, _, room, tag, _): &(usize, _, _, Option<u64>, _)| {
            let from = tag.map_or(node.any(), |tag| node.any().tag(tag));
            from.recv(buffers[seed].part(0..room))
        };
        let mut receives: Vec<_> = messages[..early].iter().map(post).collect();
        job.tell(0, &[]);
        job.hear(0);
        for &(seed, len, room, tag, data) in &messages {
            receives.extend(messages.get(receives.len()).filter(|_| seed >= early).map(post));
            let entry = match room < len {
                true => node.failed(receives[seed]).completion,
                false => node.done(receives[seed]),
            };
            let with = |flag, word| entry.flags.contains(flag).then_some(word);
            let words = (with(Flags::TAGGED, entry.tag), with(Flags::REMOTE_CQ_DATA, entry.data));
            assert_eq!((entry.len, words), (len.min(room), (tag, data)), "message {seed}");
            buffers[seed].check(0..entry.len, seed);
            buffers[seed].untouched(entry.len..70);
        }
    }
}

/// Every rank sends mixed lengths to every other before it waits for anything.
fn exchange(node: &Node, count: usize, tagged: bool) {
    let (job, lengths) = (node.job, mixed_lengths(node, count));
    let seed = |from: usize, to: usize, at: usize| (from * 8 + to) * 1000 + at;
    let tag = |from: usize| tagged.then_some(from as u64);
    let (mut ops, mut buffers) = (Vec::new(), Vec::new());
    for (at, &len) in lengths.iter().enumerate() {
        for rank in job.others() {
            let (to, from) = (seed(job.rank, rank, at), seed(rank, job.rank, at));
            let (ours, theirs) = (node.payload(to, len), node.buffer(len));
            ops.push(node.any().maybe(tag(rank)).recv(&theirs));
            ops.push(node.to(rank).maybe(tag(job.rank)).send(&ours));
            buffers.extend([(ours, to), (theirs, from)]);
        }
    }
    node.all_done(ops);
    buffers.iter().for_each(|(buffer, seed)| buffer.holds(*seed));
}

fn both_ways_at_once(job: &Job) {
    exchange(&job.open(Caps::MSG), 200, false);
}

fn all_to_all(job: &Job) {
    exchange(&job.open(Caps::TAGGED), 60, true);
}

fn to_oneself(job: &Job) {
    let node = job.open(Caps::TAGGED);
    for len in node.few_sizes() {
        let buffer = node.payload(len, len);
        let send = node.to(0).tag(len as u64).send(&buffer);
        node.get(len, len);
        node.done(send);
    }
}

fn truncated(job: &Job) {
    let node = job.open(Caps::TAGGED);
    for len in node.few_sizes() {
        for (room, posted_first) in [(len - 1, true), (len / 3, false), (0, true), (0, false)] {
            if job.rank == 0 {
                let buffer = node.payload(len, len);
                node.hear(1);
                let send = node.to(1).tag(5).data(9).send(&buffer);
                job.tell(1, &[]);
                node.done(send);
            } else {
                let buffer = node.buffer(len);
                let post = || node.any().tag(0).ignore(7).recv(buffer.part(0..room));
                let early = posted_first.then(post);
                job.tell(0, &[]);
                node.hear(0);
                node.linger(millis(2));
                let Failure { completion, error, overflow, .. } =
                    node.failed(early.unwrap_or_else(post));
                assert_eq!(
                    (error.errno(), completion.len, overflow),
                    (Errno::ETRUNC, room, len - room)
                );
                assert_eq!((completion.tag, completion.data), (5, 9));
                assert!(
                    completion.flags.contains(Flags::TAGGED | Flags::RECV | Flags::REMOTE_CQ_DATA)
                );
                buffer.check(0..room, len);
                buffer.untouched(room..len);
            }
        }
        node.greet(job.other());
    }
}

fn an_entry_vouches_for_an_earlier_silent_receive(job: &Job) {
    let wish = Wish::new(Caps::TAGGED).with(|wish| wish.bind |= Bind::SELECTIVE_COMPLETION);
    let (node, len) = (job.open(wish.ordered(Order::SAS)), ANNOUNCED + MIB);
    node.greet(job.other());
    for posted_first in [true, false] {
        if job.rank == 0 {
            let long = node.payload(1, len);
            node.hear(1);
            node.forget(node.to(1).tag(0).send(&long));
            node.to(1).tag(1).give(2, 8);
            node.to(1).tag(2).give(2, 8);
            node.barrier();
            continue;
        }
        let (long, short) = (node.buffer(len), node.buffer(8));
        if !posted_first {
            job.tell(0, &[]);
            node.any().tag(2).get(2, 8);
        }
        node.forget(node.any().tag(0).recv(&long));
        let last = node.any().tag(1).flags(Flags::COMPLETION).recv(&short);
        if posted_first {
            job.tell(0, &[]);
        }
        node.done(last);
        long.holds(1);
        if posted_first {
            node.any().tag(2).get(2, 8);
        }
        node.barrier();
    }
}

/// The receiver takes the later messages first, and the sender reuses its buffer at their entry.
fn an_entry_vouches_for_an_earlier_silent_send(job: &Job) {
    let wish = Wish::new(Caps::TAGGED).with(|wish| wish.bind |= Bind::SELECTIVE_COMPLETION);
    let node = job.open(wish.ordered(Order::SAS));
    node.greet(job.other());
    let levels = [Flags::empty(), Flags::DELIVERY_COMPLETE];
    for (len, level) in [8, ANNOUNCED].into_iter().flat_map(|len| levels.map(|it| (len, it))) {
        if job.rank == 0 {
            let (silent, later) = (node.payload(1, ANNOUNCED), node.payload(2, len));
            node.forget(node.to(1).tag(0).flags(Flags::MATCH_COMPLETE).send(&silent));
            let last = node.to(1).tag(1).flags(level | Flags::COMPLETION).send(&later);
            node.hear(1);
            node.linger(millis(20));
            assert!(node.pending(last), "{level:?} of {len} bytes");
            job.tell(1, &[]);
            assert_eq!(node.done(last).len, len);
            silent.fill(0..ANNOUNCED, 3);
        } else {
            node.any().tag(1).get(2, len);
            job.tell(0, &[]);
            node.hear(0);
            node.any().tag(0).get(1, ANNOUNCED);
        }
        node.barrier();
    }
}

/// Some are matched, and more are posted, between the cancels.
fn many_receives_are_cancelled(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let room = node.buffer(8);
    let post = |tag: usize| node.any().tag(tag as u64).recv(&room);
    let mut receives: Vec<_> = (0..100).map(post).collect();
    for tag in 0..200 {
        if tag < 100 {
            receives.push(post(100 + tag));
        }
        if tag % 3 == 2 {
            node.to(0).tag(tag as u64).inject(&[0; 8]);
            node.done(receives[tag]);
            // It must not end the receive that takes its place.
            _ = node.endpoint.cancel(receives[tag].0);
        } else {
            node.endpoint.cancel(receives[tag].0).unwrap();
            assert_eq!(node.failed(receives[tag]).error.errno(), Errno::ECANCELED);
        }
    }
}

fn selective_completion(job: &Job) {
    let node = job.open(Wish::new(Caps::MSG).with(|wish| wish.bind |= Bind::SELECTIVE_COMPLETION));
    for len in node.few_sizes() {
        let quiet = if job.rank == 0 { node.payload(1, len) } else { node.buffer(len) };
        let op = if job.rank == 0 { node.to(1).send(&quiet) } else { node.any().recv(&quiet) };
        node.forget(op);
        if job.rank == 0 {
            node.to(1).give(2, len);
        } else {
            node.any().get(2, len);
            quiet.holds(1);
        }
        node.barrier();
        node.greet(job.other());
    }
    if job.target.kind == EndpointType::RDM {
        let room = node.buffer(1);
        let receive = node.any().recv(&room);
        node.to(job.other()).give(0, 2);
        assert_eq!(
            node.failed(receive).error.errno(),
            Errno::ETRUNC,
            "failures are always reported"
        );
    }
}

fn completion_levels(job: &Job) {
    let asked = Wish::new(Caps::TAGGED).with(|wish| wish.hints.tx.op_flags = Flags::MATCH_COMPLETE);
    let node = job.open(asked);
    node.greet(job.other());
    let levels = [Flags::INJECT_COMPLETE, Flags::TRANSMIT_COMPLETE];
    for level in levels.into_iter().chain([Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE]) {
        for len in [0, 8, 8 * KIB, ANNOUNCED] {
            if job.rank == 0 {
                let buffer = node.payload(len, len);
                node.hear(1);
                let send = node.to(1).tag(1).flags(level).send(&buffer);
                node.linger(millis(5));
                // Rank 1 is outside the library, and has posted nothing.
                assert!(levels.contains(&level) || node.pending(send), "{level:?} of {len} bytes");
                job.tell(1, &[]);
                if level == Flags::MATCH_COMPLETE {
                    node.linger(millis(5));
                    assert!(node.pending(send), "{len} bytes completed without a match");
                } else if levels.contains(&level) && len <= 8 {
                    node.until("completion without a match", || {
                        (!node.pending(send)).then_some(())
                    });
                }
                job.tell(1, &[]);
                node.done(send);
            } else {
                job.tell(0, &[]);
                job.hear(0);
                node.hear(0);
                node.any().tag(1).get(len, len);
            }
            node.barrier();
        }
    }
}

fn a_small_queue_absorbs_overflow(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED).with(|wish| wish.queue.size = 4));
    let count = node.info.rx.size.min(node.info.tx.size).min(500);
    let buffer = if job.rank == 0 { node.payload(0, 8 * count) } else { node.buffer(8 * count) };
    node.greet(job.other());
    node.all_done((0..count).map(|at| {
        let (post, part) = (node.to(job.other()).tag(at as u64), buffer.part(8 * at..8 * at + 8));
        if job.rank == 0 { post.send(part) } else { post.recv(part) }
    }));
    buffer.holds(0);
}

fn a_full_endpoint_says_try_again(job: &Job) {
    if job.options.largest < 64 * MIB {
        job.skip("transfers this long are left out");
    }
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    let len = 3000;
    if job.rank == 0 {
        job.hear(1);
        let buffer = node.payload(0, len);
        let mut sends = Vec::new();
        let errno = loop {
            match node.to(1).tag(0).data(sends.len() as u64).try_send(&buffer) {
                Ok(send) => sends.push(send),
                Err(error) => break error.errno(),
            }
            assert!(sends.len() < 1 << 20, "an absent peer takes sends without end");
        };
        assert_eq!(errno, Errno::EAGAIN);
        job.tell(1, &sends.len().to_ne_bytes());
        node.all_done(sends);
    } else {
        job.tell(0, &[]);
        let count = usize::from_ne_bytes(job.hear(0).try_into().unwrap());
        let buffers = [(); 500].map(|()| node.buffer(len));
        for first in (0..count).step_by(buffers.len()) {
            let batch = buffers.iter().take(count - first);
            let receives: Vec<_> = batch.map(|buffer| node.any().tag(0).recv(buffer)).collect();
            for (at, receive) in receives.into_iter().enumerate() {
                assert_eq!(node.done(receive).data, (first + at) as u64);
                buffers[at].holds(0);
            }
        }
    }
}

fn multi_receive(job: &Job) {
    fill_shared_buffers(&job.open(Caps::MSG | Caps::MULTI_RECV), None);
}

fn tagged_multi_receive(job: &Job) {
    fill_shared_buffers(&job.open(Caps::TAGGED | Caps::TAGGED_MULTI_RECV), Some(6));
}

fn fill_shared_buffers(node: &Node, tag: Option<u64>) {
    let job = node.job;
    let (least, room) = (ANNOUNCED, 2 * MIB);
    node.endpoint.set_option(EndpointOption::MIN_MULTI_RECV, least).unwrap();
    assert_eq!(node.endpoint.option(EndpointOption::MIN_MULTI_RECV), Ok(least));
    let lengths: Vec<usize> = [200 * KIB, 8, 0, 70_001, 333, least].repeat(4);
    if job.rank == 0 {
        let buffers: Vec<_> = (0..lengths.len()).map(|at| node.payload(at, lengths[at])).collect();
        return node.all_done(
            (0..buffers.len()).map(|at| node.to(1).maybe(tag).data(at as u64).send(&buffers[at])),
        );
    }
    let mut next = 0;
    while next < lengths.len() {
        let buffer = node.buffer(room);
        let receive = node.any().maybe(tag).flags(Flags::MULTI_RECV).recv(&buffer);
        let (mut places, mut released) = (Vec::new(), false);
        while !released && next + places.len() < lengths.len() {
            let entry = node.done(receive);
            released = entry.flags.contains(Flags::MULTI_RECV);
            if entry.flags.contains(Flags::REMOTE_CQ_DATA) {
                places.push((entry.data as usize, entry.buffer - buffer.address(), entry.len));
            }
        }
        places.sort();
        let mut used = 0;
        for (number, start, len) in places {
            assert!(number == next && len == lengths[next] && start >= used, "message {number}");
            assert!(room - used >= least, "the buffer should have been released");
            buffer.check(start..start + len, number);
            (next, used) = (next + 1, start + len);
        }
        if released {
            assert!(room - used < least + 64, "released with {} bytes left", room - used);
        } else {
            let _ = node.endpoint.cancel(receive.0);
            let _ = node.outcome(receive);
        }
    }
}

fn multi_receive_buffer_is_cancelled(job: &Job) {
    let node = job.open(Caps::MSG | Caps::MULTI_RECV);
    let buffer = node.buffer(MIB);
    let receive = node.any().flags(Flags::MULTI_RECV).recv(&buffer);
    node.to(0).give(1, 100);
    assert_eq!(node.done(receive).buffer, buffer.address());
    node.endpoint.cancel(receive.0).unwrap();
    let failure = node.failed(receive);
    assert_eq!(failure.error.errno(), Errno::ECANCELED);
    assert!(failure.completion.flags.contains(Flags::MULTI_RECV), "the buffer is not released");
    buffer.check(0..100, 1);
}

fn a_receive_is_cancelled(job: &Job) {
    let node = job.open(BOTH);
    for tag in [None, Some(4)] {
        let buffers = [(); 3].map(|()| node.buffer(8));
        let [first, second, third] =
            buffers.each_ref().map(|buffer| node.any().maybe(tag).recv(buffer));
        node.endpoint.cancel(second.0).unwrap();
        let failure = node.failed(second);
        assert_eq!(failure.error.errno(), Errno::ECANCELED);
        assert!(failure.completion.flags.contains(Flags::RECV));
        match node.endpoint.cancel(second.0) {
            // C's `fi_cancel` does not say whether it found anything, so a plug-in cannot.
            Ok(()) => assert!(std::env::var_os("FI_PROVIDER_PATH").is_some()),
            Err(error) => assert_eq!(error.errno(), Errno::ENOENT),
        }
        node.barrier();
        (1..=2).for_each(|seed| node.to(job.other()).maybe(tag).give(seed, 8));
        node.all_done([first, third]);
        buffers[0].holds(1);
        buffers[1].untouched(0..8);
        buffers[2].holds(2);
        node.barrier();
    }
}

fn a_waiting_send_is_cancelled(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::FENCE);
    node.greet(job.other());
    if job.rank == 0 {
        let buffers = [1, 2, 3].map(|seed| node.payload(seed, 8));
        let first = node.to(1).tag(0).flags(Flags::MATCH_COMPLETE).send(&buffers[0]);
        let [second, third] =
            [1, 2].map(|at| node.to(1).tag(0).flags(Flags::FENCE).send(&buffers[at]));
        node.endpoint.cancel(second.0).unwrap();
        assert_eq!(node.failed(second).error.errno(), Errno::ECANCELED);
        job.tell(1, &[]);
        node.all_done([first, third]);
    } else {
        node.hear(0);
        node.any().tag(0).get(1, 8);
        node.any().tag(0).get(3, 8);
    }
}

/// Two of each three are cancelled, between later posts and in no order.
fn many_waiting_sends_are_cancelled(job: &Job) {
    const COUNT: usize = 300;
    let node = job.open(Caps::TAGGED | Caps::FENCE);
    node.greet(job.other());
    if job.rank == 1 {
        node.hear(0);
        return (0..COUNT).step_by(3).for_each(|seed| _ = node.any().tag(0).get(seed, 8));
    }
    let buffers: Vec<_> = (0..COUNT).map(|seed| node.payload(seed, 8)).collect();
    let mut sends = Vec::new();
    for (seed, buffer) in buffers.iter().enumerate() {
        let flags = if seed == 0 { Flags::MATCH_COMPLETE } else { Flags::FENCE };
        sends.push(node.to(1).tag(0).flags(flags).send(buffer));
        for step in (0..30).filter(|_| seed % 30 == 29) {
            let chosen = seed - step * 7 % 30;
            if chosen % 3 != 0 {
                node.endpoint.cancel(sends[chosen].0).unwrap();
                assert_eq!(node.failed(sends[chosen]).error.errno(), Errno::ECANCELED);
            }
        }
    }
    job.tell(1, &[]);
    node.all_done(sends.into_iter().step_by(3));
}

fn bad_calls_are_refused(job: &Job) {
    let node = job.open(BOTH);
    let buffer = node.buffer(1000);
    let peer = node.to(job.other());
    assert_eq!(refusal(peer.try_send(buffer.split(node.info.tx.iov_limit + 1))), Errno::EINVAL);
    assert_eq!(refusal(peer.try_recv(buffer.split(node.info.rx.iov_limit + 1))), Errno::EINVAL);
    for nobody in [PeerId(77), PeerId::ANY] {
        assert_ne!(refusal(node.with(nobody).try_send(&buffer)), Errno::EAGAIN);
        assert_ne!(refusal(node.with(nobody).try_inject(&[1])), Errno::EAGAIN);
    }
    assert_eq!(refusal(node.endpoint.option(EndpointOption(999))), Errno::ENOPROTOOPT);

    let bare = node.domain.clone().endpoint(&node.info, Token(0)).unwrap();
    assert_ne!(refusal(peer.via(&bare).try_send(&buffer)), Errno::EAGAIN);
    let errno = refusal(bare.enable());
    assert!([Errno::ENOCQ, Errno::ENOAV].contains(&errno), "{errno:?}");
    node.greet(job.other());
}
