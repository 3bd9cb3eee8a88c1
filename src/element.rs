//! The numbers that atomic and collective operations work on.

use weft_api::Datatype;

/// A number that atomic and collective operations work on: any fixed-size integer or float.
pub trait Element: sealed::Element {}

mod sealed {
    /// `DATATYPE` has the size of `Self`, which the buffers given to providers rely on.
    pub trait Element: Copy + Default {
        const DATATYPE: super::Datatype;

        fn store(self, bytes: &mut [u8]);

        fn load(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty => $datatype:ident),*) => {$(
        impl Element for $type {}

        impl sealed::Element for $type {
            const DATATYPE: Datatype = Datatype::$datatype;

            #[inline]
            fn store(self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_ne_bytes());
            }

            #[inline]
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(*bytes.first_chunk().expect("room for one element"))
            }
        }

        const _: () = assert!(Datatype::$datatype.size().unwrap() == size_of::<$type>());
    )*};
}

elements! {
    i8 => INT8, u8 => UINT8, i16 => INT16, u16 => UINT16, i32 => INT32, u32 => UINT32,
    i64 => INT64, u64 => UINT64, i128 => INT128, u128 => UINT128, f32 => FLOAT, f64 => DOUBLE
}

/// The alignment that suits every element.
pub(crate) const ALIGNMENT: usize = 16;

/// The offset of the first aligned byte.
pub(crate) fn aligned(bytes: &[u8]) -> usize {
    bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT
}
