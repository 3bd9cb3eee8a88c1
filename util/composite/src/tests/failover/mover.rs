//! Direct transfers from host 0, one at a time, and the check of what each has left in memory.

use std::sync::Arc;

use weft_api::{Access, Placement, Segment};
use weft_transport::{
    GRANT_LIMIT, Local, Network, RegionSegment, Registered, Remote, RemoteMemory, Start, Ticket,
    Transfer, Transport,
};
use weft_transport_kit::pattern;

use super::host::LINK;
use super::net::Net;
use crate::rails::Bundle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Write,
    Read,
    Payload,
}

/// It must outlive its net.
pub struct Mover {
    /// Each host's region, which is dropped before its memory.
    pub regions: [Option<Box<dyn Registered>>; 2],
    memory: [Vec<u8>; 2],
    grant: Vec<u8>,
    ticket: Ticket,
    under_way: Option<(Way, usize, Start)>,
    /// What the memory was when the last transfer ended.
    at_rest: [Vec<u8>; 2],
}

fn written(write: impl FnOnce(&mut [u8; GRANT_LIMIT]) -> Option<usize>) -> Vec<u8> {
    let mut room = [0; GRANT_LIMIT];
    let len = write(&mut room).unwrap_or(0);
    room[..len].to_vec()
}

impl Mover {
    pub fn new(net: &Net, len: usize) -> Self {
        let bundle = Bundle(net.worlds.iter().map(|world| Arc::new(world.clone()) as _).collect());
        let mut memory = [vec![0; len], vec![0; len]];
        let regions = memory.each_mut().map(|bytes| {
            let (segment, placement) = (Segment::from(&mut bytes[..]), Placement::HOST);
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            // SAFETY: see `regions`.
            unsafe {
                bundle.register(
                    RegionSegment { segment, placement, dmabuf: None, is_part: false },
                    access,
                )
            }
        });
        let grant = written(|room| regions[1].as_ref()?.grant(room, &Default::default()));
        Self { regions, at_rest: memory.clone(), memory, grant, ticket: Ticket(0), under_way: None }
    }

    pub fn is_busy(&self) -> bool {
        self.under_way.is_some()
    }

    fn contents(&self, len: usize) -> &'static [u8] {
        pattern(self.ticket.0 as usize, len)
    }

    /// Moves fresh contents for the first `len` bytes.
    pub fn start(&mut self, net: &mut Net, way: Way, len: usize) {
        assert!(!self.is_busy() && self.memory == self.at_rest, "an old transfer touched memory");
        self.ticket.0 += 1;
        let contents = self.contents(len);
        self.memory[usize::from(way != Way::Write)][..len].copy_from_slice(contents);
        let [ours, theirs] = [0, 1].map(|side| Local {
            segment: Segment { base: self.memory[side].as_mut_ptr(), len },
            placement: Placement::HOST,
            region: self.regions[side].as_deref(),
        });
        // SAFETY: the memory outlives the net, and is changed only between transfers.
        let start = unsafe {
            let offer = written(|room| match way {
                Way::Payload => net.hosts[1].transport().offer(LINK, self.ticket, theirs, room),
                _ => None,
            });
            let remote = match way {
                Way::Payload => Remote::Payload(&offer),
                _ => Remote::Region { grant: &self.grant, offset: 0 },
            };
            let transfer = Transfer { writes: way == Way::Write, local: ours, remote, more: false };
            net.hosts[0].transport().start(LINK, self.ticket, transfer)
        };
        self.under_way = Some((way, len, start));
    }

    /// Whether the transfer has succeeded, once it has ended.
    pub fn outcome(&self, net: &Net) -> Option<bool> {
        match self.under_way?.2 {
            Start::UnderWay => {
                let ended = net.hosts[0].ledger.ended.iter().find(|it| it.0 == self.ticket);
                ended.map(|(_, outcome)| outcome.is_ok())
            }
            start => Some(start == Start::Done),
        }
    }

    /// The same, and checks the memory. From then on any touch of it shows.
    pub fn finish(&mut self, net: &mut Net) -> Option<bool> {
        let has_succeeded = self.outcome(net)?;
        let (way, len, _) = self.under_way.take()?;
        let is_whole = self.memory.iter().all(|bytes| bytes[..len] == *self.contents(len));
        assert!(is_whole || !has_succeeded, "a {way:?} of {len} bytes lost some");
        net.hosts[1].rails.iter_mut().for_each(|rails| rails.revoke(self.ticket));
        assert!(net.worlds.iter().all(|world| world.exposed() == 0), "a payload stays exposed");
        self.memory.iter_mut().zip(1..).for_each(|(bytes, fill)| bytes.fill(fill));
        self.at_rest = self.memory.clone();
        Some(has_succeeded)
    }
}
