//! `fi_pingpong`, with the flags, the output and the control protocol of libfabric's.

mod table;

use std::io::{self, Write};
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use weft::{
    AddressFormat, Buffer, Caps, Endpoint, EndpointType, Envelope, Errno, Operation, Peer, Query,
    Received,
};
use weft_api::text;

use crate::control::{Control, Patience};
use crate::session::{Session, finish, kind_on_offer};
use crate::typed;

const CONTROL_PORT: u16 = 47592;
const TAG: u64 = 1234;
const DEFAULT_SIZES: [usize; 6] = [64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20];
const LARGEST_OF_ALL: usize = 6 << 20;
const FAREWELL: &[u8] = b"fin\0";

/// Bounce messages between two processes, and time them
#[derive(Parser)]
#[command(name = "fi_pingpong", version, args_override_self = true)]
#[command(after_help = "Give both sides the same -p, -e, -m, -I, -S and -c.")]
pub struct Options {
    /// The server to connect to; without it, this process is the server
    server: Option<String>,
    /// This side's control port [default: 47592 on the server, any on the client]
    #[arg(short = 'B', value_name = "PORT", value_parser = typed::value::<u16>)]
    source_port: Option<u16>,
    /// The server's control port
    #[arg(short = 'P', value_name = "PORT", default_value_t = CONTROL_PORT, value_parser = typed::value::<u16>)]
    server_port: u16,
    /// The provider, such as shm or tcp [default: the best on offer]
    #[arg(short, value_name = "NAME")]
    provider: Option<String>,
    /// The domain
    #[arg(short, value_name = "NAME")]
    domain: Option<String>,
    /// The fabric
    #[arg(short, value_name = "NAME")]
    fabric: Option<String>,
    /// The endpoint's own address; a server given a loopback address listens only there
    #[arg(short, value_name = "ADDR")]
    source: Option<String>,
    /// The endpoint type: dgram, rdm or msg [default: the first of those on offer]
    #[arg(short, value_name = "TYPE", value_parser = typed::endpoint_type)]
    endpoint: Option<EndpointType>,
    /// The kind of message: msg or tagged
    #[arg(short, value_name = "MODE", default_value = "msg", value_parser = mode)]
    mode: Caps,
    /// Round trips for each size
    #[arg(short = 'I', value_name = "COUNT", default_value = "10", value_parser = typed::value::<u32>)]
    iterations: u32,
    /// One size in bytes, such as 64k, or "all" [default: 64, 256, 1k, 4k, 64k and 1m]
    #[arg(short = 'S', value_name = "SIZE", value_parser = sizes)]
    sizes: Option<Sizes>,
    /// Check the data that arrives
    #[arg(short)]
    check: bool,
    /// Print the endpoint's attributes on standard error
    #[arg(short)]
    verbose: bool,
    /// Use IPv6
    #[arg(short = '6')]
    ipv6: bool,
}

#[derive(Clone, Copy)]
enum Sizes {
    One(usize),
    All,
}

fn sizes(text: &str) -> Result<Sizes, String> {
    match typed::value::<usize>(text) {
        _ if text.trim().eq_ignore_ascii_case("all") => Ok(Sizes::All),
        Ok(size) if size > i32::MAX as usize => Err("the limit is 2 GiB less one byte".to_owned()),
        size => size.map(Sizes::One),
    }
}

fn mode(text: &str) -> Result<Caps, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "msg" => Ok(Caps::MSG),
        "tagged" => Ok(Caps::TAGGED),
        _ => Err("it is not msg or tagged"),
    }
}

/// Runs the tool.
pub fn main() -> ExitCode {
    let options = Options::parse();
    crate::prepare();
    crate::exit_status("fi_pingpong", options.run())
}

