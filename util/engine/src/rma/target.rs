//! The target's side of reads, writes and atomics. A refused access changes no memory, is answered
//! with an error, and leaves the link as it was.

use weft_api::{Access, AtomicClass, AtomicOp, Completion, Errno, Flags, PeerId, Result};
use weft_domain::{QueueId, Resources};
use weft_transport::{GRANT_LIMIT, LinkId};

use super::long::{LongAccesses, LongRead, ReadProgress};
use super::region::{Regions, Span};
use crate::completion::{EndpointId, RxBindings};
use crate::limits::{ATOMIC, UNREAD};
use crate::link::{Links, Outlet, Step};
use crate::memory::{Pool, RegionMemory, WORDWISE, take};
use crate::wire::{Arithmetic, Frame, Remote, Violation};

/// Serves peers for one endpoint. It has no state of its own, and borrows the owners that take part.
pub struct Target<'a> {
    pub endpoint: EndpointId,
    pub rx: &'a RxBindings,
    pub links: &'a mut Links,
    pub long: &'a mut LongAccesses,
    pub immediates: &'a mut Immediates,
    pub regions: &'a mut Regions,
    pub pool: &'a mut Pool,
    pub resources: &'a mut Resources,
}

/// Where the payload of an access goes, if it did not come whole with its head.
pub enum Incoming {
    /// Into regions, piece by piece.
    Write(Remote, Span),
    /// A write that is stored once it is whole, so that no word of it is torn.
    ShortWrite(Remote, Vec<u8>),
    /// The inputs of an atomic operation, which is applied once they are whole.
    Atomic(Remote, Arithmetic, Vec<u8>),
    /// Nowhere.
    Refused(Errno),
}

/// The entries of immediate data that must not overtake messages which are kept unread.
#[derive(Default)]
pub struct Immediates(Option<Vec<(QueueId, Completion, PeerId)>>);

impl Immediates {
    /// Keeps entries from their queues, until [`take`](Self::take).
    pub fn withhold(&mut self) {
        self.0 = Some(Vec::new());
    }

    pub fn take(&mut self) -> Vec<(QueueId, Completion, PeerId)> {
        self.0.take().unwrap_or_default()
    }
}

