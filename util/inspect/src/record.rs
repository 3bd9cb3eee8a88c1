//! What a process tells of itself. None of it is a payload or a key.
//!
//! Ages are lower bounds, since the data path reads no clock.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Incarnation;

/// One line of an answer. Those from `Link` to `Send` belong to the endpoint before them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// It comes with empty lists.
    Endpoint(Endpoint),
    /// One of its [`links`](Endpoint::links).
    Link(Link),
    /// One of its [`receives`](Endpoint::receives).
    Receive(Waiting),
    /// One of its [`messages`](Endpoint::messages).
    Message(Waiting),
    /// One of its [`sends`](Endpoint::sends).
    Send(Waiting),
    /// A domain's cache of registrations.
    Cache(Cache),
    /// A thread has stayed in one call to this provider, so its endpoints could not be read.
    Busy(String),
    /// The answer is whole.
    End,
}

/// 64 bits that are written as text, since many readers of JSON keep only 53.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl From<Hex> for String {
    fn from(number: Hex) -> Self {
        number.to_string()
    }
}

impl TryFrom<String> for Hex {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Self)
    }
}

/// An enabled endpoint, or a member of a scalable one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    /// Plain endpoints have none.
    pub incarnation: Option<Incarnation>,
    /// The provider's name.
    pub provider: String,
    /// The domain's name.
    pub domain: String,
    /// Where peers reach it.
    pub address: String,
    /// Since the application last called it or one of its queues. `None` if that is not known.
    pub idle_seconds: Option<f64>,
    /// Whether a thread sleeps on one of its queues or counters.
    pub is_sleeping: bool,
    /// Receives that have not ended.
    pub posted: usize,
    /// Whether others use its receive context too. One of them has its receives and messages.
    pub shares_receives: bool,
    /// Messages that wait for a receive.
    pub unexpected: Amount,
    /// How much of those it keeps before its senders must wait.
    pub budget: Option<Amount>,
    /// Input that has been taken in while the application was away, and waits for its next poll.
    pub unread_bytes: usize,
    /// On a plain endpoint, the transmits that the device has not ended.
    pub transmits: usize,
    /// Two may lead to one peer.
    pub links: Vec<Link>,
    /// The receives that have not matched, up to a limit.
    pub receives: Vec<Waiting>,
    /// The same for unexpected messages.
    pub messages: Vec<Waiting>,
    /// The same for long sends that the peer has not matched.
    pub sends: Vec<Waiting>,
}

/// So many messages, with so much payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    /// How many.
    pub messages: usize,
    /// Payloads too short to cost credit are left out.
    pub bytes: usize,
}

/// Another endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peer {
    /// Where it is reached.
    pub address: String,
    /// Once it has answered.
    pub incarnation: Option<Incarnation>,
}

/// How far a link has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    /// The peer has not answered yet.
    Connecting,
    /// It carries traffic.
    #[default]
    Open,
    /// One side has ended it.
    Closing,
}

/// A connection to a peer. Counts start with it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    /// Where it leads.
    pub peer: Peer,
    /// The peer's entry in the address vector.
    pub entry: Option<u32>,
    /// What carries it, where the provider has a choice.
    pub transport: Option<String>,
    /// How far it has come.
    pub state: LinkState,
    /// Why the last attempt to connect has failed, or why it has ended.
    pub setback: Option<String>,
    /// Messages posted.
    pub sent_messages: u64,
    /// Messages matched or kept.
    pub received_messages: u64,
    /// What it has written, with heads, and what its own operations have moved directly.
    pub bytes: u64,
    /// Sends, reads, writes and atomics that have not ended.
    pub operations: usize,
    /// Those of them that are long sends, and wait for a receive.
    pub unmatched: usize,
    /// Messages whose payload has yet to arrive in full.
    pub incoming: usize,
    /// The age of the oldest of those, but for unmatched sends, or of its lack of message credits.
    pub oldest_seconds: f64,
    /// The same for those sends. The reader works it out.
    pub oldest_unmatched_seconds: f64,
    /// What it may still send before the peer gives more credit.
    pub credits: Option<Amount>,
    /// Whether the peer has said that unexpected messages exceed its budget of bytes.
    pub peer_is_full: bool,
    /// Packets that were sent again, where that is known.
    pub retransmissions: Option<u64>,
    /// How many of the endpoint's rails it is up on, and how many there are.
    pub rails: Option<(usize, usize)>,
}

impl Link {
    /// The age of all that waits on it.
    pub fn longest_wait(&self) -> f64 {
        self.oldest_seconds.max(self.oldest_unmatched_seconds)
    }

    /// Whether it can send no message until the peer gives credit.
    pub fn lacks_credit(&self) -> bool {
        self.credits.is_some_and(|credits| credits.messages == 0)
    }
}

/// Receives, or messages, that are alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    /// The other side. For a receive, `None` is any peer.
    pub peer: Option<Peer>,
    /// `None` if they are untagged.
    pub tag: Option<Hex>,
    /// The bits of the tag that a receive ignores.
    pub ignore: Hex,
    /// How many.
    pub count: usize,
    /// The age of the oldest. That of an unexpected message is not known.
    pub oldest_seconds: Option<f64>,
}

/// A cache of memory registrations.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cache {
    /// The device that it registers with.
    pub device: String,
    /// Registrations held now.
    pub entries: usize,
    /// Bytes in those.
    pub bytes: usize,
    /// Requests that it has answered.
    pub hits: u64,
    /// Requests that took a new registration.
    pub misses: u64,
    /// Entries dropped because their memory changed.
    pub invalidations: u64,
    /// Entries dropped to make room.
    pub evictions: u64,
}
