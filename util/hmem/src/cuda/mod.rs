//! NVIDIA devices, through the CUDA driver API.
//!
//! Every call that needs a context runs in the device's primary one, pushed for that call alone.
//! Unified addressing lets it copy memory of the application's other contexts too.

mod driver;
mod gdrcopy;

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Once, OnceLock};

use rustix::process::Pid;
use weft_api::{Errno, MemoryKind, Result};

use self::driver::*;
use self::gdrcopy::Windows;
use crate::backend::{
    Allocation, Backend, CopyStream, Direction, Imported, IpcHandle, Placement, Residence, load,
};

pub struct Cuda {
    driver: &'static Driver,
    /// By ordinal. A context costs hundreds of megabytes, so only devices in use get one.
    contexts: Box<[OnceLock<Result<Handle>>]>,
    /// By ordinal, whether its context was asked to make all of its copies synchronous.
    synchronous: Box<[Once]>,
    windows: Option<Arc<Windows>>,
}

/// Calls a driver function, and names it if it fails.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        check($driver, stringify!($function), $driver.$function($($argument),*))
    };
}

fn check(driver: &Driver, function: &str, status: Status) -> Result<()> {
    let errno = match status {
        SUCCESS => return Ok(()),
        ERROR_INVALID_VALUE => Errno::EINVAL,
        ERROR_OUT_OF_MEMORY => Errno::ENOMEM,
        ERROR_NO_DEVICE | ERROR_INVALID_DEVICE => Errno::ENODEV,
        ERROR_NOT_SUPPORTED => Errno::EOPNOTSUPP,
        ERROR_ALREADY_MAPPED => Errno::EALREADY,
        ERROR_NOT_FOUND => Errno::ENOENT,
        _ => Errno::EIO,
    };
    let mut name = std::ptr::null();
    // SAFETY: on success the driver points `name` at a static string.
    let name = unsafe {
        let known = driver.cuGetErrorName(status, &mut name) == SUCCESS;
        if known { CStr::from_ptr(name) } else { c"an unknown error" }
    };
    Err(errno.because(format!("{function} failed with {} ({status})", name.to_string_lossy())))
}

impl Cuda {
    pub fn load() -> Result<Self> {
        let driver: &Driver = load("libcuda.so.1")?;
        let mut count = 0;
        // SAFETY: the out parameter is a local.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGetCount(&mut count))?;
        }
        if count == 0 {
            return Err(Errno::ENODEV.because("the CUDA driver finds no device"));
        }
        let contexts = (0..count).map(|_| OnceLock::new()).collect();
        let synchronous = (0..count).map(|_| Once::new()).collect();
        Ok(Self { driver, contexts, synchronous, windows: Windows::open() })
    }

    fn device(&self, ordinal: u64) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the out parameter is a local.
        unsafe { call!(self.driver, cuDeviceGet(&mut device, ordinal as c_int)) }?;
        Ok(device)
    }

    fn in_context<T>(&self, ordinal: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let missing = || Errno::ENODEV.because(format!("there is no CUDA device {ordinal}"));
        let retain = || {
            let (mut context, device) = (0, self.device(ordinal)?);
            // SAFETY: the out parameter is a local.
            unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut context, device)) }?;
            Ok(context)
        };
        let slot = self.contexts.get(ordinal as usize).ok_or_else(missing)?;
        let mut context = slot.get_or_init(retain).clone()?;
        // SAFETY: the context is retained for good.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(context)) }?;
        let outcome = self.outside_capture(work);
        // SAFETY: pops what was pushed above.
        unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut context)) }?;
        outcome
    }

    /// While any thread captures a stream, calls such as ours would fail and spoil its graph. They
    /// touch no stream of the application's, so they need not be held to that.
    fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is a local.
        let mut exchange =
            || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let outcome = work();
        exchange().and(outcome)
    }

    /// The start and the length of what is mapped at an address, in the current context.
    fn mapped_range(&self, address: usize) -> Result<(usize, usize)> {
        let (mut base, mut len) = (0, 0);
        // SAFETY: the out parameters are locals.
        unsafe { call!(self.driver, cuMemGetAddressRange_v2(&mut base, &mut len, address)) }?;
        Ok((base, len))
    }

    /// Without this, the application's own `cudaMemcpy` may return before its data has landed.
    fn make_synchronous(&self, allocation: &Allocation) -> Result<()> {
        let device = allocation.placement.device;
        self.in_context(device, || {
            let on: c_uint = 1;
            let value = (&raw const on).cast();
            let status = match allocation.resident {
                // SAFETY: the attribute takes an unsigned int.
                true => unsafe { self.driver.cuPointerSetAttribute(value, POINTER_SYNC_MEMOPS, allocation.base) },
                false => ERROR_NOT_SUPPORTED,
            };
            if status != ERROR_NOT_SUPPORTED {
                return check(self.driver, "cuPointerSetAttribute", status);
            }
            // Managed memory, and that from `cuMemCreate`, can have it only through the context.
            self.synchronous[device as usize].call_once(|| {
                if let Err(error) = self.make_context_synchronous() {
                    tracing::warn!("synchronise device {device} before passing managed or cuMemCreate memory: {error}");
                }
            });
            Ok(())
        })
    }

    fn make_context_synchronous(&self) -> Result<()> {
        let mut flags = 0;
        // SAFETY: the out parameter is a local.
        let status = unsafe {
            call!(self.driver, cuCtxGetFlags(&mut flags))?;
            self.driver.cuCtxSetFlags(flags | CONTEXT_SYNC_MEMOPS)
        };
        let lacks = || Errno::EOPNOTSUPP.because("cuCtxSetFlags needs CUDA 12.1");
        check(self.driver, "cuCtxSetFlags", status.ok_or_else(lacks)?)
    }

    fn resident(&self, address: usize) -> Option<Allocation> {
        match self.residence(address) {
            Ok(Residence::Device(allocation)) if allocation.resident => Some(allocation),
            _ => None,
        }
    }
}

