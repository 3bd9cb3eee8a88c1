//! Device memory: where a buffer lives, copies to and from it, and its export to other processes
//! and to network cards.
//!
//! Any function here but those of the settings may load the vendors' libraries, so a provider
//! calls them only once the application has asked for `FI_HMEM`.

mod backend;
mod buffer;
mod cuda;
mod errand;
mod exit;
pub mod ipc;
mod pool;
mod rocr;
mod runtimes;
mod settings;
mod shared;
mod staging;
pub mod sweeper;
mod ze;

use std::os::fd::OwnedFd;

use weft_api::{DmaBuf, Errno, MemoryKind, Result, Segment};

pub use crate::backend::{Allocation, Placement};
use crate::backend::{Backend, Residence};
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
/// is host memory; memory that the runtime does not know is an error. The buffer may have been
/// rounded out to whole host pages, as NCCL's plug-in does for a registration.
pub fn verify(kind: MemoryKind, segment: Segment) -> Result<Placement> {
    match residence_of_page(backend(kind)?, segment.base as usize)? {
        Residence::Host => Ok(Placement::HOST),
        Residence::Device(allocation) => fits_in_pages(segment, &allocation),
        Residence::Unknown => Err(Errno::EINVAL.because(format!(
            "{:p} is not {kind} memory, but {}",
            segment.base,
            locate(segment)?.kind
        ))),
    }
}

/// The allocation of device memory at an address. Its `id` tells when the address has been reused.
pub fn allocation(kind: MemoryKind, address: usize) -> Result<Allocation> {
    match residence_of_page(backend(kind)?, address)? {
        Residence::Device(allocation) => Ok(allocation),
        _ => Err(Errno::EINVAL.because(format!("{address:#x} is not {kind} device memory"))),
    }
}

/// Whether an allocation has yet to be freed.
pub fn is_live(allocation: &Allocation) -> bool {
    backend(allocation.placement.kind).is_ok_and(|backend| backend.is_live(allocation))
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
    fits_in_pages(segment, &allocation)?;
    if !allocation.resident {
        let reason = format!("{:p} is managed memory, which only copies reach", segment.base);
        return Err(Errno::EOPNOTSUPP.because(reason));
    }
    Ok(allocation)
}

/// What is at an address. The start of a host page stands for the first allocation in that page.
fn residence_of_page(backend: &dyn Backend, address: usize) -> Result<Residence> {
    /// The least that any of the runtimes aligns an allocation to.
    const ALIGNMENT: usize = 64;
    let page = rustix::param::page_size();
    let reach = if address.is_multiple_of(page) { page } else { 1 };
    let mut each = (0..reach).step_by(ALIGNMENT).map(|at| backend.residence(address + at));
    each.find(|it| !matches!(it, Ok(Residence::Unknown))).unwrap_or(Ok(Residence::Unknown))
}

/// As [`fits`], but a buffer may also end with the host page that an allocation ends in.
fn fits_in_pages(segment: Segment, first: &Allocation) -> Result<Placement> {
    let (page, end) =
        (rustix::param::page_size(), (segment.base as usize).saturating_add(segment.len));
    let is_rounded =
        || end.is_multiple_of(page) && allocation(first.placement.kind, end - page).is_ok();
    fits(segment, first).or_else(|error| is_rounded().then_some(first.placement).ok_or(error))
}

/// A buffer may span allocations that were mapped side by side, but it must end in one.
fn fits(segment: Segment, first: &Allocation) -> Result<Placement> {
    let last = (segment.base as usize).saturating_add(segment.len.saturating_sub(1));
    let is_allocated = || {
        matches!(
            backend(first.placement.kind).and_then(|it| it.residence(last)),
            Ok(Residence::Device(_))
        )
    };
    if last.wrapping_sub(first.base) < first.len || is_allocated() {
        return Ok(first.placement);
    }
    Err(Errno::EINVAL.because(format!(
        "{} bytes at {:p} run past the end of a {} allocation of {} bytes at {:#x}",
        segment.len, segment.base, first.placement.kind, first.len, first.base
    )))
}
