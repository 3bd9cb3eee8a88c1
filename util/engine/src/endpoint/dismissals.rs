//! Closing links that are no longer wanted: the spare one of two calls that crossed, and under
//! `FI_AV_REMOVE_CLEANUP` those to a peer that has left the address vector.
//!
//! A later link would replace one that was in use before the peer had read it to its end. So a link first
//! finishes its work, and is closed only once the peer has answered a probe behind that.

use std::time::{Duration, Instant};

use weft_api::Errno;
use weft_transport::LinkId;

use super::routes::Routes;
use crate::completion::NO_SOURCE;
use crate::link::{Link, Links, Serial};
use crate::wire::Frame;

/// The shortest and longest pause between two looks.
const PAUSE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));

#[derive(Default)]
pub struct Dismissals(Vec<Dismissal>);

struct Dismissal {
    id: LinkId,
    serial: Serial,
    is_spare: bool,
    stage: Stage,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Working,
    Probing,
    SaidGoodbye,
}

impl Dismissals {
    pub fn add(&mut self, links: &Links, id: LinkId, since: Instant) {
        let (serial, stage) = (links[id].serial(), Stage::Working);
        self.0.push(Dismissal { id, serial, is_spare: false, stage, since });
    }

    /// No request has gone on such a link, so it needs no probe.
    pub fn add_spare(&mut self, links: &Links, id: LinkId, since: Instant) {
        let (serial, stage) = (links[id].serial(), Stage::Probing);
        self.0.push(Dismissal { id, serial, is_spare: true, stage, since });
    }

    /// Lets the links stay whose peers are in the vector again.
    pub fn review(&mut self, links: &Links) {
        self.0.retain(|it| {
            let link = links.get(it.id).filter(|link| link.serial() == it.serial);
            link.is_some_and(|link| {
                (it.is_spare || link.source() == NO_SOURCE) && !link.is_abandoned()
            })
        });
    }

    /// Takes the next steps. The caller then writes, and calls [`close`](Self::close) before
    /// anything else can be posted.
    pub fn advance(
        &mut self,
        links: &mut Links,
        routes: &Routes,
        is_spooled: impl Fn(LinkId) -> bool,
    ) {
        self.review(links);
        self.0
            .retain(|it| !it.is_spare || routes.spare_link(links[it.id].address()) == Some(it.id));
        for Dismissal { id, stage, is_spare, .. } in &mut self.0 {
            let link = &links[*id];
            if link.is_connecting() && *is_spare {
                // Its end may be open already, and must hear the goodbye.
            } else if link.is_connecting() && link.sender.requests() == 0 {
                *stage = Stage::SaidGoodbye;
            } else if !is_at_rest(link) || is_spooled(*id) {
            } else if *stage == Stage::Working {
                links.probe(*id);
                *stage = Stage::Probing;
            } else {
                links.reply(*id, Frame::Goodbye { stays: true });
                *stage = Stage::SaidGoodbye;
            }
        }
    }

    /// Gives up the links that have said goodbye. Returns when to advance again.
    pub fn close(&mut self, links: &mut Links, now: Instant) -> Option<Instant> {
        let mut next = None;
        for Dismissal { id, is_spare, .. } in
            self.0.extract_if(.., |it| it.stage == Stage::SaidGoodbye)
        {
            let cause = match is_spare {
                true => Errno::ECONNABORTED.because("the peer has called at the same time"),
                false => Errno::ECONNRESET.because("the peer's address was removed"),
            };
            links.abandon(id, cause);
            next = Some(now);
        }
        let pause = |newest: &Dismissal| ((now - newest.since) / 4).clamp(PAUSE.0, PAUSE.1);
        next.or(self.0.last().map(|newest| now + pause(newest)))
    }
}

fn is_at_rest(link: &Link) -> bool {
    link.is_idle()
        && link.is_between_frames()
        && link.sender.requests() == 0
        && link.receiver.long_receives() == 0
}