impl Backend for Cuda {
    fn residence(&self, address: usize) -> Result<Residence> {
        let (mut kind, mut managed, mut synchronous, mut ordinal) = (0u32, 0u32, 0u32, 0i32);
        let (mut id, mut base, mut len, mut is_plain) = (0u64, 0usize, 0usize, 0u32);
        let query: [(c_uint, *mut c_void); 8] = [
            (POINTER_MEMORY_TYPE, (&raw mut kind).cast()),
            (POINTER_IS_MANAGED, (&raw mut managed).cast()),
            (POINTER_SYNC_MEMOPS, (&raw mut synchronous).cast()),
            (POINTER_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (POINTER_BUFFER_ID, (&raw mut id).cast()),
            (POINTER_IS_LEGACY_IPC_CAPABLE, (&raw mut is_plain).cast()),
            (POINTER_RANGE_START_ADDR, (&raw mut base).cast()),
            (POINTER_RANGE_SIZE, (&raw mut len).cast()),
        ];
        let (mut names, mut values) = (query.map(|pair| pair.0), query.map(|pair| pair.1));
        let (count, names, values) = (query.len() as c_uint, &raw mut names, &raw mut values);
        // SAFETY: each value has its attribute's type. An unknown address is no error here.
        match unsafe {
            self.driver.cuPointerGetAttributes(count, names.cast(), values.cast(), address)
        } {
            // Host buffers must go on working in a forked child, and once the driver has shut down.
            ERROR_NOT_INITIALIZED | ERROR_DEINITIALIZED | ERROR_INVALID_CONTEXT => {
                return Ok(Residence::Unknown);
            }
            status => check(self.driver, "cuPointerGetAttributes", status)?,
        }
        let resident = managed == 0;
        match kind {
            0 => return Ok(Residence::Unknown),
            MEMORYTYPE_HOST if resident => return Ok(Residence::Host),
            _ => {}
        }
        let placement = Placement { kind: MemoryKind::CUDA, device: ordinal.max(0) as u64 };
        // For `cuMemMap` memory that range is the reservation, of which any part may be unmapped.
        if resident && is_plain == 0 {
            (base, len) = match self.in_context(placement.device, || self.mapped_range(address)) {
                Err(error) if error.errno() == Errno::ENOENT => return Ok(Residence::Unknown),
                range => range?,
            };
        }
        let allocation = Allocation { placement, base, len, id, resident };
        if synchronous == 0 {
            self.make_synchronous(&allocation)?;
        }
        Ok(Residence::Device(allocation))
    }

    fn is_live(&self, allocation: &Allocation) -> bool {
        let (mut name, mut id) = (POINTER_BUFFER_ID, 0u64);
        let mut value = (&raw mut id).cast();
        // SAFETY: the value has its attribute's type.
        let status = unsafe {
            self.driver.cuPointerGetAttributes(1, &mut name, &mut value, allocation.base)
        };
        status == SUCCESS && id == allocation.id
    }

    fn allocate(&self, device: u64, len: usize) -> Result<usize> {
        let mut base = 0;
        // SAFETY: the out parameter is a local.
        self.in_context(device, || unsafe { call!(self.driver, cuMemAlloc_v2(&mut base, len)) })?;
        Ok(base)
    }

    unsafe fn free(&self, device: u64, base: usize) -> Result<()> {
        // SAFETY: the caller's.
        self.in_context(device, || unsafe { call!(self.driver, cuMemFree_v2(base)) })
    }

    fn allocate_pinned(&self, device: u64, len: usize) -> Result<*mut u8> {
        let mut base = std::ptr::null_mut();
        // SAFETY: the out parameter is a local.
        self.in_context(device, || unsafe {
            call!(self.driver, cuMemHostAlloc(&mut base, len, MEMHOSTALLOC_PORTABLE))
        })?;
        Ok(base)
    }

    fn stream(&'static self, device: u64) -> Result<Box<dyn CopyStream>> {
        let mut stream = 0;
        // A blocking stream would wait for the application's kernels, which may wait for us.
        // SAFETY: the out parameter is a local.
        self.in_context(device, || unsafe {
            call!(self.driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))
        })?;
        Ok(Box::new(Stream { cuda: self, device, stream }))
    }

