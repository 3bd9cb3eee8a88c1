//! One life of an endpoint, and all that its application has seen.

use std::time::Instant;

use weft_api::{Buffers, Context, Errno, Flags, Message, PeerId};
use weft_engine::by_hand;
use weft_transport_kit::pattern;

use crate::peer::{Entry, Peer};

pub const LONGEST: usize = 6000;
/// The contexts of receives start here, and those of sends at one.
const FIRST_RECEIVE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Polling,
    /// Only its service thread runs.
    Away,
    /// Nothing of it runs, until then.
    Stopped(Instant),
    Parting,
    Closed,
    Killed,
}

#[derive(Debug)]
pub struct Send {
    /// The message's number in the job, with which its payload starts.
    pub number: usize,
    pub to: u16,
    pub len: usize,
    pub is_inject: bool,
    /// Whether the application was told that it is sent.
    pub is_reported: bool,
    pub has_failed: bool,
}

/// A message that has arrived whole.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub number: usize,
    /// The place of its completion in the queue.
    pub place: usize,
}

/// An error of a receive, or one without a context.
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    /// `None` for an inject that has failed.
    pub peer: Option<u16>,
    pub is_incoming: bool,
    pub place: usize,
}

pub struct Process {
    /// Declared first, so that it closes before its buffers go.
    peer: Option<Peer>,
    pub address: u16,
    pub activity: Activity,
    pub sends: Vec<Send>,
    /// For each receive, in the order of posting.
    pub arrivals: Vec<Option<Arrival>>,
    pub alarms: Vec<Alarm>,
    payloads: Vec<Vec<u8>>,
    rooms: Vec<Vec<u8>>,
    waiting: usize,
    entries: usize,
}

fn payload(number: usize, len: usize) -> Vec<u8> {
    [&number.to_ne_bytes()[..], pattern(number, len - size_of::<usize>())].concat()
}

impl Process {
    pub fn new(peer: Peer, address: u16) -> Self {
        let (sends, arrivals, alarms, payloads, rooms) = Default::default();
        let (peer, activity) = (Some(peer), Activity::Polling);
        Self {
            peer,
            address,
            activity,
            sends,
            arrivals,
            alarms,
            payloads,
            rooms,
            waiting: 0,
            entries: 0,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.peer.is_none()
    }

    pub fn end(&mut self, how: Activity) {
        (self.peer, self.activity) = (None, how);
    }

    /// Says whether the call was accepted.
    pub fn send(&mut self, number: usize, to: u16, len: usize, is_inject: bool) -> bool {
        let (endpoint, peer) = (&self.peer.as_ref().unwrap().endpoint, PeerId(to.into()));
        let mut bytes = payload(number, len);
        let outcome = if is_inject {
            endpoint.inject(&bytes, peer, 0, 0, Flags::empty())
        } else {
            let (segments, context) = ([(&mut bytes[..]).into()], Context(self.sends.len() + 1));
            self.payloads.push(bytes);
            // SAFETY: see `peer`.
            unsafe { endpoint.send(&Message::new(Buffers::new(&segments), peer, context)) }
        };
        match outcome {
            Ok(()) => {
                let (is_reported, has_failed) = (is_inject, false);
                self.sends.push(Send { number, to, len, is_inject, is_reported, has_failed });
            }
            Err(ref error) => assert_eq!(error.errno(), Errno::EAGAIN, "{error}"),
        }
        outcome.is_ok()
    }

    /// Posts receives until that many wait.
    pub fn keep_posted(&mut self, count: usize) {
        while self.waiting < count {
            let (mut room, context) = (vec![0; LONGEST], Context(FIRST_RECEIVE + self.rooms.len()));
            let segments = [(&mut room[..]).into()];
            self.rooms.push(room);
            self.arrivals.push(None);
            let message = Message::new(Buffers::new(&segments), PeerId::ANY, context);
            // SAFETY: see `peer`.
            unsafe { self.peer.as_ref().unwrap().endpoint.recv(&message) }.unwrap();
            self.waiting += 1;
        }
    }

    /// Lets it run for a moment. Says whether anything has completed.
    pub fn run(&mut self, now: Instant) -> bool {
        if matches!(self.activity, Activity::Stopped(until) if until <= now) {
            self.activity = Activity::Polling;
        }
        let Some(peer) = &self.peer else { return false };
        let before = self.entries;
        match self.activity {
            Activity::Polling => {
                by_hand::visit(&peer.endpoint, now, false);
                while let entries @ [_, ..] = &self.peer.as_ref().unwrap().read()[..] {
                    entries.iter().for_each(|&entry| self.note(entry));
                }
            }
            Activity::Away => by_hand::visit(&peer.endpoint, now, true),
            Activity::Parting if by_hand::part(&peer.endpoint, now) => self.end(Activity::Closed),
            _ => {}
        }
        self.entries > before
    }

    fn note(&mut self, Entry { completion, source, error }: Entry) {
        let (place, is_incoming) = (self.entries, completion.flags.contains(Flags::RECV));
        let peer = (source != PeerId::ANY).then_some(source.0 as u16);
        self.entries += 1;
        if error.is_some() && (is_incoming || completion.context.0 == 0) {
            self.alarms.push(Alarm { peer, is_incoming, place });
        }
        if let Some(receive) = completion.context.0.checked_sub(FIRST_RECEIVE) {
            let room = std::mem::take(&mut self.rooms[receive]);
            let number = usize::from_ne_bytes(*room.first_chunk().expect("it completes once"));
            self.waiting -= 1;
            if error.is_none() {
                assert!(room[..completion.len] == payload(number, completion.len), "wrong bytes");
                self.arrivals[receive] = Some(Arrival { number, place });
            }
        } else if let Some(send) = completion.context.0.checked_sub(1) {
            let send = &mut self.sends[send];
            assert!(!send.is_reported && !send.has_failed, "{send:?} has completed twice");
            (send.is_reported, send.has_failed) = (error.is_none(), error.is_some());
        }
    }
}
