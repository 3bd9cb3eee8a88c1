//! Random traffic in random weather: every message arrives once, whole and in order.

use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;
use weft_api::Flags;
use weft_reliable::{Counts, Delivery, Nanos};

use crate::host::{Host, Setup, run};
use crate::network::{MICROSECOND, MILLISECOND, Net, SECOND, Weather};

pub fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SEEDS") else { return 0..usual };
    let number = |text: &str| text.trim().parse().expect("WEFT_SEEDS is a number, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Zero half of the time, so that each misdeed is also seen without the others.
fn share(rng: &mut Rng, most: u8) -> u8 {
    if rng.bool() { rng.u8(..=most) } else { 0 }
}

pub fn scaled(rng: &mut Rng, most_bits: u32) -> u64 {
    let bits = rng.u32(..=most_bits);
    rng.u64(..1 << bits)
}

pub fn conditions(rng: &mut Rng) -> (Weather, Setup) {
    let lossy = rng.u8(..4) > 0;
    let setup = Setup {
        delivery: if lossy { Delivery::Lossy } else { Delivery::Unordered },
        datagram: [256, 1024, 1472, 8972, 65507][rng.usize(..5)],
        window: 1024 << rng.u32(..10),
        eager_limit: 1024 << rng.u32(..8),
        key: (rng.u8(..8) == 0).then_some("secret"),
        ..Setup::default()
    };
    let mut weather = Weather {
        busy: share(rng, 10),
        stragglers: share(rng, 5),
        delay: MICROSECOND + scaled(rng, 24),
        jitter: scaled(rng, 22),
        tells_source: rng.bool(),
        wraps: rng.bool(),
        ..Weather::default()
    };
    if lossy {
        weather.loss = if rng.u8(..8) == 0 { 30 } else { share(rng, 30) };
        weather.path_limit = rng.bool().then(|| rng.usize(548..10_000));
        weather.not_ready = if weather.loss == 0 { share(rng, 40) } else { 0 };
    }
    weather.duplication = share(rng, 20);
    (weather, setup)
}

/// Returns the time taken and what the hosts counted.
fn simulate(seed: u64) -> (Nanos, Vec<Counts>) {
    let mut rng = Rng::with_seed(seed);
    let (weather, setup) = conditions(&mut rng);
    let net = Net::new(rng.fork(), weather.clone());
    let count = rng.u8(2..=3);
    let mut hosts: Vec<_> = (0..count).map(|number| Host::start(&net, number, &setup)).collect();
    let mut expected = Vec::new();
    let mut unposted = Vec::new();
    for _ in 0..rng.usize(1..40) {
        let (from, to) = (rng.u8(..count), rng.u8(..count));
        let mut payload = vec![0; scaled(&mut rng, 17) as usize];
        rng.fill(&mut payload);
        let flags = [Flags::empty(), Flags::TRANSMIT_COMPLETE, Flags::DELIVERY_COMPLETE];
        hosts[from as usize].send(to, payload.clone(), flags[rng.usize(..3)]).unwrap();
        unposted.push((from, to, payload));
        match rng.u8(..12) {
            0 => hosts[to as usize].set_away(rng.bool()),
            1 if weather.path_limit.is_some() => {
                net.world().weather.path_limit = Some(rng.usize(548..10_000));
            }
            2..6 => drop(run(&net, &mut hosts, 1 + scaled(&mut rng, 26), |_| false)),
            6..9 => post_receives(&mut hosts, &mut unposted, &mut expected),
            _ => {}
        }
    }
    hosts.iter_mut().for_each(|host| host.set_away(false));
    post_receives(&mut hosts, &mut unposted, &mut expected);
    let all_done = |hosts: &[Host]| hosts.iter().all(|host| host.pending() == 0);
    assert!(run(&net, &mut hosts, 3600 * SECOND, all_done), "stuck in {weather:?} {setup:?}");
    let finished = net.world().now;

    for host in &mut hosts {
        (0..count).for_each(|from| _ = host.receive(from, 0));
    }
    run(&net, &mut hosts, 100 * (weather.delay + weather.jitter) + MILLISECOND, |_| false);
    for host in &hosts {
        assert_eq!(host.pending(), usize::from(count), "a message came twice");
        let failure = host.outcomes.iter().find_map(|outcome| outcome.result.as_ref().err());
        assert_eq!((failure, host.losses), (None, Flags::empty()), "in {weather:?} {setup:?}");
        assert_eq!((host.counts().foreign, host.counts().malformed), (0, 0));
    }
    for (to, context, payload) in expected {
        assert!(hosts[to].outcome(context) == Some(&Ok(payload)), "a message has the wrong bytes");
    }
    (finished, hosts.iter().map(Host::counts).collect())
}

fn post_receives(
    hosts: &mut [Host],
    unposted: &mut Vec<(u8, u8, Vec<u8>)>,
    expected: &mut Vec<(usize, usize, Vec<u8>)>,
) {
    for (from, to, payload) in unposted.drain(..) {
        let context = hosts[to as usize].receive(from, payload.len() + 1);
        expected.push((to.into(), context, payload));
    }
}

#[test]
fn every_message_arrives_once_whole_and_in_order() {
    for seed in seeds(300) {
        assert!(catch_unwind(|| simulate(seed)).is_ok(), "replay with WEFT_SEEDS={seed}");
    }
}

#[test]
fn a_seed_replays() {
    let runs = || (0..10).map(simulate).collect::<Vec<_>>();
    let first = runs();
    assert_eq!(first, runs());
    assert!(first.iter().flat_map(|run| &run.1).any(|counts| counts.retransmitted > 0));
}
