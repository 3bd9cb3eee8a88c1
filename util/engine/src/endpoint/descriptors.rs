//! A transport's descriptors, which for a composite one are its components'.

use weft_api::Result;
use weft_domain::Resources;
use weft_transport::Transport;

/// Visits the transports that have descriptors of their own, until one visit fails.
pub fn try_each(
    transport: &dyn Transport,
    visit: &mut dyn FnMut(&dyn Transport) -> Result<()>,
) -> Result<()> {
    match transport.components() {
        [] => visit(transport),
        components => components.iter().try_for_each(|it| try_each(&**it, visit)),
    }
}

pub fn each(transport: &dyn Transport, mut visit: impl FnMut(&dyn Transport)) {
    let _ = try_each(transport, &mut |it| {
        visit(it);
        Ok(())
    });
}

pub fn watch(resources: &mut Resources, transport: &dyn Transport) -> Result<()> {
    try_each(transport, &mut |it| resources.watch_both(it.descriptor(), it.upkeep_descriptor()))
        .inspect_err(|_| unwatch(resources, transport))
}

pub fn unwatch(resources: &mut Resources, transport: &dyn Transport) {
    each(transport, |it| {
        resources.unwatch(it.descriptor());
        it.upkeep_descriptor().inspect(|&rare| resources.unwatch(rare));
    });
}
