//! Reported means delivered, or somebody was told: peers send to each other while they close, die,
//! restart, stop and stay out of the library, and while their links are reset and their rails cut.

mod job;
mod model;
mod process;

use self::job::Job;
use self::model::Reached;
use crate::seeds::for_each_seed;

#[test]
fn what_was_reported_is_delivered_or_somebody_is_told() {
    let mut reached = Reached::default();
    let is_thorough = for_each_seed(300, |seed| model::check(&Job::run(seed), &mut reached));
    eprintln!("{reached:?}");
    assert!(!is_thorough || reached.is_complete(), "something never happened: {reached:?}");
}

/// In these jobs, requests move to a link that the peer is closing as its spare one.
#[test]
fn what_goes_down_with_a_spare_link_is_reported() {
    for seed in [28531, 36047, 38514] {
        model::check(&Job::run(seed), &mut Reached::default());
    }
}

/// In this job, the successor takes the route over before the goodbye's link has closed.
#[test]
fn an_inject_that_went_to_a_parted_predecessor_is_reported() {
    let mut reached = Reached::default();
    model::check(&Job::run(1028), &mut reached);
    assert!(reached.told_of_a_restart > 0);
}
