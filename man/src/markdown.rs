//! Markdown as a manual page. A terminal is too narrow for tables of sentences, so each row of a
//! table becomes a tagged paragraph.

use clap_mangen::roff::{Inline, Roff, bold, italic, line_break, roman};
use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};

#[derive(Default)]
struct Writer {
    page: Roff,
    line: Vec<Inline>,
    font: Option<fn(String) -> Inline>,
    /// For each open list, the next item's number if it has numbers.
    lists: Vec<Option<u64>>,
    starts_item: bool,
    columns: Vec<String>,
    cells: Vec<Vec<Inline>>,
    is_code: bool,
}

/// A page whose NAME section is `name`, and whose other sections are the text's `##` headings.
pub fn page(title: &str, section: u8, name: &str, text: &str) -> String {
    let mut writer = Writer::default();
    let source = format!("Weft {}", env!("CARGO_PKG_VERSION"));
    // The empty date needs quotes, which `Roff` puts only around arguments with spaces.
    writer.page.control("TH", [&title.to_uppercase(), &section.to_string(), "\"\"", &source]);
    writer.page.control("nh", []).control("ad", ["l"]);
    writer.page.control("SH", ["NAME"]).text([roman(name)]);
    Parser::new_ext(text, Options::ENABLE_TABLES).for_each(|event| writer.take(event));
    writer.page.render()
}

fn plain(inlines: &[Inline]) -> String {
    let text = |inline: &Inline| match inline {
        Inline::Roman(text) | Inline::Bold(text) | Inline::Italic(text) => text.clone(),
        Inline::LineBreak => " ".to_owned(),
    };
    inlines.iter().map(text).collect()
}

impl Writer {
    fn request<const N: usize>(&mut self, name: &str, arguments: [&str; N]) {
        if !self.line.is_empty() {
            self.page.text(std::mem::take(&mut self.line));
        }
        self.page.control(name, arguments);
    }

    fn take(&mut self, event: Event<'_>) {
        let starts_item = std::mem::take(&mut self.starts_item);
        match event {
            Event::Text(text) if self.is_code => {
                text.lines().for_each(|line| _ = self.page.text([roman(line)]));
            }
            Event::Text(text) | Event::InlineHtml(text) => {
                self.line.push(self.font.unwrap_or(Inline::Roman)(text.into_string()));
            }
            Event::Code(text) => self.line.push(bold(text.into_string())),
            Event::SoftBreak => self.line.push(roman(" ")),
            Event::HardBreak => self.line.push(line_break()),
            Event::Start(Tag::Paragraph) if starts_item => {}
            Event::Start(tag) => self.open(tag),
            Event::End(tag) => self.close(tag),
            _ => {}
        }
    }

    fn open(&mut self, tag: Tag<'_>) {
        match tag {
            Tag::Paragraph => self.request(if self.lists.is_empty() { "PP" } else { "IP" }, []),
            Tag::Emphasis => self.font = Some(italic),
            Tag::Strong => self.font = Some(bold),
            Tag::CodeBlock(_) => {
                self.request("IP", []);
                self.request("EX", []);
                self.is_code = true;
            }
            Tag::List(first) => {
                self.request("RS", [if self.lists.is_empty() { "0" } else { "4" }]);
                self.lists.push(first);
            }
            Tag::Item => {
                let number = self.lists.last_mut().and_then(Option::as_mut);
                let number = number.map(|next| std::mem::replace(next, *next + 1));
                self.request("IP", [&number.map_or("\\(bu".to_owned(), |n| format!("{n}.")), "4"]);
                self.starts_item = true;
            }
            _ => {}
        }
    }

    fn close(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Paragraph => _ = self.page.text(std::mem::take(&mut self.line)),
            TagEnd::Heading(level) => {
                let title = plain(&std::mem::take(&mut self.line));
                match level {
                    HeadingLevel::H1 | HeadingLevel::H2 => {
                        self.request("SH", [&title.to_uppercase()])
                    }
                    _ => self.request("SS", [&title]),
                }
            }
            TagEnd::Emphasis | TagEnd::Strong => self.font = None,
            TagEnd::CodeBlock => {
                self.request("EE", []);
                self.is_code = false;
            }
            TagEnd::List(_) => {
                self.request("RE", []);
                self.lists.pop();
            }
            TagEnd::TableCell => self.cells.push(std::mem::take(&mut self.line)),
            TagEnd::TableHead => {
                self.columns = self.cells.drain(..).map(|cell| plain(&cell)).collect()
            }
            TagEnd::TableRow => self.row(),
            _ => {}
        }
    }

    fn row(&mut self) {
        let mut cells = std::mem::take(&mut self.cells).into_iter();
        self.page.control("TP", []).text(cells.next().unwrap_or_default());
        for (column, cell) in
            self.columns.iter().skip(1).zip(cells).filter(|(_, cell)| !cell.is_empty())
        {
            let label = (self.columns.len() > 2 && !column.is_empty())
                .then(|| italic(format!("{column}: ")));
            self.page.text(label.into_iter().chain(cell).collect::<Vec<_>>()).control("br", []);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_that_looks_like_roff_stays_text() {
        let page =
            super::page("t", 7, "t - test", "```\n.so /etc/passwd\n```\n\n'a `\\n` b\n\n`.so` c");
        assert!(
            !page.lines().any(|line| line.starts_with(".so") || line.starts_with('\'')),
            "{page}"
        );
        assert!(page.contains("\\fB\\\\n\\fR"), "{page}");
    }
}
