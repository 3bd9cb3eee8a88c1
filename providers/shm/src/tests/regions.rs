//! Direct reads and writes between two endpoints of this process.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use weft_api::{Access, Errno, Placement};
use weft_connect::PeerTimeout;
use weft_transport::{
    GRANT_LIMIT, Intent, LinkId, Local, Path, Registered, Remote, RemoteMemory, Start, Ticket,
    Transfer, Transport,
};

use super::rig::{Node, REMOTE, eventually, noise};
use crate::endpoint_segment::EndpointSegment;
use crate::memory::{LINE, Memory};
use crate::regions::slot::{self, Piece, Slot};
use crate::regions::table::{self, Entry, Reader, Writer};
use crate::regions::{Host, Regions};
use crate::segment::Segment;

const MIB: usize = 1 << 20;

/// An initiator, its link, and the target.
fn pair() -> (Node, LinkId, Node) {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (link, _) = a.link_to(&mut b);
    (a, link, b)
}

fn at(key: u64, address: usize) -> Remote<'static> {
    Remote::Key { key, address: address as u64 }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes == vec![0; bytes.len()]
}

fn table() -> (Writer<impl Memory>, Reader<impl Memory>) {
    let (ours, file) = Segment::create_read_only(table::LEN).unwrap();
    let theirs = Segment::map_read_only(file.as_fd(), table::LEN).unwrap();
    (Writer::new(ours.window::<{ table::LEN }>(0), 0), Reader(theirs.window::<{ table::LEN }>(0)))
}

fn entry(key: u64) -> Entry {
    Entry { key, base: !key, address: key / 3, len: key / 2, rights: REMOTE }
}

proptest! {
    #![proptest_config(super::seeded(20))]

    #[test]
    fn the_table_holds_what_a_map_would(keys in prop::collection::vec(0..700u64, 0..2000)) {
        let ((mut writer, reader), mut model) = (table(), HashMap::new());
        for key in keys.into_iter().map(|key| key.pow(5)) {
            prop_assert_eq!(reader.find(key).map(|it| it.1), model.get(&key).map(|_| entry(key)));
            if let Some(listing) = model.remove(&key) {
                prop_assert!(reader.lists(listing));
                writer.remove(listing);
                prop_assert!(!reader.lists(listing));
            } else {
                model.insert(key, writer.insert(entry(key)).unwrap());
            }
        }
    }
}

#[test]
fn the_table_takes_eight_thousand_keys_of_any_kind_and_then_turns_some_away() {
    let scramble = |n: u64| (n.wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 7).wrapping_pow(3) ^ n;
    for kind in [|n| n, |n| n << 12, |n| n << 32, scramble] {
        let (mut writer, _) = table();
        let held = (0..).take_while(|&n| writer.insert(entry(kind(n))).is_some()).count();
        assert!((8_000..22_000).contains(&held), "{held} keys like {:#x}", kind(1));
    }
}

#[test]
fn bounds_hold_at_the_ends_of_the_address_space() {
    let all = Entry { key: 0, base: 0, address: 0, len: u64::MAX, rights: Access::REMOTE_READ };
    let read = |entry: Entry, address, len| entry.locate(address, len, Access::REMOTE_READ);
    assert_eq!([7, 8].map(|len| read(all, u64::MAX - 7, len)), [Some(u64::MAX - 7), None]);
    let part = Entry { base: 100, address: 5000, len: 10, ..all };
    let found = [(99, 1), (100, 10), (109, 1), (110, 1), (101, usize::MAX)];
    assert_eq!(found.map(|it| read(part, it.0, it.1)), [None, Some(5000), Some(5009), None, None]);
    assert_eq!(part.locate(100, 1, Access::REMOTE_WRITE), None);
}

#[test]
fn either_end_of_a_link_reaches_a_target_that_has_yet_to_read_its_hello() {
    let (mut memory, mut caller, mut callee) = ([0; 8], Node::new(), Node::new());
    let _region = caller.publish(1, &mut memory);
    caller.transport.connect(&callee.transport.address()).unwrap();
    callee.upkeep();
    assert_eq!(callee.put(callee.log.opened[0].0, 0, noise(8), at(1, 0)), Start::Done);
    assert_eq!(memory, noise(8));

    let (mut memory, (mut caller, link, callee)) = ([0; 8], pair());
    let _region = callee.publish(1, &mut memory);
    assert_eq!(caller.put(link, 0, noise(8), at(1, 0)), Start::Done);
    assert_eq!(memory, noise(8));
}

