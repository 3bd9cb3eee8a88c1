//! Figures in few columns, and text from elsewhere made harmless.

use weft_inspect::record::{Hex, Waiting};

/// Whether a terminal would act on it, or reorder what is around it.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// With such characters spelled out.
pub fn plain(text: &str) -> String {
    let spelled = |c: char| if is_active(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(spelled).collect()
}

/// The same for JSON, whose writers leave those above ASCII's controls as they are.
pub fn plain_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        match is_active(c) && c != '\n' {
            true => text += &format!("\\u{:04x}", u32::from(c)),
            false => text.push(c),
        }
    }
    text
}

/// Without the name of its format.
pub fn address(text: &str) -> String {
    plain(text.split_once("://").map_or(text, |(_, rest)| rest))
}

/// In at most five columns.
pub fn figure(mut value: f64) -> String {
    for unit in ["", "k", "M", "G", "T", "P"] {
        match value {
            ..9.95 if !unit.is_empty() => return format!("{value:.1}{unit}"),
            ..999.5 => return format!("{value:.0}{unit}"),
            _ => value /= 1000.0,
        }
    }
    format!("{value:.0}E")
}

pub fn age(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.1} s", (seconds * 10.0).floor() / 10.0),
        ..120.0 => format!("{} s", seconds.floor()),
        ..7200.0 => format!("{} min", (seconds / 60.0).floor()),
        _ => format!("{} h", (seconds / 3600.0).floor()),
    }
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn tag(waiting: &Waiting) -> String {
    let number = |Hex(bits)| if bits < 10 { bits.to_string() } else { format!("{bits:#x}") };
    match (waiting.tag, waiting.ignore) {
        (None, _) => "no tag".to_owned(),
        (Some(_), Hex(u64::MAX)) => "any tag".to_owned(),
        (Some(tag), Hex(0)) => format!("tag {}", number(tag)),
        (Some(tag), ignore) => format!("tag {} ignoring {ignore}", number(tag)),
    }
}

#[test]
fn figures_fit_their_columns() {
    let values = [0.0, 999.4, 999.6, 9_960.0, 1.26e6, u64::MAX as f64];
    assert_eq!(values.map(figure), ["0", "999", "1.0k", "10k", "1.3M", "18E"]);
    assert_eq!([0.99, 119.9, 120.0, 7200.0].map(age), ["0.9 s", "119 s", "2 min", "2 h"]);
}
