use proptest::prelude::*;

use super::*;
use crate::*;

/// A provider that offers one endpoint; as a layer, one over each connected endpoint below.
struct Model {
    name: &'static str,
    role: Role,
    kinds: &'static [EndpointType],
    version: Version,
    api: Version,
}

fn model(name: &'static str, role: Role, kinds: &'static [EndpointType]) -> Model {
    Model { name, role, kinds, version: Version::PROVIDER, api: Version::API }
}

fn widest(kind: EndpointType) -> Info {
    let known = Caps::all().iter_names().fold(Caps::empty(), |all, (_, cap)| all | cap);
    let mut info = Info { caps: known - Caps::RMA_PMEM - Caps::REMOTE_CQ_DATA, ..Info::default() };
    info.endpoint.kind = kind;
    info.endpoint.mem_tag_format = u64::MAX;
    info.tx.msg_order = Order::SAS | Order::RAW;
    info.tx.inject_size = 64;
    info.domain.name = Some("lo".into());
    (info.domain.max_ep_tx_ctx, info.domain.max_ep_rx_ctx) = (8, 8);
    (info.domain.max_ep_stx_ctx, info.domain.max_ep_srx_ctx) = (8, 8);
    info
}

impl Provider for Model {
    fn name(&self) -> &str {
        self.name
    }

    fn version(&self) -> Version {
        self.version
    }

    fn api_version(&self) -> Version {
        self.api
    }

    fn role(&self) -> Role {
        self.role
    }

    fn offers(&self, _: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        if self.role == Role::Core {
            return Ok(self.kinds.iter().copied().map(widest).collect());
        }
        let mut hints = Info::default();
        hints.endpoint.kind = self.kinds[0];
        let mut lower = below.offers(&Query { hints: Some(&hints), ..Query::default() })?;
        lower.truncate(if self.role == Role::Layer { usize::MAX } else { 1 });
        let over = |lower: Info| Info { fabric: lower.fabric, ..widest(EndpointType::RDM) };
        Ok(lower.into_iter().map(over).collect())
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        match self.role {
            Role::Layer => below.fabric(attr).map_err(|error| error.during(self.name)),
            _ => Err(Errno::EIO.because(self.name)),
        }
    }
}

fn registry() -> Registry {
    use EndpointType as E;
    let mut builder = Registry::builder();
    for provider in [
        model("lnx", Role::Composite, &[E::RDM]),
        model("ofi_rxd", Role::Layer, &[E::DGRAM]),
        model("ofi_rxm", Role::Layer, &[E::MSG]),
        model("udp", Role::Core, &[E::DGRAM]),
        model("shm", Role::Core, &[E::RDM]),
        model("tcp", Role::Core, &[E::RDM, E::MSG]),
    ] {
        builder.provider(Arc::new(provider));
    }
    builder.build()
}

fn names(selection: &str) -> String {
    let mut hints = Info::default();
    hints.fabric.prov_name = Some(selection.into());
    let answer = registry().explain(&Query { hints: Some(&hints), ..Query::default() }).unwrap();
    let mut names: Vec<_> = answer.offers.into_iter().filter_map(|o| o.fabric.prov_name).collect();
    names.dedup();
    names.join(" ")
}

fn fitted(offer: Info, hints: &Info, version: Version) -> Result<Info, Box<Refusal>> {
    fit(offer, &Query { hints: Some(hints), version, ..Query::default() })
}

#[test]
fn names_choose_and_rank_stacks_of_providers() {
    for (selection, expected) in [
        ("", "tcp tcp;ofi_rxm udp;ofi_rxd shm udp"),
        ("tcp", "tcp tcp;ofi_rxm"),
        (" TCP ; rxm ", "tcp;ofi_rxm"),
        ("tcp;^ofi_rxm", "tcp"),
        ("ofi_rxd", "udp;ofi_rxd"),
        ("udp, shm", "udp;ofi_rxd shm udp"),
        ("^tcp,lnx", "udp;ofi_rxd shm udp"),
        ("^tcp;ofi_rxm", "tcp udp;ofi_rxd shm udp"),
        ("^ofi_rxm;^udp", "tcp shm"),
        ("lnx", "lnx"),
        ("sockets", "sockets"),
        ("shm;ofi_rxm", ""),
    ] {
        assert_eq!(names(selection), expected, "{selection:?}");
    }
}

