//! What is measured. Every figure is a cost, so less is better.

/// One run of `workload.c`.
pub struct Experiment {
    pub provider: &'static str,
    pub arguments: &'static str,
    pub figures: &'static [Figure],
}

/// One number that a run prints.
pub struct Figure {
    pub label: &'static str,
    pub unit: &'static str,
    /// The most that Weft may cost. Without one, it may cost no more than libfabric.
    pub limit: Option<f64>,
}

/// The unit of a figure that is itself a ratio.
pub const TIMES: &str = "x";

/// The figure of a run that prints one time.
pub const TIME: Figure = cost("", "ns");

const fn cost(label: &'static str, unit: &'static str) -> Figure {
    Figure { label, unit, limit: None }
}

const fn bounded(label: &'static str, unit: &'static str, limit: f64) -> Figure {
    Figure { label, unit, limit: Some(limit) }
}

const ON_BOTH: &[(&str, &[Figure])] = &[
    (
        "growth crowd=256",
        &[cost("latency, 256 idle peers", "ns"), bounded("  over none", TIMES, 1.2)],
    ),
    (
        "growth posted=10000",
        &[cost("latency behind 10,000 posted", "ns"), bounded("  over none", TIMES, 1.5)],
    ),
    (
        "growth unexpected=10000",
        &[cost("latency behind 10,000 unexpected", "ns"), bounded("  over none", TIMES, 1.5)],
    ),
    ("stream size=1048576 span=268435456", &[cost("stream 1 MiB, cold buffers", "ns")]),
    ("stream size=65536 span=268435456", &[cost("stream 64 KiB, cold buffers", "ns")]),
    ("stream both=1", &[cost("stream 8 B, both ways", "ns")]),
    ("stream both=1 size=65536", &[cost("stream 64 KiB, both ways", "ns")]),
    ("stream both=1 size=1048576", &[cost("stream 1 MiB, both ways", "ns")]),
    ("ring size=65536", &[cost("exchange 64 KiB", "ns")]),
    ("ring size=1048576", &[cost("exchange 1 MiB", "ns")]),
    ("burst messages=4", &[cost("4 sends, then computing", "ns")]),
    ("burst messages=64", &[cost("64 sends, then computing", "ns")]),
    ("latency size=65536", &[cost("latency 64 KiB", "ns")]),
    ("latency safe=1", &[cost("latency, FI_THREAD_SAFE", "ns")]),
    ("stream safe=1", &[cost("stream 8 B, FI_THREAD_SAFE", "ns")]),
    ("ring ranks=8", &[cost("ring 8 B, 8 ranks on 2 cores", "ns")]),
    ("ring ranks=8 size=1048576", &[cost("ring 1 MiB, 8 ranks on 2 cores", "ns")]),
];

const MEMORY: Experiment = Experiment {
    provider: "shm",
    arguments: "memory crowd=32 messages=500",
    figures: &[
        bounded("memory of an endpoint", "KiB", 4096.0),
        bounded("memory for each peer", "KiB", 64.0),
    ],
};

const CONNECTIONS: Experiment = Experiment {
    provider: "tcp",
    arguments: "memory crowd=256 messages=20",
    figures: &[cost("memory of an endpoint", "KiB"), cost("memory for each peer", "KiB")],
};

const ADDRESSES: Experiment = Experiment {
    provider: "tcp",
    arguments: "addresses ranks=1",
    figures: &[
        bounded("memory for each of 1M addresses", "B", 64.0),
        cost("time for each of 1M addresses", "ns"),
        // Ten would be quadratic; the rest is the table outgrowing the caches.
        bounded("  over the first 100,000", TIMES, 2.0),
    ],
};

pub fn all() -> impl Iterator<Item = Experiment> {
    let on = |provider| {
        ON_BOTH.iter().map(move |&(arguments, figures)| Experiment { provider, arguments, figures })
    };
    on("shm").chain([MEMORY]).chain(on("tcp")).chain([CONNECTIONS, ADDRESSES])
}

/// What two threads of one process each have, as they exchange messages with each other.
pub struct Seating {
    pub label: &'static str,
    pub arguments: &'static str,
    /// The same for libfabric, which has no scalable endpoints.
    pub arguments_of_libfabric: &'static str,
    /// Whether they share nothing, and so must be nearly as fast as two processes.
    pub is_independent: bool,
}

const TWO_ENDPOINTS: &str = "threads=2 endpoints=2";
const ONE_ENDPOINT: &str = "threads=2 endpoints=1";

pub const SEATINGS: [Seating; 3] = [
    Seating {
        label: "2 endpoints",
        arguments: TWO_ENDPOINTS,
        arguments_of_libfabric: TWO_ENDPOINTS,
        is_independent: true,
    },
    Seating {
        label: "2 contexts",
        arguments: "threads=2 contexts=2",
        arguments_of_libfabric: TWO_ENDPOINTS,
        is_independent: true,
    },
    Seating {
        label: "1 endpoint",
        arguments: ONE_ENDPOINT,
        arguments_of_libfabric: ONE_ENDPOINT,
        is_independent: false,
    },
];

/// Each row of two threads: its label, provider, experiment and seating.
pub fn threaded() -> impl Iterator<Item = (String, &'static str, &'static str, &'static Seating)> {
    let kinds = [("shm", "latency"), ("shm", "stream"), ("tcp", "latency"), ("tcp", "stream")];
    kinds.into_iter().flat_map(|(provider, experiment)| {
        SEATINGS.iter().map(move |seating| {
            let label = format!("{provider} {experiment}, 2 threads, {}", seating.label);
            (label, provider, experiment, seating)
        })
    })
}
