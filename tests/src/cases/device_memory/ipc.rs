//! Copies between two processes' devices over shm, and the mappings that they need.

use super::*;
use crate::harness::faults;

pub fn cases() -> Vec<Case> {
    vec![
        case!(mappings_are_kept_until_an_address_is_reused, Rdm, only: Some("shm")),
        case!(peer_to_peer_can_be_disabled, Rdm, only: Some("shm")),
        case!(freed_memory_is_given_back_without_a_call, Rdm, only: Some("shm")),
        case!(a_large_allocation_that_is_sent_once_is_not_held, Rdm, only: Some("shm")),
        case!(an_allocation_is_exported_once, Rdm, only: Some("shm")),
        case!(a_failed_mapping_is_not_tried_for_each_message, Rdm, only: Some("shm")),
        case!(another_endpoints_stale_mapping_is_dropped, Rdm, only: Some("shm")),
        case!(reads_and_writes_go_from_device_to_device, Rdm, only: Some("shm")),
        case!(a_mapped_region_keeps_its_bounds_and_rights, Rdm, only: Some("shm")),
        case!(a_key_that_is_used_again_reaches_the_new_region, Rdm, only: Some("shm")),
        case!(no_write_lands_once_a_mapped_region_has_closed, Rdm, only: Some("shm")),
        case!(accesses_stream_where_nothing_can_be_mapped, Rdm, only: Some("shm")),
    ]
}

fn mappings_are_kept_until_an_address_is_reused(job: &Job) {
    let mut node = linked(job, Caps::MSG);
    let receives = job.rank as c_long;
    for round in 1..=3 {
        let buffer = node.buffer(4 * MIB);
        for (seed, range) in [(round, 0..4 * MIB), (round + 10, MIB + 1..3 * MIB)] {
            if job.rank == 0 {
                buffer.fill(range.clone(), seed);
            }
            pass(&node, vec![buffer.part(range.clone())]);
            buffer.check(range, seed);
        }
        assert_count(&node, c"imports", receives * round as c_long);
        assert_count(&node, c"open_imports", receives);
        assert_count(&node, c"device_copies", receives * 2 * round as c_long);
        node.barrier();
    }
    node.lingers = false;
    if job.rank == 1 {
        node.until("the end of the mapping", || {
            (counted(&node, c"open_imports") < Some(1)).then_some(())
        });
    }
}

fn peer_to_peer_can_be_disabled(job: &Job) {
    let by_option = linked(job, Caps::MSG);
    if job.rank == 1 {
        by_option.endpoint.set_option(EndpointOption::FI_HMEM_P2P, 3).unwrap();
    } else {
        crate::harness::process::set_env("FI_HMEM_DISABLE_P2P", " Yes ");
    }
    for node in [by_option, linked(job, Caps::MSG)] {
        let buffer = for_passing(&node, 1, MIB);
        pass(&node, vec![buffer.all()]);
        buffer.holds(1);
        assert_count(&node, c"imports", 0);
    }
}

fn freed_memory_is_given_back_without_a_call(job: &Job) {
    let node = linked(job, Caps::MSG);
    let kept = pass_new(&node, 1, MIB);
    let pins = counted(&node, c"pins").unwrap_or(0);
    let freed = [2 * MIB, 64].map(|len| pass_new(&node, 2, len));
    let receives = job.rank as c_long;
    assert_count(&node, c"open_imports", 2 * receives);
    let is_pinned = counted(&node, c"pins").is_none_or(|now| now > pins);
    assert!(is_pinned || node.memory.kind() != MemoryKind::CUDA);
    job.barrier();
    drop(freed);
    await_count(&node, c"open_imports", receives);
    await_count(&node, c"pins", pins);
    // What is still allocated stays mapped, however long it rests.
    std::thread::sleep(Duration::from_millis(200));
    pass(&node, vec![kept.all()]);
    assert_count(&node, c"imports", 2 * receives);
    node.barrier();
}

fn a_large_allocation_that_is_sent_once_is_not_held(job: &Job) {
    let node = linked(job, undescribed(Caps::MSG));
    let first = Placement { kind: node.memory.kind(), device: 0 };
    let large = DeviceBuffer::new(first, 64 * MIB).unwrap();
    let (receives, pins) = (job.rank as c_long, (first.kind == MemoryKind::CUDA).into());
    for (imports, held) in [(1, 0), (2, 1), (2, 1)] {
        for len in [8, MIB] {
            pass(&node, vec![bare(Segment { len, ..large.segment() })]);
        }
        assert_count(&node, c"imports", imports * receives);
        assert_count(&node, c"open_imports", held * receives);
        assert_count(&node, c"pins", held.min(pins));
        node.barrier();
    }
}

fn an_allocation_is_exported_once(job: &Job) {
    let node = linked(job, Caps::MSG);
    let buffer = pass_new(&node, 1, MIB);
    (0..3).for_each(|_| pass(&node, vec![buffer.all()]));
    assert_count(&node, c"exports", 1 - job.rank as c_long);
}

