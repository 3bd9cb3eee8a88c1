//! Receives that are dropped, and streams of messages.

use std::time::Duration;

use weft::{Buffer, Caps, Endpoint, Errno, Operation, Peer, Pool, Progress, Received};

use crate::{PATIENCE, PROVIDERS, done, outcome, pair, query, sides};

fn matched(receive: Operation<'_, Received>) -> Operation<'_, Received> {
    assert!(receive.ends_within(PATIENCE));
    receive
}

fn text(receive: Operation<'_, Received>) -> String {
    String::from_utf8(done(receive).buffer.into_vec()).unwrap()
}

#[test]
fn the_message_of_a_dropped_receive_goes_to_the_next_that_accepts_it() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, to_a)] = pair(provider, Caps::MSG | Caps::TAGGED | Caps::DIRECTED_RECV);
        let myself = b.insert(&b.address().unwrap()).unwrap();
        done(a.send(to_b.tag(0x15).with_data(9), "first"));
        done(a.send(to_b.tag(0x15), "second"));
        drop(matched(b.recv(Peer::ANY.tag(0x10).ignoring(0xf), Buffer::zeroed(8))));

        let others = [Peer::ANY.into(), Peer::ANY.tag(0x16), myself.tag(0x15)];
        let others = others.map(|from| b.recv(from, Buffer::zeroed(8)));
        let room = Buffer::zeroed(8);
        let (address, message) = (room.as_ptr(), done(b.recv(to_a.tag(0x15), room)));
        assert_eq!((&*message.buffer, message.tag, message.data), (&b"first"[..], 0x15, Some(9)));
        assert_eq!(message.buffer.as_ptr(), address, "it is the receive's own buffer");
        assert_eq!(text(b.recv(to_a.tag(0x15), message.buffer)), "second");
        assert!(others.iter().all(|receive| !receive.is_done()), "{provider}");
    }
}

#[test]
fn receives_that_were_posted_already_move_up() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::MSG);
        let [first, second, third] = [(); 3].map(|()| b.recv(Peer::ANY, Buffer::zeroed(8)));
        ["one", "two"].into_iter().for_each(|word| _ = done(a.send(to_b, word)));
        let second = matched(second);
        drop(first);
        assert_eq!([text(second), text(third)], ["one", "two"], "{provider}");
    }
}

#[test]
fn a_long_message_that_is_still_coming_keeps_its_place() {
    let open = || query("tcp", Caps::TAGGED).progress(Progress::MANUAL).open().unwrap();
    let (a, b) = (open(), open());
    let to_b = a.insert(&b.address().unwrap()).unwrap();
    let both = |receive: &Operation<'_, Received>| {
        while !receive.is_done() {
            a.progress()
        }
    };
    let receive = |tag| b.recv(Peer::ANY.tag(tag), Buffer::zeroed(32 << 20));
    let (long, marker) = (receive(1), receive(2));
    drop([
        a.send(to_b.tag(1), vec![7; 32 << 20]),
        a.send(to_b.tag(1), "short"),
        a.send(to_b.tag(2), ""),
    ]);
    both(&marker);
    drop(long);
    for expected in [32 << 20, 5] {
        let next = receive(1);
        both(&next);
        assert_eq!(done(next).buffer.len(), expected);
    }
}

#[test]
fn a_kept_message_that_does_not_fit_is_cut_like_any_other() {
    let [(a, to_b), (b, _)] = pair("shm", Caps::MSG);
    for (dropped, next) in [(16, 3), (3, 16)] {
        a.inject(to_b, b"far too long").unwrap();
        drop(matched(b.recv(Peer::ANY, Buffer::zeroed(dropped))));
        let error = outcome(b.recv(Peer::ANY, Buffer::zeroed(next))).unwrap_err();
        assert_eq!(
            error.to_string(),
            "a message of 12 bytes does not fit a buffer of 3 (FI_ETRUNC)"
        );
        assert_eq!(&*error.into_buffer().unwrap(), b"far");
    }
}

#[test]
fn a_dropped_receive_frees_its_slice_at_once() {
    let [a, b] = sides("shm");
    let pool = Pool::new(&b.domain, 64).unwrap();
    drop(b.endpoint.recv(Peer::ANY, pool.take(64).unwrap()));
    let receive = b.endpoint.recv(Peer::ANY, pool.take(64).unwrap());
    a.endpoint.inject(a.other, b"kept").unwrap();
    assert!(receive.ends_within(PATIENCE));
    drop(receive);
    assert_eq!(&*done((*b.endpoint).recv(Peer::ANY, pool.take(64).unwrap())).buffer, b"kept");
}

