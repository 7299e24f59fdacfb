//! The interactive screen of `top`: its state, its keys and its drawing.

use cgwarden_proto::admin::{ExplainResponse, UsageResponse};
use clap::ValueEnum;
use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Row as TableRow, Table, TableState, Wrap},
};

use super::columns::{COLUMNS, Column, cells};
use crate::{
    render::{explain, plain},
    usage::{Readings, Row, Sort},
};

/// The narrowest terminal that has room for the STATE column.
const WIDE: u16 = 100;
/// The narrowest terminal that has room for every column.
const VERY_WIDE: u16 = 110;

/// The state of the interactive screen. The caller owns the terminal, and feeds in keys and data.
pub struct Screen {
    readings: Readings,
    sort: Sort,
    filter: String,
    /// Why the last refresh failed, if it did.
    problem: Option<String>,
    /// The explanation that is shown in place of the table, if any.
    explanation: Option<Explanation>,
    is_typing: bool,
    /// The id of the selected container, so that the selection follows it when the order changes.
    selected: Option<String>,
    table: TableState,
}

struct Explanation {
    container_id: String,
    text: String,
    /// The number of lines that are scrolled off the top.
    scroll: u16,
}

/// What the caller should do after a key press.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Draw the screen again.
    Draw,
    /// Fetch new data from the agent, and then draw the screen.
    Refresh,
    /// Leave the screen.
    Quit,
}

impl Screen {
    /// Creates a screen from the first reading of the counters.
    pub fn new(first: UsageResponse, sort: Sort, filter: String) -> Self {
        Self {
            readings: Readings::new(first),
            sort,
            filter,
            problem: None,
            explanation: None,
            is_typing: false,
            selected: None,
            table: TableState::new(),
        }
    }

    /// Adds a new reading of the counters.
    pub fn set_usage(&mut self, reading: UsageResponse) {
        self.readings.push(reading);
    }

    /// Returns the id of the container whose explanation is open. While there is one, a refresh
    /// fetches that explanation in place of the counters.
    pub fn explained_container(&self) -> Option<&str> {
        self.explanation.as_ref().map(|explanation| explanation.container_id.as_str())
    }

    /// Replaces the text of the open explanation.
    pub fn set_explanation(&mut self, response: &ExplainResponse) {
        if let Some(explanation) = &mut self.explanation {
            explanation.text = explain(response, false);
        }
    }

    /// Shows a message in place of the key help, or removes it.
    pub fn set_problem(&mut self, problem: Option<String>) {
        self.problem = problem;
    }

    fn rows(&self) -> Vec<Row> {
        self.readings.rows(&self.filter, self.sort)
    }

    fn position(&self, rows: &[Row]) -> usize {
        rows.iter().position(|row| Some(&row.id) == self.selected.as_ref()).unwrap_or(0)
    }

    /// Handles a key press.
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
        match (code, &mut self.explanation) {
            (KeyCode::Char(letter), _) if is_typing => self.filter.push(letter),
            (KeyCode::Backspace, _) if is_typing => drop(self.filter.pop()),
            (KeyCode::Enter, _) if is_typing => self.is_typing = false,
            (KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q'), Some(_)) => {
                self.explanation = None
            }
            (_, Some(Explanation { text, scroll, .. })) => {
                let last = text.lines().count().saturating_sub(1);
                *scroll = usize::from(*scroll)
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
                self.explanation = rows.get(self.position(&rows)).map(|row| Explanation {
                    container_id: row.id.clone(),
                    text: String::new(),
                    scroll: 0,
                });
                return Next::Refresh;
            }
            _ if step != 0 => {
                let position = self.position(&rows).saturating_add_signed(step);
                self.selected = rows.get(position).or(rows.last()).map(|row| row.id.clone());
            }
            _ => {}
        }
        Next::Draw
    }

    /// Draws the table, or the open explanation, above one line of help.
    pub fn draw(&mut self, frame: &mut Frame<'_>, colour: bool) {
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let rows = self.rows();
        let count = format!("{} of {}", rows.len(), self.readings.container_count());
        let help = match (&self.problem, &self.explanation) {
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
        if let Some(Explanation { text, scroll, .. }) = &self.explanation {
            return frame.render_widget(
                Paragraph::new(text.as_str()).wrap(Wrap { trim: false }).scroll((*scroll, 0)),
                body,
            );
        }

        let state = (body.width >= WIDE).then_some(("STATE", 11));
        let is_shown = |column: &Column| !column.is_extra || body.width >= VERY_WIDE;
        let columns = || COLUMNS.iter().filter(|column| is_shown(column));
        let fixed = columns().map(|column| column.width).chain(state.map(|(_, width)| width));
        let room = body.width.saturating_sub(fixed.clone().map(|width| width + 1).sum());
        let title = |text: &'static str, sort| {
            if sort == Some(self.sort) { Line::from(text).reversed() } else { Line::from(text) }
        };
        let titles = columns().map(|column| title(column.title, column.sort).right_aligned());
        let header = [title("CONTAINER", Some(Sort::Name))]
            .into_iter()
            .chain(titles)
            .chain(state.map(|(text, _)| text.into()));
        let alert = if colour { Style::new().yellow() } else { Style::new().bold() };
        let marked = |(text, stands_out): (String, bool)| {
            Line::styled(text, if stands_out { alert } else { Style::new() })
        };
        let table_row = |row: &Row| {
            let cells = cells(row).into_iter().zip(&COLUMNS).filter(|(_, column)| is_shown(column));
            let cells = cells.map(|(cell, _)| marked(cell).right_aligned());
            let needs_attention = row.state != "enforced";
            let name = marked((shortened(&row.name(), room.into()), needs_attention));
            TableRow::new(
                [name]
                    .into_iter()
                    .chain(cells)
                    .chain(state.map(|_| marked((plain(&row.state), needs_attention)))),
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

/// Shortens a name by dropping its middle, because the pods of one workload differ at the end of
/// their names.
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

#[cfg(test)]
mod tests {
    use cgwarden_proto::admin::{Container, Usage};
    use ratatui::{Terminal, backend::TestBackend};

    use super::*;

    fn screen() -> Screen {
        let usage = |name: &str| Usage {
            container: Some(Container {
                container: name.into(),
                id: name.into(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let first = UsageResponse { containers: vec![usage("db"), usage("web")], microseconds: 1 };
        Screen::new(first, Sort::Name, String::new())
    }

    #[test]
    fn enter_explains_the_selected_container_and_q_first_closes_the_explanation() {
        let mut screen = screen();
        screen.press(KeyCode::Down.into());
        assert_eq!(screen.press(KeyCode::Enter.into()), Next::Refresh);
        assert_eq!(screen.explained_container(), Some("web"));
        assert_eq!(screen.press(KeyCode::Char('q').into()), Next::Draw);
        assert_eq!(screen.press(KeyCode::Char('q').into()), Next::Quit);
    }

    #[test]
    fn a_typed_filter_hides_the_other_rows() {
        let mut screen = screen();
        for key in [KeyCode::Char('/'), KeyCode::Char('w'), KeyCode::Enter] {
            screen.press(key.into());
        }
        let mut terminal = Terminal::new(TestBackend::new(80, 5)).unwrap();
        terminal.draw(|frame| screen.draw(frame, false)).unwrap();
        let shown = terminal.backend().to_string();
        assert!(shown.contains("/web") && !shown.contains("/db"), "{shown}");
        assert!(shown.contains("1 of 2 match \"w\""), "{shown}");
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(shortened("shop/web-7d9f/app", 10), "shop…f/app");
        assert_eq!(shortened("shop/web", 10), "shop/web");
    }
}
