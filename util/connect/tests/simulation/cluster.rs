//! Hosts whose endpoints start and die, and the loop that moves the clock from event to event.

use std::time::Duration;

use crate::endpoint::{Endpoint, Event};
use crate::network::{Host, Network, Packet};

pub struct Cluster {
    pub net: Network,
    hosts: Vec<Option<Endpoint>>,
    /// The events of endpoints that have died.
    past: Vec<(Duration, Event)>,
}

impl Cluster {
    /// Three to six hosts, each with an endpoint.
    pub fn new(seed: u64) -> Self {
        let mut net = Network::new(seed);
        let hosts = (0..net.rng.usize(3..=6)).map(|host| Some(Endpoint::new(host))).collect();
        Self { net, hosts, past: Vec::new() }
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    pub fn at(&mut self, host: Host) -> &mut Endpoint {
        self.hosts[host].as_mut().expect("it is running")
    }

    /// Every ordered pair of different hosts.
    pub fn pairs(&self) -> Vec<(Host, Host)> {
        let hosts = || 0..self.size();
        hosts().flat_map(|a| hosts().map(move |b| (a, b))).filter(|(a, b)| a != b).collect()
    }

    pub fn events(&self) -> Vec<(Duration, Event)> {
        self.hosts.iter().flatten().flat_map(|it| &it.events).chain(&self.past).copied().collect()
    }

    pub fn reach(&mut self, from: Host, to: Host) {
        self.hosts[from].iter_mut().for_each(|endpoint| endpoint.reach(to, &mut self.net));
    }

    /// Has everybody call everybody, in a random order, with up to `gap` between two calls.
    pub fn connect_all(&mut self, gap: Duration) {
        let mut pairs = self.pairs();
        self.net.rng.shuffle(&mut pairs);
        for (from, to) in pairs {
            self.reach(from, to);
            self.run_up_to(gap);
        }
    }

    pub fn start(&mut self, host: Host) {
        self.hosts[host].get_or_insert_with(|| Endpoint::new(host));
    }

    pub fn kill(&mut self, host: Host) {
        if let Some(endpoint) = self.hosts[host].take() {
            self.past.extend(&endpoint.events);
            endpoint.hang_up_all(&mut self.net);
        }
    }

    pub fn stop(&mut self, host: Host) {
        self.net.stopped.insert(host);
    }

    /// Its timers run before it reads what has come, which is the harder order.
    pub fn resume(&mut self, host: Host) {
        self.net.stopped.remove(&host);
        if let Some(endpoint) = &mut self.hosts[host] {
            endpoint.resumed = self.net.elapsed;
            endpoint.tick(&mut self.net);
        }
    }

    /// Runs for a random time.
    pub fn run_up_to(&mut self, span: Duration) {
        let span = span.mul_f64(self.net.rng.f64());
        self.run(span);
    }

    pub fn run(&mut self, span: Duration) {
        let Self { net, hosts, .. } = self;
        let end = net.elapsed + span;
        loop {
            let running = hosts.iter().flatten().filter(|it| !net.stopped.contains(&it.host));
            let deadlines = running.filter_map(|it| it.deadline(net));
            let next = deadlines.chain(net.next_arrival()).min().filter(|&next| next <= end);
            net.elapsed = net.elapsed.max(next.unwrap_or(end));
            if next.is_none() {
                return;
            }
            while let Some((host, connection, packet)) = net.receive() {
                match (hosts.get_mut(host), packet) {
                    (Some(Some(endpoint)), _) => endpoint.receive(connection, packet, net),
                    (_, Packet::Open) => net.send(host, connection, Packet::NobodyListens),
                    (_, Packet::HangUp | Packet::NobodyListens) => {}
                    _ => net.send(host, connection, Packet::HangUp),
                }
            }
            for endpoint in hosts.iter_mut().flatten() {
                if !net.stopped.contains(&endpoint.host)
                    && endpoint.deadline(net).is_some_and(|due| due <= net.elapsed)
                {
                    endpoint.tick(net);
                    let is_done = endpoint.deadline(net).is_none_or(|due| due > net.elapsed);
                    assert!(is_done, "a deadline is still due after its tick, so it would spin");
                }
            }
        }
    }

    /// Checks that no handshake is left, and that each pair sends both ways on one link.
    #[track_caller]
    pub fn assert_fully_connected(&mut self) {
        for (a, b) in self.pairs() {
            let route = self.at(a).route(b);
            assert!(route.is_some() && self.at(a).is_settled(), "{a} has not reached {b}");
            assert_eq!(route, self.at(b).route(a), "{a} and {b} chose different links");
        }
    }
}
