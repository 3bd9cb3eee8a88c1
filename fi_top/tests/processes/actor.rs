//! A process with one endpoint, which polls and does what its input says.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

use weft::{Buffer, Caps, EndpointType, Peer, Progress, Query};

pub const ROLE: &str = "WEFT_TEST_ACTOR";

pub struct Actor {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    pub address: String,
}

impl Actor {
    pub fn start(provider: &str, rank: u32, settings: &[(&str, &str)]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env(ROLE, provider)
            .env("PMI_RANK", rank.to_string())
            .envs(settings.iter().copied());
        command.env("FI_TCP_IFACE", "lo").env("FI_UDP_IFACE", "lo");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { address: answers.next().unwrap().unwrap(), child, answers }
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    pub fn tell(&mut self, order: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
        assert_eq!(self.answers.next().unwrap().unwrap(), "ok");
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: it is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

extern "C" fn hang(_: i32) {
    std::thread::sleep(Duration::from_secs(100));
    std::process::abort();
}

pub fn act(provider: &str) {
    let is_plain = provider == "udp";
    let (kind, caps) = match is_plain {
        true => (EndpointType::DGRAM, Caps::MSG),
        false => (EndpointType::RDM, Caps::MSG | Caps::TAGGED | Caps::DIRECTED_RECV),
    };
    let query = Query::new().provider(provider).kind(kind).caps(caps).progress(Progress::MANUAL);
    let endpoint = query.open().unwrap();
    println!("{}", endpoint.address().unwrap());
    let (sender, orders) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().try_for_each(|it| sender.send(it.unwrap()))
    });
    let (mut peer, mut sends, mut receives) = (Peer::ANY, Vec::new(), Vec::new());
    let (mut is_away, mut floods, mut files) = (false, false, Vec::new());
    loop {
        let order = match orders.try_recv() {
            Ok(order) => order,
            Err(TryRecvError::Disconnected) => std::process::exit(0),
            Err(TryRecvError::Empty) => {
                while floods && endpoint.inject(peer.tag(3), b"flood").is_ok() {}
                if !is_away {
                    endpoint.progress();
                }
                std::thread::sleep(Duration::from_millis(1));
                continue;
            }
        };
        let (verb, rest) = order.split_once(' ').unwrap_or((&order, ""));
        let numbers: Vec<u64> = rest.split(' ').filter_map(|word| word.parse().ok()).collect();
        let bytes = |len| {
            Buffer::from(b"SECRET".iter().copied().cycle().take(len as usize).collect::<Vec<_>>())
        };
        match verb {
            "peer" => peer = endpoint.insert(&rest.parse::<weft::Address>().unwrap()).unwrap(),
            "recv" => receives.push(endpoint.recv(peer.tag(numbers[0]), bytes(8))),
            "recv-any" => receives.push(endpoint.recv(Peer::ANY.tag(numbers[0]), bytes(8))),
            "recv-long" => receives.push(endpoint.recv(peer.tag(numbers[0]), bytes(numbers[1]))),
            "recv-untagged" => receives.push(endpoint.recv(Peer::ANY, bytes(8))),
            "send" => {
                sends.push(endpoint.send(peer.tag(numbers[0]).acknowledged(), bytes(numbers[1])))
            }
            "finish" => sends.drain(..).for_each(|send| drop(send.wait().unwrap())),
            "flood" => floods = true,
            "away" => is_away = true,
            "name" => std::fs::write("/proc/self/comm", rest.replace('|', "\n")).unwrap(),
            "exhaust" => {
                let few = rustix::process::Rlimit { current: Some(100), maximum: Some(100) };
                rustix::process::setrlimit(rustix::process::Resource::Nofile, few).unwrap();
                files.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            }
            // SAFETY: the page is only read by the library, which then never comes back.
            "stick" => unsafe {
                println!("ok");
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                let page = libc::mmap(std::ptr::null_mut(), 8, libc::PROT_NONE, flags, -1, 0);
                libc::signal(libc::SIGSEGV, hang as *const () as usize);
                _ = endpoint.inject(peer.tag(1), std::slice::from_raw_parts(page.cast(), 8));
            },
            _ => panic!("{order}"),
        }
        println!("ok");
    }
}