#[test]
fn short_accesses_move_their_bytes_unless_a_word_could_be_torn() {
    let (mut words, (mut a, link, b)) = ([0u64; 12], pair());
    let memory = zerocopy::IntoBytes::as_mut_bytes(&mut words[..]);
    let _region = b.publish(1, memory);
    for (offset, len) in (0..16).flat_map(|offset| (1..=66).map(move |len| (offset, len))) {
        memory.fill(0);
        let is_word = [2, 4].contains(&len) && offset % len == 0;
        // The source is not aligned, which matters on aarch64.
        let is_skewed = offset % 8 > 0 || cfg!(target_arch = "aarch64");
        let covers_word = is_skewed && len <= 64 && offset % 8 + len >= 16;
        match a.put(link, 0, &noise(99)[1..=len], at(1, offset)) {
            Start::Done => assert!(memory[offset..][..len] == noise(99)[1..=len]),
            _ => assert!(is_zero(memory) && (is_word || covers_word), "{len} at {offset}"),
        }
        assert!(is_zero(&memory[..offset]) && is_zero(&memory[offset + len..]));
        assert!(is_zero(memory) || !(is_word || covers_word));

        let mut read = [0; 70];
        memory.copy_from_slice(noise(96));
        assert_eq!(a.get(link, 0, &mut read[..len], at(1, offset)), Start::Done);
        assert!(read[..len] == memory[offset..][..len] && is_zero(&read[len..]));
    }
}

#[test]
fn a_grant_leads_to_the_same_region_as_its_key() {
    let (mut memory, (mut a, link, b)) = ([0; 200], pair());
    let (region, mut room) = (b.register(memory.as_mut_slice().into()).unwrap(), [0; GRANT_LIMIT]);
    assert_eq!(region.grant(&mut room, &Default::default()), None);
    region.publish(9, 4000);
    let len = region.grant(&mut room, &Default::default()).unwrap();
    let mut put =
        |offset| a.put(link, 0, noise(100), Remote::Region { grant: &room[..len], offset });
    assert_eq!([101, u64::MAX, 100].map(&mut put), [Start::Declined, Start::Declined, Start::Done]);
    assert!(is_zero(&memory[..100]) && &memory[100..] == noise(100));
}

fn grant_of(region: &impl Registered) -> Vec<u8> {
    let mut room = [0; GRANT_LIMIT];
    let len = region.grant(&mut room, &Default::default()).unwrap();
    room[..len].to_vec()
}

/// The engine streams all of a write of which a part has failed.
#[test]
fn no_part_of_a_scattered_write_lands_unless_all_do() {
    for last in ["sound", "a word that could tear", "closed", "out of the kernel's reach"] {
        let (mut words, mut other, (mut a, link, b)) = ([0u64; 32], [0u64; 16], pair());
        let memory = zerocopy::IntoBytes::as_mut_bytes(&mut words[..]);
        let other = zerocopy::IntoBytes::as_mut_bytes(&mut other[..]);
        let segment = match last {
            "out of the kernel's reach" => weft_api::Segment { base: 64 as _, len: 128 },
            _ => (&mut *other).into(),
        };
        let (first, second) = (b.publish(1, memory), b.register(segment).unwrap());
        second.publish(2, 0);
        let grants = [grant_of(&first), grant_of(&second)];
        let _second = (last != "closed").then_some(second);
        let to = |region: usize, offset| Remote::Region { grant: &grants[region], offset };
        let len = if last == "a word that could tear" { 4 } else { 128 };
        let starts = [
            a.put_part(link, 0, noise(128), to(0, 0)),
            a.put_part(link, 1, noise(128), to(0, 128)),
            a.put(link, 2, &noise(99 + len)[99..], to(1, 0)),
        ];
        let under_way = starts.iter().filter(|&&start| start == Start::UnderWay).count();
        a.poll_until(|log| log.accessed.len() == under_way);
        let failures = a.log.accessed.iter().filter(|(_, outcome)| outcome.is_err()).count();
        if last == "sound" {
            assert!(failures == 0 && !starts.contains(&Start::Declined));
            assert!(memory == noise(128).repeat(2) && other == &noise(227)[99..]);
        } else {
            assert!(is_zero(memory) && is_zero(other), "the last part is {last}");
            assert!(failures == under_way && !starts.contains(&Start::Done));
        }
    }
}

