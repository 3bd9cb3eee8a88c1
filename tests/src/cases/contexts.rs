//! Several endpoints in one domain: side by side, on shared contexts, and scalable.

use crate::harness::node::ENDPOINT;
use crate::harness::post::Post;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(endpoints_on_one_queue_stay_apart, Rdm),
        case!(a_shared_receive_context_serves_each_endpoint, Rdm),
        case!(a_shared_transmit_context_keeps_each_source, Rdm),
        case!(a_scalable_endpoint_has_named_contexts, Rdm),
        case!(a_closed_receive_context_gives_its_buffers_back, Rdm),
        case!(a_closed_transmit_context_gives_its_buffers_back, Rdm),
        case!(a_closed_transmit_context_ends_its_direct_accesses, Rdm),
    ]
}

fn endpoints_on_one_queue_stay_apart(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::SOURCE);
    let endpoints = [(); 3].map(|()| node.sibling(&node.info, &[]));
    let peers = endpoints.each_ref().map(|endpoint| node.introduce(endpoint)[job.other()]);
    for at in 0..3 {
        node.with(peers[(at + 1) % 3]).via(&endpoints[at]).tag(0).inject(&pattern(at, 100));
    }
    for at in (0..3).rev() {
        assert_eq!(node.any().via(&endpoints[(at + 1) % 3]).tag(0).get(at, 100).1, peers[at]);
    }
    node.barrier();
}

/// An endpoint of the usual kind, and the offer for ones that share a context.
fn sharing<'a>(job: &'a Job, share: fn(&mut EndpointAttr)) -> (Node<'a>, Info) {
    let wish = Wish::new(Caps::MSG | Caps::TAGGED | Caps::SOURCE);
    let info = job.offer(&wish.clone().with(|wish| share(&mut wish.hints.endpoint)));
    (job.open(wish), info)
}

fn a_shared_receive_context_serves_each_endpoint(job: &Job) {
    let (node, info) = sharing(job, |attr| attr.rx_ctx_cnt = SHARED_CONTEXT);
    let shared = node.domain.clone().shared_rx(&info.rx).unwrap();
    let endpoints = [(); 3]
        .map(|()| node.sibling(&info, &[(Resource::Endpoint(shared.clone()), Bind::empty())]));
    let peers = endpoints.each_ref().map(|endpoint| node.introduce(endpoint)[1]);
    for (seed, len) in node.few_sizes().into_iter().enumerate() {
        let (peer, tag) = (peers[seed % 3], (seed % 2 == 0).then_some(9));
        match job.rank {
            0 => node.with(peer).maybe(tag).give(seed, len),
            _ => assert_eq!(node.any().via(&shared).maybe(tag).get(seed, len).1, node.peers[0]),
        }
        // Messages to different endpoints have no order among themselves.
        node.barrier();
    }
}

fn a_shared_transmit_context_keeps_each_source(job: &Job) {
    let (node, info) = sharing(job, |attr| attr.tx_ctx_cnt = SHARED_CONTEXT);
    let shared = node.domain.clone().shared_tx(&info.tx).unwrap();
    let endpoints = [(); 3]
        .map(|()| node.sibling(&info, &[(Resource::Endpoint(shared.clone()), Bind::empty())]));
    let sources = endpoints.each_ref().map(|endpoint| node.introduce(endpoint)[0]);
    for (seed, len) in node.few_sizes().into_iter().enumerate() {
        match job.rank {
            0 => node.to(1).via(&endpoints[seed % 3]).tag(seed as u64).give(seed, len),
            _ => assert_eq!(node.any().tag(seed as u64).get(seed, len).1, sources[seed % 3]),
        }
    }
    node.barrier();
}

const BITS: u32 = 2;

/// A scalable endpoint with two transmit and three receive contexts, on a node's queue.
struct Scalable {
    senders: Vec<Arc<dyn Endpoint>>,
    receivers: Vec<Arc<dyn Endpoint>>,
    endpoint: Arc<dyn Endpoint>,
    /// The other rank's.
    peer: PeerId,
}

impl Scalable {
    fn open<'a>(job: &'a Job) -> (Node<'a>, Self) {
        let wish = Wish::new(Caps::TAGGED | Caps::RMA | Caps::NAMED_RX_CTX)
            .with(|wish| wish.vector.rx_ctx_bits = BITS);
        let info = job.offer(&wish.clone().with(|wish| {
            (wish.hints.endpoint.tx_ctx_cnt, wish.hints.endpoint.rx_ctx_cnt) = (2, 3);
        }));
        let node = job.open(wish);
        let endpoint = node.domain.clone().scalable_endpoint(&info, ENDPOINT).unwrap();
        endpoint.bind(Resource::AddressVector(node.vector().clone()), Bind::empty()).unwrap();
        let ready = |context: Result<Arc<dyn Endpoint>>, flags| {
            let context = context.unwrap();
            context
                .bind(Resource::CompletionQueue(node.queue.clone()), flags)
                .and(context.enable())
                .unwrap();
            context
        };
        let senders = (0..2).map(|at| ready(endpoint.clone().tx_context(at, None), Bind::SEND));
        let receivers = (0..3).map(|at| ready(endpoint.clone().rx_context(at, None), Bind::RECV));
        let (senders, receivers) = (senders.collect(), receivers.collect());
        endpoint.enable().unwrap();
        let peer = node.introduce(&endpoint)[job.other()];
        (node, Self { senders, receivers, endpoint, peer })
    }

    /// From one of our transmit contexts to one of the other rank's receive contexts.
    fn post<'a>(&'a self, node: &'a Node, from: usize, to: u64) -> Post<'a> {
        node.with(PeerId(self.peer.0 | to << (64 - BITS))).via(&self.senders[from])
    }

    /// Messages of each protocol from rank 0, between the first contexts.
    fn carries_messages(&self, node: &Node) {
        for len in node.few_sizes() {
            match node.job.rank {
                0 => self.post(node, 0, 0).tag(5).give(len, len),
                _ => _ = node.any().via(&self.receivers[0]).tag(5).get(len, len),
            }
        }
        node.barrier();
    }
}

