//! Scalable endpoints whose contexts have queues of their own.

use super::peers::give_up_quickly;
use crate::harness::buffer::REMOTE;
use crate::harness::hosts::{become_host, plug};
use crate::harness::node::ENDPOINT;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(each_context_has_a_thread, Rdm),
        case!(there_are_more_transmit_than_receive_contexts, Rdm),
        case!(a_plain_endpoint_talks_to_each_context, Rdm),
        case!(every_context_names_a_sender_once_it_is_inserted, Rdm),
        case!(a_context_that_the_peer_lacks_is_an_error, Rdm),
        case!(a_first_post_to_a_dead_peers_context_fails, Rdm, mortal: true, waits: true),
        case!(a_first_post_over_a_cut_link_fails_and_mends, Rdm, hosts: true, except: Some("shm"), waits: true),
        case!(each_context_serves_a_region_of_its_endpoint, Rdm),
    ]
}

const BITS: u32 = 2;
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

fn context(peer: PeerId, index: usize) -> PeerId {
    PeerId(peer.0 | (index as u64) << (64 - BITS))
}

/// The transmit and the receive context with one index share a queue.
struct Scalable {
    /// The transmit contexts, of which there are no fewer.
    seats: Vec<Seat>,
    receivers: Vec<Arc<dyn Endpoint>>,
    endpoint: Arc<dyn Endpoint>,
    /// The address of the other rank's.
    name: Vec<u8>,
}

impl Scalable {
    /// Also gives a plain endpoint, which knows the other rank's plain one.
    fn open<'a>(job: &'a Job, senders: usize, receivers: usize) -> (Node<'a>, Self) {
        let caps = Caps::TAGGED | Caps::RMA | Caps::SOURCE | Caps::DIRECTED_RECV;
        let wish = Wish::new(caps | Caps::NAMED_RX_CTX).with(|it| it.vector.rx_ctx_bits = BITS);
        let wish = wish.threaded();
        let info = job.offer(&wish.clone().with(|Wish { hints, .. }| {
            (hints.endpoint.tx_ctx_cnt, hints.endpoint.rx_ctx_cnt) = (senders, receivers);
        }));
        let node = job.open(wish);
        let endpoint = node.domain.clone().scalable_endpoint(&info, ENDPOINT).unwrap();
        endpoint.bind(Resource::AddressVector(node.vector().clone()), Bind::empty()).unwrap();
        let queues: Vec<_> = (0..senders).map(|_| node.new_queue()).collect();
        let ready = |context: Result<Arc<dyn Endpoint>>, at: usize, side| {
            let context = context.unwrap();
            context.bind(Resource::CompletionQueue(queues[at].clone()), side).unwrap();
            context.enable().unwrap();
            context
        };
        let sender = |at| ready(endpoint.clone().tx_context(at, None), at, Bind::SEND);
        let seats = (0..senders).map(|at| node.seat_for(sender(at), queues[at].clone())).collect();
        let receiver = |at| ready(endpoint.clone().rx_context(at, None), at, Bind::RECV);
        let receivers = (0..receivers).map(receiver).collect();
        endpoint.enable().unwrap();
        let name = node.swap(&endpoint.address().unwrap()).remove(job.other());
        assert_eq!(name.len(), node.address().len(), "it is not as long as a plain endpoint's");
        assert!(name.len() <= 56, "NCCL's plug-in and NIXL have room for 56 bytes");
        (node, Self { seats, receivers, endpoint, name })
    }

    /// Inserts the other rank's, and waits until that has ours.
    fn meet(&self, node: &Node) -> PeerId {
        let peer = node.insert(&self.name);
        node.barrier();
        peer
    }

    /// For one thread that uses all the contexts.
    fn nodes<'a>(&self, job: &'a Job) -> Vec<Node<'a>> {
        self.seats.iter().map(|seat| Node::at(job, seat)).collect()
    }
}

