//! Named address vectors. Processes append their changes to one file in shared memory and replay
//! it in order, so all of them give out the same numbers.
//!
//! Each user holds a shared `flock`. Whoever can get the exclusive one is alone: on opening it
//! clears what a killed process left, and on closing it removes the file.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use weft_api::{Address, Errno, Error, Result, headroom};

const FORMAT_VERSION: u8 = 1;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;

/// The file is read in pieces, so that a long one needs no more memory than its addresses.
const PIECE: u64 = 16 << 10;

/// One change. In the file it is a kind byte, a length byte and that many bytes.
#[derive(Debug, PartialEq)]
pub enum Record {
    Insert(Address),
    Remove(u32),
}

impl Record {
    fn encode(&self) -> Result<Vec<u8>> {
        let (kind, body) = match self {
            Self::Insert(address) => (INSERT, &address[..]),
            Self::Remove(number) => (REMOVE, &number.to_ne_bytes()[..]),
        };
        let len = u8::try_from(body.len())
            .map_err(|_| Errno::EINVAL.because("the address is too long"))?;
        Ok([&[kind, len], body].concat())
    }

    /// The whole records that the bytes start with, and the rest.
    fn decode(mut rest: &[u8]) -> (Vec<Self>, &[u8]) {
        let mut records = Vec::new();
        while let [kind, len, tail @ ..] = rest
            && let Some((body, next)) = tail.split_at_checked((*len).into())
        {
            records.extend(match *kind {
                INSERT => Some(Self::Insert(body.into())),
                _ => body.try_into().ok().map(u32::from_ne_bytes).map(Self::Remove),
            });
            rest = next;
        }
        (records, rest)
    }
}

/// Decodes the bytes as a named vector's file. It panics on a bug.
#[doc(hidden)]
pub fn fuzz_address_log(bytes: &[u8]) {
    let (records, rest) = Record::decode(bytes);
    let encoded = records.iter().flat_map(|record| record.encode().expect("it was decoded"));
    let encoded: Vec<u8> = encoded.collect();
    assert!(encoded.len() + rest.len() <= bytes.len());
    assert_eq!(Record::decode(&encoded), (records, &[][..]));
}

pub struct AddressLog {
    path: PathBuf,
    /// Appends move a file's offset, so reading has a descriptor of its own.
    reader: File,
    writer: Option<File>,
    unparsed: Vec<u8>,
    /// Read from the file, and not yet applied.
    pending: VecDeque<Record>,
    /// The process that opened it. A forked child shares its `flock`, so it would seem to be the
    /// last user, and must not remove the file.
    opener: u32,
}

impl AddressLog {
    pub fn open(name: &str, read_only: bool) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let escaped = name.replace('%', "%25").replace('/', "%2F");
        let path = PathBuf::from(format!("/dev/shm/weft-av{FORMAT_VERSION}-{user}-{escaped}"));
        let explain = |error: std::io::Error| {
            Error::from(error).during(format_args!("opening the shared address vector {name:?}"))
        };
        loop {
            let mut options = OpenOptions::new();
            options.mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let writer =
                options.clone().append(true).create(!read_only).open(&path).map_err(explain)?;
            let reader = options.read(true).open(&path).map_err(explain)?;
            if reader.metadata()?.uid() != user {
                return Err(
                    Errno::EACCES.because(format!("{} belongs to another user", path.display()))
                );
            }
            if reader.try_lock().is_ok() {
                writer.set_len(0)?;
            }
            reader.lock_shared()?;
            // The last user may have removed it while we waited.
            if writer.metadata()?.nlink() > 0 {
                return Ok(Self {
                    path,
                    reader,
                    writer: (!read_only).then_some(writer),
                    unparsed: Vec::new(),
                    pending: VecDeque::new(),
                    opener: std::process::id(),
                });
            }
        }
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        let writer = self.writer.as_mut();
        let writer = writer
            .ok_or_else(|| Errno::EACCES.because("the address vector is open for reading"))?;
        let bytes = record.encode()?;
        headroom::check_file_size(writer.metadata()?.len() + bytes.len() as u64)?;
        // One write, so that records of different processes do not interleave.
        Ok(writer.write_all(&bytes)?)
    }

    /// The oldest record that has not been taken.
    pub fn take_next(&mut self) -> Result<Option<Record>> {
        if self.pending.is_empty() {
            (&self.reader).take(PIECE).read_to_end(&mut self.unparsed)?;
            let (records, rest) = Record::decode(&self.unparsed);
            (self.pending, self.unparsed) = (records.into(), rest.to_vec());
        }
        Ok(self.pending.pop_front())
    }

    /// Returns a record that could not be applied yet.
    pub fn put_back(&mut self, record: Record) {
        self.pending.push_front(record);
    }
}

impl Drop for AddressLog {
    fn drop(&mut self) {
        if self.opener == std::process::id() && self.reader.try_lock().is_ok() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