fn a_failed_mapping_is_not_tried_for_each_message(job: &Job) {
    set(job, c"no_peer_access", 1);
    let node = linked(job, Caps::MSG);
    let buffer = pass_new(&node, 1, MIB);
    (0..3).for_each(|_| pass(&node, vec![buffer.all()]));
    buffer.holds(1);
    assert_count(&node, c"import_attempts", job.rank as c_long);
    assert_count(&node, c"imports", 0);
}

fn another_endpoints_stale_mapping_is_dropped(job: &Job) {
    let nodes = [(); 2].map(|()| linked(job, Caps::MSG));
    for (seed, node) in nodes.iter().cycle().take(10).enumerate() {
        pass_new(node, seed, 200 * KIB);
        assert_count(node, c"device_copies", (job.rank * (seed + 1)) as c_long);
    }
}

fn reads_and_writes_go_from_device_to_device(job: &Job) {
    const LEN: usize = 20 * MIB;
    let node = linked(job, Caps::MSG | Caps::RMA);
    let (pids, mut window) = (job.pids(), node.window(node.buffer(LEN)));
    if job.rank == 0 {
        let (from, back) = (node.payload(1, LEN), node.buffer(LEN));
        let staged = counted(&node, c"staged_copies");
        node.done(node.to(1).write(from.part(0..MIB), &[window.of[1].at(0, MIB)]));
        // Once the region is mapped, its process is not needed.
        faults::stop(job, pids[1]);
        let ranges = [MIB..MIB + 5000, MIB + 5000..LEN];
        let writes = ranges.map(|range| {
            node.to(1).write(from.part(range.clone()), &[window.of[1].at(range.start, range.len())])
        });
        node.all_done(writes);
        node.done(node.to(1).read(&back, &[window.of[1].at(0, LEN)]));
        faults::resume(pids[1]);
        assert_eq!(counted(&node, c"staged_copies"), staged);
        assert_count(&node, c"imports", 1);
        back.holds(1);
    }
    node.barrier();
    if job.rank == 1 {
        window.buffer.holds(1);
        window.region = None;
    }
    await_count(&node, c"open_imports", 0);
}

fn a_mapped_region_keeps_its_bounds_and_rights(job: &Job) {
    let node = linked(job, Caps::MSG | Caps::RMA);
    let (buffer, local) = (node.payload(1, 3 * MIB), node.buffer(MIB));
    let middle = buffer.part(MIB..2 * MIB);
    let region = node.register(&node.request(&[middle.0], Access::REMOTE_READ));
    let remote = node.share(middle, &region)[1];
    if job.rank == 0 {
        node.failed(node.to(1).write(&local, &[remote.at(0, MIB)]));
        node.done(node.to(1).read(&local, &[remote.at(0, MIB)]));
        assert!(local.bytes() == buffer.read(MIB..2 * MIB));
        local.fill(0..MIB, 2);
        node.failed(node.to(1).write(&local, &[remote.at(0, MIB)]));
        node.failed(node.to(1).read(&local, &[remote.at(1, MIB)]));
        local.holds(2);
        assert_count(&node, c"device_copies", 1);
    }
    node.barrier();
    buffer.holds(1);
}

fn a_key_that_is_used_again_reaches_the_new_region(job: &Job) {
    let node = linked(job, Caps::MSG | Caps::RMA);
    let buffers = [(); 3].map(|()| node.buffer(MIB));
    for (seed, buffer) in buffers.iter().enumerate() {
        let region = node.register(&node.request(&[buffer.all().0], REMOTE).with_key(7));
        let remote = node.share(buffer.all(), &region)[1];
        if job.rank == 0 {
            buffer.fill(0..MIB, seed);
            node.done(node.to(1).write(buffer, &[remote.at(0, MIB)]));
        }
        node.barrier();
    }
    buffers.iter().enumerate().for_each(|(seed, buffer)| buffer.holds(seed));
}

fn no_write_lands_once_a_mapped_region_has_closed(job: &Job) {
    const LEN: usize = 4 * MIB;
    let node = linked(job, Caps::MSG | Caps::RMA);
    let from = node.payload(1, LEN);
    for _ in 0..5 {
        let mut window = node.window(node.buffer(LEN));
        if job.rank == 0 {
            let write = || node.outcome(node.to(1).write(&from, &[window.of[1].at(0, LEN)]));
            let copies = counted(&node, c"device_copies");
            write().unwrap();
            assert_eq!(counted(&node, c"device_copies"), copies.map(|count| count + 1));
            job.tell(1, &[]);
            job.until("refusal", || write().err());
        } else {
            node.hear(0);
            window.region = None;
            window.buffer.write(LEN - 8, &[0; 8]);
        }
        node.barrier();
        window.buffer.untouched(LEN - 8..LEN);
    }
}

fn accesses_stream_where_nothing_can_be_mapped(job: &Job) {
    set(job, c"no_peer_access", 1);
    let node = linked(job, Caps::MSG | Caps::RMA);
    let (window, local) = (node.window(node.buffer(MIB)), node.payload(1, MIB));
    for _ in 0..20 {
        node.done(node.to(job.other()).write(&local, &[window.of[job.other()].at(0, MIB)]));
    }
    node.barrier();
    window.buffer.holds(1);
    assert_count(&node, c"import_attempts", 1);
}
