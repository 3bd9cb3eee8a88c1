//! Atomic arithmetic by the book, sharing nothing with the library's.
//!
//! Floats take only small whole values, which every format holds exactly.

use weft_api::{AtomicClass, AtomicOp, Datatype};

/// A real and an imaginary part. An integer is sign-extended or zero-extended.
pub type Number = (i128, i128);

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Integer { signed: bool },
    Float { exponent: u32, fraction: u32, leading_one: bool },
}

#[derive(Clone, Copy)]
pub struct Element {
    format: Format,
    complex: bool,
    pub size: usize,
}

impl Element {
    pub fn of(datatype: Datatype) -> Option<Self> {
        use Datatype as D;
        let float = |exponent, fraction| Format::Float { exponent, fraction, leading_one: false };
        let format = match datatype {
            D::INT8 | D::INT16 | D::INT32 | D::INT64 | D::INT128 => {
                Format::Integer { signed: true }
            }
            D::UINT8 | D::UINT16 | D::UINT32 | D::UINT64 | D::UINT128 => {
                Format::Integer { signed: false }
            }
            D::FLOAT | D::FLOAT_COMPLEX => float(8, 23),
            D::DOUBLE | D::DOUBLE_COMPLEX => float(11, 52),
            D::LONG_DOUBLE | D::LONG_DOUBLE_COMPLEX if cfg!(target_arch = "x86_64") => {
                Format::Float { exponent: 15, fraction: 64, leading_one: true }
            }
            D::LONG_DOUBLE | D::LONG_DOUBLE_COMPLEX => float(15, 112),
            D::FLOAT16 => float(5, 10),
            D::BFLOAT16 => float(8, 7),
            D::FLOAT8_E4M3 => float(4, 3),
            D::FLOAT8_E5M2 => float(5, 2),
            _ => return None,
        };
        let complex =
            matches!(datatype, D::FLOAT_COMPLEX | D::DOUBLE_COMPLEX | D::LONG_DOUBLE_COMPLEX);
        Some(Self { format, complex, size: datatype.size()? })
    }

    fn part_size(self) -> usize {
        self.size >> usize::from(self.complex)
    }

    /// Whether fi_atomic(3) gives the operation a meaning on this type.
    pub fn allows(self, class: AtomicClass, op: AtomicOp) -> bool {
        use AtomicOp as O;
        let compares = (O::CSWAP.0..=O::MSWAP.0).contains(&op.0);
        let fits_class = match op {
            O::NOOP => false,
            O::READ => class == AtomicClass::Fetch,
            _ => compares == (class == AtomicClass::Compare),
        };
        fits_class
            && match op {
                O::BOR | O::BAND | O::BXOR | O::MSWAP => {
                    matches!(self.format, Format::Integer { .. })
                }
                O::MIN | O::MAX | O::CSWAP_LE | O::CSWAP_LT | O::CSWAP_GE | O::CSWAP_GT => {
                    !self.complex
                }
                _ => true,
            }
    }

    fn wrap(self, value: i128) -> i128 {
        let spare = 128 - 8 * self.part_size();
        match self.format {
            Format::Integer { signed: true } => value << spare >> spare,
            Format::Integer { signed: false } => ((value as u128) << spare >> spare) as i128,
            Format::Float { .. } => value,
        }
    }

    /// Often a small number, so that equal values and zeros come up.
    pub fn sample(self, random: &mut fastrand::Rng) -> Number {
        let wide = matches!(self.format, Format::Integer { .. }) && random.bool();
        let mut part =
            || if wide { random.i128(..) } else { [-2, -1, 0, 1, 2, 4][random.usize(0..6)] };
        (self.wrap(part()), if self.complex { part() } else { 0 })
    }

    /// The target's new value.
    pub fn apply(self, op: AtomicOp, target: Number, operand: Number, compare: Number) -> Number {
        use AtomicOp as O;
        let unsigned = self.format == Format::Integer { signed: false };
        let order = |(value, _): Number| if unsigned { value ^ i128::MIN } else { value };
        let swap_if = |condition: bool| if condition { operand } else { target };
        let ((a, b), (c, d)) = (target, operand);
        let (ours, theirs) = (target != (0, 0), operand != (0, 0));
        let (real, imaginary) = match op {
            O::MIN => swap_if(order(operand) < order(target)),
            O::MAX => swap_if(order(operand) > order(target)),
            O::SUM => (a.wrapping_add(c), b + d),
            O::DIFF => (a.wrapping_sub(c), b - d),
            O::PROD => (a.wrapping_mul(c) - b * d, a * d + b * c),
            O::LOR => ((ours || theirs).into(), 0),
            O::LAND => ((ours && theirs).into(), 0),
            O::LXOR => ((ours != theirs).into(), 0),
            O::BOR => (a | c, 0),
            O::BAND => (a & c, 0),
            O::BXOR => (a ^ c, 0),
            O::READ => target,
            O::WRITE => operand,
            O::CSWAP => swap_if(compare == target),
            O::CSWAP_NE => swap_if(compare != target),
            O::CSWAP_LE => swap_if(order(compare) <= order(target)),
            O::CSWAP_LT => swap_if(order(compare) < order(target)),
            O::CSWAP_GE => swap_if(order(compare) >= order(target)),
            O::CSWAP_GT => swap_if(order(compare) > order(target)),
            O::MSWAP => ((c & compare.0) | (a & !compare.0), 0),
            _ => unreachable!("{op}"),
        };
        (self.wrap(real), imaginary)
    }

    fn bits(self, value: i128) -> u128 {
        let Format::Float { exponent, fraction, leading_one } = self.format else {
            return value as u128;
        };
        let Some(power) = value.unsigned_abs().checked_ilog2() else { return 0 };
        let digits = (value.unsigned_abs() << (fraction - u32::from(leading_one))) >> power;
        let biased = u128::from((1 << (exponent - 1)) - 1 + power);
        (u128::from(value < 0) << exponent | biased) << fraction | (digits & ((1 << fraction) - 1))
    }

    pub fn encode(self, numbers: &[Number]) -> Vec<u8> {
        let parts = numbers.iter().flat_map(|&(real, imaginary)| [real, imaginary]);
        let parts = parts.step_by(if self.complex { 1 } else { 2 });
        parts
            .flat_map(|part| self.bits(part).to_le_bytes().into_iter().take(self.part_size()))
            .collect()
    }

    /// The bytes without padding, and without the sign of a zero.
    pub fn normalise(self, mut bytes: Vec<u8>) -> Vec<u8> {
        let Format::Float { exponent, fraction, .. } = self.format else { return bytes };
        for part in bytes.chunks_mut(self.part_size()) {
            let (value, padding) = part.split_at_mut((1 + exponent + fraction) as usize / 8);
            padding.fill(0);
            if let [rest @ .., top @ 0x80] = value
                && rest.iter().all(|&byte| byte == 0)
            {
                *top = 0;
            }
        }
        bytes
    }
}
