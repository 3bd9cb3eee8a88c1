//! The head of a frame, as bytes.

use weft_transport::GRANT_LIMIT;

use super::{Frame, HEAD_LIMIT, Header, PADDED_FROM, PADDING_SIZE, Violation, WORD, Words};

/// An encoded head.
#[derive(Clone, Copy)]
pub struct Head {
    bytes: [u8; HEAD_LIMIT],
    len: usize,
}

impl Default for Head {
    fn default() -> Self {
        Self { bytes: [0; HEAD_LIMIT], len: 0 }
    }
}

impl Head {
    /// A head, or the start of one, that is already encoded.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut head = Self::default();
        head.extend(bytes);
        head
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    /// Puts padding first, if a long payload would otherwise be copied to just beyond its own place
    /// in a page. The kernel copies a frame to the start of one with `rep movsb`, which on AMD
    /// processors takes twice as long when it writes less than 32 bytes ahead of where it reads.
    #[inline]
    pub fn pad_for(&mut self, address: usize, len: usize) {
        if len >= PADDED_FROM
            && (1..PADDING_SIZE).contains(&(self.len.wrapping_sub(address) % 4096))
        {
            self.bytes.copy_within(..self.len, PADDING_SIZE);
            self.bytes[..PADDING_SIZE].copy_from_slice(&Frame::Padding.encode());
            self.len += PADDING_SIZE;
        }
    }

    /// As it was before [`pad_for`](Self::pad_for).
    pub fn unpadded(&self) -> Self {
        Self::from_bytes(self.strip_prefix(&Frame::Padding.encode()[..]).unwrap_or(self))
    }

    /// The frame, if the head is whole and sound.
    pub fn decode(&self) -> Result<Frame<'_>, Violation> {
        let header = Header::read(self).ok_or("a head without its header")?;
        Frame::decode(header, Words(&self[Header::SIZE..]))
    }

    /// Adds to the start of a head what it lacks of `bytes`, and gives it once it is whole.
    pub fn complete(&mut self, bytes: &mut &[u8]) -> Result<Option<Self>, Violation> {
        loop {
            let header = Header::read(self);
            let size = header.map_or(Ok(Header::SIZE), Header::head_size)?;
            if header.is_some() && self.len == size {
                return Ok(Some(*self));
            }
            if bytes.is_empty() {
                return Ok(None);
            }
            let more;
            (more, *bytes) = bytes.split_at(bytes.len().min(size - self.len));
            self.extend(more);
        }
    }

    pub(super) fn push_grant(&mut self, grant: &[u8]) {
        self.bytes[self.len..][..grant.len()].copy_from_slice(grant);
        self.len += GRANT_LIMIT;
    }

    #[inline(always)]
    pub(super) fn push(&mut self, words: impl IntoIterator<Item = u64>) {
        for word in words {
            self.bytes[self.len..][..WORD].copy_from_slice(&word.to_le_bytes());
            self.len += WORD;
        }
    }
}

impl std::ops::Deref for Head {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
