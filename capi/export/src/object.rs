//! What every C object has: its `fid` at the start, and the rule that it outlives its users.

use std::cell::UnsafeCell;
use std::ops::Deref;

use crate::directory::Registration;
use crate::prelude::*;
use crate::users::{User, Users};

/// The state behind one class of C object.
pub trait Kind: Sized + 'static {
    /// The C structure, which starts with a `fid`.
    type Fid;

    /// What messages call it.
    const NAME: &str;

    /// A static made by [`Object::operations`], whose address identifies the class.
    fn operations() -> &'static fi_ops;

    /// `fi_*_bind`.
    ///
    /// # Safety
    /// `other` is null or an open object.
    unsafe fn bind(_this: &Object<Self>, _other: *mut fid, _flags: u64) -> Result<()> {
        lacks(&format!("nothing can be bound to a {}", Self::NAME))
    }

    /// `fi_control`.
    ///
    /// # Safety
    /// `argument` is null or what the manual gives for the command.
    unsafe fn control(_this: &Object<Self>, command: c_int, _argument: *mut c_void) -> Result<()> {
        unknown_command::<Self>(command)
    }

    /// The table that `fi_open_ops` gives for a name, if there is one.
    fn open_operations(
        _this: &Object<Self>,
        _name: &str,
        _context: Context,
    ) -> Option<*mut c_void> {
        None
    }

    /// `fi_set_ops`.
    ///
    /// # Safety
    /// `table` is null or what the manual gives for the name.
    unsafe fn set_operations(_this: &Object<Self>, name: &str, _table: *mut c_void) -> Result<()> {
        lacks(&format!("a {} takes no operations named {name:?}", Self::NAME))
    }
}

/// The items of a [`Kind`] that differ only in their names.
#[macro_export]
macro_rules! kind {
    ($type:ty, $fid:ty, $name:literal) => {
        type Fid = $fid;

        const NAME: &str = $name;

        fn operations() -> &'static weft_abi::fi_ops {
            static OPERATIONS: weft_abi::fi_ops = $crate::Object::<$type>::operations();
            &OPERATIONS
        }
    };
}

pub(crate) fn unknown_command<T: Kind>(command: c_int) -> Result<()> {
    lacks(&format!("a {} has no control command {command}", T::NAME))
}

/// The pointer to a table that C structures want. Nobody writes through it.
pub(crate) const fn pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// An open C object.
#[repr(C)]
pub struct Object<T: Kind> {
    /// The application may write its `context`.
    fid: UnsafeCell<T::Fid>,
    state: T,
    users: Users,
    /// Released after the state has gone.
    holds: Mutex<Vec<Hold>>,
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.state
    }
}

impl<T: Kind> Object<T> {
    /// The `fid` that starts an object of this kind.
    pub fn header(class: usize, context: Context) -> fid {
        fid { fclass: class, context, ops: pointer(T::operations()) }
    }

    /// Opens an object, which lives until `fi_close`.
    pub fn open<'a>(fid: T::Fid, state: T) -> &'a Self {
        Box::leak(Box::new(Self::new(fid, state)))
    }

    /// Opens an object that events can name, even while `open` still runs.
    pub(crate) fn open_named<'a>(
        context: Context,
        open: impl FnOnce(Registration) -> Result<(T::Fid, T)>,
    ) -> Result<&'a Self> {
        let place = Box::<Self>::new_uninit();
        let (fid, state) = open(Registration::new(place.as_ptr().cast_mut().cast(), context))?;
        Ok(Box::leak(Box::write(place, Self::new(fid, state))))
    }

    fn new(fid: T::Fid, state: T) -> Self {
        Self { fid: fid.into(), state, users: Users::default(), holds: Mutex::default() }
    }

    /// What the application knows it by.
    pub fn as_ptr(&self) -> *mut T::Fid {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// The object whose own table the call came through.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(fid: *const T::Fid) -> &'a Self {
        // SAFETY: only objects of this kind have its tables.
        unsafe { &*fid.cast() }
    }

    /// An object given as an argument, if it is one of this kind.
    pub(crate) unsafe fn find<'a, F>(fid: *const F) -> Option<&'a Self> {
        // SAFETY: every object starts with a `fid`, and its operations tell the kind.
        unsafe {
            let ours = std::ptr::eq(fid.cast::<fid>().as_ref()?.ops, T::operations());
            ours.then(|| Self::at(fid.cast()))
        }
    }

    /// The same, or an error that names the argument.
    pub(crate) unsafe fn argument<'a, F>(fid: *const F, name: &str) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::find(fid) }.ok_or_else(|| {
            Errno::EINVAL.because(format!("{name} is not a {} of this provider", T::NAME))
        })
    }

    pub(crate) fn context(&self) -> Context {
        // SAFETY: every object starts with a `fid`.
        unsafe { (*self.fid.get().cast::<fid>()).context }
    }

    pub(crate) fn hold(&self, user: User) -> Hold {
        self.users.add(user)
    }

    /// Keeps `other` open as long as this object is.
    pub(crate) fn using(&self, other: &Object<impl Kind>) -> &Self {
        locked(&self.holds).push(other.hold((T::NAME, Some(self.as_ptr().addr()))));
        self
    }

    pub(crate) unsafe fn close(fid: *mut fid) -> Result<()> {
        // SAFETY: the object came from `open`, and the application gives it up.
        unsafe {
            Self::at(fid.cast()).users.check_none(T::NAME)?;
            drop(Box::from_raw(fid.cast::<Self>()));
        }
        Ok(())
    }

    /// The operations that every object has.
    pub const fn operations() -> fi_ops {
        table!(fi_ops {
            close: |fid| Self::close(fid),
            bind: |fid, other, flags| T::bind(Self::at(fid.cast()), other, flags),
            control: |fid, command, argument| T::control(Self::at(fid.cast()), command, argument),
            ops_open: |fid, name, _flags, ops, context| {
                let (name, out) = (heap::text(name).unwrap_or_default(), required_mut(ops, "ops")?);
                let Some(table) = T::open_operations(Self::at(fid.cast()), &name, context) else {
                    return lacks(&format!("a {} has no operations named {name:?}", T::NAME));
                };
                *out = table;
                Ok(())
            },
            tostr: |_fid, buffer, len| {
                heap::print(T::NAME, buffer, len);
                Ok(())
            },
            ops_set: |fid, name, _flags, ops, _context| {
                T::set_operations(Self::at(fid.cast()), &heap::text(name).unwrap_or_default(), ops)
            },
        })
    }
}
