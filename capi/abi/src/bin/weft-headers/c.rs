//! Declarations as C text.

use std::collections::BTreeSet;

use weft_abi::declare::{Item, Named, Shape, Slot};

const WIDTH: usize = 88;

/// Knows every declaration, since a header names types of the others.
pub struct Printer {
    items: Vec<&'static Item>,
}

/// The C spelling of a type that the crate does not declare itself.
fn foreign(name: &str) -> Option<&str> {
    Some(match name {
        "" | "c_void" => "void",
        "c_char" => "char",
        "c_int" | "MrMode" => "int",
        "u8" => "uint8_t",
        "u16" => "uint16_t",
        "u32" | "Version" | "AddressFormat" | "Protocol" => "uint32_t",
        "u64" | "Caps" | "Mode" | "Flags" | "Order" | "Access" | "AvFlags" | "MrFlags"
        | "QueryFlags" => "uint64_t",
        "usize" => "size_t",
        "isize" => "ssize_t",
        "Context" | "Descriptor" => "void *",
        "PeerId" => "fi_addr_t",
        "Segment" => "struct iovec",
        "RemoteSegment" => "struct fi_rma_iov",
        "pollfd" => "struct pollfd",
        "bool"
        | "pthread_mutex_t"
        | "pthread_cond_t"
        | "fi_profile_callback"
        | "fi_peer_get_addr" => name,
        _ => return None,
    })
}

fn pointee(rust: &str) -> Option<&str> {
    rust.strip_prefix("*mut ").or(rust.strip_prefix("*const "))
}

/// `start`, the pieces with commas between them, and `end`, on lines of bounded length.
fn wrap(start: &str, pieces: &[String], end: &str, indent: &str) -> String {
    let mut text = start.to_owned();
    for (index, piece) in pieces.iter().enumerate() {
        if index > 0 {
            let line = text.rsplit('\n').next().unwrap_or_default();
            let column = line.len() + 7 * line.matches('\t').count();
            let fits = column + piece.len() + 4 <= WIDTH;
            text += &if fits { ", ".to_owned() } else { format!(",\n{indent}") };
        }
        text += piece;
    }
    text + end
}

/// An enumeration; `name` may be empty.
pub fn enumeration<'a>(name: &str, values: impl Iterator<Item = (&'a str, i128)>) -> String {
    let body: String = values.map(|(name, value)| format!("\t{name} = {value},\n")).collect();
    format!("{} {{\n{body}}};\n\n", format!("enum {name}").trim_end())
}

/// A `#define`, of type `unsigned long long` if `wide` and else `int`. Mercury's build reads
/// the version with a pattern that allows one space.
pub fn define(name: &str, value: i128, wide: bool) -> String {
    let suffix = if wide { "ULL" } else { "" };
    if wide && value.count_ones() == 1 {
        format!("#define {name} (1{suffix} << {})\n", value.trailing_zeros())
    } else if value < 256 {
        format!("#define {name} {value}{suffix}\n")
    } else {
        format!("#define {name} {value:#x}{suffix}\n")
    }
}

impl Printer {
    pub fn new(items: Vec<&'static Item>) -> Self {
        Self { items }
    }

