//! Long messages, which the receiver reads from the sender's memory by RMA.

use weft_api::{Access, Placement, RemoteSegment, Segment};
use weft_transport::{LinkId, Ticket};
use zerocopy::FromBytes;

use crate::connection::Read;
use crate::link::{Link, Stage};
use crate::transport::Rxm;
use crate::wire::Grant;

impl Rxm {
    /// # Safety
    /// As for `Transport::expose`.
    pub unsafe fn grant(&mut self, ticket: Ticket, memory: (Segment, Placement)) -> Option<Grant> {
        let (lower, payload) = (&self.me.lower, memory.0);
        if payload.len <= lower.shape.frame_len || !lower.can_read(memory) {
            return None;
        }
        // SAFETY: the caller keeps the memory until `revoke` drops the region.
        let region = unsafe { lower.register(memory, Access::REMOTE_READ) };
        let region =
            region.inspect_err(|error| tracing::debug!("copying a message: {error}")).ok()?;
        let (address, len) = (lower.remote_address(payload).into(), (payload.len as u64).into());
        let grant = Grant { key: region.key().into(), address, len };
        self.exposed.insert(ticket, region);
        Some(grant)
    }

    /// # Safety
    /// As for `Transport::fetch`.
    pub unsafe fn start_read(
        &mut self,
        id: LinkId,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> Option<()> {
        let (lower, len) = (&self.me.lower, into.0.len);
        let Link { connection: Some(connection), stage: Stage::Open, .. } =
            self.links.get_mut(id.0 as usize)?
        else {
            return None;
        };
        let grant = Grant::read_from_bytes(grant).ok()?;
        if len == 0 || grant.len.get() < len as u64 || !lower.can_read(into) {
            return None;
        }
        // SAFETY: the caller keeps the memory until the read has ended, and with it the region.
        let region = unsafe { lower.register_local(into, Access::READ) }.ok()?;
        let from = RemoteSegment { address: grant.address.get(), len, key: grant.key.get() };
        // SAFETY: as above.
        unsafe { connection.start_read(Read { ticket, into: into.0, region, from }) };
        self.list(id).map(drop)
    }
}
