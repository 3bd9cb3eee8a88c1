//! Payloads that every process can work out, and that differ by seed and by position.

use std::sync::LazyLock;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A length above every provider's eager limit.
pub const ANNOUNCED: usize = 520 * KIB;

/// A prime, so that no piece that is lost or repeated lines up with the noise again.
const PERIOD: usize = 262_147;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// Makes the noise once, for all processes that are forked later.
pub fn prepare() {
    LazyLock::force(&NOISE);
}

/// The payload in pieces, each with its offset, which keeps an unoptimised build fast.
pub fn pieces(seed: usize, len: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
    let (mut start, mut offset) = (seed.wrapping_mul(7919) % PERIOD, 0);
    std::iter::from_fn(move || {
        let piece = &NOISE[start..PERIOD.min(start + len - offset)];
        (start, offset) = (0, offset + piece.len());
        (!piece.is_empty()).then_some((offset - piece.len(), piece))
    })
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    pieces(seed, len).map(|(_, piece)| piece).collect::<Vec<_>>().concat()
}
