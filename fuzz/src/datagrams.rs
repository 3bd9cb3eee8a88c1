//! The datagrams of rxd and efa. Two endpoints talk, and the input drops, repeats, rewrites and
//! invents what passes between them, and what the network says of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arbitrary::Unstructured;
use weft_api::{AddressFormat, Errno, Error, OpaqueAddressing, Result};
use weft_auth::Key;
use weft_reliable::{
    Arrival, Config, Datagrams, Delivery, Outlet, PeerTimeout, Policy, Provider, Receipt,
    ReliableTransport, Route,
};
use weft_transport::{LinkId, SharedBytes, Sink, Ticket, Transport};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Wire {
    elapsed: Duration,
    longest: usize,
    drawn: u8,
    is_reliable: bool,
    sent: VecDeque<(Vec<u8>, Option<Receipt>)>,
    arrived: Vec<Vec<u8>>,
    bounced: Option<Receipt>,
    delivered: Vec<Receipt>,
    unreachable: Option<Vec<u8>>,
}

impl Outlet for Wire {
    fn route(&mut self, address: &[u8]) -> Result<Route> {
        Ok(Route(address[0].into()))
    }

    fn release(&mut self, _route: Route) {}

    fn send(&mut self, _: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, _: bool) -> bool {
        let datagram = parts.concat();
        assert!(datagram.len() <= self.longest);
        self.sent.push_back((datagram, receipt));
        true
    }

    fn transmit(
        &mut self,
        to: Route,
        parts: [SharedBytes<'_>; 3],
        receipt: Receipt,
        more: bool,
    ) -> bool {
        let mut datagram = Vec::new();
        parts.iter().for_each(|part| part.append_to(&mut datagram));
        self.send(to, [&datagram, &[], &[]], Some(receipt), more)
    }

    fn entropy(&mut self) -> Result<[u8; 16]> {
        self.drawn = self.drawn.wrapping_sub(1);
        Ok([self.drawn; 16])
    }
}

impl Datagrams for Wire {
    fn now(&self) -> Instant {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        *EPOCH + self.elapsed
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        self
    }

    fn poll(&mut self, mut each: impl FnMut(&mut dyn Outlet, Arrival<'_>)) -> bool {
        if let Some(receipt) = self.bounced.take() {
            each(self, Arrival::Bounced(receipt));
            if self.is_reliable {
                each(self, Arrival::Failed(receipt, &Errno::EHOSTUNREACH.into()));
            }
        }
        for receipt in std::mem::take(&mut self.delivered) {
            each(self, Arrival::Delivered(receipt));
        }
        for datagram in std::mem::take(&mut self.arrived) {
            each(self, Arrival::Datagram(&datagram, None));
        }
        if let Some(quote) = self.unreachable.take() {
            each(self, Arrival::Unreachable(&quote));
        }
        false
    }

    fn arm(&mut self, _at_most: Option<Duration>) -> bool {
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("nobody sleeps")
    }
}

/// Checks that links are reported as the engine expects.
#[derive(Default)]
struct Links {
    connecting: BTreeSet<u32>,
    /// Each with its unconfirmed bytes, which only a write adds to.
    open: BTreeMap<u32, usize>,
    /// Those that this side has closed, until that is reported.
    closing: BTreeSet<u32>,
    awaits: bool,
    is_on_device: bool,
}

impl Sink for Links {
    fn opened(&mut self, link: LinkId, _peer: &[u8], _data: &[u8]) {
        self.connecting.remove(&link.0);
        assert!(self.open.insert(link.0, 0).is_none());
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        assert!(self.open.contains_key(&link.0) && !self.closing.contains(&link.0));
        assert!(!bytes.is_empty());
    }

    fn unconfirmed(&mut self, link: LinkId, len: usize) {
        // On a device, the peer's reset may take a confirmation back.
        let before = self.open.insert(link.0, len);
        assert!(before.is_some_and(|before| len <= before || self.is_on_device));
    }

    fn awaits_confirmation(&mut self, link: LinkId) -> bool {
        assert!(self.open.contains_key(&link.0));
        self.awaits
    }

