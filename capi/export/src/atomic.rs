//! `fi_ops_atomic`. C counts in elements and the traits in bytes, so each list is rewritten.

use arrayvec::ArrayVec;
use weft_api::{
    Atomic, AtomicClass, AtomicOp, Buffers, Datatype, Descriptor, Operation, RemoteSegment, Rma,
    Segment,
};

use crate::deferred::trigger;
use crate::endpoint::{Endpoint, RESERVED};
use crate::entry::missing;
use crate::prelude::*;
use crate::rma::{Target, inject_flags};

/// The most segments in one list; no provider's `iov_limit` is higher.
const LONGEST_LIST: usize = 32;

/// A list as C passes it: ranges, descriptors and their count.
pub(crate) type List = (*const fi_ioc, *const Descriptor, usize);

pub(crate) const NONE: List = (std::ptr::null(), std::ptr::null(), 0);

/// The arguments of a call beside its `fi_msg_atomic`.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    pub class: AtomicClass,
    pub compare: List,
    pub result: List,
}

impl Extras {
    pub const BASE: Self = Self { class: AtomicClass::Base, compare: NONE, result: NONE };

    pub fn fetch(result: List) -> Self {
        Self { class: AtomicClass::Fetch, compare: NONE, result }
    }

    pub fn compare(compare: List, result: List) -> Self {
        Self { class: AtomicClass::Compare, compare, result }
    }
}

#[inline(always)]
unsafe fn short<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count > LONGEST_LIST {
        return Err(Errno::EINVAL.because(format!("{name} has {count} segments, too many")));
    }
    // SAFETY: the caller's promise.
    unsafe { array(first, count, name) }
}

#[inline(always)]
unsafe fn in_bytes<'a>(
    (ranges, descriptors, count): List,
    (size, name): (usize, &str),
    room: &'a mut ArrayVec<Segment, LONGEST_LIST>,
) -> Result<Buffers<'a>> {
    // SAFETY: the caller's promise.
    let (ranges, descriptors) =
        unsafe { (short(ranges, count, name)?, heap::slice(descriptors, count)) };
    for range in ranges {
        if range.addr.is_null() && range.count > 0 {
            return Err(missing(name));
        }
        room.push(Segment { base: range.addr.cast(), len: range.count.saturating_mul(size) });
    }
    Ok(Buffers { segments: room, descriptors })
}

/// Describes a call to `post`.
#[inline(always)]
pub(crate) unsafe fn describe(
    msg: &fi_msg_atomic,
    Extras { class, compare, result }: Extras,
    flags: Flags,
    post: impl FnOnce(&Atomic<'_>) -> Result<()>,
) -> Result<()> {
    let &fi_msg_atomic { addr: peer, datatype, op, context, data, .. } = msg;
    let size = datatype.size();
    let size =
        size.ok_or_else(|| Errno::EOPNOTSUPP.because(format!("the datatype is {datatype}")))?;
    // A read has no operands, and programs pass a null buffer with the count of its results.
    let operands = if op == AtomicOp::READ {
        NONE
    } else {
        (msg.msg_iov, msg.desc.cast_const(), msg.iov_count)
    };
    let (mut first, mut second, mut third) = (ArrayVec::new(), ArrayVec::new(), ArrayVec::new());
    let mut remote = ArrayVec::<_, LONGEST_LIST>::new();
    // SAFETY: the caller's promise.
    unsafe {
        for &fi_rma_ioc { addr, count, key } in short(msg.rma_iov, msg.rma_iov_count, "rma_iov")? {
            remote.push(RemoteSegment { address: addr, len: count.saturating_mul(size), key });
        }
        let buffers = in_bytes(operands, (size, "buf"), &mut first)?;
        let compare = in_bytes(compare, (size, "compare"), &mut second)?;
        let result = in_bytes(result, (size, "result"), &mut third)?;
        let rma = Rma { buffers, peer, remote: &remote, data, context, flags };
        post(&Atomic { rma, class, datatype, op, compare, result })
    }
}

/// One copy serves all ten calls.
#[inline(never)]
unsafe fn post(ep: &Endpoint, msg: &fi_msg_atomic, extras: Extras, flags: Flags) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        describe(msg, extras, flags, |atomic| {
            if flags.contains(Flags::TRIGGER) {
                return trigger(ep, msg.context, Operation::Atomic(*atomic));
            }
            ep.inner.atomic(atomic)
        })
    }
}

unsafe fn post_msg(
    ep: &Endpoint,
    msg: *const fi_msg_atomic,
    extras: Extras,
    flags: Flags,
) -> Result<()> {
    if flags.contains(Flags::TAGGED) {
        return lacks("atomics on tagged buffers are not offered");
    }
    // SAFETY: the caller's promise.
    unsafe { post(ep, required(msg, "msg")?, extras, flags - RESERVED) }
}

/// A call that takes one remote range, as long as its operands or else its results.
#[inline(always)]
unsafe fn post_plain(
    ep: &Endpoint,
    (operands, extras): (List, Extras),
    (peer, addr, key): Target,
    (datatype, op): (Datatype, AtomicOp),
    (context, flags): (Context, Flags),
) -> Result<()> {
    let (ranges, _, count) = if op == AtomicOp::READ { extras.result } else { operands };
    // SAFETY: the caller's promise.
    unsafe {
        let counts = short(ranges, count, "iov")?.iter().map(|range| range.count);
        let remote = fi_rma_ioc { addr, count: counts.fold(0, usize::saturating_add), key };
        let msg = fi_msg_atomic {
            msg_iov: operands.0,
            desc: operands.1.cast_mut(),
            iov_count: operands.2,
            addr: peer,
            rma_iov: &raw const remote,
            rma_iov_count: 1,
            datatype,
            op,
            context,
            data: 0,
        };
        post(ep, &msg, extras, flags)
    }
}

