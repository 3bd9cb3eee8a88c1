//! The engine's endpoints behind one of the application's: just one, unless that is scalable.
//!
//! Each receive context of a scalable endpoint is a *member* with a transport of its own, so that
//! contexts share nothing. The first is the *head*, whose address is the name of all. A transmit
//! context uses a member that is in its worker anyway, or else gets one to itself.

use std::sync::{Arc, Mutex};

use weft_api::{Address, Caps, EndpointOption, Errno, Info, Result};
use weft_domain::{AddressVectorHandle, TableId};
use weft_transport::GRANT_LIMIT;

use super::domain::DomainHandle;
use super::instance::Instance;
use super::{Worker, locked};
use crate::endpoint::Kinship;
use crate::engine::Engine;
use crate::limits::CONTEXTS;

pub struct Family {
    /// By receive context.
    receivers: Vec<Instance>,
    later: Mutex<Later>,
}

/// What is added after it has opened.
#[derive(Default)]
struct Later {
    /// The members that only transmit, each with the index of the context that it was opened for.
    senders: Vec<(usize, Instance)>,
    /// What each of those gets when it opens.
    vector: Option<Arc<AddressVectorHandle<Engine>>>,
    options: Vec<(EndpointOption, usize)>,
}

/// What describes a later member: it is on the head's interface, at any address there.
fn beside(head: &Info) -> Info {
    let mut info = head.clone();
    info.src_addr = head.src_addr.as_ref().and_then(Address::to_socket).map(|mut socket| {
        socket.set_port(0);
        socket.into()
    });
    info
}

/// A member's address, as peers are told it.
fn address_of(member: &Instance, domain: &DomainHandle) -> Result<Arc<[u8]>> {
    let address =
        domain.core.addressing().canonical(&member.with(|it| it.transport().address()))?;
    if address.len() > GRANT_LIMIT {
        let fault = format!("the address of a scalable endpoint has at most {GRANT_LIMIT} bytes");
        return Err(Errno::EINVAL.because(fault));
    }
    Ok(Arc::from(&*address))
}

impl Family {
    pub fn open(domain: &DomainHandle, info: &Info, receivers: usize) -> Result<Self> {
        let head = Instance::open(domain, info, None)?;
        let (id, later) = (head.id, Mutex::default());
        let mut family = Self { receivers: vec![head], later };
        for _ in 1..receivers {
            family.receivers.push(Instance::open(domain, &beside(info), Some(id))?);
        }
        Ok(family)
    }

    pub fn head(&self) -> &Instance {
        &self.receivers[0]
    }

    pub fn receivers(&self) -> &[Instance] {
        &self.receivers
    }

    /// All its members so far.
    pub fn members(&self) -> Vec<Instance> {
        let senders = &locked(&self.later).senders;
        self.receivers.iter().chain(senders.iter().map(|(_, it)| it)).cloned().collect()
    }

    pub fn bind_addresses(&self, vector: &Arc<AddressVectorHandle<Engine>>) -> TableId {
        locked(&self.later).vector = Some(vector.clone());
        self.receivers[1..].iter().for_each(|member| _ = member.bind_addresses(vector));
        self.head().bind_addresses(vector)
    }

    /// Sets one of the transports' own options.
    pub fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        let set = |member: &Instance| member.with(|it| it.parts().1.set_option(option, value));
        self.members().iter().try_for_each(set)?;
        let options = &mut locked(&self.later).options;
        options.retain(|(known, _)| *known != option);
        options.push((option, value));
        Ok(())
    }

    /// Enables the members after the head, and has that tell peers of them.
    pub fn enable_later_members(&self, domain: &DomainHandle) -> Result<()> {
        let (name, mut addresses) = (address_of(self.head(), domain)?, Vec::new());
        for (number, member) in (1..).zip(&self.receivers[1..]) {
            member.with(|it| it.state.routes.set_kinship(Kinship::Member(number, name.clone())));
            member.enable()?;
            addresses.push(address_of(member, domain)?);
        }
        self.head().with(|head| head.state.routes.set_kinship(Kinship::Head(addresses)));
        Ok(())
    }

    /// The member through which a transmit context sends. It is in that worker afterwards.
    pub fn sender_for(
        &self,
        (domain, info): (&DomainHandle, &Info),
        (index, worker): (usize, &Worker),
    ) -> Result<Instance> {
        let Later { senders, vector, options } = &mut *locked(&self.later);
        let own = senders.iter().find(|(known, _)| *known == index).map(|(_, member)| member);
        let all = self.receivers.iter().chain(senders.iter().map(|(_, member)| member));
        let near = self.receivers.get(index).into_iter().chain(all).find(|it| it.worker.is(worker));
        // A group's operations are all the head's.
        let head = info.caps.contains(Caps::COLLECTIVE).then(|| self.head());
        if let Some(member) = head.or(own).or(near) {
            member.worker.join(worker);
            return Ok(member.clone());
        }
        let (name, mut info) = (address_of(self.head(), domain)?, beside(info));
        info.caps = (info.caps - Caps::REMOTE_READ - Caps::REMOTE_WRITE) | Caps::READ | Caps::WRITE;
        let member = Instance::open(domain, &info, Some(self.head().id))?;
        let peer_to_peer = self.head().with(|it| it.state.rendezvous.transfers.peer_to_peer());
        vector.iter().for_each(|vector| _ = member.bind_addresses(vector));
        member.worker.join(worker);
        let prepared = member.with(|endpoint| {
            let (state, transport) = endpoint.parts();
            state.routes.set_kinship(Kinship::Member((CONTEXTS + index) as u8, name));
            state.rendezvous.transfers.allow_peer_to_peer(peer_to_peer);
            options.iter().try_for_each(|&(option, value)| transport.set_option(option, value))
        });
        prepared.and_then(|()| member.enable()).inspect_err(|_| member.remove())?;
        senders.push((index, member.clone()));
        Ok(member)
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let members = self.members();
        members.iter().for_each(Instance::begin_close);
        // A peer takes the end of its last link for that of the whole, so all calls get through first.
        members.iter().for_each(Instance::part);
        members.iter().for_each(Instance::remove);
    }
}
