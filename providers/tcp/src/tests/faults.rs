use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use weft_api::{EndpointType, Errno};
use weft_connect::HALF_OPEN_LIMIT;
use weft_transport::Transport;

use super::rig::*;
use crate::wire::{Greeting, Hello};

fn with_timeout(timeout_ms: u64) -> Peer {
    Peer::open(&info(EndpointType::RDM, "127.0.0.1:0", ""), timeout_ms)
}

#[test]
fn a_server_is_reached_when_it_starts_late_and_when_it_restarts() {
    if !is_isolated() {
        return;
    }
    let mut client = Peer::new();
    for life in 1..=2 {
        let link = client.connect("127.0.0.1:7471".parse().unwrap());
        for_a_while(50, || assert_eq!(client.upkeep().opened.len(), life - 1));
        let mut server = Peer::at("127.0.0.1:7471");
        until(|| server.upkeep().closed.is_empty() && client.upkeep().opened.len() == life);

        // An absent client must learn of the end, or its next send would vanish.
        drop(server);
        until(|| client.upkeep().closed.len() == life);
        assert_eq!(client.tcp.write(link, b"late", &[], false).taken, 0);
    }
}

#[test]
fn a_server_that_never_starts_is_given_up_by_name() {
    if !is_isolated() {
        return;
    }
    let (mut client, start) = (with_timeout(200), Instant::now());
    client.connect("127.0.0.1:7471".parse().unwrap());
    until(|| !client.poll().closed.is_empty());
    assert!(start.elapsed() >= Duration::from_millis(200));
    let error = client.record.closed[0].to_string();
    assert!(
        ["127.0.0.1:7471", "FI_PEER_TIMEOUT", "refused"].iter().all(|word| error.contains(word)),
        "{error}"
    );
}

#[test]
fn an_absent_peer_is_kept_and_a_cut_off_one_is_not() {
    if !is_isolated() {
        return;
    }
    let (mut a, mut absent) = (with_timeout(1000), Peer::new());
    let [idle, stalled, sending] = [(); 3].map(|()| a.join(&mut absent).0);
    assert!(idle != stalled && !a.fill(stalled).is_empty());
    for_a_while(2500, || assert!(a.poll().closed.is_empty()));

    set_loopback("down");
    a.tcp.write(sending, b"into the void", &[], false);
    until(|| a.poll().closed.len() == 3);
    assert!(
        a.record.closed.iter().all(|error| error.errno() == Errno::EHOSTUNREACH),
        "{:?}",
        a.record.closed
    );
}

#[test]
fn a_server_of_another_protocol_is_named_as_such() {
    for (answer, reason) in [(&b""[..], "libfabric"), (b"HTTP/1.1 400", "does not speak")] {
        let (mut client, server) = (Peer::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        server.set_nonblocking(true).unwrap();
        client.connect(server.local_addr().unwrap());
        until(|| {
            if let Ok((mut stream, _)) = server.accept() {
                client.poll();
                stream.read_exact(&mut [0; 32]).unwrap();
                stream.write_all(answer).unwrap();
            }
            !client.poll().closed.is_empty()
        });
        assert!(
            client.record.closed[0].to_string().contains(reason),
            "{}",
            client.record.closed[0]
        );
    }
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn silent_strangers_hold_few_descriptors_and_keep_no_peer_out() {
    if !is_isolated() {
        return;
    }
    let (mut server, mut client) = (Peer::new(), Peer::new());
    let before = open_descriptors();
    let strangers: Vec<_> =
        (0..HALF_OPEN_LIMIT + 50).map(|_| TcpStream::connect(server.address()).unwrap()).collect();
    for_a_while(100, || _ = server.upkeep());
    assert!(open_descriptors() <= before + strangers.len() + HALF_OPEN_LIMIT);
    client.join(&mut server);
    assert_eq!((server.record.opened.len(), server.record.closed.len()), (1, 0));
}

#[test]
fn a_silent_stranger_has_a_second_when_descriptors_run_out() {
    if !is_isolated() {
        return;
    }
    let mut server = Peer::new();
    let mut strangers = vec![TcpStream::connect(server.address()).unwrap()];
    for_a_while(20, || _ = server.upkeep());
    strangers.push(TcpStream::connect(server.address()).unwrap());
    let limit = rustix::process::Rlimit { current: Some(64), maximum: Some(64) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let _hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    for_a_while(20, || _ = server.upkeep());

    // One long step would look like a stop of this process.
    for quarters in 1..=4 {
        server
            .tcp
            .upkeep(Instant::now() + Duration::from_millis(250 * quarters), &mut server.record);
    }
    strangers[0].set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_lasts() {
    if !is_isolated() {
        return;
    }
    let (mut server, mut first, mut second) = (Peer::new(), Peer::new(), Peer::new());
    first.connect(server.address());
    let limit = rustix::process::Rlimit { current: Some(64), maximum: Some(64) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    second.connect(server.address());
    server.upkeep();
    assert!(!is_readable(server.tcp.descriptor()) && server.tcp.deadline().is_some());
    for_a_while(50, || {
        assert!([server.poll(), first.poll(), second.poll()].iter().all(|r| r.closed.is_empty()))
    });

    drop(hoard);
    until(|| {
        [server.poll(), first.poll(), second.poll()].map(|record| record.opened.len()) == [2, 1, 1]
    });
}

#[test]
fn callers_that_are_not_admitted_wake_nobody_and_get_in_later() {
    let (mut server, mut early, mut late) = (Peer::new(), Peer::new(), Peer::new());
    // This one is in its handshake already.
    let mut stream = TcpStream::connect(server.address()).unwrap();
    until(|| is_readable(server.tcp.descriptor()));
    server.upkeep();
    server.tcp.admit_callers(false);
    stream.write_all(&Greeting::Hello(Hello::example()).encode()).unwrap();
    until(|| is_readable(server.tcp.descriptor()));
    server.upkeep();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, Greeting::Later.encode());

    _ = (early.connect(server.address()), late.connect(server.address()));
    for_a_while(10, || assert!(early.poll().opened.is_empty() & late.poll().opened.is_empty()));
    assert!(server.tcp.arm() && !is_readable(server.tcp.descriptor()));
    assert!(!is_readable(server.tcp.upkeep_descriptor().unwrap()));
    server.tcp.admit_callers(true);
    until(|| [server.upkeep(), early.poll(), late.poll()].map(|it| it.opened.len()) == [2, 1, 1]);
}

#[test]
fn writing_to_a_dead_peer_raises_no_signal() {
    if !is_isolated() {
        return;
    }
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, _) = a.join(&mut b);
    drop(b);
    until(|| a.tcp.write(out, &[], &[0; 20_000], false).taken == 0);
    until(|| !a.poll().closed.is_empty());
    assert_eq!(a.record.closed[0].errno(), Errno::ECONNRESET);
}

#[test]
fn a_forked_child_neither_keeps_the_sockets_nor_closes_them() {
    if !is_isolated() {
        return;
    }
    let count_sockets = || {
        let targets = std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .flat_map(|entry| entry.unwrap().path().read_link());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    };
    let inherited = count_sockets();
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    let mut status = -1;
    // SAFETY: the process's other thread only waits for this one.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let kept = count_sockets() - inherited;
            drop((a, b));
            libc::_exit(kept as i32);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    a.tcp.write(out, b"still here", &[], false);
    until(|| b.poll().input[&into] == b"still here");
}
