//! Every pair of operation and datatype against the formulas of `fi_atomic(3)`.

use weft_api::{AtomicClass, AtomicOp as Op, Datatype as Type};
use weft_atomics::{apply, reduce, supports};

const CLASSES: [AtomicClass; 3] = [AtomicClass::Base, AtomicClass::Fetch, AtomicClass::Compare];

/// A float with a whole value, from its exponent and fraction widths.
fn float(value: i64, exponent_bits: u32, fraction_bits: u32, explicit_one: bool) -> u128 {
    let magnitude = u128::from(value.unsigned_abs());
    let Some(power) = magnitude.checked_ilog2() else { return 0 };
    let significand = (magnitude << fraction_bits) >> power;
    assert_eq!(significand << power, magnitude << fraction_bits, "{value} is not exact");
    let width = fraction_bits + u32::from(explicit_one);
    let exponent = (1 << (exponent_bits - 1)) - 1 + u128::from(power);
    u128::from(value < 0) << (exponent_bits + width)
        | exponent << width
        | significand & ((1 << width) - 1)
}

fn part_of(datatype: Type) -> Option<Type> {
    match datatype {
        Type::FLOAT_COMPLEX => Some(Type::FLOAT),
        Type::DOUBLE_COMPLEX => Some(Type::DOUBLE),
        Type::LONG_DOUBLE_COMPLEX => Some(Type::LONG_DOUBLE),
        _ => None,
    }
}

fn encode(datatype: Type, (real, imaginary): (i64, i64)) -> Vec<u8> {
    if let Some(part) = part_of(datatype) {
        return [encode(part, (real, 0)), encode(part, (imaginary, 0))].concat();
    }
    let bits = match datatype {
        Type::FLOAT8_E4M3 => float(real, 4, 3, false),
        Type::FLOAT8_E5M2 => float(real, 5, 2, false),
        Type::FLOAT16 => float(real, 5, 10, false),
        Type::BFLOAT16 => float(real, 8, 7, false),
        Type::FLOAT => float(real, 8, 23, false),
        Type::DOUBLE => float(real, 11, 52, false),
        Type::LONG_DOUBLE if cfg!(target_arch = "x86_64") => float(real, 15, 63, true),
        Type::LONG_DOUBLE => float(real, 15, 112, false),
        _ => real as u128,
    };
    bits.to_le_bytes()[..datatype.size().unwrap()].to_vec()
}

type Value = (i64, i64);

fn reference(op: Op, target: Value, operand: Value, compare: Value) -> Value {
    let ((t, ti), (o, oi), c) = (target, operand, compare.0);
    let (a, b) = (target != (0, 0), operand != (0, 0));
    let swap_if = |condition| if condition { operand } else { target };
    match op {
        Op::MIN => swap_if(o < t),
        Op::MAX => swap_if(o > t),
        Op::SUM => (t + o, ti + oi),
        Op::DIFF => (t - o, ti - oi),
        Op::PROD => (t * o - ti * oi, t * oi + ti * o),
        Op::LOR => ((a || b).into(), 0),
        Op::LAND => ((a && b).into(), 0),
        Op::LXOR => ((a != b).into(), 0),
        Op::BOR => (t | o, 0),
        Op::BAND => (t & o, 0),
        Op::BXOR => (t ^ o, 0),
        Op::READ => target,
        Op::WRITE => operand,
        Op::CSWAP => swap_if(compare == target),
        Op::CSWAP_NE => swap_if(compare != target),
        Op::CSWAP_LE => swap_if(c <= t),
        Op::CSWAP_LT => swap_if(c < t),
        Op::CSWAP_GE => swap_if(c >= t),
        Op::CSWAP_GT => swap_if(c > t),
        Op::MSWAP => (o & c | t & !c, 0),
        _ => unreachable!(),
    }
}

/// Applies the operation to a copy of `target` placed `skew` bytes past a 32-byte boundary.
fn applied(
    pair: (Type, Op),
    skew: usize,
    target: &[u8],
    operand: &[u8],
    compare: &[u8],
) -> Vec<u8> {
    let mut memory = vec![0xEE; target.len() + 64];
    let start = memory.as_ptr().align_offset(32) + skew;
    memory[start..][..target.len()].copy_from_slice(target);
    let mut old = vec![0; target.len()];
    // SAFETY: the range lies within `memory`.
    unsafe {
        let at = memory.as_mut_ptr().add(start);
        apply(pair.0, pair.1, at, target.len(), operand, compare, &mut old);
    }
    assert_eq!(old, target, "{pair:?} fetched another value");
    let result = memory.drain(start..start + target.len()).collect();
    assert!(memory.iter().all(|&byte| byte == 0xEE), "{pair:?} wrote outside its target");
    result
}

