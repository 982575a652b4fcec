//! What the SVG charts share. Ink is `currentColor`, and the series' colours suit light and dark alike.

use maud::{Markup, html};

use crate::text::one_line;

/// The colour of the n-th series.
pub fn colour(n: usize) -> &'static str {
    const PALETTE: [&str; 12] = [
        "#9aa3ad", "#4c8ed9", "#f0932f", "#2fae9b", "#a678d4", "#e2555f", "#c9b037", "#5cc3e8", "#f08fc0", "#a9785a",
        "#7cb342", "#6670d6",
    ];
    PALETTE[n % PALETTE.len()]
}

/// A plotting area, in the SVG's units.
#[derive(Clone, Copy)]
pub struct Plot {
    pub left: f64,
    pub top: f64,
    pub width: f64,
    pub height: f64,
}

impl Plot {
    /// From 0 at the left edge to 1 at the right.
    pub fn x(&self, fraction: f64) -> f64 {
        short(self.left + fraction * self.width)
    }

    /// From 0 at the bottom to 1 at the top.
    pub fn y(&self, fraction: f64) -> f64 {
        short(self.top + (1.0 - fraction) * self.height)
    }

    /// A labelled horizontal line at each fraction of the height.
    pub fn grid(&self, ticks: impl Iterator<Item = (f64, String)>) -> Markup {
        html! {
            @for (fraction, text) in ticks {
                @let y = self.y(fraction);
                line x1=(self.x(0.0)) x2=(self.x(1.0)) y1=(y) y2=(y) stroke="currentColor" opacity="0.14" {}
                (label(self.left - 7.0, y + 4.0, "end", &text))
            }
        }
    }
}

pub fn label(x: f64, y: f64, anchor: &str, text: &str) -> Markup {
    html! { text x=(x) y=(y) text-anchor=(anchor) font-size="12" fill="currentColor" opacity="0.8" { (one_line(text)) } }
}

/// Rounds a coordinate so that it prints in a few digits.
pub fn short(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
