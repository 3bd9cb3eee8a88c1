//! Writes one subflow's frames, and knows which of them its rail has confirmed.

use std::collections::VecDeque;

use weft_transport::{LinkId, Transport, Written};

use super::body::Body;
use super::frame::{Control, DATA, HEADER, Header, SEEK};

/// A head up to this long is copied behind the frame's header.
pub const HEAD_LIMIT: usize = 120;
const SEEK_LEN: usize = HEADER + size_of::<u64>();

/// Bytes of the link for one data frame, and the ack to go with them.
#[derive(Clone, Copy)]
pub struct Data<'a, B> {
    pub offset: u64,
    pub ack: u64,
    pub head: &'a [u8],
    pub body: B,
}

/// A data frame that may be unconfirmed.
struct Mark {
    offset: u64,
    len: u64,
    /// Where it ends among all the bytes of the subflow.
    position: u64,
}

#[derive(Default)]
pub struct Writer {
    /// Control frames, and the rest of a frame that the rail took only part of.
    backlog: Vec<u8>,
    /// How much of the backlog has left.
    sent: usize,
    /// How many bytes the rail has taken.
    taken: u64,
    /// How many of them it has confirmed, if it makes confirmations.
    confirmed: Option<u64>,
    /// In the order of their offsets.
    marks: VecDeque<Mark>,
    /// Where the last data frame ended.
    offset: u64,
    /// What the values of the data frames add up to.
    ack: u64,
}

impl Writer {
    /// Where the last data frame ended.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn queue(&mut self, control: &Control) {
        control.encode(&mut self.backlog);
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Offers the backlog to the rail.
    #[inline]
    pub fn send_backlog(&mut self, rail: &mut dyn Transport, link: LinkId) -> Written {
        if self.backlog.is_empty() {
            return Written::default();
        }
        let written = rail.write(link, &[], &self.backlog[self.sent..], false);
        self.sent += written.taken;
        self.taken += written.taken as u64;
        if self.sent >= self.backlog.len() {
            self.backlog.clear();
            self.sent = 0;
        }
        written
    }

    /// Writes a frame, unless a backlog stays. If the rail takes any of it, all of it counts as
    /// taken, and the rest becomes the backlog.
    #[inline]
    pub fn write(
        &mut self,
        (rail, link): (&mut dyn Transport, LinkId),
        Data { offset, ack, head, body }: Data<'_, impl Body>,
        more: bool,
    ) -> Written {
        let held = self.send_backlog(rail, link).held;
        if self.has_backlog() {
            return Written { taken: 0, held: true };
        }
        let len = head.len() + body.len();
        let value = u32::try_from(ack - self.ack).unwrap_or(u32::MAX);
        let mut room = [0; SEEK_LEN + HEADER + HEAD_LIMIT];
        room[..HEADER].copy_from_slice(&Header { kind: SEEK, len: 8, value: 0 }.encode());
        room[HEADER..SEEK_LEN].copy_from_slice(&offset.to_le_bytes());
        room[SEEK_LEN..][..HEADER].copy_from_slice(&Header { kind: DATA, len, value }.encode());
        room[SEEK_LEN + HEADER..][..head.len()].copy_from_slice(head);
        let first = if offset == self.offset { SEEK_LEN } else { 0 };
        let start = &room[first..SEEK_LEN + HEADER + head.len()];

        let (written, whole) = (body.write(rail, link, start, more), start.len() + body.len());
        let held = held | written.held;
        if written.taken == 0 {
            return Written { taken: 0, held };
        }
        let is_cut = written.taken < whole;
        if is_cut {
            self.backlog.extend_from_slice(&start[written.taken.min(start.len())..]);
            body.split(written.taken.saturating_sub(start.len())).1.append_to(&mut self.backlog);
        }
        if is_cut || self.confirmed.is_some() {
            let position = self.taken + whole as u64;
            self.marks.push_back(Mark { offset, len: len as u64, position });
        }
        self.taken += written.taken.min(whole) as u64;
        self.offset = offset + len as u64;
        self.ack += u64::from(value);
        Written { taken: len, held: held || is_cut }
    }

    /// The rail says that the last `len` bytes that it took are unconfirmed.
    pub fn set_unconfirmed(&mut self, len: usize) {
        self.confirmed = Some(self.taken.saturating_sub(len as u64));
    }

    /// The offset of the first frame that is neither confirmed nor below `acked`.
    pub fn first_unconfirmed(&mut self, acked: u64) -> Option<u64> {
        let confirmed = self.confirmed.unwrap_or(self.taken);
        let is_safe = |it: &mut Mark| it.position <= confirmed || it.offset + it.len <= acked;
        while self.marks.pop_front_if(is_safe).is_some() {}
        self.marks.front().map(|mark| mark.offset)
    }

    /// All that is unacknowledged will be written again.
    pub fn forget_frames(&mut self) {
        self.marks.clear();
    }

    /// Gives spare memory back.
    pub fn shrink(&mut self) {
        self.backlog.shrink_to_fit();
        self.marks.shrink_to_fit();
    }
}
