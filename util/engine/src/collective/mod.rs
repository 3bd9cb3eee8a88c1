//! Collective operations, carried by tagged messages in a receive context of their own.
//!
//! A group runs one operation at a time, each with a tag of its own, and messages between two
//! members stay in order. A member that meets an error still plays its remaining rounds, and passes
//! the error on as immediate data: nobody is left waiting for it.

mod plan;
#[allow(unsafe_code)]
mod run;

use std::collections::VecDeque;

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{AtomicClass, AtomicOp, CollectiveOp, Datatype, Errno, PeerId, Result, Token};
use weft_domain::{QueueId, Resources};

use crate::engine::{Engine, View};
use crate::inbox::Inbox;
use crate::limits::COLLECTIVE_BYTES;
use crate::port::{COLLECTIVE_CONTEXT, PortId, Receiver};
use crate::report::{Owner, Reporter};
use crate::routes::unknown_peer;
use run::Running;

#[derive(Default)]
pub struct Groups {
    groups: Slab<Group>,
    /// The groups that have an operation.
    active: Vec<usize>,
    /// Whether a group may have news that was collected on another's turn.
    passed_over: bool,
    /// How often each endpoint has joined each list of members.
    joins: HashMap<(PortId, u64), u64>,
}

struct Group {
    /// Posts to the collective context, and reports to `queue`.
    view: View,
    queue: QueueId,
    members: Vec<PeerId>,
    rank: usize,
    /// That of the present operation.
    tag: u64,
    /// The endpoint's count of closed links when it joined.
    closed: u64,
    operations: VecDeque<Running>,
    /// Whether the application has let go of it.
    left: bool,
}

impl Groups {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn has_news(&self, resources: &Resources) -> bool {
        self.is_active() && self.passed_over
            || self.active.iter().any(|&slot| !resources[self.groups[slot].queue].is_empty())
    }

    pub fn leave(&mut self, slot: usize) {
        self.groups[slot].left = true;
        if self.groups[slot].operations.is_empty() {
            self.groups.remove(slot);
        }
    }

    pub fn forget_port(&mut self, port: PortId) {
        self.active.retain(|&slot| self.groups[slot].view.port != port);
        self.groups.retain(|_, group| group.view.port != port);
        self.joins.retain(|(joined, _), _| *joined != port);
    }
}

/// The most elements in one such operation.
pub fn limit(kind: CollectiveOp, datatype: Datatype, op: AtomicOp) -> Result<usize> {
    let reduces = matches!(
        kind,
        CollectiveOp::REDUCE | CollectiveOp::ALLREDUCE | CollectiveOp::REDUCE_SCATTER
    );
    match datatype.size() {
        _ if kind == CollectiveOp::BARRIER => Ok(0),
        Some(size @ 1..)
            if kind.name().is_some()
                && (!reduces || weft_atomics::supports(AtomicClass::Base, datatype, op)) =>
        {
            Ok(COLLECTIVE_BYTES / 2 / size)
        }
        _ => Err(Errno::EOPNOTSUPP.because(format!("there is no {kind} of {datatype} with {op}"))),
    }
}

impl Engine {
    /// Gives an endpoint the receive context of collectives, whose transfers report to `queue`.
    pub fn prepare_collectives(&mut self, port: PortId, queue: QueueId) {
        let station = &mut self.ports[port].station;
        let reporter = Reporter { queue: Some(queue), ..Reporter::default() };
        let inbox =
            self.common.inboxes.insert(Inbox { reporter, table: station.table, ..Inbox::new() });
        station.collective_receiver =
            Some(Receiver { inbox, shared: false, reporter, counters: Default::default() });
    }

    /// Starts to join a group, and returns its slot. `own` is the endpoint's canonical address.
    pub fn join(
        &mut self,
        resources: &mut Resources,
        port: PortId,
        own: &[u8],
        members: &[PeerId],
        token: Token,
    ) -> Result<usize> {
        let station = &self.ports[port].station;
        let (Some(Receiver { inbox, reporter, .. }), Some(table)) =
            (station.collective_receiver, station.table)
        else {
            return Err(Errno::EOPNOTSUPP.because("the endpoint was not opened with FI_COLLECTIVE"));
        };
        let (Some(queue), Some(_)) = (reporter.queue, &station.events) else {
            return Err(Errno::ENOEQ.because("joining needs an event queue"));
        };
        let table = &resources[table];
        let entries =
            members.iter().map(|&member| table.entry(member).ok_or_else(|| unknown_peer(member)));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let rank = table.find(own).and_then(|own| entries.iter().position(|&entry| entry == own));
        let rank = rank
            .ok_or_else(|| Errno::EINVAL.because("the endpoint's own address is not in the set"))?;

        // Every member derives the same tag: FNV-1a of the addresses, plus earlier such joins.
        let fold = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let list = entries.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &entry| {
            table.address(entry).iter().fold(hash, fold)
        });
        let joins = self.groups.joins.entry((port, list)).or_default();
        *joins += 1;
        let view = View {
            port,
            inbox: Some(inbox),
            send: reporter,
            read: reporter,
            write: reporter,
            owner: Owner::Endpoint,
            directed: [true; 2],
            context: Some(COLLECTIVE_CONTEXT),
        };
        let tag = list.wrapping_add(*joins);
        let group = Group {
            view,
            queue,
            members: members.to_vec(),
            rank,
            tag,
            closed: station.directory.closed,
            operations: VecDeque::new(),
            left: false,
        };
        let slot = self.groups.groups.insert(group);
        self.enqueue(resources, slot, Running::join(rank, members.len(), token));
        Ok(slot)
    }
}
