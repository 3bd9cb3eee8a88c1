//! The types that a setting can have, parsed as people type them.

use std::path::PathBuf;
use std::time::Duration;

use crate::AddressFormat;

/// A setting's type as C sees it: `enum fi_param_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Kind {
    /// Text.
    String = 0,
    /// An `int`.
    Int = 1,
    /// Yes or no.
    Bool = 2,
    /// A `size_t`.
    Size = 3,
}

/// A type that a setting can have.
pub trait Value: Sized {
    /// The nearest C type.
    const KIND: Kind;
    /// What a good value looks like, to follow "is not".
    const EXPECTED: &'static str;

    /// Reads text that has no space around it.
    fn parse(text: &str) -> Option<Self>;

    /// The number to hold against a setting's bounds.
    fn magnitude(&self) -> Option<i128> {
        None
    }
}

impl Value for AddressFormat {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "a format of address, such as FI_SOCKADDR_IN";

    fn parse(text: &str) -> Option<Self> {
        Self::from_name(text)
    }
}

/// Takes off what shells, job scripts and editors leave around a value.
pub(super) fn tidy(text: &str) -> &str {
    let text = text.trim();
    let unquoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    unquoted('"').or_else(|| unquoted('\'')).map_or(text, str::trim)
}

/// Reads a variable's text. C programs, GASNet among them, write -1 for a size with no limit.
pub(super) fn parse_variable<T: Value>(text: &str) -> Option<T> {
    match (T::KIND, text) {
        (Kind::Size, "-1") => T::parse(&usize::MAX.to_string()),
        _ => T::parse(text),
    }
}

/// Splits `64 KiB` into `64` and `kib`.
fn split_unit(text: &str) -> (&str, String) {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    (number.trim_end(), unit.to_ascii_lowercase())
}

fn whole_number(text: &str) -> Option<i128> {
    if let Some(digits) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return u64::from_str_radix(digits, 16).ok().map(i128::from);
    }
    let (number, unit) = split_unit(text);
    let scale: i128 = match unit.as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return None,
    };
    match number.parse::<i128>() {
        Ok(whole) => whole.checked_mul(scale),
        Err(_) => {
            let scaled = number.parse::<f64>().ok()? * scale as f64;
            (scaled.fract() == 0.0).then_some(scaled as i128)
        }
    }
}

macro_rules! whole_numbers {
    ($($type:ty: $kind:ident, $expected:literal;)*) => {$(
        impl Value for $type {
            const KIND: Kind = Kind::$kind;
            const EXPECTED: &'static str = $expected;

            fn parse(text: &str) -> Option<Self> {
                whole_number(text)?.try_into().ok()
            }

            fn magnitude(&self) -> Option<i128> {
                (*self).try_into().ok()
            }
        }
    )*};
}

whole_numbers! {
    usize: Size, "a count or size (such as 4096 or 64k)";
    u64: Size, "a whole number";
    u32: Int, "a whole number";
    u16: Int, "a whole number";
    i32: Int, "a whole number";
}

impl Value for f64 {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "a number (such as 0.25 or 25%)";

    fn parse(text: &str) -> Option<Self> {
        let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |rest| (rest, 100.0));
        number.trim_end().parse().ok().filter(|n: &f64| n.is_finite()).map(|n| n / scale)
    }

    fn magnitude(&self) -> Option<i128> {
        // Rounded away from zero, so that 1.5 lies outside 0 to 1 and so does -0.5.
        Some(self.abs().ceil().copysign(*self) as i128)
    }
}

impl Value for bool {
    const KIND: Kind = Kind::Bool;
    const EXPECTED: &'static str = "yes or no";

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Some(true),
            "0" | "n" | "no" | "off" | "false" => Some(false),
            _ => None,
        }
    }
}

impl Value for Duration {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "a time (seconds, or such as 250ms or 5m)";

    fn parse(text: &str) -> Option<Self> {
        const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
        let (number, unit) = split_unit(text);
        let scale = match unit.as_str() {
            "us" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hour" | "hours" => 3600.0,
            _ => return None,
        };
        // Capped, because users of the value add it to the clock.
        let seconds = (number.parse::<f64>().ok()? * scale).clamp(-1.0, CENTURY);
        Self::try_from_secs_f64(seconds).ok()
    }
}

impl Value for String {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "text";

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl Value for PathBuf {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "a path";

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl Value for Vec<String> {
    const KIND: Kind = Kind::String;
    const EXPECTED: &'static str = "a list with commas";

    fn parse(text: &str) -> Option<Self> {
        let items = text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
        Some(items.map(str::to_owned).collect())
    }
}

impl<T: Value> Value for Option<T> {
    const KIND: Kind = T::KIND;
    const EXPECTED: &'static str = T::EXPECTED;

    fn parse(text: &str) -> Option<Self> {
        if text.is_empty() { Some(None) } else { T::parse(text).map(Some) }
    }

    fn magnitude(&self) -> Option<i128> {
        self.as_ref()?.magnitude()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_take_units_in_any_case() {
        for (text, size) in [("64k", 65536), ("64 KiB", 65536), ("1.5M", 3 << 19), ("0x1F", 31)] {
            assert_eq!(<usize as Value>::parse(text), Some(size), "{text}");
        }
        for text in ["", "k", "-1", "1.3", "64q", "99999999999999999999", "1e999", "nan"] {
            assert_eq!(<usize as Value>::parse(text), None, "{text}");
        }
        assert_eq!(<i32 as Value>::parse("-1"), Some(-1));
    }

    #[test]
    fn times_are_seconds_unless_they_say_otherwise() {
        for (text, millis) in [("2", 2000), ("0.5", 500), ("250MS", 250), ("2 min", 120_000)] {
            assert_eq!(Duration::parse(text), Some(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!(Duration::parse("-1"), None);
        assert!(std::time::Instant::now().checked_add(Duration::parse("1e30").unwrap()).is_some());
    }

    #[test]
    fn lists_and_switches_forgive_spaces_and_case() {
        assert_eq!(Vec::parse(" tcp ,, shm\r\n").unwrap(), ["tcp", "shm"]);
        assert_eq!(
            ["Yes", "OFF", "2"].map(<bool as Value>::parse),
            [Some(true), Some(false), None]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_size_survives_being_typed(size in 0usize..1 << 40, pad in "[ \t\r\n]{0,3}", unit in "[kK]([iI]?[bB])?") {
            let typed = format!("{pad}{size}{unit}{pad}");
            prop_assert_eq!(<usize as Value>::parse(tidy(&typed)), Some(size << 10));
        }

        #[test]
        fn accepted_text_means_the_same_in_upper_case(text in "[0-9a-z .%'\"é-]{0,8}") {
            let (text, upper) = (tidy(&text), tidy(&text).to_ascii_uppercase());
            prop_assert_eq!(<usize as Value>::parse(text), <usize as Value>::parse(&upper));
            prop_assert_eq!(<f64 as Value>::parse(text), <f64 as Value>::parse(&upper));
            prop_assert_eq!(Duration::parse(text), Duration::parse(&upper));
        }
    }
}
