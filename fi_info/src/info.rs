//! `fi_info`. Without `--json` and `--why`, its output has the form that libfabric's has.

use std::process::ExitCode;

use clap::Parser;
use serde_json::{Value, json};
use weft::raw::{
    self, AddressFormat, Answer, Caps, EndpointType, Errno, Error, Info, Mode, MrMode, Query,
    QueryFlags, Version,
};
use weft_api::settings::{self, Definition, Kind};
use weft_api::topology::Topology;
use weft_api::{logging, text};

use crate::{gpus, names, paths, strerror};

/// List the fabric interfaces that match a query
#[derive(Parser)]
#[command(name = "fi_info", after_help = "The exit status is 61 if nothing matches.")]
#[command(args_override_self = true, infer_long_args = true)]
pub struct Options {
    /// Only interfaces at this local name or address
    #[arg(short, long = "src_addr", value_name = "ADDR", value_parser = names::trimmed)]
    src_addr: Option<String>,
    /// Only interfaces that reach this name or address
    #[arg(short, long, value_name = "NAME", value_parser = names::trimmed, overrides_with = "src_addr")]
    node: Option<String>,
    /// The port of that address
    #[arg(short = 'P', long, value_parser = names::trimmed)]
    port: Option<String>,
    /// Only with all these capabilities, such as 'FI_MSG|FI_RMA' or msg,rma
    #[arg(short, long, value_parser = names::bits::<Caps>)]
    caps: Vec<Caps>,
    /// Only those that need no modes but these [default: all modes]
    #[arg(short, long, value_name = "MODES", value_parser = names::bits::<Mode>)]
    mode: Option<Mode>,
    /// Only this endpoint type: FI_EP_RDM, FI_EP_MSG or FI_EP_DGRAM
    #[arg(short = 't', long = "ep_type", value_name = "TYPE", value_parser = names::endpoint_type)]
    ep_type: Option<EndpointType>,
    /// Only this address format, such as FI_SOCKADDR_IN
    #[arg(short, long = "addr_format", value_name = "FORMAT", value_parser = names::address_format)]
    addr_format: Option<AddressFormat>,
    /// Only this provider
    #[arg(short, long, value_name = "NAME", value_parser = names::trimmed)]
    provider: Option<String>,
    /// Only this domain
    #[arg(short, long, value_name = "NAME", value_parser = names::trimmed)]
    domain: Option<String>,
    /// Only this fabric
    #[arg(short, long, value_name = "NAME", value_parser = names::trimmed)]
    fabric: Option<String>,
    /// List the settings instead
    #[arg(short, long)]
    env: bool,
    /// List the settings whose names contain TEXT
    #[arg(short, long, value_name = "TEXT", value_parser = names::trimmed)]
    getenv: Option<String>,
    /// As --verbose, for the interfaces whose attributes contain TEXT
    #[arg(short, long, value_name = "TEXT", value_parser = names::trimmed)]
    info: Option<String>,
    /// List the providers and hooks instead, usable or not
    #[arg(short, long)]
    list: bool,
    /// List the GPUs instead, each with the nearest network devices of those that match
    #[arg(long, conflicts_with_all = ["list", "env", "getenv"])]
    gpus: bool,
    /// Show instead which protocol and how many copies each size of operation gets. With -c hmem,
    /// also for device memory
    #[arg(long, conflicts_with_all = ["list", "env", "getenv", "gpus"])]
    paths: bool,
    /// Print every attribute
    #[arg(short, long)]
    verbose: bool,
    /// Also say why each other provider does not match: what was asked and what it offers, or the
    /// library or device that it lacks
    #[arg(long)]
    why: bool,
    /// Print JSON: an object with "offers" and "refusals", with --env "settings", with --gpus "gpus", and with --paths "paths"
    #[arg(long)]
    json: bool,
    /// Print the versions of Weft and of the API
    #[arg(long)]
    version: bool,
}

/// Runs the tool.
pub fn main() -> ExitCode {
    let options = Options::parse();
    logging::install();
    if options.version {
        let (weft, api) = (env!("CARGO_PKG_VERSION"), Version::API);
        let output =
            format!("fi_info: {api}.0\nlibfabric: {api}.0\nlibfabric api: {api}\nweft: {weft}\n");
        return crate::print(&output, ExitCode::SUCCESS);
    }
    if options.env || options.getenv.is_some() {
        return crate::print(&options.settings(), ExitCode::SUCCESS);
    }
    let answer = match options.ask() {
        Ok(answer) => answer,
        Err(error) => return complain(&error),
    };
    let status = match answer.offers.is_empty() {
        true if options.why || options.json => complain(&Errno::ENODATA.into()),
        true => complain(&Errno::ENODATA.because("add --why to see what each provider lacks")),
        false => ExitCode::SUCCESS,
    };
    crate::print(&options.describe(&answer), status)
}

fn complain(error: &Error) -> ExitCode {
    let code = error.errno().raw();
    eprintln!("fi_getinfo: -{code} ({})", strerror::meaning(code));
    error.reason().inspect(|reason| eprintln!("fi_info: {reason}"));
    u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)
}

