//! Devices: finding, opening and asking them.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use weft_api::{Errno, Result};

use crate::library::{
    self, KeptFromChildren, Verbs, checked, created, destroyed, failure, owned_text, thread_safe,
};
use crate::sys::*;

const KERNEL_LIST: &str = "/sys/class/infiniband_verbs";

/// An RDMA device of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The kernel's name for it.
    pub name: String,
    /// One of `IBV_TRANSPORT_*`.
    pub transport: i32,
    /// Its directory under `/sys`.
    pub path: PathBuf,
}

impl Device {
    /// # Safety
    /// `device` must be the library's, and alive.
    pub(crate) unsafe fn describe(device: *const ibv_device) -> Self {
        // SAFETY: the caller's promise; the library ends both names with a zero byte.
        unsafe {
            let ibv_device { name, transport_type, ibdev_path, .. } = &*device;
            let path = owned_text(ibdev_path.as_ptr()).into();
            Self { name: owned_text(name.as_ptr()), transport: *transport_type, path }
        }
    }
}

/// Lends the library's list of devices. On a host that has none, nothing is loaded.
fn with_list<T>(
    action: impl FnOnce(&'static Verbs, Vec<(Device, *mut ibv_device)>) -> Result<T>,
) -> Result<T> {
    let mut kernel_list = std::fs::read_dir(KERNEL_LIST).into_iter().flatten().flatten();
    if !kernel_list.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs")) {
        return Err(
            Errno::ENODATA.because(format!("this host has no RDMA device in {KERNEL_LIST}"))
        );
    }
    let verbs = library::verbs()?;
    let mut count = 0;
    // SAFETY: the list has `count` devices, which live until it is freed.
    unsafe {
        let list = created(verbs.ibv_get_device_list(&mut count), "listing the RDMA devices")?;
        let raw = std::slice::from_raw_parts(list.as_ptr(), count as usize);
        let outcome = action(verbs, raw.iter().map(|&raw| (Device::describe(raw), raw)).collect());
        verbs.ibv_free_device_list(list.as_ptr());
        outcome
    }
}

/// The devices that this process can use: at least one, or an error that says why there is none.
pub fn devices() -> Result<Vec<Device>> {
    let devices: Vec<_> =
        with_list(|_, list| Ok(list.into_iter().map(|(device, _)| device).collect()))?;
    if devices.is_empty() {
        return Err(Errno::ENODATA.because(
            "libibverbs can use none of this host's RDMA devices: their driver \
             (ibverbs-providers) or /dev/infiniband is missing",
        ));
    }
    Ok(devices)
}

/// Something that a device reports outside any completion queue.
#[derive(Clone, Debug)]
pub struct AsyncEvent {
    /// One of `IBV_EVENT_*`.
    pub kind: u32,
    /// The label of the queue pair that it concerns, if any.
    pub pair: Option<usize>,
    /// What happened, in words.
    pub text: String,
}

/// An open device. Its descriptor is readable when it has an [`AsyncEvent`].
pub struct Context {
    pub(crate) verbs: &'static Verbs,
    pub(crate) raw: NonNull<ibv_context>,
    commands: KeptFromChildren,
}

thread_safe!(Context);

