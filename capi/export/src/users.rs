//! The objects that keep another one open, so that a refused `fi_close` can name them.

use std::collections::BTreeMap;

use slab::Slab;

use crate::prelude::*;

/// How many objects of one kind are named.
const NAMED: usize = 4;

/// A user's kind, and what the application knows it by, if it is open yet.
pub(crate) type User = (&'static str, Option<usize>);

#[derive(Default)]
pub(crate) struct Users(Arc<Mutex<Slab<User>>>);

/// Makes `fi_close` of an object answer `EBUSY`.
pub(crate) struct Hold(Users, usize);

impl Users {
    pub fn add(&self, user: User) -> Hold {
        Hold(Self(self.0.clone()), locked(&self.0).insert(user))
    }

    /// Refuses if there are any.
    pub fn check_none(&self, used: &str) -> Result<()> {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for (_, &(kind, fid)) in locked(&self.0).iter() {
            kinds.entry(kind).or_default().push(fid);
        }
        let names = kinds.into_iter().map(|(kind, mut fids)| {
            // An endpoint may be bound to one queue twice.
            fids.sort_unstable();
            fids.dedup();
            let named = fids.iter().flatten().take(NAMED).map(|fid| format!(" {fid:#x}"));
            let rest = (fids.len() > NAMED).then(|| format!(" and {} more", fids.len() - NAMED));
            format!("{kind}{}{}", named.collect::<Vec<_>>().join(","), rest.unwrap_or_default())
        });
        match names.collect::<Vec<_>>().join("; ") {
            names if names.is_empty() => Ok(()),
            names => Err(Errno::EBUSY.because(format!("the {used} is still used by: {names}"))),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        locked(&self.0.0).remove(self.1);
    }
}