impl Options {
    fn ask(&self) -> raw::Result<Answer> {
        let mut hints = Info::default();
        hints.caps = self.caps.iter().copied().collect();
        hints.endpoint.kind = self.ep_type.unwrap_or_default();
        hints.addr_format = self.addr_format.unwrap_or_default();
        hints.fabric.prov_name.clone_from(&self.provider);
        hints.fabric.name.clone_from(&self.fabric);
        hints.domain.name.clone_from(&self.domain);
        let narrowed = self.mode.is_some() || hints != Info::default();
        hints.mode = self.mode.unwrap_or(Mode::all());
        hints.domain.mode = Mode::all();
        hints.domain.mr_mode = MrMode::all() - MrMode::BASIC - MrMode::SCALABLE;

        let mut flags = QueryFlags::empty();
        flags.set(QueryFlags::SOURCE, self.src_addr.is_some());
        flags.set(QueryFlags::PROV_ATTR_ONLY, self.list);
        let mut answer = raw::registry().explain(&Query {
            version: raw::common_version(),
            node: self.src_addr.as_deref().or(self.node.as_deref()),
            service: self.port.as_deref(),
            flags,
            hints: narrowed.then_some(&hints),
        })?;
        // Those that the query itself leaves out need no explaining, unless it leaves out all.
        let is_left_out = |refusal: &raw::Refusal| refusal.attribute == "fabric_attr.prov_name";
        if !answer.offers.is_empty() || !answer.refusals.iter().all(is_left_out) {
            answer.refusals.retain(|refusal| !is_left_out(refusal));
        }
        Ok(answer)
    }

    fn describe(&self, answer: &Answer) -> String {
        let chosen = |offer: &&Info| contains(&text::info(offer), self.info.as_deref());
        let offers = answer.offers.iter().filter(chosen);
        if self.gpus {
            return gpus::describe(&Topology::of_host(), offers, self.json);
        }
        if self.paths {
            return paths::describe(offers, self.json);
        }
        if self.json {
            let offers: Vec<_> = offers.map(offer_as_json).collect();
            return format!("{:#}\n", json!({ "offers": offers, "refusals": answer.refusals }));
        }
        let refusals = answer.refusals.iter().filter(|_| self.why);
        let refusals = refusals.map(|refusal| format!("# {refusal}\n"));
        offers.map(|offer| self.offer(offer)).chain(refusals).collect()
    }

    fn offer(&self, offer: &Info) -> String {
        let [provider, fabric, domain] =
            [&offer.fabric.prov_name, &offer.fabric.name, &offer.domain.name]
                .map(|name| name.as_deref().unwrap_or("(null)"));
        let (version, endpoint) = (offer.fabric.prov_version, &offer.endpoint);
        if self.verbose || self.info.is_some() {
            format!("---\n{}", text::info(offer))
        } else if self.list {
            format!("{provider}:\n    version: {version}\n")
        } else {
            format!(
                "provider: {provider}\n    fabric: {fabric}\n    domain: {domain}\n    \
                 version: {version}\n    type: {}\n    protocol: {}\n",
                endpoint.kind, endpoint.protocol
            )
        }
    }

    fn settings(&self) -> String {
        // Providers declare their settings as they load.
        raw::registry();
        let all = settings::all();
        let chosen = all.iter().filter(|setting| contains(&setting.name, self.getenv.as_deref()));
        if !self.json {
            return chosen.map(setting_as_text).collect();
        }
        let with_value = |setting: &Definition| {
            let mut object = json!(setting);
            object["value"] = json!(setting.value());
            object
        };
        format!("{:#}\n", json!({ "settings": chosen.map(with_value).collect::<Vec<_>>() }))
    }
}

fn contains(text: &str, wanted: Option<&str>) -> bool {
    wanted.is_none_or(|wanted| text.to_lowercase().contains(&wanted.to_lowercase()))
}

fn offer_as_json(offer: &Info) -> Value {
    let mut object = json!(offer);
    for (field, address) in [("src_addr", &offer.src_addr), ("dest_addr", &offer.dest_addr)] {
        object[field] =
            json!(address.as_ref().map(|bytes| text::address(offer.addr_format, bytes)));
    }
    object
}

/// Comments and an assignment, which a shell can read back.
fn setting_as_text(setting: &Definition) -> String {
    let Definition { name, default, .. } = setting;
    let kind = match setting.kind {
        Kind::String => "String",
        Kind::Int => "Integer",
        Kind::Size => "size_t",
        Kind::Bool => "Boolean (0/1, on/off, true/false, yes/no)",
    };
    let help = setting.help.replace('\n', "\n# ");
    let default = if default.is_empty() { String::new() } else { format!(" (default: {default})") };
    let assignment = setting.value().map(|value| {
        let quoted = shlex::try_quote(&value).expect("the environment holds no zero bytes");
        format!("{name}={quoted}\n")
    });
    format!("# {name}: {kind}\n# {help}{default}\n{}\n", assignment.unwrap_or_default())
}
