//! One side of a test: its endpoints, and the rounds that it runs on them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;
use weft::{Caps, EndpointType, Errno, Progress, Query};

use super::lane::Lane;
use super::link::Link;
use super::memory::Place;
use super::plan::{self, Plan, Round, Test};
use crate::control::{Control, Patience};
use crate::session::Session;

const NAP: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// What each side chooses for itself.
pub struct Site {
    pub domain: Option<String>,
    pub place: Place,
    pub cpu: Option<usize>,
}

impl Site {
    pub fn query(&self, test: Test, sleep: bool) -> Query {
        let mut caps = test.caps();
        caps.set(Caps::HMEM, matches!(self.place, Place::Device(_)));
        let query = Query::new().caps(caps).progress(Progress::MANUAL);
        let query = self.domain.iter().fold(query, |query, name| query.domain(name));
        if sleep { query } else { query.busy_poll() }
    }

    fn pin(&self) -> Result<()> {
        let Some(cpu) = self.cpu else { return Ok(()) };
        ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).with_context(|| format!("cannot run on CPU {cpu}"))
    }
}

pub struct Rig<'a> {
    control: &'a Control,
    plan: &'a Plan,
    lanes: Vec<Lane<'a>>,
    lossy: bool,
}

impl<'a> Rig<'a> {
    pub fn open(control: &'a Control, plan: &'a Plan, site: &Site) -> Result<Self> {
        let kind = EndpointType::from_name(&plan.endpoint_type).context("no such endpoint type")?;
        let query = site.query(plan.test, plan.sleep).provider(&plan.provider).kind(kind);
        // Said in a control message, so that the peer learns why if there is no offer.
        query.offers()?;
        plan::send(control, &())?;
        plan::receive::<()>(control)?;
        let sessions = (0..plan.endpoints).map(|_| Session::open(&query, control)?.greet(control));
        let sessions = sessions.collect::<Result<Vec<_>>>()?;
        // After the library's own thread has started, and before memory is first touched.
        site.pin()?;
        let links =
            sessions.into_iter().map(|session| Link::new(session, plan, site.place, control));
        let lanes = links.map(|link| Ok(Lane::new(link?, plan, control.is_client)));
        Ok(Self {
            control,
            plan,
            lanes: lanes.collect::<Result<_>>()?,
            lossy: kind == EndpointType::DGRAM,
        })
    }

    /// The interface that the test runs on.
    pub fn domain(&self) -> Option<String> {
        self.lanes[0].link.parts.info.domain.name.clone()
    }

    /// Runs a round as the client, adding each round trip to `laps` if there is one.
    pub fn lead(&mut self, round: Round, laps: &mut Option<Histogram<u64>>) -> Result<Duration> {
        self.prepare(round)?;
        plan::send(self.control, &Some(round))?;
        self.receive::<()>()?;
        let elapsed = self.run(round, laps)?;
        self.receive::<()>()?;
        Ok(elapsed)
    }

    /// Tells the server that there are no more rounds, and waits until it has heard.
    pub fn dismiss(mut self) -> Result<()> {
        plan::send(self.control, &None::<Round>)?;
        self.lanes.clear();
        self.receive()
    }

    /// Runs the client's rounds as the server.
    pub fn follow(mut self) -> Result<()> {
        while let Some(round) = self.receive::<Option<Round>>()? {
            let fits = (1..=self.plan.largest).contains(&round.size) && round.count > 0;
            ensure!(fits, "the client asked for a round outside its own plan");
            self.prepare(round)?;
            plan::send(self.control, &())?;
            self.run(round, &mut None)?;
            plan::send(self.control, &())?;
        }
        plan::send(self.control, &())
    }

    fn prepare(&mut self, round: Round) -> Result<()> {
        self.lanes.iter_mut().try_for_each(|lane| lane.prepare(round))
    }

    fn run(&mut self, round: Round, laps: &mut Option<Histogram<u64>>) -> Result<Duration> {
        let mut patience = Patience::new(self.control, self.lossy, round.size * self.lanes.len());
        let start = Instant::now();
        while self.lanes.iter().any(|lane| !lane.is_finished() || lane.is_timing()) {
            let mut active = false;
            for lane in &mut self.lanes {
                active |= lane.step(laps)?;
            }
            if active {
                patience.reset();
            } else if self.plan.sleep && !self.lanes.iter().any(|lane| lane.is_stalled) {
                self.sleep(None)?;
                patience.check()?;
            } else {
                patience.idle()?;
            }
        }
        let elapsed = start.elapsed();
        self.lanes.iter().try_for_each(|lane| lane.validate(round))?;
        Ok(elapsed)
    }

    /// Sleeps until an endpoint has work, or `also` is ready.
    fn sleep(&self, also: Option<PollFd<'_>>) -> Result<()> {
        let mut watched = Vec::from_iter(also);
        for queue in self.lanes.iter().map(|lane| &lane.link.parts.queue) {
            match queue.try_wait() {
                Err(error) if error.errno() == Errno::EAGAIN => return Ok(()),
                outcome => outcome.context("this provider cannot sleep")?,
            }
            watched.push(PollFd::from_borrowed_fd(queue.descriptor()?, PollFlags::IN));
        }
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&NAP)))?;
        Ok(())
    }

    /// The next control message. Until it comes, the peer may still need these endpoints to answer.
    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        while !self.control.has_news() {
            for lane in &self.lanes {
                // Reading no entries drives the endpoint; a failure is left for the next round.
                let _ = lane.link.parts.queue.read(&mut [], &mut []);
            }
            if self.plan.sleep {
                self.sleep(Some(PollFd::new(self.control, PollFlags::IN)))?;
            }
            std::thread::yield_now();
        }
        plan::receive(self.control)
    }
}
