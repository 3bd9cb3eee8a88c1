//! One transport over several, which stripes long writes and keeps their order.
//!
//! An endpoint's address is that of its first rail, the *main* one. Peers learn of the others from
//! a hello, and dial them when they first have something long to send.

#![forbid(unsafe_code)]

mod bonds;
mod frame;
mod receive;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Address, Addressing, Errno, Info, Lookup, Result};
use weft_transport::{LinkId, Network, Sink, Transport, Written};

use self::bonds::{Bonds, WINDOW};
use self::frame::{BODY_LIMIT, HEADER, Hello, Item, Kind, RAIL_LIMIT, Reader};
use self::receive::Receiver;
use crate::{Descriptors, Member};

/// Writes up to this long stay on the main rail, and no stripe is cut shorter.
const SHORTEST_STRIPE: usize = 16 << 10;
/// A head up to this long is copied behind the frame's header.
const HEAD_LIMIT: usize = 120;

/// Opens one domain over these members, at the address of the composite `info`.
pub fn bundle(below: &dyn Lookup, members: &[Member], info: &Info) -> Result<Arc<dyn Network>> {
    if !(1..=RAIL_LIMIT).contains(&members.len()) {
        let count = members.len();
        return Err(
            Errno::EINVAL.because(format!("there can be 1 to {RAIL_LIMIT} rails, not {count}"))
        );
    }
    let open = |(rail, member): (usize, &Member)| member.network(below, info, rail == 0);
    Ok(Arc::new(Bundle(members.iter().enumerate().map(open).collect::<Result<_>>()?)))
}

pub struct Bundle(pub Vec<Arc<dyn Network>>);

impl Network for Bundle {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.0[0].addressing()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let mut info = info.clone();
        let mut rails = Vec::new();
        for network in &self.0 {
            rails.push(network.open(&info)?);
            info.src_addr = None;
        }
        let mut seed = [0; 4];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let addresses = rails[1..].iter().map(|rail| rail.address()).collect();
        Ok(Box::new(Rails {
            descriptors: Descriptors::of(&rails)?,
            addressing: self.0.iter().map(|network| network.addressing()).collect(),
            rails,
            state: Bonds::new(addresses, u32::from_ne_bytes(seed)),
        }))
    }
}

struct Rails {
    rails: Vec<Box<dyn Transport>>,
    addressing: Vec<Arc<dyn Addressing>>,
    state: Bonds,
    descriptors: Descriptors,
}

impl Rails {
    /// Dials the rails that both ends have. One that cannot be reached is left out.
    #[cold]
    fn dial(&mut self, bond: usize, hello: &Hello) {
        for (rail, address) in (1..self.rails.len()).zip(&hello.rails) {
            let address = self.addressing[rail].canonical(address);
            match address.and_then(|address| self.rails[rail].connect(&address)) {
                Ok(link) => {
                    let lane = self.state.add_lane(rail, link);
                    self.state.lanes[lane].is_outbound = true;
                    self.state.attach(lane, bond);
                    self.state.send(lane, Kind::Join, 0, &hello.token.to_le_bytes());
                }
                Err(error) => tracing::warn!("rail {rail} is left out for one peer: {error}"),
            }
        }
    }

    /// Offers a lane's backlog to its rail. Returns whether the rail holds some of it back.
    fn send_backlog(&mut self, lane: usize) -> bool {
        let lane = &mut self.state.lanes[lane];
        let Some(link) = lane.link.filter(|_| lane.is_open && !lane.backlog.is_empty()) else {
            return false;
        };
        let written = self.rails[lane.rail].write(link, &[], lane.backlog.make_contiguous(), false);
        lane.backlog.drain(..written.taken);
        written.held
    }

    /// Sends backlogs, and closes and frees lanes.
    fn settle(&mut self) {
        let mut pending = std::mem::take(&mut self.state.pending);
        pending.retain(|&id| {
            self.send_backlog(id);
            let lane = &mut self.state.lanes[id];
            match lane.link {
                Some(_) if lane.is_open && !lane.backlog.is_empty() => return true,
                Some(link) if lane.closing && !lane.closed => {
                    lane.closed = true;
                    self.rails[lane.rail].close(link);
                }
                None if lane.bond.is_none() => drop(self.state.lanes.remove(id)),
                _ => {}
            }
            false
        });
        self.state.pending = pending;
    }

