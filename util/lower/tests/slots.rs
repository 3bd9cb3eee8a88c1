//! The slots' states, over udp on loopback. ofi_rxm's and ofi_rxd's tests put them on providers
//! that demand registration, prefixes and contexts.

use std::time::{Duration, Instant};

use weft_api::*;
use weft_lower::*;

const LAYOUT: Layout = Layout { receives: 3, sends: 2, capacity: 100 };

/// Two endpoints on one queue, whose owners are 0 and 1.
struct Pair {
    ends: [LowerEndpoint; 2],
    peers: [PeerId; 2],
    queue: LowerQueue,
}

impl Pair {
    fn open() -> Self {
        let mut registry = Registry::builder();
        registry.provider(weft_udp::provider());
        let registry = registry.build();
        let query =
            Query { node: Some("127.0.0.1"), flags: QueryFlags::SOURCE, ..Query::default() };
        let info = registry.offers(&query).unwrap().remove(0);
        // SAFETY: it stays with this thread.
        let domain = unsafe { LowerDomain::open(registry.fabric(&info.fabric).unwrap(), info) };
        let domain = domain.unwrap();
        let (queue, vector) =
            (domain.queue(0).unwrap(), domain.address_vector(&AvAttr::default()).unwrap());
        let (addresses, receives) = (Some(&vector), Some(&queue));
        let bindings = Bindings { addresses, events: None, transmits: &queue, receives };
        let ends = [0, 1].map(|owner| {
            let bare = domain.endpoint(domain.info(), Token(0), bindings).unwrap();
            let mut end = bare.with_slots(&domain, LAYOUT, owner).unwrap();
            end.receives.post(drop).unwrap();
            end
        });
        let peers = ends.each_ref().map(|end| {
            let address = end.transmits.endpoint().unwrap().address().unwrap();
            vector.insert(&address, AvFlags::empty()).unwrap()
        });
        Self { ends, peers, queue }
    }

    fn send(&mut self, parts: &[&[u8]]) -> Result<usize> {
        let parts: Vec<_> = parts.iter().map(|&part| part.into()).collect();
        self.ends[0].transmits.send(&parts, self.peers[1], Flags::empty())
    }

    /// Waits for that many completions, and returns those of the sender and of the receiver.
    fn completions(&self, count: usize) -> (Vec<Completed>, Vec<Completed>) {
        let (start, mut all) = (Instant::now(), Vec::new());
        while all.len() < count {
            assert!(start.elapsed() < Duration::from_secs(10), "only {all:?} came");
            self.queue.read::<4>(|completed| all.push(completed));
        }
        // SAFETY: both endpoints are alive, and post only through their slots.
        all.into_iter().partition(|completed| unsafe { completed.owner() } == Some(0))
    }

    /// Sends a message, and returns the slot in which it has arrived.
    fn pass(&mut self, message: &[u8]) -> usize {
        self.send(&[message]).unwrap();
        let (mut sent, mut arrived) = self.completions(2);
        self.ends[0].transmits.complete(sent.remove(0)).unwrap();
        self.ends[1].receives.complete(arrived.remove(0)).unwrap().0
    }
}

#[test]
fn a_completion_is_taken_only_by_its_own_slots() {
    let mut pair = Pair::open();
    let slot = pair.send(&[b"two ", b"", b"parts"]).unwrap();
    let (mut sent, mut arrived) = pair.completions(2);
    let [sender, receiver] = &mut pair.ends;
    let sent = sender.receives.complete(sent.remove(0)).unwrap_err();
    let sent = receiver.transmits.complete(sent).unwrap_err();
    assert_eq!(sender.transmits.complete(sent).unwrap().0, slot);
    assert!(sender.transmits.is_idle());

    assert_eq!(receiver.receives.received(0), None);
    let arrived = receiver.transmits.complete(arrived.remove(0)).unwrap_err();
    assert_eq!(receiver.receives.complete(arrived).unwrap().0, 0);
    assert_eq!(receiver.receives.received(0), Some(&b"two parts"[..]));
}

#[test]
fn slots_are_used_again_and_again() {
    let mut pair = Pair::open();
    for len in 0..=LAYOUT.capacity {
        let slot = pair.pass(&vec![len as u8; len]);
        let receives = &mut pair.ends[1].receives;
        assert_eq!(receives.received(slot).unwrap(), vec![len as u8; len]);
        receives.recycle(slot);
        assert_eq!(receives.received(slot), None);
        receives.post(|posted| assert_eq!(posted, slot)).unwrap();
    }
}

#[test]
fn a_send_that_is_refused_costs_no_slot() {
    let mut pair = Pair::open();
    let nobody = PeerId(999);
    pair.ends[0].transmits.send(&[], nobody, Flags::empty()).unwrap_err();
    assert!(pair.ends[0].transmits.is_idle());
    assert_eq!([(); 3].map(|()| pair.send(&[b"x"])), [Ok(0), Ok(1), Err(Errno::EAGAIN.into())]);
}

#[test]
fn what_has_arrived_outlives_the_endpoint() {
    let mut pair = Pair::open();
    let slot = pair.pass(b"kept");
    let end = &mut pair.ends[1];
    let address = end.transmits.endpoint().unwrap().address().unwrap().to_socket().unwrap();
    end.close();
    std::net::UdpSocket::bind(address).expect("the endpoint is closed");
    assert_eq!(end.receives.received(slot), Some(&b"kept"[..]));
    end.receives.recycle(slot);
    assert_eq!(end.receives.post(drop), Err(Errno::ENOTCONN.into()));
}

#[test]
#[should_panic = "recycled while Posted"]
fn a_receive_slot_cannot_be_taken_from_the_provider() {
    Pair::open().ends[0].receives.recycle(0);
}

#[test]
#[should_panic = "Posted"]
fn a_send_slot_cannot_be_written_while_the_provider_has_it() {
    let mut pair = Pair::open();
    let slot = pair.send(&[b"x"]).unwrap();
    pair.ends[0].transmits.buffer(slot, 1);
}