    fn find(&self, name: &str) -> Option<&'static Item> {
        self.items.iter().copied().find(|item| item.name == name)
    }

    fn kind(&self, rust: &str) -> String {
        if let Some(inner) = pointee(rust) {
            let constant = if rust.starts_with("*const") { "const " } else { "" };
            return format!("{constant}{}", self.variable(("*", inner)));
        }
        if let Some(spelling) = foreign(rust).or(crate::vocabulary::enum_type(rust)) {
            return spelling.to_owned();
        }
        match self.find(rust).map(|item| &item.shape) {
            Some(Shape::Struct(..)) => format!("struct {rust}"),
            Some(Shape::Union(_)) => format!("union {rust}"),
            Some(Shape::Enum(_)) => format!("enum {rust}"),
            _ => panic!("the type {rust} has no C spelling"),
        }
    }

    fn variable(&self, (name, rust): (&str, &str)) -> String {
        let name = name.trim_start_matches("r#");
        if let Some((element, count)) = rust.trim_matches(['[', ']']).split_once("; ") {
            let count = if count == "0" { "" } else { count };
            return self.variable((&format!("{name}[{count}]"), element));
        }
        let kind = self.kind(rust);
        let space = if kind.ends_with('*') { "" } else { " " };
        format!("{kind}{space}{name}")
    }

    fn signature(&self, start: &str, slot: &Slot, end: &str) -> String {
        let mut parameters: Vec<_> = slot.parameters.iter().map(|&it| self.variable(it)).collect();
        if parameters.is_empty() {
            parameters.push("void".to_owned());
        }
        wrap(&format!("{start}("), &parameters, end, "\t\t")
    }

    fn field(&self, names: &[Named]) -> String {
        let lines = |indent: &str| -> String {
            names.iter().map(|&name| format!("{indent}{};\n", self.variable(name))).collect()
        };
        if names.len() == 1 { lines("\t") } else { format!("\tunion {{\n{}\t}};\n", lines("\t\t")) }
    }

    fn item(&self, item: &Item) -> String {
        let name = item.name;
        let body = match item.shape {
            Shape::Struct(fields, slots) => {
                let fields: String = fields.iter().map(|names| self.field(names)).collect();
                let slot = |slot: &Slot| {
                    let start = self.variable((&format!("(*{})", slot.name), slot.result));
                    self.signature(&format!("\t{start}"), slot, ");\n")
                };
                let slots: String = slots.iter().map(slot).collect();
                format!("struct {name} {{\n{fields}{slots}}};\n\n")
            }
            Shape::Union(fields) => {
                let fields: String = fields.iter().map(|&field| self.field(&[field])).collect();
                format!("union {name} {{\n{fields}}};\n\n")
            }
            Shape::Enum(values) => enumeration(name, values.iter().copied()),
            Shape::Numbers(values) => enumeration("", values.iter().copied()),
            Shape::Macros(values) => {
                let lines =
                    values.iter().map(|&(macro_, value)| define(macro_, value, name == "u64"));
                lines.collect::<String>() + "\n"
            }
        };
        format!("/*{} */\n{body}", item.doc.join("\n *"))
    }

    /// The expression that reaches a table from the first parameter of one of its slots.
    fn table_of(&self, table: &str, (object, kind): Named) -> String {
        let field_of = |owner: &str| match self.find(owner)?.shape {
            Shape::Struct(fields, _) => {
                fields.iter().find(|names| pointee(names[0].1) == Some(table)).map(|it| it[0].0)
            }
            _ => None,
        };
        // Calls that take any kind of endpoint take its `fid`.
        match (pointee(kind).and_then(field_of), field_of("fid_ep")) {
            (Some(field), _) => format!("{object}->{field}"),
            (None, Some(field)) => format!("((struct fid_ep *) {object})->{field}"),
            (None, None) => panic!("{kind} does not lead to {table}"),
        }
    }

    fn caller(&self, table: &str, slot: &Slot) -> String {
        let (ops, name) = (self.table_of(table, slot.parameters[0]), slot.name);
        let check = if slot.optional {
            format!("\tif (!FI_CHECK_OP({ops}, struct {table}, {name}))\n\t\treturn -FI_ENOSYS;\n")
        } else {
            String::new()
        };
        let keyword = if slot.result.is_empty() { "" } else { "return " };
        let arguments: Vec<_> = slot.parameters.iter().map(|it| it.0.to_owned()).collect();
        let call = wrap(&format!("\t{keyword}{ops}->{name}("), &arguments, ");", "\t\t");
        let (result, head) = (self.kind(slot.result), self.signature(slot.caller, slot, ")"));
        format!("static inline {result}\n{head}\n{{\n{check}{call}\n}}\n\n")
    }

    /// `struct name;` for each structure that the items point to.
    fn forward(&self, items: &[&Item]) -> String {
        let mut names = BTreeSet::new();
        for item in items {
            let Shape::Struct(fields, slots) = item.shape else { continue };
            let fields = fields.iter().flat_map(|names| names.iter());
            for (_, kind) in fields.chain(slots.iter().flat_map(|slot| slot.parameters)) {
                let target = pointee(kind).and_then(|inner| self.find(inner.rsplit(' ').next()?));
                names.extend(
                    target.filter(|it| matches!(it.shape, Shape::Struct(..))).map(|it| it.name),
                );
            }
        }
        names.iter().map(|name| format!("struct {name};\n")).collect::<String>() + "\n"
    }

    /// The types and constants of one header, and then the functions that call their slots.
    pub fn declarations(&self, items: &[&Item]) -> String {
        let mut text = self.forward(items);
        text.extend(items.iter().map(|item| self.item(item)));
        for item in items {
            let Shape::Struct(_, slots) = item.shape else { continue };
            let called = slots.iter().filter(|slot| !slot.caller.is_empty());
            text.extend(called.map(|slot| self.caller(item.name, slot)));
        }
        text
    }
}
