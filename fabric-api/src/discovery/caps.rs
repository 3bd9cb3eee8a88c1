//! Which capabilities and registration modes an offer reports for given hints.

use crate::{Caps, Mode, MrMode, Version};

macro_rules! caps {
    ($($name:ident)*) => { Caps::from_bits_retain(0 $(| Caps::$name.bits())*) };
}

const MESSAGING: Caps = caps!(MSG TAGGED MULTICAST COLLECTIVE);
const MESSAGE_DIRECTIONS: Caps = caps!(SEND RECV);
const MEMORY: Caps = caps!(RMA ATOMIC);
const MEMORY_DIRECTIONS: Caps = caps!(READ WRITE REMOTE_READ REMOTE_WRITE);
const TARGET: Caps = caps!(REMOTE_READ REMOTE_WRITE);

/// Reported whether asked for or not, since they cost nothing until they are used.
const FREE: Caps = caps!(MULTI_RECV FENCE TRIGGER LOCAL_COMM REMOTE_COMM);

/// Reported only when asked for. MPICH hands a whole answer back as its next hints, and each of
/// these changes what calls mean, loads libraries, or sends a client down another path.
pub(super) const ON_REQUEST: Caps = caps!(
    HMEM SOURCE_ERR AV_USER_ID PEER NAMED_RX_CTX EXACT_DIRECTED_RECV TAGGED_DIRECTED_RECV
    TAGGED_MULTI_RECV XPU
);

/// What a query without hints gets of those. MPICH's two queries are the same whether or not it was
/// told to use scalable endpoints, and it uses any that it sees. So only its setting can tell.
pub(super) fn requested_without_hints() -> Caps {
    let setting = std::env::var("MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS");
    match setting.is_ok_and(|text| text.trim().parse() == Ok(1)) {
        true => Caps::NAMED_RX_CTX,
        false => Caps::empty(),
    }
}

const BOTH_SIDES: Caps = caps!(MSG TAGGED RMA ATOMIC COLLECTIVE HMEM TRIGGER RMA_PMEM);
pub(super) const TRANSMIT: Caps =
    BOTH_SIDES.union(caps!(MULTICAST SEND READ WRITE FENCE NAMED_RX_CTX));
pub(super) const RECEIVE: Caps = BOTH_SIDES.union(caps!(
    RECV REMOTE_READ REMOTE_WRITE MULTI_RECV TAGGED_MULTI_RECV SOURCE SOURCE_ERR RMA_EVENT
    DIRECTED_RECV TAGGED_DIRECTED_RECV EXACT_DIRECTED_RECV
));
pub(super) const DOMAIN: Caps = caps!(LOCAL_COMM REMOTE_COMM SHARED_AV AV_USER_ID PEER);

/// The capabilities to report, given that all those asked for are offered.
pub(super) fn narrow(offered: Caps, asked: Caps) -> Caps {
    if asked.is_empty() {
        return offered - ON_REQUEST;
    }
    let mut caps = asked | (offered & FREE);
    for (kinds, directions) in [(MESSAGING, MESSAGE_DIRECTIONS), (MEMORY, MEMORY_DIRECTIONS)] {
        if asked.intersects(kinds) && !asked.intersects(directions) {
            caps |= offered & directions;
        }
    }
    caps
}

/// What `MrMode::BASIC` stands for.
const BASIC: MrMode = MrMode::VIRT_ADDR.union(MrMode::ALLOCATED).union(MrMode::PROV_KEY);
const LEGACY: MrMode = MrMode::BASIC.union(MrMode::SCALABLE);

/// The part of a provider's registration modes that these capabilities bring into play.
pub(super) fn needed_mr_mode(widest: MrMode, caps: Caps) -> MrMode {
    let mut needed = widest - LEGACY;
    for (cap, bit) in [
        (Caps::HMEM, MrMode::HMEM),
        (Caps::RMA_EVENT, MrMode::RMA_EVENT),
        (Caps::COLLECTIVE, MrMode::COLLECTIVE),
    ] {
        needed.set(bit, widest.contains(bit) && caps.contains(cap));
    }
    match () {
        () if caps.intersects(MEMORY | TARGET) => needed,
        () if needed.intersects(MrMode::LOCAL | MrMode::HMEM) => {
            needed - MrMode::RAW - MrMode::VIRT_ADDR - MrMode::PROV_KEY
        }
        () => MrMode::empty(),
    }
}

/// The registration mode to report and the mode bit that goes with it, or `None` if the
/// application cannot do what is needed. `hints` are its `mr_mode` and `mode`.
pub(super) fn agree_mr_mode(
    needed: MrMode,
    hints: Option<(MrMode, Mode)>,
    version: Version,
) -> Option<(MrMode, Mode)> {
    let (asked, mode) = hints.unwrap_or((!LEGACY, Mode::all()));
    let legacy = asked & LEGACY;
    // Before API 1.5 the field was a choice of two, which later programs may still make.
    let chooses = !legacy.is_empty() && (asked - LEGACY - MrMode::LOCAL).is_empty();
    if version >= Version::new(1, 5) && !chooses {
        return asked.contains(needed).then_some((needed, Mode::empty()));
    }
    let local = needed.contains(MrMode::LOCAL);
    let registers = mode.contains(Mode::LOCAL_MR) || asked.contains(MrMode::LOCAL);
    let rest = needed - MrMode::LOCAL;
    let choice = match () {
        () if local && !registers => return None,
        () if rest.is_empty() && legacy != MrMode::BASIC => MrMode::SCALABLE,
        () if BASIC.contains(rest) && legacy != MrMode::SCALABLE => MrMode::BASIC,
        // A program without hints is only looking, and is better told than refused.
        () if hints.is_none() => MrMode::BASIC,
        () => return None,
    };
    Some(match (local, mode.contains(Mode::LOCAL_MR)) {
        (true, true) => (choice, Mode::LOCAL_MR),
        (true, false) => (choice | MrMode::LOCAL, Mode::empty()),
        (false, _) => (choice, Mode::empty()),
    })
}
