//! An operation as C describes it, to be posted now or queued as deferred work.

use std::any::Any;

use weft_abi::*;
use weft_api::{
    Atomic, AtomicClass, AtomicOp, Buffers, Context, Descriptor, Errno, Flags, Message, Operation,
    Result, Rma,
};

/// The flags that only our traits have, or that C expresses by the choice of function.
const OURS: Flags = Flags::TAGGED.union(Flags::SILENT);

/// Some providers read a descriptor for each segment without asking whether there are any.
static NO_DESCRIPTORS: [Descriptor; 256] = [Descriptor(0); 256];

pub enum Body {
    Send(fi_op_msg),
    Recv(fi_op_msg),
    TaggedSend(fi_op_tagged),
    TaggedRecv(fi_op_tagged),
    Read(fi_op_rma),
    Write(fi_op_rma),
    Atomic(fi_op_atomic),
    Fetch(fi_op_fetch_atomic),
    Compare(fi_op_compare_atomic),
    Set(fi_op_cntr),
    Add(fi_op_cntr),
}

/// The arrays that a body points to.
#[derive(Default)]
pub struct Arrays {
    /// Whether to copy the caller's too, because the body outlives the call.
    lasting: bool,
    kept: Vec<Box<dyn Any>>,
}

impl Arrays {
    pub fn lasting() -> Self {
        Self { lasting: true, kept: Vec::new() }
    }

    fn keep<T: 'static>(&mut self, mut values: Vec<T>) -> *mut T {
        let first = values.as_mut_ptr();
        self.kept.push(Box::new(values));
        first
    }

    #[inline]
    fn refer<T: Copy + 'static>(&mut self, values: &[T]) -> *mut T {
        if self.lasting { self.keep(values.to_vec()) } else { values.as_ptr().cast_mut() }
    }

    #[inline]
    fn descriptors(&mut self, buffers: Buffers<'_>) -> *mut Descriptor {
        match buffers.descriptors {
            [] if buffers.segments.len() <= NO_DESCRIPTORS.len() => {
                NO_DESCRIPTORS.as_ptr().cast_mut()
            }
            [] => std::ptr::null_mut(),
            descriptors => self.refer(descriptors),
        }
    }

    /// Segments counted in elements.
    fn elements(&mut self, buffers: Buffers<'_>, size: usize) -> fi_msg_fetch {
        let segments = buffers.segments.iter();
        let list =
            segments.map(|it| fi_ioc { addr: it.base.cast(), count: it.len / size }).collect();
        let desc = self.descriptors(buffers);
        fi_msg_fetch { msg_iov: self.keep(list), desc, iov_count: buffers.segments.len() }
    }
}

impl Body {
    #[inline]
    pub fn new(
        ep: *mut fid_ep,
        operation: &Operation<'_>,
        context: Context,
        arrays: &mut Arrays,
    ) -> Result<Self> {
        Ok(match operation {
            Operation::Send(it) if it.flags.contains(Flags::TAGGED) => {
                Self::TaggedSend(tagged(ep, it, context, arrays))
            }
            Operation::Recv(it) if it.flags.contains(Flags::TAGGED) => {
                Self::TaggedRecv(tagged(ep, it, context, arrays))
            }
            Operation::Send(it) => Self::Send(untagged(ep, it, context, arrays)),
            Operation::Recv(it) => Self::Recv(untagged(ep, it, context, arrays)),
            Operation::Read(it) => Self::Read(rma(ep, it, context, arrays)),
            Operation::Write(it) => Self::Write(rma(ep, it, context, arrays)),
            Operation::Atomic(it) => atomic(ep, it, context, arrays)?,
        })
    }

    /// # Safety
    /// The endpoint is open, and the arrays and buffers are valid as for the traits' posting calls.
    #[inline]
    pub unsafe fn post(&self) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Send(it) => call!((*it.ep).msg, sendmsg(it.ep, &it.msg, it.flags)),
                Self::Recv(it) => call!((*it.ep).msg, recvmsg(it.ep, &it.msg, it.flags)),
                Self::TaggedSend(it) => call!((*it.ep).tagged, sendmsg(it.ep, &it.msg, it.flags)),
                Self::TaggedRecv(it) => call!((*it.ep).tagged, recvmsg(it.ep, &it.msg, it.flags)),
                Self::Read(it) => call!((*it.ep).rma, readmsg(it.ep, &it.msg, it.flags)),
                Self::Write(it) => call!((*it.ep).rma, writemsg(it.ep, &it.msg, it.flags)),
                Self::Atomic(it) => call!((*it.ep).atomic, writemsg(it.ep, &it.msg, it.flags)),
                &Self::Fetch(fi_op_fetch_atomic { ep, ref msg, fetch, flags }) => call!(
                    (*ep).atomic,
                    readwritemsg(ep, msg, fetch.msg_iov, fetch.desc, fetch.iov_count, flags)
                ),
                &Self::Compare(fi_op_compare_atomic { ep, ref msg, fetch, compare, flags }) => {
                    let fi_msg_compare { msg_iov: with, desc, iov_count: count } = compare;
                    let fi_msg_fetch { msg_iov: into, desc: into_desc, iov_count: room } = fetch;
                    call!(
                        (*ep).atomic,
                        compwritemsg(ep, msg, with, desc, count, into, into_desc, room, flags)
                    )
                }
                Self::Set(_) | Self::Add(_) => {
                    Err(Errno::EINVAL.because("only deferred work changes a counter"))
                }
            }
        }
    }

    /// The fields of an `fi_deferred_work` that refer to this body.
    pub fn as_work(&mut self) -> (fi_op_type, fi_deferred_op) {
        match self {
            Self::Send(msg) => (FI_OP_SEND, fi_deferred_op { msg }),
            Self::Recv(msg) => (FI_OP_RECV, fi_deferred_op { msg }),
            Self::TaggedSend(tagged) => (FI_OP_TSEND, fi_deferred_op { tagged }),
            Self::TaggedRecv(tagged) => (FI_OP_TRECV, fi_deferred_op { tagged }),
            Self::Read(rma) => (FI_OP_READ, fi_deferred_op { rma }),
            Self::Write(rma) => (FI_OP_WRITE, fi_deferred_op { rma }),
            Self::Atomic(atomic) => (FI_OP_ATOMIC, fi_deferred_op { atomic }),
            Self::Fetch(fetch_atomic) => (FI_OP_FETCH_ATOMIC, fi_deferred_op { fetch_atomic }),
            Self::Compare(compare_atomic) => {
                (FI_OP_COMPARE_ATOMIC, fi_deferred_op { compare_atomic })
            }
            Self::Set(cntr) => (FI_OP_CNTR_SET, fi_deferred_op { cntr }),
            Self::Add(cntr) => (FI_OP_CNTR_ADD, fi_deferred_op { cntr }),
        }
    }
}

