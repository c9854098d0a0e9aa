//! Times one pass, and watches the free memory.

use crate::failure::Result;
use crate::terminal::Progress;
use ferroflash::Device;

/// A GPU's first launch is slow, so a call shorter than this is timed again.
const REPEAT_BELOW_MS: f64 = 100.0;
const REPEATS: usize = 5;

/// The time of a call, and on a GPU what it took from the free memory.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub milliseconds: f64,
    pub launches: usize,
    /// The fall in free memory when the kernel was loaded, and then over the launches.
    pub memory: Option<(u64, u64)>,
}

impl Measurement {
    /// `time` launches the pass so many times, and returns the median.
    pub fn of(
        device: &Device,
        mut time: impl FnMut(&Device, usize) -> Result<f64>,
        load: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        if device.is_emulator() {
            let progress = Progress::new("emulating blocks");
            let milliseconds = time(&device.clone().with_progress(progress.callback()), 1)?;
            return Ok(Self { milliseconds, launches: 1, memory: None });
        }
        let _progress = Progress::new("running");
        let free = || device.synchronize().and_then(|()| device.free_memory()).map(Option::unwrap_or_default);
        let at_start = free()?;
        load()?;
        let loaded = free()?;
        let first = time(device, 1)?;
        let (milliseconds, launches) =
            if first < REPEAT_BELOW_MS { (time(device, REPEATS)?, REPEATS) } else { (first, 1) };
        let memory = Some((at_start.saturating_sub(loaded), loaded.saturating_sub(free()?)));
        Ok(Self { milliseconds, launches, memory })
    }
}
