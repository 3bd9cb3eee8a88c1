//! Tags let a receiver take messages in its own order, and pick them by a part of the tag.
//!
//! Two workers send their results over shared memory. A tag holds the kind of message in its high
//! half and the worker's number in its low half.

use std::thread;

use weft::{Buffer, Peer, Query};

const PARTIAL_SUM: u64 = 1 << 32;
const GOODBYE: u64 = 2 << 32;
const WORKER: u64 = u32::MAX as u64;

fn work(worker: u64, collector: &[u8]) -> weft::Result<()> {
    let endpoint = Query::new().provider("shm").open()?;
    let collector = endpoint.insert(collector)?;
    let sum: u64 = (worker * 50 + 1..=worker * 50 + 50).sum();
    endpoint.send(collector.tag(GOODBYE | worker), "goodbye").wait()?;
    endpoint.send(collector.tag(PARTIAL_SUM | worker), &sum.to_le_bytes()[..]).wait()?;
    Ok(())
}

fn main() -> weft::Result<()> {
    let endpoint = Query::new().provider("shm").open()?;
    let address = endpoint.address()?;
    thread::scope(|scope| {
        for worker in 0..2 {
            let address = &address;
            scope.spawn(move || work(worker, address).expect("the worker failed"));
        }

        // The sums of any worker first, although each worker sent its sum last.
        let (mut total, mut buffer) = (0, Buffer::zeroed(8));
        for _ in 0..2 {
            buffer =
                endpoint.recv(Peer::ANY.tag(PARTIAL_SUM).ignoring(WORKER), buffer).wait()?.buffer;
            total += u64::from_le_bytes(buffer[..].try_into().expect("a sum has 8 bytes"));
        }
        println!("the total is {total}");

        // Then one worker after the other, whoever was first.
        for worker in 0..2 {
            buffer = endpoint.recv(Peer::ANY.tag(GOODBYE | worker), buffer).wait()?.buffer;
            println!("worker {worker} says {}", String::from_utf8_lossy(&buffer));
        }
        Ok(())
    })
}
