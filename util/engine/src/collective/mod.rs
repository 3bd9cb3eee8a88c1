//! Collective operations, carried by tagged messages in a receive context of their own.
//!
//! A group runs one operation at a time, each with a tag of its own, and messages between two
//! members stay in order. A member that meets an error still plays its remaining rounds, and passes
//! the error on as immediate data: nobody is left waiting for it.

mod group;
mod plan;
#[allow(unsafe_code)]
mod running;

use hashbrown::HashMap;
use weft_api::{Collective, Context, Errno, Event, Flags, PeerId, Result, Token, headroom};
use weft_domain::{Id, IdMap, Resources};

use self::group::{Group, UNAWAITED};
use self::running::Running;
pub use self::running::limit;
use crate::completion::{Bindings, EndpointId, TxId, unknown_peer};
use crate::endpoint::EndpointSet;
use crate::limits::QUEUED_COLLECTIVES;

/// About the most that a group, or the plan of an operation, holds for each member.
const BYTES_PER_MEMBER: usize = 128;

/// The groups that the endpoints of a worker have joined.
#[derive(Default)]
pub struct Groups {
    groups: IdMap<Group>,
    /// The groups that have an operation.
    active: Vec<Id>,
    /// Whether a group may have news that was collected on another's turn.
    passed_over: bool,
    /// How often each endpoint has joined each list of members.
    joins: HashMap<(EndpointId, u64), u64>,
}

impl Groups {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Takes over the groups of another worker.
    pub fn absorb(&mut self, other: Self) {
        self.groups.absorb(other.groups);
        self.active.extend(other.active);
        self.passed_over |= other.passed_over;
        self.joins.extend(other.joins);
    }

    pub fn has_news(&self, resources: &Resources) -> bool {
        self.is_active() && self.passed_over
            || self.active.iter().any(|&id| !resources[self.groups[id].queue()].is_empty())
    }

    /// Starts to join a group, and returns its name. `own` is the endpoint's canonical address.
    /// One that is no member has nothing to join, though it must call if it is in the parent group.
    pub fn join(
        &mut self,
        (set, resources): (&mut EndpointSet, &mut Resources),
        (endpoint, own): (EndpointId, &[u8]),
        members: &[PeerId],
        token: Token,
    ) -> Result<Option<Id>> {
        let state = &set[endpoint].state;
        let (Some(binding), Some(table)) = (state.rx.collective(), state.rx.table()) else {
            return Err(Errno::EOPNOTSUPP.because("the endpoint was not opened with FI_COLLECTIVE"));
        };
        if !state.has_events() {
            return Err(Errno::ENOEQ.because("joining needs an event queue"));
        }
        headroom::charge(members.len().saturating_mul(BYTES_PER_MEMBER))?;
        let table = &resources[table];
        let entries =
            members.iter().map(|&member| table.entry(member).ok_or_else(|| unknown_peer(member)));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let rank = table.find(own).and_then(|own| entries.iter().position(|&entry| entry == own));
        let Some(rank) = rank else {
            state.push_event(|_| Ok(Event::Joined { source: token }));
            return Ok(None);
        };

        // Every member derives the same tag: FNV-1a of the addresses, plus earlier such joins.
        let fold = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let list = entries.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &entry| {
            table.address(entry).unwrap_or_default().without_scope().iter().fold(hash, fold)
        });
        let joins = self.joins.entry((endpoint, list)).or_default();
        *joins += 1;
        let group = Group::new((state, binding), (members, rank), list.wrapping_add(*joins));
        let id = self.groups.insert(resources.new_id(), group);
        self.enqueue(set, resources, id, Running::join(rank, members.len(), token));
        Ok(Some(id))
    }

    pub fn leave(&mut self, id: Id) {
        self.groups[id].leave();
        if self.groups[id].operations() == 0 {
            self.groups.remove(id);
        }
    }

    /// A transmit context is closing.
    pub fn disown(&mut self, tx: TxId) {
        self.active.iter().for_each(|&id| self.groups[id].disown(tx));
    }

    pub fn forget_endpoint(&mut self, endpoint: EndpointId) {
        self.active.retain(|&id| self.groups[id].endpoint() != endpoint);
        let own = self.groups.iter().filter(|(_, group)| group.endpoint() == endpoint);
        for id in own.map(|(id, _)| id).collect::<Vec<_>>() {
            self.groups.remove(id);
        }
        self.joins.retain(|(joined, _), _| *joined != endpoint);
    }

    /// # Safety
    /// As for posting the operation.
    #[allow(unsafe_code)]
    pub unsafe fn post(
        &mut self,
        set: &mut EndpointSet,
        resources: &mut Resources,
        bindings: &Bindings,
        collective: &Collective<'_>,
    ) -> Result<()> {
        let id = Id::from_bits(collective.group.0);
        let group = (self.groups.get(id))
            .filter(|group| group.endpoint() == bindings.endpoint && !group.has_left())
            .ok_or_else(|| Errno::EINVAL.because("the endpoint is no member of that group"))?;
        let report = bindings.send.report(collective.context, Flags::COLLECTIVE, collective.flags);
        bindings.send.admit(resources, set.worker.holds_senders_back)?;
        headroom::charge(group.members().0.len() * BYTES_PER_MEMBER)?;
        let devices = set.worker.devices.as_deref();
        // SAFETY: the caller's promise.
        let running = unsafe { Running::post(collective, group.members(), report, devices) }?;
        if group.operations() >= QUEUED_COLLECTIVES {
            return Err(Errno::EAGAIN.into());
        }
        self.enqueue(set, resources, id, running);
        Ok(())
    }

    fn enqueue(
        &mut self,
        set: &mut EndpointSet,
        resources: &mut Resources,
        id: Id,
        running: Running,
    ) {
        if self.groups[id].operations() == 0 {
            self.active.push(id);
        }
        self.groups[id].push(running);
        self.advance(set, resources);
    }

    /// Takes every step that can be taken.
    #[inline(never)]
    pub fn advance(&mut self, set: &mut EndpointSet, resources: &mut Resources) {
        self.passed_over = false;
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            loop {
                self.collect_transfers(resources, id);
                if !self.groups[id].step(set, resources, Context(id.to_bits() as usize)) {
                    break;
                }
            }
            if self.groups[id].operations() > 0 {
                index += 1;
                continue;
            }
            self.active.swap_remove(index);
            if self.groups[id].has_left() {
                self.groups.remove(id);
            }
        }
    }

    /// Takes note of finished transfers. The queue is the endpoint's, so they may be any group's.
    fn collect_transfers(&mut self, resources: &mut Resources, id: Id) {
        let queue = self.groups[id].queue();
        while let Some(outcome) = resources[queue].pop() {
            let (context, error) = match outcome {
                Ok(entry) if entry.flags.contains(Flags::REMOTE_CQ_DATA) => {
                    let errno = Errno::from_raw(entry.data as i32);
                    (entry.context, Some(errno.because("the operation failed at another member")))
                }
                Ok(entry) => (entry.context, None),
                Err(failure) => (failure.completion.context, Some(failure.error)),
            };
            if context != UNAWAITED {
                let owner = Id::from_bits(context.0 as u64);
                self.groups[owner].transfer_ended(error);
                self.passed_over |= owner != id;
            }
        }
    }
}
