//! libfabric's names as people type them: in any case, with or without their prefix.

use weft::raw::{AddressFormat, EndpointType};

/// Reads a list such as `FI_MSG|FI_RMA` or `msg, rma`.
pub fn bits<F: bitflags::Flags>(list: &str) -> Result<F, String> {
    let names = list.split(['|', ',', ' ', '\t', '\r', '\n']).filter(|name| !name.is_empty());
    names.map(|name| bit(name)).try_fold(F::empty(), |all, bit| Ok(all.union(bit?)))
}

fn bit<F: bitflags::Flags>(name: &str) -> Result<F, String> {
    let upper = name.to_ascii_uppercase();
    let bare = match upper.trim_start_matches("FI_") {
        "ATOMICS" => "ATOMIC",
        "TRANSMIT" => "SEND",
        bare => bare,
    };
    F::from_name(bare).ok_or_else(|| {
        let named = F::FLAGS.iter().filter(|flag| flag.is_named());
        unknown(name, named.map(|flag| format!("FI_{}", flag.name())))
    })
}

pub fn endpoint_type(name: &str) -> Result<EndpointType, String> {
    let known = EndpointType::ALL.iter().map(|entry| entry.1.to_owned());
    EndpointType::from_name(name).ok_or_else(|| unknown(name, known))
}

pub fn address_format(name: &str) -> Result<AddressFormat, String> {
    let known = AddressFormat::ALL.iter().map(|entry| entry.1.to_owned());
    AddressFormat::from_name(name).ok_or_else(|| unknown(name, known))
}

pub fn trimmed(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.trim().to_owned())
}

fn unknown(name: &str, known: impl Iterator<Item = String>) -> String {
    format!("{name:?} is not one of {}", known.collect::<Vec<_>>().join(", "))
}
