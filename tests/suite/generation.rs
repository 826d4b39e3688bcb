//! Sampling from a decoder.

use crate::decoders::pretrained;
use crate::families;
use crate::oracle::wide;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, Gpt2, LanguageModel, Prompt, SamplingConfig};
use candle_apex::{Generator, ops};
use candle_core::{DType, Device, Tensor};
use candle_nn::ops::log_softmax;

on_each_device!(
    draws_are_the_same_on_each_device,
    top_p_keeps_as_many_tokens_as_it_needs,
    a_row_does_not_depend_on_its_batch,
    rows_start_anew_among_waiting_ones,
    draws_follow_the_distribution,
    a_penalty_lowers_the_tokens_that_a_row_has,
    sampling_reads_the_adapters_as_they_are_now,
    bad_requests_are_refused,
);

/// The reference adds Gumbel noise, made of the generator's uniform numbers, in f64.
fn draws_are_the_same_on_each_device(device: &Device) -> Result<()> {
    const ROWS: u64 = 12;
    let in_f32 = [1, 4096, 9001].map(|classes| (classes, DType::F32));
    let in_halves = [(9001, DType::BF16), (333, DType::F16)];
    for (classes, dtype) in in_f32.into_iter().chain(in_halves) {
        let logits = (random(&[ROWS as usize, classes], 0, dtype, device)? * 3.0)?;
        let generators = Vec::from_iter((0..ROWS).map(Generator::new));
        let (drawn, drawn_log_probs) =
            ops::sample(&logits, 0.7, None, &Vec::from_iter(&generators))?;
        for (class, seed) in drawn.to_vec1::<u32>()?.into_iter().zip(0..) {
            let log_probs = values(&log_softmax(
                &(wide(&logits.get(seed as usize)?)? / 0.7)?,
                0,
            )?);
            let uniform = values(&Generator::new(seed).uniform(classes, &Device::Cpu)?);
            let score = |class: &usize| log_probs[*class] - (-uniform[*class].ln()).ln();
            let best = (0..classes)
                .max_by(|a, b| score(a).total_cmp(&score(b)))
                .expect("a class");
            assert_eq!(class as usize, best);
            assert_within(
                &values(&drawn_log_probs.get(seed as usize)?),
                &[log_probs[best]],
                (0.0, 1e-5),
                "a draw",
            );
        }
    }
    let ties = Tensor::zeros((1, 9001), DType::F32, device)?;
    let (first, _) = ops::sample(&ties, 0.0, None, &[&Generator::new(0)])?;
    assert_eq!(first.to_vec1::<u32>()?, [0]);
    assert_error(
        ops::sample(&ties, 1.0, None, &[]),
        &["[1, 9001]", "0 generators"],
    );
    Ok(())
}

/// The model is untrained, so about half of its 4,000 tokens make up a `top_p` of a half.
fn top_p_keeps_as_many_tokens_as_it_needs(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let gpt2 = Gpt2::new(tiny_gpt(16, 1).vocabulary(4000), vars.var_builder(device))?;
    let log_probs = next_log_probs(gpt2.decoder(), &[3], 1.0)?;
    let prompts = Vec::from_iter((0..200).map(|seed| Prompt::new([3], seed)));
    let mut highest_mass: f64 = 0.0;
    for completion in gpt2
        .decoder()
        .generate(&prompts, &SamplingConfig::new(1).top_p(0.5))?
    {
        let own = log_probs[completion.tokens[0] as usize];
        let of_likelier = log_probs
            .iter()
            .filter(|&&other| other > own)
            .map(|other| other.exp());
        highest_mass = highest_mass.max(of_likelier.sum());
    }
    assert_within(
        &[highest_mass],
        &[0.49],
        (0.0, 0.0101),
        "the mass before a drawn token",
    );
    Ok(())
}

/// The log-probabilities of the token after `tokens`, from a pass without a cache.
fn next_log_probs(model: &Decoder, tokens: &[u32], temperature: f64) -> Result<Vec<f64>> {
    let device = model.output_layer().weight().device();
    let logits = model.logits(&Tensor::new(tokens, device)?.unsqueeze(0)?)?;
    let last = logits.get(0)?.get(tokens.len() - 1)?;
    Ok(values(&log_softmax(&(last / temperature)?, 0)?))
}

