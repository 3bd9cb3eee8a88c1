//! AMD devices, through the ROCr runtime. Devices are numbered as it lists its GPU agents.

mod runtime;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::Pid;
use weft_api::{Errno, MemoryKind, Result};

use self::runtime::*;
use crate::backend::{
    Allocation, Backend, CopyStream, Direction, Imported, IpcHandle, Placement, Residence, load,
};
use crate::shared::ReadMostly;

/// ROCr does not number allocations, so we do, by base address, until it reports each one freed.
static IDS: LazyLock<ReadMostly<BTreeMap<usize, u64>>> = LazyLock::new(Default::default);
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub struct Rocr {
    runtime: &'static Runtime,
    host: Handle,
    gpus: Vec<Handle>,
}

/// Calls a runtime function, and names it if it fails.
macro_rules! call {
    ($runtime:expr, $function:ident($($argument:expr),*)) => {
        check($runtime, stringify!($function), $runtime.$function($($argument),*))
    };
}

fn check(runtime: &Runtime, function: &str, status: Status) -> Result<()> {
    let errno = match status {
        SUCCESS => return Ok(()),
        ERROR_INVALID_ARGUMENT => Errno::EINVAL,
        ERROR_OUT_OF_RESOURCES => Errno::ENOMEM,
        _ => Errno::EIO,
    };
    let mut text = null();
    // SAFETY: on success the runtime points `text` at a static string.
    let text = unsafe {
        let known = runtime.hsa_status_string(status, &mut text) == SUCCESS;
        if known { CStr::from_ptr(text) } else { c"an unknown error" }
    };
    Err(errno.because(format!("{function} failed with {} ({status:#x})", text.to_string_lossy())))
}

/// Adds each handle of an iteration to the `Vec<Handle>` at `list`.
unsafe extern "C" fn collect(handle: Handle, list: *mut c_void) -> Status {
    // SAFETY: both callers pass their own vector.
    unsafe { &mut *list.cast::<Vec<Handle>>() }.push(handle);
    SUCCESS
}

extern "C" fn forget(base: usize, _: *mut c_void) {
    IDS.write().remove(&base);
}

/// The runtime tells neither the bounds of a `hipMemMap` nor its end. So each page counts as an
/// allocation, and as a new one each time.
fn mapped_page(device: usize, address: usize) -> Residence {
    let (len, id) = (rustix::param::page_size(), NEXT_ID.fetch_add(1, Ordering::Relaxed));
    let placement = Placement { kind: MemoryKind::ROCR, device: device as u64 };
    Residence::Device(Allocation {
        placement,
        base: address - address % len,
        len,
        id,
        resident: true,
    })
}

impl Rocr {
    pub fn load() -> Result<Self> {
        let runtime: &Runtime = load("libhsa-runtime64.so.1")?;
        let mut agents = Vec::<Handle>::new();
        // SAFETY: `collect` gets the vector that it expects.
        unsafe {
            call!(runtime, hsa_init())?;
            call!(runtime, hsa_iterate_agents(collect, (&raw mut agents).cast()))?;
        }
        let (mut host, mut gpus) = (None, Vec::new());
        for agent in agents {
            let mut kind = 0;
            // SAFETY: the attribute is an enumeration.
            unsafe { call!(runtime, hsa_agent_get_info(agent, AGENT_INFO_DEVICE, &mut kind)) }?;
            match kind {
                DEVICE_TYPE_CPU => host = host.or(Some(agent)),
                DEVICE_TYPE_GPU => gpus.push(agent),
                _ => {}
            }
        }
        match host {
            Some(host) if !gpus.is_empty() => Ok(Self { runtime, host, gpus }),
            _ => Err(Errno::ENODEV.because("the ROCr runtime finds no GPU")),
        }
    }

    fn gpu(&self, device: u64) -> Result<Handle> {
        let missing = || Errno::ENODEV.because(format!("there is no ROCr device {device}"));
        self.gpus.get(device as usize).copied().ok_or_else(missing)
    }

