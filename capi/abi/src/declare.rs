//! The notation for C declarations: each yields a Rust item, and a description for the headers.
//!
//! - `struct` and `union` have fields. `a: A | b: B` gives one field a second name in C.
//! - `table` is a structure of function pointers behind a `size`. A slot `as name` gets an inline
//!   function that calls it, and `as name if_present` one that first checks for the slot.
//! - `enum` is a named enumeration, `numbers` an unnamed one, and `macros` are `#define`s.

/// A field or a parameter: its name, and its Rust type as written.
pub type Named = (&'static str, &'static str);

/// One C declaration.
pub struct Item {
    /// Its documentation, line by line.
    pub doc: &'static [&'static str],
    /// Its name; for `numbers` and `macros`, the Rust type of their values.
    pub name: &'static str,
    /// What it declares.
    pub shape: Shape,
}

/// What an [`Item`] declares.
pub enum Shape {
    /// Fields, each under one or two names, and then function pointers.
    Struct(&'static [&'static [Named]], &'static [Slot]),
    /// Alternatives.
    Union(&'static [Named]),
    /// A named enumeration.
    Enum(&'static [(&'static str, i128)]),
    /// An unnamed enumeration.
    Numbers(&'static [(&'static str, i128)]),
    /// Preprocessor constants.
    Macros(&'static [(&'static str, i128)]),
}

/// A function pointer in a structure.
pub struct Slot {
    /// The field.
    pub name: &'static str,
    /// The parameters.
    pub parameters: &'static [Named],
    /// The result type; empty for none.
    pub result: &'static str,
    /// The inline function that calls it; empty for none.
    pub caller: &'static str,
    /// Whether older providers lack the slot.
    pub optional: bool,
}

macro_rules! declare {
    ($list:ident: $($(#[doc = $doc:literal])* $kind:ident $name:ident $body:tt)*) => {
        $(item! { $(#[doc = $doc])* $kind $name $body })*

        #[doc(hidden)]
        pub const $list: &[$crate::declare::Item] = &[$($crate::declare::Item {
            doc: &[$($doc),*],
            name: stringify!($name),
            shape: shape!($kind $body),
        }),*];
    };
}

macro_rules! item {
    ($(#[$doc:meta])* table $name:ident { $($slots:tt)* }) => {
        item! { $(#[$doc])* struct $name { size: usize, ; $($slots)* } }
    };
    ($(#[$doc:meta])* struct $name:ident {
        $($field:ident: $type:ty $(| $other:ident: $other_type:ty)?,)*
        $(; $($slot:ident($($parameter:ident: $kind:ty),*) $(-> $result:ty)?
            $(as $caller:ident $($optional:ident)?)?;)*)?
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
            $($(pub $slot: Option<unsafe extern "C" fn($($parameter: $kind),*) $(-> $result)?>,)*)?
        }
        $(impl $name {$(
            /// The call that reaches this slot, for messages.
            pub const $slot: &str = [$(stringify!($caller),)? concat!("fi_", stringify!($slot))][0];
        )*})?
        item!(zeroed $name);
    };
    ($(#[$doc:meta])* union $name:ident { $($field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub union $name { $(pub $field: $type,)* }
        item!(zeroed $name);
    };
    ($(#[$doc:meta])* enum $name:ident { $($constant:ident = $value:expr,)* }) => {
        $(#[$doc])*
        pub type $name = u32;
        $(pub const $constant: $name = $value;)*
    };
    ($(#[$doc:meta])* $kind:ident $type:ident { $($constant:ident = $value:expr,)* }) => {
        $(pub const $constant: $type = $value;)*
    };
    (zeroed $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

macro_rules! shape {
    (table { $($slots:tt)* }) => { shape!(struct { size: usize, ; $($slots)* }) };
    (struct {
        $($field:ident: $type:ty $(| $other:ident: $other_type:ty)?,)*
        $(; $($slot:ident($($parameter:ident: $kind:ty),*) $(-> $result:ty)?
            $(as $caller:ident $($optional:ident)?)?;)*)?
    }) => {
        $crate::declare::Shape::Struct(
            &[$(&[
                (stringify!($field), stringify!($type)),
                $((stringify!($other), stringify!($other_type)))?
            ]),*],
            &[$($($crate::declare::Slot {
                name: stringify!($slot),
                parameters: &[$((stringify!($parameter), stringify!($kind))),*],
                result: stringify!($($result)?),
                caller: stringify!($($caller)?),
                optional: !stringify!($($($optional)?)?).is_empty(),
            }),*)?],
        )
    };
    (union { $($field:ident: $type:ty,)* }) => {
        $crate::declare::Shape::Union(&[$((stringify!($field), stringify!($type))),*])
    };
    (enum $body:tt) => { $crate::declare::Shape::Enum(shape!(values $body)) };
    (numbers $body:tt) => { $crate::declare::Shape::Numbers(shape!(values $body)) };
    (macros $body:tt) => { $crate::declare::Shape::Macros(shape!(values $body)) };
    (values { $($constant:ident = $value:expr,)* }) => {
        &[$((stringify!($constant), $constant as i128)),*]
    };
}
