//! Intel devices, through Level Zero. A device's number is `driver << 16 | device`.
//!
//! libfabric's API cannot carry the application's context, so we have one of our own for each
//! driver. That relies on Intel's driver, which keeps one table of allocations for all contexts.

mod handle;
mod loader;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;

use hashbrown::HashMap;
use rustix::process::Pid;
use weft_api::{Errno, MemoryKind, Result, Segment};

use self::loader::*;
use crate::backend::{
    Allocation, Backend, CopyStream, Direction, Imported, IpcHandle, Placement, Residence, load,
};
use crate::shared::ReadMostly;

pub struct LevelZero {
    loader: &'static Loader,
    contexts: Vec<Handle>,
    devices: Vec<Device>,
    dmabufs: Exports<RawFd>,
    handles: Exports<IpcHandle>,
    lender: handle::Lender,
}

/// What was last exported at each base address, with the allocation's id. The driver owns the
/// descriptors, and some versions open another for each request.
struct Exports<T>(ReadMostly<HashMap<usize, (u64, T)>>);

impl<T: Copy> Exports<T> {
    fn get(&self, of: &Allocation, export: impl FnOnce() -> Result<T>) -> Result<T> {
        let find = |known: &HashMap<usize, (u64, T)>| {
            known.get(&of.base).filter(|(id, _)| *id == of.id).map(|&(_, made)| made)
        };
        if let Some(made) = find(&self.0.read()) {
            return Ok(made);
        }
        let mut known = self.0.write();
        if let Some(made) = find(&known) {
            return Ok(made);
        }
        export().inspect(|&made| _ = known.insert(of.base, (of.id, made)))
    }
}

struct Device {
    number: u64,
    context: Handle,
    handle: Handle,
    /// Its tiles, whose memory it reaches.
    parts: Vec<Handle>,
}

/// Calls a loader function, and names it if it fails.
macro_rules! call {
    ($loader:expr, $function:ident($($argument:expr),*)) => {
        check(stringify!($function), $loader.$function($($argument),*))
    };
}

fn check(function: &str, status: Status) -> Result<()> {
    let (errno, name) = match status {
        SUCCESS => return Ok(()),
        ERROR_OUT_OF_HOST_MEMORY => (Errno::ENOMEM, "ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY"),
        ERROR_OUT_OF_DEVICE_MEMORY => (Errno::ENOMEM, "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
        ERROR_UNINITIALIZED => (Errno::ENODEV, "ZE_RESULT_ERROR_UNINITIALIZED"),
        ERROR_UNSUPPORTED_FEATURE => (Errno::EOPNOTSUPP, "ZE_RESULT_ERROR_UNSUPPORTED_FEATURE"),
        _ => (Errno::EIO, "an error"),
    };
    Err(errno.because(format!("{function} failed with {name} ({status:#x})")))
}

/// Asks for a list twice: first for its length.
fn list(get: impl Fn(*mut u32, *mut Handle) -> Result<()>) -> Result<Vec<Handle>> {
    let mut count = 0;
    get(&mut count, null_mut())?;
    let mut handles = vec![0; count as usize];
    get(&mut count, handles.as_mut_ptr())?;
    handles.truncate(count as usize);
    Ok(handles)
}

/// A copy of a descriptor of the driver's, which is open for as long as its allocation lives.
fn duplicate(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and what it opens is ours.
    unsafe {
        match libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) {
            ..0 => Err(std::io::Error::last_os_error().into()),
            copy => Ok(OwnedFd::from_raw_fd(copy)),
        }
    }
}

impl LevelZero {
    pub fn load() -> Result<Self> {
        let loader: &Loader = load("libze_loader.so.1")?;
        let (mut contexts, mut devices) = (Vec::new(), Vec::new());
        // SAFETY: `list` gives room for the count that it passes, and handles are the loader's own.
        unsafe {
            call!(loader, zeInit(INIT_GPU_ONLY))?;
            for (high, driver) in (0..).zip(list(|n, to| call!(loader, zeDriverGet(n, to)))?) {
                let mut context = 0;
                call!(
                    loader,
                    zeContextCreate(driver, &ContextDesc::default().typed(), &mut context)
                )?;
                contexts.push(context);
                let handles = list(|n, to| call!(loader, zeDeviceGet(driver, n, to)))?;
                for (low, handle) in (0..).zip(handles) {
                    let parts = list(|n, to| call!(loader, zeDeviceGetSubDevices(handle, n, to)))?;
                    devices.push(Device { number: high << 16 | low, context, handle, parts });
                }
            }
        }
        if devices.is_empty() {
            return Err(Errno::ENODEV.because("Level Zero finds no GPU"));
        }
        Ok(Self {
            loader,
            contexts,
            devices,
            dmabufs: Exports(ReadMostly::default()),
            handles: Exports(ReadMostly::default()),
            lender: handle::Lender::default(),
        })
    }

