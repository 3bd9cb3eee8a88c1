//! `rdma/fi_cm.h`: names, connections and groups.

use crate::prelude::*;

declare! { CM:
    /// Membership of a multicast or collective group.
    struct fid_mc { fid: fid, fi_addr: PeerId, }

    /// The connection calls of endpoints and listeners.
    table fi_ops_cm {
        setname(fid: *mut fid, addr: *mut c_void, addrlen: usize) -> c_int as fi_setname;
        getname(fid: *mut fid, addr: *mut c_void, addrlen: *mut usize) -> c_int as fi_getname;
        getpeer(ep: *mut fid_ep, addr: *mut c_void, addrlen: *mut usize) -> c_int as fi_getpeer;
        connect(ep: *mut fid_ep, addr: *const c_void, param: *const c_void,
            paramlen: usize) -> c_int as fi_connect;
        listen(pep: *mut fid_pep) -> c_int as fi_listen;
        accept(ep: *mut fid_ep, param: *const c_void, paramlen: usize) -> c_int as fi_accept;
        reject(pep: *mut fid_pep, handle: *mut fid, param: *const c_void,
            paramlen: usize) -> c_int as fi_reject;
        shutdown(ep: *mut fid_ep, flags: u64) -> c_int as fi_shutdown;
        join(ep: *mut fid_ep, addr: *const c_void, flags: Flags, mc: *mut *mut fid_mc,
            context: Context) -> c_int as fi_join if_present;
    }
}
