//! When the kernel is asked how much of a link's output would outlive the process.
//!
//! A socket is reset if its process ends with input unread, or if input comes later, and that
//! purges what is unsent. So a byte is confirmed once it is sent, and after parting once it is
//! acknowledged. The kernel has no event for either: a link is asked once after its writes, and
//! then at growing pauses for as long as some of them are awaited.

use std::time::{Duration, Instant};

use weft_transport::{LinkId, Sink};

use crate::links::Links;

/// The shortest and longest pause between two questions, for one who polls.
const POLLING: (Duration, Duration) = (Duration::from_micros(5), Duration::from_millis(1));
/// The same for a sleeper, who is woken for each.
const SLEEPING: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(20));
/// The same for the service thread, whose visits interrupt the application.
const ABSENT: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(100));

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    is_written: bool,
    /// The last figure, while the link is in `waiting`.
    figure: Option<usize>,
}

#[derive(Debug)]
pub struct Confirmations {
    /// By link number.
    entries: Vec<Entry>,
    /// Links that have taken bytes since they were last asked.
    written: Vec<LinkId>,
    /// Links whose last figure was not zero.
    waiting: Vec<LinkId>,
    /// When the waiting links were last asked, and when one of their figures last changed.
    asked: Instant,
    changed: Instant,
    is_parting: bool,
}

impl Confirmations {
    pub fn new(now: Instant) -> Self {
        Self {
            entries: Vec::new(),
            written: Vec::new(),
            waiting: Vec::new(),
            asked: now,
            changed: now,
            is_parting: false,
        }
    }

    pub fn is_parting(&self) -> bool {
        self.is_parting
    }

    /// A link has taken bytes.
    #[inline]
    pub fn note_write(&mut self, id: LinkId) {
        if !self.entries.get(id.0 as usize).is_some_and(|entry| entry.is_written) {
            self.add(id);
        }
    }

    fn add(&mut self, id: LinkId) {
        let index = id.0 as usize;
        if self.entries.len() <= index {
            self.entries.resize(index + 1, Entry::default());
        }
        if !std::mem::replace(&mut self.entries[index].is_written, true) {
            self.written.push(id);
        }
    }

    /// From now on only acknowledged bytes count, and each figure is given, awaited or not.
    pub fn part(&mut self, links: &Links) {
        self.is_parting = true;
        links.open_ids().for_each(|id| self.add(id));
    }

    /// Gives the figures that are due in a poll. All are after a sleep.
    #[inline]
    pub fn poll(&mut self, has_slept: bool, links: &mut Links, sink: &mut dyn Sink) {
        if !self.waiting.is_empty() {
            let now = Instant::now();
            if has_slept || self.is_parting || now >= self.asked + self.pause(POLLING) {
                self.ask_waiting(now, links, sink);
            }
        }
        if !self.written.is_empty() {
            self.ask_written(links, sink);
        }
    }

    /// Gives all figures that are awaited.
    pub fn upkeep(&mut self, now: Instant, links: &mut Links, sink: &mut dyn Sink) {
        self.ask_waiting(now, links, sink);
        self.ask_written(links, sink);
    }

    pub fn deadline(&self) -> Option<Instant> {
        if !self.written.is_empty() {
            return Some(Instant::now() + ABSENT.0);
        }
        (!self.waiting.is_empty()).then(|| self.asked + self.pause(ABSENT))
    }

    /// Whether the next poll has figures to give.
    pub fn has_work(&self) -> bool {
        !self.written.is_empty()
    }

    /// After how long a sleeper has to poll again.
    pub fn longest_sleep(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then(|| self.pause(SLEEPING))
    }

    /// A part of the time for which nothing has changed, and longer if there are many to ask.
    fn pause(&self, (shortest, longest): (Duration, Duration)) -> Duration {
        let quiet = self.asked.saturating_duration_since(self.changed);
        (quiet / 4).max(POLLING.0 * self.waiting.len() as u32).clamp(shortest, longest)
    }

    /// Gives a link's figure if it is wanted. Returns it if it has further to fall.
    #[inline]
    fn ask(&self, id: LinkId, links: &mut Links, sink: &mut dyn Sink) -> Option<usize> {
        let link = links.get(id)?;
        let figure = match self.is_parting {
            true => link.unacknowledged(),
            false => sink.awaits_confirmation(id).then(|| link.unsent())?,
        };
        sink.unconfirmed(id, figure);
        (figure > 0).then_some(figure)
    }

    fn ask_written(&mut self, links: &mut Links, sink: &mut dyn Sink) {
        for index in 0..self.written.len() {
            let id = self.written[index];
            let figure = self.ask(id, links, sink);
            let entry = &mut self.entries[id.0 as usize];
            entry.is_written = false;
            if figure.is_some() {
                if std::mem::replace(&mut entry.figure, figure).is_none() {
                    self.waiting.push(id);
                }
                self.changed = Instant::now();
            }
        }
        self.written.clear();
    }

    fn ask_waiting(&mut self, now: Instant, links: &mut Links, sink: &mut dyn Sink) {
        self.asked = now;
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&id| {
            let index = id.0 as usize;
            // It is about to be asked anyway.
            if self.entries[index].is_written {
                self.entries[index].figure = None;
                return false;
            }
            let figure = self.ask(id, links, sink);
            if std::mem::replace(&mut self.entries[index].figure, figure) != figure {
                self.changed = now;
            }
            figure.is_some()
        });
        self.waiting = waiting;
    }
}
