//! What grows with the application's calls is refused under a memory cap, and works again once
//! something is freed. Each rank talks to itself: rank 0 under `ulimit -v`, rank 1 under `ulimit -d`.
//!
//! The cases keep no record for each operation, since that would run into the cap itself.

use rustix::process::{Resource as Limit, Rlimit, getrlimit, setrlimit};

use crate::harness::prelude::*;

/// What the cap leaves. More would only take longer.
const ROOM: usize = 2 * MIB;

/// More calls than fit into that room.
const MOST: usize = ROOM / 8;

/// How many things are freed before the call is made again.
const FREED: usize = 200;

pub fn cases() -> Vec<Case> {
    let cases = [case!(addresses, Rdm), case!(counters, Rdm), case!(written_events, Rdm)];
    let on = |provider| cases.map(|case| Case { only: Some(provider), ..case });
    let on_shm = [case!(named_addresses, Rdm, only: Some("shm"))];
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

fn counters(job: &Job) {
    let (node, own) = open(job, Caps::MSG);
    reopen(job, || node.domain.clone().counter(CounterEvents::COMP, WaitObject::NONE));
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
