//! Listeners, and the requests that they get.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Weak};

use weft_abi::{FI_BACKLOG, fid, fid_pep};
use weft_api::{
    Address, ConnectionRequest, Context, EndpointOption, Errno, EventQueue, Info, Mode,
    PassiveEndpoint, Result, Token, downcast,
};

use crate::endpoint::read_option;
use crate::events::ForeignEvents;
use crate::fabric::ForeignFabric;
use crate::lock;
use crate::object::{Object, fetch_address, padded};

pub struct Listener {
    pub object: Object<fid_pep>,
    pub hidden_modes: Mode,
    this: Weak<Self>,
    queue: Mutex<Option<Arc<ForeignEvents>>>,
    _fabric: Arc<ForeignFabric>,
}

impl Listener {
    pub fn open(fabric: Arc<ForeignFabric>, info: &Info, token: Token) -> Result<Arc<Self>> {
        let (parent, hidden_modes) = (fabric.object.raw(), fabric.hidden_modes(info));
        // SAFETY: the fabric is open.
        let object = unsafe {
            fabric.open_from(info, hidden_modes, |info, out| {
                call!((*parent).ops, passive_ep(parent, info, out, Context(token.0)))
            })
        }?;
        let queue = Mutex::default();
        Ok(Arc::new_cyclic(|this| Self {
            object,
            hidden_modes,
            this: this.clone(),
            queue,
            _fabric: fabric,
        }))
    }

    fn turn_down(&self, request: &Request, data: &[u8]) -> Result<()> {
        let (pep, handle) = (self.object.raw(), request.answer());
        if handle.is_null() {
            return Err(Errno::EOPBADSTATE.because("the request has been answered"));
        }
        // SAFETY: the listener is open, and the request has not been answered.
        unsafe { call!((*pep).cm, reject(pep, handle, data.as_ptr().cast(), data.len())) }.map(drop)
    }
}

impl PassiveEndpoint for Listener {
    fn bind(&self, queue: Arc<dyn EventQueue>) -> Result<()> {
        let queue = downcast::<ForeignEvents>(queue)?;
        self.object.bind(queue.object(), 0)?;
        let mut listeners = lock(&queue.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(self.this.clone());
        *lock(&self.queue) = Some(queue.clone());
        Ok(())
    }

    fn listen(&self) -> Result<()> {
        let pep = self.object.raw();
        // SAFETY: the listener is open.
        unsafe { call!((*pep).cm, listen(pep)) }.map(drop)
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        let mut backlog = c_int::try_from(backlog).unwrap_or(c_int::MAX);
        // SAFETY: the command takes an int.
        unsafe { self.object.control(FI_BACKLOG, &raw mut backlog) }
    }

    fn reject(&self, request: Arc<dyn ConnectionRequest>, data: &[u8]) -> Result<()> {
        self.turn_down(&*downcast::<Request>(request)?, data)
    }

    fn address(&self) -> Result<Address> {
        let pep = self.object.raw();
        // SAFETY: the listener is open, and the buffer has the length given.
        fetch_address(|to, len| unsafe { call!((*pep).cm, getname(pep.cast(), to, len)) })
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        let (pep, mut copy) = (self.object.raw(), padded(address));
        // SAFETY: the listener is open, and the copy holds the address.
        unsafe { call!((*pep).cm, setname(pep.cast(), copy.as_mut_ptr().cast(), address.len())) }
            .map(drop)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        // SAFETY: the listener is open, and the table is its own.
        unsafe { read_option(self.object.fid(), (*self.object.raw()).ops, option) }
    }
}

pub struct Request {
    /// Null once it has been answered.
    handle: AtomicPtr<fid>,
    listener: Weak<Listener>,
}

impl Request {
    pub fn new(handle: *mut fid, listener: Weak<Listener>) -> Self {
        Self { handle: handle.into(), listener }
    }

    pub fn handle(&self) -> *mut fid {
        self.handle.load(Ordering::Acquire)
    }

    /// Gives up the handle, which now belongs to the provider.
    pub fn answer(&self) -> *mut fid {
        self.handle.swap(null_mut(), Ordering::AcqRel)
    }
}

impl ConnectionRequest for Request {}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(listener) = self.listener.upgrade().filter(|_| !self.handle().is_null())
            && let Err(error) = listener.turn_down(self, &[])
        {
            tracing::info!("an unanswered request was not rejected: {error}");
        }
    }
}
