//! Buffers that peers may reach for a while, and that nothing else can touch meanwhile.

use std::fmt;
use std::sync::Arc;

use weft_api::{Access, MemoryRegion, Registration, Segment};

use crate::registrar::Registrar;
use crate::{Buffer, Error, Key, Result};

/// What peers may do with a [`Lease`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Read it. The buffers may be [shared](Buffer::share).
    Read,
    /// Write to it.
    Write,
    /// Both, and use atomics if the domain has them.
    ReadWrite,
}

/// Some buffers that peers may reach through any endpoint of a domain, until this ends or is
/// dropped. Make one with [`Domain::lease`](crate::Domain::lease).
///
/// Leased bytes cannot be touched:
///
/// ```compile_fail,E0382
/// # fn f(domain: &weft::Domain, pool: &weft::Pool) -> weft::Result<()> {
/// let page = pool.take(4096)?;
/// let lease = domain.lease([page], weft::Rights::Write)?;
/// println!("{}", page[0]);
/// # Ok(()) }
/// ```
///
/// Nor can a view of them be kept from before:
///
/// ```compile_fail,E0505
/// # fn f(domain: &weft::Domain, pool: &weft::Pool) -> weft::Result<()> {
/// let page = pool.take(4096)?;
/// let view = &page[..];
/// let lease = domain.lease([page], weft::Rights::Write)?;
/// println!("{view:?}");
/// # Ok(()) }
/// ```
///
/// They come back only as the lease ends:
///
/// ```compile_fail,E0382
/// # fn f(lease: weft::Lease) {
/// let pages = lease.end();
/// println!("{:?}", lease.keys());
/// # }
/// ```
#[must_use = "dropping it ends the peers' access"]
pub struct Lease {
    /// Before the buffers, so that they close first.
    regions: Vec<Arc<dyn MemoryRegion>>,
    keys: Vec<Key>,
    buffers: Vec<Buffer>,
}

impl Lease {
    pub(crate) fn open(
        domain: &Arc<Registrar>,
        buffers: Vec<Buffer>,
        rights: Rights,
    ) -> Result<Self> {
        let (regions, keys) = (Vec::new(), Vec::with_capacity(buffers.len()));
        let mut lease = Self { regions, keys, buffers };
        match lease.register(domain, rights) {
            Ok(()) => Ok(lease),
            Err(cause) => Err(Error::with_buffers(cause.during("leasing"), lease.end())),
        }
    }

    fn register(&mut self, domain: &Arc<Registrar>, rights: Rights) -> weft_api::Result<()> {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, rights != Rights::Write);
        access.set(Access::REMOTE_WRITE, rights != Rights::Read);
        if rights != Rights::Read {
            self.buffers.iter_mut().try_for_each(|buffer| buffer.unshare().map(drop))?;
        }
        for run in self.buffers.chunk_by(are_adjacent) {
            let (first, len) = (&run[0], run.iter().map(Buffer::len).sum());
            if len == 0 {
                self.keys.extend(run.iter().map(|_| Key::new(0, 0, 0)));
                continue;
            }
            let (memory, place) = ([Segment { len, ..first.contents() }], first.placement());
            let mut request =
                Registration::new(&memory, access).on_device(place.kind, place.device);
            request.is_part =
                first.pool().map_or(Ok(None), |pool| pool.descriptor_in(domain))?.is_some();
            // SAFETY: the domain is thread safe. The buffers are out of reach, and keep their pools,
            // until the region has closed. Shared ones are only read.
            let region = unsafe { domain.register(request) }?;
            let mut rest = domain.key(&*region, memory[0]);
            self.regions.push(region);
            for buffer in run {
                self.keys.push(rest.first(buffer.len()));
                rest = rest.at(buffer.len());
            }
        }
        Ok(())
    }

    /// What a peer needs to reach each buffer's contents, in the order of the buffers.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Stops the peers' access, also one that has begun, and gives the buffers back. It does not
    /// wait for a peer that is slow or stopped.
    pub fn end(self) -> Vec<Buffer> {
        drop(self.regions);
        self.buffers
    }
}

/// Whether one region can cover both.
fn are_adjacent(first: &Buffer, second: &Buffer) -> bool {
    first.pool().zip(second.pool()).is_some_and(|(one, other)| one.is(other))
        && first.as_ptr().wrapping_add(first.len()) == second.as_ptr()
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} buffers)", self.buffers.len())
    }
}
