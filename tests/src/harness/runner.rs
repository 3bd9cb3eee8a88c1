//! Runs each case as a group of processes, and reports.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek};
use std::process::ExitCode;
use std::time::Instant;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{
    PTracer, Pid, Signal, WaitOptions, kill_process_group, set_ptracer, setpgid, wait,
};
use weft_api::EndpointType;

use super::job::{Job, SKIPPED, Wiring};
use super::options::Options;
use super::{hosts, pattern, process};
use crate::targets::Target;

/// How many cases that mostly wait make one job.
const JOB: usize = 8;

/// The endpoints that a case is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kinds {
    Rdm,
    Msg,
    Dgram,
    Reliable,
    Unconnected,
    All,
}

impl Kinds {
    fn has(self, kind: EndpointType) -> bool {
        match self {
            Self::Rdm => kind == EndpointType::RDM,
            Self::Msg => kind == EndpointType::MSG,
            Self::Dgram => kind == EndpointType::DGRAM,
            Self::Reliable => kind != EndpointType::DGRAM,
            Self::Unconnected => kind != EndpointType::MSG,
            Self::All => true,
        }
    }
}

/// A function that each of several processes runs.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub run: fn(&Job),
    pub kinds: Kinds,
    pub ranks: usize,
    /// Whether ranks other than the first may be killed.
    pub mortal: bool,
    /// Whether it changes the network, which then has to be its own.
    pub hosts: bool,
    /// Whether it needs root for something else than that.
    pub root: bool,
    /// Whether it mostly waits, so that several can share a job.
    pub waits: bool,
    /// The one provider that it is for.
    pub only: Option<&'static str>,
    /// A provider that it is not for.
    pub except: Option<&'static str>,
}

/// A case of two ranks, named after its module and function.
macro_rules! case {
    ($run:ident, $kinds:ident $(, $field:ident: $value:expr)*) => {
        Case {
            $($field: $value,)*
            ..Case::new(concat!(module_path!(), "::", stringify!($run)), $run, Kinds::$kinds)
        }
    };
}
pub(crate) use case;

impl Case {
    pub fn new(path: &'static str, run: fn(&Job), kinds: Kinds) -> Self {
        let name = path.split_once("cases::").map_or(path, |(_, name)| name);
        Self {
            name,
            run,
            kinds,
            ranks: 2,
            mortal: false,
            hosts: false,
            root: false,
            waits: false,
            only: None,
            except: None,
        }
    }

    /// How many of a job's parts it takes. There is only one set of devices.
    fn weight(&self, options: &Options) -> usize {
        match () {
            () if options.device_hosts => options.jobs * JOB,
            () if self.waits => 1,
            () => JOB,
        }
    }
}

/// Starts a case's ranks and waits for them. The first that fails or skips decides.
fn supervise(options: &Options, target: &Target, case: &Case) -> i32 {
    if options.device_hosts {
        hosts::use_devices();
    } else if case.hosts && options.this_network {
        eprintln!("skipped: it needs a network of its own");
        return SKIPPED;
    } else {
        hosts::isolate(!options.this_network);
        if case.hosts {
            hosts::make_switch();
        }
    }
    if options.ordinary_user {
        process::limit_descriptors();
        if !case.hosts && !case.root {
            process::give_up_root();
        }
    }
    for (name, value) in target.env {
        process::set_env(name, value);
    }
    let mut options = options.clone();
    if options.brief && !["shm", "tcp"].contains(&target.provider) {
        options.largest = options.largest.min(3 << 20);
    }
    let wiring = Wiring::new(case.ranks);
    let start = |rank| {
        process::fork(|| {
            std::panic::set_hook(Box::new(move |panic| {
                eprintln!("rank {rank} {panic}");
                // SAFETY: ending the process is always safe. Unwinding would wait for other ranks.
                unsafe { libc::_exit(1) }
            }));
            // SAFETY: the default action is no handler. Rust had set the signal to be ignored.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            // Under Yama, only root may otherwise reach into a sibling. Without it this fails.
            let _ = set_ptracer(PTracer::Any);
            weft_api::logging::install();
            (case.run)(&Job::new(rank, *target, options.clone(), &wiring));
            0
        })
    };
    let ranks: Vec<Pid> = (0..case.ranks).map(start).collect();
    let limit = options.patience * 6 + options.soak.unwrap_or_default();
    // SAFETY: the call takes no pointer. The signal ends this process, and its ranks follow.
    unsafe { libc::alarm(limit.as_secs() as u32) };
    for _ in &ranks {
        let (pid, status) = wait(WaitOptions::empty()).unwrap().unwrap();
        let rank = ranks.iter().position(|&each| each == pid).unwrap();
        match (status.exit_status(), status.terminating_signal()) {
            (Some(0), _) => {}
            (Some(code), _) => return code,
            (_, Some(libc::SIGKILL)) if case.mortal && rank > 0 => {}
            (_, signal) => {
                eprintln!("rank {rank} died of signal {}", signal.unwrap_or(0));
                return 1;
            }
        }
    }
    0
}

