//! What the clauses of a contract are made of: endpoints, and waiting for them.

use std::time::{Duration, Instant};

use weft_api::Address;
use weft_transport::{LinkId, Network};

use super::{Contract, say_skipped};
use crate::Node;

/// Far longer than anything here takes, so that a hang fails instead.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long something must fail to happen before it counts as never happening.
const A_WHILE: Duration = Duration::from_millis(50);

/// An endpoint, and its number for the link under test.
pub struct End {
    pub node: Node,
    pub link: LinkId,
}

impl End {
    pub fn sent(&self) -> usize {
        self.node.sent(self.link)
    }

    pub fn received(&self) -> usize {
        self.node.received(self.link)
    }

    /// How many of the bytes sent are confirmed.
    pub fn confirmed(&self) -> usize {
        self.sent().saturating_sub(self.node.record.link(self.link).unconfirmed.unwrap_or(0))
    }

    pub fn has_closed(&self) -> bool {
        self.node.cause(self.link).is_some()
    }

    /// Writes on towards `total` bytes, and says whether all have been taken.
    pub fn write_up_to(&mut self, total: usize) -> bool {
        let left = (total - self.sent()).min(1 << 20);
        left == 0 || self.node.write(self.link, left.min(16), left - left.min(16)) == left
    }

    #[track_caller]
    pub fn assert_received(&self, len: usize) {
        assert_eq!(self.received(), len, "bytes were lost or doubled");
        assert!(self.node.is_intact(self.link), "bytes were changed or reordered");
    }
}

pub struct Bench<'a> {
    contract: &'a Contract<'a>,
    clause: &'static str,
}

impl<'a> Bench<'a> {
    pub fn new(contract: &'a Contract<'a>, clause: &'static str) -> Self {
        Self { contract, clause }
    }

    pub fn skip(&self, reason: &str) {
        say_skipped(self.clause, reason);
    }

    pub fn demands_direct_transfers(&self) -> bool {
        self.contract.direct
    }

    /// Where regions are registered. Without that, the clause is skipped.
    pub fn network(&self) -> Option<&'a dyn Network> {
        if self.contract.network.is_none() {
            self.skip("the transport has no memory plane");
        }
        self.contract.network
    }

    pub fn demands_admission(&self) -> bool {
        self.contract.admission
    }

    pub fn now(&self) -> Instant {
        self.contract.clock.now()
    }

    pub fn open(&self) -> Node {
        Node::new((self.contract.open)())
    }

    /// A way to open an endpoint at an address. Without one, the clause is skipped.
    pub fn reopener(&self) -> Option<impl Fn(&Address) -> Node> {
        let reopen = self.contract.reopen.as_ref();
        if reopen.is_none() {
            self.skip("no way was given to open an endpoint at an address");
        }
        reopen.map(|reopen| move |address: &Address| Node::new(reopen(address)))
    }

    /// What a polling application and the service thread do between them.
    pub fn poll(&self, node: &mut Node) {
        node.progress();
        node.upkeep_if_due(self.now());
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut is_done: impl FnMut() -> bool) {
        let start = self.now();
        while !is_done() {
            assert!(self.now() - start < PATIENCE, "waited in vain until {what}");
            self.contract.clock.wait();
        }
    }

    pub fn for_a_while(&self, mut action: impl FnMut()) {
        let start = self.now();
        self.until("a while has passed", || {
            action();
            self.now() - start > A_WHILE
        });
    }

    /// Polls both ends until `step`, which may also act, is satisfied.
    #[track_caller]
    pub fn run(
        &self,
        what: &str,
        (a, b): (&mut End, &mut End),
        mut step: impl FnMut(&mut End, &mut End) -> bool,
    ) {
        self.until(what, || {
            step(a, b) || {
                self.poll(&mut a.node);
                self.poll(&mut b.node);
                false
            }
        });
    }

    /// Opens a link, and gives each side's number for it.
    #[track_caller]
    pub fn join(&self, caller: &mut Node, callee: &mut Node) -> (LinkId, LinkId) {
        let known = callee.record.opened_links().len();
        let link = caller.connect(&callee.transport.address());
        self.until("the link opens at both ends", || {
            self.poll(caller);
            self.poll(callee);
            assert_eq!(caller.cause(link), None, "the call failed");
            caller.record.link(link).is_open() && callee.record.opened_links().len() > known
        });
        (link, callee.record.opened_links().nth(known).expect("it has opened").id)
    }

    /// A caller and its callee.
    #[track_caller]
    pub fn pair(&self) -> (End, End) {
        let (mut a, mut b) = (self.open(), self.open());
        let (ours, theirs) = self.join(&mut a, &mut b);
        (End { node: a, link: ours }, End { node: b, link: theirs })
    }

    /// Sends `len` more bytes each way, and checks them.
    #[track_caller]
    pub fn exchange(&self, a: &mut End, b: &mut End, len: usize) {
        let (from_a, from_b) = (a.sent() + len, b.sent() + len);
        self.run("bytes have gone both ways", (a, b), |a, b| {
            a.write_up_to(from_a);
            b.write_up_to(from_b);
            b.received() >= from_a && a.received() >= from_b
        });
        a.assert_received(from_b);
        b.assert_received(from_a);
    }

    /// Writes, with only this end polled, until nothing has been taken for a while.
    #[track_caller]
    pub fn fill(&self, end: &mut End) {
        let mut last_taken = self.now();
        self.until("the link is full", || {
            if end.node.write(end.link, 24, 100_000) > 0 {
                last_taken = self.now();
            }
            assert!(end.sent() < 128 << 20, "the link takes bytes without limit");
            self.poll(&mut end.node);
            self.now() - last_taken > A_WHILE
        });
    }
}
