//! What grows with the application's calls is refused under a memory cap, and works again once
//! something is freed. Each rank talks to itself: rank 0 under `ulimit -v`, rank 1 under `ulimit -d`.
//!
//! The cases keep no record for each operation, since that would run into the cap itself.

use std::mem::MaybeUninit;

use rustix::process::{Resource as Limit, Rlimit, getrlimit, setrlimit};

use crate::harness::buffer::REMOTE;
use crate::harness::post::Local;
use crate::harness::prelude::*;

/// What the cap leaves. More would only take longer.
const ROOM: usize = 2 * MIB;

/// More calls than fit into that room.
const MOST: usize = ROOM / 8;

/// How many things are freed before the call is made again.
const FREED: usize = 200;

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(plain_receives, Rdm),
        case!(receives_with_distinct_tags, Rdm),
        case!(receives_with_wildcards, Rdm),
        case!(multi_receives, Rdm),
        case!(regions, Rdm),
        case!(addresses, Rdm),
        case!(completion_queues, Rdm),
        case!(counters, Rdm),
        case!(endpoints, Rdm),
        case!(written_events, Rdm),
        case!(triggered_operations, Rdm),
        case!(unread_completions, Rdm),
    ];
    let on = |provider| cases.map(|case| Case { only: Some(provider), ..case });
    let on_shm = [
        case!(named_addresses, Rdm, only: Some("shm")),
        case!(safe_operations, Rdm, only: Some("shm")),
    ];
    ["shm", "tcp", "tcp;ofi_rxm"].into_iter().flat_map(on).chain(on_shm).collect()
}

/// A node whose link to itself is open.
fn open<'a>(job: &'a Job<'a>, wish: impl Into<Wish>) -> (Node<'a>, PeerId) {
    if job.options.memory.iter().any(|kind| kind != "host") {
        job.skip("the device runtimes need memory too");
    }
    let node = job.alone(wish.into().with(|wish| wish.hints.caps |= Caps::MSG));
    let own = node.insert(&node.address());
    echo(&node, own);
    (node, own)
}

#[track_caller]
fn echo(node: &Node, own: PeerId) {
    let (ours, theirs) = (node.payload(1, 8), node.buffer(8));
    node.all_done([node.any().recv(&theirs), node.with(own).send(&ours)]);
    theirs.holds(1);
}

fn cap(job: &Job, room: usize) {
    let (limit, field) = [(Limit::As, "VmSize:"), (Limit::Data, "VmData:")][job.rank];
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let used = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    let used: usize = used.trim_end_matches("kB").trim().parse().unwrap();
    let current = Some((used * KIB + room) as u64);
    setrlimit(limit, Rlimit { current, ..getrlimit(limit) }).unwrap();
}

/// Makes calls until one is refused, and returns how many were not.
#[track_caller]
fn fill(mut call: impl FnMut(usize) -> Result<()>) -> usize {
    let refused = (0..MOST).find_map(|number| Some((number, call(number).err()?)));
    let (count, error) = refused.expect("nothing was refused");
    assert!([Errno::ENOMEM, Errno::EAGAIN].contains(&error.errno()), "{error}");
    count
}

/// Opens objects until one is refused, closes them, and opens some again.
#[track_caller]
fn reopen<T>(job: &Job, mut open: impl FnMut() -> Result<T>) {
    let mut all = Vec::with_capacity(MOST);
    cap(job, ROOM);
    let count = fill(|_| open().map(|object| all.push(object)));
    assert!(count > FREED, "only {count} were opened");
    all.clear();
    all.extend((0..FREED.min(count / 2)).map(|_| open().unwrap()));
}

/// The next entry, which must be a success.
#[track_caller]
fn next(node: &Node) -> Completion {
    let mut entry = [MaybeUninit::uninit()];
    node.job.until("completion", || node.queue.read(&mut entry, &mut []).unwrap().first().copied())
}

/// `shape` gives the flags, the tag and the ignored bits of each receive.
fn receives(job: &Job, shape: impl Fn(usize) -> (Flags, u64, u64)) {
    let (node, own) = open(job, Caps::TAGGED | Caps::MULTI_RECV);
    let buffer = node.buffer(8);
    let local = Local::from(&buffer);
    let post = |number| {
        let (flags, tag, ignore) = shape(number);
        let post = node.any().flags(flags).tag_bits(tag).ignore(ignore);
        // SAFETY: nothing arrives after the buffer is dropped.
        unsafe { node.endpoint.recv(&post.message(&local, Context(number + 1))) }
    };
    cap(job, ROOM);
    let count = fill(post);
    assert!(count > FREED, "only {count} were posted");
    for number in 0..FREED {
        let (flags, tag, _) = shape(number);
        let send = node.with(own).flags(flags & Flags::TAGGED).tag_bits(tag);
        send.try_inject(&pattern(number, 8)).unwrap();
        assert_eq!(next(&node).context, Context(number + 1));
        buffer.holds(number);
    }
    post(count).unwrap();
}