#[test]
fn a_declined_write_leaves_one_that_has_begun_to_go_on() {
    let (mut memory, long, (mut a, link, b)) = (vec![0; 3 * MIB], vec![1; 3 * MIB], pair());
    let region = b.publish(1, &mut memory);
    let grant = grant_of(&region);
    let to = |offset| Remote::Region { grant: &grant, offset };
    assert_eq!(a.put_part(link, 0, &long, to(0)), Start::UnderWay);
    a.poll();
    assert_eq!(a.put(link, 1, &[2; 4], to(0)), Start::Declined);
    a.poll_until(|log| !log.accessed.is_empty());
    assert!(a.log.accessed == [(Ticket(0), Ok(()))] && memory == long);
}

#[test]
fn a_long_access_takes_several_polls_and_later_ones_wait_for_it() {
    let (mut memory, long, (mut a, link, b)) = (vec![0; 3 * MIB], vec![1; 3 * MIB], pair());
    let (_region, mut read) = (b.publish(1, &mut memory), [0; 16]);
    assert_eq!(a.put(link, 0, &long, at(1, 0)), Start::UnderWay);
    assert_eq!(a.put(link, 1, &[2; 8], at(1, 3 * MIB - 8)), Start::UnderWay);
    assert_eq!(a.get(link, 2, &mut read, at(1, 3 * MIB - 16)), Start::UnderWay);
    a.poll();
    assert!(memory[MIB - 1..=MIB] == [1, 0] && a.log.accessed.is_empty() && !a.transport.arm());
    while a.transport.deadline().is_some_and(|due| due <= Instant::now()) {
        a.upkeep();
    }
    assert_eq!(a.log.accessed, [0, 1, 2].map(|ticket| (Ticket(ticket), Ok(()))));
    assert_eq!(read, [[1; 8], [2; 8]].as_flattened());
    assert_eq!(a.put(link, 3, &[3], at(1, 0)), Start::Done);
}

#[test]
fn whatever_closes_during_a_long_write_ends_it_and_those_behind_it() {
    for closing in ["region", "endpoint", "link", "our link"] {
        let (mut memory, mut other, long) = (vec![0; 3 * MIB], [0; 8], vec![1; 3 * MIB]);
        let (mut a, link, mut b) = pair();
        let (region, _other) = (b.publish(1, &mut memory), b.publish(2, &mut other));
        assert_eq!(a.put(link, 0, &long, at(1, 0)), Start::UnderWay);
        assert_eq!(a.put(link, 1, &[1; 8], at(2, 0)), Start::UnderWay);
        a.poll();
        match closing {
            "region" => drop(region),
            "endpoint" => drop(b),
            "link" => b.transport.close(b.log.opened[0].0),
            _ => a.transport.close(link),
        }
        a.poll();
        let errno = if closing == "region" { Errno::EKEYREJECTED } else { Errno::ECANCELED };
        let ended = [(Ticket(0), Err(errno)), (Ticket(1), Err(Errno::ECANCELED))];
        assert_eq!(a.log.accessed, ended, "{closing}");
        assert!(closing != "region" || a.log.interrupted == [(Ticket(0), MIB)]);
        assert_eq!(a.put(link, 2, &[1; 8], at(1, MIB)), Start::Declined, "{closing}");
        assert!(is_zero(&memory[MIB..]) && is_zero(&other), "{closing}");
    }
}

