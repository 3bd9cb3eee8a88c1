//! The line in which one direction of a link shows the copy that its initiator is making.
//!
//! The initiator *enters* the slot and only then checks that it may copy. The target takes that right
//! away and only then looks at the slot. So either the initiator gives up, or the target sees it.
//!
//! The slot holds the very `iovec`s that the system call is given for the target's side. The kernel
//! reads them once, as the call starts, and the target can *void* them. After that no call copies
//! anything but one that is in the kernel already, so a thread that is stopped is harmless.
//!
//! | Offset | Content | Writer |
//! |---|---|---|
//! | 0 | Two `iovec`s: the target's canary, and the piece | both |
//! | 32 | The serial number of the piece's region, or zero | initiator |
//! | 40 | The id of the thread that copies, and [`UNSTOPPABLE`] | initiator |
//! | 48 | Whether the link may copy | target |

#![forbid(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::table::{Listing, Reader, Serial};
use super::visitors::Marks;
use crate::memory::Memory;

/// Where the `iovec`s are.
pub const VECTORS: usize = 0;
/// Where the second one's length is.
pub const PIECE_LEN: usize = 24;
const REGION: usize = 32;
const THREAD: usize = 40;
const OPEN: usize = 48;

/// Marks a piece that a device writes, which voiding and stopping its thread do not call off.
pub const UNSTOPPABLE: u64 = 1 << 32;

/// How often a piece is tried. Only a close that races with its start voids one by mistake.
pub const TRIES: usize = 8;

const _: () = assert!(size_of::<libc::iovec>() == 16);

/// One system call's part of an access.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub region: Listing,
    /// In the target's process.
    pub address: u64,
    pub len: usize,
}

pub struct Slot<M>(pub M);

/// The initiator's side.
impl<M: Memory> Slot<M> {
    pub fn is_open(&self) -> bool {
        self.0.load(OPEN, Relaxed) != 0
    }

    /// Has `thread` make its `call` within the slot, unless the region or the link has closed.
    /// `link` is the target's number for it.
    pub fn visit<T>(
        &self,
        (table, marks, link): (&Reader<impl Memory>, &Marks<impl Memory>, usize),
        piece: Piece,
        thread: u64,
        call: impl FnOnce() -> T,
    ) -> Option<T> {
        for (place, word) in (0..).zip([table.canary(), 1, piece.address, piece.len as u64]) {
            self.0.store(VECTORS + 8 * place, word, Relaxed);
        }
        self.0.store(THREAD, thread, Relaxed);
        self.0.store(REGION, piece.region.serial, Release);
        M::fence(SeqCst);
        marks.set(link);
        let outcome = (self.is_open() && table.lists(piece.region)).then(call);
        self.0.store(REGION, 0, Release);
        outcome
    }

    /// The same for a `call` that gives how much of the piece it has copied. It is made again if it
    /// was voided for another region's sake: streaming the access would repeat its earlier pieces.
    pub fn visit_until_copied(
        &self,
        peer: (&Reader<impl Memory>, &Marks<impl Memory>, usize),
        piece: Piece,
        thread: u64,
        mut call: impl FnMut() -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        for _ in 0..TRIES {
            match self.visit(peer, piece, thread, &mut call)? {
                Ok(0) if self.0.load(PIECE_LEN, Relaxed) == 0 => {}
                outcome => return Some(outcome),
            }
        }
        None
    }
}

/// The target's side.
impl<M: Memory> Slot<M> {
    pub fn open(&self) {
        self.0.store(OPEN, 1, Relaxed);
    }

    /// Whoever enters too late to be seen after this call gives up.
    pub fn shut(&self) {
        self.0.store(OPEN, 0, Relaxed);
        M::fence(SeqCst);
    }

    /// The region of the piece that is being copied.
    pub fn region(&self) -> Option<Serial> {
        Some(self.0.load(REGION, Acquire)).filter(|&serial| serial != 0)
    }

    /// The thread that copies it, in the initiator's words.
    pub fn thread(&self) -> u64 {
        self.0.load(THREAD, Relaxed)
    }

    /// Leaves nothing to copy for a call that has yet to start. It may hit a later piece instead,
    /// which is then tried again.
    pub fn void(&self) {
        self.0.store(PIECE_LEN, 0, Relaxed);
        M::fence(SeqCst);
    }
}
