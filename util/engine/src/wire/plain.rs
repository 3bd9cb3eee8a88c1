//! The commonest heads, written and read without the cost of a [`Head`](super::Head).

use super::{
    COUNT_SHIFT, Envelope, HAS_DATA, Header, MARK, MESSAGE, READ, REPLY, WORD, WRITE, Words,
};

impl Envelope {
    /// The head of a plain message and its size.
    #[inline(always)]
    pub fn plain_head(&self) -> ([[u8; WORD]; 3], usize) {
        let words = [self.header(MESSAGE, false).0, self.tag, self.data.unwrap_or(0)];
        (words.map(u64::to_le_bytes), if self.data.is_some() { 3 * WORD } else { 2 * WORD })
    }

    /// The reverse, if the bytes start with such a head; with what follows it.
    #[inline(always)]
    pub fn split_plain(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let header = Header::read(bytes).filter(|header| header.is_plain_message())?;
        let (head, rest) =
            bytes.split_at_checked(if header.has(HAS_DATA) { 3 * WORD } else { 2 * WORD })?;
        Some((Self::decode(header, &mut Words(&head[WORD..])), rest))
    }
}

/// A read or write of one segment of the first context, with no immediate data.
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
    [Header::new(REPLY, MARK, 0, len).0, 0].map(u64::to_le_bytes)
}
