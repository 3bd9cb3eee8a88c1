//! Waking those who sleep on a queue or counter. With no sleeper, waking is one comparison.

use std::sync::Arc;

use weft_api::Result;
use weft_runtime::Wakeup;

/// The sleepers of one object. Each has its own wakeup, since on a shared one
/// a sleeper could consume the signal that was meant for another.
#[derive(Debug, Default)]
pub struct Waiters {
    armed: Vec<Arc<Wakeup>>,
    spare: Vec<Arc<Wakeup>>,
}

impl Waiters {
    #[inline]
    pub fn wake(&mut self) {
        if self.has_sleepers() {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&mut self) {
        self.armed.drain(..).for_each(|wakeup| wakeup.raise());
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        !self.armed.is_empty()
    }

    /// Arms a wakeup that the application sleeps on by itself.
    pub fn arm(&mut self, wakeup: &Arc<Wakeup>) {
        if !self.armed.iter().any(|armed| Arc::ptr_eq(armed, wakeup)) {
            wakeup.lower();
            self.armed.push(wakeup.clone());
        }
    }

    /// Lends an armed wakeup for one sleep.
    pub fn lend(&mut self) -> Result<Arc<Wakeup>> {
        let wakeup = self.spare.pop().map_or_else(|| Wakeup::new().map(Arc::new), Ok)?;
        self.armed.push(wakeup.clone());
        Ok(wakeup)
    }

    pub fn take_back(&mut self, wakeup: Arc<Wakeup>) {
        match self.armed.iter().position(|armed| Arc::ptr_eq(armed, &wakeup)) {
            Some(index) => drop(self.armed.swap_remove(index)),
            None => wakeup.lower(),
        }
        self.spare.push(wakeup);
    }
}
