//! rdma-core's structures and constants, under their C names. Its manual pages say what they mean.
//!
//! A structure that the library allocates is declared only as far as we read it. `tests/rdma`
//! checks each declaration against bindings generated from the installed headers.

#![allow(missing_docs, non_camel_case_types)]

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

macro_rules! constants {
    ($type:ty: $($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: $type = $value;)*
    };
}

mod cm;
mod device;
mod efa;
mod mlx5;
mod queue;

pub use cm::*;
pub use device::*;
pub use efa::*;
pub use mlx5::*;
pub use queue::*;

/// A pointer that we never follow.
pub type Unused = *mut std::ffi::c_void;
