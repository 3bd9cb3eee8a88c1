//! What a round's history must look like.
//!
//! Between peers without trouble, one outcome is right. After a fault an operation may fail, and
//! may then have had all, some or none of its effect. But a success is always true.

use std::collections::BTreeMap;

use weft_api::{Errno, Flags};

use super::cluster::{History, Trouble};
use super::record::{BLANK, Outcome, Record, slot_offset};
use super::script::{Kind, SLOTS, STAMP};

/// What an operation may fail with after a fault. `EIO` is for a transport that lies.
const EXCUSED: [Errno; 3] = [Errno::ECONNRESET, Errno::EHOSTUNREACH, Errno::EIO];

pub fn check(history: &History) {
    history.records.iter().for_each(|record| check_error(history, record));
    check_told(history);
    let mut channels: BTreeMap<_, [Vec<&Record>; 2]> = BTreeMap::new();
    for record in &history.records {
        let it = record.operation;
        let (side, from, to) = match it.kind {
            Kind::Send { .. } | Kind::Inject { .. } => (0, it.by, it.other),
            Kind::Receive { .. } => (1, it.other, it.by),
            _ => continue,
        };
        channels.entry((from, to, it.is_tagged())).or_default()[side].push(record);
    }
    for ((from, to, _), [sends, receives]) in channels {
        let deliveries = check_deliveries(&sends, &receives);
        if history.trouble(from, to) == Trouble::None {
            assert_eq!(deliveries, ideal_matches(&sends, &receives), "from {from} to {to}");
        } else if !history.stopped[usize::from(to)] {
            for send in sends.iter().filter(|send| send.has_succeeded()) {
                let is_acknowledged = send.operation.flags.contains(Flags::DELIVERY_COMPLETE);
                assert!(
                    !is_acknowledged || deliveries.contains_key(&send.number),
                    "{send:?} is lost"
                );
            }
        }
    }
    for (target, region) in (0..).zip(&history.regions) {
        let accesses: Vec<_> =
            history.records.iter().filter(|it| it.operation.other == target).collect();
        check_sum(&accesses, word(&region[..8]));
        for peer in 0..history.regions.len() as u16 {
            let own: Vec<_> =
                accesses.iter().copied().filter(|it| it.operation.by == peer).collect();
            for (slot, len) in SLOTS.into_iter().enumerate() {
                check_slot(&own, slot, &region[slot_offset(peer, slot)..][..len]);
            }
        }
    }
}

fn check_error(history: &History, record: &Record) {
    let Some(end) = record.end() else { return };
    let operation = record.operation;
    let is_due = match (operation.kind, end.error) {
        (Kind::Trespass, error) => error == Some(Errno::EKEYREJECTED),
        (Kind::Receive { .. }, Some(Errno::ETRUNC | Errno::ECANCELED)) => true,
        (_, error) => error.is_none(),
    };
    let is_excused = history.trouble(operation.by, operation.other) != Trouble::None
        && end.error.is_some_and(|error| EXCUSED.contains(&error));
    assert!(is_due || is_excused, "{record:?}");
    let kind = match operation.kind {
        Kind::Inject { .. } | Kind::Trespass => return,
        Kind::Send { .. } | Kind::Receive { .. } => {
            let way =
                if matches!(operation.kind, Kind::Send { .. }) { Flags::SEND } else { Flags::RECV };
            way | if operation.is_tagged() { Flags::TAGGED } else { Flags::MSG }
        }
        Kind::Write { .. } => Flags::RMA | Flags::WRITE,
        Kind::Read { .. } => Flags::RMA | Flags::READ,
        Kind::Add { fetches: false, .. } => Flags::ATOMIC | Flags::WRITE,
        Kind::Add { .. } | Kind::Swap { .. } => Flags::ATOMIC | Flags::READ,
    };
    assert!(end.error.is_some() || end.flags - Flags::REMOTE_CQ_DATA == kind, "{record:?}");
}

fn check_told(history: &History) {
    for &peer in &history.told {
        let mut others = 0..history.regions.len() as u16;
        let has_trouble = others.any(|other| history.trouble(peer, other) != Trouble::None);
        // What went to a stopped peer is settled only when its successor is first reached.
        assert!(has_trouble || history.has_restarts, "{peer} got an error that has no cause");
    }
}

fn tag_of(send: &Record) -> u64 {
    let (Kind::Send { tag } | Kind::Inject { tag }) = send.operation.kind else { unreachable!() };
    tag
}

fn matches(receive: &Record, send: &Record) -> bool {
    let Kind::Receive { tag, ignore, .. } = receive.operation.kind else { unreachable!() };
    (tag ^ tag_of(send)) & !ignore == 0
}

/// For one sender, timing makes no difference: each message takes the oldest receive that matches.
fn ideal_matches(sends: &[&Record], receives: &[&Record]) -> BTreeMap<usize, usize> {
    let mut free = receives.to_vec();
    let mut take = |send: &Record| {
        let place = free.iter().position(|receive| matches(receive, send));
        free.remove(place.unwrap_or_else(|| panic!("{send:?} was never received"))).number
    };
    sends.iter().map(|send| (send.number, take(send))).collect()
}

