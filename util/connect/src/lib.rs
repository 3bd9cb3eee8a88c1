//! The life of a link, for all transports: the same fault gives the same error, after the same
//! time, with the same log line.
//!
//! Nothing here makes a system call or reads a clock. A transport owns its sockets and its wire
//! format, tells these types what happened and when, and does what they answer.
//!
//! | Stage | Type |
//! |---|---|
//! | Calling a peer until it answers | [`Redial`] |
//! | Callers that have yet to say who they are | [`Admission`], [`with_local_scope`] |
//! | Turning a caller away | [`Refusal`], [`RefusalLog`] |
//! | Waiting for descriptors or memory | [`Shortage`] |
//! | Two peers that call each other at once | [`Crossings`] |
//! | A peer that falls silent | [`Prober`], or [`Liveness`] where the layer below probes |
//! | Leaving out the time for which this process was stopped | [`Stopwatch`] |
//! | The end | [`closed_here`], [`peer_left`], [`Policy::name_peer`] |

#![forbid(unsafe_code)]

mod admission;
mod crossing;
mod end;
mod liveness;
mod policy;
mod prober;
mod redial;
mod refusal;
mod shortage;
mod stopwatch;
mod time;

pub use admission::{Admission, HALF_OPEN_LIMIT, HANDSHAKE_TIMEOUT, with_local_scope};
pub use crossing::{CROSSING_TIMEOUT, Crossings};
pub use end::{closed_here, handshake_timed_out, is_hangup, is_peer_left, peer_left};
pub use liveness::{Liveness, NO_ANSWER, STOPPED_ANSWERING};
pub use policy::{PeerTimeout, Policy, Provider};
pub use prober::Prober;
pub use redial::Redial;
pub use refusal::{Refusal, RefusalLog};
pub use shortage::{SHORTAGE_PAUSE, Shortage, is_shortage};
pub use stopwatch::{POLLING_STEP, Stopwatch, USUAL_LATENESS, polling_pause};
pub use time::{Interval, TICK_SPACING, Time, Timer};
