//! The transport over two rails on loopback: of tcp, and of tcp;ofi_rxm, which has a memory plane.

use std::sync::Arc;

use weft_api::{Address, EndpointType, Info, Registry};
use weft_transport::Network;
use weft_transport_kit::Contract;

/// Other tests do not use these hosts, so the port of a dropped endpoint stays free.
fn network(rails: &str, address: Option<&Address>) -> (Arc<dyn Network>, Info) {
    let mut registry = Registry::builder();
    registry.provider(weft_tcp::provider()).provider(weft_rxm::provider());
    registry.provider(weft_mrail::provider());
    let mut info = weft_engine::offer(EndpointType::RDM);
    info.fabric.prov_name = Some("ofi_mrail".into());
    info.domain.name = Some(rails.into());
    info.src_addr = address.cloned();
    let fabric = weft_engine::transport_fabric_of(registry.build().fabric(&info.fabric).unwrap());
    (fabric.unwrap().network(&info).unwrap(), info)
}

#[test]
fn the_contract_holds() {
    let open = |address: Option<&Address>| {
        let (network, info) = network("tcp:127.0.47.1+tcp:127.0.47.2", address);
        network.open(&info).unwrap()
    };
    Contract::new(|| open(None)).reopening(|address| open(Some(address))).with_admission().check();
}

#[test]
fn the_contract_holds_with_a_memory_plane() {
    let (network, info) = network("tcp;ofi_rxm:127.0.47.3,127.0.47.4", None);
    let contract = Contract::new(|| network.open(&info).unwrap());
    contract.with_direct_transfers().with_regions(&*network).check();
}
