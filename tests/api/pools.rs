//! Pools, their slices, leases of those, and bytes that are shared.

use std::sync::Arc;

use bytes::Bytes;
use weft::{Buffer, Caps, Errno, Peer, Placement, Pool, Rights};

use crate::allocator::WATCHED;
use crate::{PROVIDERS, done, outcome, query, sides};

/// A figure of the mapping that has an address, in KiB.
fn mapping(address: *const u8, figure: &str) -> usize {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let has_address = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some((start?..end?).contains(&address.addr()))
    };
    let mut lines = maps.lines().skip_while(|line| has_address(line) != Some(true));
    let value = lines.find_map(|line| line.strip_prefix(figure)).unwrap();
    value.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
}

#[test]
fn slices_never_overlap_and_all_come_back() {
    const SIZE: usize = 1 << 20;
    let domain = query("shm", Caps::RMA).open_domain().unwrap();
    let (pool, mut random) = (Pool::new(&domain, SIZE).unwrap(), fastrand::Rng::with_seed(1));
    let (base, mut held) = (pool.take(SIZE).unwrap().as_ptr().addr(), Vec::<Buffer>::new());
    let offsets = |it: &Buffer| it.as_ptr().addr() - base..it.as_ptr().addr() - base + it.len();
    for _ in 0..5000 {
        let len = random.choice([1, 24, 4096, 12_288, 65_536, 100_001]).unwrap();
        let at = random.usize(..SIZE - len);
        let is_free = held.iter().map(offsets).all(|it| it.end <= at || at + len <= it.start);
        match random.u8(..4) {
            0 => match pool.take_at(at..at + len) {
                Ok(slice) => {
                    assert!(is_free && offsets(&slice).start == at);
                    held.push(slice);
                }
                Err(error) => assert_eq!((error.errno(), is_free), (Errno::EBUSY, false)),
            },
            1 => match pool.take(len) {
                Ok(slice) => {
                    let new = offsets(&slice);
                    assert!(
                        new.end <= SIZE && new.start % (1 << (len | 4096).trailing_zeros()) == 0
                    );
                    assert!(
                        held.iter()
                            .map(offsets)
                            .all(|it| it.end <= new.start || new.end <= it.start)
                    );
                    held.push(slice);
                }
                Err(error) => assert_eq!(error.errno(), Errno::ENOSPC),
            },
            2 if !held.is_empty() => drop(held.swap_remove(random.usize(..held.len()))),
            _ => assert_eq!(pool.available(), SIZE - held.iter().map(Buffer::len).sum::<usize>()),
        }
    }
    held.clear();
    assert_eq!(pool.take(SIZE).unwrap().len(), SIZE);
    assert_eq!(pool.take_at(1..SIZE + 1).unwrap_err().errno(), Errno::EINVAL);
    assert_eq!(Pool::new(&domain, 0).unwrap_err().errno(), Errno::EINVAL);
    assert_eq!(Pool::new(&domain, usize::MAX / 4).unwrap_err().errno(), Errno::ENOMEM);
}

#[test]
fn a_pool_costs_no_memory_until_it_is_used() {
    let domain = query("tcp", Caps::RMA).open_domain().unwrap();
    let whole = Pool::new(&domain, 1 << 30).unwrap().take(1 << 30).unwrap();
    // The kernel may have joined it with its neighbours.
    assert!(mapping(whole.as_ptr(), "Rss:") < 256 << 10);
    assert_eq!(whole[1 << 29], 0);
}

#[test]
fn huge_pages_are_had_on_request() {
    let domain = query("tcp", Caps::RMA).open_domain().unwrap();
    let slice = Pool::with_huge_pages(&domain, 3 << 20).unwrap().take(3 << 20).unwrap();
    assert_eq!(slice.as_ptr().addr() % (2 << 20), 0);
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap();
    let is_reserved = mapping(slice.as_ptr(), "KernelPageSize:") == 2048;
    let may_have_them = !setting.contains("[never]") && rustix::param::page_size() == 4096;
    assert!(is_reserved || !may_have_them || mapping(slice.as_ptr(), "THPeligible:") == 1);
}

#[test]
fn the_programs_memory_is_used_where_it_is_and_freed_after_all_that_reaches_it() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let memory = vec![5; 4096];
        let address = memory.as_ptr();
        WATCHED.set(address.addr());
        let slice = Pool::from_owner(&a.domain, memory).unwrap().take_at(96..196).unwrap();
        assert_eq!(slice.as_ptr(), address.wrapping_add(96));
        let slice = done((*a.endpoint).send(a.other, slice));
        // To another domain it is a plain buffer.
        let slice = done((*b.endpoint).recv(Peer::ANY, slice)).buffer;
        std::mem::forget((*a.endpoint).recv(Peer::ANY, slice));
        drop(b);
        assert_ne!(WATCHED.get(), 0);
        drop(a);
        assert_eq!(WATCHED.get(), 0, "{provider}");
    }
}

#[test]
fn device_memory_needs_a_domain_for_it() {
    let domain = query("shm", Caps::RMA).open_domain().unwrap();
    let placement = Placement { kind: weft::MemoryKind::CUDA, device: 0 };
    // SAFETY: it is refused before anything reaches the address.
    let refusal =
        unsafe { Pool::from_raw_parts(&domain, std::ptr::dangling_mut(), 8, placement, ()) };
    assert!(refusal.unwrap_err().to_string().contains("FI_HMEM"));
}

