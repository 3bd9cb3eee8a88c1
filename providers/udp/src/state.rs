//! An endpoint's state under its worker's lock: the socket, and the operations that wait.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::{iter, ptr};

use hashbrown::HashMap;
use slab::Slab;
use socket2::SockAddr;
use weft_api::{
    Caps, Completion, Context, Errno, Error, Failure, Flags, Info, PeerId, Result, Segment,
};
use weft_domain::{Resources, TableId};

use crate::group::{self, Membership};
use crate::receive_batch::ReceiveBatch;
use crate::report::Reporter;
use crate::send_batch::{PendingSend, SendBatch};
use crate::socket::{self, Socket};
use crate::{QUEUE_SIZE, SEGMENT_LIMIT, unreachable};

/// A posted receive.
pub struct Posted {
    pub segments: [Segment; SEGMENT_LIMIT],
    pub context: Context,
    pub flags: Flags,
}

pub struct EndpointState {
    pub socket: Socket,
    pub bound: SocketAddr,
    pub table: Option<TableId>,
    pub transmit: Reporter,
    pub receive: Reporter,
    pub enabled: bool,
    pub groups: Slab<Membership>,
    pub caps: Caps,
    pub receive_limit: usize,
    pub posted: VecDeque<Posted>,
    /// The entries of the address vector that have been sent to, in the kernel's form.
    destinations: HashMap<u64, SockAddr>,
    receive_batch: ReceiveBatch,
    send_batch: SendBatch,
    /// Sleepers watch the sockets only while a receive is posted, or they would spin.
    watched: bool,
    /// False while a layer above says that nobody sleeps.
    wakes_on_arrival: bool,
    turn: usize,
}

impl EndpointState {
    pub fn new(info: &Info, address: SocketAddr) -> Result<Self> {
        let socket = socket::bind(address, false)?;
        Ok(Self {
            bound: socket.calls().local_addr()?.as_socket().unwrap_or(address),
            socket,
            table: None,
            transmit: Reporter::default(),
            receive: Reporter::default(),
            enabled: false,
            groups: Slab::new(),
            caps: info.caps,
            receive_limit: info.rx.size.max(QUEUE_SIZE),
            posted: VecDeque::new(),
            destinations: HashMap::new(),
            receive_batch: ReceiveBatch::new(),
            send_batch: SendBatch::default(),
            watched: false,
            wakes_on_arrival: true,
            turn: 0,
        })
    }

    pub fn set_watched(&mut self, resources: &mut Resources, wanted: bool) -> Result<()> {
        let wanted = wanted && self.wakes_on_arrival;
        if self.watched != wanted {
            for socket in sockets(&self.socket, &self.groups) {
                match wanted {
                    true => resources.watch(socket.as_fd())?,
                    false => resources.unwatch(socket.as_fd()),
                }
            }
            self.watched = wanted;
        }
        Ok(())
    }

    pub fn set_wakes_on_arrival(&mut self, resources: &mut Resources, wakes: bool) -> Result<()> {
        self.wakes_on_arrival = wakes;
        self.set_watched(resources, true)
    }

