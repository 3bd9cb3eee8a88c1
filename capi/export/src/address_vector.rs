//! `fid_av`, and the length of an address that C passes without one.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weft_api::{AddressFormat, AvAttr, AvFlags, AvType};

use crate::domain::Domain;
use crate::entry::missing;
use crate::object::pointer;
use crate::prelude::*;
use crate::{address_set, kind};

/// `AF_IB`, and the size of a `struct sockaddr_ib`.
const INFINIBAND: (c_int, usize) = (27, 48);

/// The most entries that `map_addr` lists.
const LONGEST_MAP: usize = 1 << 20;

/// An address whose length is `fixed`, or else follows from its format and its first bytes.
pub(crate) unsafe fn measure<'a>(
    address: *const c_void,
    format: AddressFormat,
    fixed: Option<usize>,
) -> Result<&'a [u8]> {
    if address.is_null() {
        return Err(missing("addr"));
    }
    // SAFETY: the caller's promise that this is an address in that format.
    unsafe {
        let len = match (fixed, format) {
            (Some(len), _) => len,
            (None, AddressFormat::STR) => CStr::from_ptr(address.cast()).count_bytes() + 1,
            (None, _) => match address.cast::<libc::sa_family_t>().read_unaligned().into() {
                libc::AF_INET => size_of::<libc::sockaddr_in>(),
                libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
                // The provider refuses any other family; the length only finds the next address.
                family if family == INFINIBAND.0 => INFINIBAND.1,
                _ if format == AddressFormat::SOCKADDR_IN6 => size_of::<libc::sockaddr_in6>(),
                _ => size_of::<libc::sockaddr>(),
            },
        };
        array(address.cast(), len, "addr")
    }
}

/// Copies as much of an address as fits, and gives its length. Returns whether all of it fitted.
pub(crate) unsafe fn deliver(address: &[u8], out: *mut c_void, len: *mut usize) -> Result<bool> {
    // SAFETY: `out` is null or has `*len` bytes.
    unsafe {
        let room = std::mem::replace(required_mut(len, "addrlen")?, address.len());
        if out.is_null() {
            return Ok(false);
        }
        std::ptr::copy_nonoverlapping(address.as_ptr(), out.cast(), room.min(address.len()));
        Ok(room >= address.len())
    }
}

pub(crate) struct AddressVector {
    pub inner: Arc<dyn api::AddressVector>,
    /// What `map_addr` points to: processes that share a vector read their numbers from it.
    _numbers: Vec<PeerId>,
}

impl Kind for AddressVector {
    kind!(AddressVector, fid_av, "address vector");
}

pub(crate) unsafe fn open(
    domain: &Object<Domain>,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (required_mut(attr, "attr")?, required_mut(out, "av")?) };
    // SAFETY: as above.
    let name = unsafe { heap::text(attr.name) }.map(String::from);
    no_peer(attr.flags.bits())?;
    let kinds = [attr.r#type, domain.info.domain.av_type];
    let kind = kinds.into_iter().find(|&kind| kind != AvType::UNSPEC).unwrap_or(AvType::TABLE);
    let (rx_ctx_bits, count, flags) = (attr.rx_ctx_bits as u32, attr.count, attr.flags);
    let mut wanted = AvAttr::new(kind);
    (wanted.rx_ctx_bits, wanted.count, wanted.name, wanted.flags) =
        (rx_ctx_bits, count, name, flags);
    headroom::charge(headroom::SMALL_OBJECT)?;
    let inner = domain.inner.clone().address_vector(&wanted)?;

    let mut numbers = Vec::new();
    if attr.r#type == AvType::UNSPEC {
        attr.r#type = kind;
    }
    if !attr.name.is_null() && attr.map_addr.is_null() {
        let count = count.clamp(1, LONGEST_MAP);
        headroom::reserve(&mut numbers, count)?;
        numbers.extend((0..count as u64).map(PeerId));
        attr.map_addr = numbers.as_mut_ptr().cast();
    }
    let header = Object::<AddressVector>::header(FI_CLASS_AV, context);
    let fid = fid_av { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, AddressVector { inner, _numbers: numbers }).using(domain).as_ptr();
    Ok(())
}

