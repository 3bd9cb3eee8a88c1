//! The rows that the live view and the plain output share.

use std::collections::HashMap;
use std::io::Write;

use tabwriter::TabWriter;
use weft_inspect::Incarnation;
use weft_inspect::record::{Cache, Endpoint, Link, LinkState, Peer};

use crate::job::{Job, Member};
use crate::snapshot::{Snapshot, State};
use crate::text::{self, age, figure};

pub const ENDPOINTS: [&str; 11] =
    ["PID", "RANK", "NAME", "STATE", "PROVIDER", "PEERS", "OUT/s", "IN/s", "WAIT", "POST", "UNEXP"];
pub const LINKS: [&str; 11] =
    ["PEER", "VIA", "LINK", "OUT/s", "IN/s", "B/s", "WAIT", "OLDEST", "CREDIT", "RETX", "RAIL"];
pub const QUEUES: [&str; 5] = ["QUEUE", "COUNT", "TAG", "PEER", "OLDEST"];

/// What has no figure.
const NONE: &str = "-";

/// One row of the first table. A process without an endpoint to show has one too.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub member: usize,
    pub endpoint: Option<&'a Endpoint>,
}

/// The counts of an endpoint's links to one peer at some time: messages out and in, and bytes.
type Counts<'a> = HashMap<(Option<Incarnation>, &'a Peer), [u64; 3]>;

pub struct Tables<'a> {
    pub job: Job<'a>,
    /// The earlier snapshot, and its time.
    before: Option<(Counts<'a>, &'a Snapshot)>,
    now: Counts<'a>,
}

fn counts<'a>(hosts: &'a [Snapshot]) -> Counts<'a> {
    let mut counts = Counts::new();
    for endpoint in hosts.iter().flat_map(|it| &it.processes).flat_map(|it| &it.endpoints) {
        for link in &endpoint.links {
            let sums = counts.entry((endpoint.incarnation, &link.peer)).or_default();
            let own = [link.sent_messages, link.received_messages, link.bytes];
            *sums = std::array::from_fn(|at| sums[at].saturating_add(own[at]));
        }
    }
    counts
}

impl<'a> Tables<'a> {
    /// Rates need an earlier snapshot of this host, which is the last of the `hosts`.
    pub fn new(hosts: &'a [Snapshot], before: &'a [Snapshot]) -> Self {
        let before = before.first().map(|first| (counts(before), first));
        Self { job: Job::new(hosts), before, now: counts(hosts) }
    }

