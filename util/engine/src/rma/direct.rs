//! Reads and writes that the transport carries out, without the target's processor.
//!
//! ```text
//! initiator                                   target
//! Undecided ── Ask ─────────────────────────> (once for each key, unless the key tells all)
//!     │ <───── Grant ──────────────────────── holds until its region closes: Revoke, and Release
//!     │ ────── an empty Read ───────────────> (the *probe*: only if a message must stay ahead)
//!     │ <───── Reply ────────────────────────
//! direct ═════ the transport's transfer ════> memory
//!     │ ────── Notice ──────────────────────> (only with immediate data that the transfer did not carry)
//! completes
//! ```
//!
//! A short access never waits for the target: it takes the stream while the answers are on their
//! way. So does any that the transport declines or fails, and the target then gives the true outcome.
//! Only a write whose region has closed under it fails here, since its key may lead to another by then.

use weft_api::{Access, Errno, Placement, RemoteSegment, Segment};
use weft_domain::Resources;
use weft_transport::{
    Intent, LinkId, Local, Path, Remote as Place, RemoteMemory, Start, Ticket, Transfer, Transport,
};

use crate::limits::INJECT;
use crate::link::{Awaited, Kind, Link, Links, Outlet, Request, Shortfall, Standing};
use crate::memory::{Buffer, Pool, Registrations, Run};
use crate::wire::{Frame, Remote};

/// Starts and ends one endpoint's direct accesses. It has no state of its own, and borrows the
/// owners that take part.
pub struct Initiator<'a> {
    pub links: &'a mut Links,
    pub registrations: &'a mut Registrations,
    pub peer_to_peer: bool,
    pub pool: &'a mut Pool,
    pub resources: &'a mut Resources,
}

#[derive(Clone, Copy)]
enum Choice {
    Stream,
    Wait,
    Direct,
}

/// A range that is in one segment on each side.
#[derive(Clone, Copy)]
struct Part {
    local: (Segment, Placement),
    remote: RemoteSegment,
}

#[inline(always)]
pub(super) fn intent(writes: bool, local: &Buffer, remote: &Remote) -> Intent {
    let is_one_range = remote.count == 1 && local.addresses().nth(1).is_none();
    Intent {
        writes,
        len: remote.len,
        key: is_one_range.then_some(remote.segments[0].key),
        is_quiet: true,
    }
}

/// The way that an access would try, if it is next on its link. The stream
/// is sure.
#[inline(always)]
pub fn likely_path(
    (transport, id, link): (&mut dyn Transport, LinkId, &Link),
    intent: Intent,
) -> Path {
    let is_quiet = !link.sender.answers.awaits_access();
    if !link.sender.is_quiet() && intent.len <= INJECT
        || link.sender.grants.are_allowed() == Some(false)
    {
        return Path::Stream;
    }
    let plane = transport.remote_memory();
    plane.map_or(Path::Stream, |plane| plane.path(id, Intent { is_quiet, ..intent }))
}

/// Has the transport carry a short access out within the call, if it can.
#[inline(never)]
pub fn finish_at_once(
    (transport, id): (&mut dyn Transport, LinkId),
    (local, writes): (Run, bool),
    remote: Place<'_>,
) -> bool {
    let local = Local { segment: local.segment(), placement: Placement::HOST, region: None };
    let transfer = Transfer { writes, local, remote, more: false };
    // SAFETY: a run is valid for its operation, which has not completed.
    transport.remote_memory().is_some_and(|plane| unsafe { plane.finish_at_once(id, transfer) })
}

