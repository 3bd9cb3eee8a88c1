//! The view on a terminal.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};

use crate::snapshot::Snapshot;
use crate::tables::{ENDPOINTS, LINKS, QUEUES, Tables};
use crate::{Options, host, text, why};

/// How long a new snapshot may wait to be shown, and the least time between two.
const BEAT: Duration = Duration::from_millis(100);

/// The columns of each table, which fill 80 with the gaps. Those of 0 share what is left.
const ENDPOINT_WIDTHS: [u16; 11] = [7, 5, 0, 9, 0, 5, 5, 4, 4, 4, 5];
const LINK_WIDTHS: [u16; 11] = [0, 4, 7, 5, 4, 4, 4, 7, 6, 4, 4];
const QUEUE_WIDTHS: [u16; 5] = [14, 7, 0, 0, 7];

struct View {
    /// The snapshot before the last, and the last.
    before: Option<Snapshot>,
    now: Snapshot,
    chosen: TableState,
    /// How many rows of the lower part are scrolled away.
    scrolled: usize,
    shows_why: bool,
    older_than: Duration,
}

pub fn run(first: Snapshot, pids: Vec<i32>, options: &Options) -> Result<()> {
    // A process that is silent takes seconds to give up on, and the keys must work meanwhile.
    let ((sender, snapshots), interval) = (mpsc::sync_channel(0), options.interval.max(BEAT));
    std::thread::spawn(move || {
        std::thread::sleep(interval);
        while sender.send(host::snapshot(&pids)).is_ok() {
            std::thread::sleep(interval);
        }
    });
    let chosen = TableState::new().with_selected(0);
    let older_than = options.older_than;
    let view = View { before: None, now: first, chosen, scrolled: 0, shows_why: false, older_than };
    let outcome = view.show(&mut ratatui::try_init()?, &snapshots);
    ratatui::restore();
    outcome
}

impl View {
    fn show(
        mut self,
        terminal: &mut DefaultTerminal,
        snapshots: &Receiver<Result<Snapshot>>,
    ) -> Result<()> {
        loop {
            terminal.draw(|frame| self.draw(frame))?;
            loop {
                if let Ok(next) = snapshots.try_recv() {
                    self.before = Some(std::mem::replace(&mut self.now, next?));
                    break;
                } else if event::poll(BEAT)? {
                    match event::read()? {
                        Event::Key(key) if !self.press(key) => return Ok(()),
                        _ => break,
                    }
                }
            }
        }
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        let scrolled = std::mem::take(&mut self.scrolled);
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return false,
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return false,
            KeyCode::Char('w' | 'W') => self.shows_why = !self.shows_why,
            KeyCode::Down | KeyCode::Char('j') => self.chosen.select_next(),
            KeyCode::Up | KeyCode::Char('k') => self.chosen.select_previous(),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scrolled = scrolled + 5,
            KeyCode::PageUp => self.scrolled = scrolled.saturating_sub(5),
            _ => self.scrolled = scrolled,
        }
        true
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let hosts = std::slice::from_ref(&self.now);
        let tables = Tables::new(hosts, self.before.as_slice());
        let subjects = tables.subjects();
        let rows = (subjects.len() + 1).min(usize::from(frame.area().height) * 2 / 5).max(2);
        let [top, list, _, lower] = Layout::vertical(
            [1, rows as u16, 1].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]),
        )
        .areas(frame.area());
        let keys = "↑↓ endpoint  PgUp/PgDn scroll  w why  q quit";
        let [host, help] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(45)]).areas(top);
        let processes = self.now.processes.len();
        frame.render_widget(
            Line::from(format!("{}: {processes} found", text::plain(&self.now.host))).bold(),
            host,
        );
        frame.render_widget(Line::from(keys).right_aligned().dim(), help);

        let place = self.chosen.selected().unwrap_or(0).min(subjects.len().saturating_sub(1));
        self.chosen.select(Some(place));
        let endpoints =
            table(&ENDPOINTS, &ENDPOINT_WIDTHS, subjects.iter().map(|&it| tables.endpoint(it)));
        frame.render_stateful_widget(
            endpoints.row_highlight_style(Style::new().reversed()),
            list,
            &mut self.chosen,
        );

        let Some(&subject) = subjects.get(place).filter(|_| !self.shows_why) else {
            let sentences = why::explain(hosts, self.older_than);
            self.scrolled = self.scrolled.min(sentences.len() - 1);
            let lines: Vec<Line<'_>> =
                sentences.into_iter().skip(self.scrolled).map(Line::from).collect();
            return frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: true }), lower);
        };
        let title = [Line::from(tables.title(subject)).bold()].into_iter();
        let title: Vec<Line<'_>> =
            title.chain(tables.caches(subject.member).map(Line::from)).collect();
        let [heading, rest] = split(lower, title.len());
        frame.render_widget(Paragraph::new(title), heading);
        let (links, queues): (Vec<_>, Vec<_>) =
            (tables.links(subject).collect(), tables.queues(subject).collect());
        self.scrolled = self.scrolled.min(links.len().max(queues.len()).saturating_sub(1));
        let half = usize::from(rest.height)
            .saturating_sub((queues.len() + 1).min(usize::from(rest.height) / 2));
        let [above, below] = split(rest, (links.len() + 2).min(half));
        for (area, titles, widths, rows) in
            [(above, &LINKS[..], &LINK_WIDTHS[..], links), (below, &QUEUES, &QUEUE_WIDTHS, queues)]
        {
            let (room, len) = (usize::from(area.height).saturating_sub(1), rows.len());
            let shown =
                rows.into_iter().skip(self.scrolled.min(len.saturating_sub(room))).take(room);
            frame.render_widget(table(titles, widths, shown), area);
        }
    }
}

fn split(area: Rect, upper: usize) -> [Rect; 2] {
    let upper = upper.try_into().unwrap_or(u16::MAX);
    Layout::vertical([Constraint::Length(upper), Constraint::Fill(1)]).areas(area)
}

fn table<'a>(
    titles: &[&'a str],
    widths: &[u16],
    rows: impl Iterator<Item = Vec<String>>,
) -> Table<'a> {
    let width =
        |&width: &u16| if width == 0 { Constraint::Fill(1) } else { Constraint::Length(width) };
    let header = Row::new(titles.iter().copied()).bold().underlined();
    Table::new(rows.map(Row::new), widths.iter().map(width)).header(header)
}
