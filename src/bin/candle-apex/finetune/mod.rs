//! Fine-tunes a pretrained language model on a user's data, and exports it or its adapters.

mod args;
mod dataset;
mod family;
mod fingerprint;
mod gpt2;
mod outputs;
mod pretrained;
mod preview;
mod probe;
mod sample;
mod saved_run;

pub use args::Args;

use crate::common::export;
use crate::common::launch::as_rank;
use crate::common::trainer::{Run, status_if_stopped};
use crate::say;
use anyhow::{Result, ensure};
use args::TokenRows;
use candle_apex::distributed::World;
use candle_apex::train::{self, Metrics, Outcome, TrainConfig};
use dataset::{Dataset, Material};
use family::{Family, Model};
use outputs::Outputs;
use pretrained::Pretrained;
use probe::Probe;
use sample::Sampler;
use saved_run::{SavedRun, TOKEN_ROWS_FLAG};
use std::process::ExitCode;

/// `settings` is the YAML that the run writes beside its outputs.
pub fn main(mut args: Args, settings: String) -> Result<ExitCode> {
    args.run.settings = settings;
    // A graph cannot hold the copies to and from the host.
    args.run.no_capture |= args.offload;
    let device = args.device.clone();
    as_rank(args.run.timeout, device.as_deref(), |world| {
        let world = args.text.arrange(world)?;
        args.run.resolve_batch_size(args.micro_batches, &world)?;
        finetune(&args, &world)
    })
}

fn finetune(args: &Args, world: &World) -> Result<ExitCode> {
    let device = world.device();
    args.check()?;
    let mut pretrained = Pretrained::find(args, world)?;
    let material = Material::read(args, &pretrained.files, &pretrained.family, device)?;
    for line in material.losses() {
        say!(world, "{line}");
    }
    if let Some(count) = args.data.preview {
        say!(
            world,
            "{}",
            preview::of(&material.training, count, pretrained.files.tokenizer())?
        );
        return Ok(ExitCode::SUCCESS);
    }

    let saved = SavedRun::find(args);
    let token_rows = choose_token_rows(args, &pretrained, &material, saved.as_ref())?;
    let mut fingerprint = args
        .run
        .fingerprint(|| fingerprint::of_model(&pretrained.files))?;
    let end_tokens = material.end_tokens(&pretrained.files);
    pretrained.files.add_stop_tokens(&end_tokens)?;
    let Pretrained { files, family, .. } = &pretrained;
    let outputs = Outputs::prepare(args, &pretrained, world)?;

    let mut data = material.into_dataset(args, family, device)?;
    say!(world, "{}", data.summary);
    fingerprint.add_setting("the data", &data.description);
    if let Some(saved) = &saved {
        follow_earlier_release(args, saved, &mut data, world)?;
    }
    let sampler = Sampler::new(args.prompt.as_deref(), &data, files, family.max_context())?;
    for note in notes(args, &pretrained, &data, &token_rows)? {
        say!(world, "{note}");
    }

    let precision = args.precision(device);
    let vars = args
        .text
        .var_map(precision, args.run.seed, world, family.tensor_parallel())?;
    let (model, lora) = pretrained.build(args, &token_rows, &vars, device)?;
    let mut model_flags = pretrained.flags(args);
    if token_rows.len() > pretrained.new_tokens.len() {
        model_flags.push(TOKEN_ROWS_FLAG.into());
    }
    let run = Run {
        args: &args.run,
        world: world.clone(),
        vars,
        fingerprint,
        model_flag: model_flags.join(" "),
        classes: family.vocabulary(),
        default_steps: data.default_steps(),
        default_lr: if lora.is_some() { 5e-4 } else { 5e-5 },
        shard_optimizer: args.text.shard_weights,
        data,
        lora,
        peak_speed: None,
    };
    let status = train_and_export(args, &run, &model, &outputs)?;
    if status.is_none() {
        say!(
            world,
            "sample:\n{}",
            sampler.run(&model, files, args.run.seed, device)?
        );
    }
    Ok(status.unwrap_or(ExitCode::SUCCESS))
}

/// The tokens whose embeddings are trained beside the adapters. A base model has seen neither new
/// tokens nor a template's, and adapters alone cannot tell such tokens apart.
fn choose_token_rows(
    args: &Args,
    pretrained: &Pretrained,
    material: &Material,
    saved: Option<&SavedRun>,
) -> Result<Vec<u32>> {
    if pretrained.lora_rank(args).is_none() {
        return Ok(Vec::new());
    }
    let mut tokens = pretrained.new_tokens.clone();
    let template = pretrained
        .files
        .chat_template()
        .filter(|_| material.training.chats > 0);
    if let Some(template) = template {
        let stop_tokens = pretrained.files.stop_tokens()?;
        let is_base_model = template
            .turn_ends()
            .iter()
            .any(|end| !stop_tokens.contains(end));
        let trains_them = match args.token_rows {
            TokenRows::Auto => saved.map_or(is_base_model, SavedRun::has_token_rows),
            choice => choice == TokenRows::Always,
        };
        if trains_them {
            tokens.extend(template.special_tokens());
        }
    }
    tokens.sort_unstable();
    tokens.dedup();
    ensure!(
        tokens.is_empty() || args.text.tensor_parallel == 1,
        "the model must learn the embeddings of {} special tokens, which adapters cannot do under \
         --tensor-parallel; leave that out, or if it knows them, pass --token-rows never",
        tokens.len()
    );
    Ok(tokens)
}

