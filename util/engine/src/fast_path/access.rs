//! A plain read or write, at both ends. One that leaves whole needs no request, only a note of what
//! its answer completes.

use weft_api::{Access, Flags, RemoteSegment, Rma};
use weft_domain::Resources;
use weft_transport::{Intent, LinkId, Path, Remote};

use super::codec::{PlainAccess, result_head, split_result};
use super::qualify;
use crate::completion::{Bindings, EndpointId};
use crate::endpoint::{EndpointMut, EndpointSet};
use crate::link::{Awaited, Request, ResultRoom};
use crate::memory::Run;
use crate::post;
use crate::rma::{finish_at_once, likely_path};
use crate::wire::Head;

/// Writes a plain access straight to an idle link, or has its transport carry it out at once.
#[inline(always)]
pub fn access(
    (set, resources): (&mut EndpointSet, &mut Resources),
    bindings: &Bindings,
    rma: &Rma<'_>,
    (local, writes): (Run, bool),
) -> bool {
    let len = local.len();
    let Some(RemoteSegment { address, key, .. }) = qualify::plain_access(rma, len) else {
        return false;
    };
    if !qualify::has_room_for_entry(&bindings.send, resources, rma.flags) {
        return false;
    }
    let Some((state, transport)) = set.get_mut(bindings.endpoint).map(|endpoint| endpoint.parts())
    else {
        return false;
    };
    let intent = Intent { writes, len, key: Some(key), is_quiet: true };
    let Some((id, link)) = qualify::link_for_access(state, rma.peer) else { return false };
    let (reporter, kind, payload, result) = match writes {
        true => (bindings.write, Flags::WRITE, local, Run::EMPTY),
        false => (bindings.read, Flags::READ, Run::EMPTY, local),
    };
    let report = || reporter.report(rma.context, Flags::RMA | kind, rma.flags);
    match if len > 0 { likely_path((transport, id, link), intent) } else { Path::Stream } {
        Path::Stream => {}
        Path::ByKey if link.sender.may_skip_the_queue() => {
            let is_done =
                finish_at_once((transport, id), (local, writes), Remote::Key { key, address });
            link.sender.moved_directly += if is_done { len as u64 } else { 0 };
            return is_done.then(|| report().succeed(resources, len)).is_some();
        }
        _ => return false,
    }
    let head = PlainAccess { writes, key, address, len }.head();
    let head = head.as_flattened();
    let written = transport.write(id, head, payload.bytes(), rma.flags.contains(Flags::MORE));
    let awaited = Awaited { report: report(), len, result: ResultRoom::Run(result) };
    let flags = if writes { rma.flags } else { rma.flags - Flags::INJECT };
    link.sender.confirmations.count_written(written.taken.min(head.len() + payload.len()));
    if written.taken < head.len() + payload.len() {
        let begun = (head, payload, written.taken);
        return resume(set, resources, (bindings.endpoint, id), begun, (awaited, flags));
    }
    if flags.contains(Flags::INJECT) {
        link.sender.confirmations.inject_written();
    }
    link.sender.answers.await_access(awaited);
    if written.held {
        set.output_held(resources, bindings.endpoint);
    }
    true
}

/// Makes a request of a frame that the link has taken a part of.
#[cold]
#[inline(never)]
fn resume(
    set: &mut EndpointSet,
    resources: &mut Resources,
    link: (EndpointId, LinkId),
    (head, payload, taken): (&[u8], Run, usize),
    (awaited, flags): (Awaited, Flags),
) -> bool {
    if taken > 0 {
        let request = Request::access(awaited, Head::from_bytes(head), payload.into(), flags);
        post::start(set, resources, link, request.begun(taken), flags);
    }
    taken > 0
}

/// Carries out the plain access that `bytes` start with, and takes it from them. One that would be
/// refused is left alone.
#[inline(always)]
pub fn serve(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &mut &[u8]) -> bool {
    let Some((PlainAccess { writes, key, address, len }, rest)) = PlainAccess::split(bytes) else {
        return false;
    };
    let state = &mut *endpoint.state;
    let rights = if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
    let range = RemoteSegment { key, address, len };
    let target = endpoint.worker.regions.plain_run(range, rights, state.rx.head());
    let Some((memory, counters)) = target else { return false };
    if writes {
        let Some((payload, rest)) = rest.split_at_checked(len) else { return false };
        memory.write(payload);
        state.links.replies(id).answer(Ok(()));
        *bytes = rest;
    } else if qualify::may_copy_read(state.links[id].replies(), len) {
        memory.append_to(state.links.replies(id).push_head(result_head(len).as_flattened()));
        *bytes = rest;
    } else {
        return false;
    }
    state.rx.own().counters.count(endpoint.resources, writes, len);
    counters.count(endpoint.resources, writes, len);
    true
}

/// Completes a read whose whole result `bytes` start with, and takes that from them.
#[inline(always)]
pub fn complete_read(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &mut &[u8]) -> bool {
    let Some((result, rest)) = split_result(bytes) else { return false };
    let completed =
        endpoint.state.links[id].sender.answers.complete_with(endpoint.resources, result);
    if completed {
        *bytes = rest;
    }
    completed
}
