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

/// A column is cut to no less than this. Then columns are left out, from the right.
const NARROWEST: usize = 14;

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
            Layout::horizontal([Constraint::Min(20), Constraint::Max(45)]).areas(top);
        let processes = self.now.processes.len();
        frame.render_widget(
            Line::from(format!("{}: {processes} found", text::plain(&self.now.host))).bold(),
            host,
        );
        frame.render_widget(Line::from(keys).dim(), help);

        let place = self.chosen.selected().unwrap_or(0).min(subjects.len().saturating_sub(1));
        self.chosen.select(Some(place));
        let endpoints =
            table(&ENDPOINTS, subjects.iter().map(|&it| tables.endpoint(it)).collect(), list);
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
        for (area, titles, rows) in [(above, &LINKS[..], links), (below, &QUEUES, queues)] {
            let (room, len) = (usize::from(area.height).saturating_sub(1), rows.len());
            let shown =
                rows.into_iter().skip(self.scrolled.min(len.saturating_sub(room))).take(room);
            frame.render_widget(table(titles, shown.collect(), area), area);
        }
    }
}

fn split(area: Rect, upper: usize) -> [Rect; 2] {
    let upper = upper.try_into().unwrap_or(u16::MAX);
    Layout::vertical([Constraint::Length(upper), Constraint::Fill(1)]).areas(area)
}

/// With columns as wide as their contents, if there is room. A cell that is cut shows it, since the
/// start of a number is another number.
fn table<'a>(titles: &[&'a str], rows: Vec<Vec<String>>, area: Rect) -> Table<'a> {
    let width = |text: &str| Line::from(text).width();
    let widest = |(column, title): (usize, &&str)| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| width(cell))
            .fold(width(title), usize::max)
    };
    let room = usize::from(area.width);
    let mut widths: Vec<usize> =
        titles.iter().enumerate().map(widest).map(|it| it.min(room)).collect();
    let total = |widths: &[usize], gap: usize| {
        widths.iter().map(|it| it + gap).sum::<usize>().saturating_sub(gap)
    };
    let gap = if total(&widths, 2) <= room { 2 } else { 1 };
    while total(&widths, gap) > room {
        match widths.iter_mut().max().filter(|widest| **widest > NARROWEST) {
            Some(widest) => *widest -= 1,
            None => drop(widths.pop()),
        }
    }
    let fit = |(mut cell, &most): (String, &usize)| {
        if width(&cell) > most {
            cell = cell.chars().take(most).collect();
            while width(&cell) >= most && cell.pop().is_some() {}
            cell.push('…');
        }
        cell
    };
    let rows = rows.into_iter().map(|row| Row::new(row.into_iter().zip(&widths).map(fit)));
    let header = Row::new(titles[..widths.len()].iter().copied()).bold().underlined();
    Table::new(rows, widths.iter().map(|&it| it as u16)).column_spacing(gap as u16).header(header)
}