/// Each transmit context sends to each receive context, where directed receives must pass over an
/// earlier message with the same tag from the plain endpoint.
fn all_to_all(job: &Job, senders: usize, receivers: usize) {
    const DECOY: usize = 999;
    let (node, scalable) = Scalable::open(job, senders, receivers);
    let (peer, plain) = (scalable.meet(&node), node.peers[job.other()]);
    (0..receivers).for_each(|to| node.with(context(peer, to)).tag(0).inject(&pattern(DECOY, 8)));
    node.barrier();
    let work = |at: usize| {
        let node = Node::at(job, &scalable.seats[at]);
        for len in [8, 40 * KIB, ANNOUNCED].into_iter().filter(|&len| node.carries(len)) {
            let seed = |from, to| len + from * receivers + to;
            let buffers: Vec<_> =
                (0..receivers).map(|to| node.payload(seed(at, to), len)).collect();
            let send = |to| node.with(context(peer, to)).tag(at as u64).send(&buffers[to]);
            let sends: Vec<_> = (0..receivers).map(send).collect();
            if let Some(receiver) = scalable.receivers.get(at) {
                for from in 0..senders {
                    let post = node.with(peer).via(receiver).tag(from as u64);
                    assert_eq!(post.get(seed(from, at), len).1, peer, "from context {from}");
                }
            }
            node.all_done(sends);
        }
        if let Some(receiver) = scalable.receivers.get(at) {
            assert_eq!(node.any().via(receiver).tag(0).get(DECOY, 8).1, plain);
        }
    };
    std::thread::scope(|scope| (0..senders).for_each(|at| _ = scope.spawn(move || work(at))));
    node.barrier();
}

pub fn each_context_has_a_thread(job: &Job) {
    all_to_all(job, 3, 3);
}

fn there_are_more_transmit_than_receive_contexts(job: &Job) {
    all_to_all(job, 4, 2);
}

/// Rank 0 uses its plain endpoint. The last transmit context speaks first, and the others answer.
fn a_plain_endpoint_talks_to_each_context(job: &Job) {
    let (node, scalable) = Scalable::open(job, 4, 3);
    let (peer, plain, nodes) = (scalable.meet(&node), node.peers[job.other()], scalable.nodes(job));
    for len in [8, ANNOUNCED].into_iter().filter(|&len| node.carries(len)) {
        for at in (0..4).rev() {
            let receiver = scalable.receivers.get(at);
            if job.rank == 0 {
                receiver.inspect(|_| node.with(context(peer, at)).tag(0).give(at, len));
                assert_eq!(node.with(peer).tag(at as u64).get(at + 4, len).1, peer);
            } else {
                let post = nodes[at].with(plain);
                receiver.inspect(|it| assert_eq!(post.via(it).tag(0).get(at, len).1, plain));
                post.tag(at as u64).give(at + 4, len);
            }
        }
    }
    node.barrier();
}

/// Each context has taken one message and has another waiting when the address is inserted.
fn every_context_names_a_sender_once_it_is_inserted(job: &Job) {
    let (node, scalable) = Scalable::open(job, 3, 2);
    let nodes = scalable.nodes(job);
    // From each transmit context, to a receive context with another index.
    let routes = [(0, 1), (1, 0), (2, 1)];
    if job.rank == 0 {
        let peer = node.insert(&scalable.name);
        let send = |(from, to): (usize, usize), step: usize| {
            let seed = 3 * from + step;
            nodes[from].with(context(peer, to)).tag(seed as u64).give(seed, 8);
        };
        routes.into_iter().for_each(|route| [1, 0].into_iter().for_each(|step| send(route, step)));
        node.hear(1);
        routes.into_iter().for_each(|route| send(route, 2));
        assert_eq!(nodes[1].with(peer).via(&scalable.receivers[1]).tag(0).get(9, 8).1, peer);
    } else {
        let source = |asked, (from, to): (usize, usize), step: usize| {
            let seed = 3 * from + step;
            nodes[to].with(asked).via(&scalable.receivers[to]).tag(seed as u64).get(seed, 8).1
        };
        assert_eq!(routes.map(|route| source(PeerId::ANY, route, 0)), [PeerId::ANY; 3]);
        let peer = node.insert(&scalable.name);
        job.tell(0, &[]);
        assert_eq!(routes.map(|route| source(peer, route, 1)), [peer; 3]);
        assert_eq!(routes.map(|route| source(peer, route, 2)), [peer; 3]);
        nodes[0].with(context(peer, 1)).tag(0).give(9, 8);
    }
    node.barrier();
}

/// What becomes of a message, be that at the post or in its completion.
#[track_caller]
fn fate(node: &Node, peer: PeerId) -> Result<()> {
    let buffer = node.payload(0, 8);
    let post = || node.with(peer).tag(0).flags(DELIVERED).try_send(&buffer);
    let is_final = |it: &Result<Op>| !it.as_ref().is_err_and(|it| it.errno() == Errno::EAGAIN);
    let send = node.until("end of -FI_EAGAIN", || Some(post()).filter(is_final))?;
    node.outcome(send).map(drop).map_err(|failure| failure.error)
}

