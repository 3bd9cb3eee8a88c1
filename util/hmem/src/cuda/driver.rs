//! The part of `cuda.h` that we call. A `_v2` name is what the header's macro stands for.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use dlopen2::wrapper::WrapperApi;

pub type Status = c_uint;
/// `CUcontext` and `CUstream` are pointers, and `CUdeviceptr` is as wide as one.
pub type Handle = usize;

pub const SUCCESS: Status = 0;
pub const ERROR_INVALID_VALUE: Status = 1;
pub const ERROR_OUT_OF_MEMORY: Status = 2;
pub const ERROR_NOT_INITIALIZED: Status = 3;
pub const ERROR_DEINITIALIZED: Status = 4;
pub const ERROR_NO_DEVICE: Status = 100;
pub const ERROR_INVALID_DEVICE: Status = 101;
pub const ERROR_INVALID_CONTEXT: Status = 201;
pub const ERROR_ALREADY_MAPPED: Status = 208;
pub const ERROR_NOT_FOUND: Status = 500;
pub const ERROR_NOT_READY: Status = 600;
pub const ERROR_NOT_SUPPORTED: Status = 801;

pub const POINTER_MEMORY_TYPE: c_uint = 2;
pub const POINTER_SYNC_MEMOPS: c_uint = 6;
pub const POINTER_BUFFER_ID: c_uint = 7;
pub const POINTER_IS_MANAGED: c_uint = 8;
pub const POINTER_DEVICE_ORDINAL: c_uint = 9;
pub const POINTER_IS_LEGACY_IPC_CAPABLE: c_uint = 10;
pub const POINTER_RANGE_START_ADDR: c_uint = 11;
pub const POINTER_RANGE_SIZE: c_uint = 12;

pub const MEMORYTYPE_HOST: c_uint = 1;
pub const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_MODE_RELAXED: c_uint = 2;
pub const MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub const IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const DEVICE_DMA_BUF_SUPPORTED: c_uint = 124;
pub const RANGE_HANDLE_DMA_BUF_FD: c_uint = 1;

#[repr(C)]
pub struct IpcMemHandle(pub [u8; 64]);

#[derive(WrapperApi)]
pub struct Driver {
    cuInit: unsafe extern "C" fn(flags: c_uint) -> Status,
    cuGetErrorName: unsafe extern "C" fn(status: Status, name: *mut *const c_char) -> Status,
    cuDeviceGetCount: unsafe extern "C" fn(count: *mut c_int) -> Status,
    cuDeviceGet: unsafe extern "C" fn(device: *mut c_int, ordinal: c_int) -> Status,
    cuDeviceGetAttribute:
        unsafe extern "C" fn(value: *mut c_int, attribute: c_uint, device: c_int) -> Status,
    cuDevicePrimaryCtxRetain: unsafe extern "C" fn(context: *mut Handle, device: c_int) -> Status,
    cuCtxPushCurrent_v2: unsafe extern "C" fn(context: Handle) -> Status,
    cuCtxPopCurrent_v2: unsafe extern "C" fn(context: *mut Handle) -> Status,
    cuCtxGetFlags: unsafe extern "C" fn(flags: *mut c_uint) -> Status,
    cuCtxSetFlags: Option<unsafe extern "C" fn(flags: c_uint) -> Status>,
    cuThreadExchangeStreamCaptureMode: unsafe extern "C" fn(mode: *mut c_uint) -> Status,
    cuPointerGetAttributes: unsafe extern "C" fn(
        count: c_uint,
        attributes: *mut c_uint,
        values: *mut *mut c_void,
        address: Handle,
    ) -> Status,
    cuPointerSetAttribute:
        unsafe extern "C" fn(value: *const c_void, attribute: c_uint, address: Handle) -> Status,
    cuMemGetAddressRange_v2:
        unsafe extern "C" fn(base: *mut Handle, len: *mut usize, address: Handle) -> Status,
    cuMemAlloc_v2: unsafe extern "C" fn(address: *mut Handle, len: usize) -> Status,
    cuMemFree_v2: unsafe extern "C" fn(address: Handle) -> Status,
    cuMemHostAlloc: unsafe extern "C" fn(base: *mut *mut u8, len: usize, flags: c_uint) -> Status,
    cuStreamCreate: unsafe extern "C" fn(stream: *mut Handle, flags: c_uint) -> Status,
    cuStreamQuery: unsafe extern "C" fn(stream: Handle) -> Status,
    cuMemcpyAsync:
        unsafe extern "C" fn(to: Handle, from: Handle, len: usize, stream: Handle) -> Status,
    cuIpcGetMemHandle: unsafe extern "C" fn(handle: *mut IpcMemHandle, base: Handle) -> Status,
    cuIpcOpenMemHandle_v2:
        unsafe extern "C" fn(address: *mut Handle, handle: IpcMemHandle, flags: c_uint) -> Status,
    cuIpcCloseMemHandle: unsafe extern "C" fn(address: Handle) -> Status,
    cuMemGetHandleForAddressRange: Option<
        unsafe extern "C" fn(
            handle: *mut c_void,
            address: Handle,
            len: usize,
            kind: c_uint,
            flags: u64,
        ) -> Status,
    >,
}
