//! Fits a provider's widest offer to an application's hints, by the rules of fi_getinfo(3).
//!
//! What comes out can always be handed back as hints.

use std::fmt::Display;

use super::{Refusal, caps};
use crate::{
    AddressFormat, AvType, Caps, EndpointType, Flags, Handle, Info, Mode, Order, Progress, Query,
    ResourceManagement, SHARED_CONTEXT, Threading, text,
};

/// The attribute, what was asked and what is offered.
struct Mismatch(&'static str, String, String);

type Check = Result<(), Mismatch>;

fn require(holds: bool, name: &'static str, asked: impl Display, offered: impl Display) -> Check {
    if holds { Ok(()) } else { Err(Mismatch(name, asked.to_string(), offered.to_string())) }
}

/// Requires every bit that is asked for to be offered, and names the missing ones.
macro_rules! require_bits {
    ($name:expr, $text:path, asked $asked:expr, offered $offered:expr) => {
        if !$offered.contains($asked) {
            let (missing, offered) = ($text($asked - $offered), $text($offered));
            let missing = text::or_number(missing, ($asked - $offered).bits().into());
            return Err(Mismatch($name, missing, format!("[ {offered} ]")));
        }
    };
}

/// The offer as an application with these hints should see it, or why it is not for them.
pub fn fit(mut offer: Info, query: &Query<'_>) -> Result<Info, Box<Refusal>> {
    let blank = Info::default();
    let hints = query.hints.unwrap_or(&blank);
    let extra = query.hints.map_or_else(caps::requested_without_hints, |_| Caps::empty());
    let outcome = identity(&offer, hints)
        .and_then(|()| capabilities(&mut offer, hints, extra))
        .and_then(|()| modes(&mut offer, query))
        .and_then(|()| limits(&mut offer, hints))
        .and_then(|()| contexts(&mut offer, hints))
        .and_then(|()| behaviour(&mut offer, hints));
    match outcome {
        Ok(()) => Ok(offer),
        Err(Mismatch(attribute, asked, offered)) => Err(Box::new(Refusal {
            provider: offer.fabric.prov_name.unwrap_or_default(),
            domain: Some(offer.domain.name.unwrap_or_default()),
            endpoint: offer.endpoint.kind,
            attribute,
            asked,
            offered,
        })),
    }
}

pub(super) fn format_admits(asked: AddressFormat, offered: AddressFormat) -> bool {
    use AddressFormat as F;
    let is_ip = matches!(offered, F::SOCKADDR_IN | F::SOCKADDR_IN6 | F::SOCKADDR_IP);
    match asked {
        F::UNSPEC => true,
        F::SOCKADDR => is_ip || matches!(offered, F::SOCKADDR | F::SOCKADDR_IB),
        F::SOCKADDR_IP => is_ip,
        _ => asked == offered,
    }
}

fn identity(offer: &Info, hints: &Info) -> Check {
    let (asked, offered) = (hints.endpoint.kind, offer.endpoint.kind);
    require(asked == EndpointType::UNSPEC || asked == offered, "ep_attr.type", asked, offered)?;
    let (asked, offered) = (hints.endpoint.protocol, offer.endpoint.protocol);
    require(asked.0 == 0 || asked == offered, "ep_attr.protocol", asked, offered)?;

    let (asked, offered) = (hints.addr_format, offer.addr_format);
    require(format_admits(asked, offered), "addr_format", asked, offered)?;

    for (name, asked, offered) in [
        ("fabric_attr.name", &hints.fabric.name, &offer.fabric.name),
        ("domain_attr.name", &hints.domain.name, &offer.domain.name),
    ] {
        let [asked, offered] = [asked, offered].map(|name| name.as_deref().unwrap_or("").trim());
        require(asked.is_empty() || asked.eq_ignore_ascii_case(offered), name, asked, offered)?;
    }
    Ok(())
}

/// `extra` is reported too, as far as it is offered.
fn capabilities(offer: &mut Info, hints: &Info, extra: Caps) -> Check {
    let mut widest = offer.caps | (offer.domain.caps & caps::DOMAIN);
    // Once a capability, and still asked for as one by old programs.
    if offer.domain.cq_data_size > 0 {
        widest |= hints.caps & Caps::REMOTE_CQ_DATA;
    }
    let (transmit, receive) = (hints.tx.caps & caps::TRANSMIT, hints.rx.caps & caps::RECEIVE);
    require_bits!("caps", text::caps, asked hints.caps, offered widest);
    require_bits!("tx_attr.caps", text::caps, asked transmit, offered widest);
    require_bits!("rx_attr.caps", text::caps, asked receive, offered widest);
    require_bits!("domain_attr.caps", text::caps, asked hints.domain.caps, offered widest | offer.domain.caps);

    let overall = caps::narrow(widest, hints.caps) | (widest & extra);
    let side = |asked: Caps| if asked.is_empty() { overall } else { caps::narrow(widest, asked) };
    offer.tx.caps = side(transmit) & caps::TRANSMIT;
    offer.rx.caps = side(receive) & caps::RECEIVE;
    offer.caps = overall | offer.tx.caps | offer.rx.caps | (hints.domain.caps & widest);
    offer.domain.caps = (offer.caps & caps::DOMAIN) | hints.domain.caps;
    Ok(())
}

fn modes(offer: &mut Info, query: &Query<'_>) -> Check {
    if let Some(hints) = query.hints {
        for (name, needed, able) in [
            ("mode", offer.mode, hints.mode),
            ("tx_attr.mode", offer.tx.mode, hints.tx.mode),
            ("rx_attr.mode", offer.rx.mode, hints.rx.mode),
            ("domain_attr.mode", offer.domain.mode, hints.domain.mode),
        ] {
            let able: Mode = if able.is_empty() { hints.mode } else { able };
            if !able.contains(needed) {
                let offered = format!("only with {}", text::mode(needed - able));
                return Err(Mismatch(name, format!("[ {} ]", text::mode(able)), offered));
            }
        }
    }
    let needed = caps::needed_mr_mode(offer.domain.mr_mode, offer.caps);
    let able = query.hints.map(|hints| (hints.domain.mr_mode, hints.mode));
    let (mr_mode, mode) = caps::agree_mr_mode(needed, able, query.version).ok_or_else(|| {
        let able = able.unwrap_or_default().0;
        let offered = format!("only with {}", text::mr_mode(needed - able));
        Mismatch("domain_attr.mr_mode", format!("[ {} ]", text::mr_mode(able)), offered)
    })?;
    offer.domain.mr_mode = mr_mode;
    offer.mode |= mode;
    Ok(())
}

/// A provider that moves messages of this size grants a hint of -1, which asks for any size.
const ANY_MESSAGE: usize = (1 << 40) - 1;

fn limits(offer: &mut Info, hints: &Info) -> Check {
    macro_rules! at_most {
        ($($part:ident $c_name:literal: $($field:ident)*;)*) => {$($(
            let (asked, offered) = (hints.$part.$field, offer.$part.$field);
            require(asked <= offered, concat!($c_name, ".", stringify!($field)), asked, offered)?;
        )*)*};
    }
    at_most! {
        tx "tx_attr": inject_size size iov_limit;
        rx "rx_attr": size iov_limit;
        endpoint "ep_attr": protocol_version;
        domain "domain_attr": mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt
            max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx cntr_cnt mr_iov_limit mr_cnt
            max_ep_auth_key max_group_id max_cntr_value max_err_cntr_value max_xpu_ctx_cnt;
    }
    let longest = offer.endpoint.max_msg_size;
    if hints.endpoint.max_msg_size != usize::MAX || longest < ANY_MESSAGE {
        at_most! { endpoint "ep_attr": max_msg_size; }
    }
    if offer.caps.intersects(Caps::RMA | Caps::ATOMIC) {
        let (asked, endpoint) = (&hints.endpoint, &mut offer.endpoint);
        for (asked, offered) in [
            (asked.max_order_raw_size, &mut endpoint.max_order_raw_size),
            (asked.max_order_war_size, &mut endpoint.max_order_war_size),
            (asked.max_order_waw_size, &mut endpoint.max_order_waw_size),
        ] {
            // An order that holds for the longest transfer holds at any size.
            if *offered >= longest.max(1) {
                *offered = asked.max(*offered);
            }
        }
        at_most! {
            tx "tx_attr": rma_iov_limit;
            endpoint "ep_attr": max_order_raw_size max_order_war_size max_order_waw_size;
        }
    }
    Ok(())
}

/// Scalable and shared contexts show only when asked for: Open MPI and OpenSHMEM use any they see.
fn contexts(offer: &mut Info, hints: &Info) -> Check {
    let (asked, domain) = (&hints.domain, &mut offer.domain);
    let counts = [hints.endpoint.tx_ctx_cnt, hints.endpoint.rx_ctx_cnt];
    let scalable = offer.caps.contains(Caps::NAMED_RX_CTX)
        || asked.max_ep_tx_ctx.max(asked.max_ep_rx_ctx) > 1
        || counts.iter().any(|&count| count > 1 && count != SHARED_CONTEXT);
    for (name, count, asked_shared, most, most_shared) in [
        (
            "ep_attr.tx_ctx_cnt",
            counts[0],
            asked.max_ep_stx_ctx,
            &mut domain.max_ep_tx_ctx,
            &mut domain.max_ep_stx_ctx,
        ),
        (
            "ep_attr.rx_ctx_cnt",
            counts[1],
            asked.max_ep_srx_ctx,
            &mut domain.max_ep_rx_ctx,
            &mut domain.max_ep_srx_ctx,
        ),
    ] {
        if count == SHARED_CONTEXT {
            require(*most_shared > 0, name, "FI_SHARED_CONTEXT", "no shared context")?;
        } else {
            require(count <= (*most).max(1), name, count, *most)?;
        }
        if count != SHARED_CONTEXT && asked_shared == 0 {
            *most_shared = 0;
        }
        if !scalable {
            *most = (*most).min(1);
        }
    }
    [offer.endpoint.tx_ctx_cnt, offer.endpoint.rx_ctx_cnt] = counts.map(|count| count.max(1));
    Ok(())
}

/// An order between all reads and writes includes the same within RMA and within atomics.
fn implied(order: Order) -> Order {
    let pairs = [
        (Order::RAR, Order::RMA_RAR | Order::ATOMIC_RAR),
        (Order::RAW, Order::RMA_RAW | Order::ATOMIC_RAW),
        (Order::WAR, Order::RMA_WAR | Order::ATOMIC_WAR),
        (Order::WAW, Order::RMA_WAW | Order::ATOMIC_WAW),
    ];
    pairs.iter().filter(|pair| order.contains(pair.0)).fold(order, |all, pair| all | pair.1)
}

/// Takes the hint if there is one.
fn echo<T: Clone + Default + PartialEq>(offered: &mut T, hint: &T) {
    if *hint != T::default() {
        offered.clone_from(hint);
    }
}

/// What the application chooses: order, default flags, threading, progress and the like.
fn behaviour(offer: &mut Info, hints: &Info) -> Check {
    for (name, offered, asked) in [
        ("tx_attr.msg_order", &mut offer.tx.msg_order, hints.tx.msg_order),
        ("rx_attr.msg_order", &mut offer.rx.msg_order, hints.rx.msg_order),
        ("tx_attr.comp_order", &mut offer.tx.comp_order, hints.tx.comp_order),
        ("rx_attr.comp_order", &mut offer.rx.comp_order, hints.rx.comp_order),
    ] {
        require_bits!(name, text::order, asked asked, offered implied(*offered));
        *offered |= asked;
    }

    let mut levels = Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE;
    let beyond = Flags::DELIVERY_COMPLETE | Flags::MATCH_COMPLETE;
    levels.set(beyond, offer.endpoint.kind != EndpointType::DGRAM);
    levels.set(Flags::COMMIT_COMPLETE, offer.caps.contains(Caps::RMA_PMEM));
    let asked = hints.tx.op_flags & (beyond | Flags::COMMIT_COMPLETE);
    require_bits!("tx_attr.op_flags", text::op_flags, asked asked, offered levels);
    (offer.tx.op_flags, offer.rx.op_flags) = (hints.tx.op_flags, hints.rx.op_flags);

    let (asked, offered) = (hints.endpoint.mem_tag_format, offer.endpoint.mem_tag_format);
    if offer.caps.contains(Caps::TAGGED) && asked.leading_zeros() < offered.leading_zeros() {
        let name = "ep_attr.mem_tag_format";
        return Err(Mismatch(name, format!("{asked:#x}"), format!("{offered:#x}")));
    }
    echo(&mut offer.endpoint.mem_tag_format, &asked);

    let (asked, domain) = (&hints.domain, &mut offer.domain);
    macro_rules! any_known {
        ($($field:ident $default:expr,)*) => {$(
            let name = concat!("domain_attr.", stringify!($field));
            require(asked.$field.name().is_some(), name, asked.$field, domain.$field)?;
            if domain.$field.0 == 0 {
                domain.$field = $default;
            }
            echo(&mut domain.$field, &asked.$field);
        )*};
    }
    let unguarded = domain.resource_mgmt == ResourceManagement::DISABLED;
    let holds = !unguarded || asked.resource_mgmt != ResourceManagement::ENABLED;
    require(holds, "domain_attr.resource_mgmt", asked.resource_mgmt, domain.resource_mgmt)?;
    any_known! {
        threading Threading::SAFE,
        progress Progress::MANUAL,
        control_progress Progress::AUTO,
        resource_mgmt ResourceManagement::ENABLED,
        av_type AvType::UNSPEC,
    }
    echo(&mut domain.tclass, &asked.tclass);
    echo(&mut domain.auth_key, &asked.auth_key);
    echo(&mut offer.tx.tclass, &hints.tx.tclass);
    echo(&mut offer.endpoint.auth_key, &hints.endpoint.auth_key);
    if matches!(hints.handle, Some(Handle::Listener(_))) {
        offer.handle.clone_from(&hints.handle);
    }
    Ok(())
}