#[test]
fn every_valid_pair_matches_the_reference() {
    let mut pairs = 0;
    for &(datatype, name) in Type::ALL {
        for &(op, _) in Op::ALL {
            if !CLASSES.iter().any(|&class| supports(class, datatype, op)) {
                continue;
            }
            pairs += 1;
            // Products avoid zero times a negative number, whose sign the reference lacks.
            let values: &[Value] = match (part_of(datatype), op) {
                (Some(_), Op::PROD) => &[(1, 2), (3, -5), (-2, 7)],
                (Some(_), _) => &[(0, 0), (0, 1), (2, 1), (2, -3)],
                _ if name.contains("UINT") => &[(0, 0), (1, 0), (6, 0), (200, 0)],
                (_, Op::PROD) => &[(-2, 0), (1, 0), (4, 0)],
                _ => &[(-2, 0), (0, 0), (1, 0), (3, 0)],
            };
            let [mut target, mut operand, mut compare, mut expected] = [const { Vec::new() }; 4];
            for index in 0..values.len().pow(3) {
                let [t, o, c] =
                    [0, 1, 2].map(|n| values[index / values.len().pow(n) % values.len()]);
                target.extend(encode(datatype, t));
                operand.extend(encode(datatype, o));
                compare.extend(encode(datatype, c));
                expected.extend(encode(datatype, reference(op, t, o, c)));
            }
            for skew in [0, 1] {
                let result = applied((datatype, op), skew, &target, &operand, &compare);
                assert_eq!(result, expected, "{op} on {datatype} at offset {skew}");
            }
            if supports(AtomicClass::Base, datatype, op) {
                reduce(datatype, op, &mut target, &operand);
                assert_eq!(target, expected, "reducing {datatype} by {op}");
            }
        }
    }
    assert_eq!(pairs, 10 * 20 + 7 * 16 + 3 * 10);
}

#[test]
fn classes_take_only_their_own_operations() {
    let classes = |datatype, op| CLASSES.map(|class| supports(class, datatype, op));
    assert_eq!(classes(Type::INT32, Op::SUM), [true, true, false]);
    assert_eq!(classes(Type::INT32, Op::READ), [false, true, false]);
    assert_eq!(classes(Type::INT32, Op::MSWAP), [false, false, true]);
    for (datatype, op) in [
        (Type::FLOAT, Op::BOR),
        (Type::DOUBLE_COMPLEX, Op::MIN),
        (Type::VOID, Op::SUM),
        (Type::INT8, Op::NOOP),
        (Type(99), Op(99)),
    ] {
        assert_eq!(classes(datatype, op), [false; 3]);
    }
}

#[test]
fn floats_keep_their_precision_and_compare_by_value() {
    let long = |value| encode(Type::LONG_DOUBLE, (value, 0));
    let sum = applied((Type::LONG_DOUBLE, Op::SUM), 0, &long(1 << 62), &long(1), &[]);
    assert_eq!(sum, long((1 << 62) + 1));

    let eight = |value| encode(Type::FLOAT8_E4M3, (value, 0));
    let tie = applied((Type::FLOAT8_E4M3, Op::SUM), 0, &eight(18), &eight(1), &[]);
    assert_eq!(tie, eight(20));

    let [zero, minus_zero, one, nan] = [0.0, -0.0, 1.0, f64::NAN].map(f64::to_ne_bytes);
    assert_eq!(applied((Type::DOUBLE, Op::CSWAP), 0, &zero, &one, &minus_zero), one);
    assert_eq!(applied((Type::DOUBLE, Op::CSWAP), 0, &nan, &one, &nan), nan);
}

#[test]
fn read_only_memory_can_be_read() {
    let mut memory = memmap2::MmapMut::map_anon(64).unwrap();
    memory.iter_mut().zip(1..).for_each(|(byte, value)| *byte = value);
    let memory = memory.make_read_only().unwrap();
    for datatype in [Type::UINT64, Type::INT128, Type::LONG_DOUBLE, Type::LONG_DOUBLE_COMPLEX] {
        let mut old = [0; 64];
        // SAFETY: the memory is readable.
        unsafe { apply(datatype, Op::READ, memory.as_ptr().cast_mut(), 64, &[], &[], &mut old) };
        assert_eq!(old, *memory);
    }
}

#[test]
fn contended_sums_lose_nothing() {
    const ROUNDS: i64 = 2000;
    for (datatype, skew) in
        [(Type::UINT64, 0), (Type::UINT64, 3), (Type::INT128, 0), (Type::LONG_DOUBLE_COMPLEX, 0)]
    {
        let one = encode(datatype, (1, 1));
        let mut memory = [0u8; 96];
        let start = memory.as_ptr().align_offset(32) + skew;
        let at = memory[start..].as_mut_ptr().expose_provenance();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..ROUNDS {
                        let at = std::ptr::with_exposed_provenance_mut(at);
                        // SAFETY: `memory` outlives the scope, and only `apply` reaches it.
                        unsafe { apply(datatype, Op::SUM, at, one.len(), &one, &[], &mut []) };
                    }
                });
            }
        });
        assert_eq!(memory[start..][..one.len()], encode(datatype, (4 * ROUNDS, 4 * ROUNDS)));
    }
}
