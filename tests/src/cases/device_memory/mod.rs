//! What only device memory has. With `--memory`, every other case uses it too.

mod ipc;
mod pools;
mod vendors;

use std::ffi::{CStr, c_char, c_long};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use weft_hmem::{DeviceBuffer, Placement};

use crate::harness::buffer::REMOTE;
use crate::harness::options::Options;
use crate::harness::prelude::*;

pub fn cases(options: &Options) -> Vec<Case> {
    if options.memory.iter().any(|kind| kind == "host") {
        let hosts_alone = options.memory.iter().all(|kind| kind == "host");
        return hosts_alone.then(|| case!(no_runtime_is_loaded_unasked, Rdm)).into_iter().collect();
    }
    let mut cases = vec![
        case!(buffers_need_no_descriptor, Reliable),
        case!(host_and_device_segments_mix, Reliable),
        case!(a_second_device, Rdm),
        case!(managed_memory, Rdm),
        case!(a_pointer_of_the_wrong_kind_is_named, Rdm),
        case!(a_region_may_be_rounded_out_to_whole_pages, Rdm),
        case!(endpoint_options, Rdm),
        case!(the_applications_copies_are_used, Rdm),
        case!(a_failed_copy_fails_its_operation, Rdm),
        case!(short_copies_follow_a_reused_address, Rdm, only: Some("shm")),
        case!(a_dmabuf_shows_the_buffer, Rdm, only: Some("shm")),
    ];
    cases.extend(ipc::cases().into_iter().chain(pools::cases()).chain(vendors::cases()));
    if options.words.iter().any(|word| word.contains("bandwidth")) {
        cases.push(case!(bandwidth, Rdm));
    }
    cases
}

const LIBRARIES: [(MemoryKind, &CStr); 3] = [
    (MemoryKind::CUDA, c"libcuda.so.1"),
    (MemoryKind::ROCR, c"libhsa-runtime64.so.1"),
    (MemoryKind::ZE, c"libze_loader.so.1"),
];
const SIZES: [usize; 4] = [8, 5000, 100 * KIB, 3 * MIB + 5];

/// A function of a vendor's library, if that is loaded.
fn function<F: Copy>(kind: MemoryKind, name: &CStr) -> Option<F> {
    let file = LIBRARIES.iter().find(|entry| entry.0 == kind)?.1;
    // SAFETY: each caller gives the function's own type.
    unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let symbol = if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) };
        (!symbol.is_null()).then(|| std::mem::transmute_copy(&symbol))
    }
}

/// One of a stand-in's counts. A real driver keeps none, and there the data alone is checked.
fn counted(node: &Node, name: &CStr) -> Option<c_long> {
    let count: extern "C" fn(*const c_char) -> c_long =
        function(node.memory.kind(), c"stand_in_count")?;
    Some(count(name.as_ptr()))
}

#[track_caller]
fn assert_count(node: &Node, name: &CStr, expected: c_long) {
    assert_eq!(counted(node, name).unwrap_or(expected), expected, "{name:?}");
}

/// Puts a stand-in in a condition that a test cannot bring about on a real driver.
fn set(job: &Job, name: &CStr, value: c_long) {
    let kind = job.memory().kind();
    weft_hmem::supports(kind).unwrap();
    let set = function::<extern "C" fn(*const c_char, c_long) -> c_long>(kind, c"stand_in_set");
    set.unwrap_or_else(|| job.skip("the case needs a stand-in"))(name.as_ptr(), value);
}

/// Waits, without calling the library, until a stand-in's count is this.
#[track_caller]
fn await_count(node: &Node, name: &CStr, expected: c_long) {
    let has_come = || counted(node, name).is_none_or(|count| count == expected).then_some(());
    node.job.until(format_args!("count of {expected} for {name:?}"), has_come);
}

fn needs(job: &Job, kind: MemoryKind) {
    if job.memory().kind() != kind {
        job.skip(format_args!("the case is about {kind}"));
    }
}

