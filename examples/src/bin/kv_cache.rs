//! A cache of pages, such as a language model's keys and values. No page is ever copied.
//!
//! ```sh
//! kv_cache serve                 # prints its address
//! kv_cache ADDRESS NAME          # stores 64 pages under that name, fetches them, and checks them
//! kv_cache ADDRESS NAME freeze   # the same, but it stops once in mid-request, until SIGCONT
//! ```
//!
//! The server leases the pages of one entry to a client. That moves them in one batch, whose
//! notification ends the lease. A client that takes too long is evicted, and may call again.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use weft::{Address, Batch, Buffer, Caps, Domain, Handle, Key, Peer, Pool, Query, Rights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PAGE: usize = 64 << 10;
const PAGES: usize = 64;
const POOL: usize = 48 << 20;
const LONGEST_MESSAGE: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 5;

/// The tag of requests. An answer and a notification have their request's number.
const REQUEST: u64 = 0;

#[derive(Serialize, Deserialize)]
struct Request {
    number: u64,
    name: String,
    /// How many pages to store, or `None` to fetch them.
    pages: Option<usize>,
}

/// The keys of an entry's pages, or why there are none.
type Answer = std::result::Result<Vec<Key>, String>;

struct Server {
    domain: Domain,
    endpoint: Handle,
    pool: Pool,
    entries: Mutex<HashMap<String, Vec<Buffer>>>,
}

impl Server {
    async fn run(self: Arc<Self>) -> Result<()> {
        println!("{}", self.endpoint.address()?);
        let room = Buffer::zeroed(LONGEST_MESSAGE);
        let mut requests = self.endpoint.messages(Peer::ANY.tag(REQUEST), room);
        loop {
            let message = match requests.recv().await {
                Ok(message) => message,
                Err(error) => {
                    eprintln!("a request was lost: {error}");
                    continue;
                }
            };
            let client = message.source.ok_or("the provider does not name senders")?;
            match serde_json::from_slice(&message.buffer) {
                Ok(request) => _ = tokio::spawn(Arc::clone(&self).serve(client, request)),
                Err(error) => eprintln!("that is no request: {error}"),
            }
            requests.recycle(message.buffer);
        }
    }

    async fn serve(self: Arc<Self>, client: Peer, request: Request) {
        match timeout(PATIENCE, self.lend(client, &request)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                eprintln!("{:?}: {error}", request.name);
                _ = self.answer(client, &request, Err(error.to_string())).await;
            }
            // Dropping the future has ended the lease, so the pages are free again.
            Err(_) => match self.endpoint.evict(client) {
                Ok(()) => println!("evicted the client of {:?}", request.name),
                Err(error) => eprintln!("{:?}: {error}", request.name),
            },
        }
    }

    async fn lend(&self, client: Peer, request: &Request) -> Result<()> {
        let lease = match request.pages {
            Some(count) => {
                let pages: weft::Result<Vec<_>> =
                    (0..count).map(|_| self.pool.take(PAGE)).collect();
                self.domain.lease(pages?, Rights::Write)?
            }
            None => {
                // Any number of clients may read an entry at once, even while it is replaced.
                let mut entries = self.entries.lock().unwrap();
                let pages = entries.get_mut(&request.name).ok_or("there is no such entry")?;
                self.domain.lease(pages.iter_mut().map(Buffer::share), Rights::Read)?
            }
        };
        self.answer(client, request, Ok(lease.keys().to_vec())).await?;
        self.endpoint.recv(client.tag(request.number), Buffer::default()).await?;
        let pages = lease.end();
        if request.pages.is_some() {
            self.entries.lock().unwrap().insert(request.name.clone(), pages);
        }
        self.answer(client, request, Ok(Vec::new())).await
    }

    async fn answer(&self, client: Peer, request: &Request, answer: Answer) -> Result<()> {
        self.endpoint.send(client.tag(request.number), serde_json::to_vec(&answer)?).await?;
        Ok(())
    }
}

