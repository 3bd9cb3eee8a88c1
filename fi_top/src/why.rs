//! `--why`: who waits for whom. The likely causes come first, and then the waits.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use petgraph::graphmap::DiGraphMap;
use weft_inspect::record::{Endpoint, Link, LinkState, Peer, Waiting};

use crate::job::{Found, Job};
use crate::snapshot::{Snapshot, State};
use crate::text::{self, age, count};

/// The waits of one process that get a sentence, and the tags that one sentence names.
const LISTED: usize = 4;

pub fn explain(hosts: &[Snapshot], older_than: Duration) -> Vec<String> {
    let job = Job::new(hosts);
    let inquiry =
        Inquiry { job: &job, least: older_than.as_secs_f64(), queues: RefCell::default() };
    let members = 0..job.members.len();
    let mut sentences: Vec<String> = members.clone().filter_map(|it| inquiry.absence(it)).collect();
    let waits: Vec<Vec<Wait<'_>>> = members.map(|member| inquiry.waits(member)).collect();
    sentences.extend(inquiry.cycles(&waits));
    for (member, waits) in waits.iter().enumerate() {
        sentences.extend(waits.iter().take(LISTED).map(|wait| inquiry.sentence(member, wait)));
        if let Some(rest @ 1..) = waits.len().checked_sub(LISTED) {
            sentences.push(format!("{} has {}.", job.name(member), count(rest, "more wait")));
        }
    }
    if job.members.is_empty() {
        sentences.push("No Weft process was found.".to_owned());
    } else if sentences.is_empty() {
        sentences.push(format!("Nothing has waited for {} or more.", age(inquiry.least)));
    }
    sentences
}

/// One thing that an endpoint waits for.
struct Wait<'a> {
    endpoint: &'a Endpoint,
    /// `None` for any.
    peer: Option<&'a Peer>,
    seconds: f64,
    cause: Cause<'a>,
}

