//! A transmit operation in the device's terms.

use weft_api::{Buffers, Context, Errno, Flags, Message, Result};
use weft_ibverbs::sys::*;

/// A transmit operation.
pub struct Request<'a> {
    /// One of `IBV_WR_*`.
    pub opcode: u32,
    /// What its completion calls it.
    pub kind: Flags,
    /// The remote memory of an operation on a connection, or the peer of a datagram.
    pub target: wr_t,
    /// The remote memory of a read or a write, which on datagrams `target` has no room for.
    pub remote: rdma_t,
    /// The local memory. An atomic operation that has none discards the old value.
    pub buffers: Buffers<'a>,
    /// Immediate data, of which 32 bits are sent.
    pub data: u64,
    /// Handed back in the completion.
    pub context: Context,
    /// The application's flags.
    pub flags: Flags,
}

impl<'a> Request<'a> {
    /// A send, to the connection's peer unless `target` is then set.
    #[inline]
    pub fn send(message: &Message<'a>) -> Self {
        let &Message { buffers, data, context, flags, .. } = message;
        let opcode =
            if flags.contains(Flags::REMOTE_CQ_DATA) { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND };
        let (kind, remote) = (Flags::MSG | Flags::SEND, rdma_t::default());
        Self { opcode, kind, target: wr_t { rdma: remote }, remote, buffers, data, context, flags }
    }

    /// An operation on one range of remote memory, as long as the local buffers.
    #[inline]
    pub fn rma(opcode: u32, kind: Flags, rma: &weft_api::Rma<'a>) -> Result<Self> {
        let &weft_api::Rma { buffers, data, context, flags, .. } = rma;
        let remote = match rma.remote {
            [remote] if remote.len >= buffers.total() => remote,
            [_] => {
                return Err(
                    Errno::EINVAL.because("the remote segment is shorter than the local buffers")
                );
            }
            _ => return Err(Errno::EINVAL.because("an operation has one remote segment")),
        };
        let rkey =
            u32::try_from(remote.key).map_err(|_| Errno::EINVAL.because("a key has 32 bits"))?;
        let remote = rdma_t { remote_addr: remote.address, rkey };
        Ok(Self {
            opcode,
            kind,
            target: wr_t { rdma: remote },
            remote,
            buffers,
            data,
            context,
            flags,
        })
    }
}
