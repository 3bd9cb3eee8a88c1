//! Writes that take several records, the pool that they share, and the links that had no room.

use weft_transport::SharedBytes;

use crate::endpoint_segment::EndpointSegment;
use crate::link::Link;
use crate::links::Links;
use crate::pool::Pool;

/// A link's ring when a write to it was cut short. It is blocked until more is written.
#[derive(Clone, Copy)]
struct Blocked {
    /// The lines written.
    written: u64,
    /// How many of them the peer had consumed.
    consumed: u64,
}

impl Blocked {
    fn still_holds(self, link: &mut Link) -> bool {
        link.channel().lines_written() == self.written
    }
}

pub struct Sender {
    pool: Pool,
    /// By link number. Set for exactly the links in `listed`.
    blocked: Vec<Option<Blocked>>,
    /// The links that are blocked, and some that have been written to since.
    listed: Vec<usize>,
}

impl Sender {
    pub fn new() -> Self {
        Self { pool: Pool::new(), blocked: Vec::new(), listed: Vec::new() }
    }

    /// Writes all of a frame as one piece, or nothing.
    #[inline(always)]
    pub fn write_piece(
        &mut self,
        link: &mut Link,
        own: &EndpointSegment,
        head: &[u8],
        body: SharedBytes<'_>,
    ) -> bool {
        let is_written = link.channel().write_piece(own, &mut self.pool, head, body);
        if is_written {
            link.notify_peer();
            own.beat();
            link.channel().prepare_pool(own, &mut self.pool, head.len() + body.len());
        }
        is_written
    }

    /// Writes as many records as there is room for, and returns how many bytes they took.
    #[inline(always)]
    pub fn write(
        &mut self,
        links: &mut Links,
        own: &EndpointSegment,
        id: usize,
        mut head: &[u8],
        mut body: SharedBytes<'_>,
    ) -> usize {
        let len = head.len() + body.len();
        for &holder in self.pool.holders_to_reclaim().iter().flatten() {
            if let Some(link) = links.get_or_lingering(holder) {
                link.channel().reclaim(&mut self.pool);
            }
        }
        let Some(link) = links.get(id) else { return 0 };
        while head.len() + body.len() > 0 {
            let taken = link.channel().write_some(own, &mut self.pool, head, body);
            if taken == 0 {
                let channel = link.channel();
                let (written, consumed) = (channel.lines_written(), channel.lines_consumed());
                self.block(id, Blocked { written, consumed });
                return len - head.len() - body.len();
            }
            link.notify_peer();
            own.beat();
            let of_head = taken.min(head.len());
            (head, body) = (&head[of_head..], body.skip(taken - of_head));
        }
        link.channel().prepare_pool(own, &mut self.pool, len);
        len
    }

    #[inline]
    fn block(&mut self, id: usize, blocked: Blocked) {
        if id >= self.blocked.len() {
            self.blocked.resize(id + 1, None);
        }
        if self.blocked[id].replace(blocked).is_none() {
            self.listed.push(id);
        }
    }

    /// Whether the last write to some link was cut short. It looks no further than the first.
    #[inline]
    pub fn is_blocked(&mut self, links: &mut Links) -> bool {
        while let Some(&id) = self.listed.last() {
            if self.blocked[id].zip(links.get(id)).is_some_and(|(it, link)| it.still_holds(link)) {
                return true;
            }
            self.blocked[id] = None;
            self.listed.pop();
        }
        false
    }

    /// Asks the peers of blocked links to wake us when there is room. Returns whether there are any.
    pub fn request_wakeups(&mut self, links: &mut Links) -> bool {
        self.keep_blocked(links, Blocked::still_holds);
        for &id in &self.listed {
            links.get(id).into_iter().for_each(|link| link.channel().request_wakeup());
        }
        !self.listed.is_empty()
    }

    /// Whether a blocked link has gained room. It then counts as blocked no longer.
    pub fn take_new_room(&mut self, links: &mut Links) -> bool {
        let before = self.listed.len();
        self.keep_blocked(links, |it, link| link.channel().refresh_consumed() <= it.consumed);
        self.listed.len() < before
    }

    fn keep_blocked(&mut self, links: &mut Links, keep: impl Fn(Blocked, &mut Link) -> bool) {
        self.listed.retain(|&id| {
            let blocked = &mut self.blocked[id];
            *blocked = blocked.filter(|&it| links.get(id).is_some_and(|link| keep(it, link)));
            blocked.is_some()
        });
    }

    /// A link has ended. Returns whether its peer has read all of its pieces in the pool.
    pub fn retire(&mut self, id: usize, link: &mut Link) -> bool {
        if self.blocked.get_mut(id).and_then(Option::take).is_some() {
            self.listed.retain(|&other| other != id);
        }
        link.channel().reclaim(&mut self.pool)
    }

    /// Takes back a link's part of the pool, which its peer will read no more.
    pub fn release(&mut self, link: &mut Link) {
        link.channel().release_all(&mut self.pool);
    }
}
