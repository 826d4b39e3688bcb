use crate::check;
use crate::kernels::step::Curve;
use candle_core::{Result, bail};

/// How the learning rate moves, as a share of the optimizer's own, which is then the peak.
///
/// The optimizer counts the steps on its device, and a skipped step does not count. A checkpoint holds
/// that count but not the schedule, so a resumed run may be given a longer one.
///
/// ```
/// # use candle_apex::optim::{AdamConfig, LrSchedule};
/// let schedule = LrSchedule::cosine(10_000).warm_up(500).floor(0.1);
/// assert_eq!((schedule.factor(250), schedule.factor(500), schedule.factor(20_000)), (0.5, 1.0, 0.1));
/// let config = AdamConfig::new(3e-4).schedule(schedule);
/// ```
#[derive(Clone, Debug)]
pub struct LrSchedule(pub(super) Curve);

impl LrSchedule {
    /// Stays at the peak, after any warm-up.
    pub fn constant() -> Self {
        Self::linear(u64::MAX).floor(1.0)
    }

    /// Falls in a straight line from the end of the warm-up, to the floor at step `steps`.
    pub fn linear(steps: u64) -> Self {
        Self(Curve { warm_up: 0.0, steps: steps as f64, floor: 0.0, cosine: 0 })
    }

    /// Falls along half a cosine from the end of the warm-up, to the floor at step `steps`.
    pub fn cosine(steps: u64) -> Self {
        Self(Curve { cosine: 1, ..Self::linear(steps).0 })
    }

    /// Rises in a straight line at first, to the peak at step `steps`.
    #[must_use]
    pub fn warm_up(self, steps: u64) -> Self {
        Self(Curve { warm_up: steps as f64, ..self.0 })
    }

    /// The share of the peak at which it ends and then stays: from 0, the default, to 1.
    #[must_use]
    pub fn floor(self, floor: f64) -> Self {
        Self(Curve { floor, ..self.0 })
    }

    /// The share of the peak at `step`, counted from 1.
    pub fn factor(&self, step: u64) -> f64 {
        self.0.factor(step.max(1) as f64)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Curve { warm_up, steps, floor, .. } = self.0;
        if steps < warm_up.max(1.0) {
            bail!(
                "the schedule has {steps} steps and a warm-up of {warm_up}; it needs at least 1, and as many as the warm-up"
            );
        }
        check::number("the schedule's floor", floor, "from 0 to 1", (0.0..=1.0).contains(&floor))
    }
}
