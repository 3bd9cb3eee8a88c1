//! `workload.c`'s latency, stream and batch, call for call, on the safe Rust API.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use weft::{
    Address, Batch, Buffer, Caps, Endpoint, Errno, Key, Peer, Pool, Progress, Query, Rights,
};

const DATA: u64 = 1;
const ACK: u64 = 2;
const GOES_ON: u64 = 3;
const SIZE: usize = 8;
const WINDOW: usize = 64;
const PAGE: usize = 64 << 10;
const STRIDE: usize = 3 * PAGE;
const LONG_ENOUGH: Duration = Duration::from_millis(60);

struct Rank {
    endpoint: Endpoint,
    peer: Peer,
    leads: bool,
    stamp: u8,
    buffers: Vec<Buffer>,
}

/// Runs one rank of `latency`, `stream` or `batch PROVIDER`. The leader starts the other, and prints the figure.
pub fn run(experiment: &str, leads: bool) -> Result<()> {
    let (channel, follower) = if leads {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        (ours, Some(command.args(["--follow", experiment]).stdin(OwnedFd::from(theirs)).spawn()?))
    } else {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        (std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
    };
    take_core(leads)?;
    let nanoseconds = match experiment.split_once(' ') {
        Some((_, provider)) => time_batches(provider, channel, leads)?,
        None if experiment == "latency" => Rank::new(channel, leads)?.time(Rank::ping_pong)? / 2.0,
        None => Rank::new(channel, leads)?.time(Rank::stream)? / WINDOW as f64,
    };
    if let Some(mut follower) = follower {
        ensure!(follower.wait()?.success(), "the other rank failed");
        println!("{nanoseconds}");
    }
    Ok(())
}

fn take_core(leads: bool) -> Result<()> {
    let (allowed, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(usize::from(!leads));
    only.set(cpu.context("the benchmark needs two cores")?);
    Ok(sched_setaffinity(None, &only)?)
}

/// Gives the other rank some bytes, and gets its own.
fn swap(mut channel: UnixStream, ours: &[u8]) -> Result<Vec<u8>> {
    let mut theirs = Vec::new();
    channel.write_all(ours)?;
    channel.shutdown(Shutdown::Write)?;
    channel.read_to_end(&mut theirs)?;
    Ok(theirs)
}

/// Nanoseconds for each repetition. `agree` tells the follower whether the leader goes on.
fn time_each<S>(
    state: &mut S,
    repeat: impl Fn(&mut S, u64) -> Result<()>,
    agree: impl Fn(&S, bool) -> Result<bool>,
) -> Result<f64> {
    repeat(state, 1)?;
    let mut count = 2;
    loop {
        let start = Instant::now();
        repeat(state, count)?;
        let elapsed = start.elapsed();
        if !agree(state, elapsed < LONG_ENOUGH)? {
            return Ok(elapsed.as_secs_f64() * 1e9 / count as f64);
        }
        count *= 2;
    }
}

fn agree<T>(endpoint: &Endpoint<T>, (peer, leads): (Peer, bool), goes_on: bool) -> Result<bool> {
    Ok(match leads {
        true => endpoint.send(peer.tag(GOES_ON), [u8::from(goes_on)]).wait().map(|_| goes_on)?,
        false => endpoint.recv(Peer::ANY.tag(GOES_ON), Buffer::zeroed(1)).wait()?.buffer[0] == 1,
    })
}

fn time_batches(provider: &str, channel: UnixStream, leads: bool) -> Result<f64> {
    let query = Query::new().provider(provider).caps(Caps::TAGGED | Caps::RMA);
    let query = if provider == "tcp" { query.local("127.0.0.1", 0) } else { query };
    let domain = query.progress(Progress::MANUAL).busy_poll().open_domain()?;
    let (endpoint, pool) = (domain.endpoint()?, Pool::new(&domain, WINDOW * STRIDE)?);
    pool.take(pool.size())?.fill(0);
    let pages = (0..WINDOW).map(|page| pool.take_at(page * STRIDE..page * STRIDE + PAGE));
    let mut pages: Vec<Buffer> = pages.collect::<weft::Result<_>>()?;
    let lease = domain.lease(pages.extract_if(.., |_| !leads), Rights::Write)?;
    let theirs = swap(channel, &serde_json::to_vec(&(endpoint.address()?, lease.keys()))?)?;
    let (address, keys): (Address, Vec<Key>) = serde_json::from_slice(&theirs)?;
    let (peer, mut batch) = (endpoint.insert(&address)?, Batch::new());
    keys.into_iter().zip(pages).for_each(|(key, page)| _ = batch.write(key, page));
    batch.notify(DATA);

    let repeat = |(batch, stamp): &mut (Batch, u8), count| {
        for _ in 0..count {
            *stamp = stamp.wrapping_add(1);
            if leads {
                batch.buffers_mut().for_each(|page| page[0] = *stamp);
                *batch = endpoint.submit(peer, std::mem::take(batch)).wait()?;
            } else {
                endpoint.recv(Peer::ANY.tag(DATA), Buffer::default()).wait()?;
            }
        }
        Ok(())
    };
    let mut state = (batch, 0);
    let each =
        time_each(&mut state, repeat, |_, goes_on| agree(&endpoint, (peer, leads), goes_on))?;
    ensure!(lease.end().iter().all(|page| page[0] == state.1), "the wrong pages arrived");
    Ok(each)
}

impl Rank {
    fn new(channel: UnixStream, leads: bool) -> Result<Self> {
        let query = Query::new().provider("shm").caps(Caps::TAGGED).progress(Progress::MANUAL);
        let endpoint = query.busy_poll().open()?;
        let peer = endpoint.insert(&swap(channel, &endpoint.address()?)?)?;
        let buffers = (0..WINDOW).map(|_| Buffer::zeroed(SIZE)).collect();
        Ok(Self { peer, endpoint, leads, stamp: 0, buffers })
    }

    fn time(mut self, repeat: fn(&mut Self, u64) -> Result<()>) -> Result<f64> {
        time_each(&mut self, repeat, |it, goes_on| {
            agree(&it.endpoint, (it.peer, it.leads), goes_on)
        })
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
