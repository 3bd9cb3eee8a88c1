//! Whatever a peer writes, nothing panics and nothing is read out of bounds.

use proptest::prelude::*;

use crate::connect::hello::{Hello, KeyDigest};
use crate::fuzz;
use crate::name::Name;

fn hello() -> Hello {
    Hello::new(5, Name::parse(b"fi_ns://7471").unwrap(), KeyDigest::default())
}

#[test]
fn a_kernel_that_names_the_asker_does_not_make_a_peer_this_process() {
    let own = std::process::id() as libc::pid_t;
    let other = Hello { process: own as u32 + 1, ..hello() };
    assert_eq!([hello().sender(own), other.sender(own), other.sender(own + 7)], [own, 0, own + 7]);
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
    fn any_damaged_hello(at in 0..56usize, byte: u8, len in 0..=56usize) {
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
