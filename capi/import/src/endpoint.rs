//! Endpoints and their contexts.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use weft_abi::*;
use weft_api::{
    Address, Atomic, Bind, Collective, Context, Endpoint, EndpointOption, Errno, Flags, Group,
    Message, Operation, PeerId, Resource, Result, Rma, RxAttr, Token, TxAttr,
};

use crate::addresses::ForeignVector;
use crate::domain::{Bindings, ForeignDomain};
use crate::object::{Object, fetch_address, padded};
use crate::posting::{Reporting, post, post_collective};

pub struct ForeignEndpoint {
    pub object: Object<fid_ep>,
    bindings: Bindings,
    pub reporting: Reporting,
    /// The scalable endpoint that this is a context of.
    pub parent: Option<Arc<Self>>,
    pub domain: Arc<ForeignDomain>,
}

const _: () = assert!(cfg!(target_endian = "little"), "options use the low bytes of a usize");

/// # Safety
/// `table` belongs to `fid`, which is open.
pub unsafe fn read_option(
    fid: *mut fid,
    table: *mut fi_ops_ep,
    option: EndpointOption,
) -> Result<usize> {
    let (mut value, mut len, name) = (0usize, option_width(option), option.0 as c_int);
    // SAFETY: the caller's promise, and the value is at least `len` bytes long.
    unsafe { call!(table, getopt(fid, FI_OPT_ENDPOINT, name, (&raw mut value).cast(), &mut len)) }?;
    Ok(value)
}

impl ForeignEndpoint {
    pub fn new(
        object: Object<fid_ep>,
        domain: Arc<ForeignDomain>,
        parent: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let (bindings, reporting) = Default::default();
        Arc::new(Self { object, bindings, reporting, parent, domain })
    }

    /// The endpoint, unless it is a shared transmit context, whose structure has only one table.
    #[inline]
    pub fn transferring(&self) -> Result<*mut fid_ep> {
        // SAFETY: the object is open.
        match unsafe { (*self.object.fid()).fclass } {
            FI_CLASS_STX_CTX => {
                Err(Errno::ENOSYS.because("a shared transmit context is only bound"))
            }
            _ => Ok(self.object.raw()),
        }
    }

    fn table(&self) -> *mut fi_ops_ep {
        // SAFETY: the object is open, and every kind of endpoint has this field.
        unsafe { (*self.object.raw().cast::<fid_stx>()).ops }
    }

    fn join<A>(
        self: Arc<Self>,
        address: *const A,
        flags: Flags,
        token: Token,
        set: Option<Object<fid_av_set>>,
    ) -> Result<Arc<dyn Group>> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open, and both callers give the address that their flags call for.
        let object = unsafe {
            Object::open(
                |out| call!((*ep).cm, newer join(ep, address.cast(), flags, out, Context(token.0))),
            )
        }?;
        Ok(Arc::new(Membership { object, _set: set, _endpoint: self }))
    }
}

