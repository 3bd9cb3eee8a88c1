//! What the engine relies on in every transport, as one test.

mod accesses;
mod bench;
mod confirmation;
mod direct;
mod links;
mod sleep;
mod streams;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use weft_api::Address;
use weft_transport::{Network, Transport};

use self::bench::Bench;

/// The time by which a contract runs.
pub trait Clock {
    /// The present.
    fn now(&self) -> Instant;

    /// Lets a moment pass.
    fn wait(&self);
}

struct RealTime;

impl Clock for RealTime {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wait(&self) {
        std::thread::sleep(Duration::from_micros(20));
    }
}

type Clause = (&'static str, fn(&Bench<'_>));

macro_rules! clauses {
    ($($module:ident::$name:ident),* $(,)?) => { &[$((stringify!($name), $module::$name)),*] };
}

const CLAUSES: &[Clause] = clauses![
    links::each_end_learns_the_others_address,
    links::an_endpoint_can_call_itself,
    links::links_to_several_peers_stay_apart,
    links::link_numbers_are_used_again,
    links::crossing_calls_leave_a_link_each_way,
    links::a_call_can_be_closed_before_it_opens,
    links::a_dropped_peer_ends_its_links,
    links::a_late_starter_is_reached,
    links::a_restarted_peer_gets_a_new_link,
    links::callers_wait_until_they_are_admitted,
    streams::bytes_arrive_in_order_both_ways,
    streams::shared_bodies_arrive,
    streams::landings_and_pauses_change_nothing,
    streams::a_receiver_that_does_not_read_stops_its_sender,
    streams::upkeep_accepts_and_sends_but_delivers_no_bytes,
    streams::a_close_comes_after_the_bytes_before_it,
    streams::nothing_is_received_after_close,
    streams::drained_bytes_need_no_sender,
    confirmation::confirmed_bytes_need_no_sender,
    confirmation::parting_confirms_what_the_peer_has_taken_in,
    confirmation::bytes_that_arrived_are_confirmed_before_the_end,
    sleep::an_idle_transport_lets_its_owner_sleep,
    sleep::calls_bytes_and_closes_wake_a_sleeper,
    sleep::room_wakes_a_sleeper,
    direct::a_fetch_brings_what_was_exposed,
    direct::every_fetch_ends_before_its_link,
    accesses::reads_and_writes_move_just_their_bytes,
    accesses::a_refused_access_changes_nothing_and_spares_the_link,
    accesses::a_dropped_region_is_out_of_reach,
    accesses::a_batch_of_writes_keeps_the_order_that_is_promised,
];

type Open<'a> = Box<dyn Fn() -> Box<dyn Transport> + 'a>;
type Reopen<'a> = Box<dyn Fn(&Address) -> Box<dyn Transport> + 'a>;

/// Checks a transport against the documentation of [`Transport`] and
/// [`Sink`](weft_transport::Sink), in one thread.
///
/// ```no_run
/// # fn test(network: &dyn weft_transport::Network, info: &weft_api::Info) {
/// weft_transport_kit::Contract::new(|| network.open(info).unwrap()).check();
/// # }
/// ```
#[must_use]
pub struct Contract<'a> {
    open: Open<'a>,
    reopen: Option<Reopen<'a>>,
    clock: Box<dyn Clock + 'a>,
    direct: bool,
    network: Option<&'a dyn Network>,
    admission: bool,
    skipped: Vec<(&'a str, &'a str)>,
}

impl<'a> Contract<'a> {
    /// `open` makes an endpoint with a new address, which can reach all others that it makes.
    pub fn new(open: impl Fn() -> Box<dyn Transport> + 'a) -> Self {
        let (open, clock) = (Box::new(open), Box::new(RealTime));
        let (reopen, network, skipped) = Default::default();
        Self { open, reopen, clock, direct: false, network, admission: false, skipped }
    }

    /// Adds the clauses on late and restarted peers. `reopen` makes an endpoint at the address of
    /// one that was dropped.
    pub fn reopening(self, reopen: impl Fn(&Address) -> Box<dyn Transport> + 'a) -> Self {
        Self { reopen: Some(Box::new(reopen)), ..self }
    }

    /// Demands that direct transfers of host memory work. Otherwise they may all be declined.
    pub fn with_direct_transfers(self) -> Self {
        Self { direct: true, ..self }
    }

    /// Adds the clauses on the memory plane, in which long accesses to host memory must succeed.
    /// `network` is the one that the endpoints are opened on, and may pin regions.
    pub fn with_regions(self, network: &'a dyn Network) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Adds the clause on [`Transport::admit_callers`].
    pub fn with_admission(self) -> Self {
        Self { admission: true, ..self }
    }

    /// Runs by another clock than the real one.
    pub fn with_clock(self, clock: impl Clock + 'a) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    /// Leaves a clause out, and says so when it runs.
    pub fn except(mut self, clause: &'a str, reason: &'a str) -> Self {
        assert!(CLAUSES.iter().any(|(name, _)| *name == clause), "there is no clause {clause}");
        self.skipped.push((clause, reason));
        self
    }

    /// Runs every clause, and panics with the names of those that fail.
    #[track_caller]
    pub fn check(self) {
        let broken = self.broken_clauses();
        assert!(broken.is_empty(), "the transport breaks these clauses: {broken:#?}");
    }

    /// Runs every clause, and gives the names of those that fail.
    pub fn broken_clauses(self) -> Vec<&'static str> {
        let mut broken = Vec::new();
        for &(name, clause) in CLAUSES {
            let bench = Bench::new(&self, name);
            if let Some((_, reason)) = self.skipped.iter().find(|(skipped, _)| *skipped == name) {
                bench.skip(reason);
            } else if catch_unwind(AssertUnwindSafe(|| clause(&bench))).is_err() {
                eprintln!("^ in the clause {name}");
                broken.push(name);
            }
        }
        broken
    }
}

/// Writes past the test harness, which hides the output of a test that passes.
fn say_skipped(clause: &str, reason: &str) {
    let test = std::thread::current().name().unwrap_or("a contract").to_owned();
    let _ = writeln!(std::io::stderr(), "skipped {clause} in {test}: {reason}");
}
