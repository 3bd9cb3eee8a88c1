use std::sync::atomic::Ordering;

use weft::{AtomicOp, Buffer, Caps, Errno, Key};

use crate::{PROVIDERS, done, outcome, pair};

#[test]
fn peers_read_and_write_a_region_through_its_key() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::RMA);
        let region = b.expose(21).unwrap();
        let key = Key::from_bytes(&region.key().to_bytes()).unwrap();
        region.store(3, b"hello, world");
        done(a.write(to_b, key.at(10), "there again"));

        let mut seen = [0; 19];
        region.load(2, &mut seen);
        assert_eq!(&seen, b"\0hello, there again", "{provider}");
        assert_eq!(&*done(a.read(to_b, key.at(3), Buffer::zeroed(5))), b"hello");
        assert_eq!(outcome(a.write(to_b, key.at(20), "xy")).unwrap_err().errno(), Errno::EINVAL);
    }
}

#[test]
fn atomics_return_the_old_value() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::ATOMIC);
        let region = b.expose(16).unwrap();
        let (count, real) = (region.key(), region.key().at(8));
        done(a.update(to_b, count, AtomicOp::SUM, 5_u64));
        assert_eq!(done(a.fetch_update(to_b, count, AtomicOp::SUM, 2_u64)), 5);
        assert_eq!(done(a.compare_swap(to_b, count, 6_u64, 0)), 7);
        assert_eq!(done(a.compare_swap(to_b, count, 7_u64, 9)), 7);
        assert_eq!(region.words()[0].load(Ordering::SeqCst), 9, "{provider}");

        done(a.update(to_b, real, AtomicOp::MAX, 1.5_f64));
        assert_eq!(done(a.fetch_update(to_b, real, AtomicOp::READ, 0_f64)), 1.5);
        let meaningless = outcome(a.update(to_b, real, AtomicOp::BXOR, 1_f64)).unwrap_err();
        assert!(meaningless.to_string().contains("FI_BXOR on FI_DOUBLE"), "{meaningless}");
    }
}

#[test]
fn a_region_refuses_what_it_was_not_exposed_for_and_all_once_dropped() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::RMA);
        let (fixed, dropped) = (b.expose_read_only(8).unwrap(), b.expose(8).unwrap().key());
        outcome(a.write(to_b, fixed.key(), "x")).unwrap_err();
        outcome(a.write(to_b, dropped, "x")).unwrap_err();
        assert_eq!(*done(a.read(to_b, fixed.key(), "y".into())), [0], "{provider}");
    }
}

#[test]
fn a_region_outlives_its_endpoint() {
    let [(a, to_b), (b, _)] = pair("tcp", Caps::RMA);
    let region = b.expose(4).unwrap();
    done(a.write(to_b, region.key(), "kept"));
    drop(b);
    let late = a.write(to_b, region.key(), "late");
    late.ends_within(std::time::Duration::from_millis(20));
    let mut seen = [0; 4];
    region.load(0, &mut seen);
    assert_eq!(&seen, b"kept");
}

#[test]
fn other_bytes_are_no_key() {
    for bytes in [&[][..], &[1; 24], &[1; 26], &[2; 25]] {
        assert_eq!(Key::from_bytes(bytes).unwrap_err().errno(), Errno::EINVAL);
    }
}

#[test]
fn a_region_too_large_for_memory_is_an_error() {
    let endpoint = crate::query("shm", Caps::RMA).open().unwrap();
    assert_eq!(endpoint.expose(usize::MAX).unwrap_err().errno(), Errno::ENOMEM);
}
