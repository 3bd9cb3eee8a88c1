//! One test, since a cap holds for the whole process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft_api::{Errno, headroom};

const MIB: usize = 1 << 20;

fn cap_data(spare: Option<usize>) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmData")).unwrap();
    let used: usize = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    let maximum = getrlimit(Resource::Data).maximum;
    let current = spare.map(|spare| (used * 1024 + spare) as u64).or(maximum);
    setrlimit(Resource::Data, Rlimit { current, maximum }).unwrap();
}

/// Allocates until that is refused, and returns how many bytes it got.
fn fill(pieces: &mut Vec<Box<[u8]>>) -> usize {
    let before = pieces.len();
    loop {
        match headroom::charge(1000).and_then(|()| headroom::reserve(pieces, 1)) {
            Ok(()) => pieces.push(Box::new([1; 1000])),
            Err(error) => {
                assert_eq!(error.errno(), Errno::ENOMEM);
                assert!(error.reason().unwrap().contains("ulimit"));
                return (pieces.len() - before) * 1000;
            }
        }
    }
}

#[test]
fn growth_ends_with_memory_to_spare_and_resumes() {
    for (cap, least, spare) in [(3 * MIB, MIB / 2, MIB / 2), (32 * MIB, 20 * MIB, 4 * MIB)] {
        let mut pieces = Vec::new();
        cap_data(Some(cap));
        assert!(fill(&mut pieces) >= least);
        assert!(Vec::<u8>::new().try_reserve_exact(spare).is_ok());
        assert!((0..1000).map(|_| fill(&mut pieces)).sum::<usize>() < MIB / 2);

        // The newest piece keeps the allocator from handing the others back to the system.
        pieces.drain(..pieces.len() - 1);
        assert!(fill(&mut pieces) >= least);
        assert!(headroom::charge_doubling::<u64>(cap, cap).is_err());
        assert!(headroom::charge_doubling::<u64>(cap - 1, cap).is_ok());

        cap_data(None);
        assert!(headroom::charge(cap).is_ok());
    }
    assert!(headroom::reserve(&mut vec![0u64], usize::MAX).is_err());
}