enum Cause<'a> {
    /// The peer has yet to answer the first call.
    Call(&'a Link),
    /// It gives no credit, or keeps no more payloads.
    Credit(&'a Link),
    /// It has yet to answer operations, or to send the rest of a message.
    Answer(&'a Link),
    Match(&'a Waiting),
    Message(&'a Waiting),
}

impl Cause<'_> {
    /// Lower for those that explain more.
    fn rank(&self) -> u8 {
        match self {
            Self::Call(_) => 0,
            Self::Credit(_) => 1,
            Self::Answer(_) => 2,
            Self::Match(_) => 3,
            Self::Message(receive) => 4 + u8::from(receive.peer.is_none()),
        }
    }
}

type BySource<'a> = HashMap<Option<usize>, Vec<&'a Waiting>>;

struct Inquiry<'a> {
    job: &'a Job<'a>,
    /// The shortest wait that counts.
    least: f64,
    /// Lists of receives or of messages, sorted by the members that they name when first needed.
    queues: RefCell<HashMap<*const Waiting, BySource<'a>>>,
}

impl<'a> Inquiry<'a> {
    /// What is wrong with a process, to follow its name.
    fn condition(&self, member: usize) -> Option<String> {
        let process = self.job.members[member].process;
        match (process.state, process.busy.first()) {
            (State::Stopped, _) => Some("is stopped".to_owned()),
            (State::Silent, _) => Some("does not answer fi_top".to_owned()),
            (_, Some(provider)) => Some(format!("is stuck in a call to {}", text::plain(provider))),
            _ => {
                let idle = process.idle_seconds().filter(|&idle| idle >= self.least)?;
                Some(format!("has not called the library for {}", age(idle)))
            }
        }
    }

    fn absence(&self, member: usize) -> Option<String> {
        Some(format!("{} {}.", self.job.full_name(member), self.condition(member)?))
    }

    fn waits(&self, member: usize) -> Vec<Wait<'a>> {
        let mut waits = Vec::new();
        for endpoint in &self.job.members[member].process.endpoints {
            for link in &endpoint.links {
                let (cause, seconds) = match link.state {
                    LinkState::Connecting => (Cause::Call(link), link.oldest_seconds),
                    _ if link.lacks_credit() || link.peer_is_full && link.operations > 0 => {
                        (Cause::Credit(link), link.longest_wait())
                    }
                    _ if link.operations > link.unmatched || link.incoming > 0 => {
                        (Cause::Answer(link), link.oldest_seconds)
                    }
                    _ => continue,
                };
                waits.push(Wait { endpoint, peer: Some(&link.peer), seconds, cause });
            }
            let wait = |it: &'a Waiting, cause| Wait {
                endpoint,
                peer: it.peer.as_ref(),
                seconds: it.oldest_seconds.unwrap_or(0.0),
                cause,
            };
            waits.extend(endpoint.sends.iter().map(|send| wait(send, Cause::Match(send))));
            waits.extend(endpoint.receives.iter().map(|it| wait(it, Cause::Message(it))));
        }
        waits.retain(|wait| wait.seconds >= self.least);
        // Most programs keep untagged receives for anyone posted all the time.
        let is_standing = |wait: &Wait<'_>| {
            matches!(wait.cause, Cause::Message(Waiting { peer: None, tag: None, .. }))
        };
        if self.condition(member).is_some() || !waits.iter().all(is_standing) {
            waits.retain(|wait| !is_standing(wait));
        }
        waits.sort_by(|a, b| {
            a.cause.rank().cmp(&b.cause.rank()).then(b.seconds.total_cmp(&a.seconds))
        });
        waits
    }

    /// One cycle for each group of processes that wait for each other.
    fn cycles(&self, waits: &[Vec<Wait<'_>>]) -> Vec<String> {
        let mut graph = DiGraphMap::<usize, ()>::new();
        // One that is not in the library waits for nobody.
        for (member, waits) in waits.iter().enumerate().filter(|it| self.condition(it.0).is_none())
        {
            let peers = waits.iter().filter_map(|wait| self.job.find(member, wait.peer?));
            graph.extend(peers.map(|peer| (member, peer.member)).filter(|(from, to)| from != to));
        }
        let groups = petgraph::algo::kosaraju_scc(&graph).into_iter().filter(|it| it.len() > 1);
        let sentence = |group: Vec<usize>| {
            let group = BTreeSet::from_iter(group);
            let (mut path, mut places) = (Vec::new(), HashMap::new());
            let mut member = *group.first()?;
            while !places.contains_key(&member) {
                places.insert(member, path.len());
                path.push(self.job.name(member));
                member = graph.neighbors(member).find(|next| group.contains(next))?;
            }
            let cycle = &path[places[&member]..];
            let (first, others) = (&cycle[0], cycle[1..].join(", which waits for "));
            Some(format!("A cycle: {first} waits for {others}, which waits for {first}."))
        };
        groups.filter_map(sentence).collect()
    }

    /// The entries of a member's list that name another member, or with `None` any peer.
    fn naming(
        &self,
        (member, list): (usize, &'a [Waiting]),
        named: Option<usize>,
    ) -> Vec<&'a Waiting> {
        let sort = || {
            let mut sorted = BySource::new();
            for entry in list {
                let found = entry.peer.as_ref().map(|peer| self.job.find(member, peer));
                if !matches!(found, Some(None)) {
                    sorted.entry(found.flatten().map(|it| it.member)).or_default().push(entry);
                }
            }
            sorted
        };
        let mut queues = self.queues.borrow_mut();
        queues.entry(list.as_ptr()).or_insert_with(sort).get(&named).cloned().unwrap_or_default()
    }

    fn sentence(&self, member: usize, wait: &Wait<'a>) -> String {
        let (name, peer) = (self.job.name(member), self.job.peer_name(member, wait.peer));
        let found = wait.peer.and_then(|peer| self.job.find(member, peer));
        let condition = found.and_then(|found| self.condition(found.member));
        let waited = format!("{name} has waited {}", age(wait.seconds));
        let (what, remark) = match wait.cause {
            Cause::Call(link) => {
                let address = text::address(&link.peer.address);
                let owner = found.map(|_| format!(" ({peer})")).unwrap_or_default();
                let cause = link.setback.as_deref().map(|it| format!(": {}", text::plain(it)));
                let remark = format!("does not answer{}", cause.unwrap_or_default());
                (format!("{waited} to connect to {address}{owner}"), Some(remark))
            }
            Cause::Credit(link) => (format!("{name} is held back by {peer}"), budget(link, found)),
            Cause::Answer(link) if link.operations > link.unmatched => {
                let operations = count(link.operations - link.unmatched, "operation");
                (format!("{waited} for the end of {operations} with {peer}"), None)
            }
            Cause::Answer(link) => (
                format!("{waited} for the rest of {} from {peer}", count(link.incoming, "message")),
                None,
            ),
            Cause::Match(send) => {
                let sends = format!("{} with {}", count(send.count, "message"), text::tag(send));
                let remark = found.and_then(|found| self.receives_of(found, member));
                (format!("{waited} to send {sends} to {peer}"), remark)
            }
            Cause::Message(receive) => {
                let wanted =
                    if receive.tag.is_some() { text::tag(receive) } else { "a message".to_owned() };
                let what = format!("{waited} for {wanted} from {peer}");
                // Unread input may hold what it waits for.
                let is_read = wait.endpoint.unread_bytes == 0;
                let messages = if is_read { wait.endpoint.messages.as_slice() } else { &[] };
                let Some(from) = wait.peer else {
                    let kept =
                        tags(messages.iter()).map(|it| format!("; it has been sent {it} instead"));
                    return format!("{what}{}.", kept.unwrap_or_default());
                };
                let sent = match found {
                    Some(found) => tags(self.naming((member, messages), Some(found.member))),
                    None => tags(messages.iter().filter(|it| it.peer.as_ref() == Some(from))),
                };
                (what, sent.map(|tags| format!("has sent {tags} instead")))
            }
        };
        let is_call = matches!(wait.cause, Cause::Call(_));
        let stranger =
            (found.is_none() && !is_call).then(|| "is in none of these snapshots".to_owned());
        let remarks: Vec<String> = [remark, condition, stranger].into_iter().flatten().collect();
        match remarks.is_empty() {
            true => format!("{what}."),
            false => format!("{what}, which {}.", remarks.join(", and ")),
        }
    }

    /// What a peer would take from a member.
    fn receives_of(&self, peer: Found<'a>, member: usize) -> Option<String> {
        let endpoint = peer.endpoint.filter(|it| !it.shares_receives)?;
        let listed = endpoint.receives.iter().fold(0_usize, |sum, it| sum.saturating_add(it.count));
        let list =
            (listed >= endpoint.posted).then_some((peer.member, endpoint.receives.as_slice()))?;
        let receives = [Some(member), None].map(|named| self.naming(list, named)).concat();
        let tags = tags(receives).map(|tags| format!("has posted receives only for {tags}"));
        Some(tags.unwrap_or_else(|| "has posted no receive for it".to_owned()))
    }
}

