//! `fi_ops_msg` and `fi_ops_tagged`.

use std::slice;

use weft_api::{Buffers, Descriptor, Message, Operation, Segment};

use crate::deferred::trigger;
use crate::endpoint::{Endpoint, RESERVED};
use crate::entry::missing;
use crate::prelude::*;

/// The memory of a call that takes one buffer.
pub(crate) struct Single(Segment, Descriptor);

impl Single {
    #[inline(always)]
    pub fn new(buf: *const c_void, len: usize, descriptor: Descriptor) -> Result<Self> {
        if buf.is_null() && len > 0 {
            return Err(missing("buf"));
        }
        Ok(Self(Segment { base: buf.cast_mut().cast(), len }, descriptor))
    }

    /// Programs that expect an empty message post a null buffer of any length. It holds nothing.
    #[inline(always)]
    fn room(buf: *mut c_void, len: usize, descriptor: Descriptor) -> Self {
        Self(Segment { base: buf.cast(), len: if buf.is_null() { 0 } else { len } }, descriptor)
    }

    #[inline(always)]
    pub fn buffers(&self) -> Buffers<'_> {
        Buffers { segments: slice::from_ref(&self.0), descriptors: slice::from_ref(&self.1) }
    }
}

/// The memory of a call that takes a list.
#[inline(always)]
pub(crate) unsafe fn vector<'a>(
    segments: *const Segment,
    descriptors: *const Descriptor,
    count: usize,
) -> Result<Buffers<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let segments = array(segments, count, "iov")?;
        Ok(Buffers { segments, descriptors: heap::slice(descriptors, count) })
    }
}

#[inline(always)]
pub(crate) unsafe fn untagged<'a>(msg: *const fi_msg, flags: Flags) -> Result<Message<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let msg = required(msg, "msg")?;
        let plain =
            Message::new(vector(msg.msg_iov, msg.desc, msg.iov_count)?, msg.addr, msg.context);
        Ok(Message { data: msg.data, flags: flags - RESERVED, ..plain })
    }
}

#[inline(always)]
pub(crate) unsafe fn tagged<'a>(msg: *const fi_msg_tagged, flags: Flags) -> Result<Message<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let &fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data } =
            required(msg, "msg")?;
        // A peek or a discard moves no data, and programs leave their list unset.
        let moves_nothing = flags.intersects(Flags::PEEK | Flags::DISCARD);
        let buffers =
            if moves_nothing { Buffers::default() } else { vector(msg_iov, desc, iov_count)? };
        let flags = (flags - RESERVED) | Flags::TAGGED;
        Ok(Message { buffers, peer: addr, tag, ignore, data, context, flags })
    }
}

#[inline(always)]
unsafe fn send(ep: &Endpoint, message: &Message<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if message.flags.contains(Flags::TRIGGER) {
            return trigger(ep, message.context, Operation::Send(*message));
        }
        ep.inner.send(message)
    }
}

#[inline(always)]
unsafe fn recv(ep: &Endpoint, message: &Message<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if message.flags.contains(Flags::TRIGGER) {
            return trigger(ep, message.context, Operation::Recv(*message));
        }
        ep.inner.recv(message)
    }
}

/// A send of a call that takes no flags.
#[inline(always)]
unsafe fn send_plain(
    ep: &Endpoint,
    buffers: Buffers<'_>,
    peer: PeerId,
    (tag, data): (Option<u64>, Option<u64>),
    context: Context,
) -> Result<()> {
    let flags = ep.tx.get() | implied(tag, data);
    let (tag, data) = (tag.unwrap_or(0), data.unwrap_or(0));
    // SAFETY: the caller's promise.
    unsafe { send(ep, &Message { buffers, peer, tag, ignore: 0, data, context, flags }) }
}

#[inline(always)]
unsafe fn inject_send(
    ep: &Endpoint,
    (buf, len): (*const c_void, usize),
    peer: PeerId,
    (tag, data): (Option<u64>, Option<u64>),
) -> Result<()> {
    // SAFETY: the caller's promise.
    let payload = unsafe { array(buf.cast(), len, "buf") }?;
    ep.inner.inject(payload, peer, tag.unwrap_or(0), data.unwrap_or(0), implied(tag, data))
}

