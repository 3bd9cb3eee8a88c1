//! The bytes of one link that the peer has yet to acknowledge.
//!
//! Every packet is sent with `FI_TRANSMIT_COMPLETE`, so its completion is the peer's word.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

#[derive(Default)]
pub struct Unconfirmed {
    /// Each packet's length, and its slot until it has arrived. None is delivered before all
    /// earlier ones, so it stays here as long as they do.
    packets: VecDeque<(usize, Option<usize>)>,
    len: usize,
}

impl Unconfirmed {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, slot: usize, len: usize) {
        self.packets.push_back((len, Some(slot)));
        self.len += len;
    }

    /// The send from a slot has ended. Returns whether that confirms any bytes.
    pub fn finish(&mut self, slot: usize, has_arrived: bool) -> bool {
        let before = self.len;
        match self.packets.iter().position(|&(_, other)| other == Some(slot)) {
            Some(place) if has_arrived => self.packets[place].1 = None,
            // It stays for good, and must not be taken for the next packet in its slot.
            Some(place) => self.packets[place].1 = Some(usize::MAX),
            None => {}
        }
        while let Some(&(len, None)) = self.packets.front() {
            self.packets.pop_front();
            self.len -= len;
        }
        self.len < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_confirmed_beyond_a_packet_that_is_under_way_or_lost() {
        let mut bytes = Unconfirmed::default();
        (0..4).for_each(|slot| bytes.push(slot, 10));
        let figures = [(1, true), (0, true), (2, false), (3, true), (2, true)]
            .map(|(slot, has_arrived)| (bytes.finish(slot, has_arrived), bytes.len()));
        assert_eq!(figures, [(false, 40), (true, 20), (false, 20), (false, 20), (false, 20)]);
    }
}
