//! The trait through which a transport reports to the engine.

use weft_api::{Error, Result};

use crate::{Cell, LinkId, SharedLanding, Ticket};

/// Where a transport reports what happened. Only Weft implements it, and may add methods.
pub trait Sink {
    /// A link, ours or a peer's, is ready. `peer` is the canonical address that the peer's
    /// endpoint calls its own; `data` is what an accepting `FI_EP_MSG` peer sent along.
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]);

    /// The next bytes of a link. All of them are consumed. They may lie in memory that the peer
    /// can still write: a byte may be read again, but no bound rests on two reads agreeing.
    fn receive(&mut self, link: LinkId, bytes: &[u8]);

    /// The same for two runs, which is faster than two calls if they are a write's head and body.
    fn receive_split(&mut self, link: LinkId, head: &[u8], body: &[u8]) {
        self.receive(link, head);
        self.receive(link, body);
    }

    /// The same for the bytes of each cell, which is fastest if each is a write.
    #[doc(hidden)]
    fn receive_cells(&mut self, link: LinkId, cells: &[Cell]) {
        cells.iter().for_each(|cell| self.receive(link, cell.bytes()));
    }

    /// Whether what else has arrived had better wait for the next `progress`, if it can. Messages
    /// would find no receive, and the application has yet to hear of others that did; long
    /// payloads go both ways, and must take turns; or a sender waits to hear that it may go on.
    fn prefers_pause(&mut self) -> bool {
        false
    }

    /// Where the next bytes of a link will end up, if they are payload with a known place. A
    /// transport may read into it, and then call [`landed`](Self::landed) before anything else.
    fn landing(&mut self, link: LinkId) -> Option<&mut [u8]>;

    /// The same, and also for the payload of a write. That goes to a memory region, which its
    /// owner may be using, and so cannot be lent as a slice.
    fn shared_landing(&mut self, link: LinkId) -> Option<SharedLanding<'_>> {
        self.landing(link).map(SharedLanding::from)
    }

    /// That many bytes were written to the start of the landing. More than its length ends the link.
    fn landed(&mut self, link: LinkId, len: usize);

    /// The last `len` bytes that a link has taken, and no others, would be lost if this process
    /// ended now. A send completes only once its bytes are confirmed in this way.
    ///
    /// A transport that keeps bytes in the process's memory, or anywhere else that goes with the
    /// process, says so by calling this with zero right after [`opened`](Self::opened). It calls
    /// again when the figure has fallen while a confirmation is [awaited](Self::awaits_confirmation).
    /// Just before [`closed`](Self::closed) it gives what the peer's side has not acknowledged.
    /// On any other link, bytes count as confirmed when they are taken.
    fn unconfirmed(&mut self, _link: LinkId, _len: usize) {}

    /// Whether anything waits for a link's bytes to be confirmed. If not, a transport need not ask
    /// its kernel or its peer, until the next write to that link.
    fn awaits_confirmation(&mut self, _link: LinkId) -> bool {
        true
    }

    /// A direct transfer has ended. After an error the engine has the payload streamed. A ticket
    /// that names no transfer under way on that link is ignored.
    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>);

    /// A direct read or write of a region has ended. `upkeep` reports these too. After an error the
    /// engine has it streamed. A ticket that names none under way on that link is ignored.
    fn accessed(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {}

    /// In place of [`accessed`](Self::accessed), for a write that failed after it had found its
    /// region. Its first `stored` bytes have landed, and the engine streams only the others. With
    /// `EKEYREJECTED` that region has closed, and the write fails: its key may be another's by now.
    fn interrupted(&mut self, link: LinkId, ticket: Ticket, _stored: usize, cause: Error) {
        self.accessed(link, ticket, Err(cause));
    }

    /// A peer's write has landed, which was started with this data. It comes as bytes do, from
    /// `progress`, on any link to that peer.
    #[doc(hidden)]
    fn written(&mut self, _link: LinkId, _len: usize, _data: u32) {}

    /// A link has ended, after all that arrived on it was delivered, or it never opened.
    fn closed(&mut self, link: LinkId, cause: Error);

    /// `FI_EP_MSG`: the listener turned the request down. This also closes the link.
    #[doc(hidden)]
    fn rejected(&mut self, link: LinkId, data: &[u8]);
}
