//! Central differences, and what can be concluded from them.
//!
//! A short step drowns in the loss's rounding, and a long one meets its curvature. So a gradient agrees if it does at any
//! step that stands out from the rounding. It differs only if steps of several lengths agree with one another, and not
//! with it, and no other step tells against them.

use super::Finding;
use super::weight::{Weight, dot, epsilon, rms};
use candle_core::{DType, Result};

/// The relative difference that still counts as agreement.
const TOLERANCE: f64 = 0.02;

/// The least relative difference that counts as a fault in a half type.
const HALF_TOLERANCE: f64 = 0.4;

/// Takes finite differences of a loss around one point.
pub struct Differences<F> {
    loss: F,
    at_centre: f64,
    /// The most that rounding may add to a difference of two losses.
    noise: f64,
    /// The machine epsilon of the coarsest weight, and so of the activations.
    epsilon: f64,
}

/// Derivatives from steps of one length.
#[derive(Clone, Copy)]
struct Estimate {
    backward: f64,
    measured: f64,
    /// The size of a derivative along such a direction. A random one may happen to have far less.
    usual: f64,
    noise: f64,
    /// Half the gap between the derivatives on the two sides.
    bend: f64,
}

impl Estimate {
    fn error(&self) -> f64 {
        self.measured - self.backward
    }

    fn size(&self) -> f64 {
        self.usual.max(self.backward.abs()).max(self.measured.abs())
    }

    fn agrees(&self) -> bool {
        self.noise < self.size() / 4.0 && self.error().abs() <= TOLERANCE * self.size() + self.noise
    }

    /// A corner nearby can account for an error as large as the bend.
    fn differs(&self, tolerance: f64) -> bool {
        self.error().abs() > tolerance * self.size() + 2.0 * self.noise + self.bend
    }

    /// Where the loss levels off, steps have like errors but each measures half of the one before.
    fn is_like(&self, other: &Self) -> bool {
        let gap = (self.measured - other.measured).abs();
        (self.error() - other.error()).abs() < other.error().abs() / 8.0
            && gap <= other.measured.abs() / 8.0 + self.noise.min(other.noise)
    }
}

impl<F: FnMut() -> Result<f64>> Differences<F> {
    /// Measures the rounding, by second differences over steps just long enough to round everything anew.
    pub fn new(weights: &[Weight], loss_dtype: DType, mut loss: F) -> Result<Self> {
        const SAMPLES: u64 = 6;
        let coarsest = weights
            .iter()
            .map(|weight| epsilon(weight.dtype()))
            .fold(0.0, f64::max);
        let at_centre = loss()?;
        let mut squares = 0.0;
        for sample in 1..=SAMPLES {
            let mut second_difference = -2.0 * at_centre;
            for sign in [1.0, -1.0] {
                for weight in weights {
                    weight.step(
                        &weight.random_direction(sample),
                        sign * coarsest * weight.size,
                    )?;
                }
                second_difference += loss()?;
            }
            squares += second_difference * second_difference;
        }
        weights.iter().try_for_each(Weight::recentre)?;
        // A second difference has three times the variance of a first one.
        let deviation = (squares / SAMPLES as f64 / 3.0).sqrt();
        let noise = (3.0 * deviation).max(2.0 * epsilon(loss_dtype) * at_centre.abs());
        Ok(Self {
            loss,
            at_centre,
            noise,
            epsilon: coarsest,
        })
    }

    /// Compares a gradient with differences along a random direction, and along the gradient itself.
    pub fn compare(&mut self, weight: &Weight, grad: &[f32]) -> Result<Finding> {
        let size = rms(grad);
        // What the gradient lacks altogether shows only along another direction.
        let mut finding = self.along(weight, grad, &weight.random_direction(0))?;
        if size > 0.0 && !finding.is_fault() {
            // The direction is clipped, so that a gradient with a few large elements takes no long step in them.
            let direction = Vec::from_iter(
                grad.iter()
                    .map(|value| (value / size as f32).clamp(-2.0, 2.0)),
            );
            let along_gradient = self.along(weight, grad, &direction)?;
            if along_gradient != Finding::Unresolved {
                finding = along_gradient;
            }
        }
        weight.recentre()?;
        Ok(finding)
    }

    /// Tries steps of several lengths along one direction.
    fn along(&mut self, weight: &Weight, grad: &[f32], direction: &[f32]) -> Result<Finding> {
        let usual = dot(grad, grad).sqrt() * rms(direction);
        // A shorter step would be rounded away, in the weight or in an activation that it is added to.
        let shortest = (2.0 * self.epsilon).max(1e-6) * weight.size;
        let longest = weight.size / 2.0;
        let resolving =
            self.noise / TOLERANCE / usual.max(dot(grad, direction).abs()).max(f64::MIN_POSITIVE);
        let first = resolving.max(shortest).min(longest);
        // Long steps must fail too, where an activation may have rounded the short ones away.
        let doublings = if self.epsilon > 1e-6 { 9 } else { 3 };
        let halvings = if resolving > longest { 8 } else { 3 };

        let mut estimates: Vec<(i32, Estimate)> = Vec::new();
        for power in (0..=doublings).chain((-halvings..0).rev()) {
            let length = first * 2f64.powi(power);
            if (shortest..=longest).contains(&length) {
                let estimate = self.estimate(weight, grad, direction, length, usual)?;
                // A noisy step overrules a steady difference only if it is unlike what that measured.
                let is_in_doubt = self.steady_difference(&estimates).is_some_and(|steady| {
                    (estimate.measured - steady.measured).abs() <= estimate.noise
                });
                if estimate.agrees() && !is_in_doubt {
                    return Ok(Finding::Agrees);
                }
                let place = estimates.partition_point(|(earlier, _)| *earlier < power);
                estimates.insert(place, (power, estimate));
            }
        }
        Ok(match self.steady_difference(&estimates) {
            Some(Estimate {
                backward, measured, ..
            }) => Finding::Differs { backward, measured },
            None => Finding::Unresolved,
        })
    }

    /// The middle one of three neighbouring lengths that differ alike from the gradient. The estimates
    /// are sorted by their lengths.
    fn steady_difference(&self, estimates: &[(i32, Estimate)]) -> Option<Estimate> {
        // Rounding in a half type flips ReLUs, which puts noise into the gradient itself.
        let least = if self.epsilon > 1e-6 {
            HALF_TOLERANCE
        } else {
            TOLERANCE
        };
        estimates.windows(3).find_map(|run| {
            let (_, middle) = run[1];
            let is_steady = run
                .iter()
                .all(|(_, other)| other.differs(least) && other.is_like(&middle));
            is_steady.then_some(middle)
        })
    }

    fn estimate(
        &mut self,
        weight: &Weight,
        grad: &[f32],
        direction: &[f32],
        length: f64,
        usual: f64,
    ) -> Result<Estimate> {
        let mut at =
            |length| Ok::<_, candle_core::Error>((weight.step(direction, length)?, (self.loss)()?));
        let (ahead, loss_ahead) = at(length)?;
        let (behind, loss_behind) = at(-length)?;
        let moved = Vec::from_iter(
            ahead
                .iter()
                .zip(behind)
                .map(|(ahead, behind)| ahead - behind),
        );
        let per_length = |change: f64| change / (2.0 * length);
        Ok(Estimate {
            backward: per_length(dot(grad, &moved)),
            measured: per_length(loss_ahead - loss_behind),
            usual,
            noise: per_length(self.noise),
            bend: per_length((loss_ahead + loss_behind - 2.0 * self.at_centre).abs()),
        })
    }
}