/// Passes a new payload from rank 0 to rank 1, and gives its buffer.
fn pass_new(node: &Node, seed: usize, len: usize) -> Buffer {
    let buffer = for_passing(node, seed, len);
    pass(node, vec![buffer.all()]);
    buffer.holds(seed);
    buffer
}

fn undescribed(caps: Caps) -> Wish {
    Wish::new(caps).with(|wish| wish.hints.domain.mr_mode -= MrMode::HMEM)
}

fn bare(segment: Segment) -> Span {
    Span(segment, Descriptor(0))
}

/// Sends from rank 0 to rank 1.
fn pass(node: &Node, local: Vec<Span>) {
    node.done(if node.job.rank == 0 { node.to(1).send(local) } else { node.any().recv(local) });
}

/// The message that opens a link is always streamed.
fn linked<'a>(job: &'a Job, wish: impl Into<Wish>) -> Node<'a> {
    let node = job.open(wish);
    pass(&node, Vec::new());
    node
}

/// A buffer that holds the payload on rank 0, and must get it on rank 1.
fn for_passing(node: &Node, seed: usize, len: usize) -> Buffer {
    if node.job.rank == 0 { node.payload(seed, len) } else { node.buffer(len) }
}

fn no_runtime_is_loaded_unasked(job: &Job) {
    let node = job.open(Caps::MSG | Caps::RMA);
    let window = node.window(for_passing(&node, 1, MIB));
    pass(&node, vec![window.buffer.all()]);
    node.endpoint.set_option(EndpointOption::CUDA_API_PERMITTED, 0).ok();
    let loaded = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        ["libcuda", "libhsa-runtime", "libze_loader", "libgdrapi"]
            .iter()
            .any(|it| maps.contains(it))
    };
    assert!(!loaded());
    if job.target.complete && std::env::var_os("FI_PROVIDER_PATH").is_none() {
        let mut hints = node.info.clone();
        (hints.caps, hints.src_addr) = (hints.caps | Caps::HMEM, None);
        let answer =
            weft::raw::registry().explain(&Query { hints: Some(&hints), ..Query::default() });
        let Answer { offers, refusals, .. } = answer.unwrap();
        let named =
            |refusal: &Refusal| refusal.offered.contains("no device runtime works (FI_HMEM_CUDA: ");
        assert!(
            if offers.is_empty() { refusals.iter().any(named) } else { loaded() },
            "{refusals:?}"
        );
    }
}

fn buffers_need_no_descriptor(job: &Job) {
    let node = job.open(undescribed(Caps::MSG));
    for (seed, len) in SIZES.into_iter().enumerate() {
        let buffer = for_passing(&node, seed, len);
        pass(&node, vec![bare(buffer.all().0)]);
        buffer.holds(seed);
    }
    let buffer = for_passing(&node, 9, 40);
    if job.rank == 0 {
        let Segment { base, len } = buffer.all().0;
        // SAFETY: as C's `fi_inject` does; the provider must not read it with the processor.
        node.to(1).inject(unsafe { std::slice::from_raw_parts(base, len) });
    } else {
        node.done(node.any().recv(bare(buffer.all().0)));
        buffer.holds(9);
    }
}

fn host_and_device_segments_mix(job: &Job) {
    let node = job.open(Caps::MSG);
    for (seed, len) in SIZES.into_iter().enumerate() {
        let [mut head, mut tail] =
            [[7u8; 24], [9; 24]].map(|bytes| if job.rank == 0 { bytes } else { [0; 24] });
        let body = for_passing(&node, seed, len);
        pass(
            &node,
            vec![bare(head.as_mut_slice().into()), body.all(), bare(tail.as_mut_slice().into())],
        );
        assert_eq!((head, tail), ([7; 24], [9; 24]));
        body.holds(seed);
    }
}

