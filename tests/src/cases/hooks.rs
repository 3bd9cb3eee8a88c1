//! What each hook adds. That they change nothing else is shown by running every case under them.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::options::Options;
use crate::harness::post::Local;
use crate::harness::prelude::*;
use crate::harness::process::{self, set_env};

pub fn cases(options: &Options) -> Vec<Case> {
    if options.memory.iter().any(|kind| kind != "host") {
        return Vec::new();
    }
    let cases = [
        case!(debug_is_silent_about_correct_use, Rdm),
        case!(debug_names_a_context_reused_in_flight, Rdm),
        case!(debug_names_a_send_buffer_that_changed, Rdm),
        case!(debug_names_overlapping_receives, Rdm),
        case!(debug_names_missing_and_wrong_descriptors, Rdm),
        case!(debug_names_objects_left_open, Rdm),
        case!(debug_says_what_waits_for_whom, Rdm),
        case!(perf_reports_each_size_class, Rdm),
        case!(perf_adds_up_a_counter_of_the_kernels, Rdm),
        case!(trace_logs_calls_and_completions, Rdm),
        case!(trace_writes_a_timeline, Rdm),
        case!(fault_repeats_itself_from_a_seed, Rdm),
        case!(fault_delays_but_keeps_order_and_wakes_sleepers, Rdm),
    ];
    cases.map(|case| Case { ranks: 1, only: Some("shm"), ..case }).into()
}

/// An endpoint under a hook, whose one peer is itself.
fn under<'a>(hook: &str, job: &'a Job, wish: impl Into<Wish>) -> Node<'a> {
    set_env("FI_HOOK", hook);
    job.open(wish)
}

fn send_to_self(node: &Node, len: usize) {
    let (out, back) = (node.payload(1, len), node.buffer(len));
    node.all_done([node.any().tag(7).recv(&back), node.to(0).tag(7).send(&out)]);
    back.holds(1);
}

#[track_caller]
fn assert_logged(job: &Job, text: &str, times: usize) {
    let log = job.log();
    assert_eq!(log.matches(text).count(), times, "{text:?} in {log}");
}

fn debug_is_silent_about_correct_use(job: &Job) {
    let wish = Wish::new(Caps::TAGGED | Caps::MSG).with(|wish| wish.mr_mode = MrMode::LOCAL);
    let node = under("debug", job, wish);
    for len in [0, 8, 8, MIB] {
        send_to_self(&node, len);
    }
    let (buffer, out) = (node.buffer(64), node.payload(1, 8));
    let cancelled = node.any().tag(1).recv(&buffer);
    node.endpoint.cancel(cancelled.0).unwrap();
    node.failed(cancelled);
    let halves = [
        node.any().tag(1).again(cancelled).recv(buffer.part(0..32)),
        node.any().recv(buffer.part(32..64)),
    ];
    let injected = node.to(0).tag(1).flags(Flags::INJECT).send(&out);
    out.fill(0..8, 2);
    node.all_done(halves.into_iter().chain([injected, node.to(0).send(&out)]));
    drop((buffer, out, node));
    assert_logged(job, "ofi_hook_debug", 0);
}

fn debug_names_a_context_reused_in_flight(job: &Job) {
    let node = under("debug", job, Caps::TAGGED);
    let first = node.any().tag(0xA).recv(());
    // SAFETY: there is no buffer, and this provider takes a context only as a name.
    unsafe { node.endpoint.recv(&node.any().tag(0xB).message(&Local::default(), first.0)) }
        .unwrap();
    assert_logged(job, "context reused in flight: trecv of 0 bytes from any peer, tag 0xb", 1);
    assert_logged(job, "has the context of trecv of 0 bytes from any peer, tag 0xa", 1);
}

fn debug_names_a_send_buffer_that_changed(job: &Job) {
    let node = under("debug", job, Caps::MSG);
    let (out, back) = (node.payload(1, MIB), node.buffer(MIB));
    let send = node.to(0).send(&out);
    out.write(MIB - 1, &[!out.read(MIB - 1..MIB)[0]]);
    node.all_done([node.any().recv(&back), send]);
    assert_logged(job, "send buffer changed before completion: send of 1048576 bytes to peer 0", 1);
    assert_logged(job, "to peer 0 at fi_shm://", 1);
}

