//! `fi_info` to and from [`Info`].
//!
//! Applications edit, relink and free the fields of an `fi_info`, so each lives on the C heap and
//! nothing hides behind one. Ours always have the newest size; the application's may be older.
//! `handle` and the pointers to open objects are left to the caller.

use std::mem::offset_of;
use std::ptr::null_mut;

use crate::heap::{self, boxed, prefix, string};
use crate::nic;
use crate::prelude::*;

/// The size of an application's structures: the minor number of the symbol version that it binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Layout(pub u32);

impl Layout {
    /// `FABRIC_1.10`, which our headers have.
    pub const CURRENT: Self = Self(10);
    /// `FABRIC_1.9`: as far as a call may read that has no symbol version to go by.
    pub const BEFORE_XPU: Self = Self(9);
    /// `FABRIC_1.2`, in which `fi_info` gained `nic`.
    pub const WITH_NIC: Self = Self(2);

    /// The size of a structure, given each version that made it grow and its size before that.
    fn size<T>(self, growth: &[(u32, usize)]) -> usize {
        growth.iter().find(|step| self.0 < step.0).map_or(size_of::<T>(), |step| step.1)
    }
}

/// Copies of one entry's structures, at their newest size. What they point to is borrowed.
#[derive(Clone, Copy)]
pub struct Parts {
    pub info: fi_info,
    pub tx: Option<fi_tx_attr>,
    pub rx: Option<fi_rx_attr>,
    pub endpoint: Option<fi_ep_attr>,
    pub domain: Option<fi_domain_attr>,
    pub fabric: Option<fi_fabric_attr>,
}

impl Parts {
    /// `None` for a null pointer.
    ///
    /// # Safety
    /// `info` is null, or valid in that layout; any of its pointers may be null.
    pub unsafe fn of(info: *const fi_info, layout: Layout) -> Option<Self> {
        let info_size = layout.size::<fi_info>(&[(Layout::WITH_NIC.0, offset_of!(fi_info, nic))]);
        let tx_size = layout.size::<fi_tx_attr>(&[(3, offset_of!(fi_tx_attr, tclass))]);
        let endpoint_size = layout.size::<fi_ep_attr>(&[
            (1, offset_of!(fi_ep_attr, auth_key_size)),
            (10, offset_of!(fi_ep_attr, xpu_ctx)),
        ]);
        let domain_size = layout.size::<fi_domain_attr>(&[
            (1, offset_of!(fi_domain_attr, cntr_cnt)),
            (3, offset_of!(fi_domain_attr, tclass)),
            (7, offset_of!(fi_domain_attr, max_ep_auth_key)),
            (8, offset_of!(fi_domain_attr, max_group_id)),
            (9, offset_of!(fi_domain_attr, max_cntr_value)),
            (10, offset_of!(fi_domain_attr, max_xpu_ctx_cnt)),
        ]);
        // SAFETY: the caller's promise.
        unsafe {
            let info = prefix(info, info_size)?;
            Some(Self {
                info,
                tx: prefix(info.tx_attr, tx_size),
                rx: info.rx_attr.as_ref().copied(),
                endpoint: prefix(info.ep_attr, endpoint_size),
                domain: prefix(info.domain_attr, domain_size),
                fabric: fabric_attr(info.fabric_attr, layout),
            })
        }
    }

    /// The entry as our own type.
    ///
    /// # Safety
    /// What the structures point to is still valid.
    pub unsafe fn read(&self) -> Info {
        let mut ours = Info::default();
        let theirs = &self.info;
        (ours.caps, ours.mode, ours.addr_format) = (theirs.caps, theirs.mode, theirs.addr_format);
        // SAFETY: the caller's promise.
        unsafe {
            let address = |bytes: *mut c_void, len| {
                (!bytes.is_null()).then(|| heap::slice(bytes.cast::<u8>(), len).into())
            };
            ours.src_addr = address(theirs.src_addr, theirs.src_addrlen);
            ours.dest_addr = address(theirs.dest_addr, theirs.dest_addrlen);
            ours.tx = self.tx.unwrap_or_default().read();
            ours.rx = self.rx.unwrap_or_default().read();
            ours.endpoint = self.endpoint.unwrap_or_default().read();
            ours.domain = self.domain.unwrap_or_default().read();
            ours.fabric = self.fabric.unwrap_or_default().read();
            ours.nic = theirs.nic.as_ref().map(|nic| nic.read());
        }
        ours
    }
}

