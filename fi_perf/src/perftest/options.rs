//! The command line. Letters are perftest's wherever the meaning is the same.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, Parser};
use weft::EndpointType;
use weft::raw::MemoryKind;
use weft::raw::device::Placement;

use super::memory::Place;
use super::plan::{Plan, Test, Verb};
use super::rig::Site;
use crate::session::kind_on_offer;
use crate::typed;

const ATOMIC_SIZE: usize = size_of::<u64>();

/// Measure latency and bandwidth between two processes
#[derive(Parser)]
#[command(name = "fi_perftest", version, args_override_self = true)]
#[command(group(ArgGroup::new("memory").args(["huge_pages", "cuda", "rocm", "ze"])))]
#[command(after_help = "\
The client chooses the test. A server needs no options, and heeds only -p, -d, --ipv6, --cpu and \
those for memory.

send_lat and tagged_lat report half of a round trip. The other latencies are whole: from posting \
an operation until it is known to have taken effect. A megabyte is a million bytes.")]
pub struct Options {
    /// What to measure
    #[arg(ignore_case = true, default_value = "send_lat")]
    test: Test,
    /// The server to connect to; without it and --local, this process is the server
    pub(super) server: Option<String>,
    /// Start the server as a second process on this host
    #[arg(long, conflicts_with = "server")]
    pub(super) local: bool,
    /// This is the server that --local started, and standard input is its control connection
    #[arg(long, hide = true)]
    pub(super) spawned: bool,
    /// The server's control port
    #[arg(short, long, default_value = "18515", value_parser = typed::value::<u16>)]
    pub(super) port: u16,
    /// Use IPv6 for the control connection
    #[arg(long)]
    pub(super) ipv6: bool,
    /// The provider, such as shm or tcp [default: the best on offer]
    #[arg(short = 'P', long, value_name = "NAME")]
    provider: Option<String>,
    /// This side's interface or device
    #[arg(short, long, alias = "ib-dev", value_name = "NAME")]
    domain: Option<String>,
    /// The endpoint type: rdm, msg or dgram [default: the first of those on offer]
    #[arg(short, long, value_name = "TYPE", value_parser = typed::endpoint_type)]
    connection: Option<EndpointType>,
    /// Sizes in bytes, such as 8,4k,1m [default: 8 for latency, 64k for bandwidth]
    #[arg(short, long, value_name = "SIZES", value_delimiter = ',', value_parser = typed::value::<usize>)]
    size: Vec<usize>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Run each size this many times on each endpoint
    #[arg(short = 'n', long = "iters", value_name = "COUNT", value_parser = typed::value::<u64>)]
    pub(super) iterations: Option<u64>,
    /// Run each size for this many seconds, or for a time such as 250ms
    #[arg(short = 'D', long, value_name = "TIME", default_value = "0.5")]
    #[arg(conflicts_with = "iterations", value_parser = typed::value::<Duration>)]
    pub(super) duration: Duration,
    /// Both sides start operations, and bandwidth is their sum
    #[arg(short, long)]
    bidirectional: bool,
    /// Operations in flight on each endpoint, for bandwidth [default: 128; 16 for datagrams or
    /// with --validate]
    #[arg(short = 't', long = "tx-depth", value_name = "COUNT", value_parser = typed::value::<usize>)]
    depth: Option<usize>,
    /// Endpoints on each side, all driven by one thread
    #[arg(short = 'q', long, alias = "qp", value_name = "COUNT", default_value = "1")]
    #[arg(value_parser = typed::value::<usize>)]
    endpoints: usize,
    /// Inject messages of up to this size [default: as large as the provider allows]
    #[arg(short = 'I', long = "inline_size", value_name = "SIZE", value_parser = typed::value::<usize>)]
    inline: Option<usize>,
    /// Sleep instead of polling
    #[arg(short, long)]
    events: bool,
    /// Check every byte that arrives; the figures then include the checks
    #[arg(long)]
    validate: bool,
    /// Run on this CPU; with --local, a second number is the server's
    #[arg(long, value_name = "CPU[,CPU]", value_delimiter = ',', value_parser = typed::value::<usize>)]
    cpu: Vec<usize>,
    /// Put this side's buffers in huge pages
    #[arg(long = "use_hugepages")]
    huge_pages: bool,
    /// Put this side's buffers on this CUDA device
    #[arg(long = "use_cuda", value_name = "DEVICE", value_parser = typed::value::<u64>)]
    cuda: Option<u64>,
    /// Put this side's buffers on this ROCm device
    #[arg(long = "use_rocm", value_name = "DEVICE", value_parser = typed::value::<u64>)]
    rocm: Option<u64>,
    /// Put this side's buffers on this Level Zero device
    #[arg(long = "use_ze", value_name = "DEVICE", value_parser = typed::value::<u64>)]
    ze: Option<u64>,
    /// Print each row as a line of JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Also plot the rows in this file
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}

