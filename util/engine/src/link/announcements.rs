//! What a link's sender must know of its long messages, which `Rendezvous` holds while they wait
//! for their verdict: a fence waits for all of them, and an access for the undecided ones.

pub struct Announcements {
    /// Those that have left, and wait for their verdict.
    outstanding: usize,
    /// Those of them to which the peer has not responded at all.
    undecided: usize,
    /// Whether the peer had a receive ready for the last one that it responded to.
    peer_was_ready: bool,
    /// Whether a probe has followed the last one.
    is_probed: bool,
}

impl Announcements {
    pub(super) fn new() -> Self {
        Self { outstanding: 0, undecided: 0, peer_was_ready: true, is_probed: false }
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    #[inline(always)]
    pub fn any_undecided(&self) -> bool {
        self.undecided > 0
    }

    /// Whether a lead is likely to be kept, and to hide a round trip.
    pub fn invites_lead(&self) -> bool {
        self.peer_was_ready && self.undecided == 0
    }

    /// One has left. The peer may have responded while its lead was being written.
    pub fn sent(&mut self, has_response: bool) {
        self.outstanding += 1;
        self.is_probed = false;
        self.undecided += usize::from(!has_response);
    }

    /// An access waits for the undecided ones. Says whether a probe is to tell the peer of that,
    /// since one whose application is absent leaves them undecided while nothing seems to wait.
    pub(super) fn take_probe(&mut self) -> bool {
        self.any_undecided() && !std::mem::replace(&mut self.is_probed, true)
    }

    /// The peer has responded for the first time to one that has left.
    pub fn decided(&mut self) {
        self.undecided = self.undecided.checked_sub(1).expect("an announcement was undecided");
    }

    /// One that was decided has its verdict, or has failed.
    pub fn ended(&mut self) {
        assert!(self.undecided < self.outstanding);
        self.outstanding -= 1;
    }

    pub fn set_peer_ready(&mut self, ready: bool) {
        self.peer_was_ready = ready;
    }
}
