//! What an endpoint tells of itself to `fi_profile_open` and `fi_info --paths`.

use std::ops::RangeInclusive;

use serde::Serialize;

use crate::Completion;

/// An endpoint's counts at one moment.
#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Messages that wait for a receive.
    pub unexpected: u64,
    /// Their envelopes, if those were asked for.
    pub envelopes: Vec<Completion>,
    /// Links that are open now.
    pub open: u64,
    /// Links that it has called for.
    pub requested: u64,
    /// Links that peers have called for.
    pub accepted: u64,
    /// Its own calls that ended without a link.
    pub refused: u64,
}

/// The operations that differ in their paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    /// Tagged or not.
    Send,
    /// Of a peer's region.
    Read,
    /// The same.
    Write,
}

/// Bytes that are to travel, between two buffers of one kind.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// What moves them.
    pub verb: Verb,
    /// How many there are.
    pub len: usize,
    /// Whether the buffers are on devices.
    pub is_on_device: bool,
    /// Whether the engine would offer it for a direct transfer.
    pub may_be_direct: bool,
}

/// One way in which a transport moves a load.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Way {
    /// The transport's name, or nothing for the provider's.
    pub transport: Option<&'static str>,
    /// Whether it is a direct transfer, and not the stream.
    pub is_direct: bool,
    /// What carries the bytes.
    pub through: &'static str,
    /// The most times that processors copy each byte, on both sides together.
    pub copies: Option<u8>,
    /// Whether a provider below makes further copies.
    pub copies_below: bool,
    /// When it is taken, if not always. The next one is taken otherwise.
    pub condition: Option<&'static str>,
}

impl Way {
    /// The stream of a transport.
    pub fn stream(through: &'static str, copies: u8) -> Self {
        Self { through, copies: Some(copies), ..Self::default() }
    }

    /// A direct transfer.
    pub fn direct(through: &'static str, copies: u8) -> Self {
        Self { is_direct: true, ..Self::stream(through, copies) }
    }
}

/// A way, and what takes it.
#[derive(Clone, Debug, Serialize)]
pub struct DataPath {
    /// The operation.
    pub verb: Verb,
    /// Whether its buffers are on devices.
    pub is_on_device: bool,
    /// Its lengths.
    pub bytes: RangeInclusive<usize>,
    /// The engine's protocol.
    pub protocol: &'static str,
    /// The transport's part.
    #[serde(flatten)]
    pub way: Way,
}
