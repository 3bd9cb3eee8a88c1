//! The example's transport under the test that Weft's own must pass.

// A plug-in cannot be linked to, so its source is compiled again.
#[path = "../src/transport.rs"]
mod transport;

use weft::provider::OpaqueAddressing;
use weft::raw::AddressFormat;
use weft_transport_kit::Contract;

use self::transport::Sockets;

const ADDRESSING: OpaqueAddressing = OpaqueAddressing { format: AddressFormat::UNSPEC, len: 16 };

#[test]
fn the_contract_holds() {
    Contract::new(|| Box::new(Sockets::open(None).unwrap()))
        .reopening(|address| Box::new(Sockets::open(Some(address.clone())).unwrap()))
        .with_admission()
        .check();
}
