//! Short frames in shared memory, handed over as they lie in a ring.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::{LinkId, Transport};

/// A transport so fast that a call through a trait object is a large part of a message's cost.
/// The engine compiles its fast paths for such a type.
pub trait CellTransport: Transport {
    /// Sends a whole frame as one [`Cell`] if that is quick, and otherwise does nothing.
    fn write_cell(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool;
}

/// A cache line that carries bytes of a link, as they lie in a ring.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cell {
    /// Its bits 32 to 47 are the length, and the others are the transport's.
    pub mark: u64,
    /// The bytes, and then anything.
    pub room: [u8; Self::ROOM],
}

impl Cell {
    /// The most bytes that it carries.
    pub const ROOM: usize = 56;

    /// The length in its mark, which may be more than it has room for.
    #[inline(always)]
    pub fn stated_len(&self) -> usize {
        // SAFETY: it is a reference. The peer can write there, so the load must not be repeated.
        let mark = unsafe { std::ptr::from_ref(&self.mark).read_volatile() };
        usize::from((mark >> 32) as u16)
    }

    /// What it carries.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.stated_len().min(Self::ROOM)]
    }
}
