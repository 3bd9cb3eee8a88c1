//! The engine's writes to one link of a transport.

use weft_transport::{LinkId, RemoteMemory, SharedBytes, Transport, Written};

/// Writes to a link, and keeps count. A transport cannot have taken more than it was offered,
/// whatever it says.
pub struct Outlet<'a> {
    transport: &'a mut dyn Transport,
    link: LinkId,
    moved: bool,
    held: bool,
    /// The bytes taken since the link last counted them.
    uncounted: usize,
}

impl<'a> Outlet<'a> {
    #[inline(always)]
    pub fn new(transport: &'a mut dyn Transport, link: LinkId) -> Self {
        Self { transport, link, moved: false, held: false, uncounted: 0 }
    }

    #[inline(always)]
    pub fn link(&self) -> LinkId {
        self.link
    }

    /// The transport's memory plane. A flush must follow what is started there.
    pub fn plane(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.transport.remote_memory()
    }

    pub fn note_started(&mut self) {
        self.moved = true;
    }

    /// Whether any bytes were taken, or a transfer was started.
    pub fn has_moved(&self) -> bool {
        self.moved
    }

    /// Whether bytes wait in the transport for a later call.
    pub fn has_held(&self) -> bool {
        self.held
    }

    /// How many bytes were taken since this was last asked.
    #[inline(always)]
    pub fn take_count(&mut self) -> usize {
        std::mem::take(&mut self.uncounted)
    }

    /// Returns how many bytes were taken.
    #[inline(always)]
    pub fn write(&mut self, head: &[u8], body: &[u8], more: bool) -> usize {
        let written = self.transport.write(self.link, head, body, more);
        self.count(written, head.len() + body.len())
    }

    /// The same for a region's memory.
    pub fn write_shared(&mut self, body: SharedBytes<'_>) -> usize {
        let written = self.transport.write_shared(self.link, &[], body, true);
        self.count(written, body.len())
    }

    #[inline(always)]
    fn count(&mut self, Written { taken, held }: Written, offered: usize) -> usize {
        self.moved |= taken > 0;
        self.held |= held;
        self.uncounted += taken.min(offered);
        taken.min(offered)
    }
}
