//! `base_mr`: what a sub-region takes from the region that it is part of.

use std::collections::HashMap;
use std::ops::Range;

use weft_api::{MemoryKind, Segment};

use crate::prelude::*;

/// A region as its sub-regions see it.
#[derive(Clone)]
pub(crate) struct Base {
    /// From its lowest address to its highest.
    span: Range<usize>,
    pub kind: MemoryKind,
    pub device: u64,
}

fn span(segment: &Segment) -> Range<usize> {
    segment.base as usize..(segment.base as usize).saturating_add(segment.len)
}

impl Base {
    pub fn new(segments: &[Segment], kind: MemoryKind, device: u64) -> Self {
        let spans = segments.iter().map(span);
        let span = spans.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end));
        Self { span: span.unwrap_or_default(), kind, device }
    }

    pub fn contains(&self, segments: &[Segment]) -> bool {
        segments.iter().map(span).all(|it| self.span.start <= it.start && it.end <= self.span.end)
    }
}

/// The open regions of a domain. libfabric's providers never follow `base_mr`, so a program may
/// leave it unset, and it is followed only if it is found here.
#[derive(Clone, Default)]
pub(crate) struct Bases(Arc<Mutex<HashMap<usize, Base>>>);

impl Bases {
    pub fn find(&self, region: *const fid_mr) -> Option<Base> {
        locked(&self.0).get(&(region as usize)).cloned()
    }

    pub fn list(&self, region: *const fid_mr, base: Base) -> Listed {
        locked(&self.0).insert(region as usize, base);
        Listed(self.clone(), region as usize)
    }
}

/// A region's place among the [`Bases`], until it is dropped.
pub(crate) struct Listed(Bases, usize);

impl Drop for Listed {
    fn drop(&mut self) {
        locked(&self.0.0).remove(&self.1);
    }
}
