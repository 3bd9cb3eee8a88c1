//! `--prometheus`. Links to one peer are added up.

use std::collections::HashMap;

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use weft_inspect::record::{Cache, Endpoint, Link, LinkState};

use crate::snapshot::{Process, Snapshot, State};
use crate::text::plain;

/// A name, its help, and its value. The name of a counter ends in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

fn flag(is_so: bool) -> Option<f64> {
    Some(u8::from(is_so).into())
}

#[rustfmt::skip]
const PROCESS: &[Metric<Process>] = &[
    ("weft_process_answers", "Whether it has answered.", |it| flag(it.state == State::Answering)),
    ("weft_process_stopped", "Whether a signal or a debugger has stopped it.", |it| flag(it.state == State::Stopped)),
];
#[rustfmt::skip]
const ENDPOINT: &[Metric<Endpoint>] = &[
    ("weft_endpoint_idle_seconds", "Since the application's last call, unless it sleeps in one.", |it| it.idle_seconds.map(|idle| if it.is_sleeping { 0.0 } else { idle })),
    ("weft_endpoint_posted_receives", "Receives that have not ended.", |it| Some(it.posted as f64)),
    ("weft_endpoint_unexpected_messages", "Messages that wait for a receive.", |it| Some(it.unexpected.messages as f64)),
    ("weft_endpoint_unexpected_bytes", "What those take of the budget.", |it| Some(it.unexpected.bytes as f64)),
    ("weft_endpoint_budget_bytes", "The budget of unexpected messages.", |it| Some(it.budget?.bytes as f64)),
];
#[rustfmt::skip]
const PEER: &[Metric<Link>] = &[
    ("weft_peer_links_open", "Open links.", |it| flag(it.state == LinkState::Open)),
    ("weft_peer_sent_messages_total", "Messages posted.", |it| Some(it.sent_messages as f64)),
    ("weft_peer_received_messages_total", "Messages that have arrived.", |it| Some(it.received_messages as f64)),
    ("weft_peer_bytes_total", "Bytes written, or moved directly by own operations.", |it| Some(it.bytes as f64)),
    ("weft_peer_retransmissions_total", "Packets sent again.", |it| Some(it.retransmissions? as f64)),
    ("weft_peer_waiting_operations", "Operations that have not ended.", |it| Some(it.operations as f64)),
    ("weft_peer_oldest_operation_seconds", "The least age of the oldest.", |it| Some(it.longest_wait())),
    ("weft_peer_message_credits", "Messages that may be sent before more credit comes.", |it| Some(it.credits?.messages as f64)),
    ("weft_peer_rails_up", "Rails that carry the link.", |it| Some(it.rails?.0 as f64)),
];
#[rustfmt::skip]
const CACHE: &[Metric<Cache>] = &[
    ("weft_cache_entries", "Cached registrations.", |it| Some(it.entries as f64)),
    ("weft_cache_bytes", "Bytes in those.", |it| Some(it.bytes as f64)),
    ("weft_cache_hits_total", "Requests answered from the cache.", |it| Some(it.hits as f64)),
    ("weft_cache_misses_total", "Requests that took a new registration.", |it| Some(it.misses as f64)),
    ("weft_cache_invalidations_total", "Entries whose memory changed.", |it| Some(it.invalidations as f64)),
    ("weft_cache_evictions_total", "Entries dropped to make room.", |it| Some(it.evictions as f64)),
];

#[derive(Default)]
struct Families {
    registry: Registry,
    counters: HashMap<&'static str, CounterVec>,
    gauges: HashMap<&'static str, GaugeVec>,
}

impl Families {
    fn add<T>(&mut self, metrics: &[Metric<T>], labels: &[(&str, String)], of: &T) -> Result<()> {
        let (names, values): (Vec<&str>, Vec<String>) =
            labels.iter().map(|it| (it.0, plain(&it.1))).unzip();
        for &(name, help, value) in metrics {
            let Some(value) = value(of) else { continue };
            if name.ends_with("_total") {
                if !self.counters.contains_key(name) {
                    let family = CounterVec::new(Opts::new(name, help), &names)?;
                    self.registry.register(Box::new(family.clone()))?;
                    self.counters.insert(name, family);
                }
                self.counters[name].with_label_values(&values).inc_by(value);
                continue;
            }
            if !self.gauges.contains_key(name) {
                let family = GaugeVec::new(Opts::new(name, help), &names)?;
                self.registry.register(Box::new(family.clone()))?;
                self.gauges.insert(name, family);
            }
            let gauge = self.gauges[name].with_label_values(&values);
            gauge.set(if name.ends_with("_seconds") {
                gauge.get().max(value)
            } else {
                gauge.get() + value
            });
        }
        Ok(())
    }
}

pub fn encode(hosts: &[Snapshot]) -> Result<String> {
    let mut families = Families::default();
    for (snapshot, process) in
        hosts.iter().flat_map(|it| it.processes.iter().map(move |each| (it, each)))
    {
        let rank = process.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let (host, pid, name) =
            (snapshot.host.clone(), process.pid.to_string(), process.name.clone());
        let own = [("host", host), ("pid", pid), ("name", name), ("rank", rank)];
        families.add(PROCESS, &own, process)?;
        for cache in &process.caches {
            families.add(
                CACHE,
                &[&own[..], &[("device", cache.device.clone())]].concat(),
                cache,
            )?;
        }
        for endpoint in &process.endpoints {
            let more =
                [("provider", endpoint.provider.clone()), ("address", endpoint.address.clone())];
            let own = [&own[..], &more].concat();
            families.add(ENDPOINT, &own, endpoint)?;
            for link in &endpoint.links {
                families.add(
                    PEER,
                    &[&own[..], &[("peer", link.peer.address.clone())]].concat(),
                    link,
                )?;
            }
        }
    }
    Ok(TextEncoder::new().encode_to_string(&families.registry.gather())?)
}
