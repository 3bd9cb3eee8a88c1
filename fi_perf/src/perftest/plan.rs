//! What the client tells the server, as length-prefixed JSON on the control channel.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft::Caps;

use crate::control::Control;

/// Names the protocol and its version.
const GREETING: &[u8; 8] = b"weftprf1";
const MESSAGE_LIMIT: usize = 64 << 10;

const DEPTH_LIMIT: usize = 1 << 16;
const ENDPOINT_LIMIT: usize = 1024;
const MEMORY_LIMIT: usize = 8 << 30;

/// Keeps buffers on separate cache lines.
const ALIGNMENT: usize = 64;

/// A way to move data, timed as latency or as bandwidth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    SendLat,
    SendBw,
    TaggedLat,
    TaggedBw,
    WriteLat,
    WriteBw,
    ReadLat,
    ReadBw,
    AtomicLat,
    AtomicBw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    Tagged,
    Write,
    Read,
    Atomic,
}

impl Test {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no test is hidden").get_name().to_owned()
    }

    pub fn verb(self) -> Verb {
        match self {
            Self::SendLat | Self::SendBw => Verb::Send,
            Self::TaggedLat | Self::TaggedBw => Verb::Tagged,
            Self::WriteLat | Self::WriteBw => Verb::Write,
            Self::ReadLat | Self::ReadBw => Verb::Read,
            Self::AtomicLat | Self::AtomicBw => Verb::Atomic,
        }
    }

    pub fn is_latency(self) -> bool {
        matches!(
            self,
            Self::SendLat | Self::TaggedLat | Self::WriteLat | Self::ReadLat | Self::AtomicLat
        )
    }

    pub fn is_one_sided(self) -> bool {
        !matches!(self.verb(), Verb::Send | Verb::Tagged)
    }

    pub fn is_ping_pong(self) -> bool {
        self.is_latency() && !self.is_one_sided()
    }

    /// A one-sided test sends one message, to say that it has ended.
    pub fn caps(self) -> Caps {
        match self.verb() {
            Verb::Send => Caps::MSG,
            Verb::Tagged => Caps::TAGGED,
            Verb::Write | Verb::Read => Caps::MSG | Caps::RMA,
            Verb::Atomic => Caps::MSG | Caps::ATOMIC,
        }
    }
}

/// All that both sides must agree on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub provider: String,
    pub endpoint_type: String,
    pub endpoints: usize,
    pub depth: usize,
    pub largest: usize,
    pub inline: usize,
    pub bidirectional: bool,
    pub sleep: bool,
    pub validate: bool,
}

impl Plan {
    /// How many receives are kept posted: a window of messages, and the peer's signals.
    pub fn receive_depth(&self) -> usize {
        self.depth + 2
    }

    /// Only data that is checked needs a buffer for each operation in flight.
    pub fn buffers(&self) -> usize {
        if self.validate { self.receive_depth() } else { 1 }
    }

    pub fn stride(&self) -> usize {
        self.largest.next_multiple_of(ALIGNMENT)
    }

    /// One endpoint's memory: buffers to start operations from, and as many for them to land in.
    pub fn memory(&self) -> usize {
        2 * self.buffers() * self.stride()
    }

    pub fn check(&self) -> Result<()> {
        ensure!((1..=DEPTH_LIMIT).contains(&self.depth), "the depth is from 1 to {DEPTH_LIMIT}");
        ensure!(
            (1..=ENDPOINT_LIMIT).contains(&self.endpoints),
            "the number of endpoints is from 1 to {ENDPOINT_LIMIT}"
        );
        ensure!(
            (1..=MEMORY_LIMIT).contains(&self.largest)
                && self.memory() * self.endpoints <= MEMORY_LIMIT,
            "the buffers would exceed {} GiB; lower the size, the depth or the endpoints",
            MEMORY_LIMIT >> 30
        );
        Ok(())
    }
}

/// One timed run. Each endpoint starts `count` operations.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Round {
    pub size: usize,
    pub count: u64,
}

pub fn greet(control: &Control) -> Result<()> {
    control.send(GREETING)?;
    ensure!(control.receive_array()? == *GREETING, "the peer is not this version of fi_perftest");
    Ok(())
}

pub fn send<T: Serialize>(control: &Control, value: &T) -> Result<()> {
    send_outcome(control, Ok(value))
}

/// Lets the peer print why this side gives up. It may have gone already.
pub fn send_failure(control: &Control, error: &anyhow::Error) {
    let _ = send_outcome::<()>(control, Err(format!("{error:#}")));
}

fn send_outcome<T: Serialize>(control: &Control, outcome: Result<&T, String>) -> Result<()> {
    let text = serde_json::to_vec(&outcome)?;
    control.send(&[&u32::try_from(text.len())?.to_be_bytes(), &text[..]].concat())
}

pub fn receive<T: DeserializeOwned>(control: &Control) -> Result<T> {
    let len = u32::from_be_bytes(control.receive_array()?) as usize;
    ensure!(len <= MESSAGE_LIMIT, "the peer sent a control message of {len} bytes");
    let mut text = vec![0; len];
    control.receive(&mut text)?;
    match serde_json::from_slice::<Result<T, String>>(&text).context("the peer is out of step")? {
        Ok(value) => Ok(value),
        Err(reason) => bail!("the peer failed: {}", reason.replace(char::is_control, " ")),
    }
}
