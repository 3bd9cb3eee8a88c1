//! Reading a long payload straight from its sender with `process_vm_readv` (cross-memory attach).
//!
//! That is usually slower than two cores copying through the pool. But it needs no help from the
//! sender, so it serves when the sender computes or has lost its core.
//!
//! A grant names the payload and a secret word in the sender's own memory, which each read takes
//! last. If the word is right, the bytes came from that process while the payload was exposed:
//! not after it was revoked, and not from another process with the same id.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Errno, Result, Segment};
use weft_transport::Ticket;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::regions::PIECE;

/// How many payloads can be exposed at once. Further ones are streamed.
const EXPOSURE_LIMIT: usize = 1024;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    payload: u64,
    len: u64,
    proof: u64,
    secret: u64,
}

impl Grant {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok()
    }
}

#[derive(Default)]
struct Exposure {
    /// Zero while nothing is exposed.
    secret: AtomicU64,
    ticket: u32,
}

/// The sender's side.
pub struct Exposures {
    table: Box<[Exposure]>,
    last_secret: u64,
    count: usize,
}

impl Exposures {
    pub fn new() -> Result<Self> {
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let table = (0..EXPOSURE_LIMIT).map(|_| Exposure::default()).collect();
        Ok(Self { table, count: 0, last_secret: u64::from_ne_bytes(seed) >> 1 })
    }

    pub fn expose(&mut self, ticket: Ticket, payload: Segment) -> Option<Grant> {
        let exposure = &mut self.table[ticket.0 as usize % EXPOSURE_LIMIT];
        if exposure.secret.load(Relaxed) != 0 {
            return None;
        }
        self.last_secret += 1;
        self.count += 1;
        exposure.secret.store(self.last_secret, Relaxed);
        exposure.ticket = ticket.0;
        Some(Grant {
            payload: payload.base.expose_provenance() as u64,
            len: payload.len as u64,
            proof: exposure.secret.as_ptr().expose_provenance() as u64,
            secret: self.last_secret,
        })
    }

    pub fn revoke(&mut self, ticket: Ticket) {
        let exposure = &self.table[ticket.0 as usize % EXPOSURE_LIMIT];
        if exposure.ticket == ticket.0 {
            self.count -= usize::from(exposure.secret.swap(0, SeqCst) != 0);
            // The reader must see this before any change to the payload.
            fence(Release);
        }
    }

    pub fn any(&self) -> bool {
        self.count > 0
    }
}

impl Drop for Exposures {
    fn drop(&mut self) {
        self.table.iter().for_each(|exposure| exposure.secret.store(0, SeqCst));
        fence(Release);
    }
}

/// The receiver's side: what is left to read of a payload.
pub struct Fetch {
    process: libc::pid_t,
    grant: Grant,
    into: Segment,
}

impl Fetch {
    /// It is to fill `into` from the start of what an untrusted grant names.
    pub fn new(process: libc::pid_t, grant: Grant, into: Segment) -> Self {
        Self { process, grant, into }
    }

    /// The length of the next piece, which is zero at the end.
    pub fn piece(&self) -> usize {
        self.into.len.min(PIECE)
    }

    /// Gives the outcome once there is one. It reads the next piece if `may_read` is set, and
    /// clears that.
    ///
    /// # Safety
    /// Its `into` is writable.
    pub unsafe fn poll(&mut self, may_read: &mut bool) -> Option<Result<()>> {
        if self.piece() > 0
            && std::mem::take(may_read)
            // SAFETY: the caller's promise.
            && let Err(error) = unsafe { self.advance() }
        {
            return Some(Err(error));
        }
        (self.piece() == 0).then_some(Ok(()))
    }

    /// Gives the outcome now. Once its link has ended, the sender's buffer is no longer on offer.
    pub fn cut_short(&self) -> Result<()> {
        (self.piece() == 0).then_some(()).ok_or_else(|| Errno::ECANCELED.into())
    }

    /// Reads the next piece.
    ///
    /// # Safety
    /// Its `into` is writable.
    pub unsafe fn advance(&mut self) -> Result<()> {
        let (len, mut secret) = (self.piece(), 0u64);
        let Self { process, grant, into } = self;
        if grant.len < into.len as u64 || grant.secret == 0 {
            return Err(Errno::EPROTO.into());
        }
        let range = |base: usize, iov_len| libc::iovec { iov_base: base as *mut _, iov_len };
        let ours = [range(into.base as usize, len), range(&raw mut secret as usize, 8)];
        let theirs = [range(grant.payload as usize, len), range(grant.proof as usize, 8)];
        // SAFETY: our ranges are writable, and the kernel checks the peer's.
        if unsafe { libc::process_vm_readv(*process, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) } < 0
        {
            return Err(io::Error::last_os_error().into());
        }
        if secret != grant.secret {
            return Err(Errno::ECANCELED.into());
        }
        grant.payload = grant.payload.wrapping_add(len as u64);
        *into = Segment { base: into.base.wrapping_add(len), len: into.len - len };
        Ok(())
    }
}
