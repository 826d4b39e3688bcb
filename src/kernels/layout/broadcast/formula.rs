//! The formulas that a broadcasting kernel can evaluate, and their values on the CPU.

use crate::kernels::runtime::cpu::math::{exp, sigmoid, softplus};

/// A function of the operands `a`, `b`, `c` and `d`, and of two numbers `p` and `q`.
///
/// `cuda/layout/formula.cuh` has the same list, in the same order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[repr(u32)]
pub enum Formula {
    /// `a`.
    Copy,
    /// `a · p + q`.
    Affine,
    /// `a`, held within `p..=q`. A NaN stays.
    Clamp,
    /// `ln(1 + eᵃ)`.
    Softplus,
    /// `a²`.
    Square,
    Add,
    Sub,
    Mul,
    Div,
    /// `a` where `b` is within `p..=q`, and else 0.
    ClampGrad,
    /// `a · sigmoid(b)`.
    SoftplusGrad,
    /// `exp(a − b)`, where `b` is a maximum. An infinite one is not subtracted.
    ShiftedExp,
    /// `ln(a) + b`.
    LogPlus,
    /// `(a − b)²`.
    SquaredDifference,
    /// 1 where `a` and `b` are equal or both NaN, and else 0.
    Equals,
    /// `a · b + c`.
    MulAdd,
    /// `−a · (b / c) / c`. It divides twice, since the square of `c` may overflow.
    DivisorGrad,
    /// `ShiftedExp` times `c`.
    ScaledShiftedExp,
    /// `(a − b) · c · p`.
    ScaledDifference,
    /// `a − b − c`.
    LogSoftmax,
    /// `c` where `Equals` is 1, and else 0.
    WhereEqual,
    /// `d` less `ScaledShiftedExp`.
    LogSoftmaxGrad,
    /// `a · b − c · d`.
    DifferenceOfProducts,
}

#[inline(always)]
fn shifted_exp(x: f32, largest: f32) -> f32 {
    let shift = if largest.is_infinite() { 0.0 } else { largest };
    exp(x - shift)
}

#[inline(always)]
fn is_same(a: f32, b: f32) -> bool {
    (a == b) | (a.is_nan() & b.is_nan())
}

impl Formula {
    /// The number of operands. The list above is sorted by it.
    pub fn operands(self) -> usize {
        let first_of_each_count = [Self::Copy, Self::Add, Self::MulAdd, Self::LogSoftmaxGrad];
        first_of_each_count
            .iter()
            .filter(|&&first| first <= self)
            .count()
    }

    /// Writes the values to `out`. All slices have one length, also those that are not used.
    #[inline(always)]
    pub(super) fn evaluate(self, [p, q]: [f32; 2], operands: [&[f32]; 4], out: &mut [f32]) {
        // The loop is written out for each formula, so that each is vectorised.
        macro_rules! each {
            (|$($name:ident),*| $value:expr) => {{
                let [$($name,)* ..] = operands;
                $(let $name = &$name[..out.len()];)*
                for i in 0..out.len() {
                    $(let $name = $name[i];)*
                    out[i] = $value;
                }
            }};
        }
        match self {
            Self::Copy => each!(|a| a),
            Self::Affine => each!(|a| a * p + q),
            Self::Clamp => each!(|a| a.clamp(p, q)),
            Self::Softplus => each!(|a| softplus(a)),
            Self::Square => each!(|a| a * a),
            Self::Add => each!(|a, b| a + b),
            Self::Sub => each!(|a, b| a - b),
            Self::Mul => each!(|a, b| a * b),
            Self::Div => each!(|a, b| a / b),
            Self::ClampGrad => each!(|a, b| if (b >= p) & (b <= q) { a } else { 0.0 }),
            Self::SoftplusGrad => each!(|a, b| a * sigmoid(b)),
            Self::ShiftedExp => each!(|a, b| shifted_exp(a, b)),
            Self::LogPlus => each!(|a, b| a.ln() + b),
            Self::SquaredDifference => each!(|a, b| (a - b) * (a - b)),
            Self::Equals => each!(|a, b| f32::from(is_same(a, b))),
            Self::MulAdd => each!(|a, b, c| a * b + c),
            Self::DivisorGrad => each!(|a, b, c| -a * (b / c) / c),
            Self::ScaledShiftedExp => each!(|a, b, c| shifted_exp(a, b) * c),
            Self::ScaledDifference => each!(|a, b, c| (a - b) * c * p),
            Self::LogSoftmax => each!(|a, b, c| a - b - c),
            Self::WhereEqual => each!(|a, b, c| if is_same(a, b) { c } else { 0.0 }),
            Self::LogSoftmaxGrad => each!(|a, b, c, d| d - shifted_exp(a, b) * c),
            Self::DifferenceOfProducts => each!(|a, b, c, d| a * b - c * d),
        }
    }
}
