//! An endpoint with a queue of its own in a node's domain, which another thread can take.

use std::sync::Arc;

use weft_api::{AddressVector, CompletionQueue, Domain, Endpoint, Info, PeerId};

/// The endpoint comes first, so that it closes before what it uses.
#[derive(Clone)]
pub struct Seat {
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    pub vector: Arc<dyn AddressVector>,
    pub domain: Arc<dyn Domain>,
    pub info: Info,
    /// The number of its twin in each rank.
    pub peers: Vec<PeerId>,
}
