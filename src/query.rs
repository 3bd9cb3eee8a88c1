//! Asking which providers can do a job.

use std::time::Duration;

use weft_api::{AuthKey, AvType, Mode, MrMode, Order, QueryFlags, Threading};

use crate::{
    Address, AddressFormat, Caps, Connecting, Domain, Endpoint, EndpointType, Errno, Handle, Info,
    Listener, Offer, Progress, Result, raw,
};

/// What a program needs of an endpoint. Whatever it leaves unsaid, the best provider decides.
///
/// ```no_run
/// use weft::{Caps, Query};
///
/// let endpoint = Query::new().provider("shm").caps(Caps::TAGGED | Caps::RMA).open()?;
/// # Ok::<(), weft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    hints: Box<Info>,
    node: Option<String>,
    service: Option<String>,
    flags: QueryFlags,
    peer_timeout: Option<Duration>,
    may_sleep: bool,
}

impl Default for Query {
    fn default() -> Self {
        let mut hints = Box::<Info>::default();
        hints.mode = Mode::CONTEXT | Mode::CONTEXT2 | Mode::RX_CQ_DATA;
        hints.domain.threading = Threading::DOMAIN;
        hints.domain.av_type = AvType::TABLE;
        hints.domain.mr_mode = MrMode::LOCAL
            | MrMode::VIRT_ADDR
            | MrMode::ALLOCATED
            | MrMode::PROV_KEY
            | MrMode::ENDPOINT
            | MrMode::HMEM
            | MrMode::COLLECTIVE;
        Self {
            hints,
            node: None,
            service: None,
            flags: QueryFlags::empty(),
            peer_timeout: None,
            may_sleep: true,
        }
    }
}

impl Query {
    /// Asks for messages on any provider: reliable and unconnected, tagged and untagged.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this provider, such as `shm`, `tcp` or `verbs;ofi_rxm`.
    pub fn provider(mut self, name: &str) -> Self {
        self.hints.fabric.prov_name = Some(name.trim().to_owned());
        self
    }

    /// Only this network, by the name that `fi_info` gives it.
    pub fn fabric(mut self, name: &str) -> Self {
        self.hints.fabric.name = Some(name.trim().to_owned());
        self
    }

    /// Only this interface or device.
    pub fn domain(mut self, name: &str) -> Self {
        self.hints.domain.name = Some(name.trim().to_owned());
        self
    }

    /// This kind of endpoint. [`listen`](Self::listen) and [`connect`](Self::connect) imply
    /// [`EndpointType::MSG`], and the default is otherwise [`EndpointType::RDM`].
    pub fn kind(mut self, kind: EndpointType) -> Self {
        self.hints.endpoint.kind = kind;
        self
    }

    /// Exactly these capabilities. The default is [`Caps::MSG`], with [`Caps::TAGGED`] for
    /// [`EndpointType::RDM`], and for a domain also [`Caps::RMA`].
    pub fn caps(mut self, caps: Caps) -> Self {
        self.hints.caps = caps;
        self
    }