/// Lets a run of an earlier release go on, under the description that it gave its data.
fn follow_earlier_release(
    args: &Args,
    saved: &SavedRun,
    data: &mut Dataset,
    world: &World,
) -> Result<()> {
    let Some(description) = saved.earlier_description(args, data)? else {
        return Ok(());
    };
    data.description = description;
    if saved.is_of_earlier_release {
        say!(
            world,
            "the checkpoint is of an earlier release, whose batches differ from those that follow"
        );
        if args.lora.is_some() && args.run.weight_decay.is_none() {
            say!(
                world,
                "its adapters had a weight decay, and now get none; Adam's was --weight-decay 0.1"
            );
        }
    }
    Ok(())
}

/// What a user could not tell from the flags.
fn notes(
    args: &Args,
    pretrained: &Pretrained,
    data: &Dataset,
    token_rows: &[u32],
) -> Result<Vec<String>> {
    let files = &pretrained.files;
    let mut notes = Vec::new();
    if let Some(folder) = pretrained.adapter_folder() {
        notes.push(format!("going on from the adapter in {}", folder.display()));
    }
    let dropouts = Family::dropouts(&files.config()?).join(", ");
    if !args.dropout && !dropouts.is_empty() {
        notes.push(format!(
            "training without dropout, though config.json has {dropouts}; --dropout turns it on"
        ));
    }
    if !token_rows.is_empty() {
        let texts = token_rows
            .iter()
            .filter_map(|&token| files.tokenizer().token_text(token));
        let texts = Vec::from_iter(texts).join(" ");
        notes.push(format!(
            "also training the embeddings of {}",
            texts.escape_debug()
        ));
    }
    if data.has_chats
        && files
            .chat_template()
            .is_some_and(|template| template.turn_ends().is_empty())
    {
        notes.push(
            "the chat template ends an answer with no special token, so the model cannot learn to \
             stop; name its end in --special-tokens"
                .into(),
        );
    }
    Ok(notes)
}

/// Returns the status to exit with, if the run has stopped before its end.
fn train_and_export(
    args: &Args,
    run: &Run<Dataset>,
    model: &Model,
    outputs: &Outputs,
) -> Result<Option<ExitCode>> {
    let world = &run.world;
    let config = run.config().micro_batches(args.micro_batches);
    // Without gradients, offloading only has the MLP take a long row in parts.
    let model = &model.saving_memory(args.recompute, args.offload)?;
    if let Some(loss) = held_out_loss(run, &config, model)? {
        say!(world, "validation loss of the pretrained model {loss:.4}");
    }
    let probe = match &args.probe {
        Some(path) if world.rank() == 0 => Some(Probe::start(run, model, path)?),
        _ => None,
    };
    if let Some(status) = status_if_stopped(fit(args, run, &config, model)?) {
        if world.rank() == 0
            && let Some(out) = &args.out
        {
            say!(world, "{}", export::advice_after_stop(out, &args.run)?);
        }
        return Ok(Some(status));
    }

    // Rank 0 writes the exports. It needs the other ranks only if they have parts of the weights.
    if world.rank() == 0 || args.text.splits_weights() {
        outputs.write(run)?;
    }
    if let Some(loss) = held_out_loss(run, &config, model)? {
        say!(world, "validation loss {loss:.4}");
    }
    if let Some(probe) = probe {
        probe.finish(model)?;
    }
    Ok(None)
}

fn fit(args: &Args, run: &Run<Dataset>, config: &TrainConfig, model: &Model) -> Result<Outcome> {
    let mut trainer = run.trainer(config.clone())?.on_start(|plan, _| {
        say!(run.world, "{}", run.data.describe_length(plan.steps));
        Ok(())
    });
    if args.run.eval_every.is_some() {
        ensure!(
            run.data.held_out.is_some(),
            "--eval-every has nothing to evaluate; give --eval-data, or an --eval-fraction above 0"
        );
        trainer = trainer.evaluate_with(|| {
            let loss = held_out_loss(run, config, model)?;
            Ok((loss.unwrap_or_default(), Metrics::new()))
        });
    }
    Ok(trainer.fit(&run.data, |batch| {
        let generator = batch.generator();
        if let Some(lora) = &run.lora {
            lora.train(&generator);
        }
        if args.dropout {
            model.with_dropout(&generator).loss(batch)
        } else {
            model.loss(batch)
        }
    })?)
}

/// The mean loss over all held-out targets, if there are any. It turns the adapters' dropout off.
fn held_out_loss(
    run: &Run<Dataset>,
    config: &TrainConfig,
    model: &Model,
) -> candle_core::Result<Option<f64>> {
    if let Some(lora) = &run.lora {
        lora.eval();
    }
    let Some(rows) = &run.data.held_out else {
        return Ok(None);
    };
    let (loss, _) = train::evaluate(&run.world, config, rows, |batch| model.loss(batch))?;
    Ok(Some(loss))
}
