//! The application's handle on an address table.

use std::sync::Arc;

use weft_api::{
    Address, AddressFormat, AddressVector, AvAttr, AvFlags, Errno, PeerId, Result, headroom,
};

use crate::address_log::AddressLog;
use crate::address_table::Editor;
use crate::{AddressTable, Core, Endpoints, TableId};

/// An address vector of a [`Core`].
pub struct AddressVectorHandle<E: Endpoints> {
    core: Arc<Core<E>>,
    table: Arc<AddressTable>,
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
        headroom::charge(headroom::SMALL_OBJECT + size_of::<AddressTable>())?;
        let table = Arc::new(AddressTable::new(TableId(core.new_id()), attr, log));
        table.edit(&**core).refresh()?;
        Ok(Arc::new(Self { core: core.clone(), table }))
    }

    pub(crate) fn core(&self) -> &Arc<Core<E>> {
        &self.core
    }

    pub(crate) fn table(&self) -> &Arc<AddressTable> {
        &self.table
    }

    fn edit(&self) -> Editor<'_> {
        self.table.edit(&*self.core)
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
        let mut editor = self.edit();
        let number = editor.insert(address)?;
        if flags.contains(AvFlags::FIREWALL_ADDR) {
            editor.note_firewall(number)?;
        }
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
        self.edit().remove(peer)
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        let mut editor = self.edit();
        Ok(self.table.address(editor.entry(peer)?).expect("nobody else can remove it"))
    }

    fn peers(&self) -> Result<Vec<PeerId>> {
        self.edit().peers()
    }

    fn set_user_id(&self, peer: PeerId, id: PeerId) -> Result<()> {
        self.edit().set_user_id(peer, id)
    }

    fn display(&self, address: &[u8]) -> String {
        self.core.addressing().display(address)
    }
}

impl<E: Endpoints> Drop for AddressVectorHandle<E> {
    fn drop(&mut self) {
        self.core.visit(self.table.users(), |state| state.resources.remove_table(self.table.id()));
    }
}
