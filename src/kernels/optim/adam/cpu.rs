//! Adam's rule on the CPU.

use crate::kernels::optim::cpu_state::overflows_squared;
use crate::kernels::optim::cpu_update::update_elements;
use crate::kernels::optim::step::{self, Coefficients, MasterFormat, Update};
use candle_core::Result;

pub fn adam(update: Update, l2_decay: bool, amsgrad: bool, _: MasterFormat) -> Result<()> {
    if amsgrad {
        with_moments::<3>(update, l2_decay)
    } else {
        with_moments::<2>(update, l2_decay)
    }
}

/// `M` is 3 for AMSGrad, and else 2.
fn with_moments<const M: usize>(update: Update, l2_decay: bool) -> Result<()> {
    let Some(coefficients) = step::cpu::prepare(&update)? else {
        return Ok(());
    };
    update_elements::<M>(
        update.rows,
        &coefficients,
        #[inline(always)]
        move |c, g, p, moments| {
            let coupled_decay = if l2_decay { c.weight_decay } else { 0.0 };
            let decoupled_decay = if l2_decay { 0.0 } else { c.weight_decay };
            // An element whose gradient is ignored gets factors that change nothing. Choosing between
            // its old and new values would compile to masked stores, which AMD's CPUs run slowly.
            let is_ignored = overflows_squared(g);
            let unless_ignored =
                |value: f32, neutral: f32| if is_ignored { neutral } else { value };
            let own = Coefficients {
                beta1: unless_ignored(c.beta1, 1.0),
                beta2: unless_ignored(c.beta2, 1.0),
                lr: unless_ignored(c.lr, 0.0),
                ..*c
            };
            let mut m = moments[0];
            let mut v = moments[1];
            own.advance_moments(unless_ignored(g + coupled_decay * *p, 0.0), &mut m, &mut v);
            let max_v = if M == 3 && moments[M - 1] > v {
                moments[M - 1]
            } else {
                v
            };
            moments[0] = m;
            moments[1] = v;
            if M == 3 {
                moments[M - 1] = max_v;
            }
            *p -= own.lr * own.direction(m, max_v, decoupled_decay, *p);
        },
    )
}
