//! The TCP connection over which the two sides of a test find each other and keep in step.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};
use weft_api::settings;

/// How long a client waits for a server that was started at about the same time.
const SERVER_START: Duration = Duration::from_secs(5);

/// How long a message may still take once its sender has gone, or before it counts as lost.
const GRACE: Duration = Duration::from_secs(3);

pub struct Control {
    stream: TcpStream,
    pub is_client: bool,
}

impl Control {
    pub fn new(stream: TcpStream, is_client: bool) -> Result<Self> {
        stream.set_nodelay(true).context("the control channel is no TCP connection")?;
        Ok(Self { stream, is_client })
    }

    /// Waits for one client, on every interface unless `only` names one.
    pub fn serve(only: Option<IpAddr>, port: u16, ipv6: bool) -> Result<Self> {
        let listener =
            TcpListener::bind(only.map_or(any_address(ipv6, port), |ip| (ip, port).into()));
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        Self::new(listener.accept()?.0, false)
    }

    /// Connects from `source_port`, or from any if that is zero.
    pub fn connect(host: &str, port: u16, source_port: u16, ipv6: bool) -> Result<Self> {
        let host = host.trim().trim_matches(['[', ']']);
        let found =
            (host, port).to_socket_addrs().with_context(|| format!("cannot find {host:?}"))?;
        let servers: Vec<_> = found.filter(|server| !ipv6 || server.is_ipv6()).collect();
        let deadline = Instant::now() + SERVER_START;
        loop {
            let mut failure = io::Error::other("it has no IPv6 address");
            for &server in &servers {
                match dial(server, source_port) {
                    Ok(stream) => return Self::new(stream, true),
                    Err(_) if failure.kind() == ErrorKind::ConnectionRefused => {}
                    Err(error) => failure = error,
                }
            }
            if failure.kind() != ErrorKind::ConnectionRefused || Instant::now() > deadline {
                bail!("cannot connect to {host} port {port}: {failure}");
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// The address at which the peer is known to reach this host.
    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr()?.ip().to_canonical())
    }

    pub fn send(&self, bytes: &[u8]) -> Result<()> {
        (&self.stream).write_all(bytes).context("the peer has gone")
    }

    pub fn receive(&self, bytes: &mut [u8]) -> Result<()> {
        match (&self.stream).read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("the peer has gone; its output says why")
            }
            outcome => outcome.context("the peer has gone"),
        }
    }

    pub fn receive_array<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.receive(&mut bytes).map(|()| bytes)
    }

    /// Whether a receive would find bytes, or the connection's end.
    pub fn has_news(&self) -> bool {
        self.is_ready(PollFlags::IN)
    }

    fn is_closed(&self) -> bool {
        self.is_ready(PollFlags::RDHUP)
    }

    fn is_ready(&self, events: PollFlags) -> bool {
        poll(&mut [PollFd::new(self, events)], Some(&Timespec::default())) == Ok(1)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn any_address(ipv6: bool, port: u16) -> SocketAddr {
    let any: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    (any, port).into()
}

fn dial(server: SocketAddr, source_port: u16) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&any_address(server.is_ipv6(), source_port).into())?;
    socket.connect(&server.into())?;
    Ok(socket.into())
}

/// Keeps a polling loop from waiting for ever, at no cost while messages flow.
pub struct Patience<'a> {
    control: &'a Control,
    lossy: bool,
    polls: u32,
    since: Option<Instant>,
    /// Periods of grace in a row. They are counted, and not timed, since this process may be stopped.
    periods: u32,
    /// The most bytes that may be under way.
    load: usize,
}

impl<'a> Patience<'a> {
    /// Polls between looks at the clock, and at a peer that may need this core.
    const POLLS: u32 = 4096;

    /// The slowest network that is waited for, in bytes a second.
    const SLOWEST: usize = 1 << 20;

    pub fn new(control: &'a Control, lossy: bool, load: usize) -> Self {
        Self { control, lossy, polls: 0, since: None, periods: 0, load }
    }

    #[inline]
    pub fn reset(&mut self) {
        (self.polls, self.since, self.periods) = (0, None, 0);
    }

    /// Counts a poll that found nothing.
    #[inline]
    pub fn idle(&mut self) -> Result<()> {
        self.polls += 1;
        if self.polls < Self::POLLS {
            return Ok(());
        }
        self.polls = 0;
        std::thread::yield_now();
        self.check()
    }

    /// Fails once nothing more can be expected.
    #[cold]
    pub fn check(&mut self) -> Result<()> {
        if self.since.get_or_insert_with(Instant::now).elapsed() < GRACE {
            return Ok(());
        }
        if self.control.is_closed() {
            bail!("the peer has gone; its output says why");
        }
        if self.lossy {
            bail!("a datagram was lost: nothing has arrived for {GRACE:?}");
        }
        (self.since, self.periods) = (None, self.periods + 1);
        // The provider's own error comes first, if it has one.
        let (waited, transfer) = (GRACE * self.periods, (self.load / Self::SLOWEST) as u64);
        if settings::peer_timeout()
            .is_some_and(|limit| waited > limit + GRACE + Duration::from_secs(transfer))
        {
            bail!(
                "nothing has arrived for {waited:?}, although the control connection stands: \
                 the peer is stopped, or something such as a firewall blocks the data path"
            );
        }
        Ok(())
    }
}