fn a_second_device(job: &Job) {
    let node = linked(job, undescribed(Caps::MSG));
    let second = Placement { kind: node.memory.kind(), device: 1 };
    let mut buffer = DeviceBuffer::new(second, MIB).unwrap_or_else(|error| job.skip(error));
    let payload: Vec<u8> = (0..MIB).map(|at| (at % 251) as u8).collect();
    buffer.write(0, &if job.rank == 0 { payload.clone() } else { vec![0; MIB] }).unwrap();
    pass(&node, vec![bare(buffer.segment())]);
    assert!(buffer.to_vec().unwrap() == payload);
    let first = node.buffer(8);
    let error =
        node.to(job.other()).try_send(vec![first.all(), bare(buffer.segment())]).unwrap_err();
    assert!(error.to_string().contains("two devices"), "{error}");
}

fn managed_memory(job: &Job) {
    let node = linked(job, undescribed(Caps::MSG));
    if node.memory.kind() != MemoryKind::CUDA {
        job.skip("the case allocates with CUDA");
    }
    let allocate: extern "C" fn(&mut *mut u8, usize, u32) -> u32 = cuda(c"cuMemAllocManaged");
    let mut base = std::ptr::null_mut();
    enter_cuda_context();
    assert_eq!(allocate(&mut base, MIB, 1), 0);
    // SAFETY: the host reaches managed memory.
    unsafe { base.write_bytes(if job.rank == 0 { 5 } else { 0 }, MIB) };
    let segments = [Segment { base, len: MIB }];
    pass(&node, vec![bare(segments[0])]);
    // SAFETY: as above.
    assert!(unsafe { std::slice::from_raw_parts(base, MIB) } == vec![5; MIB]);
    assert_count(&node, c"imports", 0);
    let (get_flags, mut flags) = (cuda::<extern "C" fn(&mut u32) -> u32>(c"cuCtxGetFlags"), 0);
    assert!(get_flags(&mut flags) == 0 && flags & 0x80 != 0, "CU_CTX_SYNC_MEMOPS is not set");
    let request = node.request(&segments, REMOTE).with_flags(MrFlags::HMEM_DEVICE_ONLY);
    assert!(refused(&node, &request).contains("managed memory"));
}

fn cuda<F: Copy>(name: &CStr) -> F {
    function(MemoryKind::CUDA, name).unwrap()
}

fn enter_cuda_context() {
    let retain: extern "C" fn(&mut usize, i32) -> u32 = cuda(c"cuDevicePrimaryCtxRetain");
    let push: extern "C" fn(usize) -> u32 = cuda(c"cuCtxPushCurrent_v2");
    let mut context = 0;
    assert_eq!((retain(&mut context, 0), push(context)), (0, 0));
}

#[track_caller]
fn refused(node: &Node, request: &Registration<'_>) -> String {
    // SAFETY: there will be no region.
    unsafe { node.domain.clone().register(request) }.err().expect("a refusal").to_string()
}

fn a_pointer_of_the_wrong_kind_is_named(job: &Job) {
    let node = job.open(Caps::MSG | Caps::RMA);
    let (buffer, mut host, kind) = (node.buffer(100), [0u8; 8], node.memory.kind());
    let (on_device, on_host) = ([buffer.all().0], [host.as_mut_slice().into()]);
    let too_long = [Segment { len: 1 << 40, ..on_device[0] }];
    let request = |segments, kind| node.request(segments, REMOTE).on_device(kind, 0);
    for (request, cause) in [
        (request(&on_host, kind), format!("is not {kind} memory, but FI_HMEM_SYSTEM")),
        (request(&on_device, MemoryKind::SYSTEM), format!("is {kind} memory")),
        (request(&too_long, kind), "run past the end".into()),
        (request(&on_device, MemoryKind::NEURON), "FI_HMEM_NEURON".into()),
    ] {
        let error = refused(&node, &request);
        assert!(error.contains(&cause), "{error}");
    }
    node.register(&request(&on_device, kind).with_flags(MrFlags::HMEM_DEVICE_ONLY));
    node.register(&request(&on_host, kind).with_flags(MrFlags::HMEM_HOST_ALLOC));
}

