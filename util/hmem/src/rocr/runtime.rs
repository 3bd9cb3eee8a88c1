//! The part of `hsa.h` and `hsa_ext_amd.h` that we call.

#![allow(clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use dlopen2::wrapper::WrapperApi;

pub type Status = c_uint;

/// An agent, a memory pool or a signal.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Handle(u64);

pub type Visitor = unsafe extern "C" fn(handle: Handle, data: *mut c_void) -> Status;
pub type Notifier = extern "C" fn(address: usize, data: *mut c_void);

pub const SUCCESS: Status = 0;
pub const ERROR_INVALID_ARGUMENT: Status = 0x1001;
pub const ERROR_OUT_OF_RESOURCES: Status = 0x1008;

pub const AGENT_INFO_DEVICE: c_uint = 17;
pub const DEVICE_TYPE_CPU: c_uint = 0;
pub const DEVICE_TYPE_GPU: c_uint = 1;

pub const POOL_INFO_SEGMENT: c_uint = 0;
pub const POOL_INFO_GLOBAL_FLAGS: c_uint = 1;
pub const POOL_INFO_RUNTIME_ALLOC_ALLOWED: c_uint = 5;
pub const SEGMENT_GLOBAL: c_uint = 0;
pub const POOL_FINE_GRAINED: u32 = 2;
pub const POOL_COARSE_GRAINED: u32 = 4;

pub const POINTER_UNKNOWN: c_uint = 0;
pub const POINTER_HSA: c_uint = 1;
pub const POINTER_LOCKED: c_uint = 2;
pub const POINTER_RESERVED_ADDR: c_uint = 5;
pub const POINTER_HSA_VMEM: c_uint = 6;

pub const ACCESS_NONE: c_uint = 0;

#[derive(Default)]
#[repr(C)]
pub struct PointerInfo {
    pub size: u32,
    pub kind: c_uint,
    pub agent_base: usize,
    pub host_base: usize,
    pub len: usize,
    pub user_data: usize,
    pub owner: Handle,
}

/// `hsa_amd_ipc_memory_t`.
pub type IpcMemory = [u32; 8];

#[derive(WrapperApi)]
pub struct Runtime {
    hsa_init: unsafe extern "C" fn() -> Status,
    hsa_status_string: unsafe extern "C" fn(status: Status, text: *mut *const c_char) -> Status,
    hsa_iterate_agents: unsafe extern "C" fn(visit: Visitor, data: *mut c_void) -> Status,
    hsa_agent_get_info:
        unsafe extern "C" fn(agent: Handle, attribute: c_uint, value: *mut u32) -> Status,
    hsa_signal_create: unsafe extern "C" fn(
        value: i64,
        consumer_count: u32,
        consumers: *const Handle,
        signal: *mut Handle,
    ) -> Status,
    hsa_signal_store_screlease: unsafe extern "C" fn(signal: Handle, value: i64),
    hsa_signal_load_scacquire: unsafe extern "C" fn(signal: Handle) -> i64,
    hsa_amd_agent_iterate_memory_pools:
        unsafe extern "C" fn(agent: Handle, visit: Visitor, data: *mut c_void) -> Status,
    hsa_amd_memory_pool_get_info:
        unsafe extern "C" fn(pool: Handle, attribute: c_uint, value: *mut u32) -> Status,
    hsa_amd_memory_pool_allocate:
        unsafe extern "C" fn(pool: Handle, len: usize, flags: u32, base: *mut usize) -> Status,
    hsa_amd_memory_pool_free: unsafe extern "C" fn(base: usize) -> Status,
    hsa_amd_agents_allow_access: unsafe extern "C" fn(
        count: u32,
        agents: *const Handle,
        flags: *const u32,
        base: usize,
    ) -> Status,
    hsa_amd_pointer_info: unsafe extern "C" fn(
        address: usize,
        info: *mut PointerInfo,
        allocator: *const c_void,
        agent_count: *mut u32,
        agents: *mut *mut Handle,
    ) -> Status,
    hsa_amd_register_deallocation_callback:
        unsafe extern "C" fn(address: usize, notify: Notifier, data: *mut c_void) -> Status,
    hsa_amd_memory_async_copy: unsafe extern "C" fn(
        to: usize,
        to_agent: Handle,
        from: usize,
        from_agent: Handle,
        len: usize,
        dependency_count: u32,
        dependencies: *const Handle,
        signal: Handle,
    ) -> Status,
    hsa_amd_ipc_memory_create:
        unsafe extern "C" fn(base: usize, len: usize, handle: *mut IpcMemory) -> Status,
    hsa_amd_ipc_memory_attach: unsafe extern "C" fn(
        handle: *const IpcMemory,
        len: usize,
        agent_count: u32,
        agents: *const Handle,
        address: *mut usize,
    ) -> Status,
    hsa_amd_ipc_memory_detach: unsafe extern "C" fn(address: usize) -> Status,
    hsa_amd_vmem_get_access:
        Option<unsafe extern "C" fn(address: usize, rights: *mut c_uint, agent: Handle) -> Status>,
    hsa_amd_portable_export_dmabuf: Option<
        unsafe extern "C" fn(address: usize, len: usize, fd: *mut c_int, at: *mut u64) -> Status,
    >,
}