struct Running {
    title: String,
    target: String,
    output: File,
    start: Instant,
    weight: usize,
}

fn start(options: &Options, target: &Target, case: &Case) -> (Pid, Running) {
    let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
    fcntl_setfl(&output, OFlags::APPEND).unwrap();
    let pid = process::fork(|| {
        setpgid(None, None).unwrap();
        rustix::stdio::dup2_stdout(&output).unwrap();
        rustix::stdio::dup2_stderr(&output).unwrap();
        supervise(options, target, case)
    });
    let title = format!("{} {}", target.name(), case.name);
    (
        pid,
        Running {
            title,
            target: target.name(),
            output,
            start: Instant::now(),
            weight: case.weight(options),
        },
    )
}

fn load(running: &HashMap<Pid, Running>) -> usize {
    running.values().map(|case| case.weight).sum()
}

/// How many cases passed, were skipped and failed.
type CounterState = [usize; 3];

fn reap(
    running: &mut HashMap<Pid, Running>,
    tallies: &mut BTreeMap<String, CounterState>,
    loud: bool,
) {
    let before = process::processor_time_of_children();
    let (pid, status) = wait(WaitOptions::empty()).unwrap().unwrap();
    let busy = (process::processor_time_of_children() - before).as_secs_f32();
    let Some(Running { title, target, mut output, start, .. }) = running.remove(&pid) else {
        return;
    };
    let _ = kill_process_group(pid, Signal::KILL);
    let mut bytes = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut bytes)).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    let show =
        |text: &str, most| text.lines().take(most).for_each(|line| println!("        {line}"));
    let (tally, seconds) = (tallies.entry(target).or_default(), start.elapsed().as_secs_f32());
    match status.exit_status() {
        Some(0) => {
            tally[0] += 1;
            if loud {
                println!("ok      {title} ({seconds:.2} s, {busy:.2} s of processor time)");
                show(&text, usize::MAX);
            }
        }
        Some(SKIPPED) => {
            tally[1] += 1;
            let reason = text.lines().find_map(|line| line.strip_prefix("skipped: "));
            println!("skipped {title}: {}", reason.unwrap_or_default());
        }
        code => {
            tally[2] += 1;
            println!("FAILED  {title}{}", if code.is_none() { ": out of time" } else { "" });
            // From the first panic on, since the log before it can be long.
            let start = text.find("rank ").filter(|_| !loud).unwrap_or(0);
            show(&text[start..], if loud { usize::MAX } else { 12 });
        }
    }
}

pub fn run(options: &Options, targets: &[Target], cases: &[Case]) -> ExitCode {
    if options.list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return ExitCode::SUCCESS;
    }
    pattern::prepare();
    let (mut running, mut tallies) = (HashMap::new(), BTreeMap::new());
    let loud = options.verbose || options.soak.is_some();
    for target in targets {
        let applies = |case: &&Case| {
            case.kinds.has(target.kind)
                && case.only.is_none_or(|name| name == target.provider)
                && case.except != Some(target.provider)
                && (case.hosts || !options.device_hosts)
        };
        for case in cases.iter().filter(applies) {
            while load(&running) + case.weight(options) > options.jobs * JOB {
                reap(&mut running, &mut tallies, loud);
            }
            running.extend([start(options, target, case)]);
        }
    }
    while !running.is_empty() {
        reap(&mut running, &mut tallies, loud);
    }
    for (target, [passed, skipped, failed]) in &tallies {
        println!("{target}: {passed} passed, {skipped} skipped, {failed} failed");
    }
    let passes = tallies.values().all(|&[passed, _, failed]| passed > 0 && failed == 0);
    if tallies.is_empty() {
        println!("no case was chosen");
    }
    if passes && !tallies.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