fn a_row_does_not_depend_on_its_batch(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let gpt2 = Gpt2::new(tiny_gpt(16, 2).context(40), vars.var_builder(device))?;
    let mut models = vec![gpt2.decoder().clone()];
    for family in ["llama3", "mistral", "gemma2"] {
        models.push(pretrained(
            family,
            &MixedVarMap::new(Precision::F32),
            device,
        )?);
    }
    let mut prompts = Vec::new();
    for (length, seed) in [3, 3, 3, 1, 9, 2, 30, 5, 5].into_iter().zip(0..) {
        prompts.push(Prompt::new(
            Vec::from_iter((0..length).map(|at| at * 7 % 20)),
            seed,
        ));
    }
    // Neighbours of one length, of which some are equal, share the copies into their slots.
    for (token, seed) in [1, 2, 2, 3, 3, 3, 5, 6, 7].into_iter().zip(10..) {
        prompts.push(Prompt::new([token, 8, 9], seed));
    }
    let config = SamplingConfig::new(12)
        .temperature(1.3)
        .stop_tokens(vec![4, 11]);

    for model in &models {
        let completions = model.generate(&prompts, &config.clone().max_rows(4))?;
        for (in_one_batch, completion) in
            model.generate(&prompts, &config)?.iter().zip(&completions)
        {
            assert_eq!(in_one_batch.tokens, completion.tokens);
        }
        assert_ne!(completions[0].tokens, completions[1].tokens);
        assert!(completions.iter().any(|completion| completion.is_stopped));
        for (prompt, completion) in prompts.iter().zip(&completions) {
            let alone = model.generate(std::slice::from_ref(prompt), &config)?;
            assert_eq!(completion.tokens, alone[0].tokens);

            let mut tokens = prompt.tokens.clone();
            let mut expected = Vec::new();
            for &token in &completion.tokens {
                expected.push(next_log_probs(model, &tokens, 1.3)?[token as usize]);
                tokens.push(token);
            }
            let actual = Vec::from_iter(completion.log_probs.iter().map(|&value| value.into()));
            assert_within(&actual, &expected, (0.0, 1e-4), "the log-probabilities");

            let stop = completion
                .tokens
                .iter()
                .position(|token| [4, 11].contains(token));
            let limit = 12.min(model.max_length() - prompt.tokens.len());
            assert_eq!(completion.is_stopped, stop.is_some());
            assert_eq!(completion.tokens.len(), stop.map_or(limit, |at| at + 1));
        }
    }
    Ok(())
}

/// This Phi-3 changes its frequencies after 8 tokens, when a row goes back to wait for a new pass.
fn rows_start_anew_among_waiting_ones(device: &Device) -> Result<()> {
    let config = families::config_of("phi3")?;
    let vars = MixedVarMap::new(Precision::F32);
    let model = Decoder::new(&config, vars.var_builder(device))?;
    let prompts = Vec::from_iter((0..4).map(|seed| Prompt::new([4, 9, 1, 2, 2, 7], seed)));
    let config = SamplingConfig::new(8).top_p(0.9).min_p(0.01).max_rows(2);
    for (prompt, completion) in prompts.iter().zip(model.generate(&prompts, &config)?) {
        let alone = model.generate(std::slice::from_ref(prompt), &config)?;
        assert_eq!(completion.tokens, alone[0].tokens);
    }
    Ok(())
}

