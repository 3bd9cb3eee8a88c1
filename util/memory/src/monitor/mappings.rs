//! What the kernel lists of the process's mappings.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use weft_api::{Errno, Error, Result};

/// Any process can truncate a file or punch a hole in it, and no monitor is told.
pub(super) fn is_a_file() -> Error {
    Errno::EOPNOTSUPP.because("it is shared, or a file's")
}

/// Fails if some of the pages are a file's. Private huge pages have one that nobody can open.
pub(super) fn refuse_files(pages: &Range<usize>) -> Result<()> {
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut ends = line.split(['-', ' ']).map_while(|end| usize::from_str_radix(end, 16).ok());
        if ends.next() >= Some(pages.end) {
            break;
        } else if ends.next() <= Some(pages.start) {
            continue;
        }
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, rights, _, _, "0", ..] | [_, rights, _, _, _, "/anon_hugepage", "(deleted)"]
                if rights.ends_with('p') => {}
            _ => return Err(is_a_file()),
        }
    }
    Ok(())
}
