//! Aligned tables.

use super::plain;

/// Renders rows in aligned columns. An empty cell is shown as `-`. Only a column with the title
/// STATE is coloured.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    colour: bool,
) -> String {
    let cleaned = rows
        .into_iter()
        .map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { plain(&cell) }));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(cleaned).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(header).map(|((cell, width), title)| {
            let code = match cell.as_str() {
                _ if !colour || title != "STATE" || cell == title => {
                    return format!("{cell:width$}");
                }
                "enforced" | "followed" | "restored" | "ok" => 32,
                "refused" | "contested" | "fail" => 31,
                _ => 33,
            };
            format!("\x1b[{code}m{cell}\x1b[0m{}", " ".repeat(width - cell.chars().count()))
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_an_empty_cell_is_a_dash() {
        let rows = [["größer", ""], ["a", "b"]].map(|row| row.map(String::from));
        assert_eq!(table(["NAME", "X"], rows, false), "NAME    X\ngrößer  -\na       b\n");
    }

    #[test]
    fn only_the_state_is_coloured_and_its_padding_is_not() {
        let rows = [["ok", "ok"].map(String::from)];
        assert_eq!(table(["STATE", "X"], rows, true), "STATE  X\n\x1b[32mok\x1b[0m     ok\n");
    }
}
