//! The host's EFA devices, and their datagrams.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use weft_api::{
    Access, Address, AddressFormat, Addressing, Domain, EndpointOption, Errno, Info, Result,
};
use weft_ibverbs::sys::*;
use weft_ibverbs::{Context, PairAttr, ProtectionDomain, QueuePair, efa};
use weft_rdma::{
    DatagramDomain, Destination, Dialect, Limits, Policy, Port, SEGMENT_LIMIT, Service, Tuning,
};

use crate::address::Name;
use crate::{options, settings};

/// The service level that `FI_TC_LOW_LATENCY` asks for.
const LOW_LATENCY: u8 = 8;

/// An EFA device, which has one port.
pub struct Adapter {
    pub port: Port,
    source: ibv_gid_entry,
    limits: Limits,
    rma: Access,
    /// Its `EFADV_DEVICE_ATTR_CAPS_*`.
    abilities: u32,
}

impl Adapter {
    fn new(port: &Port) -> Result<Arc<Self>> {
        let context = Context::open(&port.device.name)?;
        let attr = efa::attributes(&context)?;
        let port = Port { attr: context.port(port.number)?, ..port.clone() };
        let has = |ability| attr.device_caps & ability != 0;
        let mut rma = Access::empty();
        rma.set(Access::READ, has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ));
        rma.set(Access::WRITE, has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE));
        let most = Limits::of_port(&port, Service::Scalable);
        let limits = Limits {
            sends: most.sends.min(attr.max_sq_wr.saturating_sub(1) as usize),
            // The driver's `max_qp_wr` is the send queue's, and each segment takes a place here.
            receives: (attr.max_rq_wr / u32::from(attr.max_rq_sge.max(1))) as usize,
            send_segments: SEGMENT_LIMIT.min(attr.max_sq_sge.into()),
            receive_segments: SEGMENT_LIMIT.min(attr.max_rq_sge.into()),
            inline: attr.inline_buf_size.into(),
            rma: if rma.is_empty() { 0 } else { attr.max_rdma_size as usize },
            ..most
        };
        let source = *port.gids.first().ok_or_else(|| Errno::ENODATA.because("it has no GID"))?;
        Ok(Arc::new(Self { port, source, limits, rma, abilities: attr.device_caps }))
    }

    /// The adapters that the user allows, at least one.
    pub fn all(rescan: bool) -> Result<Vec<Arc<Self>>> {
        type Found = Vec<(String, Result<Arc<Adapter>>)>;
        static FOUND: Mutex<Found> = Mutex::new(Vec::new());
        static IS_FORK_SAFE: OnceLock<Result<()>> = OnceLock::new();
        let ports = weft_rdma::ports(rescan)?;
        // Read once: aws-ofi-nccl sets it after its first registration, when it is too late.
        let prepare =
            || settings::FORK_SAFE.get().then(weft_ibverbs::prepare_for_fork).unwrap_or(Ok(()));
        IS_FORK_SAFE.get_or_init(prepare).clone()?;
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if rescan || found.is_empty() {
            *found = ports.iter().map(|port| (port.device.name.clone(), Self::new(port))).collect();
        }
        let chosen = settings::IFACE.get();
        let (mut adapters, mut obstacles) = (Vec::new(), Vec::new());
        for (name, adapter) in found.iter() {
            match adapter {
                Err(error) if error.errno() == Errno::EOPNOTSUPP => {
                    obstacles.push(format!("{name} is not an EFA device"))
                }
                Err(error) => obstacles.push(format!("{name}: {error}")),
                Ok(adapter)
                    if chosen.iter().any(|item| {
                        [name, "all"].iter().any(|word| item.eq_ignore_ascii_case(word))
                    }) =>
                {
                    adapters.push(adapter.clone());
                }
                Ok(_) => obstacles.push(format!("FI_EFA_IFACE leaves out {name}")),
            }
        }
        if adapters.is_empty() {
            Err(Errno::ENODATA.because(obstacles.join("; ")))
        } else {
            Ok(adapters)
        }
    }

    /// The adapter of an offer's domain, or the first if it names none.
    pub fn of_domain(info: &Info) -> Result<Arc<Self>> {
        let name = info.domain.name.as_deref().unwrap_or_default().trim();
        let device = name.rsplit_once('-').map_or(name, |(device, _)| device);
        let mut all = Self::all(false)?.into_iter();
        all.find(|adapter| name.is_empty() || adapter.port.device.name.eq_ignore_ascii_case(device))
            .ok_or_else(|| Errno::ENODEV.because(format!("there is no EFA domain {name:?}")))
    }

    pub fn gid(&self) -> [u8; 16] {
        self.source.gid.raw
    }

    /// Whether it can be told how often to retry a peer that has no receive posted.
    pub fn retries(&self) -> bool {
        self.abilities & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY != 0
    }

    /// Whether a write's immediate data can arrive without a receive, and may.
    pub fn has_unsolicited_writes(&self) -> bool {
        self.abilities & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV != 0
            && settings::USE_UNSOLICITED_WRITE_RECV.get()
    }

    /// Whether it moves device memory, and may.
    pub fn reaches_device_memory(&self) -> bool {
        self.port.reaches_device_memory() && weft_hmem::peer_to_peer_allowed()
    }

    /// Whether the data of an `IBV_WR_*` operation lands in order within each aligned 128 bytes.
    pub fn keeps_lines_in_order(&self, opcode: u32) -> Result<bool> {
        // Only a pair can be asked.
        let domain = ProtectionDomain::new(&Context::open(&self.port.device.name)?)?;
        Ok(efa::queue_pair(PairAttr::minimal(&domain)?, 0, 0, 0)?.keeps_lines_in_order(opcode))
    }

    /// Opens a domain whose endpoints are bare queue pairs.
    pub fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let policy = Policy { dmabuf: self.port.takes_dmabufs, ..Policy::default() };
        Ok(DatagramDomain::open(&self.port, self.clone(), policy, info)?)
    }
}