/// The context and the flags of any operation.
pub fn header<'a>(operation: &'a mut Operation<'_>) -> (Context, &'a mut Flags) {
    match operation {
        Operation::Send(it) | Operation::Recv(it) => (it.context, &mut it.flags),
        Operation::Read(it) | Operation::Write(it) | Operation::Atomic(Atomic { rma: it, .. }) => {
            (it.context, &mut it.flags)
        }
    }
}

#[inline]
fn untagged(ep: *mut fid_ep, it: &Message<'_>, context: Context, arrays: &mut Arrays) -> fi_op_msg {
    let msg = fi_msg {
        msg_iov: arrays.refer(it.buffers.segments),
        desc: arrays.descriptors(it.buffers),
        iov_count: it.buffers.segments.len(),
        addr: it.peer,
        context,
        data: it.data,
    };
    fi_op_msg { ep, msg, flags: it.flags - OURS }
}

#[inline]
fn tagged(
    ep: *mut fid_ep,
    it: &Message<'_>,
    context: Context,
    arrays: &mut Arrays,
) -> fi_op_tagged {
    let fi_op_msg { msg, flags, .. } = untagged(ep, it, context, arrays);
    let fi_msg { msg_iov, desc, iov_count, addr, context, data } = msg;
    let (tag, ignore) = (it.tag, it.ignore);
    let msg = fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data };
    fi_op_tagged { ep, msg, flags }
}

#[inline]
fn rma(ep: *mut fid_ep, it: &Rma<'_>, context: Context, arrays: &mut Arrays) -> fi_op_rma {
    let msg = fi_msg_rma {
        msg_iov: arrays.refer(it.buffers.segments),
        desc: arrays.descriptors(it.buffers),
        iov_count: it.buffers.segments.len(),
        addr: it.peer,
        rma_iov: arrays.refer(it.remote),
        rma_iov_count: it.remote.len(),
        context,
        data: it.data,
    };
    fi_op_rma { ep, msg, flags: it.flags - OURS }
}

/// The bytes in an element, once every length is known to be a whole number of them.
pub fn element_size(atomic: &Atomic<'_>) -> Result<usize> {
    let unknown = || Errno::EOPNOTSUPP.because(format!("no atomics work on {}", atomic.datatype));
    let size = atomic.datatype.size().filter(|&size| size > 0).ok_or_else(unknown)?;
    let local = [atomic.rma.buffers, atomic.compare, atomic.result].map(|it| it.segments);
    let local = local.into_iter().flatten().map(|segment| segment.len);
    match local.chain(atomic.rma.remote.iter().map(|it| it.len)).find(|len| len % size != 0) {
        Some(len) => Err(Errno::EINVAL
            .because(format!("{len} bytes are no whole number of {}", atomic.datatype))),
        None => Ok(size),
    }
}

fn atomic(ep: *mut fid_ep, it: &Atomic<'_>, context: Context, arrays: &mut Arrays) -> Result<Body> {
    let (Atomic { rma, datatype, op, .. }, size) = (*it, element_size(it)?);
    let fetch = arrays.elements(it.result, size);
    // A read has no operands, but providers take the element count from them.
    let operands = if op == AtomicOp::READ { fetch } else { arrays.elements(rma.buffers, size) };
    let remote = rma.remote.iter();
    let remote =
        remote.map(|it| fi_rma_ioc { addr: it.address, count: it.len / size, key: it.key });
    let msg = fi_msg_atomic {
        msg_iov: operands.msg_iov,
        desc: operands.desc,
        iov_count: operands.iov_count,
        addr: rma.peer,
        rma_iov: arrays.keep(remote.collect()),
        rma_iov_count: rma.remote.len(),
        datatype,
        op,
        context,
        data: rma.data,
    };
    let flags = rma.flags - OURS;
    Ok(match it.class {
        AtomicClass::Base => Body::Atomic(fi_op_atomic { ep, msg, flags }),
        AtomicClass::Fetch => Body::Fetch(fi_op_fetch_atomic { ep, msg, fetch, flags }),
        AtomicClass::Compare => {
            let fi_msg_fetch { msg_iov, desc, iov_count } = arrays.elements(it.compare, size);
            let compare = fi_msg_compare { msg_iov, desc, iov_count };
            Body::Compare(fi_op_compare_atomic { ep, msg, fetch, compare, flags })
        }
    })
}
