//! Broadcasts and reductions at sizes that take every route of their kernels, against candle in f64.

use crate::oracle::*;
use crate::support::*;
use anyhow::Result;
use candle_apex::ops::Fused;
use candle_core::DType::{BF16, F32, F64, U32};
use candle_core::{Device, Tensor, Var};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

on_each_device!(
    a_gated_sum_in_any_layout,
    images_keep_their_channels_last,
    reductions_in_any_layout,
    long_sums_lose_no_term,
    ops_along_one_dimension,
    values_that_are_not_finite,
    running_sums_are_exact_at_any_length,
    the_largest_values_are_found_in_order,
    slices_and_elements_go_by_their_indexes,
    a_table_of_few_rows_takes_many_indexes,
    bad_arguments_are_named,
);

type Outcome = candle_core::Result<Tensor>;

/// Sizes on both sides of a pack, a warp and a tile, for up to about 60,000 elements.
fn random_shape(rng: &mut StdRng) -> Vec<usize> {
    const SIZES: [usize; 12] = [1, 2, 3, 7, 8, 16, 24, 33, 64, 257, 520, 1031];
    loop {
        let rank = rng.random_range(2..=4);
        let shape = Vec::from_iter((0..rank).map(|_| *SIZES.choose(rng).unwrap()));
        if shape.iter().product::<usize>() <= 60_000 {
            return shape;
        }
    }
}

fn some_sides(rng: &mut StdRng, shape: &[usize]) -> Vec<usize> {
    Vec::from_iter(
        shape
            .iter()
            .map(|&size| if rng.random() { size } else { 1 }),
    )
}

fn a_gated_sum_in_any_layout(device: &Device) -> Result<()> {
    for seed in seeds(60) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let shape = random_shape(rng);
        let shapes = [&shape, &some_sides(rng, &shape), &some_sides(rng, &shape)];
        let operands = inputs(
            &shapes.map(Vec::as_slice),
            1.0,
            DTYPES[seed as usize % 3],
            device,
        )?;
        let layouts: [usize; 3] = std::array::from_fn(|_| rng.random_range(0..4));
        let ours = |t: &[Tensor]| {
            let [a, b, c] = [0, 1, 2].map(|index| laid_out(&t[index], layouts[index]));
            a?.fused_mul_add(&b?, &c?)
        };
        let stock = |t: &[Tensor]| t[0].broadcast_mul(&t[1])?.broadcast_add(&t[2]);
        compare(
            &format!("{shapes:?} in {layouts:?}"),
            &operands,
            ours,
            stock,
        )?;
    }
    Ok(())
}

fn images_keep_their_channels_last(device: &Device) -> Result<()> {
    let images = laid_out(&random(&[2, 8, 3, 5], 1, BF16, device)?, 1)?;
    let gate = random(&[2, 8, 1, 1], 2, BF16, device)?;
    assert_eq!(gate.fused_mul(&images)?.stride(), images.stride());
    Ok(())
}

fn reductions_in_any_layout(device: &Device) -> Result<()> {
    type Reduce = fn(&Tensor, Vec<usize>) -> Outcome;
    fn stock_variance(xs: &Tensor, dims: Vec<usize>) -> Outcome {
        let mean = xs.mean_keepdim(dims.clone())?;
        let terms = xs.elem_count() / mean.elem_count();
        xs.broadcast_sub(&mean)?.sqr()?.sum(dims)? / (terms - 1) as f64
    }
    /// Ties share the gradient, so the maximum is written as their mean.
    fn stock_max(xs: &Tensor, dims: Vec<usize>) -> Outcome {
        let mut largest = xs.detach();
        for &dim in &dims {
            largest = largest.max_keepdim(dim)?;
        }
        let is_largest = xs.detach().broadcast_eq(&largest)?.to_dtype(F64)?;
        (xs * &is_largest)?.sum(dims.clone())? / is_largest.sum(dims)?
    }
    let ops: [(Reduce, Reduce); 5] = [
        (|xs, dims| xs.fused_mean(dims), |xs, dims| xs.mean(dims)),
        (|xs, dims| xs.fused_max(dims), stock_max),
        (
            |xs, dims| xs.fused_min(dims),
            |xs, dims| stock_max(&xs.neg()?, dims)?.neg(),
        ),
        (|xs, dims| xs.fused_var(dims), stock_variance),
        (
            |xs, dims| xs.fused_log_sum_exp(dims),
            |xs, dims| xs.exp()?.sum(dims)?.log(),
        ),
    ];
    for seed in seeds(120) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let shape = random_shape(rng);
        let dims = Vec::from_iter((0..shape.len()).filter(|_| rng.random()));
        if dims.iter().all(|&dim| shape[dim] == 1) {
            continue;
        }
        let layout = rng.random_range(0..4);
        let (ours, stock) = ops[seed as usize % 5];
        compare(
            &format!("op {} of {shape:?} over {dims:?} in {layout}", seed % 5),
            &inputs(&[&shape], 2.0, DTYPES[seed as usize % 3], device)?,
            |t: &[Tensor]| ours(&laid_out(&t[0], layout)?, dims.clone()),
            |t: &[Tensor]| stock(&t[0], dims.clone()),
        )?;
    }
    Ok(())
}

