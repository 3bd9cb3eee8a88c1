//! The `fid_nic` of an `fi_info`. All three of its parts are always there: clients do not check.

use std::sync::Arc;

use weft_api::Original;

use crate::heap::{self, boxed, string};
use crate::prelude::*;

static OPS: fi_ops =
    fi_ops { close: Some(close), control: Some(control), tostr: Some(print), ..REFUSING };

/// A copy of a provider's interface with its `prov_attr`, which it may need back to open a domain.
struct Foreign(*mut fid_nic);

// SAFETY: it is only copied and closed, which any thread may do.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: the copy is ours.
        unsafe { free(self.0) }
    }
}

pub(crate) fn allocate(nic: &Nic) -> *mut fid_nic {
    let foreign = nic.original.as_ref().and_then(|original| original.0.downcast_ref::<Foreign>());
    // SAFETY: it is valid until it is dropped.
    if let Some(copy) = foreign.and_then(|foreign| unsafe { own_copy(foreign.0) }) {
        return copy;
    }
    let mut bus = fi_bus_attr::default();
    if let Some(PciAddress { domain, bus: bus_id, device, function }) = nic.pci {
        bus.bus_type = FI_BUS_PCI;
        bus.attr.pci =
            fi_pci_attr { domain_id: domain, bus_id, device_id: device, function_id: function };
    }
    boxed(fid_nic {
        fid: fid { fclass: FI_CLASS_NIC, context: Context(0), ops: (&raw const OPS).cast_mut() },
        device_attr: boxed(fi_device_attr {
            name: string(nic.name.as_deref()),
            device_id: string(nic.device_id.as_deref()),
            device_version: string(nic.device_version.as_deref()),
            vendor_id: string(nic.vendor_id.as_deref()),
            driver: string(nic.driver.as_deref()),
            firmware: string(nic.firmware.as_deref()),
        }),
        bus_attr: boxed(bus),
        link_attr: boxed(fi_link_attr {
            address: string(nic.address.as_deref()),
            mtu: nic.mtu,
            speed: nic.speed,
            state: nic.state,
            network_type: string(nic.network_type.as_deref()),
        }),
        prov_attr: std::ptr::null_mut(),
    })
}

impl fid_nic {
    /// The interface as our own type.
    ///
    /// # Safety
    /// Each pointer is null or valid.
    pub unsafe fn read(&self) -> Nic {
        let mut nic = Nic::default();
        // SAFETY: the caller's promise; the bus type says which member of the union is set.
        unsafe {
            let text = |pointer: *mut c_char| heap::text(pointer).map(String::from);
            if let Some(device) = self.device_attr.as_ref() {
                nic.name = text(device.name);
                nic.device_id = text(device.device_id);
                nic.device_version = text(device.device_version);
                nic.vendor_id = text(device.vendor_id);
                nic.driver = text(device.driver);
                nic.firmware = text(device.firmware);
            }
            if let Some(bus) = self.bus_attr.as_ref().filter(|bus| bus.bus_type == FI_BUS_PCI) {
                let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr.pci;
                nic.pci = Some(PciAddress {
                    domain: domain_id,
                    bus: bus_id,
                    device: device_id,
                    function: function_id,
                });
            }
            if let Some(link) = self.link_attr.as_ref() {
                nic.address = text(link.address);
                (nic.mtu, nic.speed, nic.state) = (link.mtu, link.speed, link.state);
                nic.network_type = text(link.network_type);
            }
            if !self.prov_attr.is_null() && !std::ptr::eq(self.fid.ops, &OPS) {
                let copy = own_copy(std::ptr::from_ref(self).cast_mut());
                nic.original = copy.map(|copy| Original(Arc::new(Foreign(copy))));
            }
        }
        nic
    }
}

