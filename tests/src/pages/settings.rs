//! The table of settings, made from their definitions, and the list of libfabric's that are ignored.

use weft_api::settings;

pub fn tables() -> String {
    weft::raw::registry();
    let mut all = settings::all();
    all.sort_by(|one, other| one.name.cmp(&other.name));
    let mut page = "\n## All settings\n\n| Name | Default | Meaning |\n|---|---|---|\n".to_owned();
    for setting in all {
        let mut help = setting.help.replace('|', "\\|").replace('<', "\\<").replace('*', "\\*");
        if let Some(choices) = setting.expected.strip_prefix("one of ") {
            help += &format!(" One of {choices}.");
        }
        page += &format!("| `{}` | {} | {help} |\n", setting.name, setting.default);
    }
    page += "\n## Settings of libfabric that have no effect\n\n";
    let ignored: Vec<String> = settings::ignored().map(|name| format!("`{name}`")).collect();
    page + &ignored.chunks(3).map(|line| line.join(", ")).collect::<Vec<_>>().join(",\n") + ".\n"
}
