//! Section 3. The first line of each page in `calls/` names its functions, whose declarations come
//! from the headers. Every function must be on exactly one page.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::{Manual, files, markdown};

const WIDTH: usize = 70;

struct Declaration {
    header: String,
    text: String,
}

pub fn write(manual: &Manual, pages: &Path, include: &Path) -> Result<()> {
    let mut declarations = BTreeMap::new();
    for directory in ["rdma", "rdma/providers"] {
        for (name, text) in files(&include.join(directory), "h")? {
            let declared = |text| Declaration { header: format!("{directory}/{name}.h"), text };
            declarations.extend(functions(&text).map(|(name, text)| (name, declared(text))));
        }
    }
    for (title, text) in files(pages, "md")? {
        let (name, body) = text.split_once('\n').unwrap_or_default();
        let (calls, _) =
            name.split_once(" - ").with_context(|| format!("{title} names no calls"))?;
        let (mut headers, mut prototypes) = (BTreeSet::new(), String::new());
        for call in calls.split(", ") {
            let found = declarations.remove(call);
            let found =
                found.with_context(|| format!("{title}: {call} is unknown, or on two pages"))?;
            headers.insert(format!("#include <{}>\n", found.header));
            prototypes += &found.text;
            if call != title {
                manual.write(call, 3, &format!(".so man3/{title}.3\n"))?;
            }
        }
        let headers = String::from_iter(headers);
        let text = format!("## Synopsis\n```\n{headers}\n{prototypes}```\n## Description\n{body}");
        manual.write(&title, 3, &markdown::page(&title, 3, name, &text))?;
    }
    ensure!(declarations.is_empty(), "no page describes {:?}", declarations.keys());
    Ok(())
}

/// The name and the prototype of each function that a generated header declares or defines.
fn functions(header: &str) -> impl Iterator<Item = (String, String)> {
    // Only declarations start in the first column, and only their continuations are indented twice.
    let joined = header.replace(",\n\t\t", ", ").replace("(\n\t\t", "(");
    let mut previous = "";
    let found = joined.lines().filter_map(|line| {
        let result = std::mem::replace(&mut previous, line).strip_prefix("static inline ");
        let result = result.filter(|result| !result.contains('(')).unwrap_or_default();
        let (start, parameters) = line.trim_start_matches("static inline ").split_once('(')?;
        let name = start.rsplit([' ', '*']).next()?;
        let is_function = name.starts_with("fi_") && line.starts_with(char::is_alphabetic);
        let start = format!("{result} {start}(").replace("* ", "*");
        is_function
            .then(|| (name.to_owned(), wrapped(start.trim(), parameters.trim_end_matches(';'))))
    });
    found.collect::<Vec<_>>().into_iter()
}

fn wrapped(start: &str, parameters: &str) -> String {
    let mut lines = vec![start.to_owned()];
    for parameter in parameters.split_inclusive(", ") {
        match lines.last_mut() {
            Some(line) if line.len() + parameter.len() <= WIDTH => *line += parameter,
            _ => lines.push(format!("    {parameter}")),
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n") + ";\n"
}
