//! What arrives on one link: where the stream stands, and the credits that its messages cost.

use super::OwedCredits;
use crate::memory::take;
use crate::wire::{HEAD_LIMIT, Head, Header, Violation};

#[derive(Default)]
pub struct Receiver {
    position: Position,
    pub credits: OwedCredits,
    /// Receives that wait for the payload of a long message.
    long_receives: usize,
}

/// Where in a frame the next byte belongs.
#[derive(Default)]
enum Position {
    #[default]
    BetweenFrames,
    /// The start of a head whose rest has not arrived.
    InHead(Head),
    /// The payload that has this number among the endpoint's arrivals.
    InPayload(u32),
}

impl Receiver {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        matches!(self.position, Position::BetweenFrames)
    }

    /// The number of the payload that is arriving.
    #[inline(always)]
    pub fn payload(&self) -> Option<u32> {
        if let Position::InPayload(arrival) = self.position { Some(arrival) } else { None }
    }

    #[inline]
    pub fn start_payload(&mut self, arrival: u32) {
        assert!(self.is_between_frames(), "a payload follows a whole head");
        self.position = Position::InPayload(arrival);
    }

    #[inline]
    pub fn end_payload(&mut self) -> Option<u32> {
        self.payload().inspect(|_| self.position = Position::BetweenFrames)
    }

    /// Collects a head that arrives in pieces, and gives it once it is whole.
    #[cold]
    pub fn collect_head(&mut self, bytes: &mut &[u8]) -> Result<Option<Head>, Violation> {
        let mut head = match std::mem::take(&mut self.position) {
            Position::BetweenFrames => Head::from_bytes(&[]),
            Position::InHead(head) => head,
            Position::InPayload(_) => panic!("a head follows a whole payload"),
        };
        loop {
            let header = Header::read(&head);
            let size = header.map_or(Ok(Header::SIZE), Header::head_size)?;
            debug_assert!(size <= HEAD_LIMIT);
            if header.is_some() && head.len() == size {
                return Ok(Some(head));
            }
            if bytes.is_empty() {
                self.position = Position::InHead(head);
                return Ok(None);
            }
            head.extend(take(bytes, size - head.len()));
        }
    }

    pub fn has_long_receives(&self) -> bool {
        self.long_receives > 0
    }

    pub fn note_long_receive(&mut self) {
        self.long_receives += 1;
    }

    pub fn note_long_receive_ended(&mut self) {
        self.long_receives = self.long_receives.checked_sub(1).expect("a long receive was noted");
    }
}
