//! A peer's regions, as one link's initiator reaches them.
//!
//! The table and the slot are the peer's to write, but they only name memory of its own. Ours is
//! named by `iovec`s on this stack, and the kernel copies no more than those hold.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use weft_api::{Access, Errno, Error, Result, Segment};
use weft_transport::{Remote, Transfer};
use zerocopy::FromBytes;

use super::device::{DeviceRegions, DeviceSpan};
use super::domain::{Grant, Line, Regions};
use super::presence::Presence;
use super::process::Owner;
use super::slot::{self, Piece, Slot};
use super::table::{self, Reader};
use crate::channel::Channel;
use crate::endpoint_segment::EndpointSegment;
use crate::link::Peer;
use crate::name::Name;
use crate::segment::{self, Window};

const WORD: usize = 8;
/// The smallest page of any processor. The kernel ends a copy early only where one starts.
const PAGE: usize = 4096;
/// Up to this length the stream stores aligned words whole.
const WHOLE_WORDS: usize = 64;
/// Far less than it takes to tear down a process's memory and put another's under its id. A read
/// that ends this soon after the canary was seen has read the peer.
const STILL_THE_PEER: Duration = Duration::from_micros(25);
/// A longer read would not end in that time, and hardly notices the canary.
const LONGEST_UNGUARDED: usize = 4096;

/// An access that the peer's table allows, or what is left of one.
#[derive(Clone, Copy)]
pub struct Span {
    writes: bool,
    local: Segment,
    remote: Piece,
}

impl Span {
    pub fn writes(&self) -> bool {
        self.writes
    }

    pub fn len(&self) -> usize {
        self.local.len
    }

    pub fn shares_region_with(&self, other: &Self) -> bool {
        self.remote.region.serial == other.remote.region.serial
    }

    /// Takes at most `len` bytes off its start.
    pub fn split_off(&mut self, len: usize) -> Self {
        let (mut first, len) = (*self, len.min(self.len()));
        (first.local.len, first.remote.len) = (len, len);
        self.local = Segment { base: self.local.base.wrapping_add(len), len: self.len() - len };
        self.remote.address = self.remote.address.wrapping_add(len as u64);
        self.remote.len = self.local.len;
        first
    }

    /// Whether it is a write that could be made in part.
    pub fn could_end_midway(&self) -> bool {
        let leaves_page = |address: usize| address % PAGE + self.len() > PAGE;
        self.writes
            && (leaves_page(self.local.base.addr()) || leaves_page(self.remote.address as usize))
    }

    /// How far it starts from an aligned word of the peer's.
    fn skew(&self) -> usize {
        self.remote.address as usize % WORD
    }

    /// Whether the kernel could tear a word that the stream stores whole. It may copy eight bytes
    /// at a time from the start, aligned or not, and the rest byte by byte. On aarch64 a copy of two
    /// words or more starts with the few bytes that align its source.
    fn could_tear(&self) -> bool {
        let (skew, len) = (self.skew(), self.len());
        let is_short_word = matches!(len, 2 | 4) && skew.is_multiple_of(len);
        let covers_word = skew > 0 && (2 * WORD - skew..=WHOLE_WORDS).contains(&len);
        let follows_source = cfg!(target_arch = "aarch64")
            && !self.local.base.addr().is_multiple_of(WORD)
            && (2 * WORD..=WHOLE_WORDS).contains(&len);
        self.writes && (is_short_word || covers_word || follows_source)
    }
}

/// A copy that was not made in full.
pub struct Short {
    /// How far a write has got.
    pub copied: usize,
    pub cause: Error,
}

impl Short {
    pub fn cancelled(copied: usize) -> Self {
        Self { copied, cause: Errno::ECANCELED.into() }
    }
}

pub struct PeerRegions {
    table: Reader<Window<{ table::LEN }>>,
    slot: Slot<Line>,
    /// The peer's segment, and its number for the link.
    segment: EndpointSegment,
    link: usize,
    /// Nothing if its memory is out of reach.
    process: Option<libc::pid_t>,
    name: Name,
    owner: Owner,
    presence: Presence,
    devices: DeviceRegions,
    /// From before the last read that found the canary.
    canary_seen: Option<Instant>,
}