impl Context {
    /// Opens the device of that name.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        let context = with_list(|verbs, list| {
            let missing =
                || Errno::ENODEV.because(format!("this host has no RDMA device {name:?}"));
            let (_, device) =
                list.into_iter().find(|(device, _)| device.name == name).ok_or_else(missing)?;
            // SAFETY: the list keeps the device alive during the call, and the context afterwards.
            let raw = unsafe { verbs.ibv_open_device(device) };
            let raw = created(raw, &format!("opening the RDMA device {name}"))?;
            // SAFETY: the context is open, and releases the descriptor before it closes.
            Ok(Self { verbs, raw, commands: unsafe { KeptFromChildren::new(raw.as_ref().cmd_fd) } })
        })?;
        library::never_block(context.async_fd())?;
        Ok(Arc::new(context))
    }

    /// The driver's newer calls, which lie before the context.
    fn extended(&self) -> Option<&verbs_context> {
        let context = self.raw.as_ptr();
        let whole =
            context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        // SAFETY: a context that is marked as extended ends a `verbs_context` of `sz` bytes.
        unsafe {
            ((*context).abi_compat == usize::MAX && (*whole).sz >= size_of::<verbs_context>())
                .then(|| &*whole)
        }
    }

    fn async_fd(&self) -> i32 {
        // SAFETY: the context is open, and this field does not change.
        unsafe { (*self.raw.as_ptr()).async_fd }
    }

    /// The device's limits and abilities.
    pub fn attributes(&self) -> Result<ibv_device_attr_ex> {
        let (context, mut attr) = (self.raw.as_ptr(), ibv_device_attr_ex::default());
        // SAFETY: the context is open, and the structure is as long as we say.
        let code = unsafe {
            match self.extended().and_then(|calls| calls.query_device_ex) {
                Some(query) => {
                    query(context, ptr::null_mut(), &mut attr, size_of::<ibv_device_attr_ex>())
                }
                None => self.verbs.ibv_query_device(context, &mut attr.orig_attr),
            }
        };
        checked(code, "querying the device").map(|()| attr)
    }

    /// The state of a port. They are numbered from one.
    pub fn port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open, and the structure is as long as we say.
        let code = unsafe {
            match self.extended().and_then(|calls| calls.query_port) {
                Some(query) => {
                    query(self.raw.as_ptr(), port, &mut attr, size_of::<ibv_port_attr>())
                }
                None => self.verbs.ibv_query_port(self.raw.as_ptr(), port, &mut attr),
            }
        };
        checked(code, "querying a port")?;
        Ok(attr)
    }

    /// A port's first partition key.
    pub fn partition_key(&self, port: u8) -> Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let code = unsafe { self.verbs.ibv_query_pkey(self.raw.as_ptr(), port, 0, &mut key) };
        checked(code, "querying the partition key").map(|()| u16::from_be(key))
    }

    /// The global identifiers of all ports, whose tables have `room` places in all.
    pub fn gids(&self, room: usize) -> Result<Vec<ibv_gid_entry>> {
        let mut entries = vec![ibv_gid_entry::default(); room.max(1)];
        let (table, size) = (entries.as_mut_ptr(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the table is as long as we say.
        let count = unsafe {
            self.verbs.ibv_query_gid_table(self.raw.as_ptr(), table, entries.len(), 0, size)
        };
        entries.truncate(
            usize::try_from(count).map_err(|_| failure(count as i32, "querying the GIDs"))?,
        );
        Ok(entries)
    }

    /// Takes the oldest event.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: a queue pair cannot be destroyed before its event is acknowledged.
        unsafe {
            if self.verbs.ibv_get_async_event(self.raw.as_ptr(), &mut event) != 0 {
                return None;
            }
            let kind = event.event_type;
            let pair = matches!(
                kind,
                IBV_EVENT_QP_FATAL..=IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED
            )
            .then(|| (*event.element.cast::<ibv_qp>()).qp_context);
            self.verbs.ibv_ack_async_event(&mut event);
            Some(AsyncEvent { kind, pair, text: owned_text(self.verbs.ibv_event_type_str(kind)) })
        }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.async_fd()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.commands.release();
        // SAFETY: its children own it, so they are gone.
        destroyed(unsafe { self.verbs.ibv_close_device(self.raw.as_ptr()) }, "closing a device");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_without_devices_says_so_and_loads_nothing() {
        if std::fs::read_dir(KERNEL_LIST).is_ok_and(|list| list.count() > 1) {
            return eprintln!("skipped: this host has an RDMA device");
        }
        assert!(devices().unwrap_err().to_string().contains("no RDMA device"));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs"));
    }
}
