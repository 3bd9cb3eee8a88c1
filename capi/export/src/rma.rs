//! `fi_ops_rma`.

use weft_api::{Buffers, Descriptor, Operation, RemoteSegment, Rma};

use crate::deferred::trigger;
use crate::endpoint::{Endpoint, RESERVED};
use crate::message::{Single, implied, vector};
use crate::prelude::*;

#[inline(always)]
pub(crate) unsafe fn described<'a>(msg: *const fi_msg_rma, flags: Flags) -> Result<Rma<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let msg = required(msg, "msg")?;
        Ok(Rma {
            buffers: vector(msg.msg_iov, msg.desc, msg.iov_count)?,
            peer: msg.addr,
            remote: array(msg.rma_iov, msg.rma_iov_count, "rma_iov")?,
            data: msg.data,
            context: msg.context,
            flags: flags - RESERVED,
        })
    }
}

/// The peer, the address and the key of a call that takes one remote range.
pub(crate) type Target = (PeerId, u64, u64);

/// Describes such a call to `post`.
#[inline(always)]
pub(crate) fn single<T>(
    (buffers, len): (Buffers<'_>, usize),
    (peer, address, key): Target,
    (flags, data): (Flags, Option<u64>),
    context: Context,
    post: impl FnOnce(&Rma<'_>) -> T,
) -> T {
    let (remote, flags) = (&[RemoteSegment { address, len, key }], flags | implied(None, data));
    post(&Rma { buffers, peer, remote, data: data.unwrap_or(0), context, flags })
}

/// The flags of an injected write or atomic. It keeps the default completion level, since
/// programs wait on a counter to learn that the data has arrived.
#[inline(always)]
pub(crate) fn inject_flags(ep: &Endpoint) -> Flags {
    let levels = Flags::TRANSMIT_COMPLETE | Flags::DELIVERY_COMPLETE | Flags::COMMIT_COMPLETE;
    (ep.tx.get() & levels) | Flags::INJECT | Flags::SILENT
}

#[inline(always)]
unsafe fn read(ep: &Endpoint, rma: &Rma<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if rma.flags.contains(Flags::TRIGGER) {
            return trigger(ep, rma.context, Operation::Read(*rma));
        }
        ep.inner.read(rma)
    }
}

#[inline(always)]
unsafe fn write(ep: &Endpoint, rma: &Rma<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if rma.flags.contains(Flags::TRIGGER) {
            return trigger(ep, rma.context, Operation::Write(*rma));
        }
        ep.inner.write(rma)
    }
}

#[inline(always)]
unsafe fn read_plain(
    ep: &Endpoint,
    buffers: Buffers<'_>,
    from: Target,
    context: Context,
) -> Result<()> {
    let how = (ep.tx.get() - Flags::INJECT, None);
    // SAFETY: the caller's promise.
    single((buffers, buffers.total()), from, how, context, |rma| unsafe { read(ep, rma) })
}

#[inline(always)]
unsafe fn write_plain(
    ep: &Endpoint,
    buffers: Buffers<'_>,
    to: Target,
    data: Option<u64>,
    context: Context,
) -> Result<()> {
    let how = (ep.tx.get(), data);
    // SAFETY: the caller's promise.
    single((buffers, buffers.total()), to, how, context, |rma| unsafe { write(ep, rma) })
}

#[inline(always)]
unsafe fn inject_write(
    ep: &Endpoint,
    (buf, len): (*const c_void, usize),
    to: Target,
    data: Option<u64>,
) -> Result<()> {
    let (source, how) = (Single::new(buf, len, Descriptor(0))?, (inject_flags(ep), data));
    // SAFETY: the caller's promise.
    single((source.buffers(), len), to, how, Context(0), |rma| unsafe { ep.inner.write(rma) })
}

pub(crate) static OPERATIONS: fi_ops_rma = table!(data path: fi_ops_rma {
    read: |ep, buf, len, desc, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        read_plain(Endpoint::at(ep), single.buffers(), (peer, address, key), context)
    },
    readv: |ep, iov, desc, count, peer, address, key, context| {
        read_plain(Endpoint::at(ep), vector(iov, desc, count)?, (peer, address, key), context)
    },
    readmsg: |ep, msg, flags| read(Endpoint::at(ep), &described(msg, flags)?),
    write: |ep, buf, len, desc, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        write_plain(Endpoint::at(ep), single.buffers(), (peer, address, key), None, context)
    },
    writev: |ep, iov, desc, count, peer, address, key, context| {
        write_plain(
            Endpoint::at(ep),
            vector(iov, desc, count)?,
            (peer, address, key),
            None,
            context,
        )
    },
    writemsg: |ep, msg, flags| write(Endpoint::at(ep), &described(msg, flags)?),
    writedata: |ep, buf, len, desc, data, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        write_plain(Endpoint::at(ep), single.buffers(), (peer, address, key), Some(data), context)
    },
    inject: |ep, buf, len, peer, address, key| {
        inject_write(Endpoint::at(ep), (buf, len), (peer, address, key), None)
    },
    injectdata: |ep, buf, len, data, peer, address, key| {
        inject_write(Endpoint::at(ep), (buf, len), (peer, address, key), Some(data))
    },
});
