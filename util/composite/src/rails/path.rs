//! One rail as one link sees it: when to dial it again, and what the log has yet to hear.

use weft_api::Error;

use super::rail_set::RailSet;

/// The ticks between two calls that fail. Each call has lasted as long as its rail keeps trying.
const SHORTEST_PAUSE: u16 = 5;
const LONGEST_PAUSE: u16 = 300;

#[derive(Default)]
pub struct Path {
    pause: u16,
    /// Ticks until it may be dialled.
    wait: u16,
    is_down: bool,
    /// Why it went down, and whether the peer is known to have outlived that. A peer that leaves
    /// takes its rails down too, which is worth no warning.
    loss: Option<(Error, bool)>,
    has_returned: bool,
}

impl Path {
    /// It has no established subflow, or a call on it has failed.
    pub fn went_down(&mut self, cause: &Error) {
        if !std::mem::replace(&mut self.is_down, true) {
            self.loss = Some((cause.clone(), false));
        }
    }

    pub fn came_up(&mut self) {
        self.has_returned |= std::mem::take(&mut self.is_down);
        self.hurry();
    }

    pub fn peer_lives(&mut self) {
        self.loss.iter_mut().for_each(|(_, is_outlived)| *is_outlived = true);
    }

    pub fn back_off(&mut self) {
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.wait = self.pause;
    }

    /// Ends the back-off.
    pub fn hurry(&mut self) {
        (self.pause, self.wait) = (0, 0);
    }

    /// While it `is_needed`, the back-off does not grow.
    pub fn tick(&mut self, is_needed: bool) {
        self.wait = self.wait.saturating_sub(1);
        self.pause *= u16::from(!is_needed);
    }

    pub fn is_down(&self) -> bool {
        self.is_down
    }

    pub fn may_dial(&self) -> bool {
        self.wait == 0
    }

    pub fn log(&mut self, rail: usize, peer: &[u8], rails: &mut RailSet) {
        if let Some((cause, _)) = self.loss.take_if(|(_, is_outlived)| *is_outlived) {
            rails.log_loss(rail, peer, &cause);
        }
        if std::mem::take(&mut self.has_returned) && !self.is_down {
            rails.log_return(rail, peer);
        }
    }
}
