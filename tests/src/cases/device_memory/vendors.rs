//! What one vendor's runtime demands of those who call it.

use super::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(cuda_memory_in_a_partly_mapped_reservation, Rdm, only: Some("shm")),
        case!(a_stream_capture_is_not_disturbed, Rdm),
        case!(no_context_is_made_on_a_peers_device, Rdm, only: Some("shm")),
        case!(rocr_virtual_memory_is_on_its_device, Rdm, only: Some("shm")),
        case!(a_mapping_that_waits_holds_no_message_up, Rdm, only: Some("shm")),
        case!(a_kernel_that_waits_holds_no_copy_up, Rdm, only: Some("shm")),
        case!(opaque_handles_are_left_as_they_are, Rdm, only: Some("shm")),
        case!(mapping_needs_no_right_to_trace, Rdm, only: Some("shm")),
    ]
}

/// Passes a short and a long message between buffers on a device that the suite has not allocated.
fn pass_foreign(node: &Node, placement: Placement, base: *mut u8) {
    for len in [8, MIB] {
        let payload: Vec<u8> = (0..len).map(|at| (at % 251) as u8 + 1).collect();
        let mut bytes = if node.job.rank == 0 { payload.clone() } else { vec![0; len] };
        // SAFETY: the callers' buffers have a mebibyte or more.
        unsafe { weft_hmem::write(placement, base, &bytes) }.unwrap();
        pass(node, vec![bare(Segment { base, len })]);
        // SAFETY: as above.
        unsafe { weft_hmem::read(placement, base, &mut bytes) }.unwrap();
        assert!(bytes == payload);
    }
}

/// `len` bytes at `base` are mapped, and no more.
fn check_virtual_memory(node: &Node, placement: Placement, base: *mut u8, len: usize) {
    let last = Segment { base: base.wrapping_add(len - 1), len: 1 };
    assert_eq!(weft_hmem::locate(last), Ok(placement));
    assert_eq!(
        weft_hmem::locate(Segment { base: base.wrapping_add(len), len: 1 }),
        Ok(Placement::HOST)
    );
    pass_foreign(node, placement, base);
    node.register(&node.request(&[Segment { base, len }], REMOTE));
    let too_long = [Segment { base: base.wrapping_add(1), len }];
    assert!(refused(node, &node.request(&too_long, REMOTE)).contains("run past the end"));
}

fn cuda_memory_in_a_partly_mapped_reservation(job: &Job) {
    const GRANULE: usize = 2 * MIB;
    needs(job, MemoryKind::CUDA);
    let node = linked(job, undescribed(Caps::MSG | Caps::RMA));
    enter_cuda_context();
    let reserve: extern "C" fn(&mut usize, usize, usize, usize, u64) -> u32 =
        cuda(c"cuMemAddressReserve");
    let create: extern "C" fn(&mut u64, usize, &[u64; 4], u64) -> u32 = cuda(c"cuMemCreate");
    let map: extern "C" fn(usize, usize, usize, u64, u64) -> u32 = cuda(c"cuMemMap");
    let allow: extern "C" fn(usize, usize, &[u32; 3], usize) -> u32 = cuda(c"cuMemSetAccess");
    let (pinned_on_the_first_device, read_and_written_there) = ([1, 1, 0, 0], [1, 0, 3]);
    let (mut start, mut handle) = (0, 0);
    assert_eq!(reserve(&mut start, 3 * GRANULE, 0, 0, 0), 0);
    assert_eq!(create(&mut handle, GRANULE, &pinned_on_the_first_device, 0), 0);
    assert_eq!(map(start + GRANULE, GRANULE, 0, handle, 0), 0);
    assert_eq!(allow(start + GRANULE, GRANULE, &read_and_written_there, 1), 0);
    let first = Placement { kind: MemoryKind::CUDA, device: 0 };
    check_virtual_memory(&node, first, (start + GRANULE) as *mut u8, GRANULE);
}

