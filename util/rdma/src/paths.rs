//! A datagram domain's address handles, and on EFA the way back from a completion to its sender.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use hashbrown::HashMap;
use weft_api::{Address, AddressFormat, Addressing, PeerId, Result};
use weft_domain::AddressTable;
use weft_ibverbs::sys::*;
use weft_ibverbs::{AddressHandle, ProtectionDomain, efa};

use crate::{Destination, Dialect, Service};

/// The address handle, which the domain keeps, the pair and the key of one peer.
#[derive(Clone, Copy)]
pub(crate) struct Route(pub ud_t);

// SAFETY: any thread may use an address handle.
unsafe impl Send for Route {}

/// How many endpoints are remembered that have had one pair's number.
const GENERATIONS: usize = 8;

/// A GID, a LID and a service level.
type PeerPort = (ibv_gid, u16, u8);

pub(crate) struct Paths {
    protection: Arc<ProtectionDomain>,
    dialect: Arc<dyn Dialect>,
    /// One for each peer port, however many endpoints are here or there, with its number on EFA.
    handles: Mutex<HashMap<PeerPort, (AddressHandle, Option<u16>)>>,
    /// The addresses of each handle's number and pair, which is all that a completion names. They
    /// are in the order in which they were first seen, since only the newest can be alive.
    senders: RwLock<HashMap<(u16, u32), Vec<Address>>>,
}

impl Paths {
    pub fn new(protection: Arc<ProtectionDomain>, dialect: Arc<dyn Dialect>) -> Arc<Self> {
        Arc::new(Self {
            protection,
            dialect,
            handles: Mutex::default(),
            senders: RwLock::default(),
        })
    }

    pub fn route(&self, address: &[u8]) -> Result<Route> {
        Ok(self.open(address)?.0)
    }

    fn open(&self, address: &[u8]) -> Result<(Route, Option<u16>)> {
        let Destination { path, pair, key } = self.dialect.destination(address)?;
        let handles = || self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        let port = (path.grh.dgid, path.dlid, path.sl);
        let parts = |(handle, number): &(AddressHandle, Option<u16>)| (handle.as_ptr(), *number);
        let known = handles().get(&port).map(parts);
        let (ah, number) = match known {
            Some(parts) => parts,
            None => {
                // On RoCE this may wait for the neighbour, so the others are not locked meanwhile.
                let handle = self.protection.address_handle(path);
                let handle = handle.map_err(|error| error.during(self.dialect.display(address)))?;
                let number = self.is_scalable().then(|| efa::handle_number(&handle)).transpose()?;
                parts(handles().entry(port).or_insert((handle, number)))
            }
        };
        Ok((Route(ud_t { ah, remote_qpn: pair, remote_qkey: key }), number))
    }

    fn is_scalable(&self) -> bool {
        self.dialect.service() == Service::Scalable
    }

    /// What a table calls the sender of a completion.
    pub fn source(&self, table: &AddressTable, entry: &ibv_wc) -> PeerId {
        let senders = self.senders.read().unwrap_or_else(PoisonError::into_inner);
        let number = senders
            .get(&(entry.slid, entry.src_qp))
            .and_then(|all| all.iter().rev().find_map(|it| table.find(it)));
        number.map_or(PeerId::ANY, |number| table.source(number))
    }
}

impl Addressing for Paths {
    fn format(&self) -> AddressFormat {
        self.dialect.format()
    }

    fn address_len(&self) -> Option<usize> {
        self.dialect.address_len()
    }

    /// An EFA serves reads and writes only for ports that it has a handle for, so an address gets
    /// one when it is inserted.
    fn canonical(&self, address: &[u8]) -> Result<Address> {
        let address = self.dialect.canonical(address)?;
        if self.is_scalable()
            && let (Route(route), Some(number)) = self.open(&address)?
        {
            let mut senders = self.senders.write().unwrap_or_else(PoisonError::into_inner);
            let known = senders.entry((number, route.remote_qpn)).or_default();
            if !known.contains(&address) {
                known.drain(..known.len().saturating_sub(GENERATIONS - 1));
                known.push(address.clone());
            }
        }
        Ok(address)
    }

    fn display(&self, address: &[u8]) -> String {
        self.dialect.display(address)
    }
}