unsafe fn limit(
    ep: &Endpoint,
    class: AtomicClass,
    (datatype, op): (Datatype, AtomicOp),
    out: *mut usize,
) -> Result<()> {
    let count = ep.domain()?.inner.atomic_limit(class, datatype, op)?;
    // SAFETY: the caller's promise.
    if let Some(out) = unsafe { out.as_mut() } {
        *out = count;
    }
    Ok(())
}

/// The memory of a call that takes one buffer.
struct Single(fi_ioc, Descriptor);

impl Single {
    fn new(buf: *const c_void, count: usize, descriptor: Descriptor) -> Self {
        Self(fi_ioc { addr: buf.cast_mut(), count }, descriptor)
    }

    fn list(&self) -> List {
        (&raw const self.0, &raw const self.1, 1)
    }
}

pub(crate) static OPERATIONS: fi_ops_atomic = table!(data path: fi_ops_atomic {
    write: |ep, buf, count, desc, peer, addr, key, datatype, op, context| {
        let (ep, operands) = (Endpoint::at(ep), Single::new(buf, count, desc));
        let lists = (operands.list(), Extras::BASE);
        post_plain(ep, lists, (peer, addr, key), (datatype, op), (context, ep.tx.get()))
    },
    writev: |ep, iov, desc, count, peer, addr, key, datatype, op, context| {
        let (ep, lists) = (Endpoint::at(ep), ((iov, desc.cast_const(), count), Extras::BASE));
        post_plain(ep, lists, (peer, addr, key), (datatype, op), (context, ep.tx.get()))
    },
    writemsg: |ep, msg, flags| post_msg(Endpoint::at(ep), msg, Extras::BASE, flags),
    inject: |ep, buf, count, peer, addr, key, datatype, op| {
        let (ep, operands) = (Endpoint::at(ep), Single::new(buf, count, Descriptor(0)));
        let lists = (operands.list(), Extras::BASE);
        post_plain(ep, lists, (peer, addr, key), (datatype, op), (Context(0), inject_flags(ep)))
    },

    readwrite: |ep, buf, count, desc, old, old_desc, peer, addr, key, datatype, op, context| {
        let (ep, operands) = (Endpoint::at(ep), Single::new(buf, count, desc));
        let old = Single::new(old, count, old_desc);
        let lists = (operands.list(), Extras::fetch(old.list()));
        post_plain(ep, lists, (peer, addr, key), (datatype, op), (context, ep.tx.get()))
    },
    readwritev: |ep, iov, desc, count, old, old_desc, olds, peer, addr, key, kind, op, context| {
        let (ep, extras) = (Endpoint::at(ep), Extras::fetch((old, old_desc, olds)));
        let lists = ((iov, desc.cast_const(), count), extras);
        post_plain(ep, lists, (peer, addr, key), (kind, op), (context, ep.tx.get()))
    },
    readwritemsg: |ep, msg, old, old_desc, olds, flags| {
        post_msg(Endpoint::at(ep), msg, Extras::fetch((old, old_desc, olds)), flags)
    },

    compwrite: |ep,
                buf,
                count,
                desc,
                test,
                test_desc,
                old,
                old_desc,
                peer,
                addr,
                key,
                kind,
                op,
                context| {
        let (ep, operands) = (Endpoint::at(ep), Single::new(buf, count, desc));
        let (test, old) = (Single::new(test, count, test_desc), Single::new(old, count, old_desc));
        let lists = (operands.list(), Extras::compare(test.list(), old.list()));
        post_plain(ep, lists, (peer, addr, key), (kind, op), (context, ep.tx.get()))
    },
    compwritev: |ep,
                 iov,
                 desc,
                 count,
                 test,
                 test_desc,
                 tests,
                 old,
                 old_desc,
                 olds,
                 peer,
                 addr,
                 key,
                 kind,
                 op,
                 context| {
        let extras = Extras::compare((test, test_desc, tests), (old, old_desc, olds));
        let (ep, lists) = (Endpoint::at(ep), ((iov, desc.cast_const(), count), extras));
        post_plain(ep, lists, (peer, addr, key), (kind, op), (context, ep.tx.get()))
    },
    compwritemsg: |ep, msg, test, test_desc, tests, old, old_desc, olds, flags| {
        let extras = Extras::compare((test, test_desc, tests), (old, old_desc, olds));
        post_msg(Endpoint::at(ep), msg, extras, flags)
    },

    writevalid: |ep, datatype, op, count| {
        limit(Endpoint::at(ep), AtomicClass::Base, (datatype, op), count)
    },
    readwritevalid: |ep, datatype, op, count| {
        limit(Endpoint::at(ep), AtomicClass::Fetch, (datatype, op), count)
    },
    compwritevalid: |ep, datatype, op, count| {
        limit(Endpoint::at(ep), AtomicClass::Compare, (datatype, op), count)
    },
});
