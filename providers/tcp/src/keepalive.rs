//! Signs of life on a connection.
//!
//! A peer's kernel answers for it, so one that stays out of the library is still reachable.
//! `TCP_USER_TIMEOUT` cannot be the judge, since it also ends a connection whose peer answers
//! every probe but has no room.

use std::time::Duration;

use socket2::TcpKeepalive;
use weft_api::Result;
use weft_connect::PeerTimeout;

use crate::socket::Socket;

/// The longest pause between retransmissions and between probes of a full window (Linux 6.15).
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// About how long the kernel retransmits under the default `tcp_retries2`.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(900);

/// Has the kernel keep asking for signs of life, and give up later than we would.
pub fn enable_keepalive(socket: &Socket, timeout: PeerTimeout) -> Result<()> {
    let fraction =
        |divisor| timeout.fraction(divisor, Duration::from_secs(1), Duration::from_secs(120));
    let probes =
        TcpKeepalive::new().with_time(fraction(4)).with_interval(fraction(8)).with_retries(10);
    socket.control().set_tcp_keepalive(&probes)?;
    if timeout.0.is_none_or(|limit| limit > KERNEL_TIMEOUT) {
        socket.control().set_tcp_user_timeout(Some(Duration::from_millis(i32::MAX as u64)))?;
    }
    // An older kernel lacks the option, and then takes longer to notice a lost peer.
    let _ = socket.set_option(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, fraction(4).as_millis() as _);
    Ok(())
}

/// For how long the peer's kernel has been silent, if it owes an answer.
pub fn silence(socket: &Socket) -> Option<Duration> {
    let info = socket.statistics();
    let silent_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    let resent_in_vain = info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < silent_ms;
    // One unanswered probe proves nothing, since its answer may be on its way.
    (resent_in_vain || info.tcpi_probes > 1).then(|| Duration::from_millis(silent_ms.into()))
}
