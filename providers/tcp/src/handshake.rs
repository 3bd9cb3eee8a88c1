//! The two sides of a handshake, without any I/O.
//!
//! ```text
//! Hello ->    <- Challenge    Proof ->    <- Welcome    <- Accept or Reject
//!             `---- with a key ------'                  `--- FI_EP_MSG ---'
//! ```
//!
//! A call about an open link ends as [`resume`](crate::resume) describes.
//! The caller proves itself first, so a stranger gets nothing to guess the key from.

use weft_api::{Errno, Result};
use weft_auth::{Challenge, Exchange, Key, Proof, Side};
use weft_connect::Refusal;

use crate::output::Output;
use crate::wire::{Decoded, Greeting, Hello, Purpose, Standing};

/// The greetings that both proofs vouch for.
#[derive(Debug)]
struct Transcript {
    hello: Vec<u8>,
    challenge: Challenge,
}

impl Transcript {
    fn new(hello: &Hello, challenge: Challenge) -> Self {
        Self { hello: Greeting::Hello(hello.clone()).encode(), challenge }
    }

    fn exchange(&self) -> Exchange<'_> {
        Exchange { protocol: "tcp", caller: &self.hello, callee: &self.challenge }
    }
}

/// The side that connects.
#[derive(Debug)]
pub struct Caller {
    hello: Hello,
    transcript: Option<Transcript>,
    welcomed: bool,
}

/// What a caller does next.
#[derive(Debug, PartialEq, Eq)]
pub enum CallerStep {
    /// Sends this, if anything, and listens again.
    Continue(Option<Greeting>),
    /// Hands the stream to the engine, with what an accepting application sent along.
    Open(Vec<u8>),
    /// Reports the application's rejection.
    Rejected(Vec<u8>),
    /// Goes on with its link, from the count of bytes that the callee has received.
    Resumed(u64),
    /// Ends its link, of which the callee has received that much.
    Gap(u64),
    /// Ends its link, which the callee no longer has.
    Gone,
}

impl Caller {
    /// A caller that opens with this greeting.
    pub fn new(hello: Hello) -> Self {
        Self { hello, transcript: None, welcomed: false }
    }

    /// The greeting that it opens with.
    pub fn opening(&self) -> Greeting {
        Greeting::Hello(self.hello.clone())
    }

    /// Whether the peer has shown itself to be one of ours, and only its application is awaited.
    pub fn awaits_application(&self) -> bool {
        self.welcomed && self.hello.connected
    }

    /// The link that it calls about.
    pub fn standing(&self) -> Standing {
        self.hello.standing
    }

    /// Takes the callee's next greeting.
    pub fn receive(&mut self, greeting: Greeting, key: Option<&Key>) -> Result<CallerStep> {
        let purpose = self.hello.purpose;
        let (is_asked, is_resuming) =
            (self.awaits_application(), self.welcomed && purpose == Purpose::Resume);
        match (greeting, key, &self.transcript) {
            (Greeting::Accept(data), ..) if is_asked => Ok(CallerStep::Open(data)),
            (Greeting::Reject(data), ..) if is_asked => Ok(CallerStep::Rejected(data)),
            (Greeting::Resumed(received), ..) if is_resuming => Ok(CallerStep::Resumed(received)),
            (Greeting::Gap(received), ..) if is_resuming => Ok(CallerStep::Gap(received)),
            _ if self.welcomed => Err(Refusal::OutOfOrder.into()),
            (Greeting::Refusal(refusal), ..) => Err(refusal.into()),
            (Greeting::Later, ..) => Err(Errno::EBUSY.because("it asks to be called later")),
            (Greeting::Gone, ..) if purpose != Purpose::Open => Ok(CallerStep::Gone),
            (Greeting::Welcome(_), ..) if purpose == Purpose::Probe => {
                Err(Refusal::OutOfOrder.into())
            }
            (Greeting::Challenge(challenge), Some(key), None) => {
                let transcript = self.transcript.insert(Transcript::new(&self.hello, challenge));
                let proof = key.prove(Side::Caller, &transcript.exchange());
                Ok(CallerStep::Continue(Some(Greeting::Proof(proof))))
            }
            (Greeting::Welcome(_), Some(_), None) => Err(Refusal::OneKey.into()),
            (Greeting::Welcome(proof), Some(key), Some(transcript))
                if !key.accepts(Side::Callee, &transcript.exchange(), &proof) =>
            {
                Err(Refusal::WrongKey.into())
            }
            (Greeting::Welcome(_), ..) if self.hello.connected || purpose == Purpose::Resume => {
                self.welcomed = true;
                Ok(CallerStep::Continue(None))
            }
            (Greeting::Welcome(_), ..) => Ok(CallerStep::Open(Vec::new())),
            _ => Err(Refusal::OutOfOrder.into()),
        }
    }
}

/// The side that listens.
#[derive(Debug)]
pub struct Callee {
    connected: bool,
    challenge: Challenge,
    challenged: Option<Hello>,
}

/// What a caller has shown in a handshake that succeeded.
#[derive(Debug)]
pub struct Credentials {
    /// What it said of itself.
    pub hello: Hello,
    evidence: Option<(Transcript, Proof)>,
}

impl Credentials {
    /// Whether the caller proved that it holds this key.
    pub fn proves(&self, key: &Key) -> bool {
        self.evidence.as_ref().is_some_and(|(transcript, proof)| {
            key.accepts(Side::Caller, &transcript.exchange(), proof)
        })
    }
}

