//! Threads that each wait in their own way, and exchange checked messages while a case goes on.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::event::epoll;

use crate::harness::prelude::*;

#[derive(Clone, Copy, Debug)]
pub enum Manner {
    Polls,
    Sleeps,
    /// In an epoll set of its own, to which it adds the queue's descriptor once.
    Watches,
}

pub const MANNERS: [Manner; 3] = [Manner::Polls, Manner::Sleeps, Manner::Watches];

/// Waits for a node's operations through that node's queue alone.
pub struct Waiter<'a> {
    node: &'a Node<'a>,
    manner: Manner,
    set: Option<OwnedFd>,
}

impl<'a> Waiter<'a> {
    pub fn new(node: &'a Node<'a>, manner: Manner) -> Self {
        let set = matches!(manner, Manner::Watches).then(|| {
            let (set, data) =
                (epoll::create(epoll::CreateFlags::CLOEXEC), epoll::EventData::new_u64(0));
            let (set, queue) = (set.unwrap(), node.queue.descriptor().unwrap());
            epoll::add(&set, queue, data, epoll::EventFlags::IN).unwrap();
            set
        });
        Self { node, manner, set }
    }

    #[track_caller]
    pub fn done(&self, op: Op) -> Completion {
        let Self { node, manner, set } = self;
        let (patience, start) = (node.job.options.patience, Instant::now());
        loop {
            node.progress();
            if !node.pending(op) {
                return node.done(op);
            }
            assert!(start.elapsed() < patience, "no completion for a thread that {manner:?}");
            match (manner, set) {
                (Manner::Polls, _) => return node.done(op),
                (_, None) => node.queue.wait(1, Some(patience)).expect("nothing woke the sleeper"),
                (_, Some(set)) => match node.queue.try_wait() {
                    Err(error) => assert_eq!(error.errno(), Errno::EAGAIN),
                    Ok(()) => {
                        let (mut events, limit) =
                            (Vec::with_capacity(1), patience.try_into().unwrap());
                        let room = rustix::buffer::spare_capacity(&mut events);
                        assert_eq!(
                            epoll::wait(set, room, Some(&limit)),
                            Ok(1),
                            "nothing woke epoll"
                        );
                    }
                },
            }
        }
    }
}

/// A thread in each manner, which exchanges messages with its twin in the other rank.
pub struct Traffic {
    rounds: [AtomicUsize; 3],
    is_over: AtomicBool,
}

impl Traffic {
    /// Has three seats carry traffic before, during and after `act`, which all ranks run.
    pub fn around(node: &Node, seats: &[Seat], act: impl FnOnce(&Self)) {
        let (job, traffic) =
            (node.job, &Self { rounds: Default::default(), is_over: false.into() });
        std::thread::scope(|scope| {
            for (at, seat) in seats[..MANNERS.len()].iter().enumerate() {
                scope.spawn(move || traffic.rally(&Node::at(job, seat), at));
            }
            traffic.goes_on(job);
            act(traffic);
            traffic.goes_on(job);
            node.barrier();
            traffic.is_over.store(true, Relaxed);
        });
    }

    /// Waits, outside the library, until each thread has finished a whole round more.
    #[track_caller]
    pub fn goes_on(&self, job: &Job) {
        let goals = self.rounds.each_ref().map(|rounds| rounds.load(Relaxed) + 2);
        for (rounds, goal) in self.rounds.iter().zip(goals) {
            job.until("further round", || (rounds.load(Relaxed) >= goal).then_some(()));
        }
    }

    /// A message's tag says whether its sender has had enough, and both stop when both have.
    fn rally(&self, node: &Node, at: usize) {
        let (waiter, job) = (Waiter::new(node, MANNERS[at]), node.job);
        let lengths = [8, 3000, 8, ANNOUNCED.min(job.options.largest)];
        for round in 0.. {
            let (len, is_over) = (lengths[round % lengths.len()], self.is_over.load(Relaxed));
            let seed = |rank| (round * MANNERS.len() + at) * 2 + rank;
            let (out, back) = (node.payload(seed(job.rank), len), node.buffer(len));
            let receive = node.any().tag(0).ignore(1).recv(&back);
            waiter.done(node.to(job.other()).tag(is_over.into()).send(&out));
            let entry = waiter.done(receive);
            back.holds(seed(job.other()));
            self.rounds[at].fetch_add(1, Relaxed);
            if is_over && entry.tag == 1 {
                return;
            }
        }
    }
}
