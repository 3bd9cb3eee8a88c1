//! Multicast groups.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use socket2::SockAddr;
use weft_api::{Errno, Error, Flags, PeerId, Result};

use crate::socket::{self, Socket};

/// Marks a group's number, which no address vector's can reach.
const MARK: u64 = 1 << 62;

pub fn peer(index: usize) -> PeerId {
    PeerId(MARK | index as u64)
}

pub fn index(peer: PeerId) -> Option<usize> {
    (peer.0 >> 32 == MARK >> 32).then_some(peer.0 as u32 as usize)
}

/// How a member receives.
enum Receiver {
    None,
    /// The endpoint's socket is bound to every address at the group's port.
    Shared,
    /// The kernel gives a group's datagrams only to a socket bound to its address and port.
    Own(Socket),
}

pub struct Membership {
    group: SocketAddr,
    local: IpAddr,
    destination: Option<SockAddr>,
    receiver: Receiver,
}

impl Membership {
    /// Joins on the interface of `bound`, the address of the endpoint's socket.
    pub fn join(own: &Socket, bound: SocketAddr, group: SocketAddr, flags: Flags) -> Result<Self> {
        if !group.ip().is_multicast() || group.is_ipv4() != bound.is_ipv4() || group.port() == 0 {
            return Err(Errno::EINVAL.because(format!(
                "{group} is not a multicast address and port of the endpoint's family"
            )));
        }
        let failed = |error| Error::from(error).during(format_args!("joining {group}"));
        let mut member =
            Self { group, local: bound.ip(), destination: None, receiver: Receiver::None };
        if flags.contains(Flags::SEND) {
            match member.local {
                IpAddr::V4(local) => own.calls().set_multicast_if_v4(&local),
                local => own.calls().set_multicast_if_v6(socket::interface_index(local)),
            }
            .map_err(failed)?;
            member.destination = Some(group.into());
        }
        if flags.contains(Flags::RECV) {
            member.receiver = if bound.ip().is_unspecified() && bound.port() == group.port() {
                Receiver::Shared
            } else {
                Receiver::Own(socket::bind(scoped(group, member.local), true)?)
            };
            member.subscribe(member.socket().unwrap_or(own), true).map_err(failed)?;
        }
        Ok(member)
    }

    pub fn leave(self, own: &Socket) {
        if let Receiver::Shared = self.receiver
            && let Err(error) = self.subscribe(own, false)
        {
            tracing::info!("leaving {}: {error}", self.group);
        }
    }

    fn subscribe(&self, socket: &Socket, join: bool) -> io::Result<()> {
        let local = if let IpAddr::V4(local) = self.local { local } else { Ipv4Addr::UNSPECIFIED };
        let (socket, index) = (socket.calls(), socket::interface_index(self.local));
        match (self.group.ip(), join) {
            (IpAddr::V4(group), true) => socket.join_multicast_v4(&group, &local),
            (IpAddr::V4(group), false) => socket.leave_multicast_v4(&group, &local),
            (IpAddr::V6(group), true) => socket.join_multicast_v6(&group, index),
            (IpAddr::V6(group), false) => socket.leave_multicast_v6(&group, index),
        }
    }

    /// Where to send, if it joined to send.
    pub fn destination(&self) -> Option<&SockAddr> {
        self.destination.as_ref()
    }

    /// The socket that it has to itself.
    pub fn socket(&self) -> Option<&Socket> {
        match &self.receiver {
            Receiver::Own(socket) => Some(socket),
            _ => None,
        }
    }
}

/// A link-local group can be bound only with its interface.
fn scoped(mut group: SocketAddr, local: IpAddr) -> SocketAddr {
    if let SocketAddr::V6(group) = &mut group
        && group.scope_id() == 0
    {
        group.set_scope_id(socket::interface_index(local));
    }
    group
}