    unsafe fn copy_directly(
        &self,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
    ) -> bool {
        let identify = |address| self.resident(address);
        // SAFETY: the caller's.
        self.windows
            .as_ref()
            .is_some_and(|open| unsafe { open.copy(to, from, len, direction, identify) })
    }

    fn export(&self, allocation: &Allocation) -> Result<IpcHandle> {
        let mut handle = IpcMemHandle([0; _]);
        // SAFETY: the out parameter is a local.
        self.in_context(allocation.placement.device, || unsafe {
            call!(self.driver, cuIpcGetMemHandle(&mut handle, allocation.base))
        })?;
        Ok(handle.0)
    }

    fn import(&self, device: u64, _: Pid, handle: &IpcHandle, len: usize) -> Result<Imported> {
        let (mut address, handle) = (0, IpcMemHandle(*handle));
        let flags = IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        self.in_context(device, || {
            // SAFETY: the out parameter is a local, and the driver checks the handle.
            unsafe { call!(self.driver, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
            // The driver maps what the handle names, whatever length the peer claims. `residence`
            // could tell too, but would make a context on the peer's device.
            if self.mapped_range(address).is_ok_and(|(base, all)| len <= base + all - address) {
                return Ok(Imported { address, _descriptor: None });
            }
            // SAFETY: it has just been opened.
            unsafe { call!(self.driver, cuIpcCloseMemHandle(address)) }?;
            Err(Errno::EPROTO.because("the peer's allocation is shorter than it says"))
        })
    }

    unsafe fn unimport(&self, device: u64, address: usize) -> Result<()> {
        // SAFETY: the caller's.
        self.in_context(device, || unsafe { call!(self.driver, cuIpcCloseMemHandle(address)) })
    }

    fn dmabuf(&self, of: &Allocation, address: usize, len: usize) -> Result<(OwnedFd, u64)> {
        let (mut supported, device) = (0, self.device(of.placement.device)?);
        // SAFETY: the out parameter is a local. A driver before 11.7 refuses the attribute.
        unsafe {
            self.driver.cuDeviceGetAttribute(&mut supported, DEVICE_DMA_BUF_SUPPORTED, device)
        };
        let lacks = || {
            Errno::EOPNOTSUPP.because("a dma-buf needs CUDA 11.7 and NVIDIA's open kernel module")
        };
        if supported == 0 {
            return Err(lacks());
        }
        let page = rustix::param::page_size();
        let start = address - address % page;
        let len = (address + len).next_multiple_of(page) - start;
        self.in_context(of.placement.device, || {
            let mut fd: c_int = -1;
            let (out, kind) = ((&raw mut fd).cast(), RANGE_HANDLE_DMA_BUF_FD);
            // SAFETY: this kind of handle is an int.
            let status =
                unsafe { self.driver.cuMemGetHandleForAddressRange(out, start, len, kind, 0) };
            check(self.driver, "cuMemGetHandleForAddressRange", status.ok_or_else(lacks)?)?;
            // SAFETY: the driver made the descriptor for us.
            Ok((unsafe { OwnedFd::from_raw_fd(fd) }, (address - start) as u64))
        })
    }
}

struct Stream {
    cuda: &'static Cuda,
    device: u64,
    stream: Handle,
}

impl CopyStream for Stream {
    unsafe fn start(&mut self, to: usize, from: usize, len: usize, _: Direction) -> Result<()> {
        // SAFETY: the caller's.
        self.cuda.in_context(self.device, || unsafe {
            call!(self.cuda.driver, cuMemcpyAsync(to, from, len, self.stream))
        })
    }

    fn finished(&mut self) -> Result<bool> {
        let driver = self.cuda.driver;
        // SAFETY: the stream is never destroyed.
        self.cuda.in_context(self.device, || match unsafe { driver.cuStreamQuery(self.stream) } {
            ERROR_NOT_READY => Ok(false),
            status => check(driver, "cuStreamQuery", status).map(|()| true),
        })
    }
}
