//! The one wrapper behind every hook: it forwards each call, and tells an observer.
//!
//! The provider below must get its own objects back, so whatever the application passes in is
//! unwrapped on the way.

mod domain;
mod endpoint;
mod fabric;
mod queue;
mod session;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use weft_api::{
    AddressVector, CompletionQueue, Counter, EventQueue, Fabric, Handle, Info, PassiveEndpoint,
    Resource, Result, downcast,
};

use self::endpoint::HookedEndpoint;
use self::queue::{HookedCounter, HookedQueue};
use self::session::Session;
use crate::observer::{Call, Object, Observer, Purpose};

pub fn fabric(inner: Arc<dyn Fabric>, observer: Box<dyn Observer>) -> Arc<dyn Fabric> {
    Arc::new(Hooked { inner, tag: Tag::new(Session::start(observer), "fabric") })
}

/// An object of the provider below. It is dropped before its tag reports it closed.
struct Hooked<T: ?Sized> {
    inner: Arc<T>,
    tag: Tag,
}

/// An object's identity towards the observer.
struct Tag {
    object: Object,
    session: Arc<Session>,
}

impl Tag {
    fn new(session: Arc<Session>, class: &'static str) -> Self {
        let object = Object { number: session.next_number(), class };
        session.observer.opened(object);
        Self { object, session }
    }

    fn observer(&self) -> &dyn Observer {
        &*self.session.observer
    }

    /// Wraps an object that was opened on this one.
    fn adopt<T: ?Sized>(&self, class: &'static str, inner: Arc<T>) -> Hooked<T> {
        Hooked { inner, tag: Self::new(self.session.clone(), class) }
    }

    fn control<T>(
        &self,
        name: &'static str,
        arguments: fmt::Arguments<'_>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.observe(name, Purpose::Control, arguments, call, |_| 0)
    }

    fn wait(
        &self,
        name: &'static str,
        arguments: fmt::Arguments<'_>,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.observe(name, Purpose::Wait, arguments, call, |()| 0)
    }

    fn arm(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.observe("trywait", Purpose::Arm, format_args!(""), call, |()| 0)
    }

    fn poll<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T>,
        found: impl Fn(&T) -> usize,
    ) -> Result<T> {
        self.observe(name, Purpose::Poll, format_args!(""), call, found)
    }

    fn observe<T>(
        &self,
        name: &'static str,
        purpose: Purpose,
        arguments: fmt::Arguments<'_>,
        call: impl FnOnce() -> Result<T>,
        found: impl Fn(&T) -> usize,
    ) -> Result<T> {
        let (mut call, mut value) = (Some(call), None);
        self.observer().call(
            &Call { object: self.object, name, purpose, arguments },
            &mut || {
                let call = call.take().expect("an observer proceeds once");
                Ok(found(value.insert(call()?)))
            },
        )?;
        Ok(value.expect("an observer proceeds or fails"))
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        self.observer().closed(self.object);
    }
}

fn unwrap<T: ?Sized + Send + Sync + 'static>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    Ok(downcast::<Hooked<T>>(object)?.inner.clone())
}

fn unwrap_counter(counter: &Arc<dyn Counter>) -> Result<Arc<dyn Counter>> {
    Ok(downcast::<HookedCounter>(counter.clone())?.counter.inner.clone())
}

/// The provider's own resource, and the observer's name for it.
fn unwrap_resource(resource: Resource) -> Result<(Resource, Object)> {
    fn part<T: ?Sized>(hooked: &Hooked<T>, kind: fn(Arc<T>) -> Resource) -> (Resource, Object) {
        (kind(hooked.inner.clone()), hooked.tag.object)
    }
    Ok(match resource {
        Resource::AddressVector(vector) => {
            part(&*downcast::<Hooked<dyn AddressVector>>(vector)?, Resource::AddressVector)
        }
        Resource::CompletionQueue(queue) => part::<dyn CompletionQueue>(
            &downcast::<HookedQueue>(queue)?.queue,
            Resource::CompletionQueue,
        ),
        Resource::Counter(counter) => {
            part(&downcast::<HookedCounter>(counter)?.counter, Resource::Counter)
        }
        Resource::EventQueue(queue) => {
            part(&*downcast::<Hooked<dyn EventQueue>>(queue)?, Resource::EventQueue)
        }
        Resource::Endpoint(endpoint) => {
            part(&downcast::<HookedEndpoint>(endpoint)?.endpoint, Resource::Endpoint)
        }
        _ => return Err(weft_api::Errno::ENOSYS.into()),
    })
}

/// Connection requests are never wrapped, but listeners are.
fn unwrap_info(info: &Info) -> Result<Info> {
    let mut info = info.clone();
    if let Some(Handle::Listener(listener)) = &mut info.handle {
        *listener = unwrap::<dyn PassiveEndpoint>(listener.clone())?;
    }
    Ok(info)
}