fn debug_names_overlapping_receives(job: &Job) {
    let node = under("debug", job, Caps::MSG);
    let buffer = node.buffer(100);
    node.any().recv(buffer.part(10..50));
    for _ in 0..20 {
        node.any().recv(buffer.part(49..60));
    }
    assert_logged(job, "overlapping receives: recv of 11 bytes", 16);
    assert_logged(job, "as does recv of 40 bytes", 16);
    drop((node, buffer));
    assert_logged(job, "overlapping receives: 20 times in all", 1);
}

fn debug_names_missing_and_wrong_descriptors(job: &Job) {
    let node = under("debug", job, Wish::new(Caps::MSG).with(|wish| wish.mr_mode = MrMode::LOCAL));
    let mut memory = [0u8; 16];
    let (first, second) = memory.split_at_mut(8);
    node.any().recv(Span(first.into(), Descriptor(0)));
    assert_logged(job, "missing descriptor: recv of 8 bytes", 1);
    node.any().recv(Span(second.into(), Descriptor(0x1234)));
    assert_logged(job, "has that of no open region", 1);
}

fn debug_names_objects_left_open(job: &Job) {
    let child = process::fork(|| {
        let node = under("debug", job, Caps::MSG);
        std::mem::forget(node.queue.clone());
        0
    });
    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty()).unwrap();
    assert_logged(job, "objects left open at exit: 1", 1);
    assert_logged(job, "  completion queue ", 1);
}

fn debug_says_what_waits_for_whom(job: &Job) {
    set_env("FI_OFI_HOOK_DEBUG_STALL", "40ms");
    let node = under(
        "debug",
        job,
        Wish::new(Caps::TAGGED | Caps::DIRECTED_RECV).waiting(WaitObject::UNSPEC),
    );
    node.to(0).tag(0x51).ignore(0xF00).recv(());
    std::thread::sleep(millis(100));
    assert_logged(job, "nothing has completed", 0);
    job.until("report", || {
        node.queue.wait(1, Some(millis(100))).ok();
        job.log().contains("  trecv of 0 bytes from peer 0 at fi_shm://").then_some(())
    });
    assert_logged(job, ", tag 0x51 ignoring 0xf00", 1);
    assert_logged(job, "nothing has completed for 40ms in cq_sread on completion queue", 1);
}

/// The one file that a hook writes into the directory that `setting` names.
fn written(setting: &str, work: impl FnOnce()) -> Value {
    let directory: PathBuf = "/dev/shm/a \"new\" directory".into();
    set_env(setting, directory.to_str().unwrap());
    work();
    let files: Vec<_> =
        fs::read_dir(&directory).unwrap().map(|file| file.unwrap().path()).collect();
    let text = fs::read(&files[0]).unwrap();
    fs::remove_dir_all(directory).unwrap();
    assert_eq!(files.len(), 1);
    serde_json::from_slice(&text).unwrap()
}

fn perf_reports_each_size_class(job: &Job) {
    set_env("FI_OFI_HOOK_PERF_FORMAT", "JSON ");
    let report = written("FI_OFI_HOOK_PERF_DIR", || {
        let node = under("ofi_hook_perf", job, Caps::TAGGED);
        [100, 128, 129].into_iter().for_each(|len| send_to_self(&node, len));
    });
    assert_eq!(report["provider"], "shm");
    for name in ["tsend", "trecv"] {
        let rows = report["rows"].as_array().unwrap().iter().filter(|row| row["operation"] == name);
        let number = |value: &Value| value.as_u64().unwrap();
        let counts = rows.map(|row| {
            let latency = ["p50", "p99", "max"].map(|name| number(&row["latency_ns"][name]));
            assert!(latency[0] > 0 && latency.is_sorted() && number(&row["time_ns"]) > 0, "{row}");
            [
                number(&row["size"]),
                number(&row["calls"]) - number(&row["again"]),
                number(&row["bytes"]),
            ]
        });
        assert_eq!(counts.collect::<Vec<_>>(), [[128, 2, 228], [256, 1, 129]]);
    }
}

