//! Many peers and many endpoints, within the descriptors of an ordinary user.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::process::{WaitOptions, wait};

use crate::harness::options::Options;
use crate::harness::prelude::*;
use crate::harness::process::{descriptors, fork};

pub fn cases(options: &Options) -> Vec<Case> {
    if !options.ordinary_user {
        return Vec::new();
    }
    vec![
        case!(every_rank_reaches_all, Rdm, ranks: 1),
        case!(calls_that_cross_leave_one_link, Rdm, ranks: 1),
        case!(many_endpoints_share_a_queue, Unconnected),
        case!(many_endpoints_have_a_queue_each, Unconnected),
    ]
}

const ENDPOINTS: usize = 128;

/// An address's length, and then room for any address.
type Card = [u8; 256];

/// The ranks are this process's children, since the harness's channels grow with their square.
fn every_rank_reaches_all(job: &Job) {
    let size = job.options.crowd;
    let mut lines: Vec<UnixStream> = Vec::new();
    for rank in 0..size {
        let (ours, theirs) = UnixStream::pair().unwrap();
        lines.push(ours);
        fork(|| {
            lines.clear();
            exchange(job, rank, theirs);
            0
        });
    }
    let mut cards: Vec<Card> = vec![[0; _]; size];
    // The second round keeps each rank until all have finished.
    for _ in 0..2 {
        for (mut line, card) in lines.iter().zip(&mut cards) {
            line.read_exact(card).expect("a rank has failed");
        }
        lines.iter().for_each(|mut line| line.write_all(cards.as_flattened()).unwrap());
    }
    for _ in 0..size {
        assert_eq!(wait(WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
    }
}

fn exchange(job: &Job, rank: usize, mut line: UnixStream) {
    let (node, size) = (job.alone(Caps::TAGGED), job.options.crowd);
    let (address, mut own): (_, Card) = (node.address(), [0; _]);
    own[0] = address.len() as u8;
    own[1..=address.len()].copy_from_slice(&address);
    let mut gather = || {
        let mut cards: Vec<Card> = vec![[0; _]; size];
        line.write_all(&own).and_then(|()| line.read_exact(cards.as_flattened_mut())).unwrap();
        cards
    };
    let peers: Vec<_> =
        gather().iter().map(|card| node.insert(&card[1..=card[0].into()])).collect();
    for len in [8, 16 * KIB] {
        let (ours, theirs) =
            (node.payload(rank, len), Vec::from_iter((0..size).map(|_| node.buffer(len))));
        let tag = |from: usize| (len * size + from) as u64;
        let mut posted =
            Vec::from_iter((0..size).map(|from| node.any().tag(tag(from)).recv(&theirs[from])));
        // Half of the calls cross each other.
        let send = |step: usize| node.with(peers[(rank + step) % size]).tag(tag(rank)).send(&ours);
        posted.extend((0..size).map(send));
        node.all_done(posted);
        theirs.iter().enumerate().for_each(|(from, buffer)| buffer.holds(from));
    }
    if rank == 0 {
        println!("{} descriptors for {size} ranks", descriptors().len());
    }
    gather();
}

fn calls_that_cross_leave_one_link(job: &Job) {
    let cost = |crosses: bool| {
        let nodes = [(); 2].map(|()| job.alone(Caps::TAGGED));
        let peers = [0, 1].map(|at| nodes[at].insert(&nodes[1 - at].address()));
        let settle = |time| {
            let start = Instant::now();
            while start.elapsed() < time {
                nodes.iter().for_each(|node| node.progress());
            }
        };
        let greet = |at: usize| {
            [nodes[at].any().tag(0).recv(()), nodes[at].with(peers[at]).tag(0).send(())]
        };
        let (before, first) = (descriptors().len(), greet(0));
        settle(millis(if crosses { 0 } else { 100 }));
        let second = greet(1);
        settle(millis(300));
        let cost = descriptors().len().saturating_sub(before);
        for (node, posted) in nodes.iter().zip([first, second]) {
            node.all_done(posted);
        }
        cost
    };
    // A process that is off its core for long lets both calls through, and each is then in use.
    job.until("crossing that costs no more", || (cost(true) <= cost(false)).then_some(()));
}

fn many_endpoints_share_a_queue(job: &Job) {
    let node = job.open(Caps::MSG);
    let seat = || {
        let endpoint = node.sibling(&node.info, &[]);
        Seat { peers: node.introduce(&endpoint), ..node.seat_for(endpoint, node.queue.clone()) }
    };
    greet_twins(&node, &Vec::from_iter((1..ENDPOINTS).map(|_| seat())));
}

fn many_endpoints_have_a_queue_each(job: &Job) {
    let node = job.open(Caps::MSG);
    let seat = || {
        let queue = node.domain.clone().completion_queue(&QueueAttr::default()).unwrap();
        let own = (Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV);
        let endpoint = node.endpoint_with(&node.info, &[own]);
        Seat { peers: node.introduce(&endpoint), ..node.seat_for(endpoint, queue) }
    };
    greet_twins(&node, &Vec::from_iter((1..ENDPOINTS).map(|_| seat())));
}

/// Some of the endpoints exchange a message with the other rank's of the same number.
fn greet_twins(node: &Node<'_>, seats: &[Seat]) {
    for seat in seats.iter().rev().step_by(16) {
        Node::at(node.job, seat).greet(node.job.other());
    }
    node.job.barrier();
    println!("{} descriptors for {ENDPOINTS} endpoints", descriptors().len());
}
