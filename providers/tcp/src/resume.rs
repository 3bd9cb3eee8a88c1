//! How an `FI_EP_RDM` link goes on after its connection is reset, without any I/O.
//!
//! ```text
//! caller: Hello(Resume) ->   <- Welcome, and Resumed or Gap   or  <- Gone
//! callee: Hello(Probe)  ->   <- Later                         or  <- Gone
//! ```
//!
//! Only the link's caller makes the new connection, since it may be behind NAT. The callee's probe
//! finds out whether the caller lives, and tells it of a reset that it may have missed.

use std::time::{Duration, Instant};

use weft_api::{Errno, Error};
use weft_connect::Stopwatch;

use crate::wire::{Purpose, Standing, Token};

/// For how long a refusal at a translated address is put down to some other host or program.
const GRACE: Duration = Duration::from_secs(1);
/// How long a caller at such an address has to call again, if nothing can be learnt there.
const LONGEST_BLIND_WAIT: Duration = Duration::from_secs(10);
const STOPWATCH_STEP: Duration = Duration::from_millis(250);

/// Which side made a link's first connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Caller,
    Callee,
}

/// What a link keeps from one connection to the next.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    token: Token,
    role: Role,
    /// The caller's number for the present connection. Greetings may be overtaken by later ones.
    generation: u64,
    /// Whether the peer's packets come from another address than it calls its own.
    is_translated: bool,
}

impl Lineage {
    pub fn of_caller(token: Token) -> Self {
        Self { token, role: Role::Caller, generation: 0, is_translated: false }
    }

    pub fn of_callee(token: Token, is_translated: bool) -> Self {
        Self { token, role: Role::Callee, generation: 0, is_translated }
    }

    /// What the link is found by. An endpoint that calls itself has both roles.
    pub fn key(&self) -> (Token, Role) {
        (self.token, self.role)
    }

    /// Whether the peer's greeting was made after the present connection, and so ends it.
    pub fn is_superseded_by(&self, theirs: &Standing) -> bool {
        match self.role {
            Role::Caller => theirs.generation >= self.generation,
            Role::Callee => theirs.generation > self.generation,
        }
    }

    pub fn resumed(&mut self, generation: u64) {
        self.generation = generation;
    }

    /// The calls that this side makes after a reset at `now`.
    pub fn recall(&self, received: u64, oldest: u64, now: Instant) -> Recall {
        let standing =
            Standing { token: self.token, generation: self.generation, received, oldest };
        Recall {
            role: self.role,
            standing,
            blind_wait: self.is_translated.then(|| Stopwatch::start(STOPWATCH_STEP, now)),
        }
    }
}

/// One side's calls about a link whose connection was reset.
#[derive(Clone, Copy, Debug)]
pub struct Recall {
    role: Role,
    standing: Standing,
    /// The time since the reset, if the calls may not reach the peer although it lives.
    blind_wait: Option<Stopwatch>,
}

impl Recall {
    /// What the next call says.
    pub fn next_call(&mut self) -> (Purpose, Standing) {
        match self.role {
            Role::Caller => {
                self.standing.generation += 1;
                (Purpose::Resume, self.standing)
            }
            Role::Callee => (Purpose::Probe, self.standing),
        }
    }

    /// Whether a failed call says nothing yet about the peer.
    pub fn is_in_grace(&mut self, now: Instant) -> bool {
        self.blind_wait.as_mut().is_some_and(|wait| wait.read(now) < GRACE)
    }

    /// Whether the link ends whatever the calls do. Otherwise `FI_PEER_TIMEOUT` bounds them.
    pub fn is_overdue(&mut self, now: Instant) -> bool {
        self.blind_wait.as_mut().is_some_and(|wait| wait.read(now) >= LONGEST_BLIND_WAIT)
    }

    /// When that is next to be asked.
    pub fn deadline(&self) -> Option<Instant> {
        self.blind_wait.map(|wait| wait.deadline(LONGEST_BLIND_WAIT))
    }
}

/// Whether an error of a socket leaves open that its peer lives. `ss -K` gives the second.
pub fn is_reset(error: &Error) -> bool {
    [Errno::ECONNRESET, Errno::ECONNABORTED].contains(&error.errno())
}

/// One side lacks bytes that the other no longer has.
pub fn gap() -> Error {
    Errno::ECONNRESET.because("the connection was reset with more under way than can be sent again")
}

pub fn not_called_again() -> Error {
    Errno::ECONNRESET.because("the connection was reset, and the peer has not called again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_that_was_overtaken_ends_no_connection() {
        let (mut caller, mut callee) =
            (Lineage::of_caller([1; 16]), Lineage::of_callee([1; 16], false));
        assert_ne!(caller.key(), callee.key());
        let mut calls = caller.recall(5, 3, Instant::now());
        let [(_, first), (purpose, second)] = [(); 2].map(|()| calls.next_call());
        assert_eq!((purpose, second.received, second.oldest), (Purpose::Resume, 5, 3));
        let (purpose, probe) = callee.recall(0, 0, Instant::now()).next_call();
        assert_eq!(purpose, Purpose::Probe);
        assert!(caller.is_superseded_by(&probe) && callee.is_superseded_by(&first));

        caller.resumed(second.generation);
        callee.resumed(second.generation);
        assert!(!caller.is_superseded_by(&probe));
        assert!(!callee.is_superseded_by(&first) && !callee.is_superseded_by(&second));
        assert!(caller.is_superseded_by(&callee.recall(0, 0, Instant::now()).next_call().1));
        assert!(callee.is_superseded_by(&caller.recall(0, 0, Instant::now()).next_call().1));
    }

    #[test]
    fn only_a_caller_behind_nat_gets_a_grace_and_a_deadline() {
        let now = Instant::now();
        let [mut plain, mut hidden] =
            [false, true].map(|it| Lineage::of_callee([1; 16], it).recall(0, 0, now));
        assert!(!plain.is_in_grace(now) && plain.deadline().is_none());
        while let Some(due) = hidden.deadline().filter(|&due| !hidden.is_overdue(due)) {
            assert_eq!(hidden.is_in_grace(due), due < now + GRACE);
        }
        assert_eq!(hidden.deadline(), Some(now + LONGEST_BLIND_WAIT));
    }
}