fn perf_adds_up_a_counter_of_the_kernels(job: &Job) {
    set_env("FI_PERF_CNTR", " Page_Faults");
    set_env("FI_OFI_HOOK_PERF_FORMAT", "json");
    let report =
        written("FI_OFI_HOOK_PERF_DIR", || send_to_self(&under("perf", job, Caps::TAGGED), MIB));
    if job.log().contains("FI_PERF_CNTR=page_faults is left out") {
        job.skip("the kernel gives this process no counters");
    }
    let faults = |name: &str| {
        let rows = report["rows"].as_array().unwrap().iter().filter(|row| row["operation"] == name);
        rows.map(|row| row["page_faults"].as_u64().unwrap()).sum::<u64>()
    };
    // The polls touch the link's memory for the first time.
    assert!(faults("cq_read") + faults("cq_sread") > 0 && faults("av_insert") < 100, "{report}");
}

fn trace_logs_calls_and_completions(job: &Job) {
    send_to_self(&under("noop;trace", job, Caps::TAGGED), 33);
    assert_logged(job, "tsend of 33 bytes to peer 0, tag 0x7", 1);
    assert_logged(job, "33 bytes, tag 0x7, data 0x0: ok", 1);
    assert_logged(job, ":av_insert", 1);
}

fn trace_writes_a_timeline(job: &Job) {
    let trace = written("FI_OFI_HOOK_TRACE_DIR", || {
        let node = under("trace", job, Caps::TAGGED);
        send_to_self(&node, 33);
        node.any().tag(1).recv(());
    });
    let events = |phase: &'static str| {
        trace.as_array().unwrap().iter().filter(move |event| event["ph"] == phase)
    };
    let mut outcomes: Vec<_> =
        events("b").map(|event| event["args"]["outcome"].as_str().unwrap()).collect();
    outcomes.sort();
    assert_eq!(outcomes, ["its endpoint closed", "ok", "ok"]);
    for (begin, end) in events("b").zip(events("e")) {
        assert!(begin["id2"] == end["id2"] && begin["ts"].as_f64() < end["ts"].as_f64());
    }
    assert_eq!(events("X").filter(|event| event["name"] == "completion").count(), 2);
}

fn fault_repeats_itself_from_a_seed(job: &Job) {
    set_env("FI_OFI_HOOK_FAULT_AGAIN", "30%");
    set_env("FI_OFI_HOOK_FAULT_ERROR", "0.3");
    let fates = |seed| {
        set_env("FI_OFI_HOOK_FAULT_SEED", seed);
        let node = under("fault", job, Caps::MSG);
        let fate =
            |_| node.to(0).try_send(()).and_then(|op| node.outcome(op).map_err(|it| it.error));
        (0..60).map(fate).map(|fate| fate.err().map(|error| error.errno())).collect::<Vec<_>>()
    };
    let first = fates("1");
    for fate in [None, Some(Errno::EAGAIN), Some(Errno::EIO)] {
        assert!(first.iter().filter(|&&each| each == fate).count() >= 5, "{first:?}");
    }
    assert_eq!(fates("1"), first);
    assert_ne!(fates("2"), first);
}

fn fault_delays_but_keeps_order_and_wakes_sleepers(job: &Job) {
    for (name, value) in [("AGAIN", "0"), ("DELAY", "1"), ("DELAY_TIME", "30ms")] {
        set_env(&format!("FI_OFI_HOOK_FAULT_{name}"), value);
    }
    let node = under("fault", job, Wish::new(Caps::MSG).waiting(WaitObject::FD));
    let start = Instant::now();
    let [first, second] = [(); 2].map(|()| node.to(0).send(()));
    while node.pending(second) {
        node.queue.wait(1, None).unwrap();
        node.progress();
    }
    assert!(start.elapsed() >= millis(30) && !node.pending(first));
}
