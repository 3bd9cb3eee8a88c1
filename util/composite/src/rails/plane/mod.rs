//! The memory plane over several rails. Each module uses only those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | `transfers` | Cuts a link's reads and writes into stripes, and moves those off rails that fail |
//! | `offers` | Lets the peer read a long message's payload, a stripe on each rail |
//! | `region` | A region as each rail has registered it |
//! | `grant` | The rails' grants, joined into one |

mod grant;
mod offers;
mod region;
mod transfers;

pub use self::grant::fuzz;
pub use self::offers::Offers;
pub use self::region::Region;
pub use self::transfers::{Kind, Transfers, path};

/// Stripes start at multiples of this, so that none cuts a word in two.
const STRIPE_UNIT: usize = 4096;

/// The length of each of `count` equal stripes. A short transfer has fewer.
fn stripe_len(len: usize, count: usize) -> usize {
    len.div_ceil(count).next_multiple_of(STRIPE_UNIT).max(super::frame::SHORTEST_STRIPE)
}