impl PeerRegions {
    pub fn map(
        (peer, segment, table): (&Peer, &EndpointSegment, BorrowedFd<'_>),
        slot: Slot<Line>,
        own: &Regions,
    ) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            table: Reader(segment::Segment::map_read_only(table, table::LEN)?.window(0)),
            slot,
            segment: segment.clone(),
            link: peer.doorbell_bit,
            process: Some(peer.process).filter(|&process| process != 0 && own.uses_cma()),
            name: peer.name.clone(),
            owner: own.owner(),
            presence: Presence::new(segment, own.owner().is(peer.process)),
            devices: DeviceRegions::new(peer.process),
            canary_seen: None,
        }))
    }

    pub fn is_reachable(&self) -> bool {
        self.process.is_some() && self.slot.is_open()
    }

    /// Whether the key is that of a region in host memory.
    pub fn has_key(&self, key: u64) -> bool {
        self.table.find(key).is_some_and(|(_, entry)| !entry.is_on_device())
    }

    /// Whether an access had best be copied from device to device.
    pub fn attracts_device(&mut self, key: u64, len: usize) -> bool {
        self.devices.attracts(&self.table, key, len) && self.slot.is_open()
    }

    pub fn locate_on_device(&mut self, transfer: Transfer<'_>) -> Option<DeviceSpan> {
        self.devices.locate(&self.table, transfer)
    }

    pub fn has_closed_on_device(&self, span: &DeviceSpan) -> bool {
        !self.table.lists(span.piece().region)
    }

    /// Has the device copy a piece off a span's start.
    ///
    /// # Safety
    /// Its local memory is valid for it.
    pub unsafe fn copy_on_device(&mut self, span: &mut DeviceSpan) -> Result<()> {
        let (piece, writes) = (span.piece(), span.writes());
        let thread = self.owner.thread() | if writes { slot::UNSTOPPABLE } else { 0 };
        let copy = || {
            // SAFETY: the caller's promise.
            let outcome = unsafe { span.advance() };
            // A close does not wait for a reader that is stopped, nor for ever for a writer, so the
            // memory may have been reused.
            fence(Ordering::SeqCst);
            (self.slot.is_open() && (writes || self.table.lists(piece.region))).then_some(outcome)
        };
        let peer = (&self.table, &self.segment.marks, self.link);
        self.slot.visit(peer, piece, thread, copy).flatten().ok_or(Errno::ECANCELED)?
    }

    /// Whether a peer that has answered every access would serve another at once.
    pub fn is_polling(&mut self, channel: &Channel, own: &EndpointSegment) -> bool {
        self.presence.is_polling((&self.segment, own), channel.lines_written(), Instant::now())
    }

    /// Checks an access against the peer's table.
    pub fn locate(&self, writes: bool, local: Segment, remote: Remote<'_>) -> Option<Span> {
        let (key, address) = match remote {
            Remote::Key { key, address } => (key, address),
            Remote::Region { grant, offset } => {
                let Grant { key, base } = Grant::read_from_bytes(grant).ok()?;
                (key, base.checked_add(offset)?)
            }
            Remote::Payload(_) => return None,
        };
        let (region, entry) =
            self.table.find(key).filter(|it| self.is_reachable() && !it.1.is_on_device())?;
        let right = if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let address = entry.locate(address, local.len, right)?;
        let span = Span { writes, local, remote: Piece { region, address, len: local.len } };
        (!span.could_tear()).then_some(span)
    }

    /// Whether the region that a span was found in has closed since.
    pub fn has_closed(&self, span: Span) -> bool {
        !self.table.lists(span.remote.region)
    }

    /// Whether the kernel reaches the peer's memory at a span's start. It cannot if that is a device's.
    pub fn reaches(&mut self, span: Span) -> bool {
        let mut byte = [0];
        let (local, remote) = (byte.as_mut_slice().into(), Piece { len: 1, ..span.remote });
        // SAFETY: `byte` is writable.
        unsafe { self.guarded(Span { writes: false, local, remote }) }.is_ok()
    }

    /// Makes a copy with one system call.
    ///
    /// # Safety
    /// Its local memory is valid for it.
    #[inline(always)]
    pub unsafe fn copy(&mut self, span: Span) -> Result<(), Short> {
        let (skew, len) = (span.skew(), span.len());
        if span.writes || len == WORD || skew + len > WORD {
            // SAFETY: the caller's promise.
            return unsafe { self.guarded(span) };
        }
        // The kernel may read a part of a word byte by byte, so it reads all of it.
        let mut word = [0; WORD];
        let remote = Piece { address: span.remote.address - skew as u64, len: WORD, ..span.remote };
        // SAFETY: `word` is writable, and so is the caller's memory for `len` bytes.
        unsafe {
            self.guarded(Span { writes: false, local: word.as_mut_slice().into(), remote })?;
            span.local.base.copy_from_nonoverlapping(word[skew..].as_ptr(), len);
        }
        Ok(())
    }

    /// The canary adds a fifth to a short copy. A read harms no stranger, so one that follows
    /// another closely goes without, and is made again if it turns out to have been late.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn guarded(&mut self, span: Span) -> Result<(), Short> {
        if span.writes || span.len() > LONGEST_UNGUARDED {
            // SAFETY: the caller's promise.
            return unsafe { self.call(span, true) };
        }
        // Any moment before the call will do.
        let mut now = self.presence.last_look();
        if let Some(seen) = self.canary_seen.filter(|&seen| now - seen < STILL_THE_PEER * 3 / 4) {
            // SAFETY: the caller's promise.
            unsafe { self.call(span, false) }?;
            now = Instant::now();
            if now - seen < STILL_THE_PEER {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.call(span, true) }.map(|()| self.canary_seen = Some(now))
    }

    /// It is inlined since each return after a system call is mispredicted.
    ///
    /// # Safety
    /// As for `copy`.
    #[inline(always)]
    unsafe fn call(&mut self, span: Span, has_canary: bool) -> Result<(), Short> {
        let Span { writes, local, remote } = span;
        let process = self.process.ok_or(Short::cancelled(0))?;
        let mut canary = 0u8;
        let ours = [
            libc::iovec { iov_base: (&raw mut canary).cast(), iov_len: 1 },
            libc::iovec { iov_base: local.base.cast(), iov_len: local.len },
        ];
        let (skipped, ours) = ours.split_at(usize::from(!has_canary));
        let theirs = self.slot.0.address(slot::VECTORS + size_of_val(skipped), size_of_val(ours));
        let (theirs, count) = (theirs.cast(), ours.len() as _);
        let system_call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
        let call = || {
            // SAFETY: our ranges are valid, the slot is mapped, and the kernel checks what it names.
            let copied = unsafe { system_call(process, ours.as_ptr(), count, theirs, count, 0) };
            let copied = usize::try_from(copied).map_err(|_| io::Error::last_os_error())?;
            Ok(copied.saturating_sub(has_canary.into()))
        };
        let peer = (&self.table, &self.segment.marks, self.link);
        match self.slot.visit_until_copied(peer, remote, self.owner.thread(), call) {
            Some(Ok(copied)) if copied == local.len => Ok(()),
            // The region has closed, or a part of it or of our buffer is no ordinary memory.
            Some(Ok(copied)) => Err(Short::cancelled(copied)),
            None => Err(Short::cancelled(0)),
            Some(Err(_)) if !has_canary => Err(Short::cancelled(0)),
            Some(Err(error)) => {
                if error.kind() != io::ErrorKind::OutOfMemory {
                    let peer = &self.name;
                    tracing::info!(
                        "cannot reach the regions of {peer}, so it serves them: {error}"
                    );
                    self.process = None;
                }
                Err(Short { copied: 0, cause: error.into() })
            }
        }
    }
}
