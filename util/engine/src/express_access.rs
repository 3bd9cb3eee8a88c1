//! The shortest way for a read or a write: one short range of host memory at each end.
//!
//! Such an access that leaves whole needs no request, only a note of what its answer completes.

use weft_api::{Access, Flags, RemoteSegment, Rma};
use weft_domain::Resources;

use crate::LinkId;
use crate::answers::Awaited;
use crate::engine::{Engine, View};
use crate::limits::{INJECT, UNANSWERED};
use crate::link::Phase;
use crate::memory::Run;
use crate::port::{Port, Scope};
use crate::wire::PlainAccess;

impl Engine {
    /// Writes a plain access straight to an idle link. If that is not the end of it, the error says
    /// how many bytes have left, for [`read`](Self::read) or [`write`](Self::write) to go on from.
    #[inline(always)]
    pub fn access_at_once(
        &mut self,
        resources: &mut Resources,
        view: &View,
        rma: &Rma<'_>,
        (local, writes): (Run, bool),
    ) -> Result<(), usize> {
        let len = local.len();
        let (&[RemoteSegment { address, key, len: room }], Some(Port { station, transport })) =
            (rma.remote, self.ports.get_mut(view.port))
        else {
            return Err(0);
        };
        if len > room.min(INJECT) || rma.flags.intersects(Flags::FENCE | Flags::REMOTE_CQ_DATA) {
            return Err(0);
        }
        let Some(id) = station.directory.route(rma.peer) else { return Err(0) };
        let Some(link) = station.links.get_mut(id).filter(|link| {
            link.phase == Phase::Idle && link.undecided == 0 && link.unanswered < UNANSWERED
        }) else {
            return Err(0);
        };
        let head = PlainAccess { writes, key, address, len }.head();
        let (head, body) = (head.as_flattened(), if writes { local.bytes() } else { &[] });
        let written = transport.write(id, head, body, rma.flags.contains(Flags::MORE));
        if written.taken < head.len() + body.len() {
            return Err(written.taken);
        }
        let (reporter, kind, result) = match writes {
            true => (view.write, Flags::WRITE, Run::EMPTY),
            false => (view.read, Flags::READ, local),
        };
        let report = reporter.report(rma.context, Flags::RMA | kind, rma.flags);
        link.awaiting.push_back(Awaited::Plain { report, len, result });
        link.requests += 1;
        link.unanswered += 1;
        if written.held {
            self.output_held(resources, view.port);
        }
        Ok(())
    }
}

impl Scope<'_> {
    /// Carries out the plain access that `bytes` start with, and takes it from them. Anything
    /// else, and any access that would be refused, is left alone.
    #[inline(always)]
    pub fn serve_at_once(&mut self, id: LinkId, bytes: &mut &[u8]) -> bool {
        let Some((PlainAccess { writes, key, address, len }, rest)) = PlainAccess::split(bytes)
        else {
            return false;
        };
        let station = &mut *self.station;
        let link = station.links.get_mut(id).filter(|link| link.is_between_frames());
        let (Some(link), Some(receiver)) = (link, station.receivers.first()) else { return false };
        let rights = if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let range = RemoteSegment { key, address, len };
        let Some((memory, counters)) = self.common.regions.plain(range, rights, station.id) else {
            return false;
        };
        if writes {
            let Some((payload, rest)) = rest.split_at_checked(len) else { return false };
            memory.fill(payload);
            link.replies.answer(Ok(()));
            *bytes = rest;
        } else if link.replies.may_copy(len) && !link.replies.is_overrun() {
            link.replies.push_result(memory.bytes());
            *bytes = rest;
        } else {
            return false;
        }
        receiver.counters.count(self.resources, writes, len);
        counters.count(self.resources, writes, len);
        station.mark_busy(id);
        true
    }
}
