//! What each monitor notices, and which one is chosen.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::{ptr, thread};

use weft_api::Result;
use weft_memory::{Cache, Monitor, import, invalidate};

use crate::*;

/// Checks that `change`, which leaves memory at the same address, ends a cached registration.
fn notices(at: usize, len: usize, change: impl FnOnce()) {
    let cache = Cache::with_limits(ROOMY);
    stamp_and_register(&cache, at, len);
    assert!(is_cached(&cache, &host(at + 8, len - 8)));
    change();
    stamp_and_register(&cache, at, len);
    let counts = cache.statistics();
    assert_eq!((counts.hits, counts.misses, counts.invalidations), (1, 2, 1));
}

#[test]
fn every_way_to_lose_pages_is_noticed() {
    // SAFETY: every call is on mappings that the test made.
    under(BOTH, || unsafe {
        let (at, other) = (map(0, MIB), map(0, MIB));
        let (pointer, last_half) = (at as *mut c_void, at + MIB / 2);
        notices(at, MIB, || {
            unmap(at, MIB);
            map(at, MIB);
        });
        notices(at, MIB, || _ = map(last_half, MIB / 2));
        notices(at, MIB, || _ = libc::madvise(last_half as _, MIB / 2, libc::MADV_DONTNEED));
        let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        notices(at, MIB, || {
            assert_eq!(libc::mremap(pointer, MIB, MIB, fixed, other) as usize, other);
            map(at, MIB);
        });
        notices(at, MIB, || assert_eq!(libc::mremap(other as _, MIB, MIB, fixed, at), pointer));
        let heap = (libc::sbrk(2 * MIB as isize) as usize).next_multiple_of(MIB);
        notices(heap, MIB, || {
            libc::sbrk(-2 * MIB as isize);
            libc::sbrk(2 * MIB as isize);
        });
    });
}

#[test]
fn the_calls_inside_free_are_noticed() {
    // SAFETY: each block is used only while allocated.
    under(BOTH, || unsafe {
        let cache = Cache::with_limits(ROOMY);
        // The first is unmapped; the second is trimmed off this thread's heap.
        for (round, mapped_from) in [(1, 64 << 10), (2, 32 << 20)] {
            libc::mallopt(libc::M_MMAP_THRESHOLD, mapped_from);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 10);
            cache.get(&host(map(0, MIB), MIB), || Ok(0)).unwrap();
            let block = libc::malloc(8 * MIB);
            stamp_and_register(&cache, block as usize, 8 * MIB);
            libc::free(block);
            assert_eq!(cache.statistics().invalidations, round);
        }
    });
}

#[test]
fn calls_through_syscall_are_noticed() {
    // SAFETY: every call is on mappings that the test made.
    under(BOTH, || unsafe {
        use libc::syscall;
        let (at, other) = (map(0, MIB), map(0, MIB));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let remap = |how: i32| syscall(libc::SYS_mmap, at, MIB, rights, flags | how, -1, 0_usize);
        notices(at, MIB, || {
            assert_eq!(syscall(libc::SYS_munmap, at, MIB), 0);
            assert_eq!(remap(libc::MAP_FIXED_NOREPLACE) as usize, at);
        });
        notices(at, MIB, || assert_eq!(remap(libc::MAP_FIXED) as usize, at));
        notices(at, MIB, || _ = syscall(libc::SYS_madvise, at, MIB, libc::MADV_DONTNEED));
        let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        notices(at, MIB, || _ = syscall(libc::SYS_mremap, other, MIB, MIB, fixed, at));
        let heap = (libc::sbrk(2 * MIB as isize) as usize).next_multiple_of(MIB);
        notices(heap, MIB, || {
            let top = libc::sbrk(0) as usize;
            [heap, top].into_iter().for_each(|to| _ = syscall(libc::SYS_brk, to));
        });
    });
}

#[test]
fn syscall_still_takes_six_arguments_and_sets_errno() {
    // SAFETY: the file and its mapping are the test's own.
    under(BOTH, || unsafe {
        stamp_and_register(&Cache::with_limits(ROOMY), map(0, MIB), MIB);
        let file = libc::syscall(libc::SYS_memfd_create, c"".as_ptr(), 0);
        assert_eq!(libc::syscall(libc::SYS_pwrite64, file, c"x".as_ptr(), 1_usize, MIB), 1);
        let (rights, sharing) = (libc::PROT_READ, libc::MAP_SHARED);
        let at = libc::syscall(libc::SYS_mmap, 0_usize, 1_usize, rights, sharing, file, MIB);
        assert_eq!(*(at as *const u8), b'x');
        assert_eq!(libc::syscall(libc::SYS_close, -1), -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EBADF));
    });
}