type Vector = Object<AddressVector>;

static OPERATIONS: fi_ops_av = table!(fi_ops_av {
    insert: |av, addresses, count, numbers, flags, context| {
        let (av, mut next) = (Vector::at(av), addresses);
        if count > 0 && addresses.is_null() {
            return Err(missing("addr"));
        }
        av.insert_each(count, numbers, flags, context, |_, flags| {
            let address = av.measure(next)?;
            next = next.byte_add(address.len());
            av.inner.insert(address, flags)
        })
    },
    insertsvc: |av, node, service, number, flags, context| {
        let (av, node, service) = (Vector::at(av), heap::text(node), heap::text(service));
        av.insert_each(1, number, flags, context, |_, flags| {
            av.inner.insert_service(node.as_deref(), service.as_deref(), flags)
        })
    },
    insertsym: |av, node, nodes, service, services, numbers, flags, context| {
        let (av, node, service) = (Vector::at(av), heap::text(node), heap::text(service));
        let at = |index: usize| -> Result<_> {
            let node = node.as_deref().map(|node| successor(node, index / services));
            let service = service.as_deref().map(|service| successor(service, index % services));
            Ok((node.transpose()?, service.transpose()?))
        };
        let count = nodes.saturating_mul(services);
        // Nothing is inserted unless the whole range can be named.
        count.checked_sub(1).map(at).transpose()?;
        av.insert_each(count, numbers, flags, context, |index, flags| {
            let (node, service) = at(index)?;
            av.inner.insert_service(node.as_deref(), service.as_deref(), flags)
        })
    },
    remove: |av, numbers, count, flags| {
        no_flags((flags - AvFlags::MORE).bits())?;
        // One bad number does not keep the others in.
        let removals = array(numbers, count, "fi_addr")?.iter();
        removals.map(|&peer| Vector::at(av).inner.remove(peer)).fold(Ok(()), Result::and)
    },
    lookup: |av, peer, address, len| {
        deliver(&Vector::at(av).inner.lookup(peer)?, address, len).map(|_| ())
    },
    lookup2: |av, peer, address, len, flags, _xpu| {
        if flags & api::Caps::XPU.bits() != 0 {
            return no_xpu();
        }
        no_flags(flags)?;
        deliver(&Vector::at(av).inner.lookup(peer)?, address, len).map(|_| ())
    },
    straddr: |av, address, buffer, len| {
        let (av, len) = (Vector::at(av), required_mut(len, "len")?);
        let text = av.inner.display(av.measure(address)?);
        heap::print(&text, buffer, std::mem::replace(len, text.len() + 1));
        Ok(buffer.cast_const())
    },
    av_set: |av, attr, out, context| address_set::open(Vector::at(av), attr, out, context),
    insert_auth_key: |_av, _key, _size, _number, _flags| lacks("FI_AV_AUTH_KEY is not offered"),
    lookup_auth_key: |_av, _number, _key, _size| lacks("FI_AV_AUTH_KEY is not offered"),
    set_user_id: |av, peer, id, flags| {
        no_flags(flags.bits())?;
        Vector::at(av).inner.set_user_id(peer, id)
    },
});

impl AddressVector {
    unsafe fn measure<'a>(&self, address: *const c_void) -> Result<&'a [u8]> {
        // SAFETY: the caller's promise.
        unsafe { measure(address, self.inner.format(), self.inner.address_len()) }
    }

