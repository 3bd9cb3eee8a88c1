//! The application's handle on an address table.

use std::sync::Arc;

use weft_api::{
    Address, AddressFormat, AddressVector, AvAttr, AvFlags, Errno, PeerId, Result, downcast,
    headroom,
};

use crate::address_log::{AddressLog, Record};
use crate::{AddressTable, Core, Endpoints, State, TableId};

/// An address vector of a [`Core`].
pub struct AddressVectorHandle<E: Endpoints> {
    core: Arc<Core<E>>,
    id: TableId,
}

impl<E: Endpoints> AddressVectorHandle<E> {
    pub(crate) fn open(core: &Arc<Core<E>>, attr: &AvAttr) -> Result<Arc<Self>> {
        if attr.kind.name().is_none() || attr.rx_ctx_bits > 32 {
            return Err(Errno::EINVAL
                .because("the type or rx_ctx_bits of the address vector is out of range"));
        }
        if attr.flags.intersects(AvFlags::EVENT | AvFlags::PEER) {
            return Err(Errno::ENOSYS.because("address vectors are synchronous and have no peer"));
        }
        let read_only = attr.flags.contains(AvFlags::READ);
        if read_only && attr.name.is_none() {
            return Err(Errno::EINVAL.because("FI_READ needs the name of a shared address vector"));
        }
        let log = attr.name.as_deref().map(|name| AddressLog::open(name, read_only)).transpose()?;
        let table = AddressTable::new(attr, log)?;
        let resources = &mut core.lock().resources;
        resources.charge_for_table()?;
        let id = resources.add_table(table);
        Ok(Arc::new(Self { core: core.clone(), id }))
    }

    pub(crate) fn downcast(
        core: &Arc<Core<E>>,
        vector: Arc<dyn AddressVector>,
    ) -> Result<Arc<Self>> {
        let vector = downcast::<Self>(vector)?;
        core.check_owns(&vector.core, "address vector").map(|()| vector)
    }

    /// Its place in the domain's resources.
    pub fn id(&self) -> TableId {
        self.id
    }

    fn record(&self, state: &mut State<E>, record: &Record) -> Result<()> {
        if let Some(log) = state.resources[self.id].log() {
            log.append(record)?;
            self.catch_up(state)?;
        } else if let Some(change) = state.resources[self.id].apply(record)? {
            state.endpoints.address_changed(&mut state.resources, self.id, change);
        }
        Ok(())
    }

    fn catch_up(&self, state: &mut State<E>) -> Result<()> {
        while state.refresh_addresses(self.id)? && state.resources[self.id].is_behind() {}
        Ok(())
    }

    fn entry(&self, state: &mut State<E>, peer: PeerId) -> Result<u32> {
        self.catch_up(state)?;
        let entry = state.resources[self.id].entry(peer);
        entry.ok_or_else(|| {
            Errno::EINVAL.because(format!("the address vector has no entry {}", peer.0))
        })
    }
}

impl<E: Endpoints> AddressVector for AddressVectorHandle<E> {
    fn format(&self) -> AddressFormat {
        self.core.addressing().format()
    }

    fn address_len(&self) -> Option<usize> {
        self.core.addressing().address_len()
    }

    fn insert(&self, address: &[u8], flags: AvFlags) -> Result<PeerId> {
        if flags.contains(AvFlags::AUTH_KEY) {
            return Err(Errno::EBADFLAGS.because("address vectors hold no authorization keys"));
        }
        let address = self.core.addressing().canonical(address)?;
        let state = &mut *self.core.lock();
        if state.resources[self.id].log().is_some() {
            // What is in the file cannot be taken back.
            self.catch_up(state)?;
            state.resources[self.id].make_room(address.len())?;
        }
        self.record(state, &Record::Insert(address.clone()))?;
        let number = state.resources[self.id].find(&address);
        let number = number
            .ok_or_else(|| Errno::EADDRNOTAVAIL.because("another process removed the address"))?;
        Ok(PeerId(number.into()))
    }

    fn insert_service(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        flags: AvFlags,
    ) -> Result<PeerId> {
        self.insert(&self.core.addressing().resolve(node, service)?, flags)
    }

    fn remove(&self, peer: PeerId) -> Result<()> {
        let state = &mut *self.core.lock();
        let number = self.entry(state, peer)?;
        self.record(state, &Record::Remove(number))
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        let state = &mut *self.core.lock();
        let number = self.entry(state, peer)?;
        Ok(state.resources[self.id].address(number))
    }

    fn peers(&self) -> Result<Vec<PeerId>> {
        let state = &mut *self.core.lock();
        self.catch_up(state)?;
        let (table, mut peers) = (&state.resources[self.id], Vec::new());
        headroom::reserve(&mut peers, table.numbers().count())?;
        peers.extend(table.numbers().map(|number| PeerId(number.into())));
        Ok(peers)
    }

    fn set_user_id(&self, peer: PeerId, id: PeerId) -> Result<()> {
        let state = &mut *self.core.lock();
        let number = self.entry(state, peer)?;
        state.resources[self.id].set_user_id(number, id)
    }

    fn display(&self, address: &[u8]) -> String {
        self.core.addressing().display(address)
    }
}

impl<E: Endpoints> Drop for AddressVectorHandle<E> {
    fn drop(&mut self) {
        self.core.lock().resources.remove_table(self.id);
    }
}
