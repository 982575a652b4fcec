//! Curves of losses, validation and sampling weights: a run's log reduced to a few points per stage and language, and drawn.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::chart::{Plot, label};

/// The most points in a curve, however long its stage.
const POINTS: usize = 80;

/// The axis is logarithmic, so smaller losses are drawn at this one.
const LOWEST_LOSS: f64 = 1e-3;

/// What the curves need from a line of a run's `metrics.jsonl`.
#[derive(Clone, Debug, Deserialize)]
pub struct Step {
    pub stage: String,
    /// From 1, within the stage.
    pub step: u64,
    pub loss: f64,
    /// The mean loss of each source's rows. A source with no row in the batch is absent.
    pub languages: BTreeMap<String, f64>,
    /// Both by language, and only in some steps of some stages.
    #[serde(default)]
    pub validation: BTreeMap<String, Validated>,
    #[serde(default)]
    pub weights: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Validated {
    loss: f64,
    #[serde(rename = "p@1")]
    p1: f64,
}

/// What a chart shows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Loss,
    ValidationLoss,
    ValidationP1,
    Weights,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Loss, Self::ValidationLoss, Self::ValidationP1, Self::Weights];

    pub fn title(self) -> &'static str {
        ["Training loss", "Validation loss", "Validation P@1", "Sampling weights"][self as usize]
    }

    pub fn caption(self) -> &'static str {
        match self {
            Self::Loss => "On a logarithmic scale. Long stages show means over windows of steps.",
            Self::ValidationLoss => "On held-out rows, and a logarithmic scale.",
            Self::ValidationP1 => "On held-out rows, as a fraction.",
            Self::Weights => "Each language's share of the rows drawn.",
        }
    }
}

/// (step, value) pairs, each the mean over a window of consecutive steps.
pub type Curve = Vec<(f64, f64)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageCurves {
    pub stage: String,
    pub steps: u64,
    pub loss: Curve,
    pub languages: BTreeMap<String, Curve>,
    #[serde(default)]
    pub validation_loss: BTreeMap<String, Curve>,
    #[serde(default)]
    pub validation_p1: BTreeMap<String, Curve>,
    #[serde(default)]
    pub weights: BTreeMap<String, Curve>,
}

impl StageCurves {
    /// The curves of each stage in a run's log, which is in order of training.
    pub fn from_log(log: &[Step]) -> Vec<Self> {
        log.chunk_by(|a, b| a.stage == b.stage).map(Self::from_stage).collect()
    }

    fn from_stage(steps: &[Step]) -> Self {
        let curve = |loss: &dyn Fn(&Step) -> Option<f64>| -> Curve {
            let points: Curve = steps.iter().filter_map(|step| Some((step.step as f64, loss(step)?))).collect();
            // Windows differ in length by at most one step, so that the last point is no noisier than the others.
            let windows = points.len().min(POINTS);
            let mean = |n: usize| {
                let window = &points[n * points.len() / windows..(n + 1) * points.len() / windows];
                let (step, loss) = window.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0, sum.1 + point.1));
                (step / window.len() as f64, loss / window.len() as f64)
            };
            (0..windows).map(mean).collect()
        };
        let by_language = |values: &dyn Fn(&Step) -> Vec<(&String, f64)>| {
            let names = BTreeSet::from_iter(steps.iter().flat_map(values).map(|(name, _)| name));
            let value = |step: &Step, name| Some(values(step).into_iter().find(|(of, _)| *of == name)?.1);
            names.into_iter().map(|name| (name.clone(), curve(&|step| value(step, name)))).collect()
        };
        let last = &steps[steps.len() - 1];
        Self {
            stage: last.stage.clone(),
            steps: last.step,
            loss: curve(&|step| Some(step.loss)),
            languages: by_language(&|step| step.languages.iter().map(|(name, &loss)| (name, loss)).collect()),
            validation_loss: by_language(&|step| step.validation.iter().map(|(name, it)| (name, it.loss)).collect()),
            validation_p1: by_language(&|step| step.validation.iter().map(|(name, it)| (name, it.p1)).collect()),
            weights: by_language(&|step| step.weights.iter().map(|(name, &weight)| (name, weight)).collect()),
        }
    }

    /// The languages that get a line. A lone one's training loss would only repeat the stage's.
    pub(super) fn lines(&self, kind: Kind) -> impl Iterator<Item = (&String, &Curve)> {
        let all = [&self.languages, &self.validation_loss, &self.validation_p1, &self.weights][kind as usize];
        all.iter().filter(move |_| kind != Kind::Loss || all.len() > 1)
    }

    /// A thin line for each language; for the training loss, the whole stage's in bold over them.
    pub(super) fn chart(&self, kind: Kind, colour: impl Fn(&str) -> &'static str) -> Markup {
        let whole = (kind == Kind::Loss).then_some(&self.loss);
        let values =
            self.lines(kind).map(|(_, curve)| curve).chain(whole).flatten().map(|point| point.1.max(LOWEST_LOSS));
        let (low, high) = values.fold((f64::MAX, LOWEST_LOSS), |(low, high), value| (low.min(value), high.max(value)));
        let is_loss = matches!(kind, Kind::Loss | Kind::ValidationLoss);
        let ticks = if is_loss { log_ticks(low.min(high), high) } else { fifths(high) };
        let (bottom, top) = (ticks[0], ticks[ticks.len() - 1]);
        let plot = Plot { left: 46.0, width: 400.0, top: 10.0, height: 190.0 };
        let height = |value: f64| {
            if is_loss { (value.max(LOWEST_LOSS) / bottom).ln() / (top / bottom).ln() } else { value / top }
        };
        let x = |step: f64| plot.x((step - 1.0) / (self.steps.max(2) - 1) as f64);
        let line = |name: &str, curve: &Curve, colour: &str, width: f64| {
            // The last point twice, so that a curve of one point shows as a dot.
            let width = if curve.len() == 1 { 6.0 } else { width };
            let points = curve.iter().chain(curve.last()).map(|p| format!("{},{}", x(p.0), plot.y(height(p.1))));
            html! {
                polyline points=(points.collect::<Vec<_>>().join(" ")) stroke=(colour) stroke-width=(width) {
                    title { (name) }
                }
            }
        };
        html! {
            svg viewBox="0 0 470 228" role="img" aria-label={ (kind.title()) " in stage " (self.stage) } {
                (plot.grid(ticks.iter().map(|&tick| (height(tick), tick.to_string()))))
                (label(plot.x(0.0), 220.0, "start", "step 1"))
                @if self.steps > 1 { (label(plot.x(1.0), 220.0, "end", &self.steps.to_string())) }
                g fill="none" stroke-linejoin="round" stroke-linecap="round" {
                    @for (name, curve) in self.lines(kind) { (line(name, curve, colour(name), 1.2)) }
                    @if let Some(whole) = whole { (line("all rows", whole, "currentColor", 2.2)) }
                }
            }
        }
    }
}

