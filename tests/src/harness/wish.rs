//! What a case asks of discovery, and how its objects are opened.

use weft_api::{
    AvAttr, AvType, Bind, Caps, Info, Mode, MrMode, Order, Progress, QueueAttr, Threading,
    WaitObject,
};

/// The modes that leave a region's key and addresses to the device.
pub const DEVICE_KEYS: MrMode = MrMode::PROV_KEY.union(MrMode::VIRT_ADDR);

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
        hints.domain.mr_mode |= MrMode::ALLOCATED | DEVICE_KEYS;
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

    /// For a case that uses several threads.
    pub fn threaded(self) -> Self {
        self.with(|wish| wish.hints.domain.threading = Threading::SAFE)
    }

    pub fn ordered(self, order: Order) -> Self {
        self.with(|wish| (wish.hints.tx.msg_order, wish.hints.rx.msg_order) = (order, order))
    }

    /// With the caller's keys, and offsets for addresses.
    pub fn by_offset(self) -> Self {
        self.with(|wish| wish.hints.domain.mr_mode -= DEVICE_KEYS)
    }

    pub fn counting(self, counters: &[Bind]) -> Self {
        self.with(|wish| wish.counters = counters.to_vec())
    }

    pub fn at(self, address: &[u8]) -> Self {
        self.with(|wish| wish.address = Some(address.to_vec()))
    }
}
