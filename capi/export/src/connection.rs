//! An endpoint's `fi_ops_cm`: names, connections, and `fid_mc` for groups.

use weft_api::AddressFormat;

use crate::address_set::AddressSet;
use crate::address_vector::{deliver, measure};
use crate::directory::Registration;
use crate::endpoint::Endpoint;
use crate::kind;
use crate::prelude::*;

/// `fi_getname` and `fi_getpeer`.
pub(crate) unsafe fn name(address: &[u8], out: *mut c_void, len: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { deliver(address, out, len) }? {
        true => Ok(()),
        false => Err(Errno::ETOOSMALL.because(format!("the address has {} bytes", address.len()))),
    }
}

unsafe fn address_bytes<'a>(ep: &Endpoint, address: *const c_void) -> Result<&'a [u8]> {
    let fixed = match ep.profile.format {
        AddressFormat::SOCKADDR
        | AddressFormat::SOCKADDR_IN
        | AddressFormat::SOCKADDR_IN6
        | AddressFormat::SOCKADDR_IB
        | AddressFormat::SOCKADDR_IP
        | AddressFormat::STR => None,
        _ => ep.profile.address_len,
    };
    // SAFETY: the caller's promise.
    unsafe { measure(address, ep.profile.format, fixed) }
}

pub(crate) static OPERATIONS: fi_ops_cm = table!(fi_ops_cm {
    setname: |ep, address, len| {
        Endpoint::at(ep.cast()).inner.set_address(array(address.cast(), len, "addr")?)
    },
    getname: |ep, out, len| name(&Endpoint::at(ep.cast()).inner.address()?, out, len),
    getpeer: |ep, out, len| name(&Endpoint::at(ep).inner.peer_address()?, out, len),
    connect: |ep, address, data, len| {
        let ep = Endpoint::at(ep);
        ep.inherit_events()?;
        ep.inner.connect(address_bytes(ep, address)?, array(data.cast(), len, "param")?)
    },
    accept: |ep, data, len| {
        let ep = Endpoint::at(ep);
        ep.inherit_events()?;
        ep.inner.accept(array(data.cast(), len, "param")?)
    },
    shutdown: |ep, flags| no_flags(flags).and_then(|()| Endpoint::at(ep).inner.shutdown()),
    listen: |_ep| lacks("only a passive endpoint listens"),
    reject: |_ep, _handle, _data, _len| lacks("only a passive endpoint rejects"),
    join: |ep, address, flags, out, context| {
        let (ep, out) = (Endpoint::at(ep), required_mut(out, "mc")?);
        headroom::charge(headroom::SMALL_OBJECT)?;
        let group = Object::open_named(context, |listed| {
            let inner = if flags.contains(Flags::COLLECTIVE) {
                let set = required(address.cast::<fi_collective_addr>(), "addr")?.set;
                let members = Object::<AddressSet>::argument(set, "set")?.members()?;
                ep.inner.arc().clone().join_collective(&members, listed.token())?
            } else {
                ep.inner.arc().clone().join_multicast(
                    address_bytes(ep, address)?,
                    flags,
                    listed.token(),
                )?
            };
            let header = Object::<Group>::header(FI_CLASS_MC, context);
            let fid = fid_mc { fid: header, fi_addr: inner.address() };
            Ok((fid, Group { _inner: inner, _listed: listed }))
        })?;
        *out = group.using(ep).as_ptr();
        Ok(())
    },
});

struct Group {
    _inner: Arc<dyn api::Group>,
    _listed: Registration,
}

impl Kind for Group {
    kind!(Group, fid_mc, "group");
}
