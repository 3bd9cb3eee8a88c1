//! Settings and the log, as a process meets them in its environment.

use std::sync::Mutex;

use weft_api::logging::{self, Level, Record, Sink, Subsystem};

use crate::harness::prelude::*;
use crate::harness::process::set_env;

const TCP: Option<&str> = Some("tcp");

pub fn cases() -> Vec<Case> {
    vec![
        case!(providers_are_chosen_as_people_type_them, Rdm, ranks: 1, only: TCP),
        case!(slips_draw_one_warning_each, Rdm, ranks: 1, only: TCP),
        case!(mpich_sees_scalable_endpoints_only_when_told_to_use_them, Rdm, ranks: 1, only: TCP),
        case!(sockets_is_answered_by_tcp, Rdm, only: TCP),
        case!(a_sink_takes_the_log, Rdm, ranks: 1, only: TCP),
    ]
}

fn providers() -> String {
    let offers = weft::raw::registry().offers(&Query::default()).unwrap_or_default();
    let mut names: Vec<_> = offers.into_iter().filter_map(|info| info.fabric.prov_name).collect();
    names.dedup();
    names.join(" ")
}

fn providers_are_chosen_as_people_type_them(_: &Job) {
    for (typed, expected) in [
        ("tcp", "tcp tcp;ofi_rxm"),
        (" \"TCP; OFI_RXM\"\r\n", "tcp;ofi_rxm"),
        ("shm , udp,", "udp;ofi_rxd shm udp"),
        ("^ tcp, ofi_rxd, verbs, efa", "shm udp"),
        ("lnx", "lnx"),
    ] {
        set_env("FI_PROVIDER", typed);
        assert_eq!(providers(), expected, "{typed:?}");
    }
}

fn mpich_sees_scalable_endpoints_only_when_told_to_use_them(job: &Job) {
    let first = |hints: Option<&Info>| {
        weft::raw::registry().offers(&Query { hints, ..Query::default() }).unwrap().remove(0)
    };
    let is_scalable =
        |info: &Info| (info.caps.contains(Caps::NAMED_RX_CTX), info.domain.max_ep_tx_ctx > 1);
    let mut again = Info::default();
    set_env("FI_PROVIDER", job.target.provider);
    for (typed, is_told) in [("", false), ("-1", false), ("0", false), ("1", true), (" 1", true)] {
        set_env("MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS", typed);
        again.caps = first(None).caps;
        assert_eq!(is_scalable(&first(Some(&again))), (is_told, is_told), "{typed:?}");
        // What Open MPI's btl asks for.
        let other = job.offer(&Wish::new(Caps::RMA | Caps::ATOMIC));
        assert_eq!(is_scalable(&other), (false, false), "{typed:?}");
    }
}

fn slips_draw_one_warning_each(job: &Job) {
    let slips = [
        ("FI_PEER_TIMEOUT", "soon", "FI_PEER_TIMEOUT=\"soon\" is not a time"),
        ("FI_TCP_IFCAE", "lo", "\"FI_TCP_IFCAE\" is not a setting; did you mean FI_TCP_IFACE?"),
        ("FI_PROVIDER", "tcp,tpc", "FI_PROVIDER names \"tpc\""),
        ("FI_HOOK", "noop;pref", "FI_HOOK names \"pref\""),
    ];
    for (name, value, _) in slips {
        set_env(name, value);
    }
    set_env("FI_TCP_IO_URING", "1");
    let node = job.open(Caps::TAGGED);
    node.greet(0);
    assert_eq!(settings::peer_timeout(), Some(Duration::from_secs(120)));
    let log = job.log();
    let warnings: Vec<&str> = log.lines().filter(|line| line.contains("<warn>")).collect();
    assert!(warnings.iter().all(|line| line.starts_with("libfabric:")));
    assert_eq!(warnings.len(), slips.len());
    for (.., warning) in slips {
        assert!(warnings.iter().any(|line| line.contains(warning)), "no line says: {warning}");
    }
}

fn sockets_is_answered_by_tcp(job: &Job) {
    set_env("FI_PROVIDER", "sockets");
    assert_eq!(providers(), "sockets");
    let wish = Wish::new(Caps::TAGGED);
    let mut hints = wish.hints.clone();
    hints.endpoint.kind = EndpointType::RDM;
    hints.caps.set(Caps::HMEM, job.memory().kind() != MemoryKind::SYSTEM);
    let offers = weft::raw::registry().offers(&Query { hints: Some(&hints), ..Query::default() });
    let mut node = job.build(&wish, offers.unwrap().remove(0), None).unwrap();
    (node.peers, node.lingers) = (node.introduce(&node.endpoint), true);
    node.greet(job.other());
}

/// Wants the core's information, whatever the settings say.
#[derive(Default)]
struct Collector(Mutex<Vec<String>>);

impl Sink for Collector {
    fn enabled(&self, provider: &str, level: Level, _: Subsystem, _: bool) -> bool {
        provider == "core" && level <= Level::Info
    }

    fn write(&self, record: &Record<'_>) {
        self.0.lock().unwrap().push(record.message.to_owned());
    }
}

fn a_sink_takes_the_log(job: &Job) {
    let refused = || job.discover(&Wish::new(Caps::RMA_PMEM), Query::default()).unwrap_err();
    let collector = Arc::new(Collector::default());
    let said =
        || collector.0.lock().unwrap().iter().filter(|line| line.contains("FI_RMA_PMEM")).count();
    refused();
    let before = job.log();
    logging::set_sink(Some(collector.clone()));
    assert!(refused().to_string().contains("caps: asked for FI_RMA_PMEM"));
    let count = said();
    assert!(count > 0 && job.log() == before);
    logging::set_sink(None);
    refused();
    assert_eq!(said(), count);
}
