//! Futures, streams, leases, pools and endpoints that are dropped at seeded random points. Every
//! message must come once and in order, and AddressSanitizer watches the rest.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

use fastrand::Rng;
use weft::{
    Batch, Buffer, Envelope, Handle, Lease, Messages, OwnedOperation, Peer, Pool, Received, Rights,
    Shared,
};

use crate::{PATIENCE, PROVIDERS, Side, sides};

const STEPS: usize = 400;
const LENGTHS: [usize; 5] = [8, 8, 8, 5000, 600_000];
const ROOM: usize = 600_000;
const TAGS: u64 = 3;

/// One side's memory. It is on the heap, so that the sanitizer knows when it is freed.
struct Memory<'a>(&'a Side, Option<Pool>);

impl Memory<'_> {
    fn buffer(&mut self, len: usize, random: &mut Rng) -> Buffer {
        let pool = self
            .1
            .get_or_insert_with(|| Pool::from_owner(&self.0.domain, vec![0; 4 * ROOM]).unwrap());
        random.bool().then(|| pool.take(len).ok()).flatten().unwrap_or_else(|| Buffer::zeroed(len))
    }
}

/// One receive after another, or a stream.
enum Taker<'a> {
    Receive(OwnedOperation<Received>),
    /// With whether it has given a message out, and so would post again behind later receives.
    Stream(Messages<'a, Shared>, bool),
}

struct Game<'a> {
    random: Rng,
    sides: &'a [Side; 2],
    memory: [Memory<'a>; 2],
    /// The receiver knows only the first.
    senders: [Handle; 2],
    /// How many of each sender and tag have been sent, and taken.
    sent: [[u32; TAGS as usize]; 2],
    taken: [[u32; TAGS as usize]; 2],
    /// In the order of their posting. Only the first is taken from, so each sender's tag must come in order.
    takers: VecDeque<Taker<'a>>,
    leases: Vec<Lease>,
    /// Endpoints that come and go, and what they have under way.
    extras: Vec<Handle>,
    batches: Vec<OwnedOperation<Batch>>,
}

