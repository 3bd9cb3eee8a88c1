//! Whatever a peer writes, nothing panics and nothing is read out of bounds.

use proptest::prelude::*;

use crate::connect::hello::{Hello, KeyDigest};
use crate::fuzz;
use crate::name::Name;

fn hello() -> Hello {
    Hello {
        doorbell_bit: 5,
        name: Name::parse(b"fi_ns://7471").unwrap(),
        key: KeyDigest::default(),
    }
}

proptest! {
    #![proptest_config(super::seeded(200))]

    #[test]
    fn any_bytes(bytes in prop::collection::vec(any::<u8>(), 0..400)) {
        fuzz(&bytes);
    }

    #[test]
    fn any_text(text in "(fi_(shm|ns)://)?[ :/a-f0-9\\n]{0,30}") {
        fuzz(text.as_bytes());
    }

    #[test]
    fn any_damaged_hello(at in 0..52usize, byte: u8, len in 0..=52usize) {
        let mut message = hello().encode();
        message[at] = byte;
        fuzz(&message[..len]);
    }

    #[test]
    fn any_record_with_the_right_stamp(
        len in prop_oneof![0..80u16, any::<u16>()],
        kind in 0..3u16,
        piece in prop::array::uniform2(prop_oneof![0..3u32 << 20, any::<u32>()]),
    ) {
        let header = 1 | u64::from(len) << 32 | u64::from(kind) << 48;
        fuzz(&[&header.to_ne_bytes()[..], &piece[0].to_ne_bytes(), &piece[1].to_ne_bytes()].concat());
    }
}

#[test]
fn another_version_is_named() {
    let mut message = hello().encode();
    assert_eq!(Hello::decode(&message), Ok(hello()));
    message[8..10].copy_from_slice(&9u16.to_ne_bytes());
    assert!(
        weft_api::Error::from(Hello::decode(&message).unwrap_err())
            .to_string()
            .contains("wire version 9.")
    );
}