#[test]
fn a_task_that_sleeps_gets_the_message_that_another_drops() {
    let [a, b] = sides("tcp");
    let [first, second] = [(); 2].map(|()| b.endpoint.recv(Peer::ANY, Buffer::zeroed(8)));
    let sleeper = std::thread::spawn(|| second.ends_within(PATIENCE).then(|| second.wait()));
    a.endpoint.send(a.other, "passed").wait().unwrap();
    assert!(first.ends_within(PATIENCE));
    drop(first);
    assert_eq!(&*sleeper.join().unwrap().unwrap().unwrap().buffer, b"passed");
}

#[test]
fn a_connection_keeps_the_message_past_its_end() {
    let mut listener = query("tcp", Caps::MSG).listen().unwrap();
    let port = listener.address().unwrap().to_socket().unwrap().port();
    let calling = query("tcp", Caps::MSG).remote("127.0.0.1", port).connect(b"");
    let (server, client) =
        (listener.wait().unwrap().accept(b"").wait().unwrap(), calling.wait().unwrap());
    let first = server.endpoint().recv(Peer::ANY, Buffer::zeroed(8));
    done(client.send("last"));
    drop((matched(first), client));
    let mut messages = server.messages(Buffer::zeroed(8));
    let message = messages.wait_for(PATIENCE).unwrap().unwrap();
    assert_eq!((&*message.buffer, message.source), (&b"last"[..], Some(server.peer())));
    assert_eq!(messages.wait_for(PATIENCE).unwrap_err().errno(), Errno::ECONNRESET);
}

#[test]
fn a_stream_names_new_senders_and_leaves_what_it_has_not_given_out() {
    for provider in ["shm", "tcp"] {
        let [server, one, two]: [Endpoint; 3] =
            [(); 3].map(|()| query(provider, Caps::MSG).open().unwrap());
        let mut messages = server.messages(Peer::ANY, Buffer::zeroed(8));
        assert!(messages.wait_for(Duration::ZERO).unwrap().is_none());
        for (client, count) in [(&one, 1), (&two, 40)] {
            let to_server = client.insert(&server.address().unwrap()).unwrap();
            (0..count).for_each(|number| _ = done(client.send(to_server, [number])));
            let first = messages.wait_for(PATIENCE).unwrap().unwrap();
            done(server.send(first.source.unwrap(), [count]));
            assert_eq!(*done(client.recv(Peer::ANY, first.buffer)).buffer, [count], "{provider}");
        }
        drop(messages);
        for number in 1..40 {
            assert_eq!(
                *done(server.recv(Peer::ANY, Buffer::zeroed(8))).buffer,
                [number],
                "{provider}"
            );
        }
    }
}

#[test]
fn a_stream_goes_on_when_its_pool_is_empty() {
    let [a, b] = sides("shm");
    let pool = Pool::new(&b.domain, 3 * 64).unwrap();
    let mut messages = b.endpoint.messages(Peer::ANY, pool.take(64).unwrap());
    assert_eq!(pool.available(), 0);
    (0..5).for_each(|number| a.endpoint.inject(a.other, &[number]).unwrap());
    let held = [(); 5].map(|()| messages.wait_for(PATIENCE).unwrap().unwrap().buffer);
    assert_eq!(held.each_ref().map(|buffer| buffer[0]), [0, 1, 2, 3, 4]);
    drop((messages, held));
    assert_eq!(pool.available(), 3 * 64);
}

#[test]
fn a_cancel_holds_although_an_earlier_receive_is_dropped() {
    let [(a, to_b), (b, _)] = pair("shm", Caps::MSG);
    let [first, second] = [(); 2].map(|()| b.recv(Peer::ANY, Buffer::zeroed(8)));
    done(a.send(to_b, "kept"));
    let first = matched(first);
    second.cancel();
    drop(first);
    assert_eq!(outcome(second).unwrap_err().errno(), Errno::ECANCELED);
    assert_eq!(text(b.recv(Peer::ANY, Buffer::zeroed(8))), "kept");
}

#[test]
fn a_kept_message_is_found_by_a_peer_that_was_inserted_later() {
    let [a, b] = [(); 2].map(|()| query("shm", Caps::MSG | Caps::DIRECTED_RECV).open().unwrap());
    done(a.send(a.insert(&b.address().unwrap()).unwrap(), "early"));
    drop(matched(b.recv(Peer::ANY, Buffer::zeroed(8))));
    let to_a = b.insert(&a.address().unwrap()).unwrap();
    assert_eq!(text(b.recv(to_a, Buffer::zeroed(8))), "early");
}