#[test]
fn guard_pages_are_noticed() {
    // SAFETY: every call is on a mapping that the test made.
    under(BOTH, || unsafe {
        use linux_raw_sys::general::{MADV_GUARD_INSTALL, MADV_GUARD_REMOVE};
        let (at, [install, remove]) =
            (map(0, MIB), [MADV_GUARD_INSTALL, MADV_GUARD_REMOVE].map(|it| it as i32));
        if libc::madvise(at as _, MIB, remove) != 0 {
            return eprintln!("skipped: this kernel has no guard pages");
        }
        let half = libc::iovec { iov_base: (at + MIB / 2) as _, iov_len: MIB / 2 };
        let process = libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0);
        let ways: [&dyn Fn() -> libc::c_long; 3] = [
            &|| libc::madvise(half.iov_base, half.iov_len, install).into(),
            &|| libc::syscall(libc::SYS_madvise, half.iov_base, half.iov_len, install),
            &|| libc::syscall(libc::SYS_process_madvise, process, &half, 1_usize, install, 0),
        ];
        for way in ways {
            notices(at, MIB, || assert!(way() >= 0 && libc::madvise(at as _, MIB, remove) == 0));
        }
    });
}

#[test]
fn a_segment_is_not_kept() {
    // SAFETY: the segment is the test's own.
    under(BOTH, || unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, MIB, 0o600);
        let at = libc::shmat(id, ptr::null(), 0);
        libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
        assert_uncached(at as usize);
    });
}

/// Puts a new segment in the place of some of the caller's pages.
fn attach_over(at: usize, len: usize) {
    // SAFETY: callers replace only their own mappings.
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
        assert_eq!(libc::shmat(id, at as _, libc::SHM_REMAP) as usize, at);
        libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
    }
}

#[test]
fn a_segment_that_is_attached_over_any_page_is_noticed() {
    under(BOTH, || {
        let page = rustix::param::page_size();
        for (offset, len) in [(0, MIB), (0, page), (5 * page, page), (MIB - page, page)] {
            let (cache, at) = (Cache::with_limits(ROOMY), map(0, MIB));
            stamp_and_register(&cache, at, MIB);
            attach_over(at + offset, len);
            stamp_and_register(&cache, at, MIB);
        }
    });
}

#[test]
fn what_follows_such_a_segment_does_not_pass_for_the_old_pages_once_it_is_watched() {
    // SAFETY: every call is on mappings that the test made.
    under(BOTH, || unsafe {
        for is_moved_there in [false, true] {
            let (cache, at, other) = (Cache::with_limits(ROOMY), map(0, MIB), map(0, MIB));
            [at, other].into_iter().for_each(|at| stamp_and_register(&cache, at, MIB));
            attach_over(at, MIB);
            if is_moved_there {
                let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                assert_eq!(libc::mremap(other as _, MIB, MIB, fixed, at) as usize, at);
            } else {
                let request = Request { rights: 2, ..host(map(at, MIB), MIB) };
                cache.get(&request, || Ok(0)).unwrap();
                assert!(is_cached(&cache, &request));
            }
            stamp_and_register(&cache, at, MIB);
        }
    });
}

#[test]
fn a_watched_mapping_that_grows_where_a_segment_was_does_not_pass_for_the_old_pages() {
    // SAFETY: every call is on mappings that the test made.
    under(BOTH, || unsafe {
        let (cache, below) = (Cache::with_limits(ROOMY), map(0, 2 * MIB));
        let at = below + MIB;
        [below, at].into_iter().for_each(|at| stamp_and_register(&cache, at, MIB));
        attach_over(at, MIB);
        assert_eq!(libc::shmdt(at as _), 0);
        assert_eq!(libc::mremap(below as _, MIB, 2 * MIB, 0) as usize, below);
        stamp_and_register(&cache, at, MIB);
    });
}

#[test]
fn memory_in_several_mappings_is_kept() {
    under(BOTH, || {
        let (at, page) = (map(0, MIB), rustix::param::page_size());
        // SAFETY: the page is the test's own, and is not written.
        assert_eq!(unsafe { libc::mprotect((at + 3 * page) as _, page, libc::PROT_READ) }, 0);
        notices(at, MIB, || _ = map(at, MIB));
    });
}

