//! What completion and event queues share: the data and the text of the last error entry.

use std::ffi::CString;

use weft_api::{Error, Version};

use crate::prelude::*;

/// What the application may point to until it reads the next error entry.
#[derive(Default)]
pub(crate) struct LastError {
    provider_errno: c_int,
    text: String,
    data: Vec<u8>,
    printed: CString,
}

impl LastError {
    /// Fills an entry's `err_data`, and its `err_data_size` if the API version has one.
    pub unsafe fn record(
        &mut self,
        (error, provider_errno, data): (&Error, c_int, Vec<u8>),
        version: Version,
        (err_data, err_data_size): (*mut *mut c_void, *mut usize),
    ) {
        (self.provider_errno, self.text, self.data) = (provider_errno, error.to_string(), data);
        let sized = version >= Version::new(1, 5);
        // SAFETY: both point into the entry, and a size says that `err_data` has that much room.
        unsafe {
            let mut len = self.data.len();
            if sized && *err_data_size > 0 && !(*err_data).is_null() {
                len = len.min(*err_data_size);
                std::ptr::copy(self.data.as_ptr(), (*err_data).cast(), len);
            } else if len == 0 {
                *err_data = std::ptr::null_mut();
            } else {
                *err_data = self.data.as_mut_ptr().cast();
            }
            if sized {
                *err_data_size = len;
            }
        }
    }

    /// `fi_cq_strerror`: the cause of the last entry if this is its code, else the code's meaning.
    pub unsafe fn describe(
        &mut self,
        code: c_int,
        buffer: *mut c_char,
        len: usize,
    ) -> *const c_char {
        let text = match code {
            0 => "No error".to_owned(),
            _ if code == self.provider_errno => self.text.clone(),
            _ => Errno::from_raw(code).to_string(),
        };
        if buffer.is_null() || len == 0 {
            self.printed = CString::new(text.replace('\0', " ")).unwrap_or_default();
            return self.printed.as_ptr();
        }
        // SAFETY: the caller's promise.
        unsafe { heap::print(&text, buffer, len) };
        buffer
    }
}
