//! Reads one subflow's frames, in whatever pieces they come.

use weft_api::Result;

use super::frame::{Control, DATA, HEADER, Header};

pub enum Item<'a> {
    Data(Piece<'a>),
    /// Any but a `Seek`, which the reader follows itself.
    Control(Control),
}

/// The next bytes of a data frame. There may be none yet.
pub struct Piece<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
    pub ack: u64,
}

#[derive(Default)]
pub struct Reader {
    /// The part of a header or of a control frame's body that has come.
    partial: Vec<u8>,
    /// The header of the control frame being read.
    control: Option<Header>,
    /// The bytes still to come of the data frame being read.
    data_left: usize,
    offset: u64,
    ack: u64,
}

impl Reader {
    /// The offset and the length of the rest of the data frame being read.
    pub fn within_data(&self) -> Option<(u64, usize)> {
        (self.data_left > 0).then_some((self.offset, self.data_left))
    }

    /// Counts bytes of the data frame as read.
    pub fn skip(&mut self, len: usize) {
        self.data_left -= len;
        self.offset += len as u64;
    }

    /// Takes the next item off `input`, or else all of it.
    #[inline]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Item<'a>>> {
        while !input.is_empty() {
            if self.data_left == 0 && self.control.is_none() {
                let Some(header) = self.next_header(input) else { break };
                match Header::decode(header)? {
                    Header { kind: DATA, len, value } => {
                        (self.data_left, self.ack) = (len, self.ack.saturating_add(value.into()));
                    }
                    header => self.control = Some(header),
                }
            }
            let Some(header) = self.control else {
                let (offset, bytes) = (self.offset, take(input, self.data_left));
                self.skip(bytes.len());
                return Ok(Some(Item::Data(Piece { offset, bytes, ack: self.ack })));
            };
            self.partial.extend_from_slice(take(input, header.len - self.partial.len()));
            if self.partial.len() == header.len {
                let control = Control::decode(header, &self.partial)?;
                self.control = None;
                self.partial.clear();
                match control {
                    Control::Seek(offset) => self.offset = offset,
                    other => return Ok(Some(Item::Control(other))),
                }
            }
        }
        Ok(None)
    }

    fn next_header(&mut self, input: &mut &[u8]) -> Option<[u8; HEADER]> {
        let bytes = take(input, HEADER - self.partial.len());
        if let Some(&whole) = bytes.first_chunk() {
            return Some(whole);
        }
        self.partial.extend_from_slice(bytes);
        let header = *self.partial.first_chunk()?;
        self.partial.clear();
        Some(header)
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    input.split_off(..most.min(input.len())).unwrap_or_default()
}
