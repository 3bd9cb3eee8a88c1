//! Who is kept out, and that keeping them out disturbs nobody. Rank 0 serves.

use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;

use super::peers::give_up_quickly;
use crate::harness::prelude::*;
use crate::harness::process::set_env;

const SHM: Option<&str> = Some("shm");

pub fn cases() -> Vec<Case> {
    vec![
        case!(only_holders_of_the_key_get_in, Rdm, ranks: 4, hosts: true, except: SHM),
        case!(a_key_file_serves_programs_that_set_none, Rdm, ranks: 4, hosts: true, except: SHM),
        case!(local_peers_need_the_key_too, Rdm, ranks: 4, only: SHM),
        case!(a_missing_key_file_is_named, Rdm, ranks: 1),
        case!(another_user_is_refused, Rdm, ranks: 3, root: true, only: SHM),
        case!(junk_disturbs_nobody, Rdm, ranks: 3, except: SHM),
    ]
}

/// Rank 1 belongs, and the ranks after it do not.
fn admit(job: &Job, wish: Wish) {
    give_up_quickly(job);
    let node = job.open(wish);
    if job.rank > 1 {
        let buffer = node.buffer(8);
        node.failed(node.to(0).tag(0).flags(Flags::DELIVERY_COMPLETE).send(&buffer));
    }
    node.barrier();
    match job.rank {
        0 => {
            node.any().tag(0).ignore(u64::MAX).get(1, 8);
            let peek = node.any().tag(0).ignore(u64::MAX).flags(Flags::PEEK).recv(());
            assert_eq!(node.failed(peek).error.errno(), Errno::ENOMSG);
            assert!(job.log().contains("<warn>"), "nothing says why they were refused");
        }
        1 => node.give(0, 1, 8),
        _ => {}
    }
}

const KEYS: [&[u8]; 4] =
    [b"the key of this job", b"the key of this job", b"the key of another job", b""];

fn only_holders_of_the_key_get_in(job: &Job) {
    crate::harness::hosts::become_host(job.rank);
    local_peers_need_the_key_too(job);
}

fn local_peers_need_the_key_too(job: &Job) {
    let key = AuthKey(KEYS[job.rank].to_vec());
    admit(
        job,
        Wish::new(Caps::TAGGED).with(|wish| match job.rank {
            0 => wish.hints.domain.auth_key = key,
            _ => wish.hints.endpoint.auth_key = key,
        }),
    );
}

fn a_key_file_serves_programs_that_set_none(job: &Job) {
    crate::harness::hosts::become_host(job.rank);
    if !KEYS[job.rank].is_empty() {
        let path = format!("/dev/shm/key{}", job.rank);
        let mut file =
            std::fs::File::options().create_new(true).write(true).mode(0o600).open(&path).unwrap();
        // The same key, as two editors would save it.
        file.write_all(&[KEYS[job.rank], [&b"\n"[..], b"\r\n"][job.rank % 2]].concat()).unwrap();
        set_env("FI_AUTH_KEY_FILE", &path);
    }
    admit(job, Wish::new(Caps::TAGGED));
}

fn a_missing_key_file_is_named(job: &Job) {
    set_env("FI_AUTH_KEY_FILE", "/dev/shm/no-such-key");
    let wish = Wish::new(Caps::MSG);
    let error = job.build(&wish, job.offer(&wish), None).err().expect("it opened without a key");
    assert!(error.to_string().contains("no-such-key"), "{error}");
}

fn another_user_is_refused(job: &Job) {
    // SAFETY: the call takes no pointer.
    if job.rank == 2 && unsafe { libc::setuid(65534) } != 0 {
        job.skip("only root can become another user");
    }
    admit(job, Wish::new(Caps::TAGGED));
}

/// Rank 1 is an old peer and rank 2 a new one. The junk goes to rank 0's own socket.
fn junk_disturbs_nobody(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let Some(own) = Address::parse_socket(&node.address()) else {
        job.skip("its address is not that of one socket");
    };
    if job.rank > 0 {
        for _ in job.rank..3 {
            node.hear(0);
            node.greet(0);
        }
        return;
    }
    let greet = |rank| {
        job.tell(rank, &[]);
        node.greet(rank);
    };
    greet(1);
    let (datagrams, mut open) = (UdpSocket::bind((own.ip(), 0)).unwrap(), Vec::new());
    for len in [0, 1, 7, 16, 40, 64, 300, 1400] {
        for junk in [vec![0; len], vec![0xFF; len], pattern(len, len)] {
            datagrams.send_to(&junk, own).unwrap();
            for stays in [false, true] {
                let Ok(mut stream) = TcpStream::connect(own) else { continue };
                let _ = stream.write(&junk);
                open.extend(stays.then_some(stream));
            }
            node.linger(millis(1));
        }
    }
    greet(1);
    greet(2);
    assert!(job.log().lines().count() < 12, "strangers can flood the log");
}
