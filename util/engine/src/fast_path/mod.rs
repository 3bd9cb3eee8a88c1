//! Shortcuts for the commonest operations: short, in host memory, and with nothing in their way.
//!
//! Each either does all that the general path would, or declines and changes nothing. `qualify`
//! holds the tests of what may take one. `docs/architecture.md` says what each is worth, and a
//! simulation checks that completions are the same without them.

mod access;
mod codec;
mod deliver;
pub mod qualify;
mod receive;
mod send;

use weft_transport::{Cell, LinkId};

pub use self::access::access;
pub use self::receive::{post_receive, post_receive_after_search};
pub use self::send::{inject_cell, send};
use crate::endpoint::{EndpointMut, Shortcuts};

/// The shortcuts for what arrives.
pub struct FastPaths;

#[deny(clippy::missing_trait_methods)]
impl Shortcuts for FastPaths {
    #[inline(always)]
    fn whole_frame(
        endpoint: &mut EndpointMut<'_>,
        id: LinkId,
        bytes: &[u8],
        apart: Option<&[u8]>,
    ) -> bool {
        deliver::tagged(endpoint, id, bytes, apart)
    }

    #[inline(always)]
    fn cells(endpoint: &mut EndpointMut<'_>, id: LinkId, cells: &[Cell]) -> usize {
        deliver::cells(endpoint, id, cells)
    }

    #[inline(always)]
    fn frames(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &mut &[u8]) -> bool {
        access::serve(endpoint, id, bytes)
            || deliver::leading(endpoint, id, bytes)
            || access::complete_read(endpoint, id, bytes)
    }

    #[inline(always)]
    fn split_frame(
        endpoint: &mut EndpointMut<'_>,
        id: LinkId,
        head: &[u8],
        body: &mut &[u8],
    ) -> bool {
        deliver::apart(endpoint, id, head, body)
    }
}
