//! Writes that take several records, the pool that they share, and the links that had no room.

use hashbrown::HashMap;
use weft_transport::SharedBytes;

use crate::endpoint_segment::EndpointSegment;
use crate::link::Link;
use crate::links::Links;
use crate::pool::Pool;

/// A link's ring when a write to it was cut short. It is blocked until more is written.
struct Blocked {
    /// The lines written.
    written: u64,
    /// How many of them the peer had consumed.
    consumed: u64,
}

pub struct Sender {
    pool: Pool,
    blocked: HashMap<usize, Blocked>,
}

impl Sender {
    pub fn new() -> Self {
        Self { pool: Pool::new(), blocked: HashMap::new() }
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
                self.blocked.insert(id, Blocked { written, consumed });
                return len - head.len() - body.len();
            }
            link.notify_peer();
            own.beat();
            let of_head = taken.min(head.len());
            (head, body) = (&head[of_head..], body.skip(taken - of_head));
        }
        link.channel().prefetch_pool(own, &mut self.pool, len);
        len
    }

    /// Whether the last write to some link was cut short.
    pub fn is_blocked(&mut self, links: &mut Links) -> bool {
        self.blocked.retain(|&id, blocked| {
            links.get(id).is_some_and(|link| link.channel().lines_written() == blocked.written)
        });
        !self.blocked.is_empty()
    }

    /// Asks the peers of blocked links to wake us when there is room. Returns whether there are any.
    pub fn request_wakeups(&mut self, links: &mut Links) -> bool {
        let is_blocked = self.is_blocked(links);
        for &id in self.blocked.keys() {
            links.get(id).into_iter().for_each(|link| link.channel().request_wakeup());
        }
        is_blocked
    }

    /// Whether a blocked link has gained room. It then counts as blocked no longer.
    pub fn take_new_room(&mut self, links: &mut Links) -> bool {
        let before = self.blocked.len();
        self.blocked.retain(|&id, blocked| {
            links.get(id).is_some_and(|link| link.channel().refresh_consumed() <= blocked.consumed)
        });
        self.blocked.len() < before
    }

    /// A link has ended. Returns whether its peer has read all of its pieces in the pool.
    pub fn retire(&mut self, id: usize, link: &mut Link) -> bool {
        self.blocked.remove(&id);
        link.channel().reclaim(&mut self.pool)
    }

    /// Takes back a link's part of the pool, which its peer will read no more.
    pub fn release(&mut self, link: &mut Link) {
        link.channel().release_all(&mut self.pool);
    }
}
