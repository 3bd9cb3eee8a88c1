//! The table of features by provider, made from what discovery answers.

use weft_api::{Caps, Flags, Info, Mode, MrMode, Order, Progress, Query, SHARED_CONTEXT, text};

use crate::harness::{hosts, process};
use crate::targets::Target;

fn ask(target: &Target, change: impl FnOnce(&mut Info)) -> Option<Info> {
    let mut hints = Info::default();
    (hints.mode, hints.domain.mr_mode) = (Mode::all(), !(MrMode::BASIC | MrMode::SCALABLE));
    (hints.endpoint.kind, hints.fabric.prov_name) = (target.kind, Some(target.provider.into()));
    change(&mut hints);
    let offers = weft::raw::registry().offers(&Query { hints: Some(&hints), ..Query::default() });
    offers.ok()?.into_iter().find(|offer| offer.fabric.prov_name == hints.fabric.prov_name)
}

type Cell = Box<dyn Fn(&Target) -> String>;

fn grants(change: impl Fn(&mut Info) + 'static) -> Cell {
    Box::new(move |target| if ask(target, &change).is_some() { "yes" } else { "" }.to_owned())
}

fn reports(read: fn(Info) -> String) -> Cell {
    Box::new(move |target| ask(target, |_| {}).map(read).unwrap_or_default())
}

fn size(bytes: usize) -> String {
    if bytes >= 1 << 48 { "any".to_owned() } else { bytes.to_string() }
}

fn sections() -> Vec<(&'static str, Vec<(String, Cell)>)> {
    let named = |name: &str, cell| (name.to_owned(), cell);
    let directions = Caps::READ | Caps::WRITE | Caps::REMOTE_READ | Caps::REMOTE_WRITE;
    let caps = (Caps::all() - directions - Caps::SEND - Caps::RECV).iter_names();
    let caps = caps.map(|(_, cap)| (text::caps(cap), grants(move |hints| hints.caps = cap)));
    let orders = (Order::all() - Order::DATA)
        .iter_names()
        .map(|(_, order)| (text::order(order), grants(move |hints| hints.tx.msg_order = order)));
    let levels = [
        Flags::INJECT_COMPLETE,
        Flags::TRANSMIT_COMPLETE,
        Flags::DELIVERY_COMPLETE,
        Flags::MATCH_COMPLETE,
        Flags::COMMIT_COMPLETE,
    ];
    let levels =
        levels.map(|level| (text::op_flags(level), grants(move |hints| hints.tx.op_flags = level)));
    let progress = vec![
        named("FI_PROGRESS_AUTO", grants(|hints| hints.domain.progress = Progress::AUTO)),
        named("FI_PROGRESS_MANUAL", grants(|hints| hints.domain.progress = Progress::MANUAL)),
        named(
            "Unless asked",
            reports(|info| info.domain.progress.to_string()[12..].to_lowercase()),
        ),
    ];
    let contexts = vec![
        named("Scalable endpoints", grants(|hints| hints.endpoint.rx_ctx_cnt = 2)),
        named("Shared transmit", grants(|hints| hints.endpoint.tx_ctx_cnt = SHARED_CONTEXT)),
        named("Shared receive", grants(|hints| hints.endpoint.rx_ctx_cnt = SHARED_CONTEXT)),
    ];
    let limits = vec![
        named("max_msg_size", reports(|info| size(info.endpoint.max_msg_size))),
        named("inject_size", reports(|info| size(info.tx.inject_size))),
        named("cq_data_size", reports(|info| size(info.domain.cq_data_size))),
        named("iov_limit", reports(|info| size(info.tx.iov_limit))),
        named("rma_iov_limit", reports(|info| size(info.tx.rma_iov_limit))),
        named("Transmit queue", reports(|info| size(info.tx.size))),
        named("Receive queue", reports(|info| size(info.rx.size))),
    ];
    vec![
        ("Capabilities", caps.collect()),
        ("Order", orders.collect()),
        ("Completion levels", levels.into()),
        ("Progress", progress),
        ("Contexts", contexts),
        ("Limits", limits),
    ]
}

pub fn tables(targets: &[Target]) -> String {
    hosts::isolate(true);
    // Whether a host has a GPU is no property of a provider.
    let rows = |rows: Vec<(String, Cell)>| rows.into_iter().filter(|row| row.0 != "FI_HMEM");
    for (name, value) in targets.iter().flat_map(|target| target.env) {
        process::set_env(name, value);
    }
    let line = |first: &str, cell: &dyn Fn(&Target) -> String| {
        format!("| {first} | {} |\n", targets.iter().map(cell).collect::<Vec<_>>().join(" | "))
    };
    let mut page = String::new();
    for (title, section) in sections() {
        page += &format!("\n## {title}\n\n{}", line("", &Target::name));
        page += &line("---", &|_| "---".to_owned());
        page.extend(rows(section).map(|(name, cell)| line(&name, &cell)));
    }
    page
}
