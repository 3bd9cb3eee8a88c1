//! The libraries' function tables, and their ways of reporting errors.

#![allow(clippy::too_many_arguments, clippy::type_complexity)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::LazyLock;

use dlopen2::wrapper::{Container, WrapperApi};
use rustix::process::{Resource, getrlimit};
use weft_api::{Errno, Error, Result};
use weft_runtime::CloseOnFork;

use crate::sys::*;

#[derive(WrapperApi)]
pub(crate) struct Verbs {
    ibv_get_device_list: unsafe extern "C" fn(count: *mut c_int) -> *mut *mut ibv_device,
    ibv_free_device_list: unsafe extern "C" fn(list: *mut *mut ibv_device),
    ibv_open_device: unsafe extern "C" fn(device: *mut ibv_device) -> *mut ibv_context,
    ibv_close_device: unsafe extern "C" fn(context: *mut ibv_context) -> c_int,
    ibv_query_device:
        unsafe extern "C" fn(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int,
    ibv_query_port: unsafe extern "C" fn(
        context: *mut ibv_context,
        port: u8,
        attr: *mut ibv_port_attr,
    ) -> c_int,
    ibv_query_pkey: unsafe extern "C" fn(
        context: *mut ibv_context,
        port: u8,
        index: c_int,
        key: *mut u16,
    ) -> c_int,
    #[dlopen2_name = "_ibv_query_gid_table"]
    ibv_query_gid_table: unsafe extern "C" fn(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize,
    ibv_get_async_event:
        unsafe extern "C" fn(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int,
    ibv_ack_async_event: unsafe extern "C" fn(event: *mut ibv_async_event),
    ibv_event_type_str: unsafe extern "C" fn(event: u32) -> *const c_char,
    ibv_wc_status_str: unsafe extern "C" fn(status: u32) -> *const c_char,
    ibv_alloc_pd: unsafe extern "C" fn(context: *mut ibv_context) -> *mut ibv_pd,
    ibv_dealloc_pd: unsafe extern "C" fn(pd: *mut ibv_pd) -> c_int,
    ibv_reg_mr_iova2: unsafe extern "C" fn(
        pd: *mut ibv_pd,
        address: usize,
        len: usize,
        iova: u64,
        access: u32,
    ) -> *mut ibv_mr,
    ibv_reg_dmabuf_mr: Option<
        unsafe extern "C" fn(
            pd: *mut ibv_pd,
            offset: u64,
            len: usize,
            iova: u64,
            fd: c_int,
            access: u32,
        ) -> *mut ibv_mr,
    >,
    ibv_dereg_mr: unsafe extern "C" fn(mr: *mut ibv_mr) -> c_int,
    ibv_create_ah: unsafe extern "C" fn(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah,
    ibv_destroy_ah: unsafe extern "C" fn(ah: *mut ibv_ah) -> c_int,
    ibv_create_comp_channel:
        unsafe extern "C" fn(context: *mut ibv_context) -> *mut ibv_comp_channel,
    ibv_destroy_comp_channel: unsafe extern "C" fn(channel: *mut ibv_comp_channel) -> c_int,
    ibv_create_cq: unsafe extern "C" fn(
        context: *mut ibv_context,
        entries: c_int,
        label: usize,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq,
    ibv_destroy_cq: unsafe extern "C" fn(cq: *mut ibv_cq) -> c_int,
    ibv_get_cq_event: unsafe extern "C" fn(
        channel: *mut ibv_comp_channel,
        cq: *mut *mut ibv_cq,
        label: *mut usize,
    ) -> c_int,
    ibv_ack_cq_events: unsafe extern "C" fn(cq: *mut ibv_cq, count: u32),
    ibv_create_srq:
        unsafe extern "C" fn(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq,
    ibv_destroy_srq: unsafe extern "C" fn(srq: *mut ibv_srq) -> c_int,
    ibv_create_qp:
        unsafe extern "C" fn(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp,
    ibv_qp_to_qp_ex: unsafe extern "C" fn(qp: *mut ibv_qp) -> *mut ibv_qp_ex,
    ibv_modify_qp:
        unsafe extern "C" fn(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int,
    ibv_query_qp: unsafe extern "C" fn(
        qp: *mut ibv_qp,
        attr: *mut ibv_qp_attr,
        mask: u32,
        init: *mut ibv_qp_init_attr,
    ) -> c_int,
    ibv_query_qp_data_in_order:
        Option<unsafe extern "C" fn(qp: *mut ibv_qp, opcode: u32, flags: u32) -> c_int>,
    ibv_fork_init: unsafe extern "C" fn() -> c_int,
    ibv_query_ece: unsafe extern "C" fn(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int,
    ibv_set_ece: unsafe extern "C" fn(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int,
    ibv_destroy_qp: unsafe extern "C" fn(qp: *mut ibv_qp) -> c_int,
}

#[derive(WrapperApi)]
pub(crate) struct Cm {
    rdma_create_event_channel: unsafe extern "C" fn() -> *mut rdma_event_channel,
    rdma_destroy_event_channel: unsafe extern "C" fn(channel: *mut rdma_event_channel),
    rdma_get_cm_event: unsafe extern "C" fn(
        channel: *mut rdma_event_channel,
        event: *mut *mut rdma_cm_event,
    ) -> c_int,
    rdma_ack_cm_event: unsafe extern "C" fn(event: *mut rdma_cm_event) -> c_int,
    rdma_create_id: unsafe extern "C" fn(
        channel: *mut rdma_event_channel,
        id: *mut *mut rdma_cm_id,
        label: usize,
        space: u32,
    ) -> c_int,
    rdma_destroy_id: unsafe extern "C" fn(id: *mut rdma_cm_id) -> c_int,
    rdma_migrate_id:
        unsafe extern "C" fn(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int,
    rdma_set_option: unsafe extern "C" fn(
        id: *mut rdma_cm_id,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: usize,
    ) -> c_int,
    rdma_bind_addr: unsafe extern "C" fn(id: *mut rdma_cm_id, address: *const u64) -> c_int,
    rdma_resolve_addr: unsafe extern "C" fn(
        id: *mut rdma_cm_id,
        source: *const u64,
        peer: *const u64,
        milliseconds: c_int,
    ) -> c_int,
    rdma_resolve_route: unsafe extern "C" fn(id: *mut rdma_cm_id, milliseconds: c_int) -> c_int,
    rdma_init_qp_attr:
        unsafe extern "C" fn(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut u32) -> c_int,
    rdma_set_local_ece: unsafe extern "C" fn(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int,
    rdma_get_remote_ece: unsafe extern "C" fn(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int,
    rdma_listen: unsafe extern "C" fn(id: *mut rdma_cm_id, backlog: c_int) -> c_int,
    rdma_connect: unsafe extern "C" fn(id: *mut rdma_cm_id, terms: *mut rdma_conn_param) -> c_int,
    rdma_accept: unsafe extern "C" fn(id: *mut rdma_cm_id, terms: *mut rdma_conn_param) -> c_int,
    rdma_reject: unsafe extern "C" fn(id: *mut rdma_cm_id, data: *const u8, len: u8) -> c_int,
    rdma_establish: unsafe extern "C" fn(id: *mut rdma_cm_id) -> c_int,
    rdma_notify: unsafe extern "C" fn(id: *mut rdma_cm_id, event: u32) -> c_int,
    rdma_disconnect: unsafe extern "C" fn(id: *mut rdma_cm_id) -> c_int,
}

#[derive(WrapperApi)]
pub(crate) struct Efa {
    efadv_query_device: unsafe extern "C" fn(
        context: *mut ibv_context,
        attr: *mut efadv_device_attr,
        len: u32,
    ) -> c_int,
    efadv_query_ah:
        unsafe extern "C" fn(ah: *mut ibv_ah, attr: *mut efadv_ah_attr, len: u32) -> c_int,
    efadv_create_qp_ex: unsafe extern "C" fn(
        context: *mut ibv_context,
        attr: *mut ibv_qp_init_attr_ex,
        efa: *mut efadv_qp_init_attr,
        len: u32,
    ) -> *mut ibv_qp,
}

#[derive(WrapperApi)]
pub(crate) struct Mlx5 {
    mlx5dv_is_supported: unsafe extern "C" fn(device: *mut ibv_device) -> bool,
    mlx5dv_create_qp: unsafe extern "C" fn(
        context: *mut ibv_context,
        attr: *mut ibv_qp_init_attr_ex,
        mlx5: *mut mlx5dv_qp_init_attr,
    ) -> *mut ibv_qp,
}

fn load<T: WrapperApi>(name: &str) -> Result<Container<T>> {
    // SAFETY: the tables above have the signatures of rdma-core's headers, which never change.
    unsafe { Container::load(name) }.map_err(|error| {
        Errno::ENODATA.because(format!("cannot use {name}, from rdma-core 32 or later: {error}"))
    })
}

macro_rules! libraries {
    ($($function:ident: $table:ty = $name:literal;)*) => {$(
        pub(crate) fn $function() -> Result<&'static $table> {
            static LOADED: LazyLock<Result<Container<$table>>> = LazyLock::new(|| load($name));
            LOADED.as_deref().map_err(Error::clone)
        }
    )*};
}

libraries! {
    verbs: Verbs = "libibverbs.so.1";
    cm: Cm = "librdmacm.so.1";
    efa: Efa = "libefa.so.1";
    mlx5: Mlx5 = "libmlx5.so.1";
}

/// Keeps the pages of later registrations out of forked children, where the kernel would let a
/// child take them from the device.
pub fn prepare_for_fork() -> Result<()> {
    // SAFETY: it takes nothing, and fails if it comes too late.
    checked(unsafe { verbs()?.ibv_fork_init() }, "preparing libibverbs for fork")
}

/// An error of a library call. Queues and regions all count against the limit on locked memory.
#[cold]
pub(crate) fn failure(code: c_int, action: &str) -> Error {
    let errno = Errno::from_raw(code);
    match getrlimit(Resource::Memlock).current {
        Some(limit) if errno == Errno::ENOMEM || (errno == Errno::EPERM && limit == 0) => {
            let advice = "raise it with ulimit -l";
            Errno::ENOMEM.because(format!(
                "{action}: out of memory that may be locked; RLIMIT_MEMLOCK is {} KiB, {advice}",
                limit >> 10
            ))
        }
        _ => Error::from(errno).during(action),
    }
}

pub(crate) fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

/// Checks a call that gives null and sets `errno`.
pub(crate) fn created<T>(object: *mut T, action: &str) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failure(errno(), action))
}

/// Checks a call that gives an error number, or else -1 and sets `errno`.
pub(crate) fn checked(code: c_int, action: &str) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failure(errno(), action)),
        _ => Err(failure(code, action)),
    }
}

/// Notes a destructor that failed, since nobody is left to tell.
pub(crate) fn destroyed(code: c_int, action: &str) {
    if let Err(error) = checked(code, action) {
        tracing::debug!("{error}");
    }
}

/// Keeps the library's reads of an event descriptor from waiting.
pub(crate) fn never_block(fd: RawFd) -> Result<()> {
    // SAFETY: callers pass a descriptor of an object that they hold.
    Ok(rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(fd) }, true)?)
}

/// Keeps one of the library's descriptors from forked children. A child that held it would hide
/// its parent's death from peers, and could close its parent's objects.
pub(crate) struct KeptFromChildren(Option<CloseOnFork>);

impl KeptFromChildren {
    /// # Safety
    /// `fd` must stay open until [`release`](Self::release) is called.
    pub unsafe fn new(fd: RawFd) -> Self {
        // SAFETY: the caller's promise; `release` gives the descriptor back unclosed.
        Self(Some(unsafe { OwnedFd::from_raw_fd(fd) }.into()))
    }

    /// Leaves the descriptor for the library to close.
    pub fn release(&mut self) {
        _ = self.0.take().map(IntoRawFd::into_raw_fd);
    }
}

/// # Safety
/// `text` must end in a zero byte.
pub(crate) unsafe fn owned_text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// One of the driver's calls for an object, found as the header's inline functions find it. The
/// library gives each call that a driver lacks a version that fails, so none is null.
macro_rules! driver {
    ($queue:expr, $call:ident) => {
        (*(*$queue.as_ptr()).context).ops.$call.unwrap_unchecked()
    };
}
pub(crate) use driver;

/// Declares that objects may be shared between threads, as rdma-core's all may.
macro_rules! thread_safe {
    ($($type:ty),*) => {$(
        // SAFETY: the library locks what it must, and we only read the fields that never change.
        unsafe impl Send for $type {}
        // SAFETY: as above.
        unsafe impl Sync for $type {}
    )*};
}
pub(crate) use thread_safe;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named() {
        let error = load::<Efa>("libweft-absent.so.1").err().unwrap();
        assert_eq!(error.errno(), Errno::ENODATA);
        assert!(error.to_string().contains("cannot use libweft-absent.so.1"), "{error}");
    }
}
