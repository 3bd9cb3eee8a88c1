//! The life of a connection. The service thread reads the connection manager's events, so the
//! polling path makes no system call.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{Addressing, Errno, Error, Event, EventFailure, Result, Token};
use weft_domain::{Cursor, Endpoints, Events, Id, IdMap, Resources, Upkeep};
use weft_ibverbs::cm::{self, Terms};
use weft_ibverbs::sys::*;
use weft_inspect::{Record, record};
use weft_rdma::{Notice, PairId, Port, QueueOwner, Queues};
use weft_runtime::service::Layer;

use super::private_data::{landmark_in, unwrap, wrap};
use crate::settings;

/// InfiniBand's reasons for a rejection.
const NOBODY_LISTENS: i32 = 8;
const REFUSED_BY_APPLICATION: i32 = 28;

/// What a peer's request or answer says of it.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// The most that this side may ask.
    terms: Terms,
    landmark: Option<rdma_t>,
}

impl Peer {
    pub fn of(event: &cm::Event) -> Self {
        Self { terms: event.terms, landmark: landmark_in(&event.data) }
    }
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Idle,
    /// Made from a peer's request.
    Requested(Peer),
    /// Looking for the peer, with the data to send it.
    Resolving(Vec<u8>),
    Connecting,
    Accepting(Peer),
    Connected,
    Ended(Error),
}

#[derive(Default)]
pub(super) struct Connection {
    pub id: Option<cm::Id>,
    pub pair: Option<PairId>,
    pub stage: Stage,
    pub events: Option<Arc<Events>>,
    pub token: Token,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub shares_receives: bool,
    pub peer_timeout: Option<Duration>,
    /// Whether the peer is given up, so that closing does not wait for it.
    pub is_evicted: bool,
}

/// What the device can do for a connection.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    /// The most reads that it serves, and starts, at once on one pair.
    reads: (u8, u8),
    /// How often it sends a packet again. To Soft-RoCE, 7 means for ever.
    retries: u8,
}

impl Abilities {
    pub fn of(port: &Port) -> Self {
        // 255 would ask librdmacm to choose.
        let depth = |most: i32| most.clamp(0, 254) as u8;
        let reads = (depth(port.limits.max_qp_rd_atom), depth(port.limits.max_qp_init_rd_atom));
        Self { reads, retries: if port.is_soft_roce() { 6 } else { 7 } }
    }
}

/// A worker's connections, by their labels.
pub(super) struct Connections {
    pub queues: Queues,
    pub all: IdMap<Connection>,
    device: Abilities,
}

impl Connection {
    fn parts(&self) -> Result<(&cm::Id, PairId)> {
        match (&self.stage, &self.id, self.pair) {
            (Stage::Ended(cause), ..) => Err(cause.clone()),
            (_, Some(id), Some(pair)) => Ok((id, pair)),
            _ => Err(Errno::EOPBADSTATE.because("the endpoint is not enabled")),
        }
    }
}

/// Shortens the path's wait for an acknowledgement, 4.096 µs times two to that power, until the
/// device's tries only just last as long as `limit`. A longer one would slow recovery from a loss.
fn ack_timeout(of_path: u8, retries: u8, limit: Option<Duration>) -> u8 {
    let Some(each) = limit.map(|limit| limit / (u32::from(retries) + 1)) else { return of_path };
    (1..of_path.min(32))
        .find(|&power| Duration::from_nanos(4096 << power) >= each)
        .unwrap_or(of_path)
}

impl Connections {
    pub fn new(queues: Queues, device: Abilities) -> Self {
        Self { queues, all: IdMap::default(), device }
    }

    /// Lets a new pair take receives. It answers a request with the vendor's options that both
    /// sides have, which the device settles at the change of state.
    pub fn prepare(&self, key: Id) -> Result<()> {
        let (id, pair) = self.all[key].parts()?;
        let (pair, asked) = (self.queues.device(pair)?, id.peer_options()?);
        if asked.vendor_id != 0 {
            pair.agree_to(asked)?;
        }
        self.advance(key, &[IBV_QPS_INIT])?;
        pair.vendor_options().map_or(Ok(()), |options| id.offer_options(options))
    }

    /// Moves a connection's pair through `IBV_QPS_*` states.
    fn advance(&self, key: Id, states: &[u32]) -> Result<()> {
        let (id, pair) = self.all[key].parts()?;
        states.iter().try_for_each(|&state| {
            let (mut attr, mask) = id.pair_attributes(state)?;
            attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(self.device.reads.0);
            attr.max_rd_atomic = attr.max_rd_atomic.min(self.device.reads.1);
            attr.retry_cnt = attr.retry_cnt.min(self.device.retries);
            attr.timeout = ack_timeout(attr.timeout, attr.retry_cnt, self.all[key].peer_timeout);
            attr.min_rnr_timer = settings::MIN_RNR_TIMER.get() as u8;
            attr.ah_attr.sl =
                settings::SERVICE_LEVEL.get().map_or(attr.ah_attr.sl, |level| level as u8);
            self.queues.device(pair)?.modify(attr, mask)
        })
    }

