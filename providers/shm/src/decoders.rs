//! Everything that reads a peer's or a user's bytes, for fuzzers and property tests.

use weft_transport::SharedBytes;

use crate::channel::{Channel, SEGMENT_LEN, Side};
use crate::connect::hello::Hello;
use crate::endpoint_segment::EndpointSegment;
use crate::memory::Memory;
use crate::name::Name;
use crate::pool::Pool;
use crate::regions::table;
use crate::ring;
use crate::segment::Segment;

/// Reads the bytes as an address, as a hello, as a link's shared memory and as a table of
/// regions. It panics on a bug.
pub fn fuzz(bytes: &[u8]) {
    if let Ok(name) = Name::parse(bytes) {
        assert_eq!(Name::parse(&name.address()), Ok(name));
    }
    if let Ok(hello) = Hello::decode(bytes) {
        assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
    }
    use_corrupt_link(bytes);
    use_corrupt_table(bytes);
}

fn use_corrupt_table(bytes: &[u8]) {
    let memory = Segment::create(table::LEN).expect("a segment").0.window::<{ table::LEN }>(0);
    (0..4096).step_by(512).for_each(|at| memory.copy_in(at, SharedBytes::from(bytes).take(512)));
    let table = table::Reader(memory);
    let words = bytes.as_chunks().0.iter().take(64).map(|&word| u64::from_ne_bytes(word));
    for word in words.clone() {
        let Some((listing, entry)) = table.find(word) else { continue };
        assert!(table.lists(listing));
        for address in words.clone() {
            if let Some(start) = entry.locate(address, 1, entry.rights) {
                assert!(start.wrapping_sub(entry.address) < entry.len);
            }
        }
    }
}

fn use_corrupt_link(bytes: &[u8]) {
    let (rings, _) = Segment::create(SEGMENT_LEN).expect("a segment");
    let [(own, _), (peer, _)] = [(); 2].map(|()| EndpointSegment::create().expect("a segment"));
    // The bytes become the records that we read, and the words that pace what we write.
    let (memory, records) = (rings.window::<SEGMENT_LEN>(0), ring::footprint(0));
    memory.copy_in(records, SharedBytes::from(bytes).take(SEGMENT_LEN - records));
    memory.copy_in(SEGMENT_LEN / 2, SharedBytes::from(bytes).take(records));

    let (mut channel, mut pool) = (Channel::new(0, Side::Callee, &rings, peer), Pool::new());
    let _ = channel.peek().map(|first| channel.read(first, &mut Vec::new(), false));
    for &len in bytes.iter().take(32) {
        let body = &[0; 255 * 16][..usize::from(len) * 16];
        assert!(channel.write_some(&own, &mut pool, &[0; 16], body.into()) <= 16 + body.len());
        channel.reclaim(&mut pool);
    }
}