/// From 0 up to a fraction of at least `high`.
fn fifths(high: f64) -> Vec<f64> {
    (0..=(5.0 * high).ceil().min(5.0) as u8).map(|n| f64::from(n) / 5.0).collect()
}

/// Two or more round values that enclose `low..=high`: 1, 2 and 5 of each decade, or only the 1s of a wide range.
fn log_ticks(low: f64, high: f64) -> Vec<f64> {
    let digits: &[f64] = if high / low > 200.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all: Vec<f64> = (0..12).flat_map(|power| digits.iter().map(move |d| d * 10f64.powi(power) / 1e3)).collect();
    let first = all.partition_point(|&tick| tick <= low).clamp(1, all.len() - 1) - 1;
    let last = all.partition_point(|&tick| tick < high).clamp(first + 1, all.len() - 1);
    all[first..=last].to_vec()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Step n has loss n. `rare` has a row in step 2 alone.
    pub fn log(stage: &str, steps: u64) -> Vec<Step> {
        let step = |step: u64| {
            let mut languages = BTreeMap::from([("hi".to_owned(), 2.0 * step as f64)]);
            languages.extend((step == 2).then(|| ("rare".to_owned(), 0.0)));
            Step { stage: stage.into(), step, loss: step as f64, languages, validation: [].into(), weights: [].into() }
        };
        (1..=steps).map(step).collect()
    }

    #[test]
    fn a_long_stage_is_averaged_and_a_short_one_is_kept() {
        let stages = StageCurves::from_log(&[log("long", 10_000), log("short", 3)].concat());
        let [long, short] = &stages[..] else { panic!("two stages") };
        assert_eq!((long.steps, long.loss.len()), (10_000, 80));
        assert_eq!((long.loss[0], long.languages["hi"][79]), ((63.0, 63.0), (9938.0, 19876.0)));
        assert!(long.chart(Kind::Loss, |_| "red").into_string().len() < 6_000);
        assert_eq!(short.loss, [(1.0, 1.0), (2.0, 2.0), (3.0, 3.0)]);
        assert_eq!(short.languages["rare"], [(2.0, 0.0)]);
    }

    #[test]
    fn ticks_enclose_the_losses() {
        assert_eq!(log_ticks(0.15, 4.1), [0.1, 0.2, 0.5, 1.0, 2.0, 5.0]);
        assert_eq!(log_ticks(0.001, 4.1), [0.001, 0.01, 0.1, 1.0, 10.0]);
        assert_eq!(log_ticks(2.0, 2.0), [2.0, 5.0]);
    }
}