    fn device(&self, number: u64) -> Result<&Device> {
        let missing =
            || Errno::ENODEV.because(format!("there is no Level Zero device {number:#x}"));
        self.devices.iter().find(|device| device.number == number).ok_or_else(missing)
    }

    /// A group of queues that runs no kernels, if there is one. In any other, a copy can queue behind
    /// a kernel that waits for it.
    fn copy_group(&self, device: Handle) -> Result<u32> {
        let (loader, mut count) = (self.loader, 0);
        // SAFETY: there is room for the count that is passed.
        let mut get = |to| unsafe {
            call!(loader, zeDeviceGetCommandQueueGroupProperties(device, &mut count, to))
                .map(|()| count)
        };
        let mut groups: Vec<_> =
            (0..get(null_mut())?).map(|_| QueueGroup::default().typed()).collect();
        get(groups.as_mut_ptr())?;
        let copiers = (0..).zip(groups).filter(|(_, group)| group.body.flags & GROUP_COPY != 0);
        let best = copiers.min_by_key(|(_, group)| group.body.flags & GROUP_COMPUTE);
        Ok(best.map_or(0, |(ordinal, _)| ordinal))
    }

    fn descriptor(&self, of: &Allocation) -> Result<RawFd> {
        let context = self.device(of.placement.device)?.context;
        let mut export = ExportFd { flags: EXTERNAL_DMA_BUF, fd: -1 }.typed();
        let mut properties = AllocProperties::default().extended(&mut export);
        // SAFETY: the structure and its extension are locals, and the device is optional.
        unsafe {
            call!(
                self.loader,
                zeMemGetAllocProperties(context, of.base, &mut properties, null_mut())
            )
        }?;
        if export.body.fd < 0 {
            return Err(Errno::EOPNOTSUPP.because("the Level Zero driver exports no dma-buf"));
        }
        Ok(export.body.fd)
    }
}

impl Backend for LevelZero {
    fn residence(&self, address: usize) -> Result<Residence> {
        for &context in &self.contexts {
            let (mut properties, mut owner) = (AllocProperties::default().typed(), 0);
            // SAFETY: the out parameters are locals. An unknown address is no error.
            unsafe {
                call!(
                    self.loader,
                    zeMemGetAllocProperties(context, address, &mut properties, &mut owner)
                )
            }?;
            let AllocProperties { kind, id, .. } = properties.body;
            if kind == MEMORY_UNKNOWN {
                continue;
            }
            let owns = |device: &&Device| device.handle == owner || device.parts.contains(&owner);
            // Shared memory may belong to no device, and the host reaches it.
            let Some(device) = self.devices.iter().find(owns).filter(|_| kind != MEMORY_HOST)
            else {
                return match kind {
                    MEMORY_DEVICE => Err(Errno::ENODEV.because(format!(
                        "{address:#x} is on a device that zeDeviceGet does not list"
                    ))),
                    _ => Ok(Residence::Host),
                };
            };
            let (mut base, mut len) = (0, 0);
            // SAFETY: the out parameters are locals.
            unsafe {
                call!(self.loader, zeMemGetAddressRange(context, address, &mut base, &mut len))
            }?;
            let placement = Placement { kind: MemoryKind::ZE, device: device.number };
            let resident = kind == MEMORY_DEVICE;
            return Ok(Residence::Device(Allocation { placement, base, len, id, resident }));
        }
        Ok(Residence::Unknown)
    }

    fn is_live(&self, allocation: &Allocation) -> bool {
        let mut properties = AllocProperties::default().typed();
        // SAFETY: the structure is a local, and the device is optional.
        let ask = |it: &Device| unsafe {
            call!(
                self.loader,
                zeMemGetAllocProperties(it.context, allocation.base, &mut properties, null_mut())
            )
        };
        self.device(allocation.placement.device).and_then(ask).is_ok()
            && (properties.body.kind, properties.body.id) == (MEMORY_DEVICE, allocation.id)
    }

    fn allocate(&self, device: u64, len: usize) -> Result<usize> {
        let Device { context, handle, .. } = *self.device(device)?;
        let mut export = ExportDesc { flags: EXTERNAL_DMA_BUF }.typed();
        let (desc, mut base) = (DeviceAllocDesc::default().extended(&mut export), 0);
        // SAFETY: the description, its extension and the out parameter are locals.
        unsafe { call!(self.loader, zeMemAllocDevice(context, &desc, len, 0, handle, &mut base)) }?;
        Ok(base)
    }