fn a_region_may_be_rounded_out_to_whole_pages(job: &Job) {
    let node = job.open(Caps::MSG | Caps::RMA);
    let (buffer, page) = (node.payload(1, 100_001), rustix::param::page_size());
    let (Segment { base, len }, skew) = (buffer.all().0, buffer.address() % page);
    let pages = Segment { base: base.wrapping_sub(skew), len: (skew + len).next_multiple_of(page) };
    let (region, back) = (node.register(&node.request(&[pages], REMOTE)), node.buffer(len));
    let remote = node.share(bare(pages), &region)[job.other()].at(skew, len);
    node.done(node.to(job.other()).read(&back, &[remote]));
    back.holds(1);
    node.barrier();
}

fn endpoint_options(job: &Job) {
    let node = job.open(Caps::MSG);
    let (p2p, cuda) = (EndpointOption::FI_HMEM_P2P, EndpointOption::CUDA_API_PERMITTED);
    let set =
        |option, value| node.endpoint.set_option(option, value).map_err(|error| error.errno());
    assert_eq!(
        [0, 1, 2, 3, 4].map(|value| set(p2p, value).err()),
        [None, Some(Errno::EOPNOTSUPP), None, None, Some(Errno::EINVAL)]
    );
    assert_eq!(node.endpoint.option(p2p), Ok(3));
    let is_described = node.info.domain.mr_mode.contains(MrMode::HMEM);
    let expected = match weft_hmem::supports(MemoryKind::CUDA) {
        Ok(()) if ["efa", "verbs;ofi_rxm"].contains(&job.target.provider) && is_described => {
            [Ok(()); 2]
        }
        Ok(()) => [Err(Errno::EOPNOTSUPP), Ok(())],
        Err(_) => [Err(Errno::EINVAL); 2],
    };
    assert_eq!([0, 1].map(|value| set(cuda, value)), expected);
}

#[derive(Default)]
struct Copies {
    bytes: AtomicUsize,
    failing: AtomicBool,
}

impl Copies {
    fn note(&self, kind: MemoryKind, device: u64, len: usize) -> Result<Placement> {
        self.bytes.fetch_add(len, Relaxed);
        let failure = || Errno::EPERM.because("the application's copy refuses");
        if self.failing.load(Relaxed) { Err(failure()) } else { Ok(Placement { kind, device }) }
    }
}

impl DeviceCopy for Copies {
    unsafe fn copy_from(
        &self,
        to: &mut [u8],
        kind: MemoryKind,
        device: u64,
        from: Segment,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { weft_hmem::read(self.note(kind, device, to.len())?, from.base, to) }
    }

    unsafe fn copy_to(
        &self,
        kind: MemoryKind,
        device: u64,
        to: Segment,
        from: &[u8],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { weft_hmem::write(self.note(kind, device, from.len())?, to.base, from) }
    }
}

fn overridden(node: &Node) -> Arc<Copies> {
    let copies = Arc::new(Copies::default());
    node.domain.override_device_copy(copies.clone()).unwrap();
    copies
}

fn the_applications_copies_are_used(job: &Job) {
    let node = linked(job, Caps::MSG);
    let copies = overridden(&node);
    for (seed, len) in SIZES.into_iter().enumerate() {
        let buffer = for_passing(&node, seed, len);
        pass(&node, vec![buffer.all()]);
        buffer.holds(seed);
        assert_eq!(copies.bytes.swap(0, Relaxed), len);
    }
}

fn a_failed_copy_fails_its_operation(job: &Job) {
    let mut node = job.open(Caps::MSG | Caps::RMA);
    let (copies, window) = (overridden(&node), node.window(node.payload(1, MIB)));
    let (short, long) = (window.buffer.part(0..8), window.buffer.all());
    copies.failing.store(job.rank == 1, Relaxed);
    node.barrier();
    if job.rank == 0 {
        node.all_done([node.to(1).send(short), node.to(1).send(long)]);
        let write =
            node.to(1).flags(Flags::DELIVERY_COMPLETE).write(long, &[window.of[1].at(0, MIB)]);
        assert_eq!(node.failed(write).error.errno(), Errno::EIO);
        node.barrier();
        node.failed(node.any().recv(long));
    } else {
        for span in [short, long] {
            assert_eq!(node.failed(node.any().recv(span)).error.errno(), Errno::EPERM);
        }
        assert_eq!(refusal(node.to(0).try_send(short)), Errno::EPERM);
        node.barrier();
        assert_eq!(node.failed(node.to(0).send(long)).error.errno(), Errno::EPERM);
    }
    node.end_with_losses();
}

