//! What each vendor's runtime must do.
//!
//! Addresses are numbers here, because the host may not be able to follow them.

use std::os::fd::OwnedFd;

use dlopen2::wrapper::{Container, WrapperApi};
use rustix::process::Pid;
pub use weft_api::Placement;
use weft_api::{Errno, Result};

/// One allocation of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The device.
    pub placement: Placement,
    /// The address of the first byte.
    pub base: usize,
    /// The length in bytes.
    pub len: usize,
    /// Differs from that of every earlier allocation at this address.
    pub id: u64,
    /// Whether its pages stay on the device. Managed memory migrates, and can only be copied.
    pub resident: bool,
}

/// An allocation of this length is pinned or kept mapped only from its second use. Its end is
/// noticed with a delay, in which the application could miss that much memory.
pub const LARGE: usize = 64 << 20;

/// What a runtime knows of an address.
pub enum Residence {
    Unknown,
    /// Host memory that the runtime allocated or pinned.
    Host,
    Device(Allocation),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    ToDevice,
    BetweenDevices,
}

/// Names an allocation to another process.
pub type IpcHandle = [u8; 64];

/// Another process's allocation, in this one's address space.
pub struct Imported {
    pub address: usize,
    /// What the runtime made it from, if that must stay open.
    pub _descriptor: Option<OwnedFd>,
}

/// Any thread may call a backend, whatever context it has made current.
pub trait Backend: Send + Sync {
    fn residence(&self, address: usize) -> Result<Residence>;

    /// Whether an allocation has yet to be freed. Another thread may be freeing it, so this must
    /// leave alone whatever is at its address.
    fn is_live(&self, allocation: &Allocation) -> bool;

    fn allocate(&self, device: u64, len: usize) -> Result<usize>;

    /// # Safety
    /// `base` came from `allocate` and is no longer in use.
    unsafe fn free(&self, device: u64, base: usize) -> Result<()>;

    /// Host memory that the device's streams can reach. It is never freed.
    fn allocate_pinned(&self, device: u64, len: usize) -> Result<*mut u8>;

    /// A copy stream lasts as long as the process: applications reset devices before they close us.
    fn stream(&'static self, device: u64) -> Result<Box<dyn CopyStream>>;

    /// Makes a short copy with the processor, if that is possible. The host side need not be pinned.
    ///
    /// # Safety
    /// Both ranges are valid.
    unsafe fn copy_directly(&self, _to: usize, _from: usize, _len: usize, _: Direction) -> bool {
        false
    }

    fn export(&self, allocation: &Allocation) -> Result<IpcHandle>;

    /// Maps all `len` bytes of an allocation that `owner`, another process, exported. It may wait
    /// for the owner. `EALREADY` says that a mapping of memory which that has freed is in the way.
    fn import(&self, device: u64, owner: Pid, handle: &IpcHandle, len: usize) -> Result<Imported>;

    /// # Safety
    /// `address` came from `import` and is no longer in use.
    unsafe fn unimport(&self, device: u64, address: usize) -> Result<()>;

    /// A dma-buf that covers part of an allocation, and where `address` lies in it.
    fn dmabuf(&self, allocation: &Allocation, address: usize, len: usize)
    -> Result<(OwnedFd, u64)>;
}

/// Makes one copy at a time, in the background.
pub trait CopyStream: Send {
    /// # Safety
    /// Both ranges stay valid until `finished` says so, and a host side is pinned by the backend.
    unsafe fn start(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
    ) -> Result<()>;

    /// Whether the copy that was started has ended. It is not asked again once it has.
    fn finished(&mut self) -> Result<bool>;
}

/// Loads a vendor's library for good: its threads and exit handlers outlive any use of ours.
pub fn load<T: WrapperApi>(file: &str) -> Result<&'static Container<T>> {
    // SAFETY: each table declares its functions as the vendor's header does.
    match unsafe { Container::<T>::load(file) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(dlopen2::Error::SymbolGettingError(cause)) => {
            Err(Errno::ENOSYS.because(format!("{file} is too old: {cause}")))
        }
        Err(dlopen2::Error::OpeningLibraryError(cause)) => {
            Err(Errno::ENOSYS.because(cause.to_string()))
        }
        Err(cause) => Err(Errno::ENOSYS.because(format!("cannot load {file}: {cause}"))),
    }
}
