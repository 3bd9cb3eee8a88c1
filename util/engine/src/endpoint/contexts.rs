//! Closing one context of a scalable endpoint.
//!
//! Its transfers share their links with other contexts, so a frame that has begun must end. It
//! does so without the application's memory: input is dropped, and output comes from a copy.

use weft_api::Errno;

use super::{EndpointMut, EndpointState};
use crate::completion::TxId;
use crate::link::{Kind, Request};

/// Lets go of a receive context's matched receives. Returns whether the transport is still filling
/// some, in direct transfers. With `ends_transfers` it gives their links up, which ends those.
pub fn close_rx(state: &mut EndpointState, ends_transfers: bool) -> bool {
    state.release_device_memory();
    state.arrivals.disown_receives();
    let filling = state.rendezvous.disown_receives();
    for &id in filling.iter().filter(|_| ends_transfers) {
        if state.links.get(id).is_some() {
            let cause = "a receive context was closed during a transfer that did not end";
            state.links.abandon(id, Errno::ECONNABORTED.because(cause));
        }
    }
    !filling.is_empty()
}

/// Lets go of a transmit context's operations. Its injects still leave. The result and
/// `ends_transfers` are as for [`close_rx`].
pub fn close_tx(endpoint: &mut EndpointMut<'_>, tx: TxId, ends_transfers: bool) -> bool {
    endpoint.state.release_device_memory();
    let EndpointState { links, rendezvous, arrivals, .. } = &mut *endpoint.state;
    let (mut exposed, mut failures) = (Vec::new(), Vec::new());
    let mut disown = |link, request: &mut Request| {
        if request.report().tx == tx {
            if let Kind::ReadyToSend(send) = request.kind() {
                exposed.push(send);
            }
            failures.extend(request.disown().err().map(|error| (link, error)));
        }
    };
    arrivals.disown_results(tx);
    let mut ids: Vec<_> = links.ids().collect();
    for &id in &ids {
        for request in links[id].sender.cancel_all(tx) {
            rendezvous.forget(&request);
            links.retire(id, request, &mut endpoint.worker.pool);
        }
        let link = &mut links[id];
        link.sender.disown_written(tx);
        let serial = link.serial();
        link.sender.requests_mut().for_each(|request| disown(serial, request));
    }
    rendezvous.requests_mut().for_each(|(link, request)| disown(link, request));
    exposed.into_iter().for_each(|send| rendezvous.conceal(send));
    for (serial, error) in failures {
        let id = ids.iter().find(|&&id| links[id].serial() == serial).expect("it has a request");
        links.abandon(*id, error.during("closing a transmit context"));
    }
    ids.retain(|&id| links[id].sender.direct.reach_memory_of(tx));
    for &id in ids.iter().filter(|_| ends_transfers) {
        let cause = "a transmit context was closed during a transfer that did not end";
        links.abandon(id, Errno::ECONNABORTED.because(cause));
    }
    !ids.is_empty()
}
