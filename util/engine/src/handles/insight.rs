//! An endpoint's answers to `fi_profile_open` and `fi_info --paths`.

use weft_api::insight::{Census, DataPath, Load, Verb, Way};
use weft_api::{Completion, Errno, Flags, Result};

use super::setup::Setup;
use crate::completion::message_kind;
use crate::endpoint::Endpoint;
use crate::limits::MESSAGE;
use crate::message::{RxContext, Unexpected};

pub fn census(setup: &Setup, envelopes: usize) -> Result<Census> {
    let mut census = Census::default();
    let has_receives = setup.with_rx(|RxContext { unexpected, .. }| {
        census.unexpected += unexpected.count() as u64;
        let room = envelopes - census.envelopes.len();
        census.envelopes.extend(unexpected.among(0..unexpected.slots()).take(room).map(entry));
    });
    match setup.family() {
        Ok(family) => {
            for member in family.members() {
                member.with(|endpoint| endpoint.state.links.count_into(&mut census));
            }
        }
        Err(_) if has_receives.is_some() => {}
        Err(_) => return Err(Errno::ENOSYS.because("a shared transmit context has no profile")),
    }
    Ok(census)
}

fn entry(Unexpected { envelope, .. }: &Unexpected) -> Completion {
    let mut flags = message_kind(if envelope.tagged { Flags::TAGGED } else { Flags::empty() });
    flags.set(Flags::REMOTE_CQ_DATA, envelope.data.is_some());
    let (len, tag, data) = (envelope.len, envelope.tag, envelope.data.unwrap_or(0));
    Completion { flags: flags | Flags::RECV, len, tag, data, ..Completion::default() }
}

/// Asks the deciding code about ever longer loads, and finds the lengths at which its answer changes.
pub fn data_paths(setup: &Setup) -> Result<Vec<DataPath>> {
    let has_devices = setup.domain().devices.is_some();
    let mut paths = Vec::new();
    for is_on_device in [false, true].into_iter().filter(|&it| has_devices || !it) {
        for verb in [Verb::Send, Verb::Write, Verb::Read] {
            let choose = |len| setup.with_endpoint(|it| choices(it, verb, is_on_device, len));
            let mut least = 1;
            while least <= MESSAGE {
                let chosen = choose(least)?;
                let most = last_length(least, |len| choose(len).is_ok_and(|it| it == chosen));
                let path = |(protocol, way)| DataPath {
                    verb,
                    is_on_device,
                    bytes: least..=most,
                    protocol,
                    way,
                };
                paths.extend(chosen.into_iter().map(path));
                least = most + 1;
            }
        }
    }
    Ok(paths)
}

/// The end of the run of lengths from `least` that are alike. A run never comes back.
fn last_length(least: usize, is_alike: impl Fn(usize) -> bool) -> usize {
    let (mut alike, mut other) = (least, MESSAGE + 1);
    while other - alike > 1 {
        let middle = alike.midpoint(other);
        *if is_alike(middle) { &mut alike } else { &mut other } = middle;
    }
    alike
}

fn choices(
    endpoint: &Endpoint,
    verb: Verb,
    is_on_device: bool,
    len: usize,
) -> Vec<(&'static str, Way)> {
    let state = &endpoint.state;
    let is_eager = verb == Verb::Send && len <= endpoint.eager_limit();
    let is_reachable = !is_on_device || state.rendezvous.transfers.peer_to_peer();
    let load = Load { verb, len, is_on_device, may_be_direct: !is_eager && is_reachable };
    let name = |way: Way| {
        let protocol = match verb {
            _ if is_eager => "eager",
            Verb::Send => "rendezvous",
            _ if way.is_direct => "direct",
            _ => "streamed",
        };
        // Device memory is staged on each side.
        let staging = if is_on_device && !way.is_direct { 2 } else { 0 };
        (protocol, Way { copies: way.copies.map(|copies| copies + staging), ..way })
    };
    endpoint.transport().ways(load).into_iter().map(name).collect()
}
