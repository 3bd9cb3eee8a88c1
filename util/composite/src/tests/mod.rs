mod adapter;
mod failover;
mod plug_in;
mod rails;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::Member;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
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
        start in prop::sample::select(vec![&b""[..], b"weft\x01", b"\xa1\x20\0\0\x02\0\0\0rail", b"\xa0\x03\0\0\0\0\0\0", b"\xa2\x08\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\xa0\x03\0\0\0\0\0\0", b"\xa8\x08\0\0\0\0\0\0", b"\xa9\x10\0\0\0\0\0\0"]),
        rest in prop::collection::vec(prop_oneof![0..8u8, any::<u8>()], 0..60),
    ) {
        crate::fuzz(&[start, &rest].concat());
    }
}