fn plain_receives(job: &Job) {
    receives(job, |_| (Flags::empty(), 0, 0));
}

fn receives_with_distinct_tags(job: &Job) {
    receives(job, |number| (Flags::TAGGED, number as u64, 0));
}

fn receives_with_wildcards(job: &Job) {
    receives(job, |number| (Flags::TAGGED, number as u64, (number as u64 % 16) << 40));
}

fn multi_receives(job: &Job) {
    receives(job, |_| (Flags::MULTI_RECV, 0, 0));
}

fn regions(job: &Job) {
    let (node, own) = open(job, Caps::RMA);
    let (target, source) = (node.buffer(8), node.payload(2, 8));
    let segments = [target.all().0];
    let first = node.register(&node.request(&segments, REMOTE));
    // SAFETY: the regions are dropped before the buffer.
    reopen(job, || unsafe { node.domain.clone().register(&node.request(&segments, REMOTE)) });
    node.done(node.with(own).write(&source, &[node.remote(target.all(), &first).at(0, 8)]));
    target.holds(2);
}

/// An address on this host, to which nothing is ever sent.
fn invented(own: &[u8], format: AddressFormat, number: usize) -> Vec<u8> {
    if format == AddressFormat::STR {
        return format!("fi_ns://an-invented-address-{number:024}\0").into_bytes();
    }
    let mut address = own.to_vec();
    address[4..8].copy_from_slice(&(0x7f01_0001 + number as u32).to_be_bytes());
    address
}

fn fill_vector(job: &Job, name: Option<String>) {
    let (node, own) = open(job, Wish::new(Caps::MSG).with(|wish| wish.vector.name = name));
    let (vector, address) = (node.vector(), node.address());
    let nth = |number| invented(&address, vector.format(), number);
    let insert = |number| vector.insert(&nth(number), AvFlags::empty());
    let peer = |number: usize| PeerId(number as u64 + 1);
    // An address takes little memory, so filling more would take long.
    cap(job, ROOM / 2);
    let count = fill(|number| insert(number).map(|given| assert_eq!(given, peer(number))));
    assert!(count > FREED, "only {count} were inserted");
    assert_eq!(vector.display(&vector.lookup(peer(0)).unwrap()), vector.display(&nth(0)));
    echo(&node, own);
    (0..count / 8).for_each(|number| vector.remove(peer(number)).unwrap());
    (0..FREED.min(count / 16))
        .for_each(|number| assert_eq!(insert(count + number), Ok(peer(number))));
}

fn addresses(job: &Job) {
    fill_vector(job, None);
}

fn named_addresses(job: &Job) {
    fill_vector(job, Some(format!("capped-{}", std::process::id())));
}

fn completion_queues(job: &Job) {
    let (node, own) = open(job, Caps::MSG);
    let attr = QueueAttr::new(usize::MAX, WaitObject::NONE);
    reopen(job, || node.domain.clone().completion_queue(&attr));
    echo(&node, own);
}

fn counters(job: &Job) {
    let (node, own) = open(job, Caps::MSG);
    reopen(job, || node.domain.clone().counter(CounterEvents::COMP, WaitObject::NONE));
    echo(&node, own);
}

fn endpoints(job: &Job) {
    let (node, own) = open(job, Caps::MSG);
    let (mut all, mut ended) = (Vec::with_capacity(MOST), None);
    let open = || {
        let endpoint = node.domain.clone().endpoint(&node.info, Token(1))?;
        endpoint.bind(Resource::CompletionQueue(node.queue.clone()), Bind::SEND | Bind::RECV)?;
        endpoint.bind(Resource::AddressVector(node.vector().clone()), Bind::empty())?;
        endpoint.enable().map(|()| endpoint)
    };
    cap(job, ROOM);
    while ended.is_none() {
        ended = open().map(|endpoint| all.push(endpoint)).err();
    }
    let error = ended.unwrap();
    assert!([Errno::ENOMEM, Errno::EMFILE].contains(&error.errno()), "{error}");
    drop(all);
    echo(&node, own);
}

