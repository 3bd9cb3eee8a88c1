//! Puts one link's bytes back in order, and drops those that come twice.

use std::collections::BTreeMap;

use weft_api::{Errno, Result, headroom};

use super::frame::{BODY_LIMIT, WINDOW};

/// Only stripes leave gaps, so a window of them makes far fewer runs.
const RUN_LIMIT: usize = 8192;

#[derive(Default)]
pub struct Incoming {
    delivered: u64,
    /// Runs of bytes that came before their turn, by their offsets. No two overlap.
    early: BTreeMap<u64, Vec<u8>>,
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
        if offset > self.delivered {
            return self.keep(offset, bytes);
        }
        self.deliver_rest(offset, bytes, &mut deliver);
        self.landed(0, deliver);
        Ok(())
    }

    /// The next bytes have reached their place without us. Delivers all that waited for them.
    #[inline]
    pub fn landed(&mut self, len: usize, mut deliver: impl FnMut(&[u8])) {
        self.delivered += len as u64;
        while let Some(run) = self.early.first_entry().filter(|run| *run.key() <= self.delivered) {
            let (offset, bytes) = run.remove_entry();
            self.deliver_rest(offset, &bytes, &mut deliver);
        }
    }

    #[inline]
    fn deliver_rest(&mut self, offset: u64, bytes: &[u8], deliver: &mut impl FnMut(&[u8])) {
        let known = self.delivered - offset;
        if known < bytes.len() as u64 {
            deliver(&bytes[known as usize..]);
            self.delivered = offset + bytes.len() as u64;
        }
    }

    fn keep(&mut self, start: u64, bytes: &[u8]) -> Result<()> {
        let (mut offset, end) = (start, start + bytes.len() as u64);
        if end > self.delivered + WINDOW || self.early.len() > RUN_LIMIT {
            return Err(Errno::EPROTO.because("the peer sent more than its window"));
        }
        while offset < end {
            let before = self.early.range(..=offset).next_back();
            let (run, run_end) = before.map_or((0, 0), |(&at, run)| (at, at + run.len() as u64));
            if run_end > offset {
                offset = run_end;
                continue;
            }
            let stop = self.early.range(offset..end).next().map_or(end, |(&at, _)| at);
            let new = &bytes[(offset - start) as usize..(stop - start) as usize];
            let joins = run_end == offset && stop - run <= BODY_LIMIT as u64;
            let run = if joins { run } else { offset };
            let mut kept = self.early.remove(&run).unwrap_or_default();
            let has_room = headroom::reserve(&mut kept, new.len()).is_ok();
            kept.extend_from_slice(if has_room { new } else { &[] });
            self.early.extend((!kept.is_empty()).then_some((run, kept)));
            if !has_room {
                return Err(Errno::ENOMEM.because("no memory for stripes that came early"));
            }
            offset = stop;
        }
        Ok(())
    }

    /// Nothing more will be delivered.
    pub fn discard(&mut self) {
        self.early.clear();
    }
}
