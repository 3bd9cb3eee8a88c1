//! Endpoints' names, and the `FI_ADDR_STR` addresses that spell them.
//!
//! The prefix of an address is not part of the name. Names that we generate have one length, since
//! MPI libraries assume that every rank's address is as long as their own.

#![forbid(unsafe_code)]

use std::fmt;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Address, AddressFormat, Addressing, Errno, Result};

/// The most bytes in a name. With our prefix it fits a `sockaddr_un`.
pub const LIMIT: usize = 96;

/// The prefix of generated names. In a source address that lacks one, it asks for one.
const GENERATED: &str = "fi_shm://";
const CHOSEN: &str = "fi_ns://";
const PID_DIGITS: usize = 7;
const RANDOM_DIGITS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    /// A name that no endpoint has had. Process ids recur, so they serve only the reader.
    fn generate() -> Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let (pid, random) = (std::process::id(), u64::from_ne_bytes(random));
        Ok(Self(format!("{pid:0PID_DIGITS$}:{random:0RANDOM_DIGITS$x}")))
    }

    /// Reads an address, up to its first zero byte.
    pub fn parse(address: &[u8]) -> Result<Self> {
        let refuse = |reason: &str| {
            Errno::EINVAL.because(format!("the address {:?} {reason}", lossy(address)))
        };
        let text = str::from_utf8(until_zero(address)).map_err(|_| refuse("is not text"))?;
        let name = text.rsplit_once("://").map_or(text, |(_, name)| name).trim();
        match name.len() {
            0 => Err(refuse("holds no name")),
            1..=LIMIT if name.contains(char::is_control) => Err(refuse("has a control character")),
            1..=LIMIT => Ok(Self(name.to_owned())),
            _ => Err(refuse(&format!("has a name of more than {LIMIT} bytes"))),
        }
    }

    /// The name for an endpoint that is opened with this source address.
    pub fn for_endpoint(source: Option<&[u8]>) -> Result<Self> {
        let Some(source) = source else { return Self::generate() };
        let name = Self::parse(source)?;
        if source.trim_ascii_start().starts_with(GENERATED.as_bytes()) && !name.is_generated() {
            return Self::generate();
        }
        Ok(name)
    }

    fn is_generated(&self) -> bool {
        self.0.split_once(':').is_some_and(|(pid, random)| {
            (pid.len(), random.len()) == (PID_DIGITS, RANDOM_DIGITS)
                && pid.bytes().chain(random.bytes()).all(|digit| digit.is_ascii_hexdigit())
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The canonical address.
    pub fn address(&self) -> Address {
        terminated(self.to_string())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_generated() { GENERATED } else { CHOSEN }, self.0)
    }
}

fn until_zero(address: &[u8]) -> &[u8] {
    address.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn lossy(address: &[u8]) -> String {
    String::from_utf8_lossy(until_zero(address)).chars().take(2 * LIMIT).collect()
}

fn terminated(text: String) -> Address {
    (text + "\0").into_bytes().into()
}

/// The address of a node and a service, by the rules of fi_shm(7).
pub fn address_of(node: Option<&str>, service: Option<&str>) -> Result<Address> {
    let [node, service] =
        [node, service].map(|part| part.map(str::trim).filter(|part| !part.is_empty()));
    let address = terminated(match (node, service) {
        (Some(address), _) if address.contains("://") => address.to_owned(),
        (Some(node), Some(service)) => format!("{CHOSEN}{}:{service}", node.to_ascii_lowercase()),
        (None, Some(service)) => format!("{CHOSEN}{service}"),
        (Some(node), None) => format!("{GENERATED}{}", node.to_ascii_lowercase()),
        (None, None) => format!("{GENERATED}{}", std::process::id()),
    });
    Name::parse(&address).map(|_| address)
}

pub struct Names;

impl Addressing for Names {
    fn format(&self) -> AddressFormat {
        AddressFormat::STR
    }

    fn address_len(&self) -> Option<usize> {
        None
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        Name::parse(address).map(|name| name.address())
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        self.canonical(&address_of(node, service)?)
    }

    fn display(&self, address: &[u8]) -> String {
        lossy(address)
    }
}