impl Options {
    fn run(&self) -> Result<()> {
        let query = self.query()?;
        let control = match &self.server {
            Some(host) => {
                Control::connect(host, self.server_port, self.source_port.unwrap_or(0), self.ipv6)
            }
            None => {
                // An endpoint on loopback can have no client on another host.
                let ip = self.source.as_ref().and_then(|source| source.trim().parse().ok());
                let port = self.source_port.unwrap_or(CONTROL_PORT);
                Control::serve(ip.filter(IpAddr::is_loopback), port, self.ipv6)
            }
        }?;
        let Session { endpoint, peer } = Session::open(&query, &control)?;
        if self.verbose {
            eprint!("{}", text::info(endpoint.info()));
        }
        let sizes = self.sizes(endpoint.info().endpoint.max_msg_size)?;
        let room = sizes.iter().copied().fold(FAREWELL.len(), usize::max);
        let mut player = Player::new(self, &endpoint, peer, &control, room);
        let mut header = Some(table::header());
        for size in sizes {
            meet(&control)?;
            let elapsed = player.play(size, self.iterations)?;
            let answered = share_count(&control, self.iterations)?;
            if self.iterations > 0 {
                let row = table::row(size, self.iterations, answered, elapsed);
                writeln!(io::stdout(), "{}{row}", header.take().unwrap_or_default())?;
            }
        }
        player.part()
    }

    /// Fails before the peer is waited for, if no provider will do.
    fn query(&self) -> Result<Query> {
        let mut query = Query::new().caps(self.mode).busy_poll();
        for (name, narrow) in [
            (&self.provider, Query::provider as fn(Query, &str) -> Query),
            (&self.domain, Query::domain),
            (&self.fabric, Query::fabric),
            (&self.source, |query, host| query.local(host, 0)),
        ] {
            query = name.iter().fold(query, |query, name| narrow(query, name));
        }
        let preferred = [EndpointType::DGRAM, EndpointType::RDM, EndpointType::MSG];
        let kind = self.endpoint.map_or_else(|| kind_on_offer(&query, preferred), Ok)?;
        let query = query.kind(kind);
        let offers = query.offers()?;
        self.sizes(offers[0].endpoint.max_msg_size)?;
        let has_ipv6 = offers.iter().any(|offer| offer.addr_format == AddressFormat::SOCKADDR_IN6);
        Ok(if self.ipv6 && has_ipv6 {
            query.address_format(AddressFormat::SOCKADDR_IN6)
        } else {
            query
        })
    }

    fn sizes(&self, limit: usize) -> Result<Vec<usize>> {
        let mut sizes = match self.sizes {
            Some(Sizes::One(size)) if size > limit => {
                bail!("{size} bytes exceed this endpoint's longest message, of {limit}")
            }
            Some(Sizes::One(size)) => return Ok(vec![size]),
            Some(Sizes::All) => {
                let steps = (1..=LARGEST_OF_ALL.ilog2())
                    .flat_map(|power| [2 << (power - 1), 3 << (power - 1)]);
                [0, 1].into_iter().chain(steps).collect()
            }
            None => DEFAULT_SIZES.to_vec(),
        };
        sizes.retain(|&size| size <= limit);
        Ok(sizes)
    }
}

/// Sends `question` from the client, and then `answer` from the server. Returns the question.
fn exchange<const N: usize>(
    control: &Control,
    question: [u8; N],
    answer: &[u8],
) -> Result<[u8; N]> {
    if !control.is_client {
        let question = control.receive_array()?;
        return control.send(answer).map(|()| question);
    }
    control.send(&question)?;
    let mut heard = vec![0; answer.len()];
    control.receive(&mut heard)?;
    ensure!(heard == answer, "the server is out of step: are the options the same on both sides?");
    Ok(question)
}

fn meet(control: &Control) -> Result<()> {
    let heard = exchange(control, *b"q\0", b"a\0")?;
    ensure!(heard == *b"q\0", "the client is out of step: are the options the same on both sides?");
    Ok(())
}

/// The client's count of answers, which travels as decimal digits padded with zero bytes.
fn share_count(control: &Control, count: u32) -> Result<u32> {
    let mut digits = [0; 10];
    write!(&mut digits[..], "{count}")?;
    let digits = exchange(control, digits, b"cnt ok\0")?;
    String::from_utf8_lossy(&digits).trim_end_matches('\0').parse().context("the client's count")
}

