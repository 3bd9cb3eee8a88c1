//! The links that are due for some step, so that a poll need not visit the others.

/// Keys in the order in which they were added, each at most once.
#[derive(Default)]
pub struct WorkList {
    keys: Vec<usize>,
    is_listed: Vec<bool>,
}

impl WorkList {
    #[inline]
    pub fn add(&mut self, key: usize) {
        if self.is_listed.get(key) != Some(&true) {
            self.is_listed.resize(self.is_listed.len().max(key + 1), false);
            self.is_listed[key] = true;
            self.keys.push(key);
        }
    }

    #[inline]
    pub fn keys(&self) -> &[usize] {
        &self.keys
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Does the step for each, and keeps those for which it returns true.
    #[inline]
    pub fn retain(&mut self, mut step: impl FnMut(usize) -> bool) {
        self.keys.retain(|&key| {
            self.is_listed[key] = step(key);
            self.is_listed[key]
        });
    }
}
