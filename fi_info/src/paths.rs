//! `--paths`: how operations travel, as an endpoint of each offer tells it.

use std::io::Write;

use serde_json::{Value, json};
use tabwriter::TabWriter;
use weft::raw::{self, Info, Token};
use weft_api::insight::{DataPath, Verb};

/// Describes the first of the offers for each provider and type of endpoint.
pub fn describe<'a>(offers: impl Iterator<Item = &'a Info>, as_json: bool) -> String {
    let mut offers: Vec<&Info> = offers.collect();
    let mut seen = Vec::new();
    offers.retain(|offer| {
        let kind = (&offer.fabric.prov_name, offer.endpoint.kind);
        (!seen.contains(&kind)).then(|| seen.push(kind)).is_some()
    });
    let each = offers.into_iter().map(|offer| (offer, ask(offer)));
    if as_json {
        return format!("{:#}\n", json!({ "paths": each.map(object).collect::<Vec<_>>() }));
    }
    each.map(section).collect::<Vec<_>>().join("\n")
}

fn ask(offer: &Info) -> raw::Result<Vec<DataPath>> {
    let fabric = raw::registry().fabric(&offer.fabric)?;
    // SAFETY: only this thread uses the domain.
    let domain = unsafe { fabric.domain(offer) }?;
    domain.endpoint(offer, Token(0))?.data_paths()
}

fn object((offer, paths): (&Info, raw::Result<Vec<DataPath>>)) -> Value {
    json!({
        "provider": offer.fabric.prov_name,
        "domain": offer.domain.name,
        "type": offer.endpoint.kind.to_string(),
        "error": paths.as_ref().err().map(ToString::to_string),
        "paths": paths.unwrap_or_default(),
    })
}

fn section((offer, paths): (&Info, raw::Result<Vec<DataPath>>)) -> String {
    let [provider, domain] = [&offer.fabric.prov_name, &offer.domain.name]
        .map(|name| name.as_deref().unwrap_or_default().escape_debug());
    let title = format!("{provider}, {} on {domain}", offer.endpoint.kind);
    let paths = match paths {
        Ok(paths) => paths,
        Err(error) if error.errno() == raw::Errno::ENOSYS => {
            return format!("{title}: not on Weft's engine, so operations go as they are posted\n");
        }
        Err(error) => return format!("{title}: {error}\n"),
    };
    let mut table = TabWriter::new(Vec::new());
    let header = "operation\tmemory\tbytes\tprotocol\tcopies\tthrough".to_owned();
    for line in [header].into_iter().chain(paths.iter().map(|path| row(path, offer))) {
        writeln!(table, "  {line}").expect("a vector takes all");
    }
    let table = table.into_inner().expect("a vector takes all");
    format!("{title}\n{}", String::from_utf8_lossy(&table))
}

fn row(DataPath { verb, is_on_device, bytes, protocol, way }: &DataPath, offer: &Info) -> String {
    let verb = match verb {
        Verb::Send => "send",
        Verb::Read => "read",
        Verb::Write => "write",
    };
    let memory = if *is_on_device { "device" } else { "host" };
    let bytes = match (*bytes.start(), *bytes.end() >= offer.endpoint.max_msg_size) {
        (1, true) => "any".to_owned(),
        (least, true) => format!("{least} and more"),
        (1, false) => format!("up to {}", bytes.end()),
        (least, false) => format!("{least} to {}", bytes.end()),
    };
    let copies = way.copies.map_or("?".to_owned(), |copies| copies.to_string());
    let more = if way.copies_below { "+" } else { "" };
    let is_own = |name: &&str| offer.fabric.prov_name.as_deref() != Some(name);
    let transport =
        way.transport.filter(is_own).map(|name| format!("{name}: ")).unwrap_or_default();
    let condition = way.condition.map(|it| format!(", if {it}")).unwrap_or_default();
    format!(
        "{verb}\t{memory}\t{bytes}\t{protocol}\t{copies}{more}\t{transport}{}{condition}",
        way.through
    )
}
