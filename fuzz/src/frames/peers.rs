//! The peers that say what the input tells them to, on any number of links.

use weft_api::Placement;
use weft_transport::{GRANT_LIMIT, LinkId, Ticket};
use weft_transport_kit::sim::{Conditions, Direct, World, address};
use weft_transport_kit::{Clock, Node, pattern};

/// The numbers of the endpoint under test, and of a peer in its address vector.
pub const OURS: u16 = 0;
pub const KNOWN: u16 = 1;
/// A peer that is not in the address vector.
const STRANGER: u16 = 2;
/// More links find nothing new, and slow each poll.
const LINK_LIMIT: usize = 6;
/// A message with one word of payload.
const SHORT_MESSAGE: usize = 24;

pub struct Peers {
    pub world: World,
    nodes: [(u16, Node); 2],
    /// Which of the open links speaks.
    chosen: usize,
    reads: bool,
}

impl Peers {
    /// The seed decides the form in which bytes arrive, and how direct transfers end.
    pub fn new(seed: u8) -> Self {
        let conditions = Conditions { eager_limit: 0, direct: Direct::Any, ..Default::default() };
        let world = World::new(seed.into(), conditions);
        let mut nodes: [(u16, Node); 2] = [KNOWN, STRANGER].map(|number| {
            let transport = world.transport(Some(number)).expect("a free address");
            (number, Node::new(Box::new(transport) as _))
        });
        let (payload, grant) = ((pattern(0, 8192).into(), Placement::HOST), &mut [0; GRANT_LIMIT]);
        // The grant is the word 1, which the input can find.
        // SAFETY: the memory is never freed.
        unsafe { nodes[0].1.transport.expose(LinkId(0), Ticket(0), payload, grant) };
        Self { world, nodes, chosen: 0, reads: true }
    }

    /// The open links, each with the index of its node.
    pub fn links(&self) -> Vec<(usize, LinkId)> {
        let of_node = |index: usize| {
            let links = self.nodes[index].1.record.opened_links();
            links.filter(|link| link.is_open()).map(move |link| (index, link.id))
        };
        of_node(0).chain(of_node(1)).collect()
    }

    /// All that the chosen link has brought.
    #[cfg(test)]
    pub fn heard(&self) -> &[u8] {
        self.chosen_link().map_or(&[], |(index, link)| &self.nodes[index].1.record.link(link).bytes)
    }

    pub fn choose(&mut self, link: usize) {
        self.chosen = link;
    }

    pub fn call(&mut self, as_stranger: bool) {
        if self.links().len() < LINK_LIMIT {
            self.nodes[usize::from(as_stranger)].1.connect(&address(OURS));
        }
    }

    pub fn say(&mut self, bytes: &[u8]) {
        let Some((index, link)) = self.chosen_link() else { return };
        // Short writes can arrive as cells.
        let piece =
            if bytes.len().is_multiple_of(SHORT_MESSAGE) { SHORT_MESSAGE } else { usize::MAX };
        bytes.chunks(piece).for_each(|piece| self.world.inject(self.nodes[index].0, link, piece));
    }

    pub fn close_link(&mut self) {
        if let Some((index, link)) = self.chosen_link() {
            self.nodes[index].1.close(link);
        }
    }

    pub fn break_links(&mut self) {
        self.nodes.iter().for_each(|&(number, _)| self.world.reset(OURS, number));
    }

    /// Lets each link take that many more bytes, or with `None` any number.
    pub fn make_room(&mut self, room: Option<usize>) {
        self.nodes.iter_mut().for_each(|(_, node)| node.progress());
        self.reads = room.is_none();
        self.world.set(|it| it.capacity = room.unwrap_or(usize::MAX));
    }

    pub fn poll(&mut self) {
        for (_, node) in &mut self.nodes {
            if self.reads { node.progress() } else { node.upkeep(self.world.now()) }
        }
    }

    fn chosen_link(&self) -> Option<(usize, LinkId)> {
        let links = self.links();
        links.get(self.chosen % links.len().max(1)).copied()
    }
}