/// Small integers, whose sums are exact in f32 in any order.
fn small_integers(shape: &[usize], device: &Device) -> Result<Tensor> {
    let values = (random(shape, 3, F64, &Device::Cpu)? * 3.0)?.round()?;
    Ok(values.to_dtype(F32)?.to_device(device)?)
}

fn long_sums_lose_no_term(device: &Device) -> Result<()> {
    for (shape, dims) in [
        (vec![300_001, 1], vec![0]),
        (vec![100_003, 3], vec![0]),
        (vec![3, 100_000], vec![1]),
        (vec![5, 4001, 16], vec![1]),
        (vec![401, 3, 264], vec![0, 2]),
    ] {
        let xs = small_integers(&shape, device)?;
        let expected = wide(&xs)?.sum(dims.clone())?;
        assert_eq!(values(&xs.fused_sum(dims)?), values(&expected), "{shape:?}");
    }
    Ok(())
}

fn ops_along_one_dimension(device: &Device) -> Result<()> {
    type Along = fn(&Tensor, usize) -> Outcome;
    let ops: [(Along, Along); 6] = [
        (
            |xs, dim| xs.fused_log_softmax(dim),
            |xs, dim| candle_nn::ops::log_softmax(xs, dim),
        ),
        (
            |xs, dim| xs.fused_normalize(dim, 1e-12),
            |xs, dim| xs.broadcast_div(&xs.sqr()?.sum_keepdim(dim)?.sqrt()?),
        ),
        // No vector is as long as this `eps`.
        (|xs, dim| xs.fused_normalize(dim, 128.0), |xs, _| xs / 128.0),
        (
            |xs, dim| xs.fused_cumsum(dim),
            |xs, dim| along(xs, dim, xs.dim(dim)?, |sum, term| f64::from(term <= sum)),
        ),
        (
            |xs, _| xs.fused_softplus(),
            |xs, _| (xs.exp()? + 1.0)?.log(),
        ),
        (
            |xs, _| xs.fused_clamp(-0.5, 1.0),
            |xs, _| {
                let bounded = xs.detach().clamp(-0.5, 1.0)?;
                bounded.eq(xs)?.where_cond(xs, &bounded)
            },
        ),
    ];
    for (index, (ours, stock)) in ops.into_iter().enumerate() {
        for (case, (shape, dim)) in [([3, 5, 40], 2), ([2, 70, 8], 1), ([9, 4, 3], 0)]
            .into_iter()
            .enumerate()
        {
            compare(
                &format!("op {index} of {shape:?}"),
                &inputs(&[&shape], 3.0, DTYPES[(index + case) % 3], device)?,
                |t: &[Tensor]| ours(&laid_out(&t[0], index + case)?, dim),
                |t: &[Tensor]| stock(&t[0], dim),
            )?;
        }
    }
    Ok(())
}

