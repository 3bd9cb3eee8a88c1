mod adapter;
mod rails;
mod wires;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weft_api::{Error, Result};
use weft_transport::{LinkId, Sink, Ticket, Transport};

use crate::Member;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn noise(len: usize) -> &'static [u8] {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..1u32 << 20).map(|index| (index.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
    });
    &NOISE[..len]
}

/// What an endpoint with one link at a time has been told.
#[derive(Default)]
struct Log {
    opened: Vec<(LinkId, Vec<u8>)>,
    received: Vec<u8>,
    closed: Vec<Error>,
    landing: Vec<u8>,
}

impl Sink for Log {
    fn opened(&mut self, link: LinkId, peer: &[u8], _data: &[u8]) {
        self.opened.push((link, peer.to_vec()));
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        assert!(self.opened.len() > self.closed.len() && self.opened.last().unwrap().0 == link);
        self.received.extend_from_slice(bytes);
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        self.landing.resize(50_000, 0);
        Some(&mut self.landing)
    }

    fn landed(&mut self, _link: LinkId, len: usize) {
        self.received.extend_from_slice(&self.landing[..len]);
    }

    fn fetched(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {
        unreachable!()
    }

    fn closed(&mut self, _link: LinkId, cause: Error) {
        self.closed.push(cause);
    }

    fn rejected(&mut self, _link: LinkId, _data: &[u8]) {
        unreachable!()
    }
}

struct Node {
    transport: Box<dyn Transport>,
    log: Log,
    sent: Vec<u8>,
}

impl Node {
    fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, log: Log::default(), sent: Vec::new() }
    }

    fn poll(&mut self) {
        self.transport.progress(&mut self.log);
    }

    fn write(&mut self, head: usize, len: usize) -> usize {
        let (link, bytes) = (self.log.opened.last().unwrap().0, noise(head + len));
        let taken = self.transport.write(link, &bytes[..head], &bytes[head..], false).taken;
        self.sent.extend_from_slice(&bytes[..taken]);
        taken
    }
}

#[test]
fn member_lists_are_read_as_people_type_them() {
    let members = Member::parse_list(" SHM + tcp;ofi_rxm: eth0 , fe80::1\r\n").unwrap();
    let texts: Vec<_> = members.iter().map(Member::to_string).collect();
    assert_eq!(texts, ["shm", "tcp;ofi_rxm:eth0", "tcp;ofi_rxm:fe80::1"]);
    assert_eq!(Member::parse_list(&texts.join("+")).unwrap(), members);
    assert!(Member::parse_list("shm+").unwrap_err().to_string().contains("lacks a provider"));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn decoders_take_any_bytes(
        start in prop::sample::select(vec![&b""[..], b"weft\x01", b"\xa1\x14\0\0\x01\0\0\0rail", b"\xa0\x03\0\0"]),
        rest in prop::collection::vec(prop_oneof![0..8u8, any::<u8>()], 0..60),
    ) {
        crate::fuzz(&[start, &rest].concat());
    }
}
