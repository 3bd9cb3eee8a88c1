//! The snapshots of several hosts, joined: which process is behind a peer.

use std::collections::HashMap;

use weft_inspect::record::{Endpoint, Peer};
use weft_inspect::{Incarnation, Library};

use crate::snapshot::{Process, Snapshot};
use crate::text;

pub struct Job<'a> {
    /// A process is known by its place here.
    pub members: Vec<Member<'a>>,
    has_several_hosts: bool,
    by_library: HashMap<Library, usize>,
    by_incarnation: HashMap<Incarnation, &'a Endpoint>,
    by_address: HashMap<&'a str, Vec<(usize, &'a Endpoint)>>,
}

pub struct Member<'a> {
    pub snapshot: &'a Snapshot,
    pub process: &'a Process,
}

/// A peer that is in the snapshots. A process that does not answer has no endpoints there.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub member: usize,
    pub endpoint: Option<&'a Endpoint>,
}

impl<'a> Job<'a> {
    pub fn new(hosts: &'a [Snapshot]) -> Self {
        let each = hosts.iter().flat_map(|snapshot| {
            snapshot.processes.iter().map(move |process| Member { snapshot, process })
        });
        let (members, by_library, by_incarnation, by_address) = Default::default();
        let has_several_hosts = hosts.len() > 1;
        let mut job = Self { members, has_several_hosts, by_library, by_incarnation, by_address };
        for member in each {
            let (Process { libraries, endpoints, .. }, place) = (member.process, job.members.len());
            // It is in two of the snapshots.
            let mut known = libraries.iter().filter_map(|library| job.by_library.get(library));
            if known.any(|&known| job.members[known].process.pid == member.process.pid) {
                continue;
            }
            job.by_library.extend(libraries.iter().map(|&library| (library, place)));
            for endpoint in endpoints {
                job.by_incarnation.extend(endpoint.incarnation.map(|it| (it, endpoint)));
                job.by_address.entry(&endpoint.address).or_default().push((place, endpoint));
            }
            job.members.push(member);
        }
        job
    }

    /// The peer of an endpoint of that member.
    pub fn find(&self, member: usize, peer: &Peer) -> Option<Found<'a>> {
        if let Some(incarnation) = peer.incarnation {
            let endpoint = self.by_incarnation.get(&incarnation).copied();
            return Some(Found { member: *self.by_library.get(&incarnation.library())?, endpoint });
        }
        // Several hosts may have one address, such as one on loopback.
        let all = self.by_address.get(peer.address.as_str())?;
        let is_near = |it: &&(usize, _)| {
            std::ptr::eq(self.members[it.0].snapshot, self.members[member].snapshot)
        };
        let &(member, endpoint) =
            all.iter().find(is_near).or(all.first().filter(|_| all.len() == 1))?;
        Some(Found { member, endpoint: Some(endpoint) })
    }

    /// As short as tells it from the others.
    pub fn name(&self, member: usize) -> String {
        let Member { snapshot, process } = self.members[member];
        match process.rank {
            Some(rank) => format!("rank {rank}"),
            None if self.has_several_hosts => {
                format!("pid {} on {}", process.pid, text::plain(&snapshot.host))
            }
            None => format!("pid {}", process.pid),
        }
    }

    /// With all that is needed to find it.
    pub fn full_name(&self, member: usize) -> String {
        let Member { snapshot, process } = self.members[member];
        let (name, host) = (text::plain(&process.name), text::plain(&snapshot.host));
        match process.rank {
            Some(rank) => format!("rank {rank} ({name}, pid {} on {host})", process.pid),
            None => format!("{} ({name})", self.name(member)),
        }
    }

    /// Its process's name, or else its address.
    pub fn peer_name(&self, member: usize, peer: Option<&Peer>) -> String {
        let Some(peer) = peer else { return "any peer".to_owned() };
        self.find(member, peer)
            .map_or_else(|| text::address(&peer.address), |it| self.name(it.member))
    }
}
