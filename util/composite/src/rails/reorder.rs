//! The data frames of one subflow that came before their turn.

use std::collections::VecDeque;

use super::frame::HEADER;

#[derive(Clone, Copy)]
pub struct Frame {
    sequence: u32,
    /// How many of its bytes have come.
    pub len: usize,
    pub is_whole: bool,
}

#[derive(Default)]
pub struct ReorderQueue {
    frames: VecDeque<Frame>,
    bytes: VecDeque<u8>,
}

impl ReorderQueue {
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The credit that the headers of its frames have spent.
    pub fn header_bytes(&self) -> usize {
        HEADER * self.frames.len()
    }

    /// Keeps the next bytes of a frame.
    pub fn push(&mut self, sequence: u32, bytes: &[u8], is_last: bool) {
        self.bytes.extend(bytes);
        let begun = self.frames.pop_back_if(|frame| !frame.is_whole).map_or(0, |frame| frame.len);
        self.frames.push_back(Frame { sequence, len: begun + bytes.len(), is_whole: is_last });
    }

    /// Delivers the oldest frame if it has this number.
    pub fn pop(&mut self, sequence: u32, deliver: impl FnMut(&[u8])) -> Option<Frame> {
        let frame = self.frames.pop_front_if(|frame| frame.sequence == sequence)?;
        let (first, second) = self.bytes.as_slices();
        let first = &first[..frame.len.min(first.len())];
        let parts = [first, &second[..frame.len - first.len()]];
        parts.into_iter().filter(|part| !part.is_empty()).for_each(deliver);
        self.bytes.drain(..frame.len);
        Some(frame)
    }
}
