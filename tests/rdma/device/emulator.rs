//! The counters and controls of the emulated EFA, which `tests/efa/run` provides.

use std::fmt::Display;
use std::fs;
use std::path::Path;

pub struct Emulator(&'static Path);

impl Emulator {
    /// Without one the test says that it is skipped.
    pub fn find() -> Option<Self> {
        let home = Path::new("/sys/class/infiniband/rdmap79s0");
        let is_there = home.join("emulator").exists();
        if !is_there {
            eprintln!("skipped: there is no emulated EFA");
        }
        is_there.then_some(Self(home))
    }

    pub fn get(&self, file: &str) -> usize {
        fs::read_to_string(self.0.join(file)).unwrap().trim().parse().unwrap()
    }

    pub fn set(&self, file: &str, value: impl Display) {
        fs::write(self.0.join(file), value.to_string()).unwrap();
    }

    /// Gives how many bytes the device has read and written since this call.
    pub fn meter(&self) -> impl Fn() -> usize {
        let total = || {
            self.get("ports/1/hw_counters/rdma_read_bytes")
                + self.get("ports/1/hw_counters/rdma_write_bytes")
        };
        let before = total();
        move || total() - before
    }
}
