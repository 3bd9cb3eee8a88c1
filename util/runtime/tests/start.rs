//! The start of the service thread, which needs a process of its own.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, thread};

use weft_runtime::service::{self, Task};

struct Idle;

impl Task for Idle {
    fn run(&self, _now: Instant, _prompted: bool) -> Option<Instant> {
        None
    }
}

fn address_space() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("VmSize:")).unwrap().to_owned()
}

#[test]
fn the_thread_has_all_its_address_space_when_the_first_task_is_registered() {
    let task = Arc::new(Idle);
    let _handle = service::register(Arc::downgrade(&task) as Weak<dyn Task>).unwrap();
    let at_first = address_space();
    thread::sleep(Duration::from_millis(50));
    assert_eq!(address_space(), at_first);
}