fn a_context_that_the_peer_lacks_is_an_error(job: &Job) {
    let (node, scalable) = Scalable::open(job, 2, 2);
    let (peer, nodes) = (scalable.meet(&node), scalable.nodes(job));
    // No transmit context has called the peer yet.
    nodes[0].with(context(peer, 1)).tag(0).try_inject(&pattern(1, 8)).unwrap();
    nodes[1].any().via(&scalable.receivers[1]).tag(0).get(1, 8);
    for sender in nodes.iter().chain([&node]) {
        for lacking in [context(peer, 2), context(peer, 3), context(node.peers[job.other()], 1)] {
            assert_eq!(refusal(fate(sender, lacking)), Errno::EADDRNOTAVAIL, "{lacking:?}");
        }
        sender.with(context(peer, 1)).tag(0).inject(&pattern(1, 8));
        nodes[1].any().via(&scalable.receivers[1]).tag(0).get(1, 8);
    }
    node.barrier();
}

/// The first transmit context has talked to the peer's first receive context, and the second to none.
fn a_first_post_to_a_dead_peers_context_fails(job: &Job) {
    give_up_quickly(job);
    let pids = job.pids();
    let (mut node, scalable) = Scalable::open(job, 2, 2);
    node.lingers = false;
    let (peer, nodes) = (scalable.meet(&node), scalable.nodes(job));
    if job.rank == 1 {
        nodes[0].any().via(&scalable.receivers[0]).tag(0).get(0, 8);
        nodes[0].hear(0);
        job.die();
    }
    fate(&nodes[0], peer).unwrap();
    job.tell(1, &[]);
    job.until("death", || rustix::process::test_kill_process(pids[1]).err());
    for sender in &nodes {
        refusal(fate(sender, context(peer, 1)));
    }
}

fn a_first_post_over_a_cut_link_fails_and_mends(job: &Job) {
    give_up_quickly(job);
    become_host(job.rank);
    let (mut node, scalable) = Scalable::open(job, 2, 2);
    let (peer, nodes) = (scalable.meet(&node), scalable.nodes(job));
    if job.rank == 0 {
        plug(0, false);
        refusal(fate(&nodes[1], context(peer, 1)));
        plug(0, true);
        job.until("way through", || fate(&nodes[1], context(peer, 1)).ok());
    } else {
        nodes[1].any().via(&scalable.receivers[1]).tag(0).get(0, 8);
    }
    node.end_with_losses();
}

/// The region is bound to the scalable endpoint, so the plain one beside it must not serve it.
fn each_context_serves_a_region_of_its_endpoint(job: &Job) {
    let (node, scalable) = Scalable::open(job, 3, 2);
    let (peer, nodes) = (scalable.meet(&node), scalable.nodes(job));
    let most = job.options.largest.min(ANNOUNCED);
    let memory = node.buffer(most);
    // SAFETY: the region is dropped before its buffer.
    let region = unsafe { node.domain.clone().register(&node.request(&[memory.all().0], REMOTE)) };
    let region = region.unwrap();
    region.bind(Resource::Endpoint(scalable.endpoint.clone()), Bind::empty()).unwrap();
    region.enable().unwrap();
    let remote = node.share(memory.all(), &region)[1];
    for (seed, (from, to)) in
        [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)].into_iter().enumerate()
    {
        let (len, sender) = ([8, most, 5000][seed % 3], &nodes[from]);
        if job.rank == 0 {
            let (out, back) = (sender.payload(seed, len), sender.buffer(len));
            sender.done(
                sender.with(context(peer, to)).flags(DELIVERED).write(&out, &[remote.at(0, len)]),
            );
            sender.done(sender.with(context(peer, 1 - to)).read(&back, &[remote.at(0, len)]));
            back.holds(seed);
            sender.failed(sender.with(node.peers[1]).read(&back, &[remote.at(0, len)]));
            job.tell(1, &[]);
        } else {
            job.until("word from another rank", || {
                nodes.iter().chain([&node]).for_each(Node::progress);
                job.try_hear(0)
            });
            memory.check(0..len, seed);
        }
        node.barrier();
    }
}