#[inline(always)]
unsafe fn recv_untagged(
    ep: &Endpoint,
    buffers: Buffers<'_>,
    peer: PeerId,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { recv(ep, &Message { flags: ep.rx.get(), ..Message::new(buffers, peer, context) }) }
}

#[inline(always)]
unsafe fn recv_tagged(
    ep: &Endpoint,
    buffers: Buffers<'_>,
    peer: PeerId,
    (tag, ignore): (u64, u64),
    context: Context,
) -> Result<()> {
    // Programs that make this a default mean their untagged receives.
    let flags = (ep.rx.get() - Flags::MULTI_RECV) | Flags::TAGGED;
    // SAFETY: the caller's promise.
    unsafe { recv(ep, &Message { buffers, peer, tag, ignore, data: 0, context, flags }) }
}

#[inline(always)]
pub(crate) fn implied(tag: Option<u64>, data: Option<u64>) -> Flags {
    let when = |present: bool, flag| if present { flag } else { Flags::empty() };
    when(tag.is_some(), Flags::TAGGED) | when(data.is_some(), Flags::REMOTE_CQ_DATA)
}

pub(crate) static UNTAGGED: fi_ops_msg = table!(data path: fi_ops_msg {
    recv: |ep, buf, len, desc, peer, context| {
        recv_untagged(Endpoint::at(ep), Single::room(buf, len, desc).buffers(), peer, context)
    },
    recvv: |ep, iov, desc, count, peer, context| {
        recv_untagged(Endpoint::at(ep), vector(iov, desc, count)?, peer, context)
    },
    recvmsg: |ep, msg, flags| recv(Endpoint::at(ep), &untagged(msg, flags)?),
    send: |ep, buf, len, desc, peer, context| {
        let single = Single::new(buf, len, desc)?;
        send_plain(Endpoint::at(ep), single.buffers(), peer, (None, None), context)
    },
    sendv: |ep, iov, desc, count, peer, context| {
        send_plain(Endpoint::at(ep), vector(iov, desc, count)?, peer, (None, None), context)
    },
    sendmsg: |ep, msg, flags| send(Endpoint::at(ep), &untagged(msg, flags)?),
    senddata: |ep, buf, len, desc, data, peer, context| {
        let single = Single::new(buf, len, desc)?;
        send_plain(Endpoint::at(ep), single.buffers(), peer, (None, Some(data)), context)
    },
    inject: |ep, buf, len, peer| inject_send(Endpoint::at(ep), (buf, len), peer, (None, None)),
    injectdata: |ep, buf, len, data, peer| {
        inject_send(Endpoint::at(ep), (buf, len), peer, (None, Some(data)))
    },
});

pub(crate) static TAGGED: fi_ops_tagged = table!(data path: fi_ops_tagged {
    recv: |ep, buf, len, desc, peer, tag, ignore, context| {
        let single = Single::room(buf, len, desc);
        recv_tagged(Endpoint::at(ep), single.buffers(), peer, (tag, ignore), context)
    },
    recvv: |ep, iov, desc, count, peer, tag, ignore, context| {
        recv_tagged(Endpoint::at(ep), vector(iov, desc, count)?, peer, (tag, ignore), context)
    },
    recvmsg: |ep, msg, flags| recv(Endpoint::at(ep), &tagged(msg, flags)?),
    send: |ep, buf, len, desc, peer, tag, context| {
        let single = Single::new(buf, len, desc)?;
        send_plain(Endpoint::at(ep), single.buffers(), peer, (Some(tag), None), context)
    },
    sendv: |ep, iov, desc, count, peer, tag, context| {
        send_plain(Endpoint::at(ep), vector(iov, desc, count)?, peer, (Some(tag), None), context)
    },
    sendmsg: |ep, msg, flags| {
        send(Endpoint::at(ep), &tagged(msg, flags - Flags::PEEK - Flags::DISCARD)?)
    },
    senddata: |ep, buf, len, desc, data, peer, tag, context| {
        let single = Single::new(buf, len, desc)?;
        send_plain(Endpoint::at(ep), single.buffers(), peer, (Some(tag), Some(data)), context)
    },
    inject: |ep, buf, len, peer, tag| inject_send(
        Endpoint::at(ep),
        (buf, len),
        peer,
        (Some(tag), None)
    ),
    injectdata: |ep, buf, len, data, peer, tag| {
        inject_send(Endpoint::at(ep), (buf, len), peer, (Some(tag), Some(data)))
    },
});