#[test]
fn a_write_that_the_kernel_ends_midway_says_how_far_it_got() {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
    let (rights, (mut a, link, b)) = (ProtFlags::READ | ProtFlags::WRITE, pair());
    // SAFETY: a new mapping, of which nothing past the second mebibyte is touched.
    let base = unsafe {
        let base =
            mmap_anonymous(std::ptr::null_mut(), 3 * MIB, rights, MapFlags::PRIVATE).unwrap();
        mprotect(base.byte_add(2 * MIB), MIB, MprotectFlags::READ).unwrap();
        base
    };
    let region = b.register(weft_api::Segment { base: base.cast(), len: 3 * MIB }).unwrap();
    region.publish(1, 0);
    // SAFETY: as above. No copy is under way while the slice is.
    let take = || unsafe {
        let memory = std::slice::from_raw_parts_mut(base.cast::<u8>(), 2 * MIB);
        memory.iter_mut().map(|byte| usize::from(std::mem::take(byte))).sum::<usize>()
    };
    for (ticket, stored) in (0..).zip([104, MIB / 2, MIB + 8]) {
        let (out, to) = (vec![1; stored + 200], at(1, 2 * MIB - stored));
        let local = Local { segment: out[..].into(), placement: Placement::HOST, region: None };
        let transfer = Transfer { writes: true, local, remote: to, more: false };
        // SAFETY: `out` outlives the call.
        assert!(!unsafe { a.transport.finish_at_once(link, transfer) } && take() == 0);
        assert_eq!(a.put(link, ticket, &out, to), Start::UnderWay);
        let at_once = take();
        a.poll_until(|log| !log.interrupted.is_empty());
        assert_eq!(
            (a.log.interrupted.remove(0), at_once + take()),
            ((Ticket(ticket), stored), stored)
        );
        assert_eq!(a.log.accessed.pop(), Some((Ticket(ticket), Err(Errno::ECANCELED))));
    }
    drop(region);
    // SAFETY: nothing refers to it any more.
    unsafe { munmap(base, 3 * MIB) }.unwrap();
}

#[test]
fn an_access_goes_directly_only_to_a_published_region_of_an_absent_peer() {
    let (mut memory, (mut a, link, mut b)) = ([0; 8], pair());
    let _region = b.publish(1, &mut memory);
    let mut path =
        |key, is_quiet| a.transport.path(link, Intent { writes: true, len: 8, key, is_quiet });
    assert_eq!(
        [Some(1), Some(2), None].map(|key| path(key, true)),
        [Path::ByKey, Path::Stream, Path::ByGrant]
    );
    assert_eq!(path(Some(1), false), Path::Stream);
    eventually(|| {
        b.poll();
        path(Some(1), true) == Path::Stream
    });
}

#[test]
fn either_side_can_forbid_direct_accesses() {
    for [ours, theirs] in [[true, false], [false, true]] {
        let [mut a, mut b] = [ours, theirs]
            .map(|uses_cma| Node::on(Regions::new(uses_cma, PeerTimeout(None)).unwrap()));
        let (mut memory, (link, _)) = ([0; 8], a.link_to(&mut b));
        let region =
            b.register(memory.as_mut_slice().into()).inspect(|region| region.publish(1, 0));
        assert_eq!(region.is_some(), theirs);
        let intent = Intent { writes: true, len: 8, key: None, is_quiet: true };
        assert_eq!(a.transport.path(link, intent), Path::Stream);
        assert_eq!(a.put(link, 0, noise(8), at(1, 0)), Start::Declined);
    }
}

#[test]
fn a_hole_in_a_region_declines_one_access() {
    let (mut memory, (mut a, link, b)) = ([0; 8], pair());
    let everything = weft_api::Segment { base: std::ptr::null_mut(), len: usize::MAX };
    let region = b.register(everything).unwrap();
    region.publish(1, 0);
    assert_eq!(a.put(link, 0, &[7], at(1, 8)), Start::Declined);
    assert_eq!(a.put(link, 1, &[7], at(1, memory.as_mut_ptr().expose_provenance())), Start::Done);
    assert_eq!(std::hint::black_box(memory)[0], 7);
}