fn budget(link: &Link, peer: Option<Found<'_>>) -> Option<String> {
    let kept = peer.and_then(|peer| peer.endpoint).and_then(|it| Some((it.unexpected, it.budget?)));
    let is_full =
        kept.is_some_and(|(kept, most)| kept.messages > most.messages || kept.bytes > most.bytes);
    let kept = kept
        .map_or("unexpected messages".to_owned(), |it| count(it.0.messages, "unexpected message"));
    Some(match is_full || link.peer_is_full {
        true => format!("has spent its budget, FI_UNEXPECTED_MEMORY, on {kept}"),
        false => "has given no credit for more messages".to_owned(),
    })
}

/// The first few different tags.
fn tags<'a>(list: impl IntoIterator<Item = &'a Waiting>) -> Option<String> {
    let mut named: Vec<String> = Vec::new();
    for entry in list {
        let tag =
            if entry.tag.is_some() { text::tag(entry) } else { "untagged messages".to_owned() };
        if !named.contains(&tag) {
            let is_full = named.len() == LISTED;
            named.push(if is_full { "others".to_owned() } else { tag });
            if is_full {
                break;
            }
        }
    }
    let last = named.pop()?;
    Some(if named.is_empty() { last } else { format!("{} and {last}", named.join(", ")) })
}
