//! The part of `ze_api.h` that we call.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};

use dlopen2::wrapper::WrapperApi;

pub type Status = u32;
/// Every handle is a pointer.
pub type Handle = usize;

pub const SUCCESS: Status = 0;
pub const NOT_READY: Status = 1;
pub const ERROR_OUT_OF_HOST_MEMORY: Status = 0x7000_0002;
pub const ERROR_OUT_OF_DEVICE_MEMORY: Status = 0x7000_0003;
pub const ERROR_UNINITIALIZED: Status = 0x7800_0001;
pub const ERROR_UNSUPPORTED_FEATURE: Status = 0x7800_0003;

pub const INIT_GPU_ONLY: u32 = 1;
pub const MEMORY_UNKNOWN: u32 = 0;
pub const MEMORY_HOST: u32 = 1;
pub const MEMORY_DEVICE: u32 = 2;
pub const GROUP_COMPUTE: u32 = 1;
pub const GROUP_COPY: u32 = 2;
pub const QUEUE_ASYNCHRONOUS: u32 = 2;
pub const EVENT_POOL_HOST_VISIBLE: u32 = 1;
pub const EVENT_SCOPE_HOST: u32 = 4;
pub const EXTERNAL_DMA_BUF: u32 = 2;

/// A structure that starts with its type and a chain of extensions.
#[repr(C)]
pub struct Typed<T> {
    kind: u32,
    next: *mut c_void,
    pub body: T,
}

pub trait Body: Sized {
    const KIND: u32;

    fn typed(self) -> Typed<Self> {
        Typed { kind: Self::KIND, next: std::ptr::null_mut(), body: self }
    }

    fn extended<E>(self, extension: &mut Typed<E>) -> Typed<Self> {
        Typed { next: std::ptr::from_mut(extension).cast(), ..self.typed() }
    }
}

macro_rules! bodies {
    ($($name:ident = $kind:literal { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Default)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }

        impl Body for $name {
            const KIND: u32 = $kind;
        }
    )*};
}

bodies! {
    QueueGroup = 0x6 { flags: u32, max_fill_pattern: usize, queues: u32 }
    ContextDesc = 0xd { flags: u32 }
    QueueDesc = 0xe { ordinal: u32, index: u32, flags: u32, mode: u32, priority: u32 }
    EventPoolDesc = 0x10 { flags: u32, count: u32 }
    EventDesc = 0x11 { index: u32, signal: u32, wait: u32 }
    DeviceAllocDesc = 0x15 { flags: u32, ordinal: u32 }
    HostAllocDesc = 0x16 { flags: u32 }
    AllocProperties = 0x17 { kind: u32, id: u64, page_size: u64 }
    ExportDesc = 0x18 { flags: u32 }
    ExportFd = 0x1a { flags: u32, fd: c_int }
}

#[repr(C)]
pub struct IpcMemHandle(pub [u8; 64]);

#[derive(WrapperApi)]
pub struct Loader {
    zeInit: unsafe extern "C" fn(flags: u32) -> Status,
    zeDriverGet: unsafe extern "C" fn(count: *mut u32, drivers: *mut Handle) -> Status,
    zeDeviceGet:
        unsafe extern "C" fn(driver: Handle, count: *mut u32, devices: *mut Handle) -> Status,
    zeDeviceGetSubDevices:
        unsafe extern "C" fn(device: Handle, count: *mut u32, parts: *mut Handle) -> Status,
    zeDeviceGetCommandQueueGroupProperties: unsafe extern "C" fn(
        device: Handle,
        count: *mut u32,
        groups: *mut Typed<QueueGroup>,
    ) -> Status,
    zeContextCreate: unsafe extern "C" fn(
        driver: Handle,
        desc: *const Typed<ContextDesc>,
        context: *mut Handle,
    ) -> Status,
    zeMemGetAllocProperties: unsafe extern "C" fn(
        context: Handle,
        address: usize,
        properties: *mut Typed<AllocProperties>,
        device: *mut Handle,
    ) -> Status,
    zeMemGetAddressRange: unsafe extern "C" fn(
        context: Handle,
        address: usize,
        base: *mut usize,
        len: *mut usize,
    ) -> Status,
    zeMemAllocDevice: unsafe extern "C" fn(
        context: Handle,
        desc: *const Typed<DeviceAllocDesc>,
        len: usize,
        alignment: usize,
        device: Handle,
        base: *mut usize,
    ) -> Status,
    zeMemAllocHost: unsafe extern "C" fn(
        context: Handle,
        desc: *const Typed<HostAllocDesc>,
        len: usize,
        alignment: usize,
        base: *mut *mut u8,
    ) -> Status,
    zeMemFree: unsafe extern "C" fn(context: Handle, base: usize) -> Status,
    zeMemGetIpcHandle:
        unsafe extern "C" fn(context: Handle, base: usize, handle: *mut IpcMemHandle) -> Status,
    zeMemOpenIpcHandle: unsafe extern "C" fn(
        context: Handle,
        device: Handle,
        handle: IpcMemHandle,
        flags: u32,
        base: *mut usize,
    ) -> Status,
    zeMemCloseIpcHandle: unsafe extern "C" fn(context: Handle, base: usize) -> Status,
    zeCommandListCreateImmediate: unsafe extern "C" fn(
        context: Handle,
        device: Handle,
        desc: *const Typed<QueueDesc>,
        list: *mut Handle,
    ) -> Status,
    zeCommandListAppendMemoryCopy: unsafe extern "C" fn(
        list: Handle,
        to: usize,
        from: usize,
        len: usize,
        event: Handle,
        wait_count: u32,
        wait_events: *mut Handle,
    ) -> Status,
    zeEventPoolCreate: unsafe extern "C" fn(
        context: Handle,
        desc: *const Typed<EventPoolDesc>,
        device_count: u32,
        devices: *mut Handle,
        pool: *mut Handle,
    ) -> Status,
    zeEventCreate: unsafe extern "C" fn(
        pool: Handle,
        desc: *const Typed<EventDesc>,
        event: *mut Handle,
    ) -> Status,
    zeEventQueryStatus: unsafe extern "C" fn(event: Handle) -> Status,
    zeEventHostReset: unsafe extern "C" fn(event: Handle) -> Status,
}
