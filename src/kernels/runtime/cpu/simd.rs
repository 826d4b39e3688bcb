//! Chooses the instruction set at run time, and takes sums in a way that vectorises.

/// Runs `kernel` compiled for the best instruction set of this CPU. Only code inlined into it
/// gains, so mark the closure and what it calls `#[inline(always)]`. Arm needs no choice: NEON is
/// always there.
#[inline(always)]
pub fn vectorized<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2, as was just checked.
            return unsafe { with_avx2(kernel) };
        }
    }
    kernel()
}

/// The number of separate running sums: enough to fill several vectors, and so to hide the latency
/// of an addition.
const LANES: usize = 32;

/// The sum over all positions `i` of `term([inputs[0][i], inputs[1][i], ..])`. The inputs have one
/// length.
#[inline(always)]
pub fn sum<T, const N: usize>(inputs: [&[f32]; N], term: impl Fn([f32; N]) -> T) -> T
where
    T: num_traits::Float + Default + std::ops::AddAssign,
{
    let len = inputs[0].len();
    let groups = inputs.map(|input| &input.as_chunks::<LANES>().0[..len / LANES]);
    let mut lanes = [T::default(); LANES];
    for group in 0..len / LANES {
        for (i, lane) in lanes.iter_mut().enumerate() {
            *lane += term(groups.map(|groups| groups[group][i]));
        }
    }
    let mut total = combine_lanes(lanes, |a, b| a + b);
    for i in len - len % LANES..len {
        total += term(inputs.map(|input| input[i]));
    }
    total
}

/// Combines the lanes in pairs. It is never inlined: a compiler that sees this tree shapes the caller's
/// loop after it, into narrow vectors.
#[inline(never)]
fn combine_lanes<T: Copy>(mut lanes: [T; LANES], combine: impl Fn(T, T) -> T) -> T {
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

/// The larger of two numbers. Unlike with `max`, a NaN wins.
#[inline(always)]
pub fn larger<T: num_traits::Float>(a: T, b: T) -> T {
    if (a > b) | a.is_nan() { a } else { b }
}

/// The largest of the values, or NaN if there is one.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for group in groups {
        for (lane, &value) in lanes.iter_mut().zip(group) {
            *lane = larger(*lane, value);
        }
    }
    let total = combine_lanes(lanes, larger);
    rest.iter().copied().fold(total, larger)
}

/// Sums in f64, where the square of a finite f32 neither overflows nor underflows.
#[inline(always)]
pub fn sum_squares(values: &[f32]) -> f64 {
    sum([values], |[x]| f64::from(x) * f64::from(x))
}
