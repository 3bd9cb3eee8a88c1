//! Three to six endpoints go through dialling, crossings, restarts and breaks, on a virtual clock.

mod cluster;
mod endpoint;
mod network;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use weft_api::Errno;
use weft_connect::{CROSSING_TIMEOUT, HALF_OPEN_LIMIT, HANDSHAKE_TIMEOUT};

use crate::cluster::Cluster;
use crate::endpoint::{Event, TIMEOUT};
use crate::network::LONGEST_LATENCY;

/// Enough for two handshakes in a row, and less than a caller may be held.
const MOMENT: Duration = LONGEST_LATENCY.saturating_mul(8);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

fn for_seeds(count: u64, scenario: impl Fn(&mut Cluster)) {
    for seed in 0..count {
        let outcome = catch_unwind(AssertUnwindSafe(|| scenario(&mut Cluster::new(seed))));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

fn failures(cluster: &Cluster) -> Vec<Event> {
    let events = cluster.events().into_iter().map(|(_, event)| event);
    events.filter(|event| !matches!(event, Event::Opened(_))).collect()
}

#[test]
fn peers_that_all_call_at_once_agree_on_their_links_without_a_timeout() {
    assert!(MOMENT < CROSSING_TIMEOUT);
    for gap in [Duration::ZERO, LONGEST_LATENCY / 4] {
        for_seeds(100, |cluster| {
            cluster.connect_all(gap);
            cluster.run(MOMENT);
            cluster.assert_fully_connected();
            assert_eq!(failures(cluster), []);
        });
    }
}

#[test]
fn a_late_starter_is_reached_soon_after_it_starts_and_with_few_attempts() {
    for_seeds(50, |cluster| {
        let late = cluster.net.rng.usize(..cluster.size());
        cluster.kill(late);
        cluster.connect_all(Duration::ZERO);
        cluster.run_up_to(TIMEOUT - 2 * LONGEST_PAUSE);
        cluster.start(late);
        cluster.run(LONGEST_PAUSE + MOMENT);
        cluster.assert_fully_connected();
        assert_eq!(failures(cluster), []);
        assert!((0..cluster.size()).all(|host| cluster.at(host).attempts < 30));
    });
}

#[test]
fn an_absent_or_silent_peer_is_given_up_exactly_at_the_timeout() {
    for_seeds(20, |cluster| {
        cluster.kill(1);
        cluster.net.set_cut(0, 2, true);
        [1, 2].into_iter().for_each(|peer| cluster.reach(0, peer));
        cluster.run(2 * TIMEOUT);
        let failed = |peer| Event::CallFailed { peer, errno: Errno::EHOSTUNREACH, after: TIMEOUT };
        assert_eq!(failures(cluster), [failed(1), failed(2)]);
    });
}

#[test]
fn a_wrong_key_or_version_fails_at_the_first_answer_and_disturbs_nobody_else() {
    for errno in [Errno::EKEYREJECTED, Errno::EPROTO] {
        for_seeds(20, |cluster| {
            let odd = cluster.net.rng.usize(..cluster.size());
            match errno {
                Errno::EPROTO => cluster.at(odd).version = 2,
                _ => cluster.at(odd).key = 2,
            }
            cluster.connect_all(Duration::ZERO);
            cluster.run(MOMENT);
            let failures = failures(cluster);
            assert_eq!(failures.len(), 2 * (cluster.size() - 1));
            assert!(
                failures
                    .iter()
                    .all(|it| matches!(it, Event::CallFailed { errno: it, .. } if *it == errno))
            );
            for (a, b) in cluster.pairs() {
                assert_eq!(cluster.at(a).route(b).is_some(), a != odd && b != odd);
                assert_eq!(cluster.size() - 1, cluster.at(a).attempts);
            }
        });
    }
}

#[test]
fn a_restarted_peer_resets_its_links_and_gets_new_ones() {
    for_seeds(50, |cluster| {
        for _ in 0..4 {
            cluster.connect_all(Duration::ZERO);
            cluster.run(MOMENT);
            cluster.assert_fully_connected();
            let host = cluster.net.rng.usize(..cluster.size());
            let (links, before) = (cluster.at(host).links().count(), failures(cluster).len());
            cluster.kill(host);
            cluster.start(host);
            cluster.run(MOMENT);
            assert_eq!(failures(cluster).len(), before + links);
        }
        let is_reset = |it: &Event| matches!(it, Event::Closed { errno: Errno::ECONNRESET, .. });
        assert!(failures(cluster).iter().all(is_reset));
    });
}

#[test]
fn a_short_break_ends_no_link_and_a_long_one_only_those_that_it_cuts() {
    for_seeds(20, |cluster| {
        cluster.connect_all(Duration::ZERO);
        cluster.run(MOMENT);
        for _ in 0..3 {
            cluster.run_up_to(TIMEOUT);
            cluster.net.set_cut(0, 1, true);
            cluster.run(TIMEOUT / 2);
            cluster.net.set_cut(0, 1, false);
            cluster.run(MOMENT);
        }
        assert_eq!(failures(cluster), []);

        cluster.net.set_cut(0, 1, true);
        cluster.run(TIMEOUT + TIMEOUT / 8);
        let is_cut = |it: &Event| {
            matches!(it, Event::Closed { peer: 0 | 1, errno: Errno::EHOSTUNREACH, .. })
        };
        assert!(failures(cluster).len() == 4 && failures(cluster).iter().all(is_cut));
        cluster.net.set_cut(0, 1, false);
        cluster.connect_all(Duration::ZERO);
        cluster.run(MOMENT);
        cluster.assert_fully_connected();
    });
}

#[test]
fn silent_strangers_delay_peers_by_a_second_and_are_dropped() {
    for_seeds(3, |cluster| {
        let stranger = cluster.size();
        (0..HALF_OPEN_LIMIT + 50).for_each(|_| _ = cluster.net.open(stranger, 0));
        cluster.run(MOMENT);
        (1..cluster.size()).for_each(|host| cluster.reach(host, 0));
        cluster.run(MOMENT);
        assert_eq!(cluster.at(0).links().count(), 0);
        cluster.run(Duration::from_secs(1));
        assert_eq!(cluster.at(0).links().count(), cluster.size() - 1);
        cluster.run(HANDSHAKE_TIMEOUT);
        assert!(cluster.at(0).is_settled());
    });
}

#[test]
fn a_caller_gets_in_though_our_own_call_to_it_is_stuck() {
    for_seeds(3, |cluster| {
        let stranger = cluster.size();
        (0..HALF_OPEN_LIMIT).for_each(|_| _ = cluster.net.open(stranger, 1));
        cluster.run(MOMENT);
        cluster.reach(0, 1);
        cluster.reach(1, 0);
        cluster.run(CROSSING_TIMEOUT);
        assert_eq!(cluster.at(0).route(1), None);
        cluster.run(MOMENT);
        assert_eq!(
            [cluster.at(0).route(1), cluster.at(1).route(0)].map(|it| it.unwrap().caller),
            [1, 1]
        );
    });
}

#[test]
fn a_job_that_is_suspended_at_any_moment_and_resumed_host_by_host_loses_nothing() {
    for_seeds(100, |cluster| {
        cluster.connect_all(Duration::ZERO);
        for _ in 0..3 {
            let span = cluster.net.rng.choice([LONGEST_LATENCY, MOMENT, TIMEOUT]).unwrap();
            for host in 0..cluster.size() {
                cluster.run_up_to(span / 16);
                cluster.stop(host);
            }
            cluster.run_up_to(3 * HANDSHAKE_TIMEOUT);
            for host in 0..cluster.size() {
                cluster.resume(host);
                cluster.run_up_to(span / 16);
            }
            cluster.run(MOMENT);
        }
        assert_eq!(failures(cluster), []);
        assert!(cluster.pairs().into_iter().all(|(a, b)| cluster.at(a).route(b).is_some()));
    });
}

#[test]
fn missing_peers_are_given_up_after_the_timeout_of_running_time() {
    for_seeds(50, |cluster| {
        cluster.reach(0, 1);
        cluster.run(MOMENT);
        [1, 2].into_iter().for_each(|host| cluster.stop(host));
        cluster.reach(0, 2);
        cluster.run(TIMEOUT / 2);
        cluster.stop(0);
        cluster.run_up_to(3 * TIMEOUT);
        cluster.resume(0);
        cluster.run(TIMEOUT / 4);
        assert_eq!(failures(cluster), []);
        cluster.run(TIMEOUT / 4 + TIMEOUT / 8);
        assert_eq!(failures(cluster).len(), 2);
    });
}

/// Calls, deaths, starts, cuts and repairs at random, and then none until all has settled.
fn run_with_faults(cluster: &mut Cluster) {
    for _ in 0..60 {
        let pairs = cluster.pairs();
        let (a, b) = cluster.net.rng.choice(pairs).unwrap();
        match cluster.net.rng.u8(..10) {
            0 => cluster.kill(a),
            1 | 2 => cluster.start(a),
            3 => cluster.net.set_cut(a, b, true),
            4 => cluster.net.set_cut(a, b, false),
            5 | 6 => cluster.reach(a, b),
            _ => [(a, b), (b, a)].into_iter().for_each(|(from, to)| cluster.reach(from, to)),
        }
        let spans = [LONGEST_LATENCY, LONGEST_LATENCY, CROSSING_TIMEOUT, TIMEOUT / 2];
        let span = cluster.net.rng.choice(spans).unwrap();
        cluster.run_up_to(span);
    }
    for (a, b) in cluster.pairs() {
        cluster.start(a);
        cluster.net.set_cut(a, b, false);
    }
    cluster.run(TIMEOUT);
}

#[test]
fn after_any_faults_no_link_has_only_one_end_and_all_peers_meet_again() {
    let seen = std::cell::RefCell::new(Vec::new());
    for_seeds(100, |cluster| {
        run_with_faults(cluster);
        for host in 0..cluster.size() {
            assert!(cluster.at(host).is_settled());
            for link in cluster.at(host).links().collect::<Vec<_>>() {
                assert!(cluster.at(link.peer_of(host)).links().any(|other| other == link));
            }
        }
        for failure in failures(cluster) {
            seen.borrow_mut().push(match failure {
                Event::CallFailed { errno: Errno::EHOSTUNREACH, after: TIMEOUT, .. } => "timeout",
                Event::Closed { errno: Errno::ECONNRESET, .. } => "reset",
                Event::Closed { errno: Errno::EHOSTUNREACH, silent_for, .. }
                    if (TIMEOUT..TIMEOUT + TIMEOUT / 8).contains(&silent_for) =>
                {
                    "silence"
                }
                _ => panic!("{failure:?}"),
            });
        }
        cluster.connect_all(Duration::ZERO);
        cluster.run(MOMENT);
        assert!(cluster.pairs().into_iter().all(|(a, b)| cluster.at(a).route(b).is_some()));
    });
    assert!(["timeout", "reset", "silence"].iter().all(|kind| seen.borrow().contains(kind)));
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    let [first, second, other] = [7, 7, 8].map(|seed| {
        let mut cluster = Cluster::new(seed);
        run_with_faults(&mut cluster);
        cluster.events()
    });
    assert!(first == second && first != other);
}
