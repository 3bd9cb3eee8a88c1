//! Several endpoints in one domain: side by side, on shared contexts, and scalable.

use crate::harness::node::ENDPOINT;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(endpoints_on_one_queue_stay_apart, Rdm),
        case!(a_shared_receive_context_serves_each_endpoint, Rdm),
        case!(a_shared_transmit_context_keeps_each_source, Rdm),
        case!(a_scalable_endpoint_has_named_contexts, Rdm),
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

fn a_scalable_endpoint_has_named_contexts(job: &Job) {
    const BITS: u32 = 2;
    let wish = Wish::new(Caps::TAGGED | Caps::RMA | Caps::NAMED_RX_CTX)
        .with(|wish| wish.vector.rx_ctx_bits = BITS);
    let info = job.offer(&wish.clone().with(|wish| {
        (wish.hints.endpoint.tx_ctx_cnt, wish.hints.endpoint.rx_ctx_cnt) = (2, 3);
    }));
    let node = job.open(wish);
    let scalable = node.domain.clone().scalable_endpoint(&info, ENDPOINT).unwrap();
    scalable.bind(Resource::AddressVector(node.vector().clone()), Bind::empty()).unwrap();
    let ready = |context: Result<Arc<dyn Endpoint>>, flags| {
        let context = context.unwrap();
        context
            .bind(Resource::CompletionQueue(node.queue.clone()), flags)
            .and(context.enable())
            .unwrap();
        context
    };
    let senders = [0, 1].map(|index| ready(scalable.clone().tx_context(index, None), Bind::SEND));
    let receivers =
        [0, 1, 2].map(|index| ready(scalable.clone().rx_context(index, None), Bind::RECV));
    refusal(scalable.clone().rx_context(3, None));
    scalable.enable().unwrap();
    let peer = node.introduce(&scalable)[job.other()];
    let context = |index: usize| node.with(PeerId(peer.0 | (index as u64) << (64 - BITS)));

    for len in [8, ANNOUNCED] {
        let buffers = [0, 1, 2].map(|seed| node.payload(seed, len));
        let sends = [0, 1, 2].map(|at| context(at).via(&senders[at % 2]).tag(0).send(&buffers[at]));
        for at in [2, 0, 1] {
            node.any().via(&receivers[at]).tag(0).get(at, len);
        }
        node.all_done(sends);
    }
    let (window, back) = (node.window(node.payload(job.rank, 100)), node.buffer(100));
    node.done(context(2).via(&senders[1]).read(&back, &[window.of[job.other()].at(0, 100)]));
    back.holds(job.other());
    node.barrier();
}