fn draws_follow_the_distribution(device: &Device) -> Result<()> {
    const DRAWS: u64 = 3000;
    let model = pretrained("llama3", &MixedVarMap::new(Precision::F32), device)?;
    let prompt = [4, 9, 1];
    let prompts = Vec::from_iter((0..DRAWS).map(|seed| Prompt::new(prompt, seed)));
    let log_probs = next_log_probs(&model, &prompt, 0.8)?;
    let mut ranked = Vec::from_iter(log_probs.iter().map(|value| value.exp()).zip(0u32..));
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mass_of = |count: usize| ranked[..count].iter().map(|(share, _)| share).sum::<f64>();

    // Each config with the number of the likeliest tokens that it keeps.
    let plain = SamplingConfig::new(1).temperature(0.8);
    for (config, kept) in [
        (plain.clone(), 20),
        (plain.clone().top_k(Some(3)), 3),
        (plain.clone().top_p(mass_of(4) + 1e-3), 5),
        (
            plain
                .clone()
                .top_k(Some(6))
                .top_p(mass_of(1) / mass_of(6) + 1e-3),
            2,
        ),
        (plain.clone().min_p(ranked[3].0 / ranked[0].0 * 0.999), 4),
    ] {
        let completions = model.generate(&prompts, &config)?;
        for (place, &(share, token)) in ranked.iter().enumerate() {
            let count = completions
                .iter()
                .filter(|drawn| drawn.tokens == [token])
                .count();
            let share = if place < kept {
                share / mass_of(kept)
            } else {
                0.0
            };
            let expected = share * DRAWS as f64;
            let allowed = 4.0 * (expected * (1.0 - share)).sqrt();
            assert_within(
                &[count as f64],
                &[expected],
                (0.0, allowed),
                &format!("{config:?}"),
            );
        }
    }
    Ok(())
}

fn a_penalty_lowers_the_tokens_that_a_row_has(device: &Device) -> Result<()> {
    let model = pretrained("llama3", &MixedVarMap::new(Precision::F32), device)?;
    let prompts = [Prompt::new([4, 9, 1], 0), Prompt::new([7], 0)];
    let config = SamplingConfig::new(10)
        .temperature(0.0)
        .repetition_penalty(3.0);
    for (prompt, completion) in prompts.iter().zip(model.generate(&prompts, &config)?) {
        let mut tokens = prompt.tokens.clone();
        for token in completion.tokens {
            let all = model.logits(&Tensor::new(&tokens[..], device)?.unsqueeze(0)?)?;
            let mut logits = values(&all.get(0)?.get(tokens.len() - 1)?);
            for (logit, candidate) in logits.iter_mut().zip(0..) {
                if tokens.contains(&candidate) {
                    *logit = (*logit * 3.0).min(*logit / 3.0);
                }
            }
            assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
            tokens.push(token);
        }
    }
    Ok(())
}

fn sampling_reads_the_adapters_as_they_are_now(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let build = || pretrained("qwen2", &vars, device);
    let (model, _lora) = Lora::build(LoraConfig::new(2, ["v_proj"]), &vars, build)?;
    let prompts = [Prompt::new([4, 9, 1], 0)];
    let config = SamplingConfig::new(1);
    let before = model.generate(&prompts, &config)?.remove(0);

    let name = "model.layers.0.self_attn.v_proj.lora_B.weight";
    vars.set(
        name,
        &random(vars.var(name)?.dims(), 0, DType::F32, device)?,
    )?;
    let after = model.generate(&prompts, &config)?.remove(0);
    assert_ne!(after.log_probs, before.log_probs);
    let expected = next_log_probs(&model, &[4, 9, 1], 1.0)?[after.tokens[0] as usize];
    assert_within(
        &[after.log_probs[0].into()],
        &[expected],
        (0.0, 1e-4),
        "the log-probability",
    );
    Ok(())
}

fn bad_requests_are_refused(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let model = pretrained("llama3", &vars, device)?;
    let config = SamplingConfig::new(4);
    assert_eq!(model.generate(&[], &config)?, []);
    let generate = |tokens: &[u32], config| model.generate(&[Prompt::new(tokens, 0)], &config);
    assert_error(generate(&[], config.clone()), &["prompt 0 has 0 tokens"]);
    assert_error(
        generate(&[1; 64], config.clone()),
        &["64 tokens", "context of 64"],
    );
    assert_error(generate(&[20], config.clone()), &["20"]);
    assert_error(
        generate(&[1], SamplingConfig::new(0)),
        &["max_new_tokens is 0"],
    );
    assert_error(generate(&[1], config.clone().top_p(0.0)), &["top_p is 0"]);
    assert_error(
        generate(&[1], config.clone().temperature(f64::NAN)),
        &["temperature is NaN"],
    );
    assert_eq!(
        generate(&[1], SamplingConfig::new(usize::MAX))?[0]
            .tokens
            .len(),
        63
    );

    let name = "model.norm.weight";
    vars.set(name, &(vars.master(name)?.ones_like()? * 3e38)?)?;
    assert_error(generate(&[1], config), &["not finite", "bf16 or f32"]);
    Ok(())
}