#[test]
fn an_answer_handed_back_brings_no_layer_over_its_provider() {
    let names = |hints: &Info| -> Vec<_> {
        let offers = registry().offers(&Query { hints: Some(hints), ..Query::default() }).unwrap();
        offers.into_iter().filter_map(|offer| offer.fabric.prov_name).collect()
    };
    let mut hints = registry().offers(&Query::default()).unwrap().remove(0);
    assert_eq!(names(&hints), ["tcp"]);
    hints.caps = Caps::TAGGED;
    assert_eq!(names(&hints), ["tcp", "tcp;ofi_rxm"]);
}

#[test]
fn a_layered_name_opens_each_provider_in_turn() {
    let open = |name: &str| {
        let attr = FabricAttr { prov_name: Some(name.into()), ..FabricAttr::default() };
        registry().fabric(&attr).err().unwrap()
    };
    assert_eq!(open("tcp;ofi_rxm").reason(), Some("ofi_rxm: tcp"));
    assert_eq!(open("sockets").reason(), Some("tcp"));
    assert_eq!(open("ofi_rxm").errno(), Errno::ENODEV);
    assert_eq!(open("psm9").errno(), Errno::ENODEV);
}

#[test]
fn every_version_up_to_ours_is_answered() {
    let ask = |major, minor| {
        registry().offers(&Query { version: Version::new(major, minor), ..Query::default() })
    };
    assert_eq!(ask(0, 0).unwrap()[0].domain.mr_mode, MrMode::SCALABLE);
    assert_eq!(ask(1, 5).unwrap()[0].domain.mr_mode, MrMode::empty());
    assert_eq!(ask(1, 22).unwrap()[0].fabric.api_version, Version::new(1, 22));
    assert_eq!(ask(2, 8).unwrap_err().errno(), Errno::ENOSYS);
}

#[test]
fn of_two_providers_with_one_name_the_rules_pick_one() {
    let winner = |loaded: &[(u16, Origin)]| {
        let tcp = |major, minor| {
            Arc::new(Model { version: Version::new(major, minor), ..model("tcp", Role::Core, &[]) })
        };
        let (mut builder, built_in) = (Registry::builder(), tcp(206, 0));
        builder.provider(built_in.clone());
        for &(major, origin) in loaded {
            builder.loaded(tcp(major, 0), origin).unwrap();
        }
        let winner = builder.build().provider("tcp").unwrap();
        (winner.version().major(), std::ptr::addr_eq(&*winner, &*built_in))
    };
    assert_eq!(winner(&[(202, Origin::Found)]), (206, true));
    assert_eq!(winner(&[(206, Origin::Found)]), (206, false));
    assert_eq!(winner(&[(1, Origin::Ranked), (300, Origin::Ranked)]), (1, false));
    assert_eq!(winner(&[(300, Origin::Ranked), (2, Origin::Preferred)]), (2, false));
}

#[test]
fn an_old_plug_in_answers_only_old_queries() {
    let old = |minor| {
        let psm = model("psm3", Role::Core, &[EndpointType::RDM]);
        Arc::new(Model { api: Version::new(1, minor), ..psm })
    };
    let mut builder = Registry::builder();
    assert!(builder.loaded(old(2), Origin::Found).unwrap_err().to_string().contains("API 1.2"));
    builder.loaded(old(18), Origin::Found).unwrap();
    let registry = builder.build();
    assert!(registry.offers(&Query { version: Version::new(1, 18), ..Query::default() }).is_ok());
    let refusal = registry.explain(&Query::default()).unwrap().refusals.remove(0);
    assert_eq!(refusal.to_string(), "psm3: API version: asked for 2.7, offered 1.18");
}

#[test]
fn a_refusal_names_the_attribute_and_both_values() {
    let mut hints = Info::default();
    hints.fabric.prov_name = Some("shm".into());
    hints.tx.inject_size = 65;
    let error = registry().offers(&Query { hints: Some(&hints), ..Query::default() }).unwrap_err();
    let reason = "shm (lo, FI_EP_RDM): tx_attr.inject_size: asked for 65, offered 64";
    assert_eq!(error, Errno::ENODATA.because(format!("no provider matches; {reason}")));
}

#[test]
fn what_changes_a_clients_path_shows_only_on_request() {
    let plain = fit(widest(EndpointType::RDM), &Query::default()).unwrap();
    assert!(!plain.caps.intersects(caps::ON_REQUEST));
    assert_eq!((plain.domain.max_ep_tx_ctx, plain.domain.max_ep_stx_ctx), (1, 0));

    let mut hints = Info { caps: Caps::TAGGED | Caps::SEND | Caps::HMEM, ..Info::default() };
    (hints.endpoint.tx_ctx_cnt, hints.endpoint.rx_ctx_cnt) = (SHARED_CONTEXT, 3);
    let asked = fitted(widest(EndpointType::RDM), &hints, Version::API).unwrap();
    assert!(asked.caps.contains(hints.caps));
    assert!(!asked.caps.intersects(Caps::MSG | Caps::RECV | Caps::DIRECTED_RECV | Caps::SOURCE));
    assert_eq!((asked.domain.max_ep_rx_ctx, asked.domain.max_ep_stx_ctx), (8, 8));
    assert_eq!((asked.endpoint.tx_ctx_cnt, asked.endpoint.rx_ctx_cnt), (SHARED_CONTEXT, 3));
}

