use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use weft::{Buffer, Caps, Peer, Progress};

use crate::{PATIENCE, PROVIDERS, done, pair, query};

/// An executor's side of one task: each wake puts the task's number on a channel.
struct Task(u64, mpsc::Sender<u64>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

#[test]
fn only_the_task_whose_operation_ended_is_woken() {
    for provider in PROVIDERS {
        let a = query(provider, Caps::TAGGED).open().unwrap();
        let b = query(provider, Caps::TAGGED).progress(Progress::MANUAL).open().unwrap();
        let to_b = a.insert(&b.address().unwrap()).unwrap();
        let (wakes, woken) = mpsc::channel();
        let mut tasks: Vec<_> = (0..8)
            .map(|tag| {
                (
                    b.recv(Peer::ANY.tag(tag), Buffer::zeroed(8)),
                    Waker::from(Arc::new(Task(tag, wakes.clone()))),
                )
            })
            .collect();
        let mut poll = |tag: u64| {
            let (receive, waker) = &mut tasks[tag as usize];
            Pin::new(receive)
                .poll(&mut Context::from_waker(waker))
                .map(|message| message.unwrap().tag)
        };
        assert!((0..8).all(|tag| poll(tag).is_pending()));
        assert!(woken.recv_timeout(Duration::from_millis(30)).is_err(), "{provider} spins");
        for tag in [5, 0, 7] {
            done(a.send(to_b.tag(tag), "wake up"));
            assert_eq!(woken.recv_timeout(PATIENCE), Ok(tag), "{provider}");
            assert_eq!(poll(tag), Poll::Ready(tag));
        }
        assert!(woken.try_recv().is_err());
    }
}

#[test]
fn a_blocked_thread_sleeps() {
    let cpu_time = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(time).unwrap()
    };
    for provider in ["shm", "tcp"] {
        let [(local, _), (shared, _)] = pair(provider, Caps::MSG);
        let (shared, wait) = (shared.into_shared(), Duration::from_millis(100));
        let before = cpu_time();
        assert!(!local.recv(Peer::ANY, Buffer::zeroed(1)).ends_within(wait));
        assert!(!shared.recv(Peer::ANY, Buffer::zeroed(1)).ends_within(wait));
        assert!(cpu_time() - before < wait / 2, "{provider} spins");
    }
}

#[test]
fn threads_share_an_endpoint() {
    for provider in PROVIDERS {
        let sides =
            pair(provider, Caps::TAGGED).map(|(endpoint, peer)| (endpoint.into_shared(), peer));
        std::thread::scope(|scope| {
            for (tag, (endpoint, peer)) in
                (0..3).flat_map(|tag| sides.each_ref().map(|side| (tag, side)))
            {
                scope.spawn(move || {
                    for round in 0..100_u8 {
                        done(endpoint.send(peer.tag(tag), vec![tag as u8, round]));
                        let message = done(endpoint.recv(Peer::ANY.tag(tag), Buffer::zeroed(2)));
                        assert_eq!(*message.buffer, [tag as u8, round]);
                    }
                });
            }
        });
    }
}