    unsafe fn free(&self, device: u64, base: usize) -> Result<()> {
        let context = self.device(device)?.context;
        // SAFETY: the caller's.
        unsafe { call!(self.loader, zeMemFree(context, base)) }
    }

    fn allocate_pinned(&self, device: u64, len: usize) -> Result<*mut u8> {
        let (context, mut base) = (self.device(device)?.context, null_mut());
        let desc = HostAllocDesc::default().typed();
        // SAFETY: the description and the out parameter are locals.
        unsafe { call!(self.loader, zeMemAllocHost(context, &desc, len, 0, &mut base)) }?;
        Ok(base)
    }

    fn stream(&'static self, device: u64) -> Result<Box<dyn CopyStream>> {
        let Device { context, mut handle, .. } = *self.device(device)?;
        let ordinal = self.copy_group(handle)?;
        let queue = QueueDesc { ordinal, mode: QUEUE_ASYNCHRONOUS, ..Default::default() }.typed();
        let pool_desc = EventPoolDesc { flags: EVENT_POOL_HOST_VISIBLE, count: 1 }.typed();
        let event_desc = EventDesc { index: 0, signal: EVENT_SCOPE_HOST, wait: 0 }.typed();
        let (loader, mut list, mut pool, mut event) = (self.loader, 0, 0, 0);
        // SAFETY: the descriptions and the out parameters are locals.
        unsafe {
            call!(loader, zeCommandListCreateImmediate(context, handle, &queue, &mut list))?;
            call!(loader, zeEventPoolCreate(context, &pool_desc, 1, &mut handle, &mut pool))?;
            call!(loader, zeEventCreate(pool, &event_desc, &mut event))?;
        }
        Ok(Box::new(CommandList { loader, list, event }))
    }

    fn export(&self, allocation: &Allocation) -> Result<IpcHandle> {
        self.handles.get(allocation, || {
            let (context, mut handle) =
                (self.device(allocation.placement.device)?.context, IpcMemHandle([0; _]));
            // SAFETY: the out parameter is a local.
            unsafe {
                call!(self.loader, zeMemGetIpcHandle(context, allocation.base, &mut handle))
            }?;
            Ok(self.lender.offer(allocation, handle.0))
        })
    }

    fn import(&self, device: u64, owner: Pid, handle: &IpcHandle, len: usize) -> Result<Imported> {
        let (ours, descriptor) = handle::adopt(owner, handle)?;
        let (device, ours, mut address) = (self.device(device)?, IpcMemHandle(ours), 0);
        // SAFETY: the out parameter is a local, and the driver checks the handle.
        unsafe {
            call!(
                self.loader,
                zeMemOpenIpcHandle(device.context, device.handle, ours, 0, &mut address)
            )
        }?;
        // The driver maps what the handle names, whatever length the peer claims.
        if let Err(error) = crate::verify(MemoryKind::ZE, Segment { base: address as *mut u8, len })
        {
            // SAFETY: it has just been opened.
            unsafe { self.unimport(device.number, address) }?;
            return Err(error);
        }
        Ok(Imported { address, _descriptor: descriptor })
    }

    unsafe fn unimport(&self, device: u64, address: usize) -> Result<()> {
        let context = self.device(device)?.context;
        // SAFETY: the caller's.
        unsafe { call!(self.loader, zeMemCloseIpcHandle(context, address)) }
    }

    fn dmabuf(&self, of: &Allocation, address: usize, _: usize) -> Result<(OwnedFd, u64)> {
        let before = || Errno::EOPNOTSUPP.because("the buffer starts before its allocation");
        let offset = address.checked_sub(of.base).ok_or_else(before)?;
        let descriptor = self.dmabufs.get(of, || self.descriptor(of))?;
        Ok((duplicate(descriptor)?, offset as u64))
    }
}

/// An immediate command list, and the event that its one copy signals.
struct CommandList {
    loader: &'static Loader,
    list: Handle,
    event: Handle,
}

impl CopyStream for CommandList {
    unsafe fn start(&mut self, to: usize, from: usize, len: usize, _: Direction) -> Result<()> {
        let Self { loader, list, event } = *self;
        // SAFETY: the caller's; no other thread has this list, and the last copy has ended.
        unsafe {
            call!(loader, zeEventHostReset(event))?;
            call!(loader, zeCommandListAppendMemoryCopy(list, to, from, len, event, 0, null_mut()))
        }
    }

    fn finished(&mut self) -> Result<bool> {
        // SAFETY: the event is never destroyed.
        match unsafe { self.loader.zeEventQueryStatus(self.event) } {
            NOT_READY => Ok(false),
            status => check("zeEventQueryStatus", status).map(|()| true),
        }
    }
}
