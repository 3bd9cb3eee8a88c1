use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn decode(bytes: &[u8]) -> Result<Frame<'_>, Violation> {
    let header = Header::read(bytes).unwrap();
    Frame::decode(header, Words(&bytes[WORD..header.head_size()?]))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_decodes_survives_encoding(
        kind in 0..KINDS,
        flags in 0u8..0x60,
        mut bytes in prop::collection::vec(prop_oneof![4 => Just(0u8), 1 => any::<u8>()], HEAD_LIMIT),
    ) {
        (bytes[0], bytes[1]) = (kind, flags);
        if let Ok(frame) = decode(&bytes) {
            let head = frame.encode();
            prop_assert_eq!(Header::read(&head).unwrap().head_size(), Ok(head.len()));
            prop_assert_eq!(decode(&head), Ok(frame));
        }
    }
}

#[test]
fn only_a_long_payload_that_would_land_just_ahead_is_padded() {
    let frame = Frame::Data { receive: 3, len: 5, ack: true };
    for (address, len, size) in [(8192, 1 << 20, 48), (8192 + 16, 1 << 20, 16), (8192, 100, 16)] {
        let mut head = frame.encode();
        head.pad_for(address, len);
        assert_eq!((head.len(), decode(&head[size - 16..])), (size, Ok(frame)));
        assert_eq!(decode(&head) == Ok(Frame::Padding), size > 16);
    }
}

#[test]
fn a_tagged_message_has_its_documented_bytes() {
    let envelope = Envelope { tagged: true, context: 2, len: 0x0304, tag: 5, data: None };
    let expected = [1, 1, 2, 4, 3, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0];
    assert_eq!(*Frame::Message { envelope, ack: false }.encode(), expected);
}
