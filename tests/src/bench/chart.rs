//! The distribution of each subject's repair times, as an SVG.

use std::{fmt::Write, time::Duration};

use super::table::percentile;

const COLOURS: [&str; 4] = ["#0072b2", "#666666", "#e69f00", "#cc79a7"];
const DECADES: [&str; 7] = ["10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s", "10 s"];

pub fn draw(series: [(&str, &[Duration]); 4]) -> Result<String, std::fmt::Error> {
    let x = |time: Duration| 60.0 + 100.0 * (time.as_secs_f64().log10() + 5.0).clamp(0.0, 6.0);
    let y = |percent: usize| 270 - 2 * percent;
    let mut svg = String::from(concat!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 310" font-family="sans-serif" font-size="12">"#,
        r#"<rect width="700" height="310" fill="white"/>"#,
        r#"<text x="60" y="24" font-size="15">Share of foreign writes that are undone within a time</text>"#,
    ));
    for (label, left) in DECADES.iter().zip((60..).step_by(100)) {
        write!(
            svg,
            r##"<path d="M{left} 70V270" stroke="#ddd"/><text x="{left}" y="288" text-anchor="middle">{label}</text>"##
        )?;
    }
    for (percent, top) in [0, 50, 100].map(|percent| (percent, y(percent))) {
        write!(
            svg,
            r##"<path d="M60 {top}H660" stroke="#ddd"/><text x="52" y="{}" text-anchor="end">{percent}%</text>"##,
            top + 4
        )?;
    }
    for (((name, samples), colour), left) in
        series.into_iter().zip(COLOURS).zip((60..).step_by(150))
    {
        let points: Vec<_> = (0..=100)
            .step_by(2)
            .map(|percent| format!("{:.0},{}", x(percentile(samples, percent)), y(percent)))
            .collect();
        write!(
            svg,
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
            points.join(" ")
        )?;
        write!(
            svg,
            r#"<path d="M{left} 48h20" stroke="{colour}" stroke-width="3"/><text x="{}" y="52">{name}</text>"#,
            left + 26
        )?;
    }
    Ok(svg + "</svg>")
}
