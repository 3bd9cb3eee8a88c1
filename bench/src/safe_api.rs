//! `workload.c`'s latency and stream of 8 bytes, call for call, on the safe Rust API.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use weft::{Buffer, Caps, Endpoint, Errno, Peer, Progress, Query};

const DATA: u64 = 1;
const ACK: u64 = 2;
const BATCH: u64 = 3;
const SIZE: usize = 8;
const WINDOW: usize = 64;
const LONG_ENOUGH: Duration = Duration::from_millis(60);

struct Rank {
    endpoint: Endpoint,
    peer: Peer,
    leads: bool,
    stamp: u8,
    buffers: Vec<Buffer>,
}

/// Runs one rank of `latency` or `stream`. The leader starts the other, and prints the figure.
pub fn run(experiment: &str, leads: bool) -> Result<()> {
    let (channel, follower) = if leads {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        (ours, Some(command.args(["--follow", experiment]).stdin(OwnedFd::from(theirs)).spawn()?))
    } else {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        (std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
    };
    let mut rank = Rank::new(channel, leads)?;
    let nanoseconds = match experiment {
        "latency" => rank.time_each(Rank::ping_pong)? / 2.0,
        _ => rank.time_each(Rank::stream)? / WINDOW as f64,
    };
    if let Some(mut follower) = follower {
        ensure!(follower.wait()?.success(), "the other rank failed");
        println!("{nanoseconds}");
    }
    Ok(())
}

impl Rank {
    fn new(mut channel: UnixStream, leads: bool) -> Result<Self> {
        let (allowed, mut only) = (sched_getaffinity(None)?, CpuSet::new());
        let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(usize::from(!leads));
        only.set(cpu.context("the benchmark needs two cores")?);
        sched_setaffinity(None, &only)?;

        let query = Query::new().provider("shm").caps(Caps::TAGGED).progress(Progress::MANUAL);
        let endpoint = query.busy_poll().open()?;
        let mut address = Vec::new();
        channel.write_all(&endpoint.address()?)?;
        channel.shutdown(Shutdown::Write)?;
        channel.read_to_end(&mut address)?;
        let buffers = (0..WINDOW).map(|_| Buffer::zeroed(SIZE)).collect();
        Ok(Self { peer: endpoint.insert(&address)?, endpoint, leads, stamp: 0, buffers })
    }

    fn time_each(&mut self, repeat: fn(&mut Self, u64) -> Result<()>) -> Result<f64> {
        repeat(self, 1)?;
        let mut batch = 2;
        loop {
            let start = Instant::now();
            repeat(self, batch)?;
            let elapsed = start.elapsed();
            let goes_on = if self.leads {
                self.transmit(BATCH, &[u8::from(elapsed < LONG_ENOUGH)])?;
                elapsed < LONG_ENOUGH
            } else {
                self.endpoint.recv(Peer::ANY.tag(BATCH), Buffer::zeroed(1)).wait()?.buffer[0] == 1
            };
            if !goes_on {
                return Ok(elapsed.as_secs_f64() * 1e9 / batch as f64);
            }
            batch *= 2;
        }
    }

    #[inline]
    fn transmit(&self, tag: u64, message: &[u8]) -> weft::Result<()> {
        loop {
            match self.endpoint.inject(self.peer.tag(tag), message) {
                Err(error) if error.errno() == Errno::EAGAIN => {}
                outcome => return outcome,
            }
        }
    }

    fn ping_pong(&mut self, count: u64) -> Result<()> {
        let mut buffer = Buffer::zeroed(SIZE);
        for _ in 0..count {
            self.stamp = self.stamp.wrapping_add(1);
            let receive = self.endpoint.recv(Peer::ANY.tag(DATA), buffer);
            if self.leads {
                self.transmit(DATA, &[self.stamp; SIZE])?;
            }
            buffer = receive.wait()?.buffer;
            ensure!(buffer[0] == self.stamp, "the wrong message arrived");
            if !self.leads {
                self.transmit(DATA, &[self.stamp; SIZE])?;
            }
        }
        Ok(())
    }

    fn stream(&mut self, windows: u64) -> Result<()> {
        let (mut ack, mut receives) = (Buffer::zeroed(1), Vec::with_capacity(WINDOW));
        for _ in 0..windows {
            self.stamp = self.stamp.wrapping_add(1);
            if self.leads {
                let receive = self.endpoint.recv(Peer::ANY.tag(ACK), ack);
                (0..WINDOW).try_for_each(|_| self.transmit(DATA, &[self.stamp; SIZE]))?;
                ack = receive.wait()?.buffer;
                continue;
            }
            let receive = |buffer| self.endpoint.recv(Peer::ANY.tag(DATA), buffer);
            receives.extend(self.buffers.drain(..).map(receive));
            for receive in receives.drain(..) {
                self.buffers.push(receive.wait()?.buffer);
            }
            self.transmit(ACK, &[0])?;
            ensure!(self.buffers[WINDOW - 1][0] == self.stamp, "the wrong message arrived");
        }
        Ok(())
    }
}
