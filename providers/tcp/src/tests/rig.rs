use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use weft_api::{Address, AuthKey, EndpointType, Error, Info, Result};
use weft_connect::{PeerTimeout, Policy, Provider};
use weft_transport::{LinkId, SharedLanding, Sink, Ticket, Transport};

use crate::call::Identity;
use crate::connector::Origin;
use crate::network::open;
use crate::socket::Socket;
use crate::transport::Tcp;

/// Everything that a transport reported.
#[derive(Default)]
pub struct Record {
    pub opened: Vec<(LinkId, SocketAddr, Vec<u8>)>,
    pub input: HashMap<LinkId, Vec<u8>>,
    pub closed: Vec<Error>,
    pub rejected: Vec<Vec<u8>>,
    /// Offered for every read, unless it is empty.
    pub landing: Vec<u8>,
    pub landed: usize,
    pub receives: usize,
    pub awaits: bool,
    /// Each figure of unconfirmed bytes.
    pub figures: Vec<usize>,
}

impl Sink for Record {
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]) {
        self.opened.push((link, Address::parse_socket(peer).unwrap(), data.to_vec()));
        self.input.insert(link, Vec::new());
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        self.receives += 1;
        self.input.get_mut(&link).unwrap().extend(bytes);
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn shared_landing(&mut self, _link: LinkId) -> Option<SharedLanding<'_>> {
        Some(self.landing.as_mut_slice().into())
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        self.landed += len;
        self.input.get_mut(&link).unwrap().extend(&self.landing[..len]);
    }

    fn unconfirmed(&mut self, _link: LinkId, len: usize) {
        self.figures.push(len);
    }

    fn awaits_confirmation(&mut self, _link: LinkId) -> bool {
        self.awaits
    }

    fn fetched(&mut self, _link: LinkId, _ticket: Ticket, _outcome: Result<()>) {
        panic!("tcp has no direct transfers");
    }

    fn closed(&mut self, _link: LinkId, cause: Error) {
        self.closed.push(cause);
    }

    fn rejected(&mut self, _link: LinkId, data: &[u8]) {
        self.rejected.push(data.to_vec());
    }
}

pub struct Peer {
    pub tcp: Tcp,
    pub record: Record,
}

pub fn info(kind: EndpointType, address: &str, key: &str) -> Info {
    let mut info = Info::default();
    info.endpoint.kind = kind;
    info.endpoint.auth_key = AuthKey(key.into());
    info.src_addr = Some(address.parse::<SocketAddr>().unwrap().into());
    info
}

impl Peer {
    pub fn open(info: &Info, timeout_ms: u64) -> Self {
        let tcp = open(info, PeerTimeout(Some(Duration::from_millis(timeout_ms)))).unwrap();
        Self { tcp, record: Record::default() }
    }

    pub fn at(address: &str) -> Self {
        Self::open(&info(EndpointType::RDM, address, ""), 10_000)
    }

    pub fn new() -> Self {
        Self::at("127.0.0.1:0")
    }

    /// One that gives an address at which it cannot be reached.
    pub fn behind(address: SocketAddr) -> Self {
        let bound = "127.0.0.1:0".parse().unwrap();
        let policy = Policy { provider: Provider::Tcp, timeout: PeerTimeout(None) };
        let me = Identity { bound, address, key: None, policy };
        Self { tcp: Tcp::new(me, Origin::Spent).unwrap(), record: Record::default() }
    }

    pub fn address(&self) -> SocketAddr {
        self.tcp.address().to_socket().unwrap()
    }

    pub fn socket(&mut self, link: LinkId) -> &Socket {
        self.tcp.link(link).expect("the link is open").socket()
    }

    pub fn connect(&mut self, to: SocketAddr) -> LinkId {
        self.tcp.connect(&Address::from(to)).unwrap()
    }

    /// Does what the service thread does for an absent application.
    pub fn upkeep(&mut self) -> &Record {
        self.tcp.upkeep(Instant::now(), &mut self.record);
        &self.record
    }

    pub fn poll(&mut self) -> &Record {
        self.tcp.progress(&mut self.record);
        self.upkeep()
    }

    /// Connects, and gives both sides' numbers for the link.
    pub fn join(&mut self, other: &mut Self) -> (LinkId, LinkId) {
        let before = (self.record.opened.len(), other.record.opened.len());
        let link = self.connect(other.address());
        until(|| (self.poll().opened.len() > before.0) & (other.upkeep().opened.len() > before.1));
        (link, other.record.opened.last().unwrap().0)
    }

    /// Writes until the kernel and the link have had no room for a while. Gives what was taken.
    pub fn fill(&mut self, link: LinkId) -> Vec<u8> {
        let mut written = pattern(64 << 20);
        let (mut len, mut last_taken) = (0, Instant::now());
        while last_taken.elapsed() < Duration::from_millis(100) {
            match self.tcp.write(link, &[], &written[len..][..5000], false).taken {
                0 => _ = self.poll(),
                taken => (len, last_taken) = (len + taken, Instant::now()),
            }
        }
        written.truncate(len);
        written
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> =
        (0..65_521u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub fn for_a_while(milliseconds: u64, mut action: impl FnMut()) {
    let end = Instant::now() + Duration::from_millis(milliseconds);
    until(|| {
        action();
        Instant::now() > end
    });
}

pub fn is_readable(fd: std::os::fd::BorrowedFd<'_>) -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())).unwrap() > 0
}

/// Runs the calling test again in a process and a network of its own, and says whether this is
/// that run.
pub fn is_isolated() -> bool {
    if std::env::var_os("WEFT_TEST_ISOLATED").is_some() {
        set_loopback("up");
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let unshare = || {
        let mut command = Command::new("unshare");
        command.arg("-rn").env("WEFT_TEST_ISOLATED", "1");
        command
    };
    if !unshare().arg("true").status().is_ok_and(|status| status.success()) {
        use std::io::Write;
        writeln!(std::io::stderr(), "skipped {test}: no network namespaces").unwrap();
        return false;
    }
    let run =
        unshare().arg(std::env::current_exe().unwrap()).args(["--exact", &test]).output().unwrap();
    let report = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success() && report.contains("1 passed"), "{report}");
    std::io::Write::write_all(&mut std::io::stderr(), &run.stderr).unwrap();
    false
}

pub fn set_loopback(state: &str) {
    assert!(Command::new("ip").args(["link", "set", "lo", state]).status().unwrap().success());
}

/// Resets a link's connection from that side, which also discards its unread input.
pub fn reset(peer: &mut Peer, link: LinkId) {
    rustix::net::connect_unspec(peer.socket(link)).unwrap();
}

/// Has the kernel drop every packet for that side of a link's present connection.
pub fn deafen(peer: &mut Peer, link: LinkId) {
    let drop_all = socket2::SockFilter::new(libc::BPF_RET as u16, 0, 0, 0);
    peer.socket(link).control().attach_filter(&[drop_all]).unwrap();
}
