//! A stack of Weft's own, for all but the core of the data path.
//!
//! A user-level thread may have only 16 KiB, and nothing tells how much of that is left. Setting up
//! needs more, and runs code whose needs we cannot know: the loader, the resolver, vendors' libraries,
//! and the provider below a layer.

use std::cell::Cell;

use corosensei::stack::DefaultStack;

/// That of the service thread, which runs the same code. Only the pages that get used take memory.
const SIZE: usize = 2 << 20;

/// A thread has one for each depth to which it has nested.
struct Spare {
    stack: DefaultStack,
    next: Option<Box<Self>>,
}

thread_local! {
    static SPARES: Cell<Option<Box<Spare>>> = const { Cell::new(None) };
}

#[inline]
fn take() -> Option<Box<Spare>> {
    let pop = |spares: &Cell<Option<Box<Spare>>>| {
        spares.take().map(|mut first| (spares.set(first.next.take()), first).1)
    };
    SPARES.try_with(pop).ok().flatten().or_else(allocate)
}

#[cold]
fn allocate() -> Option<Box<Spare>> {
    Some(Box::new(Spare { stack: DefaultStack::new(SIZE).ok()?, next: None }))
}

#[inline]
fn give_back(mut spare: Box<Spare>) {
    // A thread that is ending keeps none.
    let _ = SPARES.try_with(|spares| {
        spare.next = spares.take();
        spares.set(Some(spare));
    });
}

/// Runs `body` on a stack of its own, which costs a few nanoseconds. Where there is no memory for
/// one it runs on the caller's, since closing must go on.
#[inline]
pub fn switched<T>(body: impl FnOnce() -> T) -> T {
    /// Keeps the body's variables out of the caller's frame.
    #[inline(never)]
    fn apart<T>(body: impl FnOnce() -> T) -> T {
        body()
    }
    let Some(mut spare) = take() else { return apart(body) };
    let result = corosensei::on_stack(&mut spare.stack, || apart(body));
    give_back(spare);
    result
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[inline(never)]
    fn use_stack() -> usize {
        black_box(&mut [1u8; 200 << 10]).iter().map(|&byte| usize::from(byte)).sum()
    }

    #[test]
    fn a_thread_with_a_small_stack_can_go_deep_and_nest() {
        let thread = std::thread::Builder::new().stack_size(32 << 10);
        let sums = thread.spawn(|| switched(|| [use_stack(), switched(use_stack)]));
        assert_eq!(sums.unwrap().join().unwrap(), [200 << 10; 2]);
    }
}
