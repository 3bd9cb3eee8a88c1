//! A network with a virtual clock, whose every misdeed follows from one seed.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_api::{Errno, Result};
use weft_reliable::{Arrival, Datagrams, Nanos, Outlet, Receipt, Route};
use weft_transport::SharedBytes;

pub const MICROSECOND: Nanos = 1000;
pub const MILLISECOND: Nanos = 1000 * MICROSECOND;
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// How the network treats datagrams. Shares are in percent.
#[derive(Clone, Debug, Default)]
pub struct Weather {
    pub loss: u8,
    pub duplication: u8,
    /// Sends for which the sender has no room.
    pub busy: u8,
    /// Sends that fail later, because the receiver is not ready.
    pub not_ready: u8,
    /// Datagrams that take up to a hundred times as long.
    pub stragglers: u8,
    pub delay: Nanos,
    /// The most extra delay, which reorders.
    pub jitter: Nanos,
    /// Longer datagrams vanish.
    pub path_limit: Option<usize>,
    /// Whether receivers learn where a datagram came from.
    pub tells_source: bool,
    /// Whether sequence numbers start just before they wrap.
    pub wraps: bool,
    /// Whether a datagram that finds nobody comes back as an error.
    pub tells_unreachable: bool,
}

/// One way across a calm network.
pub const DELAY: Nanos = 20 * MICROSECOND;

pub fn calm() -> Net {
    Net::new(Rng::with_seed(1), Weather { delay: DELAY, tells_source: true, ..Weather::default() })
}

pub enum Parcel {
    Datagram {
        from: u8,
        bytes: Vec<u8>,
    },
    /// What a reliable device carries, and its answer.
    Packet {
        from: u8,
        bytes: Vec<u8>,
        receipt: Receipt,
    },
    Sent(Receipt, Option<Errno>),
    Bounce(Receipt),
    Written {
        from: u8,
        data: u32,
    },
    Unreachable(Vec<u8>),
}

pub struct World {
    pub now: Nanos,
    pub rng: Rng,
    pub weather: Weather,
    /// What is under way, by time of arrival and order of sending, with its destination.
    under_way: BTreeMap<(Nanos, u64), (u8, Parcel)>,
    posted: u64,
    inboxes: BTreeMap<u8, VecDeque<Parcel>>,
    /// When each sleeping host asked to be woken.
    alarms: BTreeMap<u8, Nanos>,
    /// Routes that have been given out and not released.
    pub routes: isize,
    /// How often one was asked for.
    pub routings: usize,
    /// Everything that hosts send, while this is set.
    pub tap: Option<Vec<(u8, Vec<u8>)>>,
}

#[derive(Clone)]
pub struct Net(Arc<Mutex<World>>);

impl Net {
    pub fn new(rng: Rng, weather: Weather) -> Self {
        let (under_way, inboxes, alarms) = Default::default();
        let (now, posted, routes, routings, tap) = Default::default();
        Self(Arc::new(Mutex::new(World {
            now,
            rng,
            weather,
            under_way,
            posted,
            inboxes,
            alarms,
            routes,
            routings,
            tap,
        })))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn plug(&self, host: u8) -> Plug {
        self.world().inboxes.insert(host, VecDeque::new());
        Plug { net: self.clone(), host, live: true }
    }
}

impl World {
    fn happens(&mut self, percent: u8) -> bool {
        percent > 0 && self.rng.u8(..100) < percent
    }

    pub fn post(&mut self, to: u8, parcel: Parcel) {
        let mut delay = self.weather.delay + self.rng.u64(..=self.weather.jitter);
        if self.happens(self.weather.stragglers) {
            delay *= self.rng.u64(2..100);
        }
        self.posted += 1;
        self.under_way.insert((self.now + delay, self.posted), (to, parcel));
    }

    /// Whether a host's descriptor would be readable.
    pub fn wakes(&self, host: u8) -> bool {
        self.inboxes.get(&host).is_some_and(|inbox| !inbox.is_empty())
            || self.alarms.get(&host).is_some_and(|&alarm| alarm <= self.now)
    }

    /// Moves the clock to the next event, but no further than `limit`.
    pub fn advance(&mut self, limit: Nanos) {
        let arrival = self.under_way.first_key_value().map(|(key, _)| key.0);
        let next = self.alarms.values().copied().chain(arrival).fold(limit, Nanos::min);
        self.now = next.max(self.now + 1);
        while let Some(entry) = self.under_way.first_entry().filter(|e| e.key().0 <= self.now) {
            let (to, parcel) = entry.remove();
            match (self.inboxes.get_mut(&to), parcel) {
                (inbox, Parcel::Packet { from, bytes, receipt }) => {
                    let failure = match inbox {
                        _ if self.weather.loss == 100 => Some(Errno::EHOSTUNREACH),
                        Some(inbox) => {
                            inbox.push_back(Parcel::Datagram { from, bytes });
                            None
                        }
                        None if self.weather.tells_unreachable => Some(Errno::ECONNRESET),
                        None => Some(Errno::EHOSTUNREACH),
                    };
                    self.post(from, Parcel::Sent(receipt, failure));
                }
                (Some(inbox), parcel) => inbox.push_back(parcel),
                (None, Parcel::Datagram { from, mut bytes }) if self.weather.tells_unreachable => {
                    bytes.truncate(28);
                    self.post(from, Parcel::Unreachable(bytes));
                }
                (None, _) => {}
            }
        }
    }

