//! One link's subflows: which rails are dialled, which subflows take data, and when none is left.

use std::mem;

use weft_api::{Address, Errno, Error};
use weft_connect::{is_peer_left, peer_left};
use weft_transport::LinkId;

use super::frame::{Control, Hello};
use super::mask::RailMask;
use super::owners::{Owner, Owners};
use super::path::Path;
use super::rail_set::RailSet;
use super::silence::SUSPECT_AFTER;
use super::subflow::{Place, Stage, Subflow};

/// Ticks for which a link that has lost its way waits for a sign of the peer.
const GRACE: u8 = 15;
/// Ticks for which stripes wait for the first call on their rail.
const FIRST_CALL: u8 = 12;

/// The rails on which a link can make direct transfers.
#[derive(Clone, Copy)]
pub struct Reach {
    /// Those with an established subflow.
    pub up: RailMask,
    /// Others, on which the first call is young.
    pub called: RailMask,
    /// Others, which lack only the peer's hello.
    pub greeting: RailMask,
}

pub struct Subflows {
    /// Our hello, but for the subflow's name and the peer's token.
    own: Hello,
    /// The peer's address on the main rail, and its hello.
    peer: Address,
    hello: Option<Hello>,
    /// Oldest first.
    all: Vec<Subflow>,
    /// Those that we have closed, until their rails report the end. They may still have stripes.
    closing: Vec<Place>,
    /// Whether their rails are to discard what they have taken.
    discards: bool,
    /// For each rail that has any, its newest established subflow. The first takes short writes.
    usable: Vec<usize>,
    /// Which of those had the last stripe.
    turn: usize,
    paths: Vec<Path>,
    /// Whether the link needs more than its first subflow.
    wants_all_rails: bool,
    /// What is left of [`FIRST_CALL`].
    patience: u8,
    /// Whether there may be something to dial, close or log.
    has_changed: bool,
    is_suspect: bool,
    /// Whether bytes that the peer has not acknowledged may have gone with a subflow.
    has_lost_some: bool,
    /// Why the last subflow was lost, until the peer has answered since.
    doubt: Option<Error>,
    /// Whether that was the peer's word that it has no such link.
    is_disowned: bool,
    /// Ticks since the peer was heard, or since that loss.
    unheard: u8,
}

impl Subflows {
    /// `own.name` is the name of the first subflow that we dial. Each further one adds two.
    pub fn new(own: Hello, peer: Address) -> Self {
        Self {
            paths: (0..=own.rails.len()).map(|_| Path::default()).collect(),
            own,
            peer,
            hello: None,
            all: Vec::with_capacity(1),
            closing: Vec::new(),
            discards: false,
            usable: Vec::new(),
            turn: 0,
            wants_all_rails: false,
            patience: 0,
            has_changed: false,
            is_suspect: false,
            has_lost_some: false,
            doubt: None,
            is_disowned: false,
            unheard: 0,
        }
    }

    pub fn token(&self) -> u64 {
        self.own.token
    }

    pub fn peer(&self) -> &Address {
        &self.peer
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.closing.is_empty()
    }

    /// Whether the subflow of that name has yet to be closed.
    pub fn has(&self, name: u64) -> bool {
        self.all.iter().any(|it| it.name == name)
    }

    pub fn is_established(&self, name: u64) -> bool {
        self.all.iter().any(|it| it.name == name && it.is_established())
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.all.iter().map(|subflow| subflow.place)
    }

    pub fn reach(&self) -> Reach {
        let up: RailMask = self.usable.iter().map(|&index| self.all[index].rail()).collect();
        let is_called = |rail: usize| {
            let peer_has_it = self.hello.as_ref().is_none_or(|hello| rail <= hello.rails.len());
            self.patience > 0 && peer_has_it && !self.paths[rail].is_down()
        };
        let has_opened =
            |&rail: &usize| self.all.iter().any(|it| it.rail() == rail && it.is_open());
        let others = (0..self.paths.len()).filter(|&rail| !up.contains(rail));
        let called = others.clone().filter(|&rail| is_called(rail)).collect();
        Reach { up, called, greeting: others.filter(has_opened).collect() }
    }

