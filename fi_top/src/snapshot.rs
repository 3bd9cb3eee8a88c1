//! One host's processes at one moment, as `--json` writes them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use weft_inspect::record::{Cache, Endpoint, Waiting};
use weft_inspect::{Library, Record};

use crate::text;

/// The version of the format. Fields may be added within it.
pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: u32,
    pub host: String,
    /// Seconds since 1970.
    pub time: f64,
    pub processes: Vec<Process>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Answering,
    /// Its service thread does not run, or it has no descriptor left to accept a call with.
    Silent,
    /// By a signal or a debugger.
    Stopped,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: i32,
    pub name: String,
    /// As its launcher has numbered it.
    pub rank: Option<u32>,
    pub state: State,
    /// Its core, and its plug-ins. The incarnations that its peers know lead here.
    pub libraries: Vec<Library>,
    pub endpoints: Vec<Endpoint>,
    pub caches: Vec<Cache>,
    /// The providers in which a thread has stayed in one call.
    pub busy: Vec<String>,
}

impl Snapshot {
    /// All that a file holds, which may be the output of several hosts one after another.
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let read = || -> Result<Vec<Self>> {
            let text = match path == "-" {
                true => std::io::read_to_string(std::io::stdin()),
                false => std::fs::read_to_string(path),
            }?;
            let values = || serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
            for value in values().into_iter() {
                let Versioned { version } = value.context("it is no output of fi_top --json")?;
                ensure!(
                    version == VERSION,
                    "it has version {version}, and this fi_top reads {VERSION}"
                );
            }
            let all: Vec<Self> = values().into_iter().collect::<Result<_, _>>()?;
            if all.is_empty() { bail!("it is empty") } else { Ok(all) }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn to_json(&self) -> String {
        text::plain_json(&serde_json::to_string(self).expect("it is plain data")) + "\n"
    }
}

impl Process {
    /// Takes in one record of an answer.
    pub fn add(&mut self, record: Record) {
        match (record, self.endpoints.last_mut()) {
            (Record::Endpoint(endpoint), _) => self.endpoints.push(endpoint),
            (Record::Cache(cache), _) => self.caches.push(cache),
            (Record::Busy(provider), _) => self.busy.push(provider),
            (Record::Link(link), Some(endpoint)) => endpoint.links.push(link),
            (Record::Receive(receive), Some(endpoint)) => endpoint.receives.push(receive),
            (Record::Message(message), Some(endpoint)) => endpoint.messages.push(message),
            (Record::Send(send), Some(endpoint)) => endpoint.sends.push(send),
            (Record::End, _) | (_, None) => {}
        }
    }

    /// Joins what the answer gave in several steps, and sharpens the ages.
    pub fn settle(&mut self) {
        for endpoint in &mut self.endpoints {
            let Endpoint { links, receives, messages, sends, idle_seconds, .. } = endpoint;
            [&mut *receives, messages, sends].into_iter().for_each(join_alike);
            // An operation is no younger than the application's last call.
            let idle = idle_seconds.unwrap_or(0.0);
            for receive in receives {
                receive.oldest_seconds = receive.oldest_seconds.map(|age| age.max(idle));
            }
            let mut unmatched = HashMap::<_, f64>::new();
            for send in &*sends {
                let oldest = unmatched.entry(send.peer.as_ref()).or_default();
                *oldest = oldest.max(send.oldest_seconds.unwrap_or(0.0));
            }
            for link in links {
                let send = unmatched.get(&Some(&link.peer)).filter(|_| link.unmatched > 0);
                link.oldest_unmatched_seconds = *send.unwrap_or(&0.0);
                if link.operations > link.unmatched || link.lacks_credit() {
                    link.oldest_seconds = link.oldest_seconds.max(idle);
                }
            }
        }
    }

    /// For how long it has not called the library, if that is known and no thread sleeps in it.
    pub fn idle_seconds(&self) -> Option<f64> {
        let each = self.endpoints.iter().map(|it| it.idle_seconds.filter(|_| !it.is_sleeping));
        let all = each.collect::<Option<Vec<f64>>>().filter(|_| self.busy.is_empty())?;
        all.into_iter().reduce(f64::min)
    }
}

fn join_alike(list: &mut Vec<Waiting>) {
    let mut places = HashMap::new();
    for next in std::mem::take(list) {
        let place = *places.entry((next.peer.clone(), next.tag, next.ignore)).or_insert(list.len());
        match list.get_mut(place) {
            Some(known) => {
                known.count = known.count.saturating_add(next.count);
                let ages = known.oldest_seconds.into_iter().chain(next.oldest_seconds);
                known.oldest_seconds = ages.reduce(f64::max);
            }
            None => list.push(next),
        }
    }
}
