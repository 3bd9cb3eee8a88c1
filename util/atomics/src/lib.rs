//! The arithmetic of `fi_atomic(3)` and of reductions.
//!
//! Elements are in the host's byte order. Integers wrap, floats round to nearest, and comparisons
//! are by value, as in C: the two zeros are equal and a NaN equals nothing.

mod cell;
mod element;
#[cfg(target_arch = "aarch64")]
mod read_only;

use weft_api::{AtomicClass, AtomicOp, Datatype};

use element::{Element, Family, combine, with_element};

/// Whether calls of that class accept the operation on that datatype.
pub fn supports(class: AtomicClass, datatype: Datatype, op: AtomicOp) -> bool {
    use AtomicClass::{Base, Compare, Fetch};
    use AtomicOp as Op;

    let Some(family) = with_element!(datatype, |T| T::FAMILY) else { return false };
    match (class, op) {
        (Fetch, Op::READ) | (Compare, Op::CSWAP | Op::CSWAP_NE) => true,
        (Base | Fetch, Op::SUM | Op::DIFF | Op::PROD | Op::WRITE) => true,
        (Base | Fetch, Op::LOR | Op::LAND | Op::LXOR) => true,
        (Base | Fetch, Op::MIN | Op::MAX)
        | (Compare, Op::CSWAP_LE | Op::CSWAP_LT | Op::CSWAP_GE | Op::CSWAP_GT) => {
            family != Family::Complex
        }
        (Base | Fetch, Op::BOR | Op::BAND | Op::BXOR) | (Compare, Op::MSWAP) => {
            family == Family::Integer
        }
        _ => false,
    }
}

/// Applies the operation to each whole element in the `len` bytes at `target`.
///
/// `operand`, `compare` and `old` are each `len` bytes at any alignment, or empty when unused.
/// An element of up to 16 bytes that is aligned to its size is updated by the processor, and so
/// atomically between processes too. Any other is updated under a lock of this process.
/// A pair that no class [`supports`] changes nothing.
///
/// # Safety
/// `target` must be readable for `len` bytes, and writable unless the operation is `READ`. It must
/// not overlap the slices. Concurrent accesses must be atomic ones to the same elements.
pub unsafe fn apply(
    datatype: Datatype,
    op: AtomicOp,
    target: *mut u8,
    len: usize,
    operand: &[u8],
    compare: &[u8],
    old: &mut [u8],
) {
    // SAFETY: the caller's promise is passed on.
    with_element!(datatype, |T| unsafe { apply_as::<T>(op, target, len, operand, compare, old) });
}

unsafe fn apply_as<T: Element>(
    op: AtomicOp,
    target: *mut u8,
    len: usize,
    operand: &[u8],
    compare: &[u8],
    old: &mut [u8],
) {
    for index in 0..len / T::SIZE {
        let at = index * T::SIZE..(index + 1) * T::SIZE;
        let operand = operand.get(at.clone()).map_or(T::ZERO, T::load);
        let compare = compare.get(at.clone()).map_or(T::ZERO, T::load);
        #[cfg(target_arch = "aarch64")]
        if let (AtomicOp::READ, 16) = (op, T::SIZE)
            // SAFETY: the element lies within the caller's `len` bytes.
            && let Some(bytes) = unsafe { read_only::load(target.add(at.start)) }
        {
            old.get_mut(at).into_iter().for_each(|slot| slot.copy_from_slice(&bytes));
            continue;
        }
        // SAFETY: the element lies within the caller's `len` bytes.
        let before = unsafe {
            cell::update(target.add(at.start), |value| combine(op, value, operand, compare))
        };
        if let Some(slot) = old.get_mut(at) {
            before.store(slot);
        }
    }
}

/// Combines each element of `operand` into the same element of `accumulator`, not atomically.
///
/// A pair that `AtomicClass::Base` does not support changes nothing.
pub fn reduce(datatype: Datatype, op: AtomicOp, accumulator: &mut [u8], operand: &[u8]) {
    if supports(AtomicClass::Base, datatype, op) {
        with_element!(datatype, |T| reduce_as::<T>(op, accumulator, operand));
    }
}

fn reduce_as<T: Element>(op: AtomicOp, accumulator: &mut [u8], operand: &[u8]) {
    #[inline(always)]
    fn each<T: Element>(op: AtomicOp, accumulator: &mut [u8], operand: &[u8]) {
        for (slot, operand) in
            accumulator.chunks_exact_mut(T::SIZE).zip(operand.chunks_exact(T::SIZE))
        {
            let value = T::load(slot);
            combine(op, value, T::load(operand), T::ZERO).unwrap_or(value).store(slot);
        }
    }
    // With the operation a constant, the common reductions become vector loops.
    match op {
        AtomicOp::SUM => each::<T>(AtomicOp::SUM, accumulator, operand),
        AtomicOp::MIN => each::<T>(AtomicOp::MIN, accumulator, operand),
        AtomicOp::MAX => each::<T>(AtomicOp::MAX, accumulator, operand),
        _ => each::<T>(op, accumulator, operand),
    }
}