impl Options {
    pub(super) fn site(&self) -> Site {
        let devices = [
            (MemoryKind::CUDA, self.cuda),
            (MemoryKind::ROCR, self.rocm),
            (MemoryKind::ZE, self.ze),
        ];
        let device = devices
            .into_iter()
            .find_map(|(kind, device)| Some(Placement { kind, device: device? }));
        let host = if self.huge_pages { Place::HugePages } else { Place::Host };
        Site {
            domain: self.domain.clone(),
            place: device.map_or(host, Place::Device),
            cpu: self.cpu.get(usize::from(self.spawned)).copied(),
        }
    }

    /// The client's plan and its sizes, refused here if it cannot be carried out.
    pub(super) fn plan(&self) -> Result<(Plan, Vec<usize>)> {
        let test = self.test;
        ensure!(self.iterations != Some(0), "the number of iterations is at least 1");
        ensure!(
            self.cpu.len() <= 1 + usize::from(self.local),
            "--cpu has one number for each process"
        );
        ensure!(!test.is_latency() || self.depth.is_none(), "a latency test has a depth of 1");
        ensure!(
            !(test.is_ping_pong() && self.bidirectional),
            "{} already goes both ways",
            test.name()
        );

        let query = self.site().query(test, self.events);
        let query = self.provider.iter().fold(query, |query, name| query.provider(name));
        let preferred = [EndpointType::RDM, EndpointType::MSG, EndpointType::DGRAM];
        let kind = self.connection.map_or_else(|| kind_on_offer(&query, preferred), Ok)?;
        let offer = query.kind(kind).offers()?.swap_remove(0);
        let sizes = self.sizes(offer.endpoint.max_msg_size)?;
        let depth = match test.is_latency() {
            true => 1,
            false if self.validate || kind == EndpointType::DGRAM => 16,
            false => 128,
        };
        let plan = Plan {
            test,
            provider: offer.fabric.prov_name.clone().unwrap_or_default(),
            endpoint_type: kind.to_string(),
            endpoints: self.endpoints,
            depth: self.depth.unwrap_or(depth),
            largest: sizes.iter().copied().max().unwrap_or_default(),
            inline: self.inline.unwrap_or(usize::MAX),
            bidirectional: self.bidirectional,
            sleep: self.events,
            validate: self.validate,
        };
        plan.check().map(|()| (plan, sizes))
    }

    fn sizes(&self, limit: usize) -> Result<Vec<usize>> {
        if self.test.verb() == Verb::Atomic {
            let is_natural = !self.all && self.size.iter().all(|&size| size == ATOMIC_SIZE);
            ensure!(is_natural, "an atomic test adds to one number of {ATOMIC_SIZE} bytes");
            return Ok(vec![ATOMIC_SIZE]);
        }
        if let Some(size) = self.size.iter().find(|size| !(1..=limit).contains(size)) {
            bail!("a size of {size} is not from 1 to {limit}, this endpoint's longest message");
        }
        Ok(match self.test.is_latency() {
            _ if self.all => {
                (1..=23).map(|power| 1 << power).filter(|&size| size <= limit).collect()
            }
            _ if !self.size.is_empty() => self.size.clone(),
            true => vec![8],
            false => vec![limit.min(64 << 10)],
        })
    }
}