    /// Who drives the endpoint. With [`Caps::RMA`] or [`Caps::ATOMIC`] the default is
    /// [`Progress::AUTO`], so that peers are served while this program does something else.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.hints.domain.progress = progress;
        self
    }

    /// Opens the endpoint at this host and port; port 0 takes a free one. Replaces
    /// [`remote`](Self::remote).
    pub fn local(self, host: &str, port: u16) -> Self {
        self.at(host, port, QueryFlags::SOURCE)
    }

    /// Only interfaces that reach this host, which is also whom [`connect`](Self::connect) asks.
    /// Replaces [`local`](Self::local).
    pub fn remote(self, host: &str, port: u16) -> Self {
        self.at(host, port, QueryFlags::empty())
    }

    /// As [`remote`](Self::remote), for the address of another endpoint or of a listener.
    pub fn remote_address(mut self, format: AddressFormat, address: &[u8]) -> Self {
        self.hints.dest_addr = Some(Address::from(address));
        self.address_format(format)
    }

    /// Only addresses of this format, such as [`AddressFormat::SOCKADDR_IN6`].
    pub fn address_format(mut self, format: AddressFormat) -> Self {
        self.hints.addr_format = format;
        self
    }

    /// Talks only to peers that hold this secret.
    pub fn auth_key(mut self, secret: &[u8]) -> Self {
        self.hints.endpoint.auth_key = AuthKey(secret.to_vec());
        self
    }

    /// How long a peer may be unreachable before its operations fail, in place of
    /// `FI_PEER_TIMEOUT`. Zero is for ever. A provider that is loaded as a plug-in refuses it.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = Some(timeout);
        self
    }

    /// Blocking waits never sleep. That spends a core to save the time it takes to wake up.
    pub fn busy_poll(mut self) -> Self {
        self.may_sleep = false;
        self
    }

    /// Everything that fits, best first. If nothing does, the error says what the nearest lacks.
    pub fn offers(&self) -> Result<Vec<Offer>> {
        let mut hints = Info::clone(&self.hints);
        if hints.endpoint.kind == EndpointType::UNSPEC {
            hints.endpoint.kind = EndpointType::RDM;
        }
        if hints.caps.is_empty() {
            hints.caps = Caps::MSG;
            hints.caps.set(Caps::TAGGED, hints.endpoint.kind == EndpointType::RDM);
        }
        let prefers_auto = hints.domain.progress == Progress::UNSPEC
            && hints.caps.intersects(Caps::RMA | Caps::ATOMIC);
        if prefers_auto {
            hints.domain.progress = Progress::AUTO;
        }
        let (node, service) = (self.node.as_deref(), self.service.as_deref());
        let find = |hints: &Info| -> weft_api::Result<Vec<Info>> {
            let (version, flags, hints) = (raw::common_version(), self.flags, Some(hints));
            let mut offers =
                raw::registry().offers(&raw::Query { version, node, service, flags, hints })?;
            // Its messages are short and keep no order, so it is for those who ask for it.
            offers.sort_by_key(|offer| offer.fabric.name.as_deref() == Some("efa-direct"));
            Ok(offers)
        };
        // A provider that is faster without these orders keeps them only if it is asked to. A
        // domain does not ask, since its batches would then go one access at a time.
        let mut ordered = hints.clone();
        let is_alone = hints.domain.threading == Threading::DOMAIN;
        if hints.caps.contains(Caps::RMA) && hints.endpoint.kind == EndpointType::RDM && is_alone {
            ordered.tx.msg_order = Order::RAR | Order::RAW | Order::WAW | Order::SAW;
        }
        let offers = match find(&ordered) {
            Err(_) if ordered.tx.msg_order != hints.tx.msg_order => find(&hints),
            offers => offers,
        }?;
        let offer = |mut info: Info| {
            info.domain.threading = hints.domain.threading;
            info.endpoint.own_peer_timeout = self.peer_timeout;
            Offer::new(info, self.may_sleep)
        };
        Ok(offers.into_iter().map(offer).collect())
    }

    /// Opens an unconnected endpoint on the best offer.
    pub fn open(&self) -> Result<Endpoint> {
        self.best()?.open()
    }

    /// Opens a domain on the best offer, for pools, leases and endpoints that share them.
    pub fn open_domain(&self) -> Result<Domain> {
        let offer = self.for_domain(Caps::MSG | Caps::TAGGED | Caps::RMA)?.best()?;
        Ok(Domain::open(offer).map_err(|error| error.during("opening a domain"))?)
    }

    /// Opens an endpoint in a domain, with this query's port, key and time-out. The provider, the
    /// interface and the progress are the domain's, and so are the capabilities unless it names fewer.
    pub fn open_in(&self, domain: &Domain) -> Result<Handle> {
        let (whole, mut query) = (domain.info(), self.for_domain(domain.info().caps)?);
        let hints = &mut query.hints;
        let mut names = [
            (&mut hints.fabric.prov_name, &whole.fabric.prov_name),
            (&mut hints.fabric.name, &whole.fabric.name),
            (&mut hints.domain.name, &whole.domain.name),
        ];
        names
            .iter_mut()
            .for_each(|(asked, own)| **asked = asked.take().or_else(|| (**own).clone()));
        (hints.addr_format, hints.domain.progress) = (whole.addr_format, whole.domain.progress);
        let identity = |it: &Info| {
            [it.fabric.prov_name.clone(), it.fabric.name.clone(), it.domain.name.clone()]
        };
        let fits =
            |it: &Offer| identity(it) == identity(whole) && whole.caps.contains(self.hints.caps);
        let offer = query.offers()?.into_iter().find(fits).ok_or_else(|| {
            Errno::EINVAL.because(format!(
                "the query asks for another interface, or for more, than {domain:?} has"
            ))
        })?;
        offer.open_in(domain)
    }

    /// The same query for what several threads use, with `caps` unless it names any.
    fn for_domain(&self, caps: Caps) -> Result<Self> {
        if self.hints.endpoint.kind == EndpointType::MSG {
            return Err(Errno::EINVAL.because("a connection has a domain to itself").into());
        }
        let mut query = self.clone();
        query.hints.domain.threading = Threading::SAFE;
        // A pool serves all endpoints, and so cannot be bound to one.
        query.hints.domain.mr_mode -= MrMode::ENDPOINT;
        if query.hints.caps.is_empty() {
            query.hints.caps = caps;
        }
        Ok(query)
    }

    /// Listens for connections on the best offer.
    pub fn listen(&self) -> Result<Listener> {
        self.clone().kind(EndpointType::MSG).best()?.listen()
    }

    /// Asks the listener named by [`remote`](Self::remote) for a connection, and sends `data` along.
    pub fn connect(&self, data: &[u8]) -> Connecting {
        let offer = self.clone().kind(EndpointType::MSG).best();
        offer.map_or_else(Connecting::failed, |offer| offer.connect(data))
    }

    fn at(mut self, host: &str, port: u16, flags: QueryFlags) -> Self {
        self.node = Some(host.trim().to_owned());
        self.service = (port != 0).then(|| port.to_string());
        self.flags = flags;
        self
    }

    fn best(&self) -> Result<Offer> {
        Ok(self.offers()?.swap_remove(0))
    }
}
