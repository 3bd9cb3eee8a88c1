//! The body of a write, which a rail must be given in the form in which it came.

use weft_transport::{LinkId, SharedBytes, Transport, Written};

/// A slice, or [`SharedBytes`]. A rail may need an extra copy for the latter.
pub trait Body: Copy {
    fn len(self) -> usize;

    /// Its first `len` bytes, or all, and the rest.
    fn split(self, len: usize) -> (Self, Self);

    fn append_to(self, bytes: &mut Vec<u8>);

    fn write(self, rail: &mut dyn Transport, link: LinkId, head: &[u8], more: bool) -> Written;
}

impl Body for &[u8] {
    fn len(self) -> usize {
        <[u8]>::len(self)
    }

    fn split(self, len: usize) -> (Self, Self) {
        self.split_at(len.min(self.len()))
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(self);
    }

    fn write(self, rail: &mut dyn Transport, link: LinkId, head: &[u8], more: bool) -> Written {
        rail.write(link, head, self, more)
    }
}

impl Body for SharedBytes<'_> {
    fn len(self) -> usize {
        SharedBytes::len(self)
    }

    fn split(self, len: usize) -> (Self, Self) {
        (self.take(len), self.skip(len))
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        SharedBytes::append_to(self, bytes);
    }

    fn write(self, rail: &mut dyn Transport, link: LinkId, head: &[u8], more: bool) -> Written {
        rail.write_shared(link, head, self, more)
    }
}
