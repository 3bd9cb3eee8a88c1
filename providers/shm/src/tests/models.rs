//! The ring, the doorbell and the closing of regions under loom, which tries each order of their accesses.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::doorbell::Doorbell;
use crate::memory::{LINE, Memory};
use crate::regions::slot::{PIECE_LEN, Piece, Slot};
use crate::regions::table::{Entry, Reader, Writer};
use crate::regions::visitors::{Marks, Visit, Visitors};
use crate::ring::{self, Consumer, Producer};

/// Content moves in relaxed words, so a missing release or acquire shows as stale bytes.
#[derive(Clone)]
struct Modelled(Arc<[AtomicU64]>);

impl Modelled {
    fn new(len: usize) -> Self {
        Self((0..len / 8).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Memory for Modelled {
    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.0[at / 8].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.0[at / 8].store(value, order);
    }

    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.0[at / 8].swap(value, order)
    }

    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        self.0[at / 8].fetch_or(bits, order)
    }

    fn copy_in(&self, at: usize, from: weft_transport::SharedBytes<'_>) {
        let mut bytes = Vec::new();
        from.append_to(&mut bytes);
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            self.store(at + 8 * index, u64::from_ne_bytes(*word), Relaxed);
        }
    }

    fn lend<R>(&self, at: usize, len: usize, reader: impl FnOnce(&[u8]) -> R) -> R {
        let words = (at..at + len).step_by(8).map(|at| self.load(at, Relaxed));
        reader(&words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())
    }
}

fn ring<const LINES: usize>() -> (Producer<Modelled, LINES>, Consumer<Modelled, LINES>) {
    let memory = Modelled::new(ring::footprint(LINES));
    (Producer::new(memory.clone()), Consumer::new(memory))
}

fn pop<const LINES: usize>(consumer: &mut Consumer<Modelled, LINES>) -> Option<Vec<u8>> {
    let mut record = None;
    let keep = |_, content: &[u8]| {
        record = Some(content.to_vec());
        Ok(())
    };
    consumer.pop(keep).unwrap();
    record
}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

#[test]
fn records_arrive_whole_and_in_order_across_a_lap() {
    explore(|| {
        let (mut producer, mut consumer) = ring::<2>();
        let sender = thread::spawn(move || {
            for byte in 1..=3 {
                while producer.room(8) < 8 {
                    thread::yield_now();
                }
                producer.push(0, &[byte; 8], [][..].into());
            }
        });
        for byte in 1..=3 {
            while consumer.is_empty() {
                thread::yield_now();
            }
            assert_eq!(pop(&mut consumer).unwrap(), [byte; 8]);
        }
        sender.join().unwrap();
    });
}

#[test]
fn records_that_are_read_where_they_lie_are_whole_and_not_yet_overwritten() {
    explore(|| {
        let (mut producer, mut consumer) = ring::<2>();
        let sender = thread::spawn(move || {
            for byte in 1..=3 {
                while producer.room(8) < 8 {
                    thread::yield_now();
                }
                producer.push(0, &[byte; 8], [][..].into());
            }
        });
        let mut bytes = Vec::<u8>::new();
        while bytes.len() < 3 * 8 {
            match consumer.peek() {
                None => thread::yield_now(),
                Some(first) if bytes.is_empty() => {
                    assert!(consumer.lend_line(first, 0, |content| bytes.extend(content)));
                    consumer.consume(1);
                }
                Some(_) => {
                    let contents = |lines: &[u8]| {
                        lines.chunks(64).for_each(|line| bytes.extend(&line[8..16]));
                    };
                    assert_ne!(consumer.pop_lines(0, 2, contents), 0);
                }
            }
        }
        assert_eq!(bytes, [[1; 8], [2; 8], [3; 8]].concat());
        sender.join().unwrap();
    });
}

#[test]
fn what_an_open_record_accepts_is_read_once_and_whole() {
    explore(|| {
        let ((mut producer, mut consumer), pool) = (ring::<2>(), Modelled::new(32));
        let written = pool.clone();
        written.store(0, 1, Relaxed);
        producer.push_open(0, [0; 8], 1);
        let sender = thread::spawn(move || {
            let appends = |&count: &usize| {
                written.store(8 * (count - 1), count as u64, Relaxed);
                producer.is_open() && producer.raise(count)
            };
            (2..=3).filter(appends).last().unwrap_or(1) as u64
        });
        let mut words = Vec::new();
        let read = |_, count| {
            words.extend((0..count as usize).map(|at| pool.load(8 * at, Relaxed)));
            Ok(())
        };
        consumer.pop_open(read).unwrap();
        assert_eq!(words, Vec::from_iter(1..=sender.join().unwrap()));
    });
}

