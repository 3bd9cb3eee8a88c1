//! A monitor's watch over the pages that hold a range, whatever their size.

use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use weft_api::{Errno, Error};

use crate::monitor::{self, Monitor};
use crate::{changes, pages_of, round_out};

/// The sizes of huge pages that the kernel offers, smallest first.
static HUGE_PAGES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let size = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        Some(name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse::<usize>().ok()? << 10)
    };
    let entries = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let mut sizes: Vec<_> = entries.filter_map(size).collect();
    sizes.sort_unstable();
    sizes
});

/// Pages that a monitor watches until this is dropped.
pub(crate) struct Watch {
    monitor: &'static dyn Monitor,
    pages: Range<usize>,
}

impl Watch {
    /// Gives `None` if there is no monitor, or it cannot watch that memory.
    pub fn start(range: &Range<usize>) -> Option<Self> {
        let monitor = monitor::current()?;
        let watch = |pages: Range<usize>| {
            monitor.watch(pages.clone())?;
            // It may have reported what was there before, which must not end the new entry.
            changes::apply();
            Ok::<_, Error>(Self { monitor, pages })
        };
        watch(pages_of(range))
            .or_else(|error| {
                // userfaultfd takes only whole huge pages, and does not say which size it met.
                let sizes = HUGE_PAGES.iter().filter(|_| error.errno() == Errno::EINVAL);
                sizes.map(|&size| watch(round_out(range, size))).find_map(Result::ok).ok_or(error)
            })
            .inspect_err(|error| {
                tracing::debug!("{range:#x?} cannot be watched, so it is not cached: {error}");
            })
            .ok()
    }

    pub fn monitor(&self) -> &'static dyn Monitor {
        self.monitor
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.monitor.unwatch(self.pages.clone());
    }
}
