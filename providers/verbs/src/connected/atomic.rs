//! Atomics that the device does itself: on one aligned 64-bit integer.

use weft_api::{Atomic, AtomicClass, AtomicOp, Buffers, Datatype, Errno, Flags, Result, Rma};
use weft_ibverbs::sys::*;
use weft_rdma::{Request, any_on_device};

pub const SIZE: usize = size_of::<u64>();

pub fn supports(class: AtomicClass, datatype: Datatype, op: AtomicOp) -> bool {
    matches!(datatype, Datatype::INT64 | Datatype::UINT64)
        && matches!(
            (class, op),
            (AtomicClass::Base, AtomicOp::SUM | AtomicOp::DIFF | AtomicOp::WRITE)
                | (AtomicClass::Fetch, AtomicOp::SUM | AtomicOp::DIFF | AtomicOp::READ)
                | (AtomicClass::Compare, AtomicOp::CSWAP)
        )
}

fn one_element(buffers: Buffers<'_>) -> Result<Buffers<'_>> {
    match buffers.segments {
        [segment] if segment.len == SIZE => Ok(buffers),
        _ => Err(Errno::EMSGSIZE.because("an atomic operation has exactly one element")),
    }
}

/// # Safety
/// The buffers must be readable.
unsafe fn value(buffers: Buffers<'_>) -> Result<u64> {
    if any_on_device(&buffers) {
        return Err(
            Errno::EOPNOTSUPP.because("the operands of an atomic operation must be in host memory")
        );
    }
    // SAFETY: the caller's promise, for a segment of the right length.
    Ok(unsafe { one_element(buffers)?.segments[0].base.cast::<u64>().read_unaligned() })
}

/// # Safety
/// The operands and comparands must be readable.
pub unsafe fn request<'a>(atomic: &Atomic<'a>) -> Result<Request<'a>> {
    let &Atomic { rma, class, datatype, op, compare, result } = atomic;
    if !supports(class, datatype, op) || rma.flags.contains(Flags::REMOTE_CQ_DATA) {
        return Err(Errno::EOPNOTSUPP.because(format!("the device has no such {op} on {datatype}")));
    }
    if rma
        .remote
        .iter()
        .any(|remote| remote.len != SIZE || !remote.address.is_multiple_of(SIZE as u64))
    {
        return Err(
            Errno::EINVAL.because("the target of an atomic operation is eight aligned bytes")
        );
    }
    let (kind, buffers) = match class {
        AtomicClass::Base if op == AtomicOp::WRITE => (Flags::WRITE, one_element(rma.buffers)?),
        AtomicClass::Base => (Flags::WRITE, Buffers::default()),
        _ => (Flags::READ, one_element(result)?),
    };
    // SAFETY: the caller's promise.
    let (opcode, compare_add, swap) = unsafe {
        match op {
            AtomicOp::WRITE => (IBV_WR_RDMA_WRITE, 0, 0),
            AtomicOp::READ => (IBV_WR_RDMA_READ, 0, 0),
            AtomicOp::SUM => (IBV_WR_ATOMIC_FETCH_AND_ADD, value(rma.buffers)?, 0),
            AtomicOp::DIFF => (IBV_WR_ATOMIC_FETCH_AND_ADD, value(rma.buffers)?.wrapping_neg(), 0),
            _ => (IBV_WR_ATOMIC_CMP_AND_SWP, value(compare)?, value(rma.buffers)?),
        }
    };
    let mut request = Request::rma(opcode, Flags::ATOMIC | kind, &Rma { buffers, ..rma })?;
    if !matches!(op, AtomicOp::WRITE | AtomicOp::READ) {
        let rdma_t { remote_addr, rkey } = request.remote;
        request.target.atomic = atomic_t { remote_addr, compare_add, swap, rkey };
    }
    Ok(request)
}