    /// Makes `count` insertions, reports each as the flags ask, and counts those that worked.
    /// Once memory is short the rest are not tried, and if none has worked the call fails.
    unsafe fn insert_each(
        &self,
        count: usize,
        numbers: *mut PeerId,
        flags: AvFlags,
        errors: Context,
        mut insert: impl FnMut(usize, AvFlags) -> Result<PeerId>,
    ) -> Result<usize> {
        let known =
            AvFlags::MORE | AvFlags::SYNC_ERR | AvFlags::AV_USER_ID | AvFlags::FIREWALL_ADDR;
        no_flags((flags - known).bits())?;
        let (has_ids, has_errors) =
            (flags.contains(AvFlags::AV_USER_ID), flags.contains(AvFlags::SYNC_ERR));
        if count > c_int::MAX as usize {
            return Err(Errno::EINVAL.because(format!("one call cannot insert {count} addresses")));
        } else if has_ids && numbers.is_null() {
            return Err(missing("fi_addr, which FI_AV_USER_ID reads,"));
        } else if has_errors && errors.0 == 0 {
            return Err(missing("context, which FI_SYNC_ERR writes to,"));
        }
        let (mut inserted, mut shortage) = (0, None);
        for index in 0..count {
            if shortage.is_some() && numbers.is_null() && !has_errors {
                break;
            }
            // SAFETY: `numbers` and the errors, where they are used, have `count` elements.
            unsafe {
                let peer = match shortage {
                    None => insert(index, flags & AvFlags::FIREWALL_ADDR),
                    Some(_) => Err(Errno::ENOMEM.into()),
                };
                let peer = peer.and_then(|peer| {
                    if has_ids && let Err(error) = self.inner.set_user_id(peer, *numbers.add(index))
                    {
                        return self.inner.remove(peer).and(Err(error));
                    }
                    Ok(peer)
                });
                if has_errors {
                    let code = peer.as_ref().map_or_else(|error| error.errno().raw(), |_| 0);
                    (errors.0 as *mut c_int).add(index).write(code);
                }
                if !numbers.is_null() {
                    numbers.add(index).write(*peer.as_ref().unwrap_or(&PeerId::ANY));
                }
                match peer {
                    Ok(_) => inserted += 1,
                    Err(error) if error.errno() == Errno::ENOMEM => {
                        _ = shortage.get_or_insert(error)
                    }
                    Err(error) => tracing::warn!("fi_av_insert: address {index}: {error}"),
                }
            }
        }
        match shortage {
            Some(error) if inserted == 0 => return Err(error),
            Some(error) => tracing::warn!("fi_av_insert: {inserted} of {count} inserted: {error}"),
            None => {}
        }
        Ok(inserted)
    }
}

/// The IP address, port or numbered name that comes `steps` after `first`.
fn successor(first: &str, steps: usize) -> Result<String> {
    let first = first.trim();
    let next = match first.parse() {
        _ if steps == 0 => Some(first.to_owned()),
        Ok(IpAddr::V4(ip)) => u32::try_from(steps)
            .ok()
            .and_then(|steps| ip.to_bits().checked_add(steps))
            .map(|bits| Ipv4Addr::from_bits(bits).to_string()),
        Ok(IpAddr::V6(ip)) => ip
            .to_bits()
            .checked_add(steps as u128)
            .map(|bits| Ipv6Addr::from_bits(bits).to_string()),
        Err(_) => {
            let stem = first.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let width = first.len() - stem.len();
            let number = first[stem.len()..].parse::<usize>().ok();
            number.and_then(|it| it.checked_add(steps)).map(|it| format!("{stem}{it:0width$}"))
        }
    };
    next.ok_or_else(|| Errno::EINVAL.because(format!("nothing comes {steps} after {first:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_count_addresses_ports_and_numbered_names() {
        for (first, third) in [
            ("10.0.0.255", "10.0.1.1"),
            ("::ffff", "::1:1"),
            ("5000", "5002"),
            ("n08", "n10"),
            ("n001", "n003"),
        ] {
            assert_eq!(successor(first, 2).as_deref(), Ok(third));
        }
        assert_eq!(successor("login", 0).as_deref(), Ok("login"));
        assert!(successor("login", 1).is_err());
        assert!(successor("255.255.255.255", 1).is_err());
    }
}