impl Addressing for Adapter {
    fn format(&self) -> AddressFormat {
        AddressFormat::EFA
    }

    fn address_len(&self) -> Option<usize> {
        Some(Name::LEN)
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        match Name::read(address)? {
            name if name.gid == [0; 16] => {
                Err(Errno::EADDRNOTAVAIL.because(format!("{name} names no device")))
            }
            name => Ok(name.into()),
        }
    }

    fn display(&self, address: &[u8]) -> String {
        Name::read(address)
            .map_or_else(|_| "fi_addr_efa://unknown".to_owned(), |name| name.to_string())
    }
}

impl Dialect for Adapter {
    fn service(&self) -> Service {
        Service::Scalable
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn rma(&self) -> Access {
        self.rma
    }

    fn tuning(&self, info: &Info) -> Tuning {
        options::tuning(self, info)
    }

    fn option(&self, tuning: &Tuning, option: EndpointOption) -> Result<usize> {
        options::of_pair(self, tuning, option)
    }

    fn set_option(
        &self,
        endpoint: (&Info, &mut Tuning),
        option: EndpointOption,
        value: usize,
    ) -> Result<()> {
        options::set_of_pair(self, endpoint, option, value)
    }

    fn open(&self, attr: PairAttr, tuning: Tuning) -> Result<(QueuePair, Address)> {
        let flag = |access, flag| if self.rma.contains(access) { flag } else { 0 };
        let rma = flag(Access::READ, IBV_QP_EX_WITH_RDMA_READ)
            | flag(Access::WRITE, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
        let flags = if tuning.is_unsolicited { EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV } else { 0 };
        let open = |level| efa::queue_pair(attr.clone(), rma, flags, level);
        // Only newer devices have service levels, and none says so.
        let pair = if tuning.wants_low_latency {
            open(LOW_LATENCY).or_else(|_| open(0))
        } else {
            open(0)
        }?;
        // Keys with the top bit set need privilege.
        let key = u128::from_ne_bytes(weft_auth::challenge()?) as u32 >> 1;
        pair.ready_for_datagrams(self.port.number, key, self.retries().then_some(tuning.retries))?;
        let number = u16::try_from(pair.number())
            .map_err(|_| Errno::EOVERFLOW.because("an EFA queue pair's number has 16 bits"))?;
        Ok((pair, Name::new(self.gid(), number, key).into()))
    }

    fn destination(&self, address: &[u8]) -> Result<Destination> {
        let Name { gid, pair, key, .. } = Name::read(address)?;
        let sgid_index = self.source.gid_index as u8;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid },
            sgid_index,
            hop_limit: u8::MAX,
            ..Default::default()
        };
        let path =
            ibv_ah_attr { grh, is_global: 1, port_num: self.port.number, ..Default::default() };
        Ok(Destination { path, pair: pair.into(), key })
    }
}
