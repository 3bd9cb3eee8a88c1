//! Lists of provider names, as `FI_PROVIDER` and `prov_name` give them.
//!
//! An item such as `tcp;ofi_rxm` or `tcp;^ofi_rxm` matches a stack of providers that has every
//! plain name and none of those after `^`. A list that starts with `^` admits what it does not match.

/// Whether two names are the same but for letter case and the layers' prefix `ofi_`.
pub(super) fn same_name(one: &str, other: &str) -> bool {
    fn short(name: &str) -> &str {
        match name.split_at_checked(4) {
            Some((prefix, rest)) if prefix.eq_ignore_ascii_case("ofi_") => rest,
            _ => name,
        }
    }
    short(one).eq_ignore_ascii_case(short(other))
}

#[derive(Clone, Debug, Default)]
struct Item {
    with: Vec<String>,
    without: Vec<String>,
}

impl Item {
    fn parse(text: &str) -> Self {
        let mut item = Self::default();
        for part in text.split(';').map(str::trim).filter(|part| !part.is_empty()) {
            match part.strip_prefix('^') {
                Some(name) => item.without.push(name.trim().to_owned()),
                None => item.with.push(part.to_owned()),
            }
        }
        item
    }

    fn matches(&self, stack: &[&str]) -> bool {
        let has = |name: &String| stack.iter().any(|member| same_name(member, name));
        self.with.iter().all(has) && !self.without.iter().any(has)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Selection {
    /// Where the list came from.
    pub(super) origin: &'static str,
    pub(super) text: String,
    items: Vec<Item>,
    excludes: bool,
}

impl Selection {
    pub(super) fn new(origin: &'static str, text: &str) -> Self {
        let excludes = text.trim_start().starts_with('^');
        // In `^shm;^udp` and `^shm,^udp`, each `^` starts another thing to leave out.
        let separators: &[char] = if excludes { &[',', '^'] } else { &[','] };
        let mut items: Vec<Item> = text.split(separators).map(Item::parse).collect();
        items.retain(|item| !item.with.is_empty() || !item.without.is_empty());
        Self { origin, text: text.to_owned(), excludes: excludes || items.is_empty(), items }
    }

    /// Whether a stack of providers may be used.
    pub(super) fn admits(&self, stack: &[&str]) -> bool {
        let (wishes, bans) = match self.excludes {
            true => return !self.items.iter().any(|item| item.matches(stack)),
            false => self.items.iter().partition::<Vec<_>, _>(|item| !item.with.is_empty()),
        };
        wishes.iter().any(|item| item.matches(stack)) && bans.iter().all(|ban| ban.matches(stack))
    }

    /// The names that the list asks for.
    pub(super) fn wanted(&self) -> impl Iterator<Item = &str> {
        let items = self.items.iter().filter(|_| !self.excludes);
        items.flat_map(|item| &item.with).map(String::as_str)
    }

    /// Whether the list asks for this provider by name.
    pub(super) fn names(&self, provider: &str) -> bool {
        self.wanted().any(|name| same_name(name, provider))
    }

    /// Whether the list leaves this provider out by name.
    pub(super) fn bans(&self, provider: &str) -> bool {
        self.excludes && !self.admits(&[provider])
    }
}
