//! A key-value store whose server only lends memory: clients read, write and update it themselves.
//!
//! ```text
//! kv_store serve
//! kv_store put NAME VALUE
//! kv_store get NAME
//! ```
//!
//! The memory is a counter, a hash table and a log of records. A client takes a place in the log
//! from the counter, writes its record there, and only then swaps it into the table, so nobody
//! sees half a record and nobody holds a lock.

use std::error::Error;

use weft::{AtomicOp, Buffer, Caps, Key, Peer, Query};

const HOST: &str = "127.0.0.1";
const PORT: u16 = 7473;

const WORD: usize = 8;
const BUCKETS: usize = 1024;
const RECORDS: usize = 4096;
const RECORD_LEN: usize = 256;
const TABLE: usize = WORD;
const LOG: usize = TABLE + BUCKETS * WORD;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn query() -> Query {
    Query::new().provider("tcp").caps(Caps::MSG | Caps::RMA | Caps::ATOMIC)
}

/// Answers each client's address with the key, and takes no further part.
fn serve() -> Result<()> {
    let endpoint = query().local(HOST, PORT).open()?;
    let memory = endpoint.expose(LOG + RECORDS * RECORD_LEN)?;
    loop {
        let greeting = endpoint.recv(Peer::ANY, Buffer::zeroed(64)).wait();
        match greeting.and_then(|greeting| endpoint.insert(&greeting.buffer)) {
            // A dropped send runs on by itself, so a client that has gone holds up nobody.
            Ok(client) => drop(endpoint.send(client, memory.key().to_bytes())),
            Err(error) => eprintln!("a client is ignored: {error}"),
        }
    }
}

struct Client {
    endpoint: weft::Endpoint,
    server: Peer,
    memory: Key,
}

impl Client {
    fn new() -> Result<Self> {
        let endpoint = query().local(HOST, 0).open()?;
        let server = endpoint.resolve(HOST, PORT)?;
        endpoint.send(server, &endpoint.address()?[..]).wait()?;
        let memory = Key::from_bytes(&endpoint.recv(Peer::ANY, Buffer::zeroed(64)).wait()?.buffer)?;
        Ok(Self { endpoint, server, memory })
    }

    /// Records count from one, so that zero is an empty bucket.
    fn record(&self, number: u64) -> Key {
        self.memory.at(LOG + (number as usize - 1) * RECORD_LEN)
    }

    /// The name's bucket, the record that it holds and that record's value; or else a free bucket.
    fn find(&self, name: &str) -> Result<(Key, u64, Option<String>)> {
        let hash = name.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % BUCKETS);
        for bucket in (hash..BUCKETS).chain(0..hash) {
            let bucket = self.memory.at(TABLE + bucket * WORD);
            let number =
                self.endpoint.fetch_update(self.server, bucket, AtomicOp::READ, 0_u64).wait()?;
            if number == 0 {
                return Ok((bucket, 0, None));
            }
            let record =
                self.endpoint.read(self.server, self.record(number), Buffer::zeroed(RECORD_LEN));
            let record = String::from_utf8(record.wait()?.into_vec())?;
            let mut fields = record.split('\0');
            if fields.next() == Some(name) {
                return Ok((bucket, number, fields.next().map(str::to_owned)));
            }
        }
        Err("the table is full".into())
    }

    fn put(&self, name: &str, value: &str) -> Result<()> {
        let Self { endpoint, server, memory } = self;
        let record = format!("{name}\0{value}");
        if record.len() > RECORD_LEN {
            return Err(
                format!("a name and its value must be shorter than {RECORD_LEN} bytes").into()
            );
        }
        let number = 1 + endpoint.fetch_update(*server, *memory, AtomicOp::SUM, 1_u64).wait()?;
        if number > RECORDS as u64 {
            return Err("the log is full".into());
        }
        endpoint.write(*server, self.record(number), record).wait()?;
        loop {
            let (bucket, old, _) = self.find(name)?;
            if endpoint.compare_swap(*server, bucket, old, number).wait()? == old {
                return Ok(());
            }
        }
    }
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => serve(),
        ["put", name, value] => Client::new()?.put(name, value),
        ["get", name] => {
            println!("{}", Client::new()?.find(name)?.2.ok_or("there is no such name")?);
            Ok(())
        }
        _ => Err("usage: kv_store serve | put NAME VALUE | get NAME".into()),
    }
}