impl Target<'_> {
    /// Checks that there is room for the immediate data.
    fn check_room(&self, data: Option<u64>) -> Result<(), Errno> {
        let queue = data.and(self.rx.own().reporter.queue);
        let is_full = queue.is_some_and(|queue| self.resources[queue].holds_successes(UNREAD));
        if is_full { Err(Errno::EOVERRUN) } else { Ok(()) }
    }

    fn check(&mut self, remote: &Remote, rights: Access) -> Result<Span, Errno> {
        self.check_room(remote.data)?;
        self.regions.check(remote, rights, self.rx.head()).inspect_err(|errno| {
            let (len, address) = (remote.len, remote.segments[0].address);
            tracing::info!("refused a peer's access to {len} bytes at {address:#x}: {errno}");
        })
    }

    /// The head of a write has arrived, and `bytes` follow. Takes its payload from them and answers,
    /// or says where the payload goes.
    pub fn write_arrived(
        &mut self,
        id: LinkId,
        remote: &Remote,
        bytes: &mut &[u8],
    ) -> Option<Incoming> {
        let whole = remote.len <= bytes.len();
        if !whole && remote.len <= WORDWISE {
            return Some(Incoming::ShortWrite(*remote, self.pool.take(remote.len)));
        }
        match self.check(remote, Access::REMOTE_WRITE) {
            Ok(span) if whole && !span.is_on_device() => {
                self.regions.write(&span, 0, take(bytes, remote.len), RegionMemory::write);
                self.write_ended(id, remote, &span, Ok(()));
                None
            }
            Ok(span) => Some(Incoming::Write(*remote, span)),
            Err(errno) => Some(Incoming::Refused(errno)),
        }
    }

    pub fn long_write_arrived(
        &mut self,
        id: LinkId,
        remote: &Remote,
        landed: usize,
    ) -> Result<(), Violation> {
        let span = self.check(remote, Access::REMOTE_WRITE);
        self.long.add_write(id, (*remote, landed), span)
    }

    /// The head of a piece of `len` bytes has arrived. Says where it goes, and at which offset.
    pub fn piece_arrived(
        &mut self,
        id: LinkId,
        len: usize,
    ) -> Result<(Incoming, usize), Violation> {
        let (remote, span, start) = self.long.start_piece(id, len)?;
        Ok((span.map_or_else(Incoming::Refused, |span| Incoming::Write(remote, span)), start))
    }

    /// A write of `len` bytes has gone directly, and this is its immediate data.
    pub fn notice_arrived(&mut self, id: LinkId, len: usize, data: u64) {
        let outcome = self.check_room(Some(data));
        if outcome.is_ok() {
            self.data_arrived(id, len, data);
        }
        self.links.replies(id).answer(outcome);
    }

    /// A direct write has landed, and brought its immediate data along.
    pub fn data_arrived(&mut self, id: LinkId, len: usize, data: u64) {
        self.report(id, (Flags::RMA | Flags::REMOTE_WRITE, len, data));
    }

    pub fn ask_arrived(&mut self, id: LinkId, key: u64) {
        let mut room = [0; GRANT_LIMIT];
        let frame = match self.regions.grant(key, (self.endpoint, id), &mut room) {
            Some((terms, grant)) => Frame::Grant { key, terms, grant },
            None => Frame::Revoke { key, was_granted: false },
        };
        self.links.reply(id, frame);
    }

    /// As [`write_arrived`](Self::write_arrived), for an atomic operation.
    pub fn atomic_arrived(
        &mut self,
        id: LinkId,
        (remote, arithmetic): (&Remote, Arithmetic),
        bytes: &mut &[u8],
    ) -> Result<Option<(Incoming, usize)>, Violation> {
        let Arithmetic { class, datatype, op } = arithmetic;
        if remote.len > ATOMIC || !weft_atomics::supports(class, datatype, op) {
            return Err("an atomic operation that it should have refused");
        }
        let (operands, comparands) = arithmetic.inputs(remote.len);
        let len = operands + comparands;
        if len > bytes.len() {
            return Ok(Some((Incoming::Atomic(*remote, arithmetic, self.pool.take(len)), len)));
        }
        self.apply(id, remote, arithmetic, take(bytes, len));
        Ok(None)
    }

    /// All of a payload has arrived; `stored` says whether it reached its region. Answers it.
    pub fn payload_arrived(&mut self, id: LinkId, incoming: Incoming, stored: Result<()>) {
        match incoming {
            Incoming::Write(remote, span) => {
                let stored = logged(stored);
                if !self.long.end_piece(id, stored) {
                    self.write_ended(id, &remote, &span, stored);
                }
            }
            Incoming::ShortWrite(remote, payload) => {
                match self.check(&remote, Access::REMOTE_WRITE) {
                    Ok(span) => {
                        let mut rest = &payload[..];
                        let stored = (self.regions.windows(&span))
                            .try_for_each(|window| window.store(take(&mut rest, window.len())));
                        self.write_ended(id, &remote, &span, logged(stored));
                    }
                    Err(errno) => self.links.replies(id).answer(Err(errno)),
                }
                self.pool.give(payload);
            }
            Incoming::Atomic(remote, arithmetic, inputs) => {
                self.apply(id, &remote, arithmetic, &inputs);
                self.pool.give(inputs);
            }
            Incoming::Refused(errno) => {
                if !self.long.end_piece(id, Err(errno)) {
                    self.links.replies(id).answer(Err(errno));
                }
            }
        }
    }

    #[inline]
    fn write_ended(&mut self, id: LinkId, remote: &Remote, span: &Span, stored: Result<(), Errno>) {
        if stored.is_ok() {
            self.count(id, remote, span, Flags::RMA | Flags::REMOTE_WRITE, true);
        }
        self.links.replies(id).answer(stored);
    }

    pub fn read_arrived(&mut self, id: LinkId, remote: &Remote) {
        let (checked, len) = (self.check(remote, Access::REMOTE_READ), remote.len);
        let replies = self.links.replies(id);
        match checked {
            // A probe, which no counter is to see.
            Ok(_) if remote.count == 0 => _ = replies.push(Frame::Reply { len }),
            Ok(span) if replies.may_copy(len) && !span.is_on_device() || len == 0 => {
                let bytes = replies.push(Frame::Reply { len });
                self.regions.windows(&span).for_each(|window| window.append_to(bytes));
                self.count(id, remote, &span, Flags::RMA | Flags::REMOTE_READ, false);
            }
            Ok(span) if replies.may_copy(len) => self.read_device(id, remote, &span),
            Ok(span) => {
                let counters = self.rx.own().counters;
                replies.push_read(self.long.add_read(span, counters, len), len);
            }
            Err(errno) => replies.answer(Err(errno)),
        }
    }

    /// Answers a short read at once, since its initiator holds no atomic back for it.
    #[cold]
    fn read_device(&mut self, id: LinkId, remote: &Remote, span: &Span) {
        let mut result = self.pool.take(remote.len);
        let loaded = self.regions.windows(span).try_for_each(|window| window.load(&mut result));
        let replies = self.links.replies(id);
        match loaded {
            Ok(()) => {
                replies.push(Frame::Reply { len: remote.len }).extend_from_slice(&result);
                self.count(id, remote, span, Flags::RMA | Flags::REMOTE_READ, false);
            }
            Err(error) => {
                tracing::warn!("a peer's read has failed: {error}");
                replies.answer(Err(Errno::EIO));
            }
        }
        self.pool.give(result);
    }

    /// Writes the next run of a long read, and says why to stop, if so. After an error half a frame
    /// has left, and the rest cannot follow.
    pub fn write_read(&mut self, outlet: &mut Outlet<'_>, number: u32) -> Result<Option<Step>> {
        let replies = self.links.replies(outlet.link());
        Ok(match self.long.write_read(outlet, number, self.regions)? {
            ReadProgress::Run { has_room } => (!has_room).then_some(Step::Blocked),
            ReadProgress::Piece => {
                replies.end_piece(None);
                Some(Step::Piece)
            }
            ReadProgress::Ended(LongRead { revoked: true, .. }) => {
                replies.end_piece(Some(Err(Errno::EKEYREJECTED)));
                None
            }
            ReadProgress::Ended(LongRead { span, counters, len, .. }) => {
                replies.end_piece(Some(Ok(())));
                counters.count(self.resources, false, len);
                self.regions.count(&span, self.resources, false);
                None
            }
        })
    }

    /// Carries out an atomic operation, and answers it.
    fn apply(&mut self, id: LinkId, remote: &Remote, arithmetic: Arithmetic, inputs: &[u8]) {
        let fetches = arithmetic.class != AtomicClass::Base;
        let len = if fetches { remote.len } else { 0 };
        let mut old = self.pool.take(len);
        old.resize(len, 0);
        match self.try_apply(remote, arithmetic, inputs, &mut old) {
            Ok(span) => {
                let replies = self.links.replies(id);
                match fetches {
                    true => replies.push(Frame::Reply { len }).extend_from_slice(&old),
                    false => replies.answer(Ok(())),
                }
                let kind = if fetches { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
                self.count(
                    id,
                    remote,
                    &span,
                    Flags::ATOMIC | kind,
                    arithmetic.op != AtomicOp::READ,
                );
            }
            Err(errno) => self.links.replies(id).answer(Err(errno)),
        }
        self.pool.give(old);
    }

    fn try_apply(
        &mut self,
        remote: &Remote,
        arithmetic: Arithmetic,
        inputs: &[u8],
        mut old: &mut [u8],
    ) -> Result<Span, Errno> {
        let mut rights = Access::empty();
        rights.set(Access::REMOTE_READ, arithmetic.class != AtomicClass::Base);
        rights.set(Access::REMOTE_WRITE, arithmetic.op != AtomicOp::READ);
        let (span, size) = (self.check(remote, rights)?, arithmetic.datatype.size().unwrap_or(1));
        if !self.regions.windows(&span).all(|window| window.holds_whole_elements(size)) {
            return Err(Errno::EINVAL);
        }
        let (mut operands, mut comparands) = inputs.split_at(arithmetic.inputs(remote.len).0);
        for window in self.regions.windows(&span) {
            let inputs = (take(&mut operands, window.len()), take(&mut comparands, window.len()));
            let old = old.split_off_mut(..window.len()).unwrap_or_default();
            window.apply(arithmetic, inputs, old).map_err(|error| {
                tracing::warn!("a peer's atomic operation has failed: {error}");
                Errno::EIO
            })?;
        }
        Ok(span)
    }

    /// Counts an access that has been made, and reports its immediate data. A fetching atomic is a
    /// read to the endpoint (fi_endpoint(3)), but a write to a region that it `modifies` (fi_mr(3)).
    #[inline]
    fn count(&mut self, id: LinkId, remote: &Remote, span: &Span, kind: Flags, modifies: bool) {
        let is_write = kind.contains(Flags::REMOTE_WRITE);
        self.rx.own().counters.count(self.resources, is_write, remote.len);
        self.regions.count(span, self.resources, modifies);
        if let Some(data) = remote.data {
            self.report(id, (kind, remote.len, data));
        }
    }

    fn report(&mut self, id: LinkId, (flags, len, data): (Flags, usize, u64)) {
        let Some(queue) = self.rx.own().reporter.queue else { return };
        let flags = flags | Flags::REMOTE_CQ_DATA;
        let entry = Completion { flags, len, data, ..Completion::default() };
        let source = self.rx.name_of(self.resources, self.links[id].source());
        match &mut self.immediates.0 {
            Some(withheld) => withheld.push((queue, entry, source)),
            None => self.resources[queue].push(entry, source),
        }
    }
}

/// What a peer is told of a write that has or has not reached its device.
fn logged(stored: Result<()>) -> Result<(), Errno> {
    stored
        .inspect_err(|error| tracing::warn!("a peer's write has failed: {error}"))
        .or(Err(Errno::EIO))
}
