//! Sets a run up from its settings and any checkpoint, and hands it to the training loop.

use super::checkpoints::{Checkpoints, State};
use super::config::TrainConfig;
use super::evaluation::evaluate;
use super::loss::{Loss, Metrics};
use super::pass::{ForwardBackward, LossPass};
use super::plan::Plan;
use super::replay::Replayer;
use super::report::{Event, Reporter};
use super::run::{Callback, Ending, Evaluate, Prepare, Progress, Run};
use crate::amp::{LossScaler, MixedVarMap};
use crate::checkpoint::Stateful;
use crate::data::Fingerprint;
use crate::data::loader::Loader;
use crate::data::{Batch, Dataset, Request};
use crate::distributed::{DataParallel, World};
use crate::kernels::runtime::capture;
use crate::lora::Lora;
use crate::optim::{Ema, FusedOptimizer};
use candle_core::backprop::GradStore;
use candle_core::{Result, bail};
use std::ops::ControlFlow;

type BuildOptimizers<'a> = Box<dyn FnOnce(&Plan) -> Result<Vec<Box<dyn FusedOptimizer>>> + 'a>;
type OnStart<'a> = Box<dyn FnOnce(&Plan, usize) -> Result<()> + 'a>;

/// Trains a model that has been built in a [`MixedVarMap`], on one rank or on many.
///
/// It saves a healthy run whatever ends it, never saves one that has diverged, and resumes exactly.
///
/// ```
/// use candle_apex::amp::{MixedVarMap, Precision};
/// use candle_apex::data::TensorDataset;
/// use candle_apex::distributed::{World, WorldConfig};
/// use candle_apex::train::{TrainConfig, Trainer};
/// use candle_apex::{linear, loss::mse};
/// use candle_core::{Device, Module, Tensor};
///
/// let world = World::from_env(WorldConfig::default().device("cpu"))?;
/// let vars = MixedVarMap::new(Precision::F32);
/// let model = linear(1, 1, vars.var_builder(world.device()))?;
/// let xs = Tensor::new(&[[0f32], [1.0], [2.0], [3.0]], &Device::Cpu)?;
/// let data = TensorDataset::new([xs.clone(), (xs * 2.0)?])?;
/// let trainer = Trainer::new(&world, &vars, TrainConfig::new(2).epochs(5));
/// trainer.fit(&data, |batch| mse(&model.forward(&batch[0])?, &batch[1]))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[must_use]
pub struct Trainer<'a> {
    pub(super) world: &'a World,
    vars: MixedVarMap,
    pub(super) config: TrainConfig,
    pub(super) lora: Option<Lora>,
    build_optimizers: Option<BuildOptimizers<'a>>,
    own_parts: Vec<(String, &'a mut dyn Stateful)>,
    fingerprint: Fingerprint,
    pub(super) evaluate: Option<Evaluate<'a>>,
    callbacks: Vec<Callback<'a>>,
    on_start: Vec<OnStart<'a>>,
}

/// How a run has ended, if it has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// All steps are done, or a callback has ended the run.
    Finished,
    /// It has been saved at the step that `stop_after` names, and can be resumed.
    Paused,
    /// It has been saved on a [`StopRequest`](super::StopRequest), and can be resumed.
    Interrupted,
}

impl<'a> Trainer<'a> {
    /// A trainer for the model in `vars`, whose weights are on the world's device.
    pub fn new(world: &'a World, vars: &MixedVarMap, config: TrainConfig) -> Self {
        Self {
            world,
            vars: vars.clone(),
            config,
            lora: None,
            build_optimizers: None,
            own_parts: Vec::new(),
            fingerprint: Fingerprint::default(),
            evaluate: None,
            callbacks: Vec::new(),
            on_start: Vec::new(),
        }
    }

    /// Saves only these adapters, in the place of all weights.
    pub fn lora(mut self, lora: &Lora) -> Self {
        self.lora = Some(lora.clone());
        self
    }