    /// Counts a tick against the first calls.
    pub fn lose_patience(&mut self) {
        self.patience = self.patience.saturating_sub(1);
    }

    /// A rail's newest established subflow, or the one with that tag.
    pub fn carrier(&self, rail: usize, tag: Option<u8>) -> Option<&Subflow> {
        let mut on_rail = self.all.iter().filter(|it| it.rail() == rail && it.is_established());
        on_rail.rfind(|it| tag.is_none_or(|tag| it.tag() == tag))
    }

    /// The index of a subflow that is not leaving. It holds until one is removed.
    #[inline]
    pub fn find(&self, place: Place) -> Option<usize> {
        self.all.iter().position(|it| it.place == place && !it.is_leaving())
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut Subflow {
        &mut self.all[index]
    }

    pub fn established(&mut self) -> impl Iterator<Item = &mut Subflow> {
        self.all.iter_mut().filter(|it| it.is_established())
    }

    pub fn have_backlog(&self) -> bool {
        self.all.iter().any(Subflow::has_backlog)
    }

    pub fn usable_count(&self) -> usize {
        self.usable.len()
    }

    /// The subflow for short writes.
    #[inline]
    pub fn primary(&self) -> Option<usize> {
        self.usable.first().copied()
    }

    /// The subflow whose turn it is to take a stripe. There must be a usable one.
    pub fn next_in_turn(&mut self) -> usize {
        self.turn = (self.turn + 1) % self.usable.len();
        self.usable[self.turn]
    }

    /// Has the other rails dialled. Returns whether that is news.
    pub fn want_all_rails(&mut self) -> bool {
        let is_news = !mem::replace(&mut self.wants_all_rails, true);
        if is_news {
            (self.has_changed, self.patience) = (true, FIRST_CALL);
        }
        is_news
    }

    fn our_hello(&self, name: u64) -> Control {
        let joins = self.hello.as_ref().map_or(0, |theirs| theirs.token);
        Control::Hello(Hello { joins, name, ..self.own.clone() })
    }

    /// We have dialled a subflow.
    pub fn dialled(&mut self, place: Place) {
        let mut subflow = Subflow::new(place, self.own.name, Stage::Dialling);
        subflow.queue(&self.our_hello(subflow.name));
        self.own.name += 2;
        self.all.push(subflow);
    }

    /// The rail has opened a subflow that we dialled. Returns whether it is the link's first.
    pub fn opened(&mut self, index: usize, peer: &[u8]) -> bool {
        let is_first = self.hello.is_none();
        self.all[index].opened(is_first);
        if is_first {
            self.peer = peer.into();
            self.choose_usable();
        }
        is_first
    }

    /// Whether a hello is from the peer of this link.
    pub fn expects(&self, hello: &Hello) -> bool {
        self.hello.as_ref().is_none_or(|known| known.token == hello.token)
    }

    /// Takes in a subflow that the peer has dialled, and answers its hello. Gives its index.
    pub fn admit(&mut self, mut subflow: Subflow, hello: Hello) -> usize {
        let (index, name) = (self.all.len(), hello.name);
        subflow.name = name;
        self.all.push(subflow);
        self.greeted(index, hello);
        let answer = self.our_hello(name);
        self.all[index].queue(&answer);
        index
    }

    /// The peer's hello has come on a subflow.
    pub fn greeted(&mut self, index: usize, hello: Hello) {
        self.hello.get_or_insert(hello);
        self.all[index].greeted();
        self.paths[self.all[index].rail()].came_up();
        self.choose_usable();
        self.peer_lives();
    }

    /// The peer has answered a probe, or acted otherwise on the link's present state.
    pub fn peer_lives(&mut self) {
        (self.doubt, self.is_disowned, self.has_changed) = (None, false, true);
        self.paths.iter_mut().for_each(Path::peer_lives);
    }

    fn choose_usable(&mut self) {
        let newest =
            |rail| self.all.iter().rposition(|it| it.rail() == rail && it.is_established());
        self.usable = (0..self.paths.len()).filter_map(newest).collect();
    }

    /// A rail has ended a subflow. `ack` goes with the probes that ask whether the peer lives.
    pub fn closed(&mut self, place: Place, cause: Error, ack: u64) {
        self.closing.retain(|&other| other != place);
        let Some(index) = self.all.iter().position(|it| it.place == place) else { return };
        if !self.all[index].is_leaving() {
            self.lose(index, cause, ack);
        }
        self.all.remove(index);
        self.choose_usable();
    }

    /// The peer has no link for a subflow to join.
    pub fn disowned(&mut self, index: usize, ack: u64) {
        self.lose(index, peer_left(), ack);
        self.is_disowned = true;
    }

    /// The peer has given a subflow up.
    pub fn left(&mut self, name: u64, ack: u64) {
        if let Some(index) = self.all.iter().position(|it| it.name == name && it.is_open()) {
            self.lose(index, Errno::ETIMEDOUT.because("the peer hears nothing on it"), ack);
        }
    }

    /// Gives a subflow up, and tells the peer. It would else take the end of it for ours.
    pub fn abandon(&mut self, index: usize, cause: Error, ack: u64) {
        self.say_left(self.all[index].name);
        self.lose(index, cause, ack);
    }

    /// Tells the peer that we have given a subflow up. It answers if its own end is gone.
    pub fn say_left(&mut self, name: u64) {
        self.all
            .iter_mut()
            .filter(|it| it.is_open())
            .for_each(|it| it.queue(&Control::Leave(name)));
    }

    fn lose(&mut self, index: usize, cause: Error, ack: u64) {
        let subflow = &mut self.all[index];
        let (rail, stage) = (subflow.rail(), subflow.stage());
        subflow.leave();
        self.choose_usable();
        // That a peer which is silent everywhere takes no call says nothing about the rail.
        let is_excused = stage == Stage::Dialling && self.unheard >= SUSPECT_AFTER;
        if !is_excused && !self.usable.iter().any(|&other| self.all[other].rail() == rail) {
            self.paths[rail].went_down(&cause);
        }
        if stage == Stage::Established {
            (self.has_lost_some, self.wants_all_rails) = (true, true);
            if self.usable.is_empty() {
                self.call_afresh();
            }
        } else {
            self.paths[rail].back_off();
        }
        if stage != Stage::Dialling || self.hello.is_none() {
            (self.doubt, self.unheard) = (Some(cause), 0);
        }
        self.established().for_each(|it| it.probe(ack));
        self.has_changed = true;
    }

    /// Whether a subflow has been lost since the last call. The frames of the others are then
    /// forgotten, since all that is unacknowledged must be sent again.
    pub fn take_loss(&mut self) -> bool {
        if self.has_lost_some {
            self.all.iter_mut().for_each(|it| it.writer.forget_frames());
        }
        mem::take(&mut self.has_lost_some)
    }

    /// A rail that has been called for long pauses long between its attempts. It may be back, and
    /// is needed now.
    fn call_afresh(&mut self) {
        self.all.iter_mut().filter(|it| it.stage() == Stage::Dialling).for_each(Subflow::leave);
        self.paths.iter_mut().for_each(Path::hurry);
        (self.wants_all_rails, self.has_changed) = (true, true);
    }

    /// Probes and gives up subflows that are silent. The peer has acknowledged up to `acked`, and
    /// `ack` is ours. Returns whether further ticks are needed.
    pub fn tick(&mut self, acked: u64, ack: u64) -> bool {
        let was_heard = self.all.iter().any(|it| it.is_open() && it.silence.was_heard());
        self.unheard = if was_heard { 0 } else { self.unheard.saturating_add(1) };
        for index in 0..self.all.len() {
            let subflow = &mut self.all[index];
            subflow.tick(acked, ack, was_heard);
            if subflow.is_open() && subflow.silence.is_lost() {
                let cause = Errno::ETIMEDOUT.because("it is silent while another rail answers");
                self.abandon(index, cause, ack);
            }
        }
        let is_suspect = self.all.iter().any(|it| it.is_open() && it.silence.is_suspect());
        if !mem::replace(&mut self.is_suspect, is_suspect) && is_suspect {
            self.call_afresh();
        }
        if is_suspect || self.doubt.is_some() {
            self.established().for_each(|it| it.probe(ack));
        }
        self.paths.iter_mut().for_each(|path| path.tick(is_suspect));
        self.has_changed = true;
        let is_probing = self.all.iter().any(|it| it.is_open() && it.silence.is_probed());
        let goes_on = was_heard || is_probing || self.doubt.is_some();
        self.unheard *= u8::from(goes_on);
        goes_on
    }

    /// Whether the link may depend on a call of the peer's on the main rail.
    pub fn needs_main_rail(&self) -> bool {
        self.hello.is_some()
            && self.unheard >= SUSPECT_AFTER
            && !self.all.iter().any(|it| it.rail() == 0 && it.is_open())
    }

    /// Why the link cannot go on, if it cannot.
    pub fn verdict(&self, rails: &RailSet) -> Option<Error> {
        let cause = self.doubt.as_ref()?;
        let is_there = if self.is_disowned {
            Some(false)
        } else {
            rails.transports[0].is_listening(&self.peer)
        };
        let has_left = is_there.map_or(is_peer_left(cause), |is_there| !is_there);
        // What a peer sent before it left may still arrive on any subflow that is open.
        let may_receive = self.all.iter().any(Subflow::is_open);
        let is_hopeless = match is_there {
            Some(true) => self.all.iter().all(Subflow::is_leaving),
            _ => has_left || self.usable.is_empty(),
        };
        let is_over = !may_receive && (has_left || self.hello.is_none())
            || is_hopeless && self.unheard >= GRACE;
        is_over.then(|| cause.clone())
    }

    /// Gives all subflows up, each behind the frames that its rail still takes.
    pub fn leave_all(&mut self) {
        self.all.iter_mut().for_each(Subflow::leave);
        self.usable.clear();
        (self.wants_all_rails, self.doubt, self.has_changed) = (false, None, true);
    }

    pub fn discard_on_leaving(&mut self) {
        self.discards = true;
    }

    /// Sends backlogs, and closes, dials and logs what is due. `link` is to own new subflows.
    /// Returns whether any bytes have left.
    pub fn serve(&mut self, link: usize, rails: &mut RailSet, owners: &mut Owners) -> bool {
        let mut has_sent = false;
        for subflow in &mut self.all {
            has_sent |= subflow.send_backlog(&mut *rails.transports[subflow.rail()]);
        }
        if mem::take(&mut self.has_changed) {
            self.close_leavers(rails);
            for rail in 0..self.paths.len() {
                if let Some(id) = self.dial(rail, rails) {
                    owners.set((rail, id), Owner::Link(link));
                }
                self.paths[rail].log(rail, &self.peer, rails);
            }
        }
        has_sent
    }

    fn close_leavers(&mut self, rails: &mut RailSet) {
        let count = self.all.len();
        for Subflow { place, .. } in self.all.extract_if(.., |it| it.is_leaving()) {
            match self.discards {
                true => rails.transports[place.0].abort(place.1),
                false => rails.transports[place.0].close(place.1),
            }
            self.closing.push(place);
        }
        if self.all.len() < count {
            self.choose_usable();
        }
    }

    /// Dials a rail that is wanted, that both ends have, and that has no subflow.
    fn dial(&mut self, rail: usize, rails: &mut RailSet) -> Option<LinkId> {
        let (hello, path) = (self.hello.as_ref()?, &mut self.paths[rail]);
        if !self.wants_all_rails || !path.may_dial() || self.all.iter().any(|it| it.rail() == rail)
        {
            return None;
        }
        let address = if rail == 0 { &self.peer } else { hello.rails.get(rail - 1)? };
        let place = rails.dial(rail, address).inspect_err(|cause| {
            path.went_down(cause);
            path.peer_lives();
            path.back_off();
        });
        place.ok().inspect(|&place| self.dialled(place)).map(|(_, id)| id)
    }
}
