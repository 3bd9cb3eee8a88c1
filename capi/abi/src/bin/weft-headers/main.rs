//! `weft-headers DIRECTORY` writes the C headers, `DIRECTORY/rdma/*.h`.
//!
//! Types, constants and the inline functions that only call a slot come from the crate's
//! declarations. A template adds what only C can say: includes, macros and the other functions.

mod c;
mod vocabulary;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs, io};

use weft_abi::declare::Item;
use weft_abi::*;

/// The line of a template that stands for the declarations.
const MARKER: &str = "@declarations@\n";

struct Header {
    name: &'static str,
    template: &'static str,
    vocabulary: String,
    items: Vec<&'static Item>,
}

macro_rules! headers {
    ($($name:literal: $vocabulary:expr, [$($items:ident),*];)*) => {
        [$(Header {
            name: $name,
            template: include_str!(concat!("../../../templates/", $name)),
            vocabulary: $vocabulary,
            items: [].iter()$(.chain($items))*.collect(),
        }),*]
    };
}

impl Header {
    fn text(&self, c: &c::Printer) -> String {
        let (before, after) = self.template.split_once(MARKER).unwrap_or((self.template, ""));
        let (includes, before) = before.split_once("\n\n").unwrap_or((before, ""));
        let guard = self.name.trim_start_matches("providers/").replace('.', "_").to_uppercase();
        let declarations = c.declarations(&self.items);
        let vocabulary = &self.vocabulary;
        format!(
            "/* SPDX-License-Identifier: MIT OR Apache-2.0 */\n\
             /* Generated from Weft's Rust declarations. */\n\n\
             #ifndef {guard}\n#define {guard}\n\n{includes}\n\n\
             #ifdef __cplusplus\nextern \"C\" {{\n#endif\n\n\
             {before}{vocabulary}{declarations}{after}\n\
             #ifdef __cplusplus\n}}\n#endif\n\n#endif\n"
        )
    }
}

fn write(directory: PathBuf) -> io::Result<()> {
    let headers = headers! {
        "fi_errno.h": vocabulary::errors(), [];
        "fabric.h": vocabulary::fabric(), [FABRIC, ATTRIBUTES];
        "fi_eq.h": vocabulary::queues(), [EQ];
        "fi_domain.h": vocabulary::domain(), [DOMAIN];
        "fi_endpoint.h": vocabulary::endpoint(), [ENDPOINT];
        "fi_cm.h": String::new(), [CM];
        "fi_tagged.h": String::new(), [TAGGED];
        "fi_rma.h": String::new(), [RMA];
        "fi_atomic.h": String::new(), [ATOMIC];
        "fi_collective.h": String::new(), [COLLECTIVE];
        "fi_trigger.h": String::new(), [TRIGGER];
        "fi_xpu.h": String::new(), [XPU];
        "fi_ext.h": String::new(), [EXT];
        "fi_ext_efa.h": String::new(), [EFA];
        "fi_profile.h": String::new(), [PROFILE];
        "providers/fi_prov.h": String::new(), [PROVIDER];
        "providers/fi_log.h": String::new(), [LOG];
        "providers/fi_peer.h": String::new(), [PEER];
    };
    let printer = c::Printer::new(headers.iter().flat_map(|header| header.items.clone()).collect());
    fs::create_dir_all(directory.join("rdma/providers"))?;
    for header in &headers {
        fs::write(directory.join("rdma").join(header.name), header.text(&printer))?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Some(directory) = env::args_os().nth(1).map(PathBuf::from) else {
        eprintln!("usage: weft-headers DIRECTORY");
        return ExitCode::FAILURE;
    };
    if let Err(error) = write(directory.clone()) {
        eprintln!("weft-headers: cannot write to {}: {error}", directory.display());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
