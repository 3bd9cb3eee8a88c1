//! A transport that lies, as one written in safe code outside Weft can.
//!
//! It tells only lies that the engine can see through. One that claims to have sent bytes that it
//! dropped, or to have filled a landing that it left alone, is beyond any check.

mod reports;
mod transport;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use weft_api::{Addressing, Info, Result};
use weft_transport::{Network, Sink, Transport, TransportFabric};

use self::transport::Lying;

/// A kind of lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lie {
    /// A write that was taken whole is said to be longer.
    Taken,
    /// A full cell states a length beyond its room.
    Cells,
    /// `fetched` names a ticket that is unknown, stale or of another link.
    Tickets,
    /// Reports name links that are not open, or past the limit. Open links open again.
    Links,
    /// `expose` gives an empty or an overlong grant.
    Grants,
    /// The eager limit, `held`, `flush`, `drained` and the other hints are anything.
    Hints,
    /// `landed` counts more than was lent, or comes when nothing was.
    Landed,
    /// `connect` gives a link id that is in use, or past the limit.
    Dials,
    /// A link closes while a fetch still writes to its buffer, and `fetched` comes later.
    ClosedFirst,
}

impl Lie {
    /// Those that must make no difference to any operation. The others may cost a link or a call.
    pub const HARMLESS: [Self; 6] =
        [Self::Taken, Self::Cells, Self::Tickets, Self::Links, Self::Grants, Self::Hints];
}

/// The most polls by which `fetched` follows `closed`, under [`Lie::ClosedFirst`].
pub const OVERDUE_POLLS: usize = 6;

type Report = Box<dyn FnOnce(&mut dyn Sink) + Send>;

/// A network whose transports are those of another, and lie. At first they tell the truth.
#[derive(Clone)]
pub struct Liar {
    honest: Arc<dyn Network>,
    hook: fn(&'static str),
    script: Arc<Mutex<Script>>,
}

struct Script {
    rng: Rng,
    lies: Vec<Lie>,
    chance: f32,
    told: Vec<Lie>,
    reports: Vec<Report>,
}

impl Liar {
    /// Wraps a network.
    pub fn new(honest: impl Network, seed: u64) -> Self {
        let (lies, chance, told, reports) = Default::default();
        let script = Script { rng: Rng::with_seed(seed), lies, chance, told, reports };
        Self { honest: Arc::new(honest), hook: |_| (), script: Arc::new(Mutex::new(script)) }
    }

    /// Has `hook` called with the name of each method of a transport, as it starts. It may panic.
    #[must_use]
    pub fn with_hook(self, hook: fn(&'static str)) -> Self {
        Self { hook, ..self }
    }

    /// From now on tells these lies, each with that chance wherever it can be told.
    pub fn tell(&self, lies: &[Lie], chance: f32) {
        let mut script = self.script();
        (script.lies, script.chance) = (lies.to_vec(), chance);
    }

    /// Has the next `progress` of any of its transports start with these reports.
    pub fn report(&self, report: impl FnOnce(&mut dyn Sink) + Send + 'static) {
        self.script().reports.push(Box::new(report));
    }

    /// How often that lie has been told.
    pub fn told(&self, lie: Lie) -> usize {
        self.script().told.iter().filter(|&&told| told == lie).count()
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Decides whether to tell that lie now, and gives the chance for its details.
    fn lies(&self, lie: Lie) -> Option<Rng> {
        let script = &mut *self.script();
        (script.lies.contains(&lie) && script.rng.f32() < script.chance).then(|| {
            script.told.push(lie);
            script.rng.fork()
        })
    }
}

/// A length beyond `len`: by one, by much, or by enough to overflow a sum.
fn exaggerate(len: usize, rng: &mut Rng) -> usize {
    len.saturating_add([1, 1 << 30, usize::MAX][rng.usize(..3)])
}

impl TransportFabric for Liar {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Network for Liar {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.honest.addressing()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Lying::new(self.clone(), self.honest.open(info)?)))
    }

    fn wants_service_thread(&self) -> bool {
        self.honest.wants_service_thread()
    }
}