fn values_that_are_not_finite(device: &Device) -> Result<()> {
    const INF: f64 = f64::INFINITY;
    let of = |values: &[f64]| tensor(values, F32, device);
    assert_eq!(
        values(&of(&[1.0, -INF, 2.0])?.fused_cumsum(0)?),
        [1.0, -INF, -INF]
    );
    assert_eq!(values(&of(&[-INF, -INF])?.fused_log_sum_exp(0)?), [-INF]);
    assert_eq!(values(&of(&[INF, 1.0])?.fused_log_sum_exp(0)?), [INF]);
    assert_eq!(
        values(&of(&[-INF, 1e30])?.fused_log_softmax(0)?),
        [-INF, 0.0]
    );
    assert_eq!(
        values(&of(&[-200.0, 200.0, INF])?.fused_softplus()?),
        [0.0, 200.0, INF]
    );
    assert_eq!(
        values(&of(&[0.0, 0.0])?.fused_normalize(0, 1e-12)?),
        [0.0, 0.0]
    );

    assert_eq!(
        values(&of(&[-INF, 3.0])?.fused_clamp(-INF, 1.0)?),
        [-INF, 1.0]
    );

    let mut numbers = noise(100, 1);
    numbers[37] = f64::NAN;
    let xs = of(&numbers)?;
    for result in [
        xs.fused_max(0)?,
        xs.fused_min(0)?,
        xs.fused_log_sum_exp(0)?,
        xs.fused_var(0)?,
    ] {
        assert!(values(&result)[0].is_nan());
    }
    assert!(values(&xs.fused_clamp(0.0, 1.0)?)[37].is_nan());
    assert!(values(&xs.fused_softplus()?)[37].is_nan());

    // candle gives 6.53 here, and 0.62 for a variance of 0.97.
    let ones = Tensor::ones(4096, BF16, device)?;
    assert_close(
        &ones.fused_log_sum_exp(0)?,
        &[1.0 + 4096f64.ln()],
        "log_sum_exp",
    );
    let far_from_zero = of(&[10_001.0, 10_002.0, 10_003.0])?;
    assert_close(&far_from_zero.fused_var(0)?, &[1.0], "var");
    Ok(())
}

fn running_sums_are_exact_at_any_length(device: &Device) -> Result<()> {
    for [outer, length, inner] in [
        [1, 200_003, 1],
        [3, 1025, 1],
        [2, 9001, 5],
        [1, 40, 1100],
        [4, 1, 2],
    ] {
        let xs = Var::from_tensor(&small_integers(&[outer, length, inner], device)?)?;
        let terms = values(&xs);
        let mut forward = terms.clone();
        let mut backward = terms.clone();
        for index in 0..terms.len() {
            if index / inner % length != 0 {
                forward[index] += forward[index - inner];
                let mirrored = terms.len() - 1 - index;
                backward[mirrored] += backward[mirrored + inner];
            }
        }
        let sums = xs.fused_cumsum(1)?;
        let grads = candle_apex::autograd::backward(&sums, &xs.detach())?;
        assert!(values(&sums) == forward, "{length}");
        assert!(values(grad(&grads, &xs)) == backward, "{length}");
    }
    Ok(())
}

fn the_largest_values_are_found_in_order(device: &Device) -> Result<()> {
    for (case, [rows, width, k]) in [
        [5, 1, 1],
        [40, 128, 8],
        [3, 1000, 1000],
        [2, 50_001, 50],
        [3, 9, 0],
    ]
    .into_iter()
    .enumerate()
    {
        let mut numbers = noise(rows * width, 4);
        for (at, special) in [
            f64::NAN,
            f64::INFINITY,
            -f64::NAN,
            f64::NEG_INFINITY,
            -0.0,
            0.0,
        ]
        .into_iter()
        .enumerate()
        {
            numbers[at * 31 % (rows * width)] = special;
        }
        let xs = tensor(&numbers, DTYPES[case % 3], device)?.reshape((rows, width))?;
        let mut expected = Vec::new();
        for row in values(&xs).chunks(width) {
            let rank = |column: usize| (row[column].is_nan(), row[column].max(f64::NEG_INFINITY));
            let mut columns = Vec::from_iter(0..width);
            columns.sort_by(|&a, &b| rank(b).partial_cmp(&rank(a)).unwrap());
            expected.extend(columns[..k].iter().map(|&column| column as f64));
        }
        assert_eq!(values(&xs.fused_topk(k, 1)?.1), expected, "{width}");
    }

    let xs = Var::new(&[[1f32, 9.0], [5.0, 2.0], [3.0, 4.0]], device)?;
    let (largest, indexes) = xs.fused_topk(2, 0)?;
    assert_eq!(values(&largest), [5.0, 9.0, 3.0, 4.0]);
    assert_eq!(values(&indexes), [1.0, 0.0, 2.0, 2.0]);
    let grads = largest.fused_sqr()?.fused_sum_all()?.backward()?;
    assert_eq!(values(grad(&grads, &xs)), [0.0, 18.0, 10.0, 0.0, 6.0, 8.0]);
    Ok(())
}