#[test]
fn the_kernel_copies_nothing_of_a_voided_piece_or_without_the_canary() {
    let (mut canary, mut memory, source) = (0u8, [0u8; 8], [1u8; 9]);
    let (own, _) = EndpointSegment::create().unwrap();
    let (segment, _) = Segment::create(table::LEN + LINE).unwrap();
    let (slot, table) =
        (Slot(segment.window::<LINE>(table::LEN)), segment.window::<{ table::LEN }>(0));
    slot.open();
    let address = memory.as_mut_ptr().expose_provenance() as u64;
    let write = |canary: usize, voids: bool| {
        let region = Writer::new(table.clone(), canary as u64).insert(entry(1)).unwrap();
        slot.visit(
            (&Reader(table.clone()), &own.marks, 0),
            Piece { region, address, len: 8 },
            0,
            || {
                voids.then(|| slot.void());
                let ours = libc::iovec { iov_base: source.as_ptr().cast_mut().cast(), iov_len: 9 };
                let theirs = slot.0.address(slot::VECTORS, 32).cast();
                // SAFETY: every range that is mapped is this test's own.
                unsafe { libc::process_vm_writev(libc::getpid(), &ours, 1, theirs, 2, 0) }
            },
        )
    };
    let canary = (&raw mut canary).expose_provenance();
    assert_eq!([write(canary, true), write(8, false)], [Some(1), Some(-1)]);
    assert_eq!(std::hint::black_box(memory), [0; 8]);
    assert_eq!(write(canary, false), Some(9));
    assert_eq!(std::hint::black_box(memory), [1; 8]);
}

#[test]
fn a_piece_that_is_voided_in_anothers_place_is_copied_after_all() {
    let (own, _) = EndpointSegment::create().unwrap();
    let (segment, _) = Segment::create(table::LEN + LINE).unwrap();
    let (slot, table) =
        (Slot(segment.window::<LINE>(table::LEN)), segment.window::<{ table::LEN }>(0));
    let (mut writer, reader) = (Writer::new(table.clone(), 0), Reader(table));
    slot.open();
    // Whether its own region closes, how many closes void it, and the calls that it then takes.
    for (closes, voids, calls) in [(false, 2, 3), (true, 1, 1), (false, usize::MAX, slot::TRIES)] {
        let (region, mut made) = (writer.insert(entry(1)).unwrap(), 0);
        let piece = Piece { region, address: 0, len: 8 };
        let outcome = slot.visit_until_copied((&reader, &own.marks, 0), piece, 0, || {
            made += 1;
            closes.then(|| writer.remove(region));
            (made <= voids).then(|| slot.void());
            Ok(slot.0.load(slot::PIECE_LEN, std::sync::atomic::Ordering::Relaxed) as usize)
        });
        assert_eq!((made, matches!(outcome, Some(Ok(8)))), (calls, calls == 3));
    }
}

#[test]
fn a_slot_that_is_never_left_holds_up_one_close_until_the_timeout() {
    let limit = Duration::from_millis(30);
    let node = Node::on(Regions::new(true, PeerTimeout(Some(limit))).unwrap());
    let ((own, _), (line, _)) =
        (EndpointSegment::create().unwrap(), Segment::create(LINE).unwrap());
    let slot = || Slot(line.window::<LINE>(0));
    let host = Host::new(node.regions.clone(), &own);
    let mut pass = host.admit(70, slot(), std::process::id() as libc::pid_t);
    let table = Segment::map_read_only(node.regions.file().as_fd(), table::LEN).unwrap();
    let table = Reader(table.window::<{ table::LEN }>(0));
    let mut memory = [0; 8];
    let [idle, busy] = [1, 2].map(|key| node.publish(key, &mut memory));
    let piece = Piece { region: table.find(2).unwrap().0, address: 0, len: 8 };
    let thread = rustix::thread::gettid().as_raw_pid() as u64;
    let waited = slot().visit((&table, &own.marks, 70), piece, thread, || {
        drop(idle);
        assert!(slot().is_open());
        // The link has gone, and is waited for all the same.
        pass.end();
        let start = Instant::now();
        drop(busy);
        start.elapsed()
    });
    assert!(waited.unwrap() >= limit && !slot().is_open());
}
