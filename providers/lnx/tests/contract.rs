//! The transport over shm, and tcp on loopback.

use weft_api::{Address, EndpointType, Registry};
use weft_transport::Transport;
use weft_transport_kit::Contract;

/// Other tests do not use this host, so the port of a dropped endpoint stays free.
fn open(address: Option<&Address>) -> Box<dyn Transport> {
    let mut registry = Registry::builder();
    registry
        .provider(weft_tcp::provider())
        .provider(weft_shm::provider())
        .provider(weft_lnx::provider());
    let mut info = weft_engine::offer(EndpointType::RDM);
    info.fabric.prov_name = Some("lnx".into());
    info.domain.name = Some("shm+tcp:127.0.46.1".into());
    info.src_addr = address.cloned();
    let fabric = weft_engine::transport_fabric_of(registry.build().fabric(&info.fabric).unwrap());
    fabric.unwrap().network(&info).unwrap().open(&info).unwrap()
}

#[test]
fn the_contract_holds() {
    Contract::new(|| open(None)).reopening(|address| open(Some(address))).with_admission().check();
}