fn short_copies_follow_a_reused_address(job: &Job) {
    let node = job.open(Caps::MSG);
    for seed in 0..5 {
        let buffer = for_passing(&node, seed, 64);
        pass(&node, vec![buffer.all()]);
        buffer.holds(seed);
    }
    if node.memory.kind() == MemoryKind::CUDA {
        assert_count(&node, c"pins", 1);
        assert_count(&node, c"staged_copies", 0);
    }
}

fn a_dmabuf_shows_the_buffer(job: &Job) {
    let node = job.open(Caps::MSG | Caps::RMA);
    let buffer = node.payload(1, MIB);
    let segments = [buffer.part(100..5100).0];
    let (dmabuf, file) =
        weft_hmem::dmabuf(node.memory.kind(), segments[0]).unwrap_or_else(|error| job.skip(error));
    // A real one can only be given to a device.
    if counted(&node, c"imports").is_some() {
        let mut bytes = vec![0; 5000];
        File::from(file.try_clone().unwrap()).read_exact_at(&mut bytes, dmabuf.offset).unwrap();
        assert!(bytes == buffer.read(100..5100));
    }
    let mut request = node.request(&segments, REMOTE).with_flags(MrFlags::DMABUF);
    request.dmabuf = Some(dmabuf);
    // With a null `base_addr`, the segment starts at the offset.
    let unmapped = [weft_api::Segment { base: 4096 as *mut u8, len: 8 }];
    let mut blind = node.request(&unmapped, REMOTE).with_flags(MrFlags::DMABUF);
    blind.dmabuf = Some(weft_api::DmaBuf { offset: 4096, ..dmabuf });
    // SAFETY: no peer learns of the region.
    let refusal = unsafe { node.domain.clone().register(&blind) }.err().unwrap();
    assert!(refusal.to_string().contains("base_addr"), "{refusal}");
    let (region, back) = (node.register(&request), node.buffer(5000));
    let remote = node.share(bare(segments[0]), &region)[job.other()].at(0, 5000);
    node.done(node.to(job.other()).read(&back, &[remote]));
    assert!(back.bytes() == buffer.read(100..5100));
    node.barrier();
}

/// A benchmark, which runs only by name: 16 MiB messages beside the driver's own copy.
fn bandwidth(job: &Job) {
    const LEN: usize = 16 * MIB;
    let node = job.open(Caps::MSG);
    if node.memory.kind() != MemoryKind::CUDA {
        job.skip("the bare copy is CUDA's");
    }
    let rounds = if counted(&node, c"imports").is_some() { 2 } else { 200 };
    let (buffer, other) = (for_passing(&node, 1, LEN), node.buffer(LEN));
    let speed = |window: &dyn Fn()| {
        window();
        let start = Instant::now();
        (0..rounds).for_each(|_| window());
        (rounds * 8 * LEN) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let post = || if job.rank == 0 { node.to(1).send(&buffer) } else { node.any().recv(&buffer) };
    let ours = speed(&|| node.all_done([(); 8].map(|()| post())));
    buffer.holds(1);
    if job.rank == 1 {
        let copy: extern "C" fn(usize, usize, usize) -> u32 = cuda(c"cuMemcpy");
        let synchronize: extern "C" fn() -> u32 = cuda(c"cuCtxSynchronize");
        enter_cuda_context();
        let bare = speed(&|| {
            (0..8).for_each(|_| assert_eq!(copy(other.address(), buffer.address(), LEN), 0));
            assert_eq!(synchronize(), 0);
        });
        other.holds(1);
        println!("16 MiB: {ours:.1} GB/s, bare cuMemcpy {bare:.1} GB/s, ratio {:.2}", ours / bare);
    }
}
