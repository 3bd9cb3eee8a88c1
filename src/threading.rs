//! The threading levels, as types.

use std::marker::PhantomData;

/// The level of an endpoint that stays on one thread with all its handles, and takes no lock.
///
/// ```compile_fail,E0277
/// let endpoint = weft::Query::new().open().unwrap();
/// std::thread::spawn(move || drop(endpoint));
/// ```
///
/// ```compile_fail,E0277
/// let endpoint = weft::Query::new().open().unwrap();
/// let region = endpoint.expose(8).unwrap();
/// std::thread::spawn(move || drop(region));
/// ```
#[derive(Debug)]
pub struct Local(PhantomData<*const ()>);

/// The level of an endpoint that any threads may use at once.
/// See [`Endpoint::into_shared`](crate::Endpoint::into_shared).
#[derive(Debug)]
pub struct Shared(());