#[test]
fn old_content_never_passes_for_a_header() {
    explore(|| {
        let (mut producer, mut consumer) = ring::<2>();
        // The second line starts with what will be its stamp in the next lap.
        producer.push(0, &[0; ring::SHORT], 4u64.to_ne_bytes()[..].into());
        pop(&mut consumer).unwrap();
        assert_eq!(producer.room(8), 8);
        let sender = thread::spawn(move || producer.push(0, &[7; 8], [][..].into()));
        while consumer.is_empty() {
            thread::yield_now();
        }
        assert_eq!(pop(&mut consumer).unwrap(), [7; 8]);
        assert_eq!(pop(&mut consumer), None);
        sender.join().unwrap();
    });
}

#[test]
fn a_sleeper_is_woken_or_stays_awake_and_then_finds_the_record() {
    explore(|| {
        let (mut producer, mut consumer) = ring::<2>();
        let memory = Modelled::new(128);
        let (ours, theirs) = (Doorbell(memory.clone()), Doorbell(memory));
        let sender = thread::spawn(move || {
            [1, 2].map(|byte| {
                producer.push(0, &[byte; 8], [][..].into());
                theirs.ring(70)
            })
        });
        let mut received = 0;
        let mut answer = || {
            ours.answer(|link| {
                assert_eq!(link, 70);
                received += std::iter::from_fn(|| pop(&mut consumer)).count();
            });
        };
        answer();
        let asleep = ours.fall_asleep();
        let woken = sender.join().unwrap().contains(&true);
        if woken || !asleep {
            answer();
        }
        assert_eq!(received, 2);
    });
}

/// One initiator writes twice to a region, while its target closes another and then that one, or
/// the endpoint. Loom fails if the target's own use of the memory races with a copy.
fn close_during_copies(closes_endpoint: bool, wait: fn(&Visit<Modelled>, &loom::sync::Mutex<()>)) {
    explore(move || {
        let (table, marks, line) =
            (Modelled::new(640), Marks(Modelled::new(8)), Modelled::new(LINE));
        let (mut writer, mut visitors) =
            (Writer::new(table.clone(), 0), Visitors::new(marks.clone()));
        let entry = Entry { key: 0, base: 0, address: 0, len: 8, rights: super::rig::REMOTE };
        let [region, other] = [(); 2].map(|()| writer.insert(entry).unwrap());
        visitors.admit(3, Slot(line.clone()), 1);
        // The lock is held while the initiator is in the kernel, where it cannot be stopped.
        let shared =
            loom::sync::Arc::new((loom::cell::UnsafeCell::new(0), loom::sync::Mutex::new(())));
        let theirs = shared.clone();
        let initiator = thread::spawn(move || {
            let (slot, table, (memory, kernel)) = (Slot(line), Reader(table), &*theirs);
            for _ in 0..2 {
                slot.visit((&table, &marks, 3), Piece { region, address: 0, len: 8 }, 1, || {
                    thread::yield_now();
                    let _inside = kernel.lock().unwrap();
                    if slot.0.load(PIECE_LEN, Relaxed) > 0 {
                        memory.with_mut(|_| ());
                    }
                });
            }
        });
        let mut visits = Vec::new();
        // Without the yields, loom never has both closes fall within one visit.
        thread::yield_now();
        writer.remove(other);
        visitors.evict(other.serial, &mut visits);
        assert!(visits.is_empty());
        if closes_endpoint {
            visits = visitors.evict_all();
        } else {
            writer.remove(region);
            visitors.evict(region.serial, &mut visits);
        }
        visits.iter().for_each(|visit| wait(visit, &shared.1));
        shared.0.with_mut(|_| ());
        initiator.join().unwrap();
    });
}

#[test]
fn no_copy_outlasts_a_close_that_waits_for_the_slot() {
    for closes_endpoint in [false, true] {
        close_during_copies(closes_endpoint, |visit, _| {
            while !visit.has_ended() {
                thread::yield_now();
            }
        });
    }
}

#[test]
fn no_copy_outlasts_a_close_that_sees_the_initiator_stopped() {
    for closes_endpoint in [false, true] {
        close_during_copies(closes_endpoint, |_, kernel| drop(kernel.lock()));
    }
}