fn a_scalable_endpoint_has_named_contexts(job: &Job) {
    let (node, scalable) = Scalable::open(job);
    refusal(scalable.endpoint.clone().rx_context(3, None));
    for len in [8, ANNOUNCED] {
        let buffers = [0, 1, 2].map(|seed| node.payload(seed, len));
        let send = |at: usize| scalable.post(&node, at % 2, at as u64).tag(0).send(&buffers[at]);
        let sends = [0, 1, 2].map(send);
        for at in [2, 0, 1] {
            node.any().via(&scalable.receivers[at]).tag(0).get(at, len);
        }
        node.all_done(sends);
    }
    let (window, back) = (node.window(node.payload(job.rank, 100)), node.buffer(100));
    node.done(scalable.post(&node, 1, 2).read(&back, &[window.of[job.other()].at(0, 100)]));
    back.holds(job.other());
    node.barrier();
}

/// At the close, two receives wait for the payload of an absent sender, and one for a message.
fn a_closed_receive_context_gives_its_buffers_back(job: &Job) {
    let (node, mut scalable) = Scalable::open(job);
    let len = job.options.largest.min(2 * MIB);
    if job.rank == 0 {
        let (buffer, post) = (node.payload(1, len), scalable.post(&node, 0, 2).tag(0));
        node.hear(1);
        let sends = [post.send(&buffer), post.send(&buffer)];
        post.tag(1).give(1, 8);
        job.hear(1);
        let late = post.flags(Flags::DELIVERY_COMPLETE).send(buffer.part(0..8));
        sends.into_iter().chain([late]).for_each(|send| _ = node.outcome(send));
        return scalable.carries_messages(&node);
    }
    let buffers = [(); 3].map(|()| node.buffer(len));
    for buffer in &buffers {
        node.any().via(&scalable.receivers[2]).tag(0).recv(buffer);
    }
    job.tell(0, &[]);
    node.any().via(&scalable.receivers[2]).tag(1).get(1, 8);
    scalable.receivers.pop();
    buffers.iter().for_each(|buffer| buffer.fill(0..len, 2));
    job.tell(0, &[]);
    scalable.carries_messages(&node);
    buffers.iter().for_each(|buffer| buffer.holds(2));
}

/// At the close the peer is absent, so a read has no answer, a long message is announced, a write
/// is partly out, and the messages behind it wait.
fn a_closed_transmit_context_gives_its_buffers_back(job: &Job) {
    let (node, mut scalable) = Scalable::open(job);
    let len = job.options.largest.min(2 * MIB);
    let lengths = [len, 8, 100 * KIB, 100 * KIB, len].map(|each| each.min(len));
    let (source, target) = (node.window(node.payload(3, len)), node.window(node.buffer(len)));
    scalable.carries_messages(&node);
    if job.rank == 0 {
        let (out, back, post) =
            (node.payload(1, len), node.buffer(len), scalable.post(&node, 1, 1));
        job.hear(1);
        post.read(&back, &[source.of[1].at(0, len)]);
        post.tag(0).send(&out);
        post.write(&out, &[target.of[1].at(0, len)]);
        lengths[1..].iter().for_each(|&len| _ = post.tag(0).send(out.part(0..len)));
        scalable.senders.pop();
        out.fill(0..len, 2);
        back.fill(0..len, 2);
        job.tell(1, &[]);
        scalable.carries_messages(&node);
        node.barrier();
        return back.holds(2);
    }
    let buffers = lengths.map(|len| node.buffer(len));
    let post = node.any().via(&scalable.receivers[1]).tag(0);
    let receives = buffers.each_ref().map(|buffer| post.recv(buffer));
    job.tell(0, &[]);
    job.hear(0);
    scalable.carries_messages(&node);
    for (op, buffer) in receives.into_iter().zip(&buffers) {
        let _ = scalable.receivers[1].cancel(op.0);
        if let Ok((entry, _)) = node.outcome(op) {
            buffer.check(0..entry.len, 1);
        }
    }
    target.buffer.holds_parts_of(1);
    node.barrier();
}

/// The context has used both regions before, so nothing keeps its accesses from starting at once.
fn a_closed_transmit_context_ends_its_direct_accesses(job: &Job) {
    let (node, mut scalable) = Scalable::open(job);
    let len = job.options.largest.min(MIB + 8 * KIB);
    let (source, target) = (node.window(node.payload(3, len)), node.window(node.buffer(len)));
    let (out, back) = (node.payload(1, len), node.buffer(len));
    if job.rank == 0 {
        let post = scalable.post(&node, 1, 1);
        let read = |len| post.read(back.part(0..len), &[source.of[1].at(0, len)]);
        let write = |len| post.write(out.part(0..len), &[target.of[1].at(0, len)]);
        node.all_done([read(8 * KIB), write(8 * KIB)]);
        let _under_way = [write(len), read(len), write(len), read(len)];
        scalable.senders.pop();
        out.fill(0..len, 2);
        back.fill(0..len, 2);
        // The other context goes on, and on the same link its read follows what is left of those.
        let (post, last) = (scalable.post(&node, 0, 1), node.buffer(len));
        node.done(post.read(&last, &[source.of[1].at(0, len)]));
        last.holds(3);
    }
    node.barrier();
    match job.rank {
        0 => back.holds(2),
        _ => target.buffer.holds_parts_of(1),
    }
}