/// Copies any provider's interface, through its own operation if it has one.
pub(crate) unsafe fn duplicate(nic: *mut fid_nic) -> *mut fid_nic {
    // SAFETY: `nic` is null or valid.
    unsafe {
        let Some(original) = nic.as_ref() else { return nic };
        own_copy(nic).unwrap_or_else(|| allocate(&original.read()))
    }
}

/// What the interface's own `FI_DUP` gives.
unsafe fn own_copy(nic: *mut fid_nic) -> Option<*mut fid_nic> {
    let mut copy = std::ptr::null_mut::<fid_nic>();
    // SAFETY: `nic` is valid, and FI_DUP takes the address of a pointer.
    let status =
        unsafe { (*nic).fid.ops.as_ref()?.control?(nic.cast(), FI_DUP, (&raw mut copy).cast()) };
    (status == 0 && !copy.is_null()).then_some(copy)
}

/// Frees any provider's interface. One without operations is not ours to free.
pub(crate) unsafe fn free(nic: *mut fid_nic) {
    // SAFETY: `nic` is null or valid, and not used again.
    unsafe {
        if let Some(close) = nic.as_ref().and_then(|nic| nic.fid.ops.as_ref()?.close) {
            close(nic.cast());
        }
    }
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: these operations are only ever on a `fid_nic` whose parts are on the C heap.
    unsafe {
        let nic = *fid.cast::<fid_nic>();
        if let Some(&fi_device_attr {
            name,
            device_id,
            device_version,
            vendor_id,
            driver,
            firmware,
        }) = nic.device_attr.as_ref()
        {
            for text in [name, device_id, device_version, vendor_id, driver, firmware] {
                heap::free(text);
            }
        }
        if let Some(link) = nic.link_attr.as_ref() {
            heap::free(link.address);
            heap::free(link.network_type);
        }
        heap::free(nic.device_attr);
        heap::free(nic.bus_attr);
        heap::free(nic.link_attr);
        heap::free(fid);
    }
    0
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, copy: *mut c_void) -> c_int {
    if command != FI_DUP {
        return -libc::ENOSYS;
    }
    // SAFETY: `fid` is a `fid_nic`, and FI_DUP takes the address of a pointer.
    unsafe { copy.cast::<*mut fid_nic>().write(allocate(&(*fid.cast::<fid_nic>()).read())) };
    0
}

/// Appends, as libfabric's `fi_tostr` expects when it prints an offer of one of our plug-ins.
unsafe extern "C" fn print(fid: *const fid, buffer: *mut c_char, len: usize) -> c_int {
    // SAFETY: `fid` is a `fid_nic`, and the buffer has `len` bytes that start with a C string.
    unsafe {
        let text = text::nic(&(*fid.cast::<fid_nic>()).read());
        let nested: String = text.lines().map(|line| format!("    {line}\n")).collect();
        let used = libc::strnlen(buffer, len);
        heap::print(&nested, buffer.add(used), len - used);
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    static VENDOR: fi_ops = fi_ops { close: Some(close), control: Some(copy), ..REFUSING };

    fn vendors() -> *mut fid_nic {
        let nic = allocate(&Nic::default());
        // SAFETY: it was just allocated.
        unsafe {
            ((*nic).fid.ops, (*nic).prov_attr) =
                ((&raw const VENDOR).cast_mut(), std::ptr::dangling_mut())
        };
        nic
    }

    unsafe extern "C" fn copy(_fid: *mut fid, _command: c_int, out: *mut c_void) -> c_int {
        // SAFETY: the command is FI_DUP.
        unsafe { out.cast::<*mut fid_nic>().write(vendors()) };
        0
    }

    #[test]
    fn a_providers_own_attributes_survive_our_form() {
        // SAFETY: each interface is used until it is freed.
        unsafe {
            let offered = vendors();
            let ours = (*offered).read();
            free(offered);
            let returned = allocate(&ours);
            assert!(!(*returned).prov_attr.is_null());
            free(returned);
        }
    }
}
