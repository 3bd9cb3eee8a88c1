//! The table of results, in the columns and units that scripts for libfabric's tool expect.

use std::cmp::Ordering;
use std::time::Duration;

pub fn header() -> String {
    let counts = format!("{:8}{:8}{:9}{:8}", "bytes", "#sent", "#ack", "total");
    format!("{counts}{:>8} {:>10}{:>13}{:>13}\n", "time", "MB/sec", "usec/xfer", "Mxfers/sec")
}

pub fn row(size: usize, sent: u32, answered: u32, elapsed: Duration) -> String {
    let transfers = 2 * u64::from(sent);
    let total = transfers.saturating_mul(size as u64);
    let answers = match answered.cmp(&sent) {
        Ordering::Equal => format!("={}", count(answered)),
        Ordering::Greater => format!("-{}", count(answered - sent)),
        Ordering::Less => format!("+{}", count(sent - answered)),
    };
    let counts = format!("{:8}{:8}{answers:9}{:8}", bytes(size as u64), count(sent), bytes(total));
    let seconds = elapsed.as_secs_f64();
    let (rate, each) = (total as f64 / seconds / 1e6, seconds * 1e6 / transfers as f64);
    format!("{counts}{seconds:8.2}s{rate:10.2}{each:11.2}{:11.2}", each.recip())
}

/// In powers of two, with tenths after a single digit.
fn bytes(number: u64) -> String {
    let scale = (number.max(1).ilog2() / 10).min(3);
    let unit = ["", "k", "m", "g"][scale as usize];
    let tenths = (u128::from(number) * 10) >> (10 * scale);
    match (tenths / 10, tenths % 10) {
        (whole @ ..10, tenth @ 1..) => format!("{whole}.{tenth}{unit}"),
        (whole, _) => format!("{whole}{unit}"),
    }
}

/// In powers of ten, rounded down.
fn count(number: u32) -> String {
    let scale = number.max(1).ilog10() / 3;
    format!("{}{}", number / 1000_u32.pow(scale), ["", "k", "m", "b"][scale as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_line_up_as_libfabrics_do() {
        let table = header() + &row(1536, 10_000, 10_000, Duration::from_millis(100));
        let expected = "\
bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec
1.5k    10k     =10k     29m         0.10s    307.20       5.00       0.20";
        assert_eq!(table, expected);
    }
}
