//! Each datatype as a Rust type, and each operation in terms of them.
#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::marker::PhantomData;

use rustc_apfloat::{Float, ieee};
use weft_api::AtomicOp;

/// Which operations make sense on a type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Integer,
    Real,
    Complex,
}

/// One element of an atomic operation.
pub trait Element: Copy + PartialOrd {
    const FAMILY: Family;
    const SIZE: usize = size_of::<Self>();
    const ZERO: Self;

    /// Reads exactly `SIZE` bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Writes exactly `SIZE` bytes.
    fn store(self, bytes: &mut [u8]);
    fn from_truth(truth: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// The result of a bitwise operation, for a type that has them.
    fn bitwise(self, _op: AtomicOp, _operand: Self, _mask: Self) -> Option<Self> {
        None
    }
}

/// The target's next value, or `None` if it stays.
#[inline]
pub fn combine<T: Element>(op: AtomicOp, target: T, operand: T, compare: T) -> Option<T> {
    let holds = |value: T| value != T::ZERO;
    let ordered = T::FAMILY != Family::Complex;
    let swap = match op {
        AtomicOp::SUM => return Some(target.plus(operand)),
        AtomicOp::DIFF => return Some(target.minus(operand)),
        AtomicOp::PROD => return Some(target.times(operand)),
        AtomicOp::LOR => return Some(T::from_truth(holds(target) || holds(operand))),
        AtomicOp::LAND => return Some(T::from_truth(holds(target) && holds(operand))),
        AtomicOp::LXOR => return Some(T::from_truth(holds(target) != holds(operand))),
        AtomicOp::WRITE => true,
        AtomicOp::MIN => operand < target,
        AtomicOp::MAX => operand > target,
        AtomicOp::CSWAP => compare == target,
        AtomicOp::CSWAP_NE => compare != target,
        AtomicOp::CSWAP_LE => ordered && compare <= target,
        AtomicOp::CSWAP_LT => compare < target,
        AtomicOp::CSWAP_GE => ordered && compare >= target,
        AtomicOp::CSWAP_GT => compare > target,
        _ => return target.bitwise(op, operand, compare),
    };
    swap.then_some(operand)
}

macro_rules! native_bytes {
    () => {
        #[inline]
        fn load(bytes: &[u8]) -> Self {
            Self::from_ne_bytes(bytes.try_into().expect("one element's bytes"))
        }

        #[inline]
        fn store(self, bytes: &mut [u8]) {
            bytes.copy_from_slice(&self.to_ne_bytes());
        }

        #[inline]
        fn from_truth(truth: bool) -> Self {
            i8::from(truth).try_into().unwrap_or(Self::ZERO)
        }
    };
}

macro_rules! arithmetic {
    ($a:ident, $b:ident: $($method:ident = $value:expr),*) => {$(
        #[inline]
        fn $method(self, $b: Self) -> Self {
            let $a = self;
            $value
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {
            const FAMILY: Family = Family::Integer;
            const ZERO: Self = 0;

            native_bytes!();
            arithmetic!(a, b:
                plus = a.wrapping_add(b), minus = a.wrapping_sub(b), times = a.wrapping_mul(b));

            #[inline]
            fn bitwise(self, op: AtomicOp, operand: Self, mask: Self) -> Option<Self> {
                match op {
                    AtomicOp::BOR => Some(self | operand),
                    AtomicOp::BAND => Some(self & operand),
                    AtomicOp::BXOR => Some(self ^ operand),
                    AtomicOp::MSWAP => Some(operand & mask | self & !mask),
                    _ => None,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty = $zero:expr),*) => {$(
        impl Element for $type {
            const FAMILY: Family = Family::Real;
            const ZERO: Self = $zero;

            native_bytes!();
            arithmetic!(a, b: plus = a + b, minus = a - b, times = a * b);
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);
floats!(f32 = 0.0, f64 = 0.0, half::f16 = half::f16::ZERO, half::bf16 = half::bf16::ZERO);

/// A float that Rust lacks. It is kept as its `Bits`, so that moving it changes none of them.
#[derive(Clone, Copy)]
pub struct Soft<F, Bits>(Bits, PhantomData<F>);

/// C's `long double`: x87's 80 bits, padded, on x86-64, and IEEE quadruple precision elsewhere.
#[cfg(target_arch = "x86_64")]
pub type LongDouble = Soft<ieee::X87DoubleExtended, u128>;
#[cfg(not(target_arch = "x86_64"))]
pub type LongDouble = Soft<ieee::Quad, u128>;
/// The Open Compute Project's E4M3, which has no infinities.
pub type E4M3 = Soft<ieee::Float8E4M3FN, u8>;
pub type E5M2 = Soft<ieee::Float8E5M2, u8>;

impl<F: Float, Bits: Element + Into<u128> + TryFrom<u128>> Soft<F, Bits> {
    fn new(value: F) -> Self {
        Self(value.to_bits().try_into().unwrap_or(Bits::ZERO), PhantomData)
    }

    fn value(self) -> F {
        F::from_bits(self.0.into() & u128::MAX >> (128 - F::BITS))
    }
}

impl<F: Float, Bits: Element + Into<u128> + TryFrom<u128>> PartialEq for Soft<F, Bits> {
    fn eq(&self, other: &Self) -> bool {
        self.value() == other.value()
    }
}

impl<F: Float, Bits: Element + Into<u128> + TryFrom<u128>> PartialOrd for Soft<F, Bits> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.value().partial_cmp(&other.value())
    }
}

impl<F: Float, Bits: Element + Into<u128> + TryFrom<u128>> Element for Soft<F, Bits> {
    const FAMILY: Family = Family::Real;
    const ZERO: Self = Self(Bits::ZERO, PhantomData);

    fn load(bytes: &[u8]) -> Self {
        Self(Bits::load(bytes), PhantomData)
    }

    fn store(self, bytes: &mut [u8]) {
        self.0.store(bytes);
    }

    fn from_truth(truth: bool) -> Self {
        Self::new(F::from_u128(truth.into()).value)
    }

    arithmetic!(a, b:
        plus = Self::new((a.value() + b.value()).value),
        minus = Self::new((a.value() - b.value()).value),
        times = Self::new((a.value() * b.value()).value));
}

/// The real part, then the imaginary one.
#[derive(Clone, Copy, PartialEq)]
pub struct Complex<T>(T, T);

impl<T: PartialEq> PartialOrd for Complex<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl<T: Element> Element for Complex<T> {
    const FAMILY: Family = Family::Complex;
    const ZERO: Self = Self(T::ZERO, T::ZERO);

    fn load(bytes: &[u8]) -> Self {
        let (real, imaginary) = bytes.split_at(T::SIZE);
        Self(T::load(real), T::load(imaginary))
    }

    fn store(self, bytes: &mut [u8]) {
        let (real, imaginary) = bytes.split_at_mut(T::SIZE);
        self.0.store(real);
        self.1.store(imaginary);
    }

    fn from_truth(truth: bool) -> Self {
        Self(T::from_truth(truth), T::ZERO)
    }

    arithmetic!(a, b:
        plus = Self(a.0.plus(b.0), a.1.plus(b.1)),
        minus = Self(a.0.minus(b.0), a.1.minus(b.1)),
        times = Self(a.0.times(b.0).minus(a.1.times(b.1)), a.0.times(b.1).plus(a.1.times(b.0))));
}

/// Evaluates the body with `T` as the datatype's element; `None` if it has none.
macro_rules! with_element {
    ($datatype:expr, |$T:ident| $body:expr) => {
        with_element!($datatype, $T, $body;
            INT8: i8, UINT8: u8, INT16: i16, UINT16: u16, INT32: i32, UINT32: u32,
            INT64: i64, UINT64: u64, INT128: i128, UINT128: u128, FLOAT: f32, DOUBLE: f64,
            FLOAT16: half::f16, BFLOAT16: half::bf16,
            FLOAT8_E4M3: element::E4M3, FLOAT8_E5M2: element::E5M2,
            LONG_DOUBLE: element::LongDouble,
            FLOAT_COMPLEX: element::Complex<f32>, DOUBLE_COMPLEX: element::Complex<f64>,
            LONG_DOUBLE_COMPLEX: element::Complex<element::LongDouble>)
    };
    ($datatype:expr, $T:ident, $body:expr; $($name:ident: $type:ty),*) => {
        match $datatype {
            $(Datatype::$name => {
                type $T = $type;
                Some($body)
            })*
            _ => None,
        }
    };
}
pub(crate) use with_element;