/// The text that the message of this number carries under `-c`.
fn pattern(message: u32) -> impl Iterator<Item = u8> {
    let alphabet = (b'0'..=b'9').chain(b'a'..=b'z').chain(b'A'..=b'Z');
    alphabet.cycle().skip((message.wrapping_mul(7) % 62) as usize)
}

/// One side of the game. A receive is always posted before the peer can have cause to send.
struct Player<'a> {
    endpoint: &'a Endpoint,
    to: Envelope,
    from: Envelope,
    is_client: bool,
    check: bool,
    /// Whether a message has yet to show that the peer can be reached.
    is_first: bool,
    patience: Patience<'a>,
    outgoing: Buffer,
    incoming: Operation<'a, Received>,
    /// Receives alternate between two buffers, so that posting one never delays an answer.
    spare: Buffer,
    sent: u32,
    received: u32,
}

impl<'a> Player<'a> {
    fn new(
        options: &Options,
        endpoint: &'a Endpoint,
        peer: Peer,
        control: &'a Control,
        room: usize,
    ) -> Self {
        let envelope =
            |peer: Peer| if options.mode == Caps::TAGGED { peer.tag(TAG) } else { peer.into() };
        // Not zeros, which the kernel would back with one shared page.
        let buffer = || Buffer::from(vec![b'.'; room]);
        Self {
            endpoint,
            to: envelope(peer),
            from: envelope(Peer::ANY),
            is_client: control.is_client,
            check: options.check,
            is_first: endpoint.info().endpoint.kind == EndpointType::RDM,
            patience: Patience::new(
                control,
                endpoint.info().endpoint.kind == EndpointType::DGRAM,
                room,
            ),
            outgoing: buffer(),
            incoming: endpoint.recv(envelope(Peer::ANY), buffer()),
            spare: buffer(),
            sent: 0,
            received: 0,
        }
    }

    fn play(&mut self, size: usize, iterations: u32) -> Result<Duration> {
        self.outgoing.resize(size);
        let start = Instant::now();
        for _ in 0..iterations {
            if self.is_client {
                self.send()?;
            }
            self.receive(size)?;
            if !self.is_client {
                self.send()?;
            }
        }
        Ok(start.elapsed())
    }

    fn send(&mut self) -> Result<()> {
        if self.check {
            self.outgoing.iter_mut().zip(pattern(self.sent)).for_each(|(byte, new)| *byte = new);
            self.sent = self.sent.wrapping_add(1);
        }
        // An inject would report no failure.
        let is_first = std::mem::take(&mut self.is_first);
        if !is_first && self.outgoing.len() <= self.endpoint.info().tx.inject_size {
            match self.endpoint.inject(self.to, &self.outgoing) {
                Err(error) if error.errno() == Errno::EAGAIN => {}
                outcome => return outcome.context("sending"),
            }
        }
        let to = if is_first { self.to.acknowledged() } else { self.to };
        let send = self.endpoint.send(to, std::mem::take(&mut self.outgoing));
        self.outgoing = finish(send, &mut self.patience).context("sending")?;
        Ok(())
    }

    fn receive(&mut self, size: usize) -> Result<()> {
        let next = self.endpoint.recv(self.from, std::mem::take(&mut self.spare));
        let current = std::mem::replace(&mut self.incoming, next);
        self.spare = finish(current, &mut self.patience).context("receiving")?.buffer;
        let len = self.spare.len();
        ensure!(
            len == size,
            "{len} bytes came in place of {size}: are the options the same on both sides?"
        );
        if self.check {
            let wrong = self.spare.iter().zip(pattern(self.received)).position(|(&a, b)| a != b);
            self.received = self.received.wrapping_add(1);
            if let Some(byte) = wrong {
                bail!("Error at iteration={} size={size} byte={byte}", self.received);
            }
        }
        Ok(())
    }

    /// Neither side closes its endpoint while the other still needs it.
    fn part(mut self) -> Result<()> {
        let farewell = self.endpoint.send(self.to.acknowledged(), FAREWELL);
        finish(self.incoming, &mut self.patience).context("parting")?;
        // A peer that has our farewell may close before it acknowledges it.
        farewell.ends_within(Duration::from_secs(1));
        Ok(())
    }
}
