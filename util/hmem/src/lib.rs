//! Device memory: where a buffer lives, copies to and from it, and its export to other processes
//! and to network cards.
//!
//! Any function here but those of the settings may load the vendors' libraries, so a provider
//! calls them only once the application has asked for `FI_HMEM`.

mod backend;
mod buffer;
mod cuda;
pub mod ipc;
mod pool;
mod rocr;
mod runtimes;
mod settings;
mod shared;
mod staging;
mod ze;

use std::os::fd::OwnedFd;

use weft_api::{DmaBuf, Errno, MemoryKind, Result, Segment};

use crate::backend::Residence;
pub use crate::backend::{Allocation, Placement};
pub use crate::buffer::DeviceBuffer;
pub use crate::pool::has_stages_to_spare;
pub use crate::runtimes::{available, supports};
use crate::runtimes::{backend, backends};
pub use crate::settings::{peer_to_peer_allowed, settings};
pub use crate::staging::{Reader, Writer, read, write};

/// Where a buffer of unknown kind lives.
pub fn locate(segment: Segment) -> Result<Placement> {
    if segment.len > 0 && !segment.base.is_null() {
        for backend in backends() {
            match backend.residence(segment.base as usize)? {
                Residence::Unknown => {}
                Residence::Host => break,
                Residence::Device(allocation) => return fits(segment, &allocation),
            }
        }
    }
    Ok(Placement::HOST)
}

/// Where a buffer lives that the application says is of this kind. A runtime's pinned host memory
/// is host memory; memory that the runtime does not know is an error.
pub fn verify(kind: MemoryKind, segment: Segment) -> Result<Placement> {
    match backend(kind)?.residence(segment.base as usize)? {
        Residence::Host => Ok(Placement::HOST),
        Residence::Device(allocation) => fits(segment, &allocation),
        Residence::Unknown => Err(Errno::EINVAL.because(format!(
            "{:p} is not {kind} memory, but {}",
            segment.base,
            locate(segment)?.kind
        ))),
    }
}

/// The allocation of device memory at an address. Its `id` tells when the address has been reused.
pub fn allocation(kind: MemoryKind, address: usize) -> Result<Allocation> {
    match backend(kind)?.residence(address)? {
        Residence::Device(allocation) => Ok(allocation),
        _ => Err(Errno::EINVAL.because(format!("{address:#x} is not {kind} device memory"))),
    }
}

/// A dma-buf that covers a buffer, to register with a network card, and the owner of its descriptor.
pub fn dmabuf(kind: MemoryKind, segment: Segment) -> Result<(DmaBuf, OwnedFd)> {
    let allocation = resident(kind, segment)?;
    let (owner, offset) = backend(kind)?.dmabuf(&allocation, segment.base as usize, segment.len)?;
    Ok((DmaBuf { fd: std::os::fd::AsRawFd::as_raw_fd(&owner), offset }, owner))
}

/// The allocation of a buffer that others may be given direct access to.
fn resident(kind: MemoryKind, segment: Segment) -> Result<Allocation> {
    let allocation = allocation(kind, segment.base as usize)?;
    fits(segment, &allocation)?;
    if !allocation.resident {
        let reason = format!("{:p} is managed memory, which only copies reach", segment.base);
        return Err(Errno::EOPNOTSUPP.because(reason));
    }
    Ok(allocation)
}

/// A buffer may span allocations that were mapped side by side, but it must end in one.
fn fits(segment: Segment, first: &Allocation) -> Result<Placement> {
    let last = (segment.base as usize).saturating_add(segment.len.saturating_sub(1));
    if last - first.base < first.len || allocation(first.placement.kind, last).is_ok() {
        return Ok(first.placement);
    }
    Err(Errno::EINVAL.because(format!(
        "{} bytes at {:p} run past the end of a {} allocation of {} bytes at {:#x}",
        segment.len, segment.base, first.placement.kind, first.len, first.base
    )))
}
