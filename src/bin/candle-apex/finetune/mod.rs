//! Fine-tunes a pretrained language model on a user's data, and exports it or its adapters.

pub mod args;
pub mod dataset;
mod family;
pub mod fingerprint;
mod gpt2;
pub mod outputs;
pub mod pretrained;
pub mod preview;
mod probe;
pub mod report;
pub mod sample;
mod saved_run;
mod tuning;

pub use args::Args;

use crate::common::experts::LoadMetrics;
use crate::common::trainer::Run;
use crate::say;
use anyhow::{Result, ensure};
use args::TokenRows;
use candle_apex::distributed::World;
use dataset::{Dataset, Material};
use family::Family;
use outputs::Outputs;
use pretrained::{Head, Pretrained};
use sample::Sampler;
use saved_run::{SavedRun, TOKEN_ROWS_FLAG};
use std::process::ExitCode;
use tuning::Tuning;

/// `settings` is the YAML that the run writes beside its outputs.
pub fn main(args: Args, settings: String) -> Result<ExitCode> {
    args.launch(settings, finetune)
}

fn finetune(args: &Args, world: &World) -> Result<ExitCode> {
    let device = world.device();
    let mut pretrained = Pretrained::find(args, Head::Tokens, world)?;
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
    let end_tokens = report::end_tokens(&material.training, &pretrained.files);
    pretrained.files.add_stop_tokens(&end_tokens)?;
    let Pretrained { files, family, .. } = &pretrained;
    let outputs = Outputs::prepare(args, &pretrained, world)?;

    let mut data = material.into_dataset(args, files, family, device)?;
    say!(world, "{}", data.summary);
    fingerprint.add_setting("the data", &data.description);
    if let Some(saved) = &saved {
        follow_earlier_release(args, saved, &mut data, world)?;
    }
    let sampler = Sampler::new(
        args.prompt.as_deref(),
        &data.prompt,
        data.has_chats,
        files,
        family.max_context(),
    )?;
    for note in notes(args, &pretrained, &data, &token_rows)? {
        say!(world, "{note}");
    }

    let vars = pretrained.var_map(args, world)?;
    let (model, lora) = pretrained.build(pretrained.adapters(args, &token_rows), &vars, device)?;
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
        // A graph cannot hold offloading's copies to and from the host.
        is_capturable: family.is_capturable() && !args.offload,
    };
    let tuning = Tuning {
        args,
        run: &run,
        config: run.config().micro_batches(args.micro_batches),
        family,
        // Without gradients, offloading only has the MLP take a long row in parts.
        model: args.saving_memory(&model),
        load_metrics: LoadMetrics::new(family.experts()),
    };
    let status = tuning.train_and_export(&outputs)?;
    if status.is_none() {
        say!(
            world,
            "sample:\n{}",
            sampler.run(&model, files, args.run.seed)?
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
    let dropouts = Family::dropouts(&files.text_config()?).join(", ");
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
