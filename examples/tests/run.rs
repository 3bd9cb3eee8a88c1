//! Runs each example as its own text says to.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// A process that stops by itself after a while, and at once when the test lets go of it.
struct Running(Child);

impl Running {
    fn start(program: &str, words: &[&str]) -> Self {
        let mut command = Command::new("timeout");
        Self(command.args(["20", program]).args(words).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn output(mut self) -> Option<String> {
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        self.0.wait().unwrap().success().then_some(output)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            // `timeout` passes this signal on to the example.
            let id = rustix::process::Pid::from_child(&self.0);
            rustix::process::kill_process(id, rustix::process::Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}

#[test]
fn hello() {
    let [client, server] =
        ["client", "server"].map(|side| Running::start(env!("CARGO_BIN_EXE_hello"), &[side]));
    assert_eq!(client.output().unwrap(), "hello from port 7471\n");
    assert_eq!(server.output().unwrap(), "hello from port 7472\n");
}

#[test]
fn the_readme_shows_hello_as_it_is() {
    assert!(include_str!("../../README.md").contains(include_str!("../src/bin/hello.rs")));
}

#[test]
fn tagged() {
    let output = Running::start(env!("CARGO_BIN_EXE_tagged"), &[]).output().unwrap();
    assert_eq!(output, "the total is 5050\nworker 0 says goodbye\nworker 1 says goodbye\n");
}

#[test]
fn kv_store() {
    let run = |words: &[&str]| Running::start(env!("CARGO_BIN_EXE_kv_store"), words);
    let _server = run(&["serve"]);
    // "Aa" and "BB" fall into one bucket.
    for put in [run(&["put", "Aa", "old"]), run(&["put", "BB", "other"])] {
        put.output().unwrap();
    }
    run(&["put", "Aa", "new"]).output().unwrap();
    assert_eq!(run(&["get", "Aa"]).output().unwrap(), "new\n");
    assert_eq!(run(&["get", "BB"]).output().unwrap(), "other\n");
    assert_eq!(run(&["get", "absent"]).output(), None);
}

#[test]
fn tokio_server() {
    let run = |words: &[&str]| Running::start(env!("CARGO_BIN_EXE_tokio_server"), words);
    let mut server = run(&[]);
    let announcement = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next();
    assert_eq!(announcement.unwrap().unwrap(), "listening on port 7474");
    let clients = [run(&["one", "two"]), run(&["three"])];
    assert_eq!(clients.map(|client| client.output().unwrap()), ["ONE\nTWO\n", "THREE\n"]);
}

#[test]
fn kv_cache() {
    for provider in ["FI_PROVIDER=shm", "FI_PROVIDER=tcp"] {
        let program = [provider, "FI_TCP_IFACE=lo", env!("CARGO_BIN_EXE_kv_cache")];
        let run = |words: &[&str]| Running::start("env", &[&program, words].concat());
        let mut server = run(&["serve"]);
        let mut log = BufReader::new(server.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address = log.next().unwrap();

        let frozen = run(&[&address, "late", "freeze"]);
        for (name, client) in ["a", "b", "c"].map(|name| (name, run(&[&address, name]))) {
            assert_eq!(client.output().unwrap(), format!("64 pages of {name:?} are back\n"));
        }
        assert_eq!(log.next().unwrap(), "evicted the client of \"late\"");
        // `timeout` has a process group to itself and the example.
        let group = rustix::process::Pid::from_child(&frozen.0);
        rustix::process::kill_process_group(group, rustix::process::Signal::CONT).unwrap();
        assert_eq!(frozen.output().unwrap(), "64 pages of \"late\" are back\n", "{provider}");
    }
}
