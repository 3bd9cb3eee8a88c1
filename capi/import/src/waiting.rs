//! What queues and counters share: the choice of a wait object, and its descriptor.

use std::os::fd::{BorrowedFd, RawFd};

use weft_abi::FI_GETWAIT;
use weft_api::{Errno, Result, WaitObject};

use crate::object::Object;

/// A queue or a counter.
pub struct Waiting<T> {
    pub object: Object<T>,
    descriptor: Option<RawFd>,
}

impl<T> Waiting<T> {
    /// Left to itself a provider may choose a kind that our traits cannot show, so a descriptor
    /// is tried first.
    pub fn open(wait: WaitObject, open: impl Fn(WaitObject) -> Result<Object<T>>) -> Result<Self> {
        let with_descriptor = || {
            let (object, mut descriptor) = (open(WaitObject::FD)?, -1);
            // SAFETY: this kind of wait object is an int.
            unsafe { object.control::<RawFd>(FI_GETWAIT, &mut descriptor) }?;
            Ok(Self { object, descriptor: Some(descriptor).filter(|&it| it >= 0) })
        };
        let without = || Ok(Self { object: open(wait)?, descriptor: None });
        match wait {
            WaitObject::FD => with_descriptor(),
            WaitObject::UNSPEC => with_descriptor().or_else(|_| without()),
            _ => without(),
        }
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let none = || Errno::ENOSYS.because("the object has no descriptor to wait on");
        // SAFETY: the provider keeps the descriptor open as long as the object.
        self.descriptor.map(|it| unsafe { BorrowedFd::borrow_raw(it) }).ok_or_else(none)
    }
}