fn a_stream_capture_is_not_disturbed(job: &Job) {
    const GLOBAL: u32 = 0;
    needs(job, MemoryKind::CUDA);
    let node = linked(job, Caps::MSG);
    enter_cuda_context();
    let create: extern "C" fn(&mut usize, u32) -> u32 = cuda(c"cuStreamCreate");
    let begin: extern "C" fn(usize, u32) -> u32 = cuda(c"cuStreamBeginCapture_v2");
    let end: extern "C" fn(usize, &mut usize) -> u32 = cuda(c"cuStreamEndCapture");
    let exchange: extern "C" fn(&mut u32) -> u32 = cuda(c"cuThreadExchangeStreamCaptureMode");
    let (buffers, mut stream) = (SIZES.map(|len| for_passing(&node, 1, len)), 0);
    assert_eq!(create(&mut stream, 1), 0);
    assert_eq!(begin(stream, GLOBAL), 0);
    buffers.iter().for_each(|buffer| pass(&node, vec![buffer.all()]));
    let mut mode = GLOBAL;
    assert_eq!((end(stream, &mut 0), exchange(&mut mode), mode), (0, 0, GLOBAL));
    buffers.iter().for_each(|buffer| buffer.holds(1));
}

fn no_context_is_made_on_a_peers_device(job: &Job) {
    needs(job, MemoryKind::CUDA);
    let node = linked(job, undescribed(Caps::MSG));
    let own = Placement { kind: MemoryKind::CUDA, device: job.rank as u64 };
    let exists = DeviceBuffer::new(own, MIB);
    if node.swap(&[exists.is_ok().into()]).concat().contains(&0) {
        job.skip("there is no second device");
    }
    pass_foreign(&node, own, exists.as_ref().unwrap().segment().base);
    assert_count(&node, c"imports", job.rank as c_long);
    assert_count(&node, c"contexts", 1);
}

fn rocr_virtual_memory_is_on_its_device(job: &Job) {
    needs(job, MemoryKind::ROCR);
    let node = linked(job, undescribed(Caps::MSG | Caps::RMA));
    // What the runtime's versions call it: unknown, a reserved address, and virtual memory.
    for pointer_type in [0, 5, 6] {
        set(job, c"virtual_pointer_type", pointer_type);
        let map: extern "C" fn(i32, usize) -> *mut u8 =
            function(MemoryKind::ROCR, c"stand_in_map_virtual").unwrap();
        let second = Placement { kind: MemoryKind::ROCR, device: 1 };
        check_virtual_memory(&node, second, map(1, 2 * MIB), 2 * MIB);
    }
}

fn a_mapping_that_waits_holds_no_message_up(job: &Job) {
    needs(job, MemoryKind::ROCR);
    set(job, c"exporter_is_silent", 1);
    let node = linked(job, Caps::MSG);
    let buffers = [1, 2, 3].map(|seed| pass_new(&node, seed, MIB));
    set(job, c"exporter_is_silent", 0);
    // Only the first was tried, and it serves once it is there.
    await_count(&node, c"open_imports", job.rank as c_long);
    node.until("copy between the devices", || {
        pass(&node, vec![buffers[0].all()]);
        let has_copied = counted(&node, c"device_copies") > Some(0);
        node.swap(&[has_copied.into()]).concat().contains(&1).then_some(())
    });
    assert_count(&node, c"import_attempts", job.rank as c_long);
}

fn a_kernel_that_waits_holds_no_copy_up(job: &Job) {
    let node = linked(job, Caps::MSG);
    set(job, c"kernel_waits", 1);
    SIZES.into_iter().enumerate().for_each(|(seed, len)| drop(pass_new(&node, seed, len)));
}

fn opaque_handles_are_left_as_they_are(job: &Job) {
    needs(job, MemoryKind::ZE);
    set(job, c"opaque_handles", 1);
    let node = linked(job, Caps::MSG);
    let _buffers = [1, 2, 3, 4].map(|seed| pass_new(&node, seed, MIB));
    assert_count(&node, c"device_copies", 4 * job.rank as c_long);
    node.barrier();
}

fn mapping_needs_no_right_to_trace(job: &Job) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_pidfd_getfd as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is as long as it says.
    if unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } != 0 {
        job.skip("no seccomp filter can be set");
    }
    let node = linked(job, Caps::MSG);
    let _buffers = [1, 2].map(|seed| pass_new(&node, seed, MIB));
    assert_count(&node, c"device_copies", 2 * job.rank as c_long);
    node.barrier();
}