/// A copy of an application's fabric attributes at their newest size; `None` for a null pointer.
///
/// # Safety
/// `attr` is null, or valid in that layout.
pub unsafe fn fabric_attr(attr: *const fi_fabric_attr, layout: Layout) -> Option<fi_fabric_attr> {
    let size = layout.size::<fi_fabric_attr>(&[(1, offset_of!(fi_fabric_attr, api_version))]);
    // SAFETY: the caller's promise.
    unsafe { prefix(attr, size) }
}

/// One entry as our own type; `None` for a null pointer.
///
/// # Safety
/// `info` is null, or valid in that layout; any of its pointers may be null.
pub unsafe fn read(info: *const fi_info, layout: Layout) -> Option<Info> {
    // SAFETY: the caller's promise.
    unsafe { Some(Parts::of(info, layout)?.read()) }
}

/// About what an entry takes on the C heap, with names and addresses of the usual lengths.
pub const ENTRY_COST: usize = 2048;

/// Checks that there is memory for a copy of an entry, whose lengths are the application's.
///
/// # Safety
/// `info` is null, or valid in that layout; any of its pointers may be null.
pub unsafe fn charge_for_copy(info: *const fi_info, layout: Layout) -> weft_api::Result<()> {
    // SAFETY: the caller's promise.
    let Some(Parts { info, endpoint, domain, .. }) = (unsafe { Parts::of(info, layout) }) else {
        return weft_api::headroom::charge(ENTRY_COST);
    };
    let (endpoint, domain) = (endpoint.unwrap_or_default(), domain.unwrap_or_default());
    let arrays = [
        (info.src_addr.is_null(), info.src_addrlen),
        (info.dest_addr.is_null(), info.dest_addrlen),
        (endpoint.auth_key.is_null(), endpoint.auth_key_size),
        // This size stands for FI_AV_AUTH_KEY.
        (domain.auth_key.is_null() || domain.auth_key_size == usize::MAX, domain.auth_key_size),
    ];
    let lengths = arrays.into_iter().filter_map(|(absent, len)| (!absent).then_some(len));
    weft_api::headroom::charge(lengths.fold(ENTRY_COST, usize::saturating_add))
}

/// A new entry on the C heap, for [`free`].
pub fn allocate(info: &Info) -> *mut fi_info {
    let source = info.src_addr.as_deref().unwrap_or_default();
    let destination = info.dest_addr.as_deref().unwrap_or_default();
    boxed(fi_info {
        next: null_mut(),
        caps: info.caps,
        mode: info.mode,
        addr_format: info.addr_format,
        src_addrlen: source.len(),
        dest_addrlen: destination.len(),
        src_addr: heap::bytes(source).cast(),
        dest_addr: heap::bytes(destination).cast(),
        handle: null_mut(),
        tx_attr: boxed((&info.tx).into()),
        rx_attr: boxed((&info.rx).into()),
        ep_attr: boxed((&info.endpoint).into()),
        domain_attr: boxed((&info.domain).into()),
        fabric_attr: boxed((&info.fabric).into()),
        nic: info.nic.as_ref().map_or(null_mut(), nic::allocate),
    })
}

/// A new list on the C heap, for [`free`].
pub fn allocate_list(infos: &[Info]) -> *mut fi_info {
    infos.iter().rev().fold(null_mut(), |next, info| {
        let entry = allocate(info);
        // SAFETY: the entry was just allocated.
        unsafe { (*entry).next = next };
        entry
    })
}