struct Client {
    endpoint: Handle,
    server: Peer,
    requests: u64,
    freezes: bool,
}

impl Client {
    /// Moves the pages to an entry, or from it. After an error it tries again with the same pages.
    async fn transfer(&mut self, name: &str, pages: &mut Vec<Buffer>, stores: bool) -> Result<()> {
        for _ in 1..ATTEMPTS {
            match self.attempt(name, pages, stores).await {
                Ok(()) => return Ok(()),
                Err(error) => eprintln!("trying again: {error}"),
            }
        }
        self.attempt(name, pages, stores).await
    }

    async fn attempt(&mut self, name: &str, pages: &mut Vec<Buffer>, stores: bool) -> Result<()> {
        self.requests += 1;
        let (number, count) = (self.requests, pages.len());
        let request = Request { number, name: name.to_owned(), pages: stores.then_some(count) };
        self.endpoint.send(self.server.tag(REQUEST), serde_json::to_vec(&request)?).await?;
        let keys = self.answer(number).await?;
        if keys.len() != count {
            return Err(format!("the entry has {} pages, not {count}", keys.len()).into());
        }
        if std::mem::take(&mut self.freezes) {
            kill_process(getpid(), Signal::STOP)?;
        }

        let mut batch = Batch::new();
        for (key, page) in keys.into_iter().zip(pages.drain(..)) {
            if stores {
                batch.write(key, page)
            } else {
                batch.read(key, page)
            };
        }
        batch.notify(number);
        match self.endpoint.submit(self.server, batch).await {
            Ok(mut batch) => pages.extend(batch.drain()),
            Err(error) => {
                let cause = error.to_string();
                *pages = error.into_buffers();
                return Err(cause.into());
            }
        }
        self.answer(number).await.map(drop)
    }

    async fn answer(&self, number: u64) -> Result<Vec<Key>> {
        let receive = self.endpoint.recv(self.server.tag(number), Buffer::zeroed(LONGEST_MESSAGE));
        let message = timeout(2 * PATIENCE, receive).await??;
        Ok(serde_json::from_slice::<Answer>(&message.buffer)??)
    }
}

async fn store_and_fetch(mut client: Client, pool: &Pool, name: &str) -> Result<()> {
    let byte = |page: usize| name.bytes().fold(page as u8, u8::wrapping_add);
    // Every third page of the pool, as an inference engine's would be scattered.
    let scattered = |first: usize| -> weft::Result<Vec<Buffer>> {
        (0..PAGES).map(|n| (3 * n + first) * PAGE).map(|at| pool.take_at(at..at + PAGE)).collect()
    };
    let (mut stored, mut fetched) = (scattered(0)?, scattered(1)?);
    stored.iter_mut().enumerate().for_each(|(n, page)| page.fill(byte(n)));
    client.transfer(name, &mut stored, true).await?;
    client.transfer(name, &mut fetched, false).await?;
    if stored.iter().zip(&fetched).any(|(ours, theirs)| **ours != **theirs) {
        return Err("other pages have come back".into());
    }
    println!("{PAGES} pages of {name:?} are back");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let query = Query::new().caps(Caps::TAGGED | Caps::RMA | Caps::DIRECTED_RECV);
    let domain = query.peer_timeout(10 * PATIENCE).open_domain()?;
    let (endpoint, pool) = (domain.endpoint()?, Pool::new(&domain, POOL)?);
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => {
            Arc::new(Server { domain, endpoint, pool, entries: Mutex::default() }).run().await
        }
        [address, name, ref rest @ ..] if matches!(rest, [] | ["freeze"]) => {
            let server = endpoint.insert(&address.parse::<Address>()?)?;
            let client = Client { endpoint, server, requests: 0, freezes: !rest.is_empty() };
            store_and_fetch(client, &pool, name).await
        }
        _ => Err("usage: kv_cache serve | kv_cache ADDRESS NAME [freeze]".into()),
    }
}