fn written_events(job: &Job) {
    let (node, _) = open(job, Caps::MSG | Caps::COLLECTIVE);
    let events = node.events.as_ref().unwrap();
    cap(job, ROOM);
    let count = fill(|number| events.write(number as u32, &[7; 500]));
    assert!(count > FREED, "only {count} were written");
    for number in 0..count as u32 {
        let Ok(Some(Event::Other { kind, bytes })) = events.read(false) else { panic!("{number}") };
        assert_eq!((kind, &bytes[..]), (number, &[7; 500][..]));
    }
    events.write(0, &[7; 500]).unwrap();
}

fn triggered_operations(job: &Job) {
    let (node, own) = open(job, Caps::TAGGED | Caps::TRIGGER);
    let trigger = &node.domain.clone().counter(CounterEvents::COMP, WaitObject::NONE).unwrap();
    let buffer = node.payload(3, 8);
    let local = Local::from(&buffer);
    let defer = |number: usize| {
        let (id, threshold) = (Context(number + 1), number as u64 + 1);
        let send = Operation::Send(node.with(own).tag(0).message(&local, id));
        let work = Work::Triggered(&node.endpoint, send);
        // SAFETY: nothing is triggered after the buffer is dropped.
        unsafe { node.domain.defer(&Deferred { id, trigger, threshold, work }) }
    };
    cap(job, ROOM);
    let count = fill(defer);
    assert!(count > FREED, "only {count} were deferred");
    for number in 0..FREED {
        trigger.add(1).unwrap();
        assert_eq!(next(&node).context, Context(number + 1));
    }
    node.domain.flush_deferred(Some(trigger)).unwrap();
    defer(count).unwrap();
    node.any().tag(0).get(3, 8);
}

/// Rank 0 sends and receives, rank 1 writes. Reading a counter drives them.
fn unread_completions(job: &Job) {
    let (node, own) = open(job, Wish::new(Caps::RMA).counting(&[Bind::SEND | Bind::WRITE]));
    let (counter, source, target) = (&node.counters[0], node.payload(4, 8), node.buffer(8));
    let region = node.register(&node.request(&[target.all().0], REMOTE));
    let remote = [node.remote(target.all(), &region).at(0, 8)];
    let (from, to) = (Local::from(&source), Local::from(&target));
    // SAFETY: every operation ends before the buffers are dropped.
    let post = |number: usize| unsafe {
        let context = Context(number + 1);
        match (job.rank, number % 2) {
            (0, 0) => node.endpoint.send(&node.with(own).message(&from, context)),
            (0, _) => node.endpoint.recv(&node.any().message(&to, context)),
            _ => node.endpoint.write(&node.with(own).rma(&from, &remote, context)),
        }
    };
    let before = counter.read();
    cap(job, ROOM);
    let count = fill(|number| {
        if number % 64 == 0 {
            let transmits = (number / (2 - job.rank)) as u64;
            job.until("progress", || (counter.read() == before + transmits).then_some(()));
        }
        post(number)
    });
    assert!(count > FREED, "only {count} were posted");
    let sum: usize = (0..count).map(|_| next(&node).context.0).sum();
    assert_eq!(sum, count * (count + 1) / 2, "each completes once");
    post(count).unwrap();
    assert_eq!(next(&node).context, Context(count + 1));
    target.holds(4);
}

/// The safe API reports a refusal through the operation, which needs a record of its own.
fn safe_operations(job: &Job) {
    let query = weft::Query::new().provider(job.target.provider).caps(Caps::MSG);
    let endpoint = query.open().unwrap();
    let own = endpoint.insert(&endpoint.address().unwrap()).unwrap();
    let receive = || endpoint.recv(weft::Peer::ANY, weft::Buffer::zeroed(8));
    let deliver = |to: weft::Operation<'_, weft::Received>| {
        endpoint.inject(own, b"capped").unwrap();
        assert_eq!(&to.wait().unwrap().buffer[..], b"capped");
    };
    let first = receive();
    endpoint.send(own, b"first").wait().unwrap();
    first.wait().unwrap();

    let (mut posted, mut refused) = (Vec::with_capacity(MOST), Vec::with_capacity(1000));
    cap(job, ROOM);
    while refused.len() < 1000 {
        let operation = receive();
        if operation.is_done() { refused.push(operation) } else { posted.push(operation) }
    }
    assert!(posted.len() > FREED, "only {} were posted", posted.len());
    for (number, operation) in refused.into_iter().enumerate() {
        let error = operation.wait().unwrap_err();
        assert_eq!(error.errno(), Errno::ENOMEM);
        assert!(number >= 256 || error.into_buffer().is_some_and(|buffer| buffer.len() == 8));
    }
    posted.drain(..FREED).for_each(deliver);
    assert!(!receive().is_done());
    // Cancelling each would take longer than the rest of the case.
    std::mem::forget(posted);
}
