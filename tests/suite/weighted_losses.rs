//! Each reduction and weighting of the losses gives PyTorch's results, as
//! `tests/fixtures/record_losses.py` saved them.

use crate::support::*;
use anyhow::Result;
use candle_apex::loss::{CrossEntropy, Elementwise, Reduction, kl_div};
use candle_core::DType::F32;
use candle_core::{Device, Tensor, Var};

on_each_device!(
    every_form_is_that_of_pytorch,
    the_other_ways_to_give_logits_take_the_same_settings,
    no_terms_give_zero_and_bad_weights_are_named,
);

fn every_form_is_that_of_pytorch(device: &Device) -> Result<()> {
    let saved = candle_core::safetensors::load_buffer(
        include_bytes!("../fixtures/losses.safetensors"),
        device,
    )?;
    let logits = Var::from_tensor(&saved["logits"])?;
    let [labels, soft, by_class] =
        ["targets", "probabilities", "class_weights"].map(|name| &saved[name]);
    for (form, reduction) in [
        ("mean", Reduction::Mean),
        ("sum", Reduction::Sum),
        ("none", Reduction::None),
        ("weighted", Reduction::Mean),
    ] {
        let weights = (form == "weighted").then(|| &saved["sample_weights"]);
        let entropy = || {
            let criterion = CrossEntropy::new().ignore_index(-100).reduction(reduction);
            weights
                .into_iter()
                .fold(criterion, CrossEntropy::sample_weights)
        };
        let elementwise = |criterion: Elementwise| {
            let criterion = weights
                .into_iter()
                .fold(criterion, Elementwise::sample_weights);
            criterion.reduction(reduction).forward(&logits, soft)
        };
        let smooth = || entropy().label_smoothing(0.1);
        for (name, loss) in [
            ("labels", smooth().forward(&logits, labels)?),
            (
                "classes",
                entropy().class_weights(by_class).forward(&logits, labels)?,
            ),
            (
                "smooth classes",
                smooth().class_weights(by_class).forward(&logits, labels)?,
            ),
            ("soft", entropy().forward_soft(&logits, soft)?),
            (
                "soft classes",
                smooth()
                    .class_weights(by_class)
                    .forward_soft(&logits, soft)?,
            ),
            ("mse", elementwise(Elementwise::mse())?),
            ("l1", elementwise(Elementwise::l1())?),
            ("huber", elementwise(Elementwise::huber(0.5))?),
            (
                "logistic",
                elementwise(Elementwise::binary_cross_entropy_with_logit())?,
            ),
            ("kl", elementwise(Elementwise::kl_div())?),
        ] {
            let key = format!("{name}.{form}");
            assert_eq!(loss.dims(), saved[&key].dims(), "{key}");
            assert_within(&values(&loss), &values(&saved[&key]), (1e-5, 1e-6), &key);
            // The loss stands in for its own gradient, so that each term has another.
            let grads = candle_apex::autograd::backward(&loss, &saved[&key])?;
            let expected = values(&saved[&format!("{key}.grad")]);
            assert_within(
                &values(grad(&grads, &logits)),
                &expected,
                (1e-4, 1e-5),
                &key,
            );
        }
    }
    Ok(())
}

fn the_other_ways_to_give_logits_take_the_same_settings(device: &Device) -> Result<()> {
    let logits = random_var(&[2, 3, 5], 1, F32, device)?;
    let targets = Tensor::new(&[[0u32, 4, 2], [1, 1, 3]], device)?;
    let each = CrossEntropy::new().reduction(Reduction::None);
    for criterion in [
        each.clone(),
        each.class_weights(&random(&[5], 2, F32, device)?),
    ] {
        let results = [
            criterion.forward(&logits, &targets)?,
            criterion.forward_channels(&logits.transpose(1, 2)?, &targets)?,
            criterion.forward_linear(&logits, &Tensor::eye(5, F32, device)?, None, &targets)?,
        ];
        let expected = candle_apex::autograd::backward(&results[0], &results[0].detach())?;
        for terms in &results[1..] {
            assert_close(terms, &values(&results[0]), "the terms");
            let grads = candle_apex::autograd::backward(terms, &terms.detach())?;
            assert_close(
                grad(&grads, &logits),
                &values(grad(&expected, &logits)),
                "the gradient",
            );
        }
    }
    Ok(())
}

fn no_terms_give_zero_and_bad_weights_are_named(device: &Device) -> Result<()> {
    let logits = random(&[2, 3], 1, F32, device)?;
    let by_class = Tensor::ones(3, F32, device)?;
    let ignored = Tensor::new(&[-100i32, -100], device)?;
    let criterion = CrossEntropy::new()
        .ignore_index(-100)
        .class_weights(&by_class);
    assert_eq!(values(&criterion.forward(&logits, &ignored)?), [0.0]);
    let no_rows = logits.narrow(0, 0, 0)?;
    assert_eq!(values(&kl_div(&no_rows, &no_rows)?), [0.0]);

    // A class that cannot occur may have a logit of minus infinity.
    let masked = Var::new(&[[0f32, f32::NEG_INFINITY]], device)?;
    let certain = Tensor::new(&[[1f32, 0.0]], device)?;
    assert_eq!(values(&kl_div(&masked, &certain)?), [0.0]);

    let by_column = Elementwise::mse().sample_weights(&by_class);
    assert_error(
        by_column.forward(&logits, &logits),
        &["sample weights", "[3]", "[2, 3]"],
    );
    assert_error(
        criterion.forward_soft(&logits.t()?, &logits.t()?),
        &["class weights", "[2]"],
    );
    Ok(())
}