impl Game<'_> {
    fn send(&mut self) {
        let (tag, len) = (self.random.u64(..TAGS), self.random.choice(LENGTHS).unwrap());
        let mut buffer = self.memory[0].buffer(len, &mut self.random);
        let sender = self.random.usize(..2);
        let number =
            (u64::from(self.sent[sender][tag as usize]) << 8 | sender as u64).to_le_bytes();
        self.sent[sender][tag as usize] += 1;
        buffer[..8].copy_from_slice(&number);
        buffer[len - 8..].copy_from_slice(&number);
        drop(self.senders[sender].send(self.sides[0].other.tag(tag), buffer));
    }

    fn envelope(&mut self) -> Envelope {
        let sender = self.random.choice([Peer::ANY, self.sides[1].other]).unwrap();
        sender.tag(self.random.u64(..TAGS)).ignoring(self.random.choice([0, 1, 3, 3]).unwrap())
    }

    fn post(&mut self) {
        let (from, buffer) = (self.envelope(), self.memory[1].buffer(ROOM, &mut self.random));
        let endpoint = &self.sides[1].endpoint;
        self.takers.pop_front_if(|first| matches!(first, Taker::Stream(_, true)));
        self.takers.push_back(match self.takers.is_empty() && self.random.u8(..4) == 0 {
            true => Taker::Stream(endpoint.messages(from, buffer), false),
            false => Taker::Receive(endpoint.recv(from, buffer)),
        });
    }

    fn take(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        let message = match self.takers.front_mut() {
            Some(Taker::Receive(receive)) => Pin::new(receive).poll(context).map(Some),
            Some(Taker::Stream(stream, _)) => {
                futures_core::Stream::poll_next(Pin::new(stream), context)
            }
            None => return,
        };
        if let std::task::Poll::Ready(Some(message)) = message {
            self.check(&message.unwrap());
            match self.takers.make_contiguous() {
                [Taker::Stream(_, has_given)] => *has_given = true,
                _ => drop(self.takers.pop_front()),
            }
        }
    }

    fn check(&mut self, Received { buffer, tag, .. }: &Received) {
        let taken = &mut self.taken[usize::from(buffer[0])][*tag as usize];
        let expected = (u64::from(*taken) << 8 | u64::from(buffer[0])).to_le_bytes();
        assert_eq!([&buffer[..8], &buffer[buffer.len() - 8..]], [expected; 2], "tag {tag}");
        *taken += 1;
    }

    fn transfer(&mut self) {
        let Some(lease) = self.random.choice(&self.leases) else { return };
        let mut batch = Batch::new();
        for &key in lease.keys() {
            let page = self.memory[0].buffer(key.size(), &mut self.random);
            if self.random.bool() {
                batch.write(key, page)
            } else {
                batch.read(key, page)
            };
        }
        let endpoint = self.random.choice(&self.extras).unwrap_or(&self.sides[0].endpoint);
        self.batches.push(endpoint.submit(self.sides[0].other, batch));
    }

    fn step(&mut self) {
        fn drop_one<T>(items: &mut Vec<T>, random: &mut Rng) -> Option<T> {
            (!items.is_empty()).then(|| items.swap_remove(random.usize(..items.len())))
        }
        let random = &mut self.random;
        match random.u8(..24) {
            0..4 => self.send(),
            4..8 => self.post(),
            8..12 => self.take(),
            12..15 => drop(self.takers.remove(random.usize(..=self.takers.len()))),
            15 => {
                let pages = [(); 3]
                    .map(|()| self.memory[1].buffer(random.choice(LENGTHS).unwrap(), random));
                self.leases.push(self.sides[1].domain.lease(pages, Rights::ReadWrite).unwrap());
            }
            // What comes back is written to, which a late access would race with.
            16 => drop_one(&mut self.leases, random)
                .into_iter()
                .flat_map(Lease::end)
                .for_each(|mut it| it.fill(1)),
            17 => self.transfer(),
            18 => drop(drop_one(&mut self.batches, random)),
            19 => self.memory[random.usize(..2)].1 = None,
            20 if self.extras.len() < 2 => {
                self.extras.push(self.sides[0].domain.endpoint().unwrap())
            }
            20 => drop(drop_one(&mut self.extras, random)),
            21 => self.sides[1].endpoint.progress(),
            _ => self.senders[random.usize(..2)].progress(),
        }
    }

    fn finish(mut self) {
        self.takers.clear();
        let mut rest =
            self.sides[1].endpoint.messages(Peer::ANY.tag(0).ignoring(3), Buffer::zeroed(ROOM));
        let start = Instant::now();
        while self.taken != self.sent {
            assert!(start.elapsed() < PATIENCE, "{:?} of {:?} have come", self.taken, self.sent);
            self.senders.iter().for_each(|sender| sender.progress());
            if let Some(message) = rest.wait_for(Default::default()).unwrap() {
                self.check(&message);
                rest.recycle(message.buffer);
            }
        }
        assert!(rest.wait_for(Default::default()).unwrap().is_none());
    }
}

#[test]
fn whatever_is_dropped_no_message_is_lost() {
    let seeds = std::env::var("WEFT_SEEDS").map_or(6, |count| count.trim().parse().unwrap());
    for (provider, seed) in
        PROVIDERS.into_iter().flat_map(|it| (0..seeds).map(move |seed| (it, seed)))
    {
        println!("{provider}, seed {seed}");
        let sides = &sides(provider);
        let mut game = Game {
            random: Rng::with_seed(seed),
            sides,
            memory: sides.each_ref().map(|side| Memory(side, None)),
            senders: [sides[0].endpoint.clone(), sides[0].domain.endpoint().unwrap()],
            sent: Default::default(),
            taken: Default::default(),
            takers: VecDeque::new(),
            leases: Vec::new(),
            extras: Vec::new(),
            batches: Vec::new(),
        };
        (0..STEPS).for_each(|_| game.step());
        game.finish();
    }
}
