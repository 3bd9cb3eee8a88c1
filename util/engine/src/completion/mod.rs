//! What an endpoint is bound to, and how the outcomes of its operations get there.

mod bindings;
mod report;

pub use bindings::{
    Bindings, COLLECTIVE_CONTEXT, EndpointId, NO_ENDPOINT, NO_SOURCE, RxBinding, RxBindings, RxId,
    is_target, unknown_peer,
};
pub use report::{Audience, CompletionRules, RemoteCounters, Report, Reporter, TxId, message_kind};
