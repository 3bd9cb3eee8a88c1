//! Heads that are well formed, with mostly small numbers, so that they get past the first checks.

use arbitrary::{Result, Unstructured};
use weft_transport::GRANT_LIMIT;

/// The kinds of frame are numbered from one.
pub const KINDS: u8 = 28;

/// How many words follow the first, in a head of that kind with those flags.
fn further_words(kind: u8, flags: u8) -> usize {
    let (data, has_grant, segments) = (usize::from(flags >> 1 & 1), flags & 4 != 0, flags >> 4);
    match kind {
        // Message and ReadyToSend
        1 => 1 + data,
        2 => 2 + data + if has_grant { GRANT_LIMIT / 8 } else { 0 },
        // Write, Read, Atomic and LongWrite
        5..=7 | 18 => 3 * usize::from(segments.max(1)) - 1 + data + usize::from(kind >= 7),
        // Padding and Route
        12 => 3,
        13 => 4,
        // Grant
        25 => 3 + GRANT_LIMIT / 8,
        // Member
        28 => 1 + GRANT_LIMIT / 8,
        _ => 1,
    }
}

/// Takes the flags and the length from the input, and then one byte for each further word.
pub fn make(choice: u8, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let (kind, flags, len) = (1 + choice % KINDS, input.arbitrary()?, input.arbitrary()?);
    let mut head = vec![kind, flags, 0, len, 0, 0, 0, 0];
    for _ in 0..further_words(kind, flags) {
        let word = match input.arbitrary()? {
            byte @ 0..128u8 => u64::from(byte),
            byte @ 128..224 => u64::from(byte & 7) | u64::from(byte >> 3 & 15) << 32,
            // The datatype and the operation of an atomic.
            byte @ 224..248 => u64::from(choice / KINDS) | u64::from(byte - 224) << 40,
            byte => u64::MAX - u64::from(!byte),
        };
        head.extend(word.to_le_bytes());
    }
    Ok(head)
}
