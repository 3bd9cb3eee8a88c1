//! What a case asks of discovery, and how its objects are opened.

use weft_api::{
    AvAttr, AvType, Bind, Caps, EndpointType, Info, MemoryKind, Mode, MrMode, Order, Progress,
    Query, QueueAttr, Result, Threading, WaitObject,
};

use super::job::Job;
use super::memory::{self, Memory};

#[derive(Clone)]
pub struct Wish {
    pub hints: Info,
    pub queue: QueueAttr,
    pub bind: Bind,
    pub vector: AvAttr,
    /// What each counter of the endpoint counts.
    pub counters: Vec<Bind>,
    /// Registration modes to use although the provider does not need them.
    pub mr_mode: MrMode,
    /// The endpoint's own address.
    pub address: Option<Vec<u8>>,
}

impl From<Caps> for Wish {
    fn from(caps: Caps) -> Self {
        let mut hints = Info::default();
        hints.caps = caps;
        hints.mode = Mode::CONTEXT | Mode::CONTEXT2 | Mode::RX_CQ_DATA;
        hints.domain.mr_mode = MrMode::LOCAL | MrMode::HMEM | MrMode::ENDPOINT;
        hints.domain.mr_mode |= MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
        hints.domain.threading = Threading::DOMAIN;
        hints.domain.progress = Progress::MANUAL;
        Self {
            hints,
            queue: QueueAttr::default(),
            bind: Bind::SEND | Bind::RECV,
            vector: AvAttr::new(AvType::TABLE),
            counters: Vec::new(),
            mr_mode: MrMode::empty(),
            address: None,
        }
    }
}

impl Wish {
    pub fn new(caps: Caps) -> Self {
        caps.into()
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn waiting(self, wait: WaitObject) -> Self {
        self.with(|wish| wish.queue.wait = wait)
    }

    pub fn ordered(self, order: Order) -> Self {
        self.with(|wish| (wish.hints.tx.msg_order, wish.hints.rx.msg_order) = (order, order))
    }

    pub fn counting(self, counters: &[Bind]) -> Self {
        self.with(|wish| wish.counters = counters.to_vec())
    }

    pub fn at(self, address: &[u8]) -> Self {
        self.with(|wish| wish.address = Some(address.to_vec()))
    }
}

impl Job<'_> {
    pub fn memory(&self) -> &'static dyn Memory {
        memory::named(&self.options.memory[self.rank % self.options.memory.len()])
    }

    /// The first offer of exactly the provider under test.
    pub fn discover(&self, wish: &Wish, query: Query<'_>) -> Result<Info> {
        let (mut hints, name) = (wish.hints.clone(), self.target.provider);
        hints.fabric.prov_name = Some(name.to_owned());
        hints.endpoint.kind = self.target.kind;
        if self.target.kind != EndpointType::DGRAM {
            hints.tx.msg_order |= Order::SAS;
            hints.rx.msg_order |= Order::SAS;
        }
        hints.caps.set(Caps::HMEM, self.memory().kind() != MemoryKind::SYSTEM);
        let registry = weft::raw::registry();
        let newest = registry.provider(name).map(|provider| provider.api_version());
        let version = newest.map_or(query.version, |newest| newest.min(query.version));
        let offers = registry.offers(&Query { hints: Some(&hints), version, ..query })?;
        let exact =
            offers.into_iter().find(|offer| offer.fabric.prov_name.as_deref() == Some(name));
        let mut info = exact.ok_or(weft_api::Errno::ENODATA.because("only layers over it do"))?;
        info.domain.mr_mode |= wish.mr_mode;
        if let Some(address) = &wish.address {
            info.src_addr = Some(address[..].into());
        }
        Ok(info)
    }

    /// An offer for the wish; without one the case is skipped.
    #[track_caller]
    pub fn offer(&self, wish: &Wish) -> Info {
        match self.discover(wish, Query::default()) {
            Ok(info) => info,
            Err(error) => self.lacks(error),
        }
    }
}
