use weft::{Buffer, Caps, Errno, Peer};

use crate::allocator::ALLOCATIONS;
use crate::{PROVIDERS, done, outcome, pair, query};

#[test]
fn a_message_brings_its_bytes_tag_data_and_source() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, to_a)] =
            pair(provider, Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV);
        let other = b.recv(Peer::ANY.tag(0x200), Buffer::zeroed(8));
        for len in [0, 1, 5000, 1 << 20] {
            let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            let receive = b.recv(to_a.tag(0x100).ignoring(0xff), Buffer::zeroed(1 << 20));
            let send = a.send(to_b.tag(0x123).with_data(77), &bytes[..]);
            while !(send.is_done() & receive.is_done()) {
                std::thread::yield_now();
            }
            assert_eq!(*done(send), bytes);
            let message = done(receive);
            assert_eq!((message.source, message.tag, message.data), (Some(to_a), 0x123, Some(77)));
            assert_eq!(message.buffer.into_vec(), bytes, "{provider}");
        }
        assert!(!other.is_done());
    }
}

#[test]
fn more_operations_than_the_provider_has_room_for_keep_their_order() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::MSG);
        let count = 5000_u32;
        let sends: Vec<_> = (0..count).map(|n| a.send(to_b, &n.to_ne_bytes()[..])).collect();
        let receives: Vec<_> = (0..count).map(|_| b.recv(Peer::ANY, Buffer::zeroed(4))).collect();
        for (n, receive) in (0..count).zip(receives) {
            while !receive.is_done() {
                a.progress();
            }
            assert_eq!(*done(receive).buffer, n.to_ne_bytes(), "{provider}");
        }
        sends.into_iter().for_each(|send| drop(done(send)));
    }
}

#[test]
fn a_failure_says_why_and_hands_the_buffer_back() {
    let [(a, to_b), (b, to_a)] = pair("shm", Caps::MSG);
    a.inject(to_b, b"far too long").unwrap();
    let truncated = outcome(b.recv(Peer::ANY, Buffer::zeroed(3))).unwrap_err();
    assert_eq!(
        truncated.to_string(),
        "a message of 12 bytes does not fit a buffer of 3 (FI_ETRUNC)"
    );
    assert_eq!(&*truncated.into_buffer().unwrap(), b"far");

    for (error, cause) in [
        (outcome(a.send(to_a, "kept")).unwrap_err(), "another endpoint's"),
        (outcome(a.send(Peer::ANY, "kept")).unwrap_err(), "only a receive"),
        (outcome(a.send(to_b.tag(1), "kept")).unwrap_err(), "Caps::TAGGED"),
        (outcome(a.recv(to_b, "kept".into())).unwrap_err(), "Caps::DIRECTED_RECV"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(&*error.into_buffer().unwrap(), b"kept");
    }
    let too_long = vec![0; a.info().tx.inject_size + 1];
    assert_eq!(a.inject(to_b, &too_long).unwrap_err().errno(), Errno::EMSGSIZE);

    let refusal = query("shm", Caps::MSG | Caps::MULTICAST).open().unwrap_err();
    assert!(refusal.to_string().contains("FI_MULTICAST"), "{refusal}");
}

#[test]
fn a_peer_is_removed_only_when_nothing_names_it() {
    let [(a, to_b), (b, _)] = pair("shm", Caps::MSG | Caps::DIRECTED_RECV);
    assert_eq!(a.insert(&b.address().unwrap()).unwrap(), to_b);
    let receive = a.recv(to_b, Buffer::zeroed(1));
    assert_eq!(a.remove(to_b).unwrap_err().errno(), Errno::EBUSY);
    receive.cancel();
    assert_eq!(outcome(receive).unwrap_err().errno(), Errno::ECANCELED);
    a.remove(to_b).unwrap();

    let successor = a.insert(&a.address().unwrap()).unwrap();
    assert_ne!(successor, to_b);
    assert_eq!(outcome(a.send(to_b, "stale")).unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn a_dropped_receive_gives_way_and_a_dropped_send_still_arrives() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::MSG);
        for _ in 0..4 {
            drop(b.recv(Peer::ANY, Buffer::zeroed(1 << 20)));
        }
        drop(a.send(to_b, vec![7; 1 << 20]));
        let receive = b.recv(Peer::ANY, Buffer::zeroed(1 << 20));
        while !receive.is_done() {
            a.progress();
        }
        assert_eq!(*done(receive).buffer, vec![7; 1 << 20], "{provider}");
    }
}

#[test]
fn a_buffer_outlives_its_endpoint_and_serves_another() {
    let mut buffer = Buffer::from("again");
    for _ in 0..3 {
        let [(a, to_b), (b, _)] = pair(crate::demanding::NAME, Caps::MSG);
        std::mem::forget(a.recv(Peer::ANY, Buffer::zeroed(64)));
        buffer = done(a.send(to_b, buffer));
        buffer = done(b.recv(Peer::ANY, buffer)).buffer;
        buffer.resize(buffer.capacity() + 4096);
        buffer = done(a.send(to_b, buffer));
        buffer = std::thread::spawn(|| buffer).join().unwrap();
    }
    assert!(buffer.starts_with(b"again\0"));
}

#[test]
fn the_steady_path_does_not_allocate() {
    for provider in ["shm", "tcp"] {
        let [(a, to_b), (b, _)] = pair(provider, Caps::TAGGED);
        let mut buffers = [Buffer::zeroed(8), Buffer::zeroed(8)];
        let mut batch = || {
            let before = ALLOCATIONS.get();
            for _ in 0..500 {
                let [outgoing, incoming] = std::mem::take(&mut buffers);
                let (receive, send) =
                    (b.recv(Peer::ANY.tag(1), incoming), a.send(to_b.tag(1), outgoing));
                while !(send.is_done() & receive.is_done()) {}
                buffers = [send.wait().unwrap(), receive.wait().unwrap().buffer];
            }
            ALLOCATIONS.get() - before
        };
        // By then tcp's two buffers for resuming have filled.
        (0..if provider == "tcp" { 24 } else { 1 }).for_each(|_| _ = batch());
        assert_eq!(batch(), 0, "{provider}");
    }
}
