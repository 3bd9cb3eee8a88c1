//! The transport over shm, and tcp on loopback.

use weft_api::{Address, EndpointType, Registry};
use weft_transport_kit::Contract;

#[test]
fn the_contract_holds() {
    let mut registry = Registry::builder();
    registry
        .provider(weft_tcp::provider())
        .provider(weft_shm::provider())
        .provider(weft_lnx::provider());
    let mut info = weft_engine::offer(EndpointType::RDM);
    info.fabric.prov_name = Some("lnx".into());
    // Other tests do not use this host, so the port of a dropped endpoint stays free.
    info.domain.name = Some("shm+tcp:127.0.46.1".into());
    let fabric = weft_engine::transport_fabric_of(registry.build().fabric(&info.fabric).unwrap());
    let network = fabric.unwrap().network(&info).unwrap();
    let open = |address: Option<&Address>| {
        let mut info = info.clone();
        info.src_addr = address.cloned();
        network.open(&info).unwrap()
    };
    Contract::new(|| open(None))
        .reopening(|address| open(Some(address)))
        .with_regions(&*network)
        .with_admission()
        .check();
}
