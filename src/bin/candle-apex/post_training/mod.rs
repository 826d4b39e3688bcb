//! The subcommands of post-training. Each reads its form of data, and builds its objective.

mod args;
mod form;
mod reward_program;
mod setup;

pub use args::{DpoArgs, GrpoArgs, KtoArgs, RewardArgs};

use crate::common::answers;
use crate::common::data::to_candle;
use crate::finetune::pretrained::Head;
use anyhow::{Result, ensure};
use candle_apex::models::SamplingConfig;
use candle_apex::train::{Dpo, Grpo, Kto, RewardModel, Sample};
use reward_program::RewardProgram;
use setup::Setup;
use std::process::ExitCode;
use std::time::Duration;

/// `settings` is the YAML that the run writes beside its outputs, here and below.
pub fn dpo(flags: DpoArgs, settings: String) -> Result<ExitCode> {
    check_positive("--beta", flags.beta)?;
    flags.shared.launch(settings, |args, world| {
        let Some(setup) = Setup::open(args, Head::Tokens, world)? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (policy, run) = setup.build_policy()?;
        let objective = Dpo::new(&policy, &setup.reference(&run)?).beta(flags.beta);
        setup.train(&run, &objective, Some(&policy))
    })
}

pub fn kto(flags: KtoArgs, settings: String) -> Result<ExitCode> {
    check_positive("--beta", flags.beta)?;
    check_positive("--good-weight", flags.good_weight)?;
    check_positive("--bad-weight", flags.bad_weight)?;
    flags.shared.launch(settings, |args, world| {
        let Some(setup) = Setup::open(args, Head::Tokens, world)? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (policy, run) = setup.build_policy()?;
        let objective = Kto::new(&policy, &setup.reference(&run)?)
            .beta(flags.beta)
            .good_weight(flags.good_weight)
            .bad_weight(flags.bad_weight);
        setup.train(&run, &objective, Some(&policy))
    })
}

pub fn reward(flags: RewardArgs, settings: String) -> Result<ExitCode> {
    flags.shared.launch(settings, |args, world| {
        for (flag, is_given) in [
            ("--gguf", args.gguf.is_some()),
            ("--prompt", args.prompt.is_some()),
            ("--balance-loss", args.text.balance_loss.is_some()),
        ] {
            ensure!(!is_given, "a reward model takes no {flag}; leave it out");
        }
        let Some(setup) = Setup::open(args, Head::Score, world)? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (scorer, run) = setup.build_scorer()?;
        let objective = RewardModel::new(&scorer).pad_token(setup.pretrained.pad_token());
        setup.train(&run, &objective, None)
    })
}

pub fn grpo(flags: GrpoArgs, settings: String) -> Result<ExitCode> {
    let own = flags.own;
    check_positive("--temperature", own.temperature)?;
    if own.beta != 0.0 {
        check_positive("--beta", own.beta)?;
    }
    ensure!(
        own.group_size > 1,
        "--group-size is 1, and answers are compared within a group; give at least 2"
    );
    flags.shared.launch(settings, |args, world| {
        let Some(setup) = Setup::open(args, Head::Tokens, world)? else {
            return Ok(ExitCode::SUCCESS);
        };
        let timeout = Duration::from_secs(own.reward_timeout as u64);
        let mut program = RewardProgram::start(&own.reward, timeout)?;
        let files = &setup.pretrained.files;
        let mut rewards_of = |samples: &[Sample<String>]| {
            let mut lines = Vec::new();
            for sample in samples {
                let text = answers::text_of(sample.completion, files.tokenizer())?;
                lines.push(answers::json_line(&sample.task.data, &text)?);
            }
            program.rewards(lines)
        };

        let (policy, run) = setup.build_policy()?;
        let sampling = SamplingConfig::new(own.max_new_tokens)
            .temperature(own.temperature)
            .stop_tokens(files.stop_tokens()?)
            .capture(!args.run.no_capture);
        let reward = |samples: &[Sample<String>]| rewards_of(samples).map_err(to_candle);
        let mut objective = Grpo::new(&policy, sampling, reward).group_size(own.group_size);
        if own.beta != 0.0 {
            objective = objective.reference(&setup.reference(&run)?, own.beta);
        }
        setup.train(&run, &objective, Some(&policy))
    })
}

fn check_positive(flag: &str, value: f64) -> Result<()> {
    ensure!(
        value.is_finite() && value > 0.0,
        "{flag} is {value}; it must be finite and above 0"
    );
    Ok(())
}