#[test]
fn any_size_is_granted_where_no_transfer_is_too_long() {
    let mut offer = widest(EndpointType::RDM);
    let longest = 1 << 40;
    (offer.endpoint.max_msg_size, offer.endpoint.max_order_raw_size) = (longest, longest);
    offer.endpoint.max_order_war_size = 1024;
    let mut hints = Info::default();
    (hints.endpoint.max_msg_size, hints.endpoint.max_order_raw_size) = (usize::MAX, usize::MAX);
    let answer = fitted(offer.clone(), &hints, Version::API).unwrap().endpoint;
    assert_eq!((answer.max_msg_size, answer.max_order_raw_size), (longest, usize::MAX));

    hints.endpoint.max_order_war_size = usize::MAX;
    let refused = |offer| fitted(offer, &hints, Version::API).unwrap_err().attribute;
    assert_eq!(refused(offer.clone()), "ep_attr.max_order_war_size");
    offer.endpoint.max_msg_size = 1472;
    assert_eq!(refused(offer), "ep_attr.max_msg_size");
}

#[test]
fn registration_modes_are_agreed_in_both_generations() {
    use MrMode as M;
    let verbs = M::LOCAL | M::VIRT_ADDR | M::ALLOCATED | M::PROV_KEY;
    let (old, new, none) = (Version::new(1, 4), Version::API, M::empty());
    for (needs, able, mode, version, expected) in [
        (none, !M::from_bits_retain(3), Mode::empty(), new, Some(none)),
        (none, M::BASIC, Mode::empty(), new, Some(M::BASIC)),
        (none, none, Mode::empty(), old, Some(M::SCALABLE)),
        (verbs | M::HMEM, M::all(), Mode::empty(), new, Some(verbs)),
        (verbs, verbs - M::LOCAL, Mode::LOCAL_MR, new, None),
        (verbs, none, Mode::LOCAL_MR, old, Some(M::BASIC)),
        (verbs, M::BASIC, Mode::empty(), old, None),
        (verbs, M::SCALABLE, Mode::LOCAL_MR, old, None),
    ] {
        let (mut offer, mut hints) = (widest(EndpointType::MSG), Info { mode, ..Info::default() });
        (offer.domain.mr_mode, hints.domain.mr_mode) = (needs, able);
        let agreed = fitted(offer, &hints, version).ok().map(|info| info.domain.mr_mode);
        assert_eq!(agreed, expected, "{needs:?} with {able:?} at {version}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_answer_has_what_was_asked_and_can_be_asked_again(
        caps in any::<[u64; 3]>(), needs in 0u32..1 << 12, able in 0u32..1 << 12, lavish: bool,
        threading in 0u32..6, contexts in 0usize..9, minor in 0u16..23,
    ) {
        let mut offer = widest(EndpointType::RDM);
        offer.domain.mr_mode = MrMode::from_bits_retain(needs & able & !3);
        let [caps, tx, sparse] = caps.map(|bits| Caps::from_bits_retain(bits) & offer.caps);
        let mut hints = Info { caps: caps & sparse, mode: Mode::all(), ..Info::default() };
        hints.tx.caps = if lavish { tx & sparse } else { Caps::empty() };
        hints.domain.mr_mode = MrMode::from_bits_retain(able);
        hints.domain.threading = Threading(threading);
        hints.endpoint.rx_ctx_cnt = contexts;
        let version = Version::new(1, minor);
        let Ok(answer) = fitted(offer.clone(), &hints, version) else {
            prop_assert!(minor < 5 || able & 3 != 0, "only the legacy modes can refuse these");
            return Ok(());
        };
        prop_assert!(answer.caps.contains(hints.caps | answer.tx.caps | answer.rx.caps));
        prop_assert!((hints.caps | hints.tx.caps).contains(answer.caps & caps::ON_REQUEST));
        prop_assert!(threading == 0 || answer.domain.threading == Threading(threading));
        let again = fitted(offer, &answer, version);
        prop_assert!(again.as_ref().is_ok_and(|again| again.caps.contains(answer.caps)), "{again:?}");
    }
}
