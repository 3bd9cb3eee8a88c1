//! Memory at a chosen place in its page. The engine pads a frame by its payload's address, so an
//! allocator's choice would change a seed's run.

use std::ops::{Deref, DerefMut, Range};

const PAGE: usize = 4096;

#[derive(Default)]
pub struct Placed {
    room: Vec<u8>,
    range: Range<usize>,
}

impl Placed {
    pub fn new(bytes: &[u8], offset_in_page: usize) -> Self {
        let mut room = vec![0; if bytes.is_empty() { 0 } else { bytes.len() + PAGE }];
        let start = offset_in_page.wrapping_sub(room.as_ptr().addr()) % PAGE;
        let range = if bytes.is_empty() { 0..0 } else { start..start + bytes.len() };
        room[range.clone()].copy_from_slice(bytes);
        Self { room, range }
    }
}

impl Deref for Placed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.room[self.range.clone()]
    }
}

impl DerefMut for Placed {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[self.range.clone()]
    }
}