    fn closed(&mut self, link: LinkId, _cause: Error) {
        self.closing.remove(&link.0);
        assert!(self.open.remove(&link.0).is_some() != self.connecting.remove(&link.0));
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn landed(&mut self, _link: LinkId, _len: usize) {
        unreachable!("there is no landing")
    }

    fn fetched(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {
        unreachable!("nothing is fetched")
    }

    fn rejected(&mut self, _link: LinkId, _data: &[u8]) {
        unreachable!("nothing is requested")
    }
}

struct Side {
    transport: ReliableTransport<Wire>,
    links: Links,
}

impl Side {
    fn new(number: u8, options: u8) -> Self {
        let config = Config {
            sender_len: 1,
            address: vec![number].into(),
            addressing: Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 }),
            delivery: if options & 1 == 0 { Delivery::Lossy } else { Delivery::Unordered },
            datagram: if options & 2 == 0 { 256 } else { 2000 },
            window: if options & 4 == 0 { 4096 } else { 64 << 10 },
            policy: Policy { provider: Provider::Rxd, timeout: PeerTimeout(Some(TIMEOUT)) },
            key: (options >> 5 == 7).then(|| Key::new(b"secret")),
        };
        let wire = Wire {
            longest: config.datagram,
            drawn: number << 7,
            is_reliable: options & 1 != 0,
            ..Wire::default()
        };
        Self {
            transport: ReliableTransport::new(wire, config).unwrap(),
            links: Links { is_on_device: options & 1 != 0, ..Links::default() },
        }
    }

    fn connect(&mut self, peer: u8) {
        let link = self.transport.connect(&[peer]).unwrap();
        assert!(!self.links.open.contains_key(&link.0) && self.links.connecting.insert(link.0));
    }

    fn pass_all(&mut self, to: &mut Self) {
        let Wire { sent, delivered, .. } = self.transport.below();
        delivered.extend(sent.iter().filter_map(|(_, receipt)| *receipt));
        to.transport.below().arrived.extend(sent.drain(..).map(|(datagram, _)| datagram));
        to.transport.progress(&mut to.links);
    }
}

pub fn run(input: &[u8]) {
    let Some((&options, script)) = input.split_first() else { return };
    let [mut first, mut second] = [0, 1].map(|number| Side::new(number, options));
    first.connect(1);
    for _ in 0..(options >> 3 & 3) {
        first.pass_all(&mut second);
        second.pass_all(&mut first);
    }
    let mut script = Unstructured::new(script);
    while let Ok(&[step]) = script.bytes(1) {
        let stepped = match step & 1 {
            0 => act(step >> 1, &mut script, &mut first, &mut second),
            _ => act(step >> 1, &mut script, &mut second, &mut first),
        };
        if stepped.is_err() {
            break;
        }
    }
}

fn act(
    step: u8,
    script: &mut Unstructured<'_>,
    side: &mut Side,
    other: &mut Side,
) -> arbitrary::Result<()> {
    let Side { transport, links } = side;
    let link = links.open.keys().last().copied().map(LinkId);
    let wire = transport.below();
    match step % 15 {
        0 => side.pass_all(other),
        1 => {
            let len = usize::from(script.arbitrary::<u8>()?) << (step / 24);
            if let Some(mut last) = links.open.last_entry() {
                let (link, more) = (LinkId(*last.key()), step & 16 != 0);
                *last.get_mut() += transport.write(link, b"head", &vec![7; len], more).taken;
            }
            links.awaits = step & 32 == 0;
        }
        2 => wire.bounced = wire.sent.pop_front().and_then(|(_, receipt)| receipt),
        3 => drop(wire.sent.pop_front()),
        4 => wire.sent.extend(wire.sent.front().cloned()),
        5 => other.transport.below().arrived.extend(wire.sent.pop_back().map(|sent| sent.0)),
        6 => {
            let (at, len) = (script.int_in_range(0..=127)?, script.int_in_range(1..=8)?);
            let bytes = script.bytes(len)?;
            if let Some((datagram, _)) = wire.sent.front_mut() {
                datagram.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old ^= new);
            }
        }
        7 => {
            let (keep, len) = (script.int_in_range(0..=127)?, script.int_in_range(0..=127)?);
            let mut datagram = wire.sent.pop_front().map(|sent| sent.0).unwrap_or_default();
            datagram.truncate(keep);
            datagram.extend(script.bytes(len)?);
            other.transport.below().arrived.push(datagram);
        }
        8 => {
            wire.elapsed += Duration::from_micros(1 << script.int_in_range(0..=24)?);
            transport.progress(links);
        }
        9 => transport.upkeep(Instant::now(), links),
        10 => {
            links.closing.extend(link.map(|link| link.0));
            link.into_iter().for_each(|link| transport.close(link));
        }
        11 => {
            let mut quote = wire.sent.pop_front().map(|sent| sent.0).unwrap_or_default();
            quote.truncate(script.int_in_range(0..=28)?);
            wire.unreachable = Some(quote);
        }
        12 => transport.admit_callers(step & 16 != 0),
        13 => transport.part(),
        _ => side.connect(other.transport.address()[0]),
    }
    Ok(())
}
