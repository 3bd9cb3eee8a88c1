//! The `fid_nic` of an `fi_info`. All three of its parts are always there: clients do not check.

use crate::heap::{self, boxed, string};
use crate::prelude::*;

static OPS: fi_ops =
    fi_ops { close: Some(close), control: Some(control), tostr: Some(print), ..REFUSING };

pub(crate) fn allocate(nic: &Nic) -> *mut fid_nic {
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
    /// All but the provider's own attributes.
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
        }
        nic
    }
}

/// Copies any provider's interface, through its own operation if it has one.
pub(crate) unsafe fn duplicate(nic: *mut fid_nic) -> *mut fid_nic {
    let mut copy = std::ptr::null_mut::<fid_nic>();
    // SAFETY: `nic` is null or valid, and FI_DUP takes the address of a pointer.
    unsafe {
        let Some(original) = nic.as_ref() else { return copy };
        match original.fid.ops.as_ref().and_then(|ops| ops.control) {
            Some(control) if control(nic.cast(), FI_DUP, (&raw mut copy).cast()) == 0 => copy,
            _ => allocate(&original.read()),
        }
    }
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