    pub fn send(
        &mut self,
        resources: &mut Resources,
        peer: PeerId,
        parts: &[IoSlice<'_>],
        send: PendingSend,
    ) -> Result<()> {
        let to = match group::index(peer) {
            Some(index) => self.groups.get(index).and_then(Membership::destination),
            None => destination(&mut self.destinations, self.table, resources, peer),
        };
        let to = to.ok_or_else(|| {
            Errno::EINVAL.because(format!("{:#x} is no peer or group to send to", peer.0))
        })?;
        if let Some(queue) = self.transmit.queue.filter(|_| !send.flags.contains(Flags::SILENT)) {
            resources[queue].admit()?;
        }
        let mut report = |send, outcome| report_send(&self.transmit, resources, send, outcome);
        let more = send.flags.contains(Flags::MORE);
        if !self.send_batch.can_join(to, send.len) {
            self.send_batch.flush(&self.socket, &mut report);
            if !self.send_batch.is_empty() {
                return Err(Errno::EAGAIN.into());
            }
            if !more || !SendBatch::can_start(send.len) || !self.socket.has_offloads() {
                match socket::send(&self.socket, to, parts) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error.into()),
                    outcome => report(send, outcome),
                }
                return Ok(());
            }
        }
        self.send_batch.push(to, parts, send);
        if !more {
            self.send_batch.flush(&self.socket, report);
        }
        Ok(())
    }

    pub fn flush(&mut self, resources: &mut Resources) {
        let report = |send, outcome| report_send(&self.transmit, resources, send, outcome);
        self.send_batch.flush(&self.socket, report);
    }

    /// # Safety
    /// The segments stay writable until the receive completes or the endpoint is dropped.
    pub unsafe fn post(&mut self, resources: &mut Resources, posted: Posted) -> Result<()> {
        if self.posted.len() == self.receive_limit {
            return Err(Errno::EAGAIN.into());
        }
        self.set_watched(resources, true)?;
        self.posted.push_back(posted);
        self.deliver(resources);
        Ok(())
    }

    pub fn cancel(&mut self, resources: &mut Resources, context: Context) -> Result<()> {
        let index = self.posted.iter().position(|posted| posted.context == context);
        index.and_then(|index| self.posted.remove(index)).ok_or(Errno::ENOENT)?;
        let entry = Completion { context, flags: Flags::MSG | Flags::RECV, ..Default::default() };
        self.receive.fail(resources, Failure::new(entry, Errno::ECANCELED));
        Ok(())
    }

    pub fn holds_output(&self) -> bool {
        !self.send_batch.is_empty()
    }

    /// All that it receives on.
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        sockets(&self.socket, &self.groups)
    }

    pub fn forget_destination(&mut self, number: u32) {
        self.destinations.remove(&u64::from(number));
    }

    pub fn progress(&mut self, resources: &mut Resources) {
        self.flush(resources);
        if !self.posted.is_empty() {
            // The first socket with input fills the batch, so each gets its turn to be first.
            self.turn = if self.turn < self.groups.len() { self.turn + 1 } else { 0 };
            let all = || sockets(&self.socket, &self.groups);
            all()
                .skip(self.turn)
                .chain(all().take(self.turn))
                .for_each(|socket| self.receive_batch.refill(socket));
            self.deliver(resources);
        }
        if self.socket.may_have_errors() {
            self.report_unreachable(resources);
        }
    }

    #[cold]
    fn report_unreachable(&mut self, resources: &mut Resources) {
        unreachable::drain(&self.socket, |quote| {
            let entry = Completion { flags: Flags::MSG | Flags::RECV, ..Default::default() };
            let failure = Failure::new(entry, Errno::ECONNREFUSED).with_data(quote.into());
            self.receive.fail(resources, failure);
        });
        // The error took the place of what the socket has to give.
        if !self.posted.is_empty() {
            self.receive_batch.refill(&self.socket);
            self.deliver(resources);
        }
    }

    fn deliver(&mut self, resources: &mut Resources) {
        while let Some(posted) = self.posted.front()
            && let Some((datagram, sender)) = self.receive_batch.pop()
        {
            let mut rest = datagram;
            for segment in posted.segments.iter().filter(|segment| segment.len > 0) {
                let part;
                (part, rest) = rest.split_at(rest.len().min(segment.len));
                // SAFETY: whoever posted the receive promised that the segment is writable.
                unsafe { ptr::copy_nonoverlapping(part.as_ptr(), segment.base, part.len()) };
            }
            let entry = Completion {
                context: posted.context,
                flags: Flags::MSG | Flags::RECV,
                len: datagram.len() - rest.len(),
                buffer: posted.segments[0].base.expose_provenance(),
                ..Completion::default()
            };
            let table = self.table.filter(|_| self.caps.contains(Caps::SOURCE));
            let known =
                table.and_then(|id| Some(resources[id].source(resources[id].find(sender)?)));
            let source = known.unwrap_or(PeerId::ANY);
            if !rest.is_empty() {
                let truncated = Failure::new(entry, Errno::ETRUNC);
                self.receive
                    .fail(resources, truncated.with_overflow(rest.len()).with_source(source));
            } else if known.is_none() && self.caps.contains(Caps::SOURCE | Caps::SOURCE_ERR) {
                let unknown = Failure::new(entry, Errno::EADDRNOTAVAIL);
                self.receive.fail(resources, unknown.with_data(sender.into()));
            } else {
                self.receive.succeed(resources, entry, posted.flags, source);
            }
            self.posted.pop_front();
        }
    }
}

fn sockets<'a>(own: &'a Socket, groups: &'a Slab<Membership>) -> impl Iterator<Item = &'a Socket> {
    iter::once(own).chain(groups.iter().filter_map(|(_, group)| group.socket()))
}

fn destination<'a>(
    known: &'a mut HashMap<u64, SockAddr>,
    table: Option<TableId>,
    resources: &Resources,
    peer: PeerId,
) -> Option<&'a SockAddr> {
    use hashbrown::hash_map::Entry;
    let table = &resources[table?];
    let number = table.entry(peer)?;
    Some(match known.entry(number.into()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(table.address(number)?.to_socket()?.into()),
    })
}

fn report_send(
    to: &Reporter,
    resources: &mut Resources,
    send: PendingSend,
    outcome: io::Result<()>,
) {
    let PendingSend { context, flags, len } = send;
    let entry = Completion { context, flags: Flags::MSG | Flags::SEND, len, ..Default::default() };
    match outcome {
        Ok(()) => to.succeed(resources, entry, flags, PeerId::ANY),
        Err(error) => {
            let error = Error::from(error).during("sending a datagram");
            to.fail(resources, Failure::new(Completion { len: 0, ..entry }, error));
        }
    }
}
