//! Host and device memory.

use crate::MemoryKind;

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// Which device of that kind.
    pub device: u64,
}

impl Placement {
    /// Memory that the processor reaches.
    pub const HOST: Self = Self { kind: MemoryKind::SYSTEM, device: 0 };

    /// Whether the processor reaches it.
    #[inline]
    pub fn is_host(self) -> bool {
        self.kind == MemoryKind::SYSTEM
    }
}