    /// The clock no longer stops for that host.
    pub fn cancel_alarm(&mut self, host: u8) {
        self.alarms.remove(&host);
    }
}

/// One host's attachment. Its address is its number, as one byte.
pub struct Plug {
    net: Net,
    host: u8,
    live: bool,
}

impl Plug {
    /// The host neither sends nor receives from now on, as if it had been killed.
    pub fn pull(&mut self) {
        if std::mem::take(&mut self.live) {
            self.net.world().inboxes.remove(&self.host);
            self.net.world().alarms.remove(&self.host);
        }
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.pull();
    }
}

impl Outlet for Plug {
    fn route(&mut self, address: &[u8]) -> Result<Route> {
        self.net.world().routes += 1;
        self.net.world().routings += 1;
        Ok(Route(address[0].into()))
    }

    fn release(&mut self, _route: Route) {
        self.net.world().routes -= 1;
    }

    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, _: bool) -> bool {
        let (world, from, to) = (&mut *self.net.world(), self.host, to.0 as u8);
        let bytes = parts.concat();
        world.tap.iter_mut().for_each(|tap| tap.push((to, bytes.clone())));
        if world.happens(world.weather.busy) {
            return false;
        }
        let fits = world.weather.path_limit.is_none_or(|limit| bytes.len() <= limit);
        if world.happens(world.weather.not_ready) {
            receipt.into_iter().for_each(|receipt| world.post(from, Parcel::Bounce(receipt)));
        } else if self.live && fits && !world.happens(world.weather.loss) {
            if world.happens(world.weather.duplication) {
                world.post(to, Parcel::Datagram { from, bytes: bytes.clone() });
            }
            world.post(to, Parcel::Datagram { from, bytes });
        }
        true
    }

    fn transmit(
        &mut self,
        to: Route,
        parts: [SharedBytes<'_>; 3],
        receipt: Receipt,
        _: bool,
    ) -> bool {
        let (world, from, to) = (&mut *self.net.world(), self.host, to.0 as u8);
        if world.happens(world.weather.busy) {
            return false;
        }
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| part.append_to(&mut bytes));
        world.tap.iter_mut().for_each(|tap| tap.push((to, bytes.clone())));
        if self.live {
            if world.happens(world.weather.duplication) {
                world.post(to, Parcel::Datagram { from, bytes: bytes.clone() });
            }
            world.post(to, Parcel::Packet { from, bytes, receipt });
        }
        true
    }

    fn entropy(&mut self) -> Result<[u8; 16]> {
        let world = &mut *self.net.world();
        // The low word is where a link's offsets and serial numbers start.
        let least = if world.weather.wraps { u64::MAX - (1 << world.rng.u32(..14)) } else { 0 };
        let (low, high) = (world.rng.u64(least..), world.rng.u64(..));
        Ok((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
    }
}

impl Datagrams for Plug {
    fn now(&self) -> Instant {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        *EPOCH + Duration::from_nanos(self.net.world().now)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        self
    }

    fn poll(&mut self, mut each: impl FnMut(&mut dyn Outlet, Arrival<'_>)) -> bool {
        let mut world = self.net.world();
        let inbox = world.inboxes.get_mut(&self.host).map(std::mem::take).unwrap_or_default();
        let tells_source = world.weather.tells_source;
        drop(world);
        for parcel in &inbox {
            match parcel {
                Parcel::Packet { .. } => unreachable!("it arrives as a datagram"),
                Parcel::Sent(receipt, None) => each(self, Arrival::Delivered(*receipt)),
                Parcel::Sent(receipt, Some(errno)) => {
                    each(self, Arrival::Failed(*receipt, &(*errno).into()))
                }
                Parcel::Bounce(receipt) => each(self, Arrival::Bounced(*receipt)),
                &Parcel::Written { from, data } => {
                    each(self, Arrival::Written(Route(from.into()), 0, data))
                }
                Parcel::Unreachable(quote) => each(self, Arrival::Unreachable(quote)),
                Parcel::Datagram { from, bytes } => {
                    each(self, Arrival::Datagram(bytes, tells_source.then_some(&[*from][..])));
                }
            }
        }
        !inbox.is_empty()
    }

    fn arm(&mut self, at_most: Option<Duration>) -> bool {
        let world = &mut *self.net.world();
        let alarm = at_most.map_or(Nanos::MAX, |delay| world.now + delay.as_nanos() as Nanos);
        world.alarms.insert(self.host, alarm);
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unused_descriptor()
    }
}

/// The engine asks for one, and nobody sleeps on it.
pub fn unused_descriptor() -> BorrowedFd<'static> {
    static FILE: LazyLock<File> = LazyLock::new(|| File::open("/dev/null").unwrap());
    FILE.as_fd()
}
