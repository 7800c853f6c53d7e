//! An SVG of every ratio on one logarithmic axis.

use crate::report::{Report, number};
use crate::row::{Row, Spread, Target};

const WIDTH: f64 = 1100.0;
/// Where the axis begins and ends.
const LEFT: f64 = 560.0;
const RIGHT: f64 = 960.0;
const TOP: f64 = 84.0;
const LINE: f64 = 20.0;
/// The axis runs from two to the minus this, to two to this. Points beyond it lie on its ends.
const OCTAVES: i32 = 4;

const STYLE: &str = "text{font:12px sans-serif;fill:#222} .title{font-weight:bold} \
    .tick{text-anchor:middle} .grid{stroke:#ddd} .even{stroke:#666} .goal{fill:#cfe8d5} \
    circle{fill:#555} .round{opacity:.35} .met{fill:#17753a} .missed{fill:#c2290a}";
const KEY: &str = "Ratio to the baseline. Small dots are rounds, the large one is their median, \
    and the green band is the target.";

pub fn ratios(report: &Report) -> String {
    let (mut marks, mut y) = (Vec::new(), TOP);
    for outcome in &report.outcomes {
        let rows: Vec<_> =
            outcome.rows.iter().filter_map(|row| Some((row, row.ratio()?))).collect();
        if !rows.is_empty() {
            marks.push(text(12.0, y + 6.0, "title", outcome.experiment.title));
            y += LINE + 6.0;
        }
        for (row, ratio) in rows {
            marks.extend(draw(row, ratio, y));
            y += LINE;
        }
    }
    let height = y + LINE;
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}">"#),
        format!(r#"<style>{STYLE}</style><rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        text(12.0, 18.0, "title", &report.preamble()),
        text(12.0, 38.0, "", KEY),
    ];
    for octave in -OCTAVES..=OCTAVES {
        let (x, class) = (place(2f64.powi(octave)), if octave == 0 { "even" } else { "grid" });
        let label = format!("{}{}", if octave < 0 { "1/" } else { "" }, 1 << octave.abs());
        let (top, bottom) = (TOP - 8.0, y - 8.0);
        parts.push(format!(r#"<path class="{class}" d="M{x} {top}V{bottom}"/>"#));
        parts.extend([top - 12.0, y + 4.0].map(|y| text(x, y, "tick", &label)));
    }
    [parts, marks, vec!["</svg>\n".into()]].concat().join("\n")
}

fn draw(row: &Row, ratio: Spread, y: f64) -> Vec<String> {
    let (subject, baseline) = (row.subject[0], row.baseline[0]);
    let label = format!("{}: {} / {} ({})", row.work, subject.who, baseline.who, subject.unit);
    let verdict = row.is_met().map_or("", |met| if met { "met" } else { "missed" });
    let band = row.target.map(|target| {
        let bound = place(target.bound());
        let (x, end) =
            if matches!(target, Target::AtLeast(_)) { (bound, RIGHT) } else { (LEFT, bound) };
        let (top, width) = (y - 6.0, end - x);
        format!(r#"<rect class="goal" x="{x:.1}" y="{top}" width="{width:.1}" height="12"/>"#)
    });
    let dot = |ratio, class, radius| {
        format!(r#"<circle class="{class}" cx="{:.1}" cy="{y}" r="{radius}"/>"#, place(ratio))
    };
    let mut marks = Vec::from_iter(band);
    marks.extend(row.ratios().into_iter().map(|ratio| dot(ratio, "round", 2.5)));
    marks.push(dot(ratio.median, verdict, 5.0));
    marks.push(text(24.0, y, "", &label));
    marks.push(text(RIGHT + 16.0, y, verdict, &format!("{} {verdict}", number(ratio.median))));
    marks
}

fn place(ratio: f64) -> f64 {
    let octaves = f64::from(OCTAVES);
    LEFT + (RIGHT - LEFT) * (ratio.log2().clamp(-octaves, octaves) + octaves) / (2.0 * octaves)
}

/// Text whose middle is at the height `y`.
fn text(x: f64, y: f64, class: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text class="{class}" x="{x}" y="{}">{words}</text>"#, y + 4.0)
}
