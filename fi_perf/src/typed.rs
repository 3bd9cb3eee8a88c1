//! Option values as people type them.

use weft::EndpointType;
use weft_api::settings::Value;

/// Reads a value as the settings do: `64k`, ` 250ms `, `YES`.
pub fn value<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text.trim()).ok_or_else(|| format!("it is not {}", T::EXPECTED))
}

pub fn endpoint_type(text: &str) -> Result<EndpointType, String> {
    let kind = EndpointType::from_name(text).filter(|&kind| kind != EndpointType::UNSPEC);
    kind.ok_or_else(|| "it is not rdm, msg or dgram".to_owned())
}
