//! A set of rails.

use std::ops::{BitAnd, BitOr};

use super::frame::RAIL_LIMIT;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailMask(pub u16);

const _: () = assert!(RAIL_LIMIT <= u16::BITS as usize);

impl RailMask {
    pub fn only(rail: usize) -> Self {
        Self(1 << rail)
    }

    pub fn contains(self, rail: usize) -> bool {
        self.0 >> rail & 1 == 1
    }

    pub fn without(self, rail: usize) -> Self {
        Self(self.0 & !(1 << rail))
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    /// The one that follows `rail`, going round.
    pub fn after(self, rail: usize) -> Option<usize> {
        Self(self.0 & !1 << rail).first().or(self.first())
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || self.first().inspect(|&rail| self = self.without(rail)))
    }
}

impl FromIterator<usize> for RailMask {
    fn from_iter<I: IntoIterator<Item = usize>>(rails: I) -> Self {
        rails.into_iter().map(Self::only).fold(Self::default(), BitOr::bitor)
    }
}

impl BitAnd for RailMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for RailMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
