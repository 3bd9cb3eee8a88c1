//! Joins two endpoints. Names cross the control channel as libfabric's `fi_pingpong` sends them:
//! the length in network order, the address format in host order, and then the bytes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use weft::{
    AddressFormat, Buffer, Caps, Endpoint, EndpointType, Envelope, Offer, Operation, Outcome, Peer,
    Query,
};

use crate::control::{Control, Patience};

const NAME_LIMIT: usize = 1024;
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// An endpoint whose one peer is the other side of the test.
pub struct Session {
    pub endpoint: Endpoint,
    pub peer: Peer,
}

/// The first of these kinds that some provider offers, or else the reason against the first.
pub fn kind_on_offer(query: &Query, kinds: [EndpointType; 3]) -> Result<EndpointType> {
    let offers = |kind| query.clone().kind(kind).offers();
    match kinds.into_iter().find(|&kind| offers(kind).is_ok()) {
        Some(kind) => Ok(kind),
        None => Ok(offers(EndpointType::RDM).map(|_| EndpointType::RDM)?),
    }
}

impl Session {
    /// The server speaks first, so that the client can choose an interface that reaches it.
    pub fn open(query: &Query, control: &Control) -> Result<Self> {
        let mut patience = Patience::new(control, false, 0);
        let mut query = query.clone();
        let server = control.is_client.then(|| receive_name(control)).transpose()?;
        if let Some((format, name)) = &server {
            query = query.remote_address(*format, name);
        }
        let offer = nearest(query.offers()?, control)?;
        if offer.endpoint.kind != EndpointType::MSG {
            let endpoint = offer.open()?;
            send_name(control, offer.addr_format, &endpoint.address()?)?;
            let (_, name) = server.map_or_else(|| receive_name(control), Ok)?;
            let peer = endpoint.insert(&name).context("the peer's address is of no use here")?;
            return Ok(Self { endpoint, peer });
        }
        // Some providers end a connection that is still being made when its listener closes.
        let mut listener = None;
        let mut connecting = if control.is_client {
            offer.connect(&[])
        } else {
            let listener = listener.insert(offer.listen()?);
            send_name(control, offer.addr_format, &listener.address()?)?;
            loop {
                match listener.wait_for(CHECK_INTERVAL)? {
                    Some(request) => break request.accept(&[]),
                    None => patience.check()?,
                }
            }
        };
        while !connecting.ends_within(CHECK_INTERVAL) {
            patience.check()?;
        }
        let connection = connecting.wait()?;
        Ok(Self { peer: connection.peer(), endpoint: connection.into_endpoint() })
    }

    /// Exchanges an empty message, so that a path which does not work fails with its cause. An
    /// inject would report nothing.
    pub fn greet(self, control: &Control) -> Result<Self> {
        let info = self.endpoint.info();
        if info.endpoint.kind == EndpointType::RDM {
            let is_tagged = !info.caps.contains(Caps::MSG);
            let envelope = |peer: Peer| if is_tagged { peer.tag(0) } else { Envelope::from(peer) };
            let heard = self.endpoint.recv(envelope(Peer::ANY), Buffer::from(vec![0]));
            let said = self.endpoint.send(envelope(self.peer).acknowledged(), &[][..]);
            let patience = &mut Patience::new(control, false, 0);
            finish(said, patience).context("cannot reach the peer")?;
            finish(heard, patience)?;
        }
        Ok(self)
    }
}

/// Polls until an operation has ended.
pub fn finish<R: Outcome>(operation: Operation<'_, R>, patience: &mut Patience<'_>) -> Result<R> {
    patience.reset();
    while !operation.is_done() {
        patience.idle()?;
    }
    Ok(operation.wait()?)
}

/// The best provider's offer on the interface that the control channel uses, or else its best.
fn nearest(mut offers: Vec<Offer>, control: &Control) -> Result<Offer> {
    let ip = control.local_ip()?;
    let place = offers.iter().position(|offer| {
        let source = offer.src_addr.as_ref().and_then(|address| address.to_socket());
        offer.fabric.prov_name == offers[0].fabric.prov_name && source.is_some_and(|s| s.ip() == ip)
    });
    Ok(offers.swap_remove(place.unwrap_or(0)))
}

fn send_name(control: &Control, format: AddressFormat, name: &[u8]) -> Result<()> {
    let len = u32::try_from(name.len())?;
    control.send(&[&len.to_be_bytes(), &format.0.to_ne_bytes(), name].concat())
}

fn receive_name(control: &Control) -> Result<(AddressFormat, Vec<u8>)> {
    let len = u32::from_be_bytes(control.receive_array()?) as usize;
    ensure!(len <= NAME_LIMIT, "the peer is some other program: it sent a name of {len} bytes");
    let format = AddressFormat(u32::from_ne_bytes(control.receive_array()?));
    let mut name = vec![0; len];
    control.receive(&mut name).map(|()| (format, name))
}