#[test]
fn a_hole_in_shared_memory_leaves_no_stale_registration() {
    // SAFETY: the file and its mappings are the test's own.
    under(BOTH, || unsafe {
        for sharing in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
            let (cache, file) = (Cache::with_limits(ROOMY), libc::memfd_create(c"".as_ptr(), 0));
            // Anonymous pages come first.
            let (at, rights) = (map(0, 2 * MIB), libc::PROT_READ | libc::PROT_WRITE);
            libc::mmap((at + MIB) as _, MIB, rights, sharing | libc::MAP_FIXED, file, 0);
            for _ in 0..2 {
                assert_eq!([0, MIB as i64].map(|len| libc::ftruncate(file, len)), [0, 0]);
                stamp_and_register(&cache, at + MIB, MIB);
                stamp_and_register(&cache, at, 2 * MIB);
            }
            assert_eq!(cache.statistics().uncached, 4);
        }
    });
}

#[test]
fn the_memory_of_a_library_is_not_kept_past_its_unloading() {
    // SAFETY: the library is glibc's own, and nothing of it is used.
    under(BOTH, || unsafe {
        let library = libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW);
        let at = libc::dlsym(library, c"inet_net_pton".as_ptr()) as usize;
        assert!(!library.is_null() && at != 0);
        let cache = Cache::with_limits(ROOMY);
        cache.get(&host(at, 8), || Ok(0)).unwrap();
        assert_eq!(libc::dlclose(library), 0);
        assert!(!is_cached(&cache, &host(at, 8)));
    });
}

#[test]
fn eight_threads_that_reuse_addresses_never_get_a_stale_registration() {
    under(BOTH, || {
        let cache = Cache::with_limits(ROOMY);
        let rounds = || {
            for _ in 0..500 {
                let at = map(0, 64 << 10);
                stamp_and_register(&cache, at, 64 << 10);
                is_cached(&cache, &host(at, 64 << 10));
                unmap(at, 64 << 10);
            }
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(rounds)));
        let counts = cache.statistics();
        assert_eq!((counts.misses, counts.invalidations, counts.entries), (4000, 4000, 0));
        assert!(counts.hits > 0, "{counts:?}");
    });
}

#[test]
fn a_hit_is_never_for_memory_that_another_thread_is_freeing() {
    const LEN: usize = 64 << 10;
    under(BOTH, || {
        let (cache, at) = (Cache::with_limits(ROOMY), map(0, 2 * LEN) + LEN / 2);
        let request = host(at, LEN);
        let (free, to_free) = std::sync::mpsc::channel();
        thread::spawn(move || to_free.iter().for_each(|()| unmap(at, LEN)));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        for round in 0..300 {
            assert_eq!(*cache.get(&request, || Ok(round)).unwrap(), round, "a stale registration");
            free.send(()).unwrap();
            // SAFETY: the call replaces nothing, and so succeeds as soon as the address is free.
            while unsafe { libc::mmap(at as _, LEN, libc::PROT_READ, flags, -1, 0) } as usize != at
            {
                thread::yield_now();
            }
        }
    });
}

#[test]
fn a_hit_among_ten_thousand_entries_makes_no_system_call_but_the_confirmation() {
    static HITS: AtomicU64 = AtomicU64::new(0);
    under(BOTH, || {
        let worker = thread::spawn(|| {
            let (cache, page) = (Cache::with_limits(ROOMY), rustix::param::page_size());
            let base = map(0, 10_000 * page);
            let requests: Vec<_> =
                (0..10_000).map(|index| host(base + index * page, page)).collect();
            requests.iter().for_each(|request| _ = cache.get(request, || Ok(0)));
            assert_eq!(cache.statistics().entries, 10_000);
            let confirms = env::var("FI_MR_CACHE_MONITOR").unwrap() == "userfaultfd";
            let allowed = [libc::SYS_exit, if confirms { libc::SYS_ioctl } else { libc::SYS_exit }];
            filter_calls(allowed, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
            HITS.store(
                requests.iter().filter(|each| is_cached(&cache, each)).count() as u64,
                SeqCst,
            );
            // SAFETY: the thread's stack and all that it owns are left as they are.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        while HITS.load(SeqCst) == 0 && !worker.is_finished() {
            thread::yield_now();
        }
        assert_eq!(HITS.load(SeqCst), 10_000);
    });
}

/// Gives this thread's system calls one verdict if they are listed, and another if not.
fn filter_calls(calls: [libc::c_long; 2], listed: u32, others: u32) {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 2, calls[0] as u32),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, calls[1] as u32),
        step(libc::BPF_RET, 0, others),
        step(libc::BPF_RET, 0, listed),
    ];
    let program = libc::sock_fprog { len: 5, filter: steps.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

fn has_monitor_thread() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm")).ok();
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks.flatten().filter_map(name).any(|name| name == b"weft-monitor\n")
}