    /// Replaces the default AdamW by one or more optimizers, which step together.
    ///
    /// `build` is called once the plan is known, which may come from a checkpoint. Set
    /// `keep_settings(true)` in each config, so that a resumed run follows a changed plan.
    pub fn optimizers(
        mut self,
        build: impl FnOnce(&Plan) -> Result<Vec<Box<dyn FusedOptimizer>>> + 'a,
    ) -> Self {
        self.build_optimizers = Some(Box::new(build));
        self
    }

    /// Saves and restores a part of the program's own with each checkpoint, such as a `Generator`.
    pub fn part(mut self, name: &str, part: &'a mut dyn Stateful) -> Self {
        self.own_parts.push((name.into(), part));
        self
    }

    /// Refuses to resume a run that had another fingerprint.
    pub fn fingerprint(mut self, fingerprint: Fingerprint) -> Self {
        self.fingerprint = fingerprint;
        self
    }

    /// Evaluates the mean of `loss` over all of `dataset`, under `no_grad`: after each epoch or as
    /// [`eval_every`](TrainConfig::eval_every) says, and after the last step.
    pub fn evaluate<L: Into<Loss>>(
        mut self,
        dataset: &'a dyn Dataset,
        mut loss: impl FnMut(&Batch) -> Result<L> + 'a,
    ) -> Self {
        let world = self.world;
        self.evaluate = Some(Box::new(move |config| {
            evaluate(world, config, dataset, &mut loss)
        }));
        self
    }

    /// Evaluates at the same steps with a closure of the program's own, as a pipeline needs. All ranks
    /// call it, and it must give all the same loss and metrics.
    pub fn evaluate_with(
        mut self,
        mut evaluate: impl FnMut() -> Result<(f64, Metrics)> + 'a,
    ) -> Self {
        self.evaluate = Some(Box::new(move |_| evaluate()));
        self
    }

