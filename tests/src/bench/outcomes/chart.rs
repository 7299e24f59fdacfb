//! Each workload's three figures as bars, in an SVG.

use std::fmt::Write;

use super::outcome::Outcome;

const SUBJECTS: [(&str, &str); 3] =
    [("No policy", "#999999"), ("Policy", "#0072b2"), ("Best case", "#009e73")];
const ROW_HEIGHT: usize = 72;

/// Each row has a scale of its own. A row whose figures are all 0 is left out.
pub fn draw(outcomes: &[Outcome]) -> Result<String, std::fmt::Error> {
    let longest = |outcome: &Outcome| {
        outcome.figures.iter().flatten().fold(0.0, |most, (one, _)| one.max(most))
    };
    let rows: Vec<_> = outcomes.iter().filter(|outcome| longest(outcome) > 0.0).collect();
    let height = 44 + ROW_HEIGHT * rows.len();
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {height}" font-family="sans-serif" font-size="12"><rect width="700" height="{height}" fill="white"/>"#
    );
    for ((name, colour), left) in SUBJECTS.iter().zip((20..).step_by(110)) {
        write!(
            svg,
            r#"<path d="M{left} 20h20" stroke="{colour}" stroke-width="11"/><text x="{}" y="24">{name}</text>"#,
            left + 26
        )?;
    }
    for (outcome, top) in rows.into_iter().zip((54..).step_by(ROW_HEIGHT)) {
        write!(svg, r#"<text x="20" y="{top}" font-weight="bold">{}</text>"#, outcome.what)?;
        for ((figure, (_, colour)), y) in
            outcome.figures.iter().zip(SUBJECTS).zip((top + 14..).step_by(14))
        {
            let Some((number, text)) = figure else { continue };
            let length = 560.0 * number / longest(outcome);
            write!(
                svg,
                r#"<path d="M20 {y}h{length:.0}" stroke="{colour}" stroke-width="11"/><text x="{:.0}" y="{}">{text}</text>"#,
                length + 26.0,
                y + 4
            )?;
        }
    }
    Ok(svg + "</svg>")
}