/// `fi_dupinfo`: a deep copy of one entry, or for a null pointer an empty one.
///
/// # Safety
/// `info` is null, or valid in that layout; any of its pointers may be null.
pub unsafe fn duplicate(info: *const fi_info, layout: Layout) -> *mut fi_info {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(parts) = Parts::of(info, layout) else { return allocate(&Info::default()) };
        let copy = |bytes: *mut u8, len| heap::bytes(heap::slice(bytes, len));
        let Parts { info, .. } = parts;
        boxed(fi_info {
            next: null_mut(),
            src_addr: copy(info.src_addr.cast(), info.src_addrlen).cast(),
            dest_addr: copy(info.dest_addr.cast(), info.dest_addrlen).cast(),
            tx_attr: parts.tx.map_or(null_mut(), boxed),
            rx_attr: parts.rx.map_or(null_mut(), boxed),
            ep_attr: parts.endpoint.map_or(null_mut(), |attr| {
                boxed(fi_ep_attr { auth_key: copy(attr.auth_key, attr.auth_key_size), ..attr })
            }),
            domain_attr: parts.domain.map_or(null_mut(), |attr| {
                let auth_key = copy(attr.auth_key, attr.auth_key_size);
                boxed(fi_domain_attr { name: heap::duplicate(attr.name), auth_key, ..attr })
            }),
            fabric_attr: parts.fabric.map_or(null_mut(), |attr| {
                let prov_name = heap::duplicate(attr.prov_name);
                boxed(fi_fabric_attr { name: heap::duplicate(attr.name), prov_name, ..attr })
            }),
            nic: nic::duplicate(info.nic),
            ..info
        })
    }
}

/// `fi_freeinfo`: frees a whole list.
///
/// # Safety
/// `list` is null, or valid in that layout, on the C heap with all it owns, and not used again.
pub unsafe fn free(mut list: *mut fi_info, layout: Layout) {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(Parts { info, endpoint, domain, fabric, .. }) = Parts::of(list, layout) {
            heap::free(info.src_addr);
            heap::free(info.dest_addr);
            heap::free(endpoint.unwrap_or_default().auth_key);
            heap::free(domain.unwrap_or_default().auth_key);
            heap::free(domain.unwrap_or_default().name);
            heap::free(fabric.unwrap_or_default().name);
            heap::free(fabric.unwrap_or_default().prov_name);
            heap::free(info.tx_attr);
            heap::free(info.rx_attr);
            heap::free(info.ep_attr);
            heap::free(info.domain_attr);
            heap::free(info.fabric_attr);
            nic::free(info.nic);
            heap::free(list);
            list = info.next;
        }
    }
}

/// Both directions for one structure: plain fields, then names, then a key.
macro_rules! conversions {
    ($($theirs:ident $ours:ident {
        $($field:ident)* $(, $renamed:ident as $own:ident)? ; $($name:ident)* ; $($key:ident)?
    })*) => {$(
        impl $theirs {
            /// The attributes as our own type.
            ///
            /// # Safety
            /// Each pointer is null or valid.
            pub unsafe fn read(&self) -> $ours {
                let mut ours = $ours::default();
                $(ours.$field = self.$field;)*
                $(ours.$own = self.$renamed;)?
                // SAFETY: the caller's promise.
                $(ours.$name = unsafe { heap::text(self.$name) }.map(String::from);)*
                // SAFETY: the caller's promise.
                $(ours.$key.0 = unsafe { heap::slice(self.$key, self.auth_key_size) }.to_vec();)?
                ours
            }
        }

        /// Names and keys are copied to the C heap.
        impl From<&$ours> for $theirs {
            #[allow(clippy::needless_update)]
            fn from(ours: &$ours) -> Self {
                Self {
                    $($field: ours.$field,)*
                    $($renamed: ours.$own,)?
                    $($name: string(ours.$name.as_deref()),)*
                    $($key: heap::bytes(&ours.$key.0), auth_key_size: ours.$key.0.len(),)?
                    ..Self::default()
                }
            }
        }
    )*};
}

conversions! {
    fi_tx_attr TxAttr {
        caps mode op_flags msg_order comp_order inject_size size iov_limit rma_iov_limit tclass;;
    }
    fi_rx_attr RxAttr {
        caps mode op_flags msg_order comp_order total_buffered_recv size iov_limit;;
    }
    fi_ep_attr EndpointAttr {
        protocol protocol_version max_msg_size msg_prefix_size max_order_raw_size
        max_order_war_size max_order_waw_size mem_tag_format tx_ctx_cnt rx_ctx_cnt,
        r#type as kind;; auth_key
    }
    fi_domain_attr DomainAttr {
        threading control_progress progress resource_mgmt av_type mr_mode mr_key_size cq_data_size
        cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx
        max_ep_srx_ctx cntr_cnt mr_iov_limit caps mode max_err_data mr_cnt tclass max_ep_auth_key
        max_group_id max_cntr_value max_err_cntr_value max_xpu_ctx_cnt; name; auth_key
    }
    fi_fabric_attr FabricAttr { prov_version api_version; name prov_name; }
}