    fn allocate_from(&self, agent: Handle, grain: u32, len: usize) -> Result<usize> {
        let mut pools = Vec::<Handle>::new();
        let list = (&raw mut pools).cast();
        // SAFETY: `collect` gets the vector that it expects.
        unsafe { call!(self.runtime, hsa_amd_agent_iterate_memory_pools(agent, collect, list)) }?;
        let attribute = |pool, name| {
            let mut value = 0;
            // SAFETY: none of the three attributes is wider than the zeroed value.
            let status =
                unsafe { self.runtime.hsa_amd_memory_pool_get_info(pool, name, &mut value) };
            (status == SUCCESS).then_some(value)
        };
        let suits = |&pool: &Handle| {
            attribute(pool, POOL_INFO_SEGMENT) == Some(SEGMENT_GLOBAL)
                && attribute(pool, POOL_INFO_RUNTIME_ALLOC_ALLOWED).is_some_and(|yes| yes != 0)
                && attribute(pool, POOL_INFO_GLOBAL_FLAGS).is_some_and(|flags| flags & grain != 0)
        };
        let none = || Errno::ENOMEM.because("the ROCr agent has no memory pool to allocate from");
        let (pool, mut base) = (pools.into_iter().find(suits).ok_or_else(none)?, 0);
        // SAFETY: the out parameter is a local.
        unsafe { call!(self.runtime, hsa_amd_memory_pool_allocate(pool, len, 0, &mut base)) }?;
        Ok(base)
    }

    /// The first GPU that reaches what `hipMemMap` has mapped at an address.
    fn mapped_device(&self, address: usize) -> Option<usize> {
        // ROCm 6 counts the address after a mapping as in it. That one is even, and the next is not.
        let address = address | 1;
        let rights = |&gpu| {
            let mut rights = ACCESS_NONE;
            // SAFETY: the out parameter is a local.
            let status = unsafe { self.runtime.hsa_amd_vmem_get_access(address, &mut rights, gpu) };
            (status == Some(SUCCESS)).then_some(rights)
        };
        self.gpus.iter().map_while(rights).position(|rights| rights != ACCESS_NONE)
    }

    /// The allocation's number. If the runtime will not report its end, each call gives a new one.
    fn identify(&self, info: &PointerInfo) -> u64 {
        let base = info.agent_base;
        if let Some(&id) = IDS.read().get(&base) {
            return id;
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        // The lock is not held: the runtime may be calling `forget` under a lock of its own.
        // SAFETY: `forget` ignores its data.
        let watch = || unsafe {
            self.runtime.hsa_amd_register_deallocation_callback(base, forget, null_mut())
        };
        if info.kind == POINTER_HSA && watch() == SUCCESS {
            return *IDS.write().entry(base).or_insert(id);
        }
        id
    }
}

impl Backend for Rocr {
    fn residence(&self, address: usize) -> Result<Residence> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        // SAFETY: the structure states its size, and the list of agents is optional.
        unsafe {
            call!(
                self.runtime,
                hsa_amd_pointer_info(address, &mut info, null(), null_mut(), null_mut())
            )
        }?;
        let owner = self.gpus.iter().position(|&gpu| gpu == info.owner);
        Ok(match (info.kind, owner) {
            (POINTER_UNKNOWN | POINTER_RESERVED_ADDR, _) => self
                .mapped_device(address)
                .map_or(Residence::Unknown, |it| mapped_page(it, address)),
            (POINTER_LOCKED, _) | (_, None) => Residence::Host,
            (POINTER_HSA_VMEM, Some(device)) => mapped_page(device, address),
            (_, Some(device)) => Residence::Device(Allocation {
                placement: Placement { kind: MemoryKind::ROCR, device: device as u64 },
                base: info.agent_base,
                len: info.len,
                id: self.identify(&info),
                resident: true,
            }),
        })
    }

    fn is_live(&self, allocation: &Allocation) -> bool {
        IDS.read().get(&allocation.base) == Some(&allocation.id)
    }

