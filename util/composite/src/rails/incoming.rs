//! Puts one link's bytes back in order, and drops those that come twice.

use std::collections::VecDeque;
use std::ops::Range;

use weft_api::{Errno, Result, headroom};

use super::frame::WINDOW;

/// Only stripes leave gaps, so a window of them makes far fewer runs.
const RUN_LIMIT: usize = 4096;
const PAGE: usize = 64 << 10;

/// Room for the bytes from the offset `number * PAGE`. It is used again once those are delivered.
struct Page {
    number: u64,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Incoming {
    delivered: u64,
    /// The offsets of bytes that came before their turn, in order. No two runs touch.
    early: VecDeque<Range<u64>>,
    pages: Vec<Page>,
}

/// The number of an offset's page, and its place there.
fn locate(offset: u64) -> (u64, usize) {
    (offset / PAGE as u64, offset as usize % PAGE)
}

impl Incoming {
    /// How many bytes have been delivered.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Delivers what is new of these bytes and all that waited for them, or keeps them. `ENOMEM`
    /// means that they must come again.
    #[inline]
    pub fn accept(
        &mut self,
        offset: u64,
        bytes: &[u8],
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<()> {
        let Some(known) = self.delivered.checked_sub(offset) else {
            return self.keep(offset, bytes);
        };
        if known < bytes.len() as u64 {
            let new = &bytes[known as usize..];
            deliver(new);
            self.landed(new.len(), deliver);
        }
        Ok(())
    }

    /// The next bytes have reached their place. Delivers all that waited for them.
    #[inline]
    pub fn landed(&mut self, len: usize, mut deliver: impl FnMut(&[u8])) {
        self.delivered += len as u64;
        while let Some(run) = self.early.pop_front_if(|run| run.start <= self.delivered) {
            while self.delivered < run.end {
                let (number, start) = locate(self.delivered);
                let page = self.pages.iter().find(|page| page.number == number);
                let len = (PAGE - start).min((run.end - self.delivered) as usize);
                deliver(&page.expect("`keep` has filled it").bytes[start..][..len]);
                self.delivered += len as u64;
            }
        }
    }

    fn keep(&mut self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let mut run = offset..offset + bytes.len() as u64;
        if run.end > self.delivered + WINDOW || self.early.len() > RUN_LIMIT {
            return Err(Errno::EPROTO.because("the peer sent more than its window"));
        }
        if bytes.is_empty() {
            return Ok(());
        }
        while !bytes.is_empty() {
            let (number, start) = locate(run.end - bytes.len() as u64);
            let (part, rest) = bytes.split_at(bytes.len().min(PAGE - start));
            self.page(number)?[start..][..part.len()].copy_from_slice(part);
            bytes = rest;
        }
        let first = self.early.partition_point(|other| other.end < run.start);
        let after = self.early.partition_point(|other| other.start <= run.end);
        for other in self.early.drain(first..after) {
            run = run.start.min(other.start)..run.end.max(other.end);
        }
        self.early.insert(first, run);
        Ok(())
    }

    fn page(&mut self, number: u64) -> Result<&mut [u8]> {
        let (pages, oldest) = (&mut self.pages, locate(self.delivered).0);
        let own = pages.iter().position(|page| page.number == number);
        let free = || pages.iter().position(|page| page.number < oldest);
        let index = own.or_else(free).unwrap_or(pages.len());
        if index == pages.len() {
            let mut bytes = Vec::new();
            headroom::reserve(&mut bytes, PAGE)?;
            bytes.extend_from_slice(&[0; PAGE]);
            pages.push(Page { number, bytes });
        }
        pages[index].number = number;
        Ok(&mut pages[index].bytes)
    }

    /// Gives spare memory back.
    pub fn shrink(&mut self) {
        if self.early.is_empty() {
            self.discard();
        }
    }

    /// Drops what waits for its turn.
    pub fn discard(&mut self) {
        (self.early, self.pages) = Default::default();
    }
}
