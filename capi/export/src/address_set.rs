//! `fid_av_set`: an ordered set of an address vector's entries, for joining a collective group.

use indexmap::IndexSet;

use crate::address_vector::AddressVector;
use crate::kind;
use crate::object::pointer;
use crate::prelude::*;

pub(crate) struct AddressSet(Mutex<IndexSet<PeerId>>);

impl AddressSet {
    pub fn members(&self) -> Result<Vec<PeerId>> {
        let (set, mut members) = (locked(&self.0), Vec::new());
        headroom::reserve(&mut members, set.len())?;
        members.extend(set.iter());
        Ok(members)
    }
}

/// What a member costs: its number, its hash, and up to two slots of the index.
const MEMBER_COST: usize = 40;

fn reserve(set: &mut IndexSet<PeerId>, additional: usize) -> Result<()> {
    if set.capacity() - set.len() >= additional {
        return Ok(());
    }
    headroom::charge((set.len() + additional).max(2 * set.len()) * MEMBER_COST)?;
    set.try_reserve(additional).map_err(headroom::refused)
}

fn add(set: &mut IndexSet<PeerId>, peers: impl Iterator<Item = PeerId> + Clone) -> Result<()> {
    reserve(set, peers.clone().filter(|peer| !set.contains(peer)).count())?;
    // `extend` would reserve by its own guess.
    peers.for_each(|peer| _ = set.insert(peer));
    Ok(())
}

impl Kind for AddressSet {
    kind!(AddressSet, fid_av_set, "set of addresses");
}

pub(crate) unsafe fn open(
    vector: &Object<AddressVector>,
    attr: *const fi_av_set_attr,
    out: *mut *mut fid_av_set,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (required(attr, "attr")?, required_mut(out, "av_set")?) };
    let (PeerId(first), PeerId(last)) = (attr.start_addr, attr.end_addr);
    headroom::charge(headroom::SMALL_OBJECT)?;
    let peers = if attr.flags & FI_UNIVERSE != 0 {
        vector.inner.peers()?
    } else if attr.start_addr == PeerId::ANY && attr.end_addr == PeerId::ANY {
        Vec::new()
    } else if first > last || attr.end_addr == PeerId::ANY || (attr.stride == 0 && first < last) {
        let reason = format!("{first} to {last} with a stride of {} is no range", attr.stride);
        return Err(Errno::EINVAL.because(reason));
    } else {
        let in_range = |peer: &PeerId| {
            (first..=last).contains(&peer.0) && (peer.0 - first).is_multiple_of(attr.stride)
        };
        let mut peers = vector.inner.peers()?;
        peers.retain(in_range);
        peers
    };
    let mut members = IndexSet::new();
    add(&mut members, peers.iter().copied())?;
    let header = Set::header(FI_CLASS_AV_SET, context);
    let fid = fid_av_set { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, AddressSet(Mutex::new(members))).as_ptr();
    Ok(())
}

type Set = Object<AddressSet>;

unsafe fn combine(
    target: *mut fid_av_set,
    source: *const fid_av_set,
    change: impl FnOnce(&mut IndexSet<PeerId>, IndexSet<PeerId>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (target, source) = unsafe { (Set::at(target), Set::argument(source, "src")?) };
    // A copy, since the two may be one set.
    let mut copy = IndexSet::new();
    add(&mut copy, locked(&source.0).iter().copied())?;
    change(&mut locked(&target.0), copy)
}

fn changed(done: bool, peer: PeerId, otherwise: &str) -> Result<()> {
    if done { Ok(()) } else { Err(Errno::EINVAL.because(format!("{} is {otherwise}", peer.0))) }
}

static OPERATIONS: fi_ops_av_set = table!(fi_ops_av_set {
    set_union: |target, source| {
        combine(target, source, |target, source| add(target, source.iter().copied()))
    },
    intersect: |target, source| {
        combine(target, source, |target, source| {
            target.retain(|peer| source.contains(peer));
            Ok(())
        })
    },
    diff: |target, source| {
        combine(target, source, |target, source| {
            target.retain(|peer| !source.contains(peer));
            Ok(())
        })
    },
    insert: |set, peer| {
        let set = &mut *locked(&Set::at(set).0);
        reserve(set, 1)?;
        changed(set.insert(peer), peer, "in the set already")
    },
    remove: |set, peer| changed(
        locked(&Set::at(set).0).shift_remove(&peer),
        peer,
        "not in the set"
    ),
    addr: |_set, address| {
        // Members join among themselves, without a parent group, so any address will do.
        *required_mut(address, "coll_addr")? = PeerId::ANY;
        Ok(())
    },
});