fn slices_and_elements_go_by_their_indexes(device: &Device) -> Result<()> {
    let chosen = [4u32, 0, 4, 2, 4, 0];
    let indexes = Tensor::new(&chosen, device)?;
    for (dim, dtype) in DTYPES.into_iter().enumerate() {
        let mut source_shape = [5; 3];
        source_shape[dim] = chosen.len();
        let operands = inputs(&[&[5; 3], &source_shape], 1.0, dtype, device)?;
        let stock = |t: &[Tensor]| {
            &t[0]
                + along(&t[1], dim, 5, |to, from| {
                    f64::from(chosen[from] == to as u32)
                })?
        };
        compare(
            "index_add",
            &operands,
            |t: &[Tensor]| t[0].fused_index_add(&indexes, &t[1], dim),
            stock,
        )?;

        let mut sides = [1; 3];
        sides[dim] = chosen.len();
        let each = indexes.reshape(&sides)?.broadcast_as(&source_shape)?;
        compare(
            "scatter_add",
            &operands,
            |t: &[Tensor]| t[0].fused_scatter_add(&each, &t[1], dim),
            stock,
        )?;
        // Of the values for one place, the last stays.
        let last_for = |to: usize| chosen.iter().rposition(|&index| index == to as u32);
        let stock = |t: &[Tensor]| {
            let kept = along(&t[0], dim, 5, |to, from| {
                f64::from(to == from && last_for(to).is_none())
            })?;
            kept + along(&t[1], dim, 5, |to, from| {
                f64::from(last_for(to) == Some(from))
            })?
        };
        compare(
            "scatter",
            &operands,
            |t: &[Tensor]| t[0].fused_scatter(&each, &t[1], dim),
            stock,
        )?;
        let stock = |t: &[Tensor]| {
            along(&t[0], dim, 6, |to, from| {
                f64::from(chosen[to] == from as u32)
            })
        };
        compare(
            "gather",
            &operands[..1],
            |t: &[Tensor]| t[0].fused_gather(&each, dim),
            stock,
        )?;
    }

    // A sum of these ones in bf16 would stall at 256.
    let total = Tensor::zeros(2, BF16, device)?;
    let firsts = Tensor::zeros(1024, U32, device)?;
    let ones = Tensor::ones(1024, BF16, device)?;
    assert_eq!(
        values(&total.fused_index_add(&firsts, &ones, 0)?),
        [1024.0, 0.0]
    );
    assert_eq!(
        values(&total.fused_scatter_add(&firsts, &ones, 0)?),
        [1024.0, 0.0]
    );
    Ok(())
}

fn a_table_of_few_rows_takes_many_indexes(device: &Device) -> Result<()> {
    for [entries, width, count] in [[32, 12, 20_001], [2, 70, 4096], [256, 3, 5000]] {
        let table = Var::zeros((entries, width), F32, device)?;
        let chosen = Vec::from_iter((0..count).map(|at| (at * at / 3 % entries) as u32));
        let dy = small_integers(&[count, width], device)?;
        let mut expected = vec![0.0; entries * width];
        for (at, term) in values(&dy).into_iter().enumerate() {
            expected[chosen[at / width] as usize * width + at % width] += term;
        }
        let rows = table.fused_index_select(&Tensor::new(chosen, device)?, 0)?;
        let grads = candle_apex::autograd::backward(&rows, &dy)?;
        assert_eq!(values(grad(&grads, &table)), expected, "{entries} rows");
    }
    Ok(())
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let xs = Tensor::zeros((2, 3), F32, device)?;
    assert_error(xs.fused_topk(4, 1), &["k is 4", "3 elements"]);
    assert_error(xs.fused_clamp(2.0, 1.0), &["minimum", "2"]);
    assert_error(xs.fused_clamp(f64::NAN, 1.0), &["minimum", "NaN"]);
    assert_error(xs.narrow(1, 0, 0)?.fused_max(1), &["max", "empty"]);
    assert_error(
        xs.fused_mul_add(&xs, &xs.t()?),
        &["mul_add", "do not broadcast"],
    );
    let beyond = Tensor::new(&[0u32, 7], device)?;
    assert_error(
        xs.fused_index_add(&beyond, &xs, 0),
        &["index_add", "is 7", "below 2"],
    );
    assert_error(
        xs.fused_index_add(&beyond, &xs, 1),
        &["the source", "[2, 2]"],
    );
    let each = beyond.unsqueeze(1)?.broadcast_as((2, 3))?;
    assert_error(xs.fused_gather(&each, 0), &["gather", "is 7"]);
    assert_error(xs.fused_gather(&beyond, 0), &["gather", "[2]", "[2, 3]"]);
    assert_error(
        xs.fused_scatter_add(&each, &xs, 0),
        &["scatter_add", "is 7"],
    );
    Ok(())
}
