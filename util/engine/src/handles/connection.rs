//! The one link of an `FI_EP_MSG` endpoint.

use weft_api::{Address, Errno, Result};
use weft_domain::State;
use weft_transport::{LinkId, Transport};

use super::setup::Setup;
use crate::endpoint::Occasion;
use crate::engine::Engine;

pub fn connect(setup: &Setup, address: &[u8], data: &[u8]) -> Result<()> {
    // A link-local address needs this host's scope.
    let canonical = setup.worker().core().addressing().canonical(address);
    let address = canonical.as_deref().unwrap_or(address);
    open_link(setup, address, data, |transport, data| transport.request(address, data))
}

pub fn accept(setup: &Setup, data: &[u8]) -> Result<()> {
    let peer = setup.info().and_then(|info| info.dest_addr.as_deref()).unwrap_or_default();
    let events = setup.events();
    let _requests = events.as_ref().map(|events| events.hold_requests());
    open_link(setup, peer, data, |transport, data| transport.accept(data))?;
    let State { endpoints: engine, resources, .. } = &mut *setup.worker().lock();
    engine.set[setup.endpoint()?].state.links.note_accepted();
    engine.set.poll(resources, setup.endpoint()?);
    Ok(())
}

fn open_link(
    setup: &Setup,
    peer: &[u8],
    data: &[u8],
    open: impl FnOnce(&mut dyn Transport, &[u8]) -> Result<LinkId>,
) -> Result<()> {
    if !setup.with_endpoint(|endpoint| endpoint.state.is_connected())? {
        return Err(Errno::EOPNOTSUPP.because("only an FI_EP_MSG endpoint has a connection"));
    }
    setup.enable()?;
    let id = setup.endpoint()?;
    let State { endpoints: Engine { set, .. }, resources, .. } = &mut *setup.worker().lock();
    set.unpark(resources, id);
    let (state, transport) = set[id].parts();
    if state.routes.has_connected() {
        return Err(Errno::EISCONN.because("the endpoint has had its connection"));
    }
    // The manual has excess data cut off, not refused.
    let data = &data[..data.len().min(transport.connection_data_limit())];
    state.routes.add_only(&mut state.links, open(transport, data)?, peer)?;
    resources.request_upkeep();
    Ok(())
}

pub fn shutdown(setup: &Setup) -> Result<()> {
    let id = setup.endpoint()?;
    if !setup.with_endpoint(|endpoint| endpoint.state.routes.has_connected())? {
        return Err(Errno::ENOTCONN.because("the endpoint was never connected"));
    }
    setup.worker().linger(|state, now| {
        state.endpoints.set.part(&mut state.resources, id, Occasion::Shutdown, now)
    });
    let State { endpoints: Engine { set, .. }, resources, .. } = &mut *setup.worker().lock();
    let state = &mut set[id].state;
    if let Some(link) = state.routes.only() {
        state.links.abandon(link, Errno::ESHUTDOWN.because("the connection was shut down"));
        set.flush_output(resources, id);
        set.poll(resources, id);
    }
    Ok(())
}

pub fn peer_address(setup: &Setup) -> Result<Address> {
    let peer = setup.with_endpoint(|endpoint| {
        let link = &endpoint.state.links[endpoint.state.routes.only()?];
        Some(Address::from(&**link.address()))
    })?;
    peer.ok_or_else(|| Errno::ENOTCONN.because("the endpoint is not connected"))
}
