//! What `top` shows, and what its keys do.

use cgwarden_proto::admin::UsageResponse;
use clap::ValueEnum;
use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Row as TableRow, Table, TableState, Wrap},
};

use super::rows::{self, COLUMNS, Row, Sort};
use crate::cli::output::{has_colour, plain};

/// From this width on there is room for the state.
const WIDE: u16 = 100;

pub struct Screen {
    pub readings: [UsageResponse; 2],
    pub sort: Sort,
    pub filter: String,
    /// Why the last reading failed.
    pub problem: Option<String>,
    /// The id of the container whose explanation is shown, that text, and how far it is scrolled.
    pub explained: Option<(String, String, u16)>,
    is_typing: bool,
    /// By id, so that it stays with its container as the order changes.
    selected: Option<String>,
    table: TableState,
}

#[derive(PartialEq, Eq)]
pub enum Next {
    Draw,
    Read,
    Quit,
}

impl Screen {
    pub fn new(first: UsageResponse, sort: Sort, filter: String) -> Self {
        let readings = [UsageResponse::default(), first];
        Self {
            readings,
            sort,
            filter,
            problem: None,
            explained: None,
            is_typing: false,
            selected: None,
            table: TableState::new(),
        }
    }

    pub fn rows(&self) -> Vec<Row> {
        rows::between(&self.readings[0], &self.readings[1], &self.filter, self.sort)
    }

    fn position(&self, rows: &[Row]) -> usize {
        rows.iter().position(|row| Some(&row.id) == self.selected.as_ref()).unwrap_or(0)
    }

    pub fn press(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent) -> Next {
        let step: isize = match code {
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return Next::Quit,
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -20,
            KeyCode::PageDown => 20,
            _ => 0,
        };
        let (rows, is_typing) = (self.rows(), self.is_typing);
        match (code, &mut self.explained) {
            (KeyCode::Char(letter), _) if is_typing => self.filter.push(letter),
            (KeyCode::Backspace, _) if is_typing => drop(self.filter.pop()),
            (KeyCode::Enter, _) if is_typing => self.is_typing = false,
            (KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q'), Some(_)) => self.explained = None,
            (_, Some((_, text, top))) => {
                let last = text.lines().count().saturating_sub(1);
                *top = usize::from(*top)
                    .saturating_add_signed(step)
                    .min(last)
                    .try_into()
                    .unwrap_or(u16::MAX);
            }
            (KeyCode::Char('q'), _) => return Next::Quit,
            (KeyCode::Esc, _) => (self.filter, self.is_typing) = (String::new(), false),
            (KeyCode::Char('/'), _) => self.is_typing = true,
            (KeyCode::Char('s') | KeyCode::Right | KeyCode::Left, _) => {
                let all = Sort::value_variants();
                let turn = if code == KeyCode::Left { all.len() - 1 } else { 1 };
                self.sort = all[(self.sort as usize + turn) % all.len()];
            }
            (KeyCode::Enter, _) => {
                self.explained =
                    rows.get(self.position(&rows)).map(|row| (row.id.clone(), String::new(), 0));
                return Next::Read;
            }
            _ if step != 0 => {
                let position = self.position(&rows).saturating_add_signed(step);
                self.selected = rows.get(position).or(rows.last()).map(|row| row.id.clone());
            }
            _ => {}
        }
        Next::Draw
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let rows = self.rows();
        let count = format!("{} of {}", rows.len(), self.readings[1].containers.len());
        let help = match (&self.problem, &self.explained) {
            (Some(problem), _) => problem.clone(),
            (_, Some(_)) => "↑↓ scroll   Esc back".into(),
            _ if self.is_typing => format!("Filter: {}_", self.filter),
            _ if self.filter.is_empty() => {
                format!("{count}   ↑↓ select   Enter explain   s sort   / filter   q quit")
            }
            _ => format!(
                "{count} match \"{}\"   Esc clears   Enter explain   s sort   q quit",
                self.filter
            ),
        };
        frame.render_widget(Line::from(plain(&help)).dim(), footer);
        if let Some((_, text, top)) = &self.explained {
            return frame.render_widget(
                Paragraph::new(text.as_str()).wrap(Wrap { trim: false }).scroll((*top, 0)),
                body,
            );
        }

        let state = (body.width >= WIDE).then_some(("STATE", 11));
        let fixed = COLUMNS.iter().map(|(_, width, _)| *width).chain(state.map(|(_, width)| width));
        let room = body.width.saturating_sub(fixed.clone().map(|width| width + 1).sum());
        let title = |text: &'static str, sort| {
            if sort == self.sort { Line::from(text).reversed() } else { Line::from(text) }
        };
        let titles = COLUMNS.iter().map(|(text, _, sort)| title(text, *sort).right_aligned());
        let header = [title("CONTAINER", Sort::Name)]
            .into_iter()
            .chain(titles)
            .chain(state.map(|(text, _)| text.into()));
        let alert = if has_colour() { Style::new().yellow() } else { Style::new().bold() };
        let marked = |(text, stands_out): (String, bool)| {
            Line::styled(text, if stands_out { alert } else { Style::new() })
        };
        let table_row = |row: &Row| {
            let cells = row.cells().map(|cell| marked(cell).right_aligned());
            let is_odd = row.state != "enforced";
            let name = marked((shortened(&row.name(), room.into()), is_odd));
            TableRow::new(
                [name]
                    .into_iter()
                    .chain(cells)
                    .chain(state.map(|_| marked((plain(&row.state), is_odd)))),
            )
        };
        let widths = [room].into_iter().chain(fixed).map(Constraint::Length);
        let table =
            Table::new(rows.iter().map(table_row), widths).header(TableRow::new(header).bold());
        self.table.select(Some(self.position(&rows)));
        frame.render_stateful_widget(
            table.row_highlight_style(Style::new().reversed()),
            body,
            &mut self.table,
        );
    }
}

/// Drops the middle, because pods of one workload differ at the end of their names.
fn shortened(name: &str, room: usize) -> String {
    let letters: Vec<_> = name.chars().collect();
    if letters.len() <= room || room < 3 {
        return name.into();
    }
    let head = (room - 1) / 2;
    letters[..head]
        .iter()
        .chain(&['…'])
        .chain(&letters[letters.len() - (room - 1 - head)..])
        .collect()
}
