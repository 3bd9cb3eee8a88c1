//! Address vectors. Not every C provider counts repeated insertions, so the adapter does.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::ptr::null;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_abi::*;
use weft_api::{
    Address, AddressFormat, AddressVector, AvAttr, AvFlags, Context, Errno, PeerId, Result,
    headroom,
};

use crate::domain::ForeignDomain;
use crate::lock;
use crate::object::{Object, fetch_address, padded};

/// About what the adapter keeps for an address.
const ENTRY_COST: usize = 512;

pub struct ForeignVector {
    pub object: Object<fid_av>,
    domain: Arc<ForeignDomain>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    numbers: HashMap<Address, PeerId>,
    /// For each insertion that the provider has seen, its address and how many it stands for.
    insertions: BTreeMap<PeerId, Vec<(Option<Address>, usize)>>,
}

pub fn c_string(text: Option<&str>) -> Result<Option<CString>> {
    let convert = |text| {
        CString::new(text).map_err(|_| Errno::EINVAL.because(format!("{text:?} holds a zero byte")))
    };
    text.map(convert).transpose()
}

impl ForeignVector {
    pub fn open(domain: Arc<ForeignDomain>, attr: &AvAttr) -> Result<Self> {
        let (parent, name) = (domain.object.raw(), c_string(attr.name.as_deref())?);
        let mut attr = fi_av_attr {
            r#type: attr.kind,
            rx_ctx_bits: attr.rx_ctx_bits as c_int,
            count: attr.count,
            name: name.as_ref().map_or(null(), |name| name.as_ptr()),
            flags: attr.flags - AvFlags::EVENT,
            ..Default::default()
        };
        // SAFETY: the domain is open, and the attributes are locals.
        let object = unsafe {
            Object::open(|out| call!((*parent).ops, av_open(parent, &mut attr, out, Context(0))))
        }?;
        Ok(Self { object, domain, entries: Mutex::default() })
    }

    /// The set of these members, in this order. The caller closes it before the vector.
    pub fn set_of(&self, members: &[PeerId]) -> Result<Object<fid_av_set>> {
        let (av, none) = (self.object.raw(), PeerId::ANY);
        let count = members.len();
        let mut attr =
            fi_av_set_attr { count, start_addr: none, end_addr: none, ..Default::default() };
        // SAFETY: the vector and then the set are open, and the attributes are a local.
        unsafe {
            let set =
                Object::open(|out| call!((*av).ops, newer av_set(av, &mut attr, out, Context(0))))?;
            for &member in members {
                call!((*set.raw()).ops, insert(set.raw(), member))?;
            }
            Ok(set)
        }
    }
}

/// The number of the one address that a call was to insert.
fn inserted(
    flags: AvFlags,
    insert: impl FnOnce(*mut PeerId, AvFlags) -> Result<usize>,
) -> Result<PeerId> {
    // Our traits give the user's id in a call of its own.
    let (mut peer, flags) =
        (PeerId::ANY, flags - AvFlags::SYNC_ERR - AvFlags::MORE - AvFlags::AV_USER_ID);
    match insert(&mut peer, flags)? {
        0 => Err(Errno::EINVAL.because("the plug-in does not accept the address")),
        _ => Ok(peer),
    }
}

impl AddressVector for ForeignVector {
    fn format(&self) -> AddressFormat {
        self.domain.format
    }

    fn address_len(&self) -> Option<usize> {
        match self.format() {
            AddressFormat::STR | AddressFormat::SOCKADDR | AddressFormat::SOCKADDR_IP => None,
            AddressFormat::SOCKADDR_IN => Some(size_of::<libc::sockaddr_in>()),
            AddressFormat::SOCKADDR_IN6 => Some(size_of::<libc::sockaddr_in6>()),
            _ => Some(self.domain.address_len.load(Ordering::Relaxed)).filter(|&len| len > 0),
        }
    }

