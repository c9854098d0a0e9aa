//! A bar on stderr, drawn only on a terminal and erased when dropped.

use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

pub struct Progress(ProgressBar);

impl Progress {
    /// A spinner, which becomes a bar once the work reports its size.
    pub fn new(activity: &'static str) -> Self {
        let bar = ProgressBar::no_length().with_style(style("{msg} {spinner} {elapsed}")).with_message(activity);
        bar.enable_steady_tick(Duration::from_millis(100));
        Self(bar)
    }

    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    /// A function of the work done and the work in all, which any thread may call.
    pub fn callback(&self) -> impl Fn(u64, u64) + Send + Sync + use<> {
        let bar = self.0.clone();
        move |done, total| {
            if bar.length() != Some(total) {
                bar.set_style(style("{msg} [{bar:30}] {pos}/{len} {elapsed}"));
                bar.set_length(total);
            }
            bar.set_position(done);
        }
    }

    /// Takes the bar off the screen while `print` runs.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ")
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