impl Callee {
    /// A callee for `FI_EP_MSG` requests if `connected`, else for `FI_EP_RDM` peers.
    pub fn new(connected: bool, challenge: Challenge) -> Self {
        Self { connected, challenge, challenged: None }
    }

    /// Takes the caller's next greeting. Gives the answer and, with the last one, the caller.
    pub fn receive(
        &mut self,
        greeting: Greeting,
        key: Option<&Key>,
    ) -> Result<(Greeting, Option<Credentials>), Refusal> {
        match (greeting, key, self.challenged.take()) {
            (Greeting::Hello(hello), _, None) if hello.connected != self.connected => {
                Err(Refusal::EndpointType)
            }
            (Greeting::Hello(hello), _, None)
                if hello.connected && hello.purpose != Purpose::Open =>
            {
                Err(Refusal::Malformed)
            }
            (Greeting::Hello(hello), _, None) if hello.keyed != key.is_some() => {
                Err(Refusal::OneKey)
            }
            (Greeting::Hello(hello), None, None) => Ok((
                Greeting::Welcome(Proof::default()),
                Some(Credentials { hello, evidence: None }),
            )),
            (Greeting::Hello(hello), Some(_), None) => {
                self.challenged = Some(hello);
                Ok((Greeting::Challenge(self.challenge), None))
            }
            (Greeting::Proof(proof), Some(key), Some(hello)) => {
                let transcript = Transcript::new(&hello, self.challenge);
                let welcome = Greeting::Welcome(key.prove(Side::Callee, &transcript.exchange()));
                let credentials = Credentials { hello, evidence: Some((transcript, proof)) };
                if credentials.proves(key) {
                    Ok((welcome, Some(credentials)))
                } else {
                    Err(Refusal::WrongKey)
                }
            }
            _ => Err(Refusal::OutOfOrder),
        }
    }
}

/// Reads the bytes as a run of greetings, and has both sides receive them. It panics on a bug.
#[doc(hidden)]
pub fn fuzz(mut bytes: &[u8]) {
    // Random bytes would rarely get past the magic number.
    let preamble = &Greeting::Welcome(Proof::default()).encode()[..12];
    let _ = Greeting::decode(bytes);
    let key = Key::new(b"no input knows this");
    let mut callers = [Purpose::Open, Purpose::Resume, Purpose::Probe]
        .map(|purpose| Caller::new(Hello { keyed: true, purpose, ..Hello::example() }));
    let mut callee = Callee::new(false, Challenge::default());
    // Without a key the later greetings are reached too, and their counts meet a link's output.
    let mut keyless = Caller::new(Hello { purpose: Purpose::Resume, ..Hello::example() });
    let mut output = Output::new(64);
    (0..3).for_each(|_| output.advance(50, &[0; 50], (&[][..]).into()));
    while let Ok(Decoded::Whole(greeting)) = Greeting::decode(&[preamble, bytes].concat()) {
        bytes = bytes.strip_prefix(&greeting.encode()[preamble.len()..]).expect("one spelling");
        for caller in &mut callers {
            let step = caller.receive(greeting.clone(), Some(&key));
            assert!(matches!(step, Err(_) | Ok(CallerStep::Continue(_) | CallerStep::Gone)));
        }
        if let Ok(CallerStep::Resumed(received)) = keyless.receive(greeting.clone(), None) {
            assert!(!output.rewind(received) || received + output.held().len() as u64 == 150);
        }
        assert!(!matches!(callee.receive(greeting, Some(&key)), Ok((_, Some(_)))));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_run_of_greetings_gets_past_a_key(greetings in vec(crate::wire::tests::greetings(), 1..5)) {
            fuzz(&greetings.iter().flat_map(|greeting| greeting.encode().split_off(12)).collect::<Vec<_>>());
        }
    }

    fn keyed_caller() -> Caller {
        Caller::new(Hello { keyed: true, ..Hello::example() })
    }

    fn proof_for(caller: &mut Caller, callee: &mut Callee, key: &Key) -> Greeting {
        let (challenge, admitted) = callee.receive(caller.opening(), Some(key)).unwrap();
        assert!(admitted.is_none());
        match caller.receive(challenge, Some(key)).unwrap() {
            CallerStep::Continue(Some(proof)) => proof,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_recorded_proof_does_not_open_another_connection() {
        let (key, mut caller) = (Key::new(b"key"), keyed_caller());
        let (mut first, mut second) = (Callee::new(false, [2; 16]), Callee::new(false, [3; 16]));
        let proof = proof_for(&mut caller, &mut first, &key);
        let (welcome, admitted) = first.receive(proof.clone(), Some(&key)).unwrap();
        assert!(admitted.unwrap().proves(&key));
        assert_eq!(caller.receive(welcome, Some(&key)), Ok(CallerStep::Open(vec![])));

        second.receive(caller.opening(), Some(&key)).unwrap();
        assert_eq!(second.receive(proof, Some(&key)).unwrap_err(), Refusal::WrongKey);
    }

    #[test]
    fn a_callee_cannot_skip_its_proof_or_echo_the_callers() {
        let (key, mut caller) = (Key::new(b"key"), keyed_caller());
        let skipped = keyed_caller().receive(Greeting::Welcome([0; 32]), Some(&key));
        assert_eq!(skipped.unwrap_err().errno(), Errno::EKEYREJECTED);

        let mut callee = Callee::new(false, [2; 16]);
        let Greeting::Proof(proof) = proof_for(&mut caller, &mut callee, &key) else { panic!() };
        let echoed = caller.receive(Greeting::Welcome(proof), Some(&key));
        assert_eq!(echoed.unwrap_err().errno(), Errno::EKEYREJECTED);
    }
}