/// The part that starts at `offset` of an access, if a transport may reach its memory.
fn part_at(request: &Request, remote: &Remote, offset: usize, peer_to_peer: bool) -> Option<Part> {
    let (segment, placement) = match request.local() {
        (buffer, []) => buffer.reachable(offset, peer_to_peer)?,
        (_, copy) => (copy[offset..].into(), Placement::HOST),
    };
    let mut skipped = offset;
    let remote = remote.segments.iter().find_map(|&RemoteSegment { key, address, len }| {
        let within = len.min(skipped);
        skipped -= within;
        let (address, len) = (address.wrapping_add(within as u64), (len - within).min(segment.len));
        (len > 0).then_some(RemoteSegment { key, address, len })
    })?;
    Some(Part { local: (Segment { len: remote.len, ..segment }, placement), remote })
}

fn right(writes: bool) -> Access {
    if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ }
}

impl Initiator<'_> {
    /// Sends a link's undecided access one way or the other. Returns false if it must wait.
    pub fn decide(&mut self, outlet: &mut Outlet<'_>) -> bool {
        let id = outlet.link();
        let remote = self.links[id].sender.undecided().remote();
        let Some(plane) = outlet.plane() else {
            self.links[id].sender.stream_undecided();
            return true;
        };
        match self.choose(plane, id, &remote) {
            Choice::Wait => return false,
            Choice::Stream => self.links[id].sender.stream_undecided(),
            Choice::Direct => {
                self.start(plane, id, &remote);
                outlet.note_started();
            }
        }
        true
    }

    fn choose(&mut self, plane: &mut dyn RemoteMemory, id: LinkId, remote: &Remote) -> Choice {
        let sender = &self.links[id].sender;
        let (request, is_quiet) = (sender.undecided(), !sender.answers.awaits_access());
        let wait_if = |waits| if waits { Choice::Wait } else { Choice::Stream };
        let until_answered = wait_if(remote.len > INJECT);
        match sender.grants.are_allowed() {
            _ if sender.is_parting() => return Choice::Stream,
            None => return wait_if(!request.is_inject()),
            Some(true) if sender.is_quiet() || remote.len > INJECT => {}
            Some(_) => return Choice::Stream,
        }
        let mut offset = 0;
        while offset < remote.len {
            let Some(part) = part_at(request, remote, offset, self.peer_to_peer) else {
                return Choice::Stream;
            };
            offset += part.remote.len;
        }
        let intent = Intent { is_quiet, ..intent(request.is_write(), request.local().0, remote) };
        let is_by_key = match plane.path(id, intent) {
            Path::Stream => return Choice::Stream,
            path => path == Path::ByKey && intent.key.is_some(),
        };
        let has_asked = request.kind() == Kind::Undecided { has_asked: true };
        let mut lacks_grant = false;
        for &segment in &remote.segments[..remote.count] {
            match self.links[id].sender.grants.standing(segment, right(intent.writes)) {
                Standing::Granted { .. } => {}
                Standing::Unknown if is_by_key => {}
                Standing::Unknown if !has_asked => {
                    self.ask(id, segment.key);
                    lacks_grant = true;
                }
                Standing::Asked => lacks_grant = true,
                Standing::Unknown | Standing::Denied => return Choice::Stream,
            }
        }
        let has_probed = self.probe(id);
        let sender = &mut self.links[id].sender;
        if lacks_grant {
            sender.note_asked();
        }
        match () {
            () if lacks_grant || has_probed => until_answered,
            () if sender.may_go_direct(plane.keeps_order(id)) => Choice::Direct,
            () => Choice::Wait,
        }
    }

    fn ask(&mut self, id: LinkId, key: u64) {
        if self.links[id].sender.grants.ask(key) {
            self.links.reply(id, Frame::Ask { key });
        }
    }

    /// Sends a probe if one is needed, and says whether it was.
    fn probe(&mut self, id: LinkId) -> bool {
        let is_needed = self.links[id].sender.probing.take_due();
        if is_needed {
            self.links.probe(id);
        }
        is_needed
    }

    fn start(&mut self, plane: &mut dyn RemoteMemory, id: LinkId, remote: &Remote) {
        if remote.data.is_some() || self.links[id].sender.undecided().is_inject() {
            // Its end matters even if the application never calls again.
            self.resources.output_held();
        }
        let data = remote.data.filter(|_| self.links[id].sender.may_carry_data());
        let data = data.and_then(|data| u32::try_from(data).ok());
        self.links.go_direct(id);
        let sender = &mut self.links[id].sender;
        let (is_last, mut offset) = (sender.queued() == 0, 0);
        for index in 0.. {
            let (ticket, request) = sender.direct.start_part(index, offset);
            let (writes, buffer) = (request.is_write(), request.local().0);
            let part = part_at(request, remote, offset, self.peer_to_peer);
            let Part { local, remote: segment } = part.expect("its parts have been checked");
            let local: Local<'_> = self.registrations.local(buffer, local);
            let place = match sender.grants.standing(segment, right(writes)) {
                Standing::Granted { grant, offset } => Place::Region { grant, offset },
                _ => Place::Key { key: segment.key, address: segment.address },
            };
            offset += segment.len;
            let more = offset < remote.len || !is_last;
            let transfer = Transfer { writes, local, remote: place, more };
            let with_data = data.filter(|_| segment.len == remote.len).map(|data| {
                // SAFETY: the request stays among the direct accesses, and so cannot complete or let
                // go of its copy, until this part has ended or its link has closed.
                unsafe { plane.start_with_data(id, ticket, transfer, data) }
            });
            let start = match with_data {
                // SAFETY: as above.
                None | Some(Start::Declined) => unsafe { plane.start(id, ticket, transfer) },
                Some(start) => {
                    sender.direct.note_data_carried();
                    start
                }
            };
            if start != Start::UnderWay {
                sender.direct.end_part(ticket, (start != Start::Done).then_some(Errno::ECANCELED));
            }
            if start == Start::Declined || offset == remote.len {
                break;
            }
        }
        self.collect(id);
    }

    /// A grant has been revoked. The peer hears when the accesses that are under way have ended.
    pub fn release(&mut self, id: LinkId) {
        if !self.links[id].sender.direct.owe_release() {
            self.links.reply(id, Frame::Release);
        }
    }

    /// The transport says that a part has ended.
    pub fn accessed(&mut self, id: LinkId, ticket: Ticket, failure: Option<Errno>) {
        if let Some(link) = self.links.get_mut(id) {
            link.sender.direct.end_part(ticket, failure);
            self.collect(id);
        }
    }

    /// The transport says that a part of a write has failed, after `stored` bytes.
    pub fn interrupted(&mut self, id: LinkId, ticket: Ticket, stored: usize, errno: Errno) {
        if let Some(link) = self.links.get_mut(id) {
            link.sender.direct.interrupt_part(ticket, stored, errno);
            self.collect(id);
        }
    }

    /// Completes the oldest accesses that have ended, or gives them back to the stream.
    fn collect(&mut self, id: LinkId) {
        while let Some((mut request, failure)) = self.links.take_ended(id) {
            for _ in 0..self.links[id].sender.direct.take_due_releases() {
                self.links.reply(id, Frame::Release);
            }
            if let Some(Shortfall { is_final: true, .. }) = failure {
                let error = Errno::EKEYREJECTED.because("the peer closed the region in mid-write");
                self.links.retire(id, request, self.pool).report.fail(self.resources, error);
                continue;
            } else if let Some(Shortfall { errno, landed, .. }) = failure {
                let remote = request.remote();
                // With the region's bounds at hand, the same mistake never reaches the device again.
                if errno != Errno::ECANCELED {
                    remote.segments[..remote.count].iter().for_each(|it| self.ask(id, it.key));
                }
                if request.is_write() {
                    request.skip(landed);
                }
                request.take_stream();
            } else if !request.leave_notice() {
                self.links[id].sender.carried_writes += u64::from(request.carries_data());
                let Awaited { report, len, .. } = self.links.retire(id, request, self.pool);
                report.succeed(self.resources, len);
                continue;
            }
            self.links.resume(id, request);
        }
    }
}
