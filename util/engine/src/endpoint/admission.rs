//! Holding new peers back while departed ones have left too many unexpected messages.

use weft_transport::{LinkId, Transport};

use super::LOG;
use crate::link::{Links, Serial};
use crate::message::Room;

#[derive(Default)]
pub struct Admission {
    /// As it was last seen.
    room: Room,
    has_warned: bool,
    /// The links that have only their first credits.
    narrow: Vec<(LinkId, Serial)>,
}

impl Admission {
    /// Gives a link that has opened its windows, if there is room. Returns whether there is.
    pub fn admit(&mut self, links: &mut Links, id: LinkId, room: Room) -> bool {
        match room {
            Room::Ample => links.open_windows(id),
            _ => {
                // This says that we are full, so that what lacks byte credits is announced.
                links.repay(id);
                self.narrow.push((id, links[id].serial()));
            }
        }
        room == Room::Ample
    }

    /// Acts on the present room.
    pub fn review(&mut self, links: &mut Links, transport: &mut dyn Transport, room: Room) {
        let before = std::mem::replace(&mut self.room, room);
        if (before == Room::None) != (room == Room::None) {
            transport.admit_callers(room != Room::None);
        }
        if room != Room::Ample && !std::mem::replace(&mut self.has_warned, true) {
            let cause = "departed peers have left too many messages that are not received";
            tracing::warn!(target: LOG, "new peers are held back: {cause}");
        }
        self.narrow.retain(|&(id, serial)| {
            let is_open =
                links.get(id).is_some_and(|link| link.serial() == serial && link.is_open());
            if is_open && room == Room::Ample {
                links.open_windows(id);
            }
            is_open && room != Room::Ample
        });
    }
}
