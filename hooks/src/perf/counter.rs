//! `FI_PERF_CNTR`: one of the kernel's counters, for the calling thread in user space.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Counter};
use rustix::io::{FdFlags, fcntl_setfd};
use weft_api::logging::Level;
use weft_api::settings::Setting;

use crate::output;

pub static CHOICE: Setting<Option<String>> = Setting::new(
    "FI_PERF_CNTR",
    "",
    "A counter of the kernel's that the perf hook adds up for each call, beside its time.",
)
.one_of(&["cpu_cycles", "cpu_instr", "page_faults"]);

pub struct KernelCounter {
    pub name: String,
    event: Event,
}

thread_local! {
    /// With the process that opened it: in a forked child it would go on counting the parent.
    static OWN: RefCell<Option<(u32, Event, Option<Counter>)>> = const { RefCell::new(None) };
}

impl KernelCounter {
    /// The one that is asked for, if the kernel has it.
    pub fn chosen() -> Option<Self> {
        let name = CHOICE.get()?;
        let event = match name.as_str() {
            "cpu_cycles" => Hardware::CPU_CYCLES.into(),
            "cpu_instr" => Hardware::INSTRUCTIONS.into(),
            _ => Software::PAGE_FAULTS.into(),
        };
        let this = Self { name, event };
        let Err(error) = this.open() else { return Some(this) };
        let cause = match error.kind() {
            io::ErrorKind::NotFound => "this machine has no such counter".to_owned(),
            io::ErrorKind::PermissionDenied => format!("{error}; see kernel.perf_event_paranoid"),
            _ => error.to_string(),
        };
        let message = format!("FI_PERF_CNTR={} is left out of the report: {cause}", this.name);
        output::log(super::NAME, Level::Warn, "report", &message);
        None
    }

    fn open(&self) -> io::Result<Counter> {
        let mut counter = Builder::new().kind(self.event.clone()).build()?;
        // SAFETY: the counter owns the descriptor.
        fcntl_setfd(unsafe { BorrowedFd::borrow_raw(counter.as_raw_fd()) }, FdFlags::CLOEXEC)?;
        counter.enable().map(|()| counter)
    }

    /// The calling thread's count.
    pub fn read(&self) -> Option<u64> {
        let read = |own: &RefCell<Option<(u32, Event, Option<Counter>)>>| {
            let (own, process) = (&mut *own.try_borrow_mut().ok()?, std::process::id());
            own.take_if(|(opener, event, _)| *opener != process || *event != self.event);
            let open = || (process, self.event.clone(), self.open().ok());
            own.get_or_insert_with(open).2.as_mut()?.read().ok()
        };
        OWN.try_with(read).ok()?
    }
}
