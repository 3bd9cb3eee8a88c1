//! Writes the manual. Each fact has one home: an option's is its tool, a setting's its definition,
//! a prototype's its header, and a provider's its page in `docs/`.

mod calls;
mod markdown;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use serde::Deserialize;
use weft_api::settings;

/// The pages of `docs/` that are also in section 7, besides the providers', and their subjects.
const TOPICS: &[(&str, &str)] = &[
    ("limits", "limits and semantics of reliable endpoints"),
    ("device-memory", "buffers on a GPU"),
    ("troubleshooting", "what to look at, by symptom"),
    ("hooks", "watch, check or disturb any provider"),
    ("plugins", "load providers from shared objects"),
];

/// Write Weft's manual pages
#[derive(Parser)]
struct Manual {
    /// The directory that holds the generated rdma/ headers
    include: PathBuf,
    /// The output of fi_info --env --json, which spares this program from linking the providers
    settings: PathBuf,
    /// The directory to put man1/, man3/ and man7/ in
    output: PathBuf,
}

fn main() -> Result<()> {
    let manual = Manual::parse();
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    manual.tools()?;
    calls::write(&manual, &here.join("calls"), &manual.include)?;
    let mut pages = manual.topics(&here.join("../docs"))?;
    pages.push(manual.topic(
        "weft-settings",
        "environment variables",
        &settings_page(&manual.settings)?,
    )?);
    let overview = fs::read_to_string(here.join("weft.md"))? + &pages.concat();
    manual.topic("weft", "libfabric, in Rust", &overview).map(drop)
}

/// The stem and the text of each file with this extension, in order of name.
fn files(directory: &Path, extension: &str) -> Result<Vec<(String, String)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).with_context(|| directory.display().to_string())? {
        let path = entry?.path();
        if let Some(stem) =
            path.file_stem().filter(|_| path.extension() == Some(extension.as_ref()))
        {
            found.push((stem.to_string_lossy().into_owned(), fs::read_to_string(&path)?));
        }
    }
    found.sort();
    Ok(found)
}

impl Manual {
    fn write(&self, title: &str, section: u8, page: &str) -> Result<()> {
        let directory = self.output.join(format!("man{section}"));
        fs::create_dir_all(&directory)
            .and_then(|()| fs::write(directory.join(format!("{title}.{section}")), page))
            .with_context(|| format!("cannot write {title} in {}", directory.display()))
    }

    fn tools(&self) -> Result<()> {
        for mut command in [
            weft_info::info::Options::command(),
            weft_info::strerror::Options::command(),
            weft_perf::pingpong::Options::command(),
            weft_perf::perftest::Options::command(),
            weft_top::Options::command(),
        ] {
            let (name, mut page) = (command.get_name().to_owned(), Vec::new());
            let usage = command.render_usage().to_string().replace("Usage: ", "");
            let has_notes = command.get_after_help().is_some();
            let source = format!("Weft {}", env!("CARGO_PKG_VERSION"));
            let man = Man::new(command).title(name.to_uppercase()).date("\"\"").source(source);
            man.render_title(&mut page)?;
            man.render_name_section(&mut page)?;
            // The library's own synopsis spells out every flag, and none of their values.
            Roff::new().control("SH", ["SYNOPSIS"]).text([roman(usage)]).to_writer(&mut page)?;
            man.render_options_section(&mut page)?;
            if has_notes {
                man.render_extra_section(&mut page)?;
            }
            let page = String::from_utf8(page)?.replace(".SH EXTRA", ".SH NOTES");
            self.write(&name, 1, &(page + ".SH SEE ALSO\nweft(7)\n"))?;
        }
        Ok(())
    }

    /// Writes a page of section 7, and returns its row for the overview.
    fn topic(&self, title: &str, subject: &str, text: &str) -> Result<String> {
        let (name, text) = (format!("{title} - {subject}"), format!("## Description\n{text}"));
        self.write(title, 7, &markdown::page(title, 7, &name, &text))?;
        Ok(format!("| {title}(7) | {subject} |\n"))
    }

    fn topics(&self, docs: &Path) -> Result<Vec<String>> {
        let mut pages = Vec::new();
        for (name, text) in files(&docs.join("providers"), "md")? {
            pages.push((format!("the {name} provider"), name, text));
        }
        for &(name, subject) in TOPICS {
            let text = fs::read_to_string(docs.join(format!("{name}.md")));
            pages.push((subject.to_owned(), name.to_owned(), text.context(name)?));
        }
        let write = |(subject, name, text): &(String, String, String)| {
            let (_heading, body) = text.split_once('\n').unwrap_or_default();
            self.topic(&format!("weft-{name}"), subject, body)
        };
        pages.iter().map(write).collect()
    }
}

#[derive(Deserialize)]
struct Listing {
    settings: Vec<Setting>,
}

#[derive(Deserialize)]
struct Setting {
    name: String,
    expected: String,
    default: String,
    help: String,
}

fn settings_page(listing: &Path) -> Result<String> {
    let text = fs::read(listing).with_context(|| listing.display().to_string())?;
    let listing: Listing = serde_json::from_slice(&text)?;
    let literal = |text: &str| -> String {
        let escaped = |c: char| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]);
        text.replace('\n', " ").chars().flat_map(escaped).collect()
    };
    let row = |setting: &Setting| {
        let default = match setting.default.as_str() {
            "" => String::new(),
            default => format!(" The default is {}.", literal(default)),
        };
        let (help, expected) = (literal(&setting.help), literal(&setting.expected));
        format!("| `{}` | {help} It takes {expected}.{default} |\n", setting.name)
    };
    Ok(format!(
        "Letter case in a value does not matter, except in a path, nor do spaces around it or around \
         the items of a list. A bad value draws a warning and is ignored, and so is a name that is \
         one slip away from a real one. `fi_info -e` lists the settings with their present \
         values.\n\n\
         ## Settings\n| | |\n|-|-|\n{}\n\
         ## Ignored\nThese settings of libfabric have no effect here.\n\n{}\n",
        listing.settings.iter().map(row).collect::<String>(),
        literal(&settings::ignored().collect::<Vec<_>>().join(", ")),
    ))
}
