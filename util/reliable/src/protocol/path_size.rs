//! The longest datagram that a path carries, found by trying as in RFC 8899.
//!
//! Data travels only at a size that has arrived, so nothing depends on ICMP or on fragmentation.

use super::{Nanos, SECOND};

/// Fits IPv6's least MTU.
const FIRST_SIZE: usize = 1200;

/// Fits IPv4's least reassembly buffer, for a path that drops even `FIRST_SIZE`.
pub const LAST_RESORT: usize = 512;

/// Lost size probes that rule a size out.
const TRIES: u8 = 4;

/// Rounds in which only shorter packets arrived, after which the path is taken to have narrowed.
const BLACK_HOLE_ROUNDS: u8 = 6;

/// How long a size stays ruled out.
const RETRY_AFTER: Nanos = 60 * SECOND;

#[derive(Debug)]
pub struct PathSize {
    size: usize,
    /// What both endpoints can handle.
    ceiling: usize,
    /// The least size that is ruled out, and when.
    too_big: Option<(usize, Nanos)>,
    /// When the unanswered size probe left, and the serial number current then.
    probe: Option<(Nanos, u64)>,
    tries: u8,
    /// The shortest payload lost since one as long arrived, and in how many rounds.
    suspect: Option<(usize, u8)>,
}

impl PathSize {
    pub fn new(ceiling: usize) -> Self {
        let size = ceiling.min(FIRST_SIZE);
        Self { size, ceiling, too_big: None, probe: None, tries: 0, suspect: None }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn candidate(&self) -> usize {
        self.too_big.map_or(self.ceiling, |(too_big, _)| too_big.midpoint(self.size))
    }

    /// The length of a size probe to send now, if one is due.
    pub fn next_size_probe(
        &mut self,
        now: Nanos,
        serial: u64,
        echo: u64,
        timeout: Nanos,
    ) -> Option<usize> {
        if let Some((sent, before)) = self.probe {
            if echo <= before || now < sent + timeout {
                return None;
            }
            self.probe = None;
            self.tries += 1;
            if self.tries == TRIES {
                (self.too_big, self.tries) = (Some((self.candidate(), now)), 0);
            }
        }
        self.too_big.take_if(|(_, since)| now > *since + RETRY_AFTER);
        (self.candidate() > self.size).then(|| {
            self.probe = Some((now, serial));
            self.candidate()
        })
    }

    /// A size probe of that size arrived.
    pub fn size_acked(&mut self, size: usize) {
        if size > self.size && size <= self.ceiling {
            (self.size, self.probe, self.tries) = (size, None, 0);
            self.too_big.take_if(|(too_big, _)| *too_big <= size);
        }
    }

    pub fn arrived(&mut self, payload: usize) {
        self.suspect.take_if(|(suspect, _)| payload >= *suspect);
    }

    /// A round of packets began to be lost with this payload.
    pub fn lost(&mut self, payload: usize) {
        let (shortest, rounds) = self.suspect.unwrap_or((payload, 0));
        self.suspect = Some((shortest.min(payload), rounds + 1));
        if rounds + 1 == BLACK_HOLE_ROUNDS {
            let size = if self.size > FIRST_SIZE { FIRST_SIZE } else { LAST_RESORT };
            *self = Self { size: size.min(self.ceiling), ..Self::new(self.ceiling) };
        }
    }
}
