//! The flags, enumerations and error codes of `weft_api`, under their C names.

use weft_api::*;

use crate::c::{define, enumeration};

macro_rules! enumerations {
    ($($header:ident { $($type:ident $name:literal)* })*) => {
        /// The C type of one of `weft_api`'s enumerations, if C names it.
        pub fn enum_type(rust: &str) -> Option<&'static str> {
            match rust {
                $($(stringify!($type) if !$name.is_empty() => Some(concat!("enum ", $name)),)*)*
                _ => None,
            }
        }

        $(pub fn $header() -> String {
            [$(enumeration($name, $type::ALL.iter().map(|it| (it.1, it.0.0.into())))),*].concat()
        })*
    };
}

enumerations! {
    attributes {
        AddressFormat ""
        Protocol ""
        EndpointType "fi_ep_type"
        AvType "fi_av_type"
        Progress "fi_progress"
        Threading "fi_threading"
        ResourceManagement "fi_resource_mgmt"
        LinkState "fi_link_state"
    }
    queues { WaitObject "fi_wait_obj" CounterEvents "fi_cntr_events" }
    domain {
        MemoryKind "fi_hmem_iface"
        Datatype "fi_datatype"
        AtomicOp "fi_op"
        CollectiveOp "fi_collective_op"
    }
    endpoint { EndpointOption "" }
}

/// A set's named bits, less those for which `skip` holds.
fn bits<Set: bitflags::Flags>(title: &str, prefix: &str, skip: impl Fn(&str) -> bool) -> String
where
    Set::Bits: Into<i128>,
{
    let wide = size_of::<Set::Bits>() == size_of::<u64>();
    let named = Set::FLAGS.iter().filter(|flag| flag.is_named() && !skip(flag.name()));
    let lines: String = named
        .map(|flag| define(&format!("{prefix}{}", flag.name()), flag.value().bits().into(), wide))
        .collect();
    format!("/* {title} */\n{lines}\n")
}

pub fn fabric() -> String {
    let capability = |name: &str| Caps::from_name(name).is_some();
    let ours = |name: &str| Flags::from_name(name) == Some(Flags::SILENT);
    [
        bits::<Caps>("Capabilities. Many are flags of operations too.", "FI_", |_| false),
        bits::<Flags>("Flags of operations.", "FI_", |name| capability(name) || ours(name)),
        bits::<QueryFlags>("Flags of fi_getinfo.", "FI_", capability),
        bits::<Mode>("What a provider needs of the application.", "FI_", |_| false),
        bits::<MrMode>("What a provider needs of memory registration.", "FI_MR_", |_| false),
        bits::<Order>("Which operations stay in order.", "FI_ORDER_", |_| false),
        attributes(),
    ]
    .concat()
}

/// The system's codes are macros for its own; the others are numbered from 256.
pub fn errors() -> String {
    let offset = Errno::EOTHER.raw();
    let (system, own): (Vec<_>, Vec<_>) = Errno::ALL.iter().partition(|it| it.0.raw() < offset);
    let macros = system.iter().map(|&&(_, name, meaning): &&(Errno, &str, &str)| {
        format!("#define {name:<18} {:<15} /* {meaning} */\n", name.trim_start_matches("FI_"))
    });
    let end = ("FI_ERRNO_MAX", i128::from(offset) + own.len() as i128);
    let own = enumeration("", own.iter().map(|it| (it.1, it.0.raw().into())).chain([end]));
    format!("{}\n#define FI_ERRNO_OFFSET {offset}\n\n{own}", macros.collect::<String>())
}