    /// Writes one data frame. If the rail takes any of it, the rest goes into the backlog.
    fn write_frame(
        &mut self,
        bond: usize,
        lane: usize,
        head: &[u8],
        body: &[u8],
        more: bool,
    ) -> Written {
        let held = self.send_backlog(lane);
        let (state, ready) = (&mut self.state.bonds[bond], &mut self.state.lanes[lane]);
        let len = head.len() + body.len();
        let has_room = ready.backlog.is_empty() && state.uncredited + HEADER + len <= WINDOW;
        let Some(link) = ready.link.filter(|_| has_room) else { return Written { taken: 0, held } };

        let mut start = [0; HEADER + HEAD_LIMIT];
        let start = &mut start[..HEADER + head.len()];
        start[..HEADER].copy_from_slice(&frame::header(Kind::Data, len, state.next_out));
        start[HEADER..].copy_from_slice(head);
        let written = self.rails[ready.rail].write(link, start, body, more);
        if written.taken == 0 {
            return Written { taken: 0, held: held | written.held };
        }
        state.next_out = state.next_out.wrapping_add(1);
        state.uncredited += HEADER + len;
        let is_cut = written.taken < HEADER + len;
        if is_cut {
            ready.backlog.extend(&start[written.taken.min(start.len())..]);
            ready.backlog.extend(&body[written.taken.saturating_sub(start.len())..]);
            self.state.note_pending(lane);
        }
        Written { taken: len, held: held | written.held | is_cut }
    }

    fn write_stripes(&mut self, bond: usize, mut head: &[u8], mut body: &[u8]) -> Written {
        if let Some(hello) = self.state.bonds[bond].hello.take() {
            self.dial(bond, &hello);
        }
        let lanes = self.state.bonds[bond].usable.len();
        let stripe = body.len().div_ceil(lanes).clamp(SHORTEST_STRIPE, BODY_LIMIT - HEAD_LIMIT);
        let (mut total, mut refusals) = (Written::default(), 0);
        while !body.is_empty() && refusals < lanes {
            let state = &mut self.state.bonds[bond];
            state.turn = (state.turn + 1) % lanes;
            let (lane, (part, rest)) =
                (state.usable[state.turn], body.split_at(stripe.min(body.len())));
            let written = self.write_frame(bond, lane, head, part, false);
            total = Written { taken: total.taken + written.taken, held: total.held | written.held };
            if written.taken == 0 {
                refusals += 1;
            } else {
                (head, body, refusals) = (&[], rest, 0);
            }
        }
        total
    }

    fn drive(&mut self, sink: &mut dyn Sink, step: impl Fn(&mut dyn Transport, &mut dyn Sink)) {
        for (rail, transport) in self.rails.iter_mut().enumerate() {
            step(&mut **transport, &mut Receiver { rail, state: &mut self.state, sink });
        }
        self.settle();
        self.state.report_ends(sink);
    }
}

impl Transport for Rails {
    fn address(&self) -> Address {
        self.rails[0].address()
    }

    fn eager_limit(&self) -> usize {
        self.rails[0].eager_limit()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let link = self.rails[0].connect(peer)?;
        Ok(LinkId(self.state.add_bond(link) as u32))
    }

    fn close(&mut self, link: LinkId) {
        self.state.abort(link.0 as usize, Errno::ESHUTDOWN.into());
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        let bond = link.0 as usize;
        let Some(state) = self.state.bonds.get(bond).filter(|state| state.broken.is_none()) else {
            return Written::default();
        };
        if head.len() > HEAD_LIMIT {
            let first = self.write(link, &[], head, more);
            if first.taken < head.len() {
                return first;
            }
            let second = self.write(link, &[], body, more);
            return Written { taken: first.taken + second.taken, held: first.held | second.held };
        }
        match body.len() {
            0 if head.is_empty() => Written::default(),
            ..=SHORTEST_STRIPE => self.write_frame(bond, state.lanes[0], head, body, more),
            _ => self.write_stripes(bond, head, body),
        }
    }

    fn flush(&mut self) -> bool {
        self.settle();
        self.rails
            .iter_mut()
            .fold(!self.state.pending.is_empty(), |stays, rail| rail.flush() | stays)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.progress(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.upkeep(now, sink));
        self.flush();
    }

    fn deadline(&self) -> Option<Instant> {
        self.rails.iter().filter_map(|rail| rail.deadline()).min()
    }

    fn drained(&self) -> bool {
        self.state.pending.is_empty() && self.rails.iter().all(|rail| rail.drained())
    }

    fn awaits_input(&self) -> bool {
        self.state.bonds.iter().any(|(_, bond)| bond.uncredited + HEADER + BODY_LIMIT > WINDOW)
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.state.ended.is_empty() && self.rails.iter_mut().all(|rail| rail.arm())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptors.sleep()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptors.upkeep())
    }
}

pub fn fuzz(mut bytes: &[u8]) {
    let mut reader = Reader::default();
    while let Ok(Some(item)) = reader.next(&mut bytes) {
        if let Item::Control { value, body, .. } = item
            && let Ok(hello) = Hello::decode(value, &body)
        {
            assert_eq!(hello.encode(), body);
        }
    }
}