    /// Calls `callback` after each step and each evaluation, on every rank. If it returns `Break` on
    /// any rank, the run is saved and ends. All ranks must have a callback if one has.
    ///
    /// The trainer then waits for each step before it queues the next. A callback could change what
    /// the loss reads, so steps are captured only with [`capture(true)`](TrainConfig::capture).
    pub fn callback(mut self, callback: impl FnMut(Event) -> Result<ControlFlow<()>> + 'a) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Calls `hook` on every rank before the first step, with the plan and the number of steps that
    /// a checkpoint has brought. A resume that is refused does not get that far.
    pub fn on_start(mut self, hook: impl FnOnce(&Plan, usize) -> Result<()> + 'a) -> Self {
        self.on_start.push(Box::new(hook));
        self
    }

    /// Trains on `dataset`. `loss` takes a micro-batch on the model's device, and gives its mean loss.
    ///
    /// The trainer averages gradients over the replicas. It works with sharded weights and tensor
    /// parallelism if the map was set up for those.
    ///
    /// `loss` must be a function of its batch and of tensors, which is why it is `Fn` and `Sync`. On a
    /// GPU it is called for only a few steps, and the others are replayed. For a term that follows a
    /// schedule, read [`Batch::step`]. For any other closure, use [`fit_mut`](Self::fit_mut).
    pub fn fit<L: Into<Loss>>(
        self,
        dataset: &dyn Dataset,
        loss: impl Fn(&Batch) -> Result<L> + Sync,
    ) -> Result<Outcome> {
        let captures = self.config.capture.unwrap_or(self.callbacks.is_empty());
        self.fit_loss(
            dataset,
            None,
            &mut |batch| Ok(loss(batch)?.into()),
            captures,
        )
    }

    /// [`fit`](Self::fit) for a loss that has state of its own, or is not `Sync`, as a `Sequential`
    /// is not. It is called for every micro-batch, and for one more batch before each save.
    ///
    /// Steps are captured only with [`capture(true)`](TrainConfig::capture).
    pub fn fit_mut<L: Into<Loss>>(
        self,
        dataset: &dyn Dataset,
        mut loss: impl FnMut(&Batch) -> Result<L>,
    ) -> Result<Outcome> {
        let captures = self.config.capture.unwrap_or(false);
        self.fit_loss(
            dataset,
            None,
            &mut |batch| Ok(loss(batch)?.into()),
            captures,
        )
    }

    pub(super) fn fit_loss(
        self,
        dataset: &dyn Dataset,
        prepare: Option<Prepare>,
        loss_of: &mut dyn FnMut(&Batch) -> Result<Loss>,
        captures: bool,
    ) -> Result<Outcome> {
        let world = self.world;
        self.config.check(world.replicas())?;
        // It is made for one process too, since it checks the model.
        let parallel = DataParallel::new(world, &self.vars, self.config.parallel.clone())?;
        // The hosts of a job exchange messages within each step, which a graph cannot hold.
        let is_alone = world.size() == 1 && !self.vars.splits().contains(&true);
        let captures = captures && is_alone && capture::is_supported(world.device());
        let mut pass = LossPass {
            world,
            vars: self.vars.clone(),
            parallel: (!is_alone).then_some(parallel),
            loss_of,
        };
        self.run(
            dataset,
            prepare,
            &mut |input, scaler| pass.run(input, scaler),
            captures,
        )
    }

    /// Trains with a pass of the program's own, such as a pipeline's `forward_backward`.
    ///
    /// `pass` takes this replica's rows and the scaler. It gives the whole batch's mean loss, and the
    /// gradients of the scaled loss, averaged over the replicas.
    pub fn fit_with<L: Into<Loss>>(
        self,
        dataset: &dyn Dataset,
        mut pass: impl FnMut(&Batch, &LossScaler) -> Result<(L, GradStore)>,
    ) -> Result<Outcome> {
        self.config.check(self.world.replicas())?;
        let own_pass: ForwardBackward = &mut |input, scaler| {
            let (loss, grads) = pass(&input.batch, scaler)?;
            Ok((loss.into().numbers()?, grads))
        };
        let captures = false;
        self.run(dataset, None, own_pass, captures)
    }

    fn run(
        mut self,
        dataset: &dyn Dataset,
        prepare: Option<Prepare>,
        pass: ForwardBackward,
        captures: bool,
    ) -> Result<Outcome> {
        let world = self.world;
        let config = &self.config;
        let items = dataset.len();
        if items == 0 {
            bail!("the data set to train on is empty");
        }
        let recipe = agree_on_recipe(world, config, dataset)?;
        self.fingerprint
            .add_setting("the batch size", config.batch_size);
        if let Some(decay) = config.ema {
            self.fingerprint.add_setting(config.name("ema"), decay);
        }
        let mut checkpoints = None;
        let mut saved = None;
        if let Some(folder) = &config.checkpoint {
            self.fingerprint.extend(dataset.fingerprint()?);
            saved = checkpoints
                .insert(Checkpoints::open(config, folder, world)?)
                .saved_run()?;
        }

        let plan = Plan::new(config, items, saved.as_ref().map(|saved| saved.plan));
        let optimizers = match self.build_optimizers {
            Some(build) => build(&plan)?,
            None => vec![plan.default_optimizer(config, &self.vars, self.lora.is_some())?],
        };
        if optimizers.is_empty() {
            bail!("the list of optimizers is empty; give at least one");
        }
        let mut averages = Vec::new();
        if let Some(decay) = config.ema {
            for optimizer in &optimizers {
                averages.push(Ema::new(&**optimizer, decay)?);
            }
        }
        let mut state = State {
            averages,
            scaler: LossScaler::for_vars(&self.vars)?,
            vars: self.vars,
            lora: self.lora,
            optimizers,
            own_parts: self.own_parts,
            recipe,
            fingerprint: self.fingerprint,
            plan: plan.saved(),
        };
        let done = match &mut checkpoints {
            Some(checkpoints) => checkpoints.resume(saved.as_ref(), &mut state)?,
            None => 0,
        };
        if done > plan.steps {
            bail!(
                "the checkpoint is of step {done}, past {} {}; raise that to train on",
                config.name("steps"),
                plan.steps
            );
        }
        if let Some(saved) = saved {
            if saved.plan != state.plan {
                let line = format!(
                    "the saved run had {}; it goes on with {}",
                    saved.plan.describe(config),
                    state.plan.describe(config)
                );
                say(world, config, &line);
            }
            say(world, config, &format!("resuming after step {done}"));
        }
        for hook in self.on_start {
            hook(&plan, done)?;
        }

        let mut reporter = None;
        if world.rank() == 0 {
            reporter = Some(Reporter::new(config, done, plan.steps)?);
        }
        let mut run = Run {
            config,
            world,
            state,
            checkpoints,
            reporter,
            evaluate: self.evaluate,
            callbacks: self.callbacks,
            prepare,
            replayer: Replayer::new(config, captures),
            items,
            resumed_steps: done,
            progress: Progress::new(done, config),
        };
        let last_step = config
            .stop_after
            .unwrap_or(plan.steps)
            .clamp(done, plan.steps);
        let place = [world.replica(), world.replicas()];
        let ending = std::thread::scope(|scope| {
            // The pass that checks the last step's weights takes that step's batch again, so that
            // data which the run never needed cannot fail it.
            let steps = (done + 1..=last_step + 1).map(|step| step.min(plan.steps));
            let requests = steps.map(|step| request_for(step, place, config, items));
            run.train(
                last_step,
                &mut Loader::start(scope, dataset, requests, config.loader_threads),
                pass,
            )
        })?;
        conclude(&run, ending)
    }
}

/// The request for one replica's rows of a step.
fn request_for(
    step: usize,
    [replica, replicas]: [usize; 2],
    config: &TrainConfig,
    items: usize,
) -> Request {
    let rows = config.batch_size / replicas;
    let first_row = replica * rows;
    Request::for_step(
        config.seed,
        step,
        first_row..first_row + rows,
        config.batch_size,
        items,
    )
}

/// Describes the model, the seed and the data, and checks that all ranks have the same.
fn agree_on_recipe(world: &World, config: &TrainConfig, dataset: &dyn Dataset) -> Result<String> {
    let data = format!(
        "{} {} {}",
        config.name("seed"),
        config.seed,
        dataset.describe()
    );
    let recipe = format!("{} {data}", config.model_name);
    // A model may lie at another path on each machine, unless a checkpoint records that path.
    let described = if config.checkpoint.is_some() {
        &recipe
    } else {
        &data
    };
    let own = format!("{described}, in batches of {}", config.batch_size);
    let all = world.gather_texts("Trainer::fit", &own)?;
    if let Some(rank) = all.iter().position(|other| other != &own) {
        bail!(
            "the ranks differ in their settings or data: this one has {own}, and rank {rank} has {}; give all the same",
            all[rank]
        );
    }
    Ok(recipe)
}

/// Prints a line on rank 0.
fn say(world: &World, config: &TrainConfig, line: &str) {
    if world.rank() == 0 {
        config.stop_request.write_line(std::io::stdout(), line);
    }
}

/// Says how the run has ended. A finished one leaves the model with any averaged weights.
fn conclude(run: &Run, ending: Ending) -> Result<Outcome> {
    let done = run.progress.done;
    let steps = run.state.plan.steps;
    let outcome = match ending {
        Ending::Interrupted => Outcome::Interrupted,
        Ending::ReachedLastStep if done < steps => Outcome::Paused,
        Ending::ReachedLastStep | Ending::EndedByCallback => Outcome::Finished,
    };
    let line = if outcome == Outcome::Finished {
        for average in &run.state.averages {
            average.copy_to_weights()?;
        }
        let skipped = run.state.scaler.status()?.skipped_steps;
        let seconds = run.progress.started.elapsed().as_secs_f64();
        format!("trained in {seconds:.1} s; {skipped} steps skipped for overflow")
    } else {
        format!(
            "saved and stopped after step {done} of {steps}; the same {} resumes it",
            run.config.name("checkpoint")
        )
    };
    say(run.world, run.config, &line);
    Ok(outcome)
}

impl std::fmt::Debug for Trainer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