/// Checks each filled receive against its message. Gives the receive's number by the message's.
fn check_deliveries(sends: &[&Record], receives: &[&Record]) -> BTreeMap<usize, usize> {
    let mut deliveries: Vec<(&Record, &Record)> = Vec::new();
    for &receive in receives {
        let is_filled = |error| matches!(error, None | Some(Errno::ETRUNC));
        let Some(end) = receive.end().filter(|end| is_filled(end.error)) else { continue };
        let has_data = end.flags.contains(Flags::REMOTE_CQ_DATA);
        let stamp = u32::from_ne_bytes(receive.result[..STAMP].try_into().unwrap());
        let number = if has_data { end.data as usize } else { stamp as usize };
        let send = sends.iter().find(|send| send.number == number);
        let &send = send.unwrap_or_else(|| panic!("{receive:?} got what nobody sent"));
        let (sent, room) = (send.operation, receive.operation.len);
        let (filled, rest) = receive.result.split_at(sent.len.min(room));
        assert!(
            matches(receive, send)
                && (end.len, end.tag, end.source) == (filled.len(), tag_of(send), Some(sent.by))
                && has_data == sent.flags.contains(Flags::REMOTE_CQ_DATA)
                && end.error.is_some() == (sent.len > room),
            "{receive:?} does not describe {send:?}"
        );
        assert!(send.payload.starts_with(filled), "{receive:?} has other bytes than {send:?}");
        assert!(rest == vec![BLANK; rest.len()], "{receive:?} was written beyond its message");
        for &(earlier, its_send) in &deliveries {
            assert_ne!(its_send.number, send.number, "{send:?} arrived twice");
            let is_overtaken = send.number < its_send.number
                && (send.life, receive.life) == (its_send.life, earlier.life)
                && matches(earlier, send);
            assert!(!is_overtaken, "{its_send:?} overtook {send:?} to {earlier:?}");
        }
        deliveries.push((receive, send));
    }
    deliveries.iter().map(|(receive, send)| (send.number, receive.number)).collect()
}

/// Follows one peer's accesses to one slot, with the writes whose bytes the slot may hold.
fn check_slot(accesses: &[&Record], slot: usize, at_the_end: &[u8]) {
    let zeros = vec![0; at_the_end.len()];
    let mut last = &zeros[..];
    let mut doubtful: Vec<&Record> = Vec::new();
    let explains = |last: &[u8], doubtful: &[&Record], seen: &[u8]| {
        let versions: Vec<_> = doubtful.iter().map(|it| &it.payload[..]).chain([last]).collect();
        versions.contains(&seen)
            || seen.iter().enumerate().all(|(at, &byte)| versions.iter().any(|it| it[at] == byte))
    };
    for &record in accesses {
        let (reads, writes) = match record.operation.kind {
            Kind::Read { slot: its } if its == slot => (true, false),
            Kind::Write { slot: its } if its == slot => (false, true),
            Kind::Swap { slot: its, .. } if its == slot => (true, true),
            _ => continue,
        };
        if reads && record.has_succeeded() {
            assert!(explains(last, &doubtful, &record.result), "{record:?} read other bytes");
        }
        if writes && record.has_succeeded() {
            // A write that has failed must not land after a later one of the same endpoint.
            doubtful.retain(|it| it.life != record.life);
            last = &record.payload;
        } else if writes {
            doubtful.push(record);
        }
    }
    assert!(explains(last, &doubtful, at_the_end), "slot {slot} is wrong after {accesses:#?}");
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().unwrap())
}

/// The bits that some of the sums add.
fn bits(records: &[&Record], is_counted: impl Fn(&Record) -> bool) -> u64 {
    let sums = records.iter().filter(|it| matches!(it.operation.kind, Kind::Add { .. }));
    sums.filter(|it| is_counted(it)).map(|it| word(&it.payload)).sum()
}

/// Checks the word that all peers add to.
fn check_sum(accesses: &[&Record], at_the_end: u64) {
    let is_between = |least: u64, value: u64, most: u64| least & !value == 0 && value & !most == 0;
    let (sure, possible) = (bits(accesses, Record::has_succeeded), bits(accesses, |_| true));
    assert!(is_between(sure, at_the_end, possible), "the sum is {at_the_end:#x}: {accesses:#?}");
    let fetches = |it: &&Record| matches!(it.operation.kind, Kind::Add { fetches: true, .. });
    for record in accesses.iter().copied().filter(fetches).filter(|it| it.has_succeeded()) {
        let is_ours =
            |it: &Record| (it.operation.by, it.life) == (record.operation.by, record.life);
        let before = bits(accesses, |it| is_ours(it) && it.number < record.number);
        let later = bits(accesses, |it| is_ours(it) && it.number >= record.number);
        // What was to come before it has done so, or never will.
        let is_right = is_between(before & at_the_end, word(&record.result), at_the_end & !later);
        assert!(is_right, "{record:?} fetched {:#x}", word(&record.result));
    }
}

/// Checks that two runs of a round differ only where timing may decide. Gives how many operations
/// it has compared, and how many of those had failed through a fault.
pub fn compare(a: &History, b: &History) -> (usize, usize) {
    fn comparable(history: &History) -> Vec<&Record> {
        let trouble = |it: &Record| history.trouble(it.operation.by, it.operation.other);
        let mut records: Vec<_> =
            history.records.iter().filter(|it| trouble(it) != Trouble::UnderWay).collect();
        // The sweepers of different peers may be posted in any order.
        records.sort_by_key(|it| (it.operation.by, it.operation.other, it.operation.is_tagged()));
        records
    }
    let (ours, theirs) = (comparable(a), comparable(b));
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert!(ours.outcome == theirs.outcome, "one run has\n{ours:?}\nand the other\n{theirs:?}");
        // A sum fetches the other peers' sums too.
        let is_racy = matches!(ours.operation.kind, Kind::Add { .. }) || !ours.has_succeeded();
        assert!(
            is_racy || ours.result == theirs.result,
            "the runs differ in the bytes of {ours:?}"
        );
    }
    assert_eq!(ours.len(), theirs.len());
    let has_failed = |it: &&&Record| matches!(&it.outcome, Outcome::Ended(end) if end.error.is_some_and(|it| EXCUSED.contains(&it)));
    (ours.len(), ours.iter().filter(has_failed).count())
}
