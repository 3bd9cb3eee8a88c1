//! The commonest heads, written and read without the cost of a [`Head`](crate::wire::Head).

use weft_api::Flags;
use weft_transport::Cell;

use crate::wire::{
    COUNT_SHIFT, Envelope, HAS_DATA, Header, MESSAGE, READ, REPLY, TAGGED, WORD, WRITE, Words, flag,
};

/// The header of a plain message, without its length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HeaderBits(u32);

impl HeaderBits {
    const BITS: u32 = 24;

    /// That of a tagged message for the application's context.
    #[inline(always)]
    pub fn tagged(has_data: bool) -> Self {
        Self(Header::new(MESSAGE, TAGGED | flag(HAS_DATA, has_data), 0, 0).0 as u32)
    }

    /// Whether the bytes have immediate data, if they start with a message.
    #[inline(always)]
    pub fn has_cq_data(bytes: &[u8]) -> bool {
        Header::read(bytes).is_some_and(|header| header.has(HAS_DATA))
    }

    /// That of the message that a cell may start with.
    #[inline(always)]
    pub fn of_cell(cell: &Cell) -> Option<Self> {
        let header = Header::read(&cell.room).filter(Header::is_unacknowledged_message)?;
        Some(Self(header.0 as u32 % (1 << Self::BITS)))
    }

    #[inline(always)]
    pub fn of_envelope(envelope: &Envelope) -> Self {
        Self(Envelope { len: 0, ..*envelope }.header(MESSAGE, false).0 as u32)
    }

    #[inline(always)]
    fn header(self) -> Header {
        Header(self.0.into())
    }

    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        self.header().has(TAGGED)
    }

    #[inline(always)]
    pub fn has_data(self) -> bool {
        self.header().has(HAS_DATA)
    }

    #[inline(always)]
    pub fn context(self) -> usize {
        self.header().context().into()
    }

    #[inline(always)]
    pub fn completion_flags(self) -> Flags {
        let kind = if self.is_tagged() { Flags::TAGGED } else { Flags::MSG };
        Flags::RECV | kind | if self.has_data() { Flags::REMOTE_CQ_DATA } else { Flags::empty() }
    }

    /// The tag, data and payload in bytes that are one whole message with these bits, and no more.
    /// With a payload `apart`, they are only its head.
    #[inline(always)]
    pub fn split<'a, const DATA: bool>(
        self,
        bytes: &'a [u8],
        apart: Option<&'a [u8]>,
    ) -> Option<(u64, u64, &'a [u8])> {
        let (head, rest) = bytes.split_at_checked(if DATA { 3 * WORD } else { 2 * WORD })?;
        let payload = apart.map_or(Some(rest), |payload| rest.is_empty().then_some(payload))?;
        let mut words = Words(head);
        if words.next() != self.header().0 | (payload.len() as u64) << Self::BITS {
            return None;
        }
        Some((words.next(), words.next(), payload))
    }

    /// The same for a cell.
    #[inline(always)]
    pub fn open<const DATA: bool>(self, cell: &Cell) -> Option<(u64, u64, &[u8])> {
        self.split::<DATA>(cell.room.get(..cell.stated_len())?, None)
    }
}

/// The head of a message that asks for no acknowledgement.
pub struct PlainHead {
    words: [[u8; WORD]; 3],
    size: usize,
}

impl PlainHead {
    #[inline(always)]
    pub fn new(envelope: &Envelope) -> Self {
        let words = [envelope.header(MESSAGE, false).0, envelope.tag, envelope.data.unwrap_or(0)];
        let size = if envelope.data.is_some() { 3 * WORD } else { 2 * WORD };
        Self { words: words.map(u64::to_le_bytes), size }
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.words.as_flattened()[..self.size]
    }
}

/// The envelope in a [`PlainHead`] that the bytes start with, and what follows that.
#[inline(always)]
pub fn split_message(bytes: &[u8]) -> Option<(Envelope, &[u8])> {
    let header = Header::read(bytes).filter(Header::is_unacknowledged_message)?;
    let (head, rest) =
        bytes.split_at_checked(if header.has(HAS_DATA) { 3 * WORD } else { 2 * WORD })?;
    Some((Envelope::decode(header, &mut Words(&head[WORD..])), rest))
}

/// A read or write of one segment, with no immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlainAccess {
    pub writes: bool,
    pub key: u64,
    pub address: u64,
    pub len: usize,
}

impl PlainAccess {
    #[inline(always)]
    fn header(writes: bool, len: usize) -> u64 {
        Header::new(if writes { WRITE } else { READ }, 1 << COUNT_SHIFT, 0, len).0
    }

    #[inline(always)]
    pub fn head(self) -> [[u8; WORD]; 3] {
        [Self::header(self.writes, self.len), self.key, self.address].map(u64::to_le_bytes)
    }

    /// The reverse, if the bytes start with such a head; with what follows it.
    #[inline(always)]
    pub fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = bytes.split_at_checked(3 * WORD)?;
        let mut words = Words(head);
        let header = Header(words.next());
        let (writes, len) = (header.kind() == WRITE, header.len());
        (header.0 == Self::header(writes, len))
            .then(|| (Self { writes, len, key: words.next(), address: words.next() }, rest))
    }
}

/// The head of a reply that is the last word on its request.
#[inline(always)]
pub fn result_head(len: usize) -> [[u8; WORD]; 2] {
    [Header::new(REPLY, 0, 0, len).0, 0].map(u64::to_le_bytes)
}

/// The whole result in such a reply that the bytes start with, and what follows that.
#[inline(always)]
pub fn split_result(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let header = Header::read(bytes).filter(|header| header.kind() == REPLY)?;
    bytes.get(2 * WORD..)?.split_at_checked(header.len())
}

#[cfg(test)]
mod tests {
    use weft_api::RemoteSegment;

    use super::*;
    use crate::limits::SEGMENTS;
    use crate::wire::{Frame, Remote};

    #[test]
    fn a_plain_message_has_the_general_head() {
        for (tagged, data) in [(true, None), (true, Some(6)), (false, None), (false, Some(6))] {
            let envelope = Envelope { tagged, context: 2, len: 0x0304, tag: 5, data };
            let head = Frame::Message { envelope, ack: false }.encode();
            assert_eq!(PlainHead::new(&envelope).bytes(), &*head);
            assert_eq!(split_message(&head), Some((envelope, &[][..])));
            assert_eq!(split_message(&Frame::Message { envelope, ack: true }.encode()), None);
        }
    }

    #[test]
    fn a_plain_access_and_its_result_have_the_general_heads() {
        let mut segments = [RemoteSegment::default(); SEGMENTS];
        segments[0] = RemoteSegment { key: 7, address: 9, len: 300 };
        let remote = Remote { len: 300, data: None, segments, count: 1 };
        for (writes, frame) in [(true, Frame::Write(remote)), (false, Frame::Read(remote))] {
            let access = PlainAccess { writes, key: 7, address: 9, len: 300 };
            assert_eq!(access.head().as_flattened(), &*frame.encode());
            assert_eq!(PlainAccess::split(&frame.encode()), Some((access, &[][..])));
        }
        let with_data = Frame::Write(Remote { data: Some(1), ..remote }).encode();
        assert_eq!(PlainAccess::split(&with_data), None);
        assert_eq!(result_head(5).as_flattened(), &*Frame::Reply { len: 5 }.encode());
    }
}
