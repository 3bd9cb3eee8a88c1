//! Who gets an answer, and what a reader can do to a process.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::Uid;
use socket2::{Domain, Socket, Type};
use weft_inspect::{REQUEST, SocketName};

use crate::actor::Actor;
use crate::{eventually, pair};

fn socket_of(actor: &Actor) -> SocketName {
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap()).into_owned();
    let mut names = table.lines().filter_map(|row| SocketName::parse(row.rsplit_once(" @")?.1));
    names.find(|name| name.pid.to_string() == actor.pid()).unwrap()
}

fn call(name: SocketName, request: &[u8]) -> UnixStream {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    socket.connect(&name.address().unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mut stream = UnixStream::from(socket);
    // It may have been turned away already.
    _ = stream.write_all(request);
    stream
}

fn answer(mut stream: UnixStream) -> String {
    let mut text = String::new();
    if let Err(error) = stream.read_to_string(&mut text) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    text
}

pub fn another_user_gets_no_answer() {
    let a = Actor::start("shm", 0, &[]);
    let name = socket_of(&a);
    assert!(answer(call(name, REQUEST)).ends_with("\"end\"\n"));
    let stranger = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        answer(call(name, REQUEST))
    });
    assert_eq!(stranger.join().unwrap(), "");
}

pub fn readers_that_misbehave_hold_up_nobody() {
    let [mut a, mut b] = pair("tcp", &[]);
    // An answer that is longer than a socket holds.
    (100..3100).for_each(|tag| b.tell(&format!("recv {tag}")));
    let name = socket_of(&b);
    assert_eq!(answer(call(name, b"GET / HTTP/1.0\r\n\r\n")), "");
    let idlers: Vec<_> =
        (0..60).map(|n| call(name, &REQUEST[..[0, 5, REQUEST.len()][n % 3]])).collect();
    (0..20).for_each(|_| drop(call(name, REQUEST)));
    b.tell("away");
    a.tell("send 1 8");
    eventually(&["--json"], &[&b], &["\"posted\":3000"]);
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", b.pid())).unwrap().count();
    assert!(descriptors < 40, "{descriptors} descriptors for {} readers", idlers.len());
}
