//! Whose each link of each rail is.

use super::subflow::Place;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Owner {
    /// The rail has no link with that number.
    #[default]
    Vacant,
    /// A caller that has yet to say which link it is for, with its key.
    Caller(usize),
    /// The striped link with that key.
    Link(usize),
    /// A caller that we have closed. We await the rail's report.
    Nobody,
}

/// By rail, and then by that rail's number for a link.
pub struct Owners(Vec<Vec<Owner>>);

impl Owners {
    pub fn new(rails: usize) -> Self {
        Self(vec![Vec::new(); rails])
    }

    #[inline]
    pub fn get(&self, (rail, id): Place) -> Owner {
        self.0[rail].get(id.0 as usize).copied().unwrap_or_default()
    }

    pub fn set(&mut self, (rail, id): Place, owner: Owner) {
        let (owners, index) = (&mut self.0[rail], id.0 as usize);
        owners.resize(owners.len().max(index + 1), Owner::Vacant);
        owners[index] = owner;
    }
}
