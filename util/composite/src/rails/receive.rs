//! Putting what arrives on several rails back in order.

use weft_api::{Errno, Error, Result};
use weft_transport::{LinkId, Sink, Ticket};

use super::bonds::{Bonds, Early, WINDOW};
use super::frame::{HEADER, Hello, Item, Kind, malformed};

/// One rail's sink.
pub struct Receiver<'a> {
    pub rail: usize,
    pub state: &'a mut Bonds,
    pub sink: &'a mut dyn Sink,
}

impl Receiver<'_> {
    fn lane(&self, link: LinkId) -> Option<usize> {
        self.state.by_link.get(&(self.rail, link)).copied()
    }

    fn read(&mut self, lane: usize, mut input: &[u8]) -> Result<()> {
        loop {
            let state = &mut self.state.lanes[lane];
            if state.closing && state.bond.is_none() {
                return Ok(());
            }
            match (state.reader.next(&mut input)?, state.bond) {
                (None, _) => return Ok(()),
                (Some(Item::Control { kind: Kind::Join, body, .. }), None) => {
                    self.join(lane, &body)?
                }
                (Some(Item::Data { place, bytes, is_last }), Some(bond)) if !state.is_outbound => {
                    self.data(lane, bond, place, bytes, is_last)?;
                }
                (Some(Item::Control { kind, value, body }), Some(bond)) if self.rail == 0 => {
                    self.control(bond, kind, value, &body)?;
                }
                _ => return Err(malformed()),
            }
        }
    }

    fn join(&mut self, lane: usize, body: &[u8]) -> Result<()> {
        let token = u64::from_le_bytes(body.try_into().map_err(|_| malformed())?);
        let bond = token as u32 as usize;
        let state = self.state.bonds.get(bond);
        let state = state.filter(|state| state.token == token && state.broken.is_none());
        let main = state.ok_or(Errno::ENOTCONN)?.lanes[0];
        self.state.attach(lane, bond);
        self.state.send(main, Kind::Joined, self.rail as u32, &[]);
        Ok(())
    }

    fn control(&mut self, bond: usize, kind: Kind, value: u32, body: &[u8]) -> Result<()> {
        let (state, lanes) = (&mut self.state.bonds[bond], &self.state.lanes);
        match kind {
            Kind::Hello => state.hello = Some(Hello::decode(value, body)?),
            Kind::Joined => {
                let is_it = |&lane: &usize| {
                    let Some(dialled) = lanes.get(lane).filter(|lane| lane.is_outbound) else {
                        return false;
                    };
                    dialled.rail == value as usize && !state.usable.contains(&lane)
                };
                let joined = state.lanes.iter().copied().find(is_it);
                state.usable.extend(joined);
            }
            Kind::Credit => {
                state.uncredited =
                    state.uncredited.checked_sub(value as usize).ok_or_else(malformed)?;
            }
            Kind::Bye => {
                let main = state.lanes[0];
                self.state.close_lane(main);
                self.state
                    .wind_down(bond, Errno::ECONNRESET.because("a rail to the peer has closed"));
            }
            Kind::Data | Kind::Join => return Err(malformed()),
        }
        Ok(())
    }

    fn data(
        &mut self,
        lane: usize,
        bond: usize,
        place: u32,
        bytes: &[u8],
        is_last: bool,
    ) -> Result<()> {
        let (state, lane) = (&mut self.state.bonds[bond], &mut self.state.lanes[lane]);
        if place == state.next_in && lane.early.is_empty() {
            self.sink.receive(LinkId(bond as u32), bytes);
            self.delivered(bond, bytes.len(), is_last);
            return Ok(());
        }
        state.early += bytes.len();
        if state.early + HEADER * lane.early.len() > WINDOW {
            return Err(Errno::EPROTO.because("the peer sent more than its credit"));
        }
        lane.early_bytes.extend(bytes);
        let begun = lane.early.pop_back_if(|frame| !frame.is_whole).map_or(0, |frame| frame.len);
        lane.early.push_back(Early { place, len: begun + bytes.len(), is_whole: is_last });
        Ok(())
    }

    /// Counts delivered bytes, and delivers the frames whose turn has come after them.
    fn delivered(&mut self, bond: usize, len: usize, mut frame_ended: bool) {
        let (state, lanes) = (&mut self.state.bonds[bond], &mut self.state.lanes);
        state.owed += len;
        while std::mem::take(&mut frame_ended) {
            state.next_in = state.next_in.wrapping_add(1);
            state.owed += HEADER;
            for &lane in &state.lanes {
                let lane = &mut lanes[lane];
                if let Some(frame) = lane.early.pop_front_if(|frame| frame.place == state.next_in) {
                    let (first, second) = lane.early_bytes.as_slices();
                    let first = &first[..frame.len.min(first.len())];
                    for part in [first, &second[..frame.len - first.len()]] {
                        if !part.is_empty() {
                            self.sink.receive(LinkId(bond as u32), part);
                        }
                    }
                    lane.early_bytes.drain(..frame.len);
                    state.early -= frame.len;
                    state.owed += frame.len;
                    frame_ended = frame.is_whole;
                    break;
                }
            }
        }
        if state.owed >= WINDOW / 16 {
            let (main, credit) = (state.lanes[0], std::mem::take(&mut state.owed));
            self.state.send(main, Kind::Credit, credit as u32, &[]);
        }
    }
}

impl Sink for Receiver<'_> {
    fn opened(&mut self, link: LinkId, peer: &[u8], _data: &[u8]) {
        let lane = self.lane(link).unwrap_or_else(|| match self.rail {
            0 => {
                let bond = self.state.add_bond(link);
                self.state.bonds[bond].lanes[0]
            }
            rail => self.state.add_lane(rail, link),
        });
        self.state.lanes[lane].is_open = true;
        self.state.note_pending(lane);
        if let (0, Some(bond)) = (self.rail, self.state.lanes[lane].bond) {
            self.sink.opened(LinkId(bond as u32), peer, &[]);
        }
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        let Some(lane) = self.lane(link) else { return };
        let Err(cause) = self.read(lane, bytes) else { return };
        if cause.errno() == Errno::EPROTO {
            tracing::warn!("a link is closed: {cause}");
        }
        match self.state.lanes[lane].bond {
            Some(bond) => self.state.abort(bond, cause),
            None => self.state.close_lane(lane),
        }
    }

    fn landing(&mut self, link: LinkId) -> Option<&mut [u8]> {
        let lane = &self.state.lanes[self.lane(link)?];
        let (bond, (place, left)) = (lane.bond?, lane.reader.within_data()?);
        if place != self.state.bonds[bond].next_in || !lane.early.is_empty() || lane.is_outbound {
            return None;
        }
        let landing = self.sink.landing(LinkId(bond as u32))?;
        let len = left.min(landing.len());
        Some(&mut landing[..len])
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        let Some(lane) = self.lane(link).map(|lane| &mut self.state.lanes[lane]) else { return };
        let (Some(bond), is_last) = (lane.bond, lane.reader.skip(len)) else { return };
        self.sink.landed(LinkId(bond as u32), len);
        self.delivered(bond, len, is_last);
    }

    fn fetched(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {}

    fn closed(&mut self, link: LinkId, cause: Error) {
        if let Some(lane) = self.state.by_link.remove(&(self.rail, link)) {
            self.state.lane_closed(lane, cause);
        }
    }

    fn rejected(&mut self, link: LinkId, _data: &[u8]) {
        self.closed(link, Errno::ECONNREFUSED.into());
    }
}