#[test]
fn a_lease_opens_just_its_slices_for_just_its_time() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let pool = Pool::new(&b.domain, 400).unwrap();
        let [first, second, between, last] = [(); 4].map(|()| pool.take(100).unwrap());
        let address = last.as_ptr();
        let lease =
            b.domain.lease([first, second, Buffer::default(), last], Rights::ReadWrite).unwrap();
        let keys = lease.keys().to_vec();
        assert!(keys.iter().map(|key| key.size()).eq([100, 100, 0, 100]));
        let write = |key, bytes: &[u8]| outcome((*a.endpoint).write(a.other, key, bytes));
        [0, 1, 3].into_iter().for_each(|at| _ = write(keys[at], &[at as u8 + 1; 100]).unwrap());

        let longer = keys[1].to_string().replace("+100", "+200").parse().unwrap();
        assert_eq!(write(longer, &[9; 200]).unwrap_err().errno(), Errno::EACCES, "{provider}");
        let slices = lease.end();
        assert_eq!(write(keys[0], &[9]).unwrap_err().errno(), Errno::EKEYREJECTED, "{provider}");
        assert_eq!(
            [&slices[0][..], &slices[1], &between, &slices[3]],
            [[1; 100], [2; 100], [0; 100], [4; 100]]
        );
        assert_eq!(slices[3].as_ptr(), address);
    }
}

#[test]
fn a_lease_that_is_refused_gives_its_buffers_back() {
    let domain = query("shm", Caps::MSG).open_domain().unwrap();
    let error = domain.lease(["one".into(), "two".into()], Rights::Read).unwrap_err();
    assert!(error.to_string().contains("Caps::RMA"), "{error}");
    assert!(error.into_buffers().iter().map(|it| &it[..]).eq([b"one", b"two"]));
}

#[test]
fn shared_bytes_go_to_many_peers_without_a_copy() {
    const LEN: usize = 1 << 20;
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let targets = [b.endpoint, b.domain.endpoint().unwrap()];
        let peers = targets.each_ref().map(|it| a.endpoint.insert(&it.address().unwrap()).unwrap());
        let (bytes, arc) = (Bytes::from(vec![1; LEN]), Arc::<[u8]>::from(vec![2; LEN]));
        let mut slice = Pool::from_owner(&a.domain, vec![3; LEN]).unwrap().take(LEN).unwrap();
        let sources: [(_, _, &mut dyn FnMut() -> Buffer); 3] = [
            (1, bytes.as_ptr(), &mut || bytes.clone().into()),
            (2, arc.as_ptr(), &mut || arc.clone().into()),
            (3, slice.as_ptr(), &mut || slice.share()),
        ];
        for (byte, address, another) in sources {
            let sends = peers.map(|peer| a.endpoint.send(peer, another()));
            for (target, send) in targets.iter().zip(sends) {
                let receive = target.recv(Peer::ANY, Buffer::zeroed(LEN));
                while !(receive.is_done() & send.is_done()) {}
                assert!(*receive.wait().unwrap().buffer == vec![byte; LEN], "{provider}");
                assert_eq!(send.wait().unwrap().as_ptr(), address);
            }
        }
    }
    let boxed: Box<[u8]> = Box::new([4; 8]);
    assert_eq!(boxed.as_ptr(), Buffer::from(boxed).as_ptr());
}

#[test]
fn shared_bytes_never_change() {
    let [a, b] = sides("shm");
    let (constant, mut first) = (Bytes::from_static(b"constant"), Buffer::from("original"));
    let (address, [mut second, third]) = (first.as_ptr(), [first.share(), first.share()]);
    second[0] = b'O';
    for buffer in [constant.clone().into(), third] {
        a.endpoint.inject(a.other, b"received").unwrap();
        assert_eq!(&*done((*b.endpoint).recv(Peer::ANY, buffer)).buffer, b"received");
    }
    let lease = b.domain.lease([first.share()], Rights::Write).unwrap();
    done((*a.endpoint).write(a.other, lease.keys()[0], "written!"));
    assert_eq!(
        [&constant[..], &first, &second, &lease.end()[0]],
        [b"constant", b"original", b"Original", b"written!"]
    );
    first.fill(0);
    assert_eq!(first.as_ptr(), address, "the last one is written to in place");
}

#[test]
fn the_owner_of_bytes_may_use_the_endpoint_as_it_is_dropped() {
    struct Owner(weft::Handle, Peer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            b"sent"
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.inject(self.1, b"dropped").unwrap();
        }
    }
    let [a, b] = sides("shm");
    let send = a.endpoint.send(a.other, Bytes::from_owner(Owner(a.endpoint.clone(), a.other)));
    assert!(send.ends_within(crate::PATIENCE));
    drop(send);
    let words =
        [(); 2].map(|()| done((*b.endpoint).recv(Peer::ANY, Buffer::zeroed(8))).buffer.into_vec());
    assert_eq!(words, [&b"sent"[..], b"dropped"]);
}