    fn allocate(&self, device: u64, len: usize) -> Result<usize> {
        self.allocate_from(self.gpu(device)?, POOL_COARSE_GRAINED, len)
    }

    unsafe fn free(&self, _: u64, base: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(self.runtime, hsa_amd_memory_pool_free(base)) }
    }

    fn allocate_pinned(&self, device: u64, len: usize) -> Result<*mut u8> {
        let gpu = self.gpu(device)?;
        let base = self.allocate_from(self.host, POOL_FINE_GRAINED, len)?;
        // SAFETY: a list of one agent.
        unsafe { call!(self.runtime, hsa_amd_agents_allow_access(1, &gpu, null(), base)) }?;
        Ok(base as *mut u8)
    }

    fn stream(&'static self, device: u64) -> Result<Box<dyn CopyStream>> {
        let (gpu, mut signal) = (self.gpu(device)?, Handle::default());
        // SAFETY: the out parameter is a local.
        unsafe { call!(self.runtime, hsa_signal_create(0, 0, null(), &mut signal)) }?;
        Ok(Box::new(Signal { rocr: self, gpu, signal }))
    }

    fn export(&self, of: &Allocation) -> Result<IpcHandle> {
        let mut handle = [IpcMemory::default(); 2];
        // SAFETY: the out parameter is a local.
        unsafe { call!(self.runtime, hsa_amd_ipc_memory_create(of.base, of.len, &mut handle[0])) }?;
        Ok(zerocopy::transmute!(handle))
    }

    fn import(&self, device: u64, _: Pid, handle: &IpcHandle, len: usize) -> Result<Imported> {
        let [handle, _]: [IpcMemory; 2] = zerocopy::transmute!(*handle);
        let (gpu, mut address) = (self.gpu(device)?, 0);
        // SAFETY: a list of one agent; the runtime checks the handle and the length.
        unsafe {
            call!(self.runtime, hsa_amd_ipc_memory_attach(&handle, len, 1, &gpu, &mut address))
        }?;
        Ok(Imported { address, _descriptor: None })
    }

    unsafe fn unimport(&self, _: u64, address: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(self.runtime, hsa_amd_ipc_memory_detach(address)) }
    }

    fn dmabuf(&self, _: &Allocation, address: usize, len: usize) -> Result<(OwnedFd, u64)> {
        let (mut fd, mut offset) = (-1, 0);
        let lacks = || Errno::EOPNOTSUPP.because("this ROCr lacks hsa_amd_portable_export_dmabuf");
        // SAFETY: the out parameters are locals.
        let status = unsafe {
            self.runtime.hsa_amd_portable_export_dmabuf(address, len, &mut fd, &mut offset)
        };
        check(self.runtime, "hsa_amd_portable_export_dmabuf", status.ok_or_else(lacks)?)?;
        // SAFETY: the runtime made the descriptor for us; its own way to close one is `close`.
        Ok((unsafe { OwnedFd::from_raw_fd(fd) }, offset))
    }
}

/// A signal that counts one copy down to zero.
struct Signal {
    rocr: &'static Rocr,
    gpu: Handle,
    signal: Handle,
}

impl CopyStream for Signal {
    unsafe fn start(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        let Self { rocr, gpu, signal } = *self;
        let (target, source) = match direction {
            Direction::ToHost => (rocr.host, gpu),
            Direction::ToDevice => (gpu, rocr.host),
            Direction::BetweenDevices => (gpu, gpu),
        };
        // SAFETY: the caller's; the signal is never destroyed.
        unsafe {
            rocr.runtime.hsa_signal_store_screlease(signal, 1);
            call!(
                rocr.runtime,
                hsa_amd_memory_async_copy(to, target, from, source, len, 0, null(), signal)
            )
        }
    }

    fn finished(&mut self) -> Result<bool> {
        // SAFETY: the signal is never destroyed.
        match unsafe { self.rocr.runtime.hsa_signal_load_scacquire(self.signal) } {
            ..0 => Err(Errno::EIO.because("hsa_amd_memory_async_copy failed on the device")),
            left => Ok(left == 0),
        }
    }
}
