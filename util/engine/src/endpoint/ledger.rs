//! What went each way on links that broke, so that a later link can tell whether anything was lost.
//!
//! A sender counts its messages and writes to a peer over all their links, and gives that count in
//! each claim to a route. The receiver compares it with its own, and answers with the difference.

use hashbrown::HashMap;

use crate::link::{Link, Peer};
use crate::wire::{RouteClaim, Tally};

/// How many senders are remembered at least. A server meets any number of clients that die.
const SENDERS: usize = 32 << 10;

/// Our side of the count with one peer, up to a link's start or its end.
#[derive(Clone, Copy, Default)]
pub struct Account {
    pub tally: Tally,
    /// Whether the peer has yet to say what it lacks of those.
    pub is_open: bool,
    /// Whether its side had not acknowledged some bytes that were reported as sent.
    was_at_risk: bool,
    /// How many links have broken before the answer came.
    pub unanswered: u8,
}

impl Account {
    /// The account after a route that began with this one has broken, and failed that many writes.
    pub fn after(self, link: &Link, writes: u64) -> Self {
        let has_restarted = self.has_restarted(link);
        let earlier = if has_restarted { 0 } else { self.tally.count };
        let count = earlier + link.sender.messages_posted() + link.sender.carried_writes + writes;
        let incarnation = match link.peer_incarnation() {
            0 => self.tally.incarnation,
            heard => heard,
        };
        Self {
            tally: Tally { incarnation, count },
            is_open: count > 0,
            was_at_risk: link.sender.confirmations.reported_at_risk() > 0 || self.is_in_doubt(),
            unanswered: if self.is_open { self.unanswered.saturating_add(1) } else { 0 },
        }
    }

    /// Whether bytes that were reported as sent are neither acknowledged nor answered for.
    pub fn is_in_doubt(self) -> bool {
        self.is_open && self.was_at_risk
    }

    fn has_restarted(self, link: &Link) -> bool {
        let (before, now) = (self.tally.incarnation, link.peer_incarnation());
        before != 0 && now != 0 && before != now
    }

    /// Whether something may have been lost that an answer on this link does not count: it went to
    /// the peer's predecessor, or an earlier answer counted it.
    pub fn has_hidden_loss(self, link: &Link) -> bool {
        self.was_at_risk && (self.has_restarted(link) || self.unanswered > 0)
    }
}

#[derive(Clone, Copy)]
struct Received {
    /// Of the claim to the last link that is counted.
    number: usize,
    count: u64,
}

#[derive(Default)]
pub struct Ledger {
    sent: HashMap<Peer, Account>,
    /// By the incarnation and the alias in the sender's claims: the newer ones, then the older.
    received: [HashMap<(u64, u64), Received>; 2],
}

impl Ledger {
    pub fn account(&self, peer: Peer) -> Account {
        self.sent.get(&peer).copied().unwrap_or_default()
    }

    pub fn set_account(&mut self, peer: Peer, account: Account) {
        self.sent.insert(peer, account);
    }

    pub fn forget_account(&mut self, peer: Peer) {
        self.sent.remove(&peer);
    }

    fn find(&self, claim: RouteClaim) -> Option<Received> {
        self.received.iter().find_map(|map| map.get(&(claim.incarnation, claim.alias))).copied()
    }

    /// A link that the peer had claimed will bring nothing more.
    pub fn note_received(&mut self, claim: RouteClaim, link: &Link) {
        if self.find(claim).is_some_and(|known| known.number >= claim.number) {
            return;
        }
        if self.received[0].len() >= SENDERS {
            self.received = [HashMap::new(), std::mem::take(&mut self.received[0])];
        }
        let count = claim
            .earlier
            .count
            .saturating_add(link.receiver.whole_messages() + link.receiver.carried_writes);
        let received = Received { number: claim.number, count };
        self.received[0].insert((claim.incarnation, claim.alias), received);
    }

    /// How many of the earlier messages that a claim counts have not arrived.
    pub fn lost_before(&self, claim: RouteClaim) -> u64 {
        claim.earlier.count.saturating_sub(self.find(claim).map_or(0, |known| known.count))
    }
}