    fn insert(&self, address: &[u8], flags: AvFlags) -> Result<PeerId> {
        let (entries, key) = (&mut *lock(&self.entries), Some(Address::from(address)));
        if let Some(&peer) = entries.numbers.get(&Address::from(address)) {
            let insertions = entries.insertions.entry(peer).or_default();
            insertions.iter_mut().filter(|it| it.0 == key).for_each(|it| it.1 += 1);
            return Ok(peer);
        }
        if let Some(len) = self.address_len().filter(|&len| address.len() < len) {
            return Err(
                Errno::EINVAL.because(format!("an address has {len} bytes, not {}", address.len()))
            );
        }
        let (known, capacity) = (entries.numbers.len(), entries.numbers.capacity());
        headroom::charge(ENTRY_COST)?;
        headroom::charge_doubling::<(Address, PeerId)>(known, capacity)?;
        entries.numbers.try_reserve(1).map_err(headroom::refused)?;
        let (av, copy) = (self.object.raw(), padded(address));
        // SAFETY: the vector is open, and the copy holds one address.
        let peer = inserted(flags, |peer, flags| unsafe {
            call!((*av).ops, insert(av, copy.as_ptr().cast(), 1, peer, flags, Context(0)))
        })?;
        entries.numbers.insert(address.into(), peer);
        entries.insertions.entry(peer).or_default().push((key, 1));
        Ok(peer)
    }

    fn insert_service(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        flags: AvFlags,
    ) -> Result<PeerId> {
        headroom::charge(ENTRY_COST)?;
        let (av, texts) = (self.object.raw(), [c_string(node)?, c_string(service)?]);
        let [node, service] =
            texts.each_ref().map(|text| text.as_ref().map_or(null(), |it| it.as_ptr()));
        // SAFETY: the vector is open, and the strings outlive the call.
        let peer = inserted(flags, |peer, flags| unsafe {
            call!((*av).ops, insertsvc(av, node, service, peer, flags, Context(0)))
        })?;
        lock(&self.entries).insertions.entry(peer).or_default().push((None, 1));
        Ok(peer)
    }

    fn remove(&self, mut peer: PeerId) -> Result<()> {
        let (av, entries) = (self.object.raw(), &mut *lock(&self.entries));
        let last = entries.insertions.get_mut(&peer).and_then(|list| list.last_mut());
        if let Some((_, count @ 2..)) = last {
            *count -= 1;
            return Ok(());
        }
        // SAFETY: the vector is open.
        unsafe { call!((*av).ops, remove(av, &raw mut peer, 1, AvFlags::empty())) }?;
        let mut rest = entries.insertions.remove(&peer).unwrap_or_default();
        if let Some((Some(address), _)) = rest.pop() {
            entries.numbers.remove(&address);
        }
        entries.insertions.extend((!rest.is_empty()).then_some((peer, rest)));
        Ok(())
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        let av = self.object.raw();
        // SAFETY: the vector is open, and the buffer has the length given.
        fetch_address(|to, len| unsafe { call!((*av).ops, lookup(av, peer, to, len)) })
    }

    fn peers(&self) -> Result<Vec<PeerId>> {
        let (entries, mut peers) = (lock(&self.entries), Vec::new());
        headroom::reserve(&mut peers, entries.insertions.len())?;
        peers.extend(entries.insertions.keys());
        Ok(peers)
    }

    fn set_user_id(&self, peer: PeerId, id: PeerId) -> Result<()> {
        let av = self.object.raw();
        // SAFETY: the vector is open.
        unsafe { call!((*av).ops, newer set_user_id(av, peer, id, AvFlags::empty())) }.map(drop)
    }

    fn display(&self, address: &[u8]) -> String {
        let (av, copy, mut text) = (self.object.raw(), padded(address), [0; 512]);
        let (address, mut len) = (copy.as_ptr().cast(), text.len() - 1);
        // SAFETY: the vector is open, and the buffer ends in a zero that the provider is not given.
        unsafe {
            let print = (*(*av).ops).straddr;
            let text =
                print.map_or(null(), |print| print(av, address, text.as_mut_ptr(), &mut len));
            heap::text(text).unwrap_or_default().into_owned()
        }
    }
}