    pub fn subjects(&self) -> Vec<Subject<'a>> {
        let each = self.job.members.iter().enumerate().flat_map(|(member, it)| {
            let endpoints = it.process.endpoints.iter().map(Some);
            let none = it.process.endpoints.is_empty().then_some(None);
            endpoints.chain(none).map(move |endpoint| Subject { member, endpoint })
        });
        each.collect()
    }

    /// Those of all the links to these peers together.
    fn rates(&self, subject: Subject<'a>, peers: &[&'a Peer]) -> [String; 3] {
        let now = self.job.members[subject.member].snapshot;
        let incarnation = subject.endpoint.and_then(|endpoint| endpoint.incarnation);
        let before =
            self.before.as_ref().filter(|it| it.1.host == now.host && it.1.time < now.time);
        let Some((before, earlier)) = before.filter(|_| incarnation.is_some()) else {
            return [NONE; 3].map(str::to_owned);
        };
        std::array::from_fn(|at| {
            let count = |of: &Counts<'a>, peer| of.get(&(incarnation, peer)).map_or(0, |it| it[at]);
            let each = peers
                .iter()
                .map(|&it| count(&self.now, it).saturating_sub(count(before, it)) as f64);
            figure(each.fold(0.0, |sum, next| sum + next) / (now.time - earlier.time))
        })
    }

    pub fn endpoint(&self, subject: Subject<'a>) -> Vec<String> {
        let Member { process, .. } = self.job.members[subject.member];
        let state = match (process.state, subject.endpoint) {
            (State::Stopped, _) => "stopped".to_owned(),
            (State::Silent, _) => "silent".to_owned(),
            (_, Some(Endpoint { is_sleeping: true, .. })) => "asleep".to_owned(),
            (_, Some(Endpoint { idle_seconds: Some(idle @ 1.0..), .. })) => {
                format!("away {}", age(*idle).replace(' ', "").replace("min", "m"))
            }
            (_, Some(Endpoint { idle_seconds: Some(_), .. })) => "active".to_owned(),
            _ if !process.busy.is_empty() => "in a call".to_owned(),
            _ => NONE.to_owned(),
        };
        let rank = process.rank.map_or(NONE.to_owned(), |rank| rank.to_string());
        let mut row = vec![process.pid.to_string(), rank, text::plain(&process.name), state];
        let Some(endpoint) = subject.endpoint else { return row };
        let peers: Vec<&Peer> = by_peer(endpoint).iter().map(|links| &links[0].peer).collect();
        let [sent, received, _] = self.rates(subject, &peers);
        let operations = endpoint.links.iter().map(|link| link.operations as f64);
        let waiting = operations.fold(endpoint.transmits as f64, |sum, next| sum + next);
        row.extend([text::plain(&endpoint.provider), figure(peers.len() as f64), sent, received]);
        row.extend(
            [waiting, endpoint.posted as f64, endpoint.unexpected.messages as f64].map(figure),
        );
        row
    }

    /// What tells an endpoint from the others.
    pub fn title(&self, subject: Subject<'a>) -> String {
        let name = self.job.name(subject.member);
        subject.endpoint.map_or(name.clone(), |endpoint| {
            format!(
                "{name} at {} on {}",
                text::address(&endpoint.address),
                text::plain(&endpoint.domain)
            )
        })
    }

    /// A row for each peer, those first that are waited for longest.
    pub fn links(&self, subject: Subject<'a>) -> impl Iterator<Item = Vec<String>> {
        let peers = subject.endpoint.map(by_peer).unwrap_or_default();
        peers.into_iter().map(move |links| self.link(subject, &links))
    }

    fn link(&self, subject: Subject<'a>, links: &[&'a Link]) -> Vec<String> {
        let link = links[0];
        let address = text::address(&link.peer.address);
        let peer = match self.job.find(subject.member, &link.peer) {
            Some(found) => format!("{} {address}", self.job.name(found.member)),
            None => address,
        };
        let provider = subject.endpoint.map_or("", |endpoint| &endpoint.provider);
        let state = match link.state {
            LinkState::Connecting => "calling",
            LinkState::Open if link.peer_is_full => "full",
            LinkState::Open => "open",
            LinkState::Closing => "closing",
        };
        let sum = |of: fn(&Link) -> Option<f64>| {
            links.iter().filter_map(|it| of(it)).reduce(|a, b| a + b)
        };
        let waiting = sum(|link| Some(link.operations as f64 + link.incoming as f64));
        let shown = |text: Option<String>| text.unwrap_or(NONE.to_owned());
        let mut row = vec![
            peer,
            text::plain(link.transport.as_deref().unwrap_or(provider)),
            state.to_owned(),
        ];
        row.extend(self.rates(subject, &[&link.peer]));
        row.extend(
            [
                waiting.map(figure),
                (waiting > Some(0.0)).then(|| age(link.longest_wait())),
                links
                    .iter()
                    .filter_map(|it| it.credits)
                    .map(|it| it.messages)
                    .min()
                    .map(|it| figure(it as f64)),
                sum(|link| link.retransmissions.map(|count| count as f64)).map(figure),
                link.rails.map(|(up, all)| format!("{up}/{all}")),
            ]
            .map(shown),
        );
        row
    }

    pub fn queues(&self, subject: Subject<'a>) -> impl Iterator<Item = Vec<String>> {
        let lists = subject.endpoint.into_iter().flat_map(|it| {
            [("unmatched send", &it.sends), ("posted", &it.receives), ("unexpected", &it.messages)]
        });
        let each = lists.flat_map(|(queue, list)| list.iter().map(move |entry| (queue, entry)));
        each.map(move |(queue, entry)| {
            let peer = self.job.peer_name(subject.member, entry.peer.as_ref());
            let oldest = entry.oldest_seconds.map_or(NONE.to_owned(), age);
            vec![queue.to_owned(), entry.count.to_string(), text::tag(entry), peer, oldest]
        })
    }

    pub fn caches(&self, member: usize) -> impl Iterator<Item = String> {
        self.job.members[member].process.caches.iter().map(|cache| {
            let Cache { entries, bytes, hits, misses, invalidations, evictions, .. } = *cache;
            let [entries, bytes, hits, misses, dropped] =
                [entries as u64, bytes as u64, hits, misses, invalidations.saturating_add(evictions)]
                    .map(|count| figure(count as f64));
            format!(
                "cache of {}: {entries} entries, {bytes} bytes, {hits} hits, {misses} misses, {dropped} dropped",
                text::plain(&cache.device)
            )
        })
    }
}

/// The links to each peer, with the oldest waits first.
fn by_peer(endpoint: &Endpoint) -> Vec<Vec<&Link>> {
    let mut links: Vec<&Link> = endpoint.links.iter().collect();
    // Whole seconds, so that the rows of a healthy job stay in their places.
    links.sort_by_key(|link| (std::cmp::Reverse(link.longest_wait() as u64), link.entry));
    let (mut peers, mut places) = (Vec::<Vec<&Link>>::new(), HashMap::new());
    for link in links {
        let place = *places.entry(&link.peer).or_insert(peers.len());
        peers.resize(peers.len().max(place + 1), Vec::new());
        peers[place].push(link);
    }
    peers
}

/// All of it, for a file or a pipe.
pub fn print(hosts: &[Snapshot], before: &[Snapshot]) -> String {
    let tables = Tables::new(hosts, before);
    let subjects = tables.subjects();
    let mut output = aligned("", &ENDPOINTS, subjects.iter().map(|&it| tables.endpoint(it)));
    if subjects.is_empty() {
        output = "No Weft process was found.\n".to_owned();
    }
    for (place, &subject) in subjects.iter().enumerate() {
        let is_last = subjects.get(place + 1).is_none_or(|next| next.member != subject.member);
        let caches =
            tables.caches(subject.member).filter(|_| is_last).map(|it| format!("  {it}\n"));
        let lists = [
            aligned("  ", &LINKS, tables.links(subject)),
            aligned("  ", &QUEUES, tables.queues(subject)),
        ];
        let details: String = lists.into_iter().chain(caches).collect();
        if subject.endpoint.is_some() || !details.is_empty() {
            output += &format!("\n{}\n{details}", tables.title(subject));
        }
    }
    output
}

/// A table, or nothing if it has no rows.
fn aligned(indent: &str, titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut rows = rows.peekable();
    let header = rows.peek().map(|_| titles.iter().map(|&title| title.to_owned()).collect());
    let mut table = TabWriter::new(Vec::new()).padding(2);
    for mut row in header.into_iter().chain(rows) {
        row.resize(titles.len(), NONE.to_owned());
        writeln!(table, "{indent}{}", row.join("\t")).expect("a vector takes all");
    }
    String::from_utf8_lossy(&table.into_inner().expect("a vector takes all")).into_owned()
}