/// Checks that a change is noticed, and says whether userfaultfd noticed it.
fn caches_by_userfaultfd() -> bool {
    let at = map(0, MIB);
    notices(at, MIB, || _ = map(at, MIB));
    has_monitor_thread()
}

#[test]
fn the_default_is_userfaultfd() {
    under(&[""], || assert!(caches_by_userfaultfd()));
}

#[test]
fn userfaultfd_works_beside_the_hooks_of_ucx() {
    const VM_UNMAPPED: i32 = 1 << 17;
    extern "C" fn ignore() {}
    // SAFETY: that is the function's type, and the mappings are the test's own.
    under(&[""], || unsafe {
        let library = libc::dlopen(c"libucs.so.0".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        if library.is_null() {
            return eprintln!("skipped: UCX is not installed");
        }
        let set_handler: unsafe extern "C" fn(i32, i32, extern "C" fn(), usize) -> i32 =
            std::mem::transmute(libc::dlsym(library, c"ucm_set_event_handler".as_ptr()));
        assert_eq!(set_handler(VM_UNMAPPED, 0, ignore, 0) as i8, 0);
        assert!(caches_by_userfaultfd());
        let (cache, at) = (Cache::with_limits(ROOMY), map(0, MIB));
        stamp_and_register(&cache, at, MIB);
        attach_over(at, MIB);
        assert_eq!(cache.statistics().invalidations, 1, "no hook saw the segment");
    });
}

#[test]
fn where_userfaultfd_is_forbidden_memhooks_serves_unless_it_was_named() {
    under(&["", "userfaultfd", "memhooks"], || {
        let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
        filter_calls([libc::SYS_userfaultfd; 2], refusal, libc::SECCOMP_RET_ALLOW);
        if env::var("FI_MR_CACHE_MONITOR").unwrap() != "userfaultfd" {
            return assert!(!caches_by_userfaultfd());
        }
        let (cache, at) = (Cache::with_limits(ROOMY), map(0, MIB));
        stamp_and_register(&cache, at, MIB);
        // SAFETY: the mapping is the test's own.
        unsafe { libc::syscall(libc::SYS_madvise, at, MIB, libc::MADV_DONTNEED) };
        stamp_and_register(&cache, at, MIB);
    });
}

#[test]
fn a_kernel_is_judged_by_what_it_does_and_not_by_its_release() {
    under(&[""], || {
        const UNAME26: libc::c_ulong = 0x2_0000;
        // SAFETY: it only has `uname` report Linux 2.6.
        assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
        assert!(caches_by_userfaultfd());
    });
}

/// Maps huge pages without reserving them, which needs no pool as long as they are not touched.
fn map_huge(at: usize, len: usize) -> Option<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_NORESERVE;
    let flags = flags | libc::MAP_HUGE_2MB | if at == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: callers replace only their own mappings.
    let mapped =
        unsafe { libc::mmap(at as _, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    (mapped != libc::MAP_FAILED).then_some(mapped as usize)
}

fn has_huge_pages() -> bool {
    let has_some = map_huge(0, 2 * MIB).is_some();
    if !has_some {
        say("skipped: this kernel maps no huge pages");
    }
    has_some
}

#[test]
fn part_of_a_huge_page_is_kept_until_the_page_goes() {
    if !has_huge_pages() {
        return;
    }
    under(BOTH, || {
        let (cache, at) = (Cache::with_limits(ROOMY), map_huge(0, 8 * MIB).unwrap());
        let whole = Request { rights: 2, ..host(at + 2 * MIB, 6 * MIB) };
        cache.get(&whole, || Ok(0)).unwrap();
        assert!(is_cached(&cache, &whole));
        let [within, across] = [host(at + 5000, 300), host(at + 3 * MIB + 8, 2 * MIB)];
        let cached = || [&within, &across].map(|request| is_cached(&cache, request));
        [&within, &across].into_iter().for_each(|request| _ = cache.get(request, || Ok(0)));
        assert_eq!(cached(), [true, true]);
        unmap(at + 4 * MIB, 2 * MIB);
        assert_eq!(cached(), [true, false]);
        map_huge(at, 1).unwrap();
        assert_eq!(cached(), [false, false]);
    });
}

#[test]
fn a_segment_of_huge_pages_is_not_kept_past_its_detaching() {
    if !has_huge_pages() {
        return;
    }
    // SAFETY: the segment is the test's own.
    under(BOTH, || unsafe {
        let flags = 0o600 | libc::SHM_HUGETLB | libc::SHM_NORESERVE;
        let id = libc::shmget(libc::IPC_PRIVATE, 4 * MIB, flags);
        if id < 0 {
            return eprintln!("skipped: this user may have no segment of huge pages");
        }
        let at = libc::shmat(id, ptr::null(), 0) as usize;
        libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
        let (cache, requests) = (Cache::with_limits(ROOMY), [host(at + 8, 8), host(at, 4 * MIB)]);
        requests.iter().for_each(|request| _ = cache.get(request, || Ok(0)));
        assert_eq!(libc::shmdt(at as _), 0);
        assert!(!requests.iter().any(|request| is_cached(&cache, request)));
    });
}

#[test]
fn evicted_entries_leave_no_split_mappings() {
    under(&["userfaultfd"], || {
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let cache = Cache::with_limits(Limits { count: 4, ..ROOMY });
        let (base, before) = (map(0, 256 * MIB), mappings());
        (0..1000).for_each(|index| stamp_and_register(&cache, base + index * (256 << 10), 100));
        assert_eq!(cache.statistics().evictions, 996);
        assert!(mappings() < before + 30);
    });
}

fn assert_uncached(at: usize) {
    let cache = Cache::with_limits(ROOMY);
    (0..2).for_each(|stamp| assert_eq!(*cache.get(&host(at, 8), || Ok(stamp)).unwrap(), stamp));
    assert_eq!((cache.statistics().uncached, cache.statistics().entries), (2, 0));
}

#[test]
fn memory_that_cannot_be_watched_is_not_kept() {
    let file = std::fs::File::open("/bin/sh").unwrap();
    under(&["userfaultfd", "memhooks", "disabled"], || {
        match env::var("FI_MR_CACHE_MONITOR").unwrap().as_str() {
            "disabled" => assert_uncached(map(0, MIB)),
            // SAFETY: a new mapping.
            _ => assert_uncached(unsafe {
                libc::mmap(
                    ptr::null_mut(),
                    8,
                    libc::PROT_READ,
                    libc::MAP_SHARED,
                    file.as_raw_fd(),
                    0,
                ) as usize
            }),
        }
    });
}

#[test]
fn a_forked_child_unmaps_freely_and_disturbs_nothing() {
    // SAFETY: the child touches only its own copy of the test's mapping, and never returns.
    under(BOTH, || unsafe {
        let (cache, at) = (Cache::with_limits(ROOMY), map(0, MIB));
        stamp_and_register(&cache, at, MIB);
        let child = libc::fork();
        if child == 0 {
            unmap(at, MIB);
            let is_stale = is_cached(&cache, &host(at, MIB));
            drop(cache);
            libc::_exit(7 + i32::from(is_stale));
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(libc::WEXITSTATUS(status), 7);
        assert!(is_cached(&cache, &host(at, MIB)));
        unmap(at, MIB);
        assert_eq!(cache.statistics().invalidations, 1);
    });
}

#[derive(Default)]
struct Lent {
    watches: AtomicIsize,
    unsure: AtomicBool,
}

impl Monitor for Lent {
    fn watch(&self, _pages: Range<usize>) -> Result<()> {
        self.watches.fetch_add(1, SeqCst);
        Ok(())
    }

    fn unwatch(&self, _pages: Range<usize>) {
        self.watches.fetch_sub(1, SeqCst);
    }

    fn vouches_for(&self, _range: Range<usize>) -> bool {
        !self.unsure.load(SeqCst)
    }
}

#[test]
fn an_imported_monitor_is_in_charge_until_it_is_withdrawn() {
    under(&["userfaultfd"], || {
        let lent = Arc::new(Lent::default());
        let imported = import(lent.clone()).unwrap();
        assert_eq!(import(lent.clone()).err().map(|error| error.errno()), Some(Errno::EBUSY));
        let at = map(0, MIB);
        notices(at, MIB, || invalidate(at + MIB - 1, 1));
        notices(at, MIB, || lent.unsure.store(true, SeqCst));
        lent.unsure.store(false, SeqCst);
        // More reports than the queue holds, none of them for this memory.
        notices(at, MIB, || (0..10_000).for_each(|_| invalidate(0, 1)));
        notices(at, MIB, || {
            assert_eq!(lent.watches.load(SeqCst), 1);
            drop(imported);
        });
        assert_eq!((lent.watches.load(SeqCst), Arc::strong_count(&lent)), (0, 1));
    });
}