impl Endpoint for ForeignEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        self.bindings.bind(&self.object, resource.clone(), flags)?;
        self.reporting.note(&resource, flags);
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        // SAFETY: the command takes no argument.
        unsafe { self.object.control::<()>(FI_ENABLE, null_mut()) }?;
        if let Some(shared) = self.bindings.find::<Self>() {
            shared.reporting.inherit(&self.reporting);
        }
        Ok(())
    }

    fn address(&self) -> Result<Address> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open, and the buffer has the length given.
        let address =
            fetch_address(|to, len| unsafe { call!((*ep).cm, getname(ep.cast(), to, len)) })?;
        self.domain.address_len.store(address.len(), Ordering::Relaxed);
        Ok(address)
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let (ep, mut copy) = (self.transferring()?, padded(address));
        // SAFETY: the endpoint is open, and the copy holds the address.
        unsafe { call!((*ep).cm, setname(ep.cast(), copy.as_mut_ptr().cast(), address.len())) }
            .map(drop)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        // SAFETY: the endpoint is open, and the table is its own.
        unsafe { read_option(self.object.fid(), self.table(), option) }
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        let (fid, name, value) = (self.object.fid(), option.0 as c_int, (&raw const value).cast());
        // SAFETY: the endpoint is open, and the value is at least that wide.
        unsafe {
            call!(self.table(), setopt(fid, FI_OPT_ENDPOINT, name, value, option_width(option)))
        }
        .map(drop)
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let fid = self.object.fid();
        let context = match self.domain.contexts.find(fid as usize, context) {
            Some(ours) => ours,
            // The provider would take the caller's context for memory of its own.
            None if !self.domain.hidden_modes.is_empty() => return Err(Errno::ENOENT.into()),
            None => context,
        };
        // SAFETY: the endpoint is open.
        unsafe { call!(self.table(), cancel(fid, context)) }.map(drop)
    }

    fn room(&self) -> Result<(usize, usize)> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open.
        unsafe { Ok((call!((*ep).ops, tx_size_left(ep))?, call!((*ep).ops, rx_size_left(ep))?)) }
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self, Operation::Send(*message)) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self, Operation::Recv(*message)) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self, Operation::Read(*rma)) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self, Operation::Write(*rma)) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post(self, Operation::Atomic(*atomic)) }
    }

    unsafe fn collective(&self, collective: &Collective<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { post_collective(self, collective) }
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        let (ep, copy) = (self.transferring()?, padded(address));
        let address = if address.is_empty() { std::ptr::null() } else { copy.as_ptr().cast() };
        // SAFETY: the endpoint is open, and the copy holds the address.
        unsafe { call!((*ep).cm, connect(ep, address, data.as_ptr().cast(), data.len())) }.map(drop)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open.
        unsafe { call!((*ep).cm, accept(ep, data.as_ptr().cast(), data.len())) }.map(drop)
    }

    fn shutdown(&self) -> Result<()> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open.
        unsafe { call!((*ep).cm, shutdown(ep, 0)) }.map(drop)
    }

    fn peer_address(&self) -> Result<Address> {
        let ep = self.transferring()?;
        // SAFETY: the endpoint is open, and the buffer has the length given.
        fetch_address(|to, len| unsafe { call!((*ep).cm, getpeer(ep, to, len)) })
    }

    fn join_multicast(
        self: Arc<Self>,
        address: &[u8],
        flags: Flags,
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        self.join(padded(address).as_ptr(), flags - Flags::COLLECTIVE, token, None)
    }

    fn join_collective(
        self: Arc<Self>,
        members: &[PeerId],
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        let set = self.bindings.find::<ForeignVector>().ok_or(Errno::ENOAV)?.set_of(members)?;
        let mut address = fi_collective_addr { set: set.raw(), coll_addr: PeerId::ANY };
        // SAFETY: the set is open.
        unsafe { call!((*set.raw()).ops, addr(set.raw(), &mut address.coll_addr)) }?;
        self.join(&address, Flags::COLLECTIVE, token, Some(set))
    }

    fn tx_context(
        self: Arc<Self>,
        index: usize,
        attr: Option<&TxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        let (ep, index) = (self.transferring()?, c_int::try_from(index).unwrap_or(c_int::MAX));
        let mut attr =
            attr.map(|it| fi_tx_attr { mode: it.mode | self.domain.hidden_modes, ..it.into() });
        let attr = attr.as_mut().map_or(null_mut(), std::ptr::from_mut);
        // SAFETY: the endpoint is open, and the attributes are a local.
        let object = unsafe {
            Object::open(|out| call!((*ep).ops, tx_ctx(ep, index, attr, out, Context(0))))
        }?;
        Ok(Self::new(object, self.domain.clone(), Some(self)))
    }

    fn rx_context(
        self: Arc<Self>,
        index: usize,
        attr: Option<&RxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        let (ep, index) = (self.transferring()?, c_int::try_from(index).unwrap_or(c_int::MAX));
        let mut attr =
            attr.map(|it| fi_rx_attr { mode: it.mode | self.domain.hidden_modes, ..it.into() });
        let attr = attr.as_mut().map_or(null_mut(), std::ptr::from_mut);
        // SAFETY: the endpoint is open, and the attributes are a local.
        let object = unsafe {
            Object::open(|out| call!((*ep).ops, rx_ctx(ep, index, attr, out, Context(0))))
        }?;
        Ok(Self::new(object, self.domain.clone(), Some(self)))
    }
}

struct Membership {
    object: Object<fid_mc>,
    _set: Option<Object<fid_av_set>>,
    _endpoint: Arc<ForeignEndpoint>,
}

impl Group for Membership {
    fn address(&self) -> PeerId {
        // SAFETY: the group is open.
        unsafe { (*self.object.raw()).fi_addr }
    }
}
