//! The vendors' runtimes in this process. The first call into this module loads them all.

use std::sync::LazyLock;

use weft_api::{Errno, MemoryKind, Result};

use crate::backend::Backend;
use crate::cuda::Cuda;
use crate::rocr::Rocr;
use crate::settings;
use crate::ze::LevelZero;

type Outcome = Result<Box<dyn Backend>>;

/// The runtimes that `FI_HMEM` names.
static CHOSEN: LazyLock<Vec<(MemoryKind, Outcome)>> = LazyLock::new(|| {
    let mut chosen: Vec<(MemoryKind, Outcome)> = Vec::new();
    for name in settings::RUNTIMES.get() {
        let kind = MemoryKind::from_name(&name);
        let Some(kind) = kind else {
            tracing::warn!("FI_HMEM names {name:?}, which is not system, cuda, rocr or ze");
            continue;
        };
        if kind != MemoryKind::SYSTEM && chosen.iter().all(|entry| entry.0 != kind) {
            let outcome = load(kind).map_err(|error| error.during(kind));
            chosen.push((kind, outcome.inspect_err(|error| tracing::info!("{error}"))));
        }
    }
    chosen
});

fn load(kind: MemoryKind) -> Outcome {
    Ok(match kind {
        MemoryKind::CUDA => Box::new(Cuda::load()?),
        MemoryKind::ROCR => Box::new(Rocr::load()?),
        MemoryKind::ZE => Box::new(LevelZero::load()?),
        _ => return Err(Errno::ENOSYS.because("Weft has no backend for it")),
    })
}

pub fn backend(kind: MemoryKind) -> Result<&'static dyn Backend> {
    match CHOSEN.iter().find(|entry| entry.0 == kind) {
        Some((_, outcome)) => outcome.as_deref().map_err(Clone::clone),
        None => Err(Errno::ENOSYS.because(format!("the setting FI_HMEM leaves out {kind}"))),
    }
}

pub fn backends() -> impl Iterator<Item = &'static dyn Backend> {
    CHOSEN.iter().filter_map(|(_, outcome)| outcome.as_deref().ok())
}

/// Whether memory of this kind can be used, or why not.
pub fn supports(kind: MemoryKind) -> Result<()> {
    backend(kind).map(drop)
}

/// Whether to offer `FI_HMEM`: some runtime has a device, or the user has asked for none.
pub fn available() -> Result<()> {
    if CHOSEN.is_empty() || backends().next().is_some() {
        return Ok(());
    }
    let causes: Vec<_> =
        CHOSEN.iter().filter_map(|entry| entry.1.as_ref().err()?.reason()).collect();
    Err(Errno::ENODATA.because(format!("no device runtime works ({})", causes.join("; "))))
}
