//! Counts of the calling thread's allocations and system calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static EXPLAINS: Cell<bool> = const { Cell::new(false) };
}

fn count() {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    if EXPLAINS.replace(false) {
        eprintln!("{}", std::backtrace::Backtrace::force_capture());
    }
}

/// Has the thread's next allocation print where it comes from.
pub fn explain_next_allocation() {
    EXPLAINS.set(true);
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count();
        // SAFETY: as above.
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}

pub fn allocations() -> usize {
    ALLOCATIONS.get()
}

static SYSTEM_CALLS: AtomicUsize = AtomicUsize::new(0);

/// The calls made since [`count_system_calls`].
pub fn system_calls() -> usize {
    SYSTEM_CALLS.load(Ordering::SeqCst)
}

/// Has another thread count, and let through, each system call of this one; seccomp_unotify(2).
pub fn count_system_calls() -> io::Result<()> {
    let (give, take) = mpsc::sync_channel::<i32>(1);
    std::thread::spawn(move || {
        // Polled, since the other thread could wake this one only by a call that waits for it.
        let listener = loop {
            match take.try_recv() {
                Ok(listener) => break listener,
                Err(mpsc::TryRecvError::Disconnected) => return,
                Err(_) => std::thread::sleep(std::time::Duration::from_millis(1)),
            }
        };
        loop {
            // SAFETY: both requests take the structures that they are given, the first one zeroed.
            unsafe {
                let mut call: libc::seccomp_notif = std::mem::zeroed();
                if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
                    SYSTEM_CALLS.fetch_add(1, Ordering::SeqCst);
                    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                    let mut answer =
                        libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                    libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
                }
            }
        }
    });
    rustix::thread::set_no_new_privs(true)?;
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut notify = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &raw mut notify };
    let (set, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is valid for the length of the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, set, flags, &raw const program) } {
        -1 => Err(io::Error::last_os_error()),
        listener => give.try_send(listener as i32).map_err(io::Error::other),
    }
}
