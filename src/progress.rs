//! Progress on stderr: a bar on a terminal, and a plain line now and then in a log file.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

static QUIET: AtomicBool = AtomicBool::new(false);

/// Leaves progress and warnings to another rank from now on. A download keeps its bar: only one rank makes it.
pub fn be_quiet() {
    QUIET.store(true, Ordering::Relaxed);
}

pub fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

pub struct Progress {
    bar: ProgressBar,
    in_bytes: bool,
    logged: Instant,
}

impl Progress {
    /// Counts steps, texts or rows.
    pub fn new(label: &str, total: u64) -> Self {
        Self::styled(label, total, false)
    }

    pub fn bytes(label: &str, total: u64) -> Self {
        Self::styled(label, total, true)
    }

    fn styled(label: &str, total: u64, in_bytes: bool) -> Self {
        let count = if in_bytes { "{bytes}/{total_bytes}" } else { "{pos}/{len}" };
        let style = ProgressStyle::with_template(&format!("{{prefix}} [{{bar:20}}] {count}{{msg}}, {{eta}} left"))
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = if is_quiet() && !in_bytes { ProgressBar::hidden() } else { ProgressBar::new(total) };
        let bar = bar.with_style(style).with_prefix(label.to_owned());
        Self { bar: bar.with_finish(ProgressFinish::AndClear), in_bytes, logged: Instant::now() }
    }

    /// Marks work that was done before this process began, so that it does not distort the time left.
    pub fn start_at(&mut self, done: u64) {
        self.bar.set_position(done);
        self.bar.reset_eta();
    }

    /// Shows `note` after the count from now on.
    pub fn note(&mut self, note: &str) {
        self.bar.set_message(format!(", {note}"));
    }

    pub fn advance(&mut self, amount: u64) {
        self.bar.inc(amount);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            eprintln!("{}", self.line());
        }
    }

    fn line(&self) -> String {
        let show = |n: u64| if self.in_bytes { HumanBytes(n).to_string() } else { n.to_string() };
        let (done, total) = (show(self.bar.position()), show(self.bar.length().unwrap_or(0)));
        format!("{} {done}/{total}{}, {} left", self.bar.prefix(), self.bar.message(), HumanDuration(self.bar.eta()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_gets_a_plain_line() {
        let mut progress = Progress::new("english", 40);
        progress.start_at(6);
        progress.note("loss 1.5");
        progress.advance(1);
        assert!(progress.line().starts_with("english 7/40, loss 1.5, "));
    }
}
