//! `fi_ops_rma`.

use weft_api::{Buffers, Descriptor, Operation, RemoteSegment, Rma};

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

impl Endpoint {
    /// The flags of an injected write or atomic. It keeps the default completion level, since
    /// programs wait on a counter to learn that the data has arrived.
    #[inline(always)]
    pub fn inject_flags(&self) -> Flags {
        let levels = Flags::TRANSMIT_COMPLETE | Flags::DELIVERY_COMPLETE | Flags::COMMIT_COMPLETE;
        (self.tx.get() & levels) | Flags::INJECT | Flags::SILENT
    }

    #[inline(always)]
    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if rma.flags.contains(Flags::TRIGGER) {
                return self.trigger(rma.context, Operation::Read(*rma));
            }
            self.inner.read(rma)
        }
    }

    #[inline(always)]
    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if rma.flags.contains(Flags::TRIGGER) {
                return self.trigger(rma.context, Operation::Write(*rma));
            }
            self.inner.write(rma)
        }
    }

    #[inline(always)]
    unsafe fn read_plain(
        &self,
        buffers: Buffers<'_>,
        from: Target,
        context: Context,
    ) -> Result<()> {
        let how = (self.tx.get() - Flags::INJECT, None);
        // SAFETY: the caller's promise.
        single((buffers, buffers.total()), from, how, context, |rma| unsafe { self.read(rma) })
    }

    #[inline(always)]
    unsafe fn write_plain(
        &self,
        buffers: Buffers<'_>,
        to: Target,
        data: Option<u64>,
        context: Context,
    ) -> Result<()> {
        let how = (self.tx.get(), data);
        // SAFETY: the caller's promise.
        single((buffers, buffers.total()), to, how, context, |rma| unsafe { self.write(rma) })
    }

    #[inline(always)]
    unsafe fn inject_write(
        &self,
        (buf, len): (*const c_void, usize),
        to: Target,
        data: Option<u64>,
    ) -> Result<()> {
        let (source, how) = (Single::new(buf, len, Descriptor(0))?, (self.inject_flags(), data));
        // SAFETY: the caller's promise.
        single((source.buffers(), len), to, how, Context(0), |rma| unsafe { self.inner.write(rma) })
    }
}

pub(crate) static OPERATIONS: fi_ops_rma = table!(fi_ops_rma {
    read: |ep, buf, len, desc, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        Endpoint::at(ep).read_plain(single.buffers(), (peer, address, key), context)
    },
    readv: |ep, iov, desc, count, peer, address, key, context| {
        Endpoint::at(ep).read_plain(vector(iov, desc, count)?, (peer, address, key), context)
    },
    readmsg: |ep, msg, flags| Endpoint::at(ep).read(&described(msg, flags)?),
    write: |ep, buf, len, desc, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        Endpoint::at(ep).write_plain(single.buffers(), (peer, address, key), None, context)
    },
    writev: |ep, iov, desc, count, peer, address, key, context| {
        Endpoint::at(ep).write_plain(vector(iov, desc, count)?, (peer, address, key), None, context)
    },
    writemsg: |ep, msg, flags| Endpoint::at(ep).write(&described(msg, flags)?),
    writedata: |ep, buf, len, desc, data, peer, address, key, context| {
        let single = Single::new(buf, len, desc)?;
        Endpoint::at(ep).write_plain(single.buffers(), (peer, address, key), Some(data), context)
    },
    inject: |ep, buf, len, peer, address, key| {
        Endpoint::at(ep).inject_write((buf, len), (peer, address, key), None)
    },
    injectdata: |ep, buf, len, data, peer, address, key| {
        Endpoint::at(ep).inject_write((buf, len), (peer, address, key), Some(data))
    },
});