    fn terms(&self, key: Id) -> Result<Terms> {
        let connection = &self.all[key];
        let pair = self.queues.device(connection.parts()?.1)?.number();
        Ok(Terms {
            pair,
            reads_in: self.device.reads.0,
            reads_out: self.device.reads.1,
            shared: connection.shares_receives,
        })
    }

    pub fn connect(&mut self, key: Id, peer: SocketAddr, data: &[u8]) -> Result<()> {
        let data = wrap(data, self.queues.landmark())?;
        let connection = &mut self.all[key];
        let (id, _) = connection.parts()?;
        match connection.stage {
            Stage::Idle => id.resolve_address(peer)?,
            Stage::Connected => return Err(Errno::EISCONN.into()),
            _ => return Err(Errno::EOPBADSTATE.because("the endpoint has a connection under way")),
        }
        (connection.stage, connection.peer) = (Stage::Resolving(data), Some(peer));
        Ok(())
    }

    pub fn accept(&mut self, key: Id, data: &[u8]) -> Result<()> {
        let (own, data) = (self.terms(key)?, wrap(data, self.queues.landmark())?);
        let Stage::Requested(peer) = self.all[key].stage else {
            return Err(Errno::EOPBADSTATE.because("the endpoint has no request to accept"));
        };
        self.advance(key, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
        let (reads_in, reads_out) =
            (own.reads_in.min(peer.terms.reads_in), own.reads_out.min(peer.terms.reads_out));
        self.all[key].parts()?.0.accept(Terms { reads_in, reads_out, ..own }, &data)?;
        self.all[key].stage = Stage::Accepting(peer);
        Ok(())
    }

    fn establish(&mut self, key: Id, peer: Peer, data: Vec<u8>) {
        let Connection { stage, pair: Some(pair), events: Some(events), token, .. } =
            &mut self.all[key]
        else {
            return;
        };
        // iWARP's drivers do not agree on which of the two figures is whose.
        let reads = peer.terms.reads_out.min(peer.terms.reads_in).min(self.device.reads.1);
        self.queues.set_ready(*pair, reads, peer.landmark);
        *stage = Stage::Connected;
        events.push(Event::Connected { source: *token, data });
    }

    /// Ends a connection without an event, and gives the stage that it was in.
    pub fn end(&mut self, resources: &mut Resources, key: Id, cause: &Error) -> Stage {
        let connection = &mut self.all[key];
        if let Stage::Ended(earlier) = &connection.stage {
            return Stage::Ended(earlier.clone());
        }
        if let Some(pair) = connection.pair {
            self.queues.end(resources, pair, cause.clone());
        }
        // Dropping the identifier is enough to withdraw or refuse a request.
        if let (Some(id), Stage::Connected) = (connection.id.take(), &connection.stage) {
            _ = id.disconnect();
        }
        std::mem::replace(&mut connection.stage, Stage::Ended(cause.clone()))
    }

    /// Ends a connection at the application's wish. Programs wait for the event on this side too.
    pub fn shut_down(&mut self, resources: &mut Resources, key: Id) {
        let stage =
            self.end(resources, key, &Errno::ESHUTDOWN.because("the connection was shut down"));
        if let (Stage::Connected, Connection { events: Some(events), token, .. }) =
            (stage, &self.all[key])
        {
            events.push(Event::Shutdown { source: *token });
        }
    }

    #[cold]
    fn fail(&mut self, resources: &mut Resources, key: Id, cause: Error, data: Vec<u8>) {
        let cause = match self.all[key].peer {
            Some(peer) => cause.during(format_args!("the connection with {peer}")),
            None => cause,
        };
        let stage = self.end(resources, key, &Errno::ENOTCONN.because(cause.to_string()));
        let Connection { events: Some(events), token: source, .. } = &self.all[key] else { return };
        match stage {
            Stage::Connected => {
                tracing::debug!("{cause}");
                events.push(Event::Shutdown { source: *source });
            }
            Stage::Resolving(_) | Stage::Connecting | Stage::Accepting(_) => {
                events.fail(EventFailure::new(*source, cause, data));
            }
            Stage::Idle | Stage::Requested(_) | Stage::Ended(_) => {}
        }
    }

    fn follow(&mut self, key: Id, event: &cm::Event) -> Result<()> {
        // An event may have been on its way when its connection gave up the identifier.
        let Some(connection) = self.all.get(key).filter(|it| it.id.is_some()) else {
            return Ok(());
        };
        let reason = Errno::from_raw(event.status);
        match (event.kind, &connection.stage) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Stage::Resolving(_)) => {
                connection.parts()?.0.resolve_route()?
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Stage::Resolving(data)) => {
                connection.parts()?.0.connect(self.terms(key)?, data)?;
                self.all[key].stage = Stage::Connecting;
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Stage::Connecting) => {
                let (id, pair) = connection.parts()?;
                self.queues.device(pair)?.agree_to(id.peer_options()?)?;
                self.advance(key, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
                id.establish()?;
                self.establish(key, Peer::of(event), unwrap(&event.data));
            }
            (RDMA_CM_EVENT_ESTABLISHED, Stage::Connecting) => {
                self.establish(key, Peer::of(event), unwrap(&event.data))
            }
            (RDMA_CM_EVENT_ESTABLISHED, &Stage::Accepting(peer)) => {
                self.establish(key, peer, Vec::new())
            }
            (RDMA_CM_EVENT_REJECTED, _) => {
                return Err(Errno::ECONNREFUSED.because(match event.status {
                    NOBODY_LISTENS => "nobody listens there".to_owned(),
                    REFUSED_BY_APPLICATION => "the peer rejected it".to_owned(),
                    other => format!("the peer refused it, with reason {other}"),
                }));
            }
            (RDMA_CM_EVENT_ADDR_ERROR, _) => {
                return Err(
                    Errno::EHOSTUNREACH.because(format!("its address was not found: {reason}"))
                );
            }
            (RDMA_CM_EVENT_ROUTE_ERROR, _) => {
                return Err(Errno::ENETUNREACH.because(format!("no route was found: {reason}")));
            }
            (RDMA_CM_EVENT_UNREACHABLE, _) => {
                return Err(Errno::ETIMEDOUT.because("the peer does not answer"));
            }
            (RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                return Err(Errno::ECONNABORTED.because(format!("the handshake failed: {reason}")));
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) => return Err(Errno::ECONNRESET.into()),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
                return Err(Errno::ENODEV.because("the device was removed"));
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn take_notices(&mut self, resources: &mut Resources) {
        while let Some((key, notice)) = self.queues.next_notice() {
            match (notice, &self.all[key]) {
                (Notice::Broken(cause), _) => self.fail(resources, key, cause, Vec::new()),
                // Data can overtake the handshake's last message, and must not overtake its event.
                (
                    Notice::FirstData,
                    &Connection { stage: Stage::Accepting(peer), id: Some(ref id), .. },
                ) => {
                    _ = id.data_arrived();
                    self.establish(key, peer, Vec::new());
                }
                (Notice::FirstData, _) => {}
            }
        }
    }
}

impl QueueOwner for Connections {
    #[inline]
    fn queues(&mut self) -> &mut Queues {
        &mut self.queues
    }
}

impl Endpoints for Connections {
    fn absorb(&mut self, other: Self, resources: &mut Resources) {
        self.queues.absorb(other.queues, resources);
        self.all.absorb(other.all);
    }

    #[inline]
    fn progress(&mut self, resources: &mut Resources) {
        self.queues.progress(resources);
        self.take_notices(resources);
    }

    fn upkeep(&mut self, resources: &mut Resources, _now: Instant) -> Upkeep {
        while let Some((key, event)) = self.queues.next_connection_event() {
            if let Err(cause) = self.follow(key, &event) {
                let explained = event.kind == RDMA_CM_EVENT_REJECTED
                    && !(1..REFUSED_BY_APPLICATION).contains(&event.status);
                self.fail(
                    resources,
                    key,
                    cause,
                    if explained { unwrap(&event.data) } else { Vec::new() },
                );
            }
        }
        self.queues.upkeep(resources);
        self.take_notices(resources);
        Upkeep::default()
    }

    fn arm(&mut self, resources: &mut Resources) -> bool {
        let idle = self.queues.arm(resources);
        self.take_notices(resources);
        idle
    }

    fn part(&mut self, resources: &mut Resources, layer: Layer, now: Instant) -> Option<Duration> {
        if layer != Layer::Lower {
            return None;
        }
        // A peer that has hung up ends the wait for it.
        self.queues.fetch_events();
        self.upkeep(resources, now);
        self.queues.part(resources, now)
    }

    fn ids(&self) -> Vec<Id> {
        self.all.iter().map(|(id, _)| id).collect()
    }

    fn describe(
        &self,
        (_, addressing): (&Resources, &dyn Addressing),
        (id, _): (Id, Cursor),
        records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        let connection = self.all.get(id)?;
        let display = |socket: Option<SocketAddr>| {
            socket.map(|it| addressing.display(&weft_api::Address::from(it))).unwrap_or_default()
        };
        let endpoint = self.queues.describe(connection.pair?, display(connection.local));
        let operations = endpoint.transmits;
        records.push(Record::Endpoint(record::Endpoint { transmits: 0, ..endpoint }));
        let (state, setback) = match &connection.stage {
            Stage::Idle => return None,
            Stage::Connected => (record::LinkState::Open, None),
            Stage::Ended(cause) => (record::LinkState::Closing, Some(cause.to_string())),
            _ => (record::LinkState::Connecting, None),
        };
        let peer = record::Peer { address: display(connection.peer), incarnation: None };
        let link = record::Link { peer, state, setback, operations, ..record::Link::default() };
        records.push(Record::Link(link));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_peer_timeout_shortens_the_devices_and_a_long_one_does_not() {
        let seconds = [Some(1), Some(4), Some(120), None].map(|it| it.map(Duration::from_secs));
        assert_eq!(seconds.map(|limit| ack_timeout(19, 7, limit)), [15, 17, 19, 19]);
    }
}
