//! Reports each step: on a progress bar, in a file of JSON lines, on a loss curve and to TensorBoard.

mod plot;
mod tensorboard;

use super::config::TrainConfig;
use super::loss::Metrics;
use candle_core::{Error, Result};
use indicatif::{ProgressBar, ProgressStyle};
use plot::{Point, loss_curve};
use serde_json::{Value, json};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use tensorboard::EventFile;

/// What a callback is told. Every rank is told the same numbers, except for the speed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A step has been made.
    Step(&'a Step),
    /// The model has been evaluated.
    Evaluation(&'a Evaluation),
}

/// The numbers of one optimizer step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, from 1.
    pub step: usize,
    /// The mean loss of the whole batch.
    pub loss: f64,
    /// The metrics that came with the loss.
    pub metrics: Metrics,
    /// The first optimizer's learning rate.
    pub lr: f64,
    /// The norm of all gradients, before clipping.
    pub grad_norm: Option<f64>,
    /// The loss scale for the next step.
    pub loss_scale: f64,
    /// Whether the step was skipped, for a gradient that was not finite.
    pub skipped: bool,
    /// The speed since this process began to train.
    pub units_per_second: f64,
}

/// The numbers of one evaluation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The number of steps so far.
    pub step: usize,
    /// The passes over the training set so far.
    pub epoch: f64,
    /// The mean loss over all targets.
    pub loss: f64,
    /// The means of the metrics that came with the loss.
    pub metrics: Metrics,
}

pub struct Reporter<'a> {
    config: &'a TrainConfig,
    bar: ProgressBar,
    steps: usize,
    metrics: Option<File>,
    tensorboard: Option<EventFile>,
    /// The points of the plot.
    losses: Vec<Point>,
}

/// Words a failure to write the `path` that a `setting` names.
fn cannot_write(
    config: &TrainConfig,
    setting: &str,
    path: Option<&Path>,
) -> impl Fn(std::io::Error) -> Error {
    move |cause| {
        let path = path.unwrap_or(Path::new("")).display();
        Error::msg(format!(
            "cannot write {} {path}: {cause}",
            config.name(setting)
        ))
    }
}

impl<'a> Reporter<'a> {
    /// Opens the files for a run that has `done` of its `steps` behind it.
    pub fn new(config: &'a TrainConfig, done: usize, steps: usize) -> Result<Self> {
        if let Some(path) = &config.plot {
            // The plot is drawn only at the end, so its file is tried now, without changing it.
            let opened = File::options().append(true).create(true).open(path);
            opened.map_err(cannot_write(config, "plot", Some(path)))?;
        }
        let mut losses = Vec::new();
        let mut metrics = None;
        if let Some(path) = &config.metrics {
            let opened = open_metrics(path, done, &mut losses);
            metrics = Some(opened.map_err(cannot_write(config, "metrics", Some(path)))?);
        }
        let mut tensorboard = None;
        if let Some(folder) = &config.tensorboard {
            let created = EventFile::create(folder, done + 1);
            tensorboard =
                Some(created.map_err(cannot_write(config, "tensorboard", Some(folder)))?);
        }
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")
            .map_err(Error::wrap)?;
        let bar = ProgressBar::new(steps as u64)
            .with_style(style)
            .with_position(done as u64);
        bar.reset_eta();
        Ok(Self {
            config,
            bar,
            steps,
            metrics,
            tensorboard,
            losses,
        })
    }

    pub fn report(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Step(step) => self.report_step(step),
            Event::Evaluation(evaluation) => self.report_evaluation(evaluation),
        }
    }

    fn report_step(&mut self, step: &Step) -> Result<()> {
        let (unit, _) = self.config.unit;
        let speed = step.units_per_second;
        let mut message = format!(
            "loss {:.4}{}  {speed:.0} {unit}/s",
            step.loss,
            describe(&step.metrics)
        );
        if let Some(peak) = self.config.peak_speed {
            message += &format!("  {:.1}% of peak", 100.0 * speed / peak);
        }
        // A log file gets no bar, so it gets a line after each tenth of the run.
        let ends_a_tenth =
            step.step.is_multiple_of(self.steps.div_ceil(10)) || step.step == self.steps;
        if self.bar.is_hidden() && ends_a_tenth {
            let line = format!("step {}/{}  {message}", step.step, self.steps);
            self.config
                .stop_request
                .write_line(std::io::stderr(), &line);
        }
        self.bar.set_message(message);
        self.bar.set_position(step.step as u64);
        if self.config.plot.is_some() {
            self.losses.push(Point {
                step: step.step as f64,
                loss: step.loss,
            });
        }

        let line = json!({
            "step": step.step,
            "loss": step.loss,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "loss_scale": step.loss_scale,
            "skipped": step.skipped,
        });
        self.write_json(line, &step.metrics)?;
        let mut numbers = vec![
            ("loss", step.loss),
            ("lr", step.lr),
            ("loss_scale", step.loss_scale),
        ];
        if let Some(norm) = step.grad_norm {
            numbers.push(("grad_norm", norm));
        }
        numbers.extend(step.metrics.clone());
        self.write_event(step.step, "train", &numbers)
    }

    fn report_evaluation(&mut self, evaluation: &Evaluation) -> Result<()> {
        let Evaluation {
            step,
            epoch,
            loss,
            ref metrics,
        } = *evaluation;
        let line = format!(
            "epoch {epoch:.1}: validation loss {loss:.4}{}",
            describe(metrics)
        );
        self.bar.suspend(|| {
            self.config
                .stop_request
                .write_line(std::io::stdout(), &line)
        });
        self.write_json(
            json!({ "step": step, "epoch": epoch, "validation_loss": loss }),
            metrics,
        )?;
        let mut numbers = vec![("loss", loss)];
        numbers.extend(metrics.clone());
        self.write_event(step, "eval", &numbers)
    }

    /// Appends a line to the metrics file. Numbers that are not finite become null.
    fn write_json(&mut self, mut line: Value, metrics: &Metrics) -> Result<()> {
        let Some(file) = &mut self.metrics else {
            return Ok(());
        };
        for (name, &number) in metrics {
            line[name] = number.into();
        }
        let written = file.write_all(format!("{line}\n").as_bytes());
        written.map_err(cannot_write(
            self.config,
            "metrics",
            self.config.metrics.as_deref(),
        ))
    }

    fn write_event(&mut self, step: usize, group: &str, numbers: &[(&str, f64)]) -> Result<()> {
        let Some(file) = &mut self.tensorboard else {
            return Ok(());
        };
        let written = file.write_numbers(step, group, numbers);
        written.map_err(cannot_write(
            self.config,
            "tensorboard",
            self.config.tensorboard.as_deref(),
        ))
    }

    /// Draws the plot, if one was asked for.
    pub fn finish(self) -> Result<()> {
        let Some(path) = &self.config.plot else {
            return Ok(());
        };
        std::fs::write(path, loss_curve(&self.losses)).map_err(cannot_write(
            self.config,
            "plot",
            Some(path),
        ))
    }
}

/// The metrics as they follow a loss in a line. An accuracy is shown as a percentage.
fn describe(metrics: &Metrics) -> String {
    let mut text = String::new();
    for (&name, number) in metrics {
        // A metric of a group, such as each expert's load, is only for the files.
        if name.contains('/') {
            continue;
        }
        if name == "accuracy" {
            text += &format!(", {name} {:.2}%", 100.0 * number);
        } else {
            text += &format!(", {name} {number:.4}");
        }
    }
    text
}

/// Opens the metrics file after its lines for the first `done` steps, and adds their losses to
/// `losses`. A killed run may have written later lines, which are dropped since those steps repeat.
fn open_metrics(path: &Path, done: usize, losses: &mut Vec<Point>) -> std::io::Result<File> {
    if done == 0 || !path.is_file() {
        return File::create(path);
    }
    let old = std::fs::read(path)?;
    let mut kept_bytes = 0;
    for line in old.split_inclusive(|&byte| byte == b'\n') {
        let json: Value = serde_json::from_slice(line).unwrap_or_default();
        let Some(step) = json["step"].as_f64() else {
            break;
        };
        if step > done as f64 || !line.ends_with(b"\n") {
            break;
        }
        if let Some(loss) = json["loss"].as_f64() {
            losses.push(Point { step, loss });
        }
        kept_bytes += line.len();
    }
    let file = File::options().append(true).open(path)?;
    file.set_len(kept_bytes as u64)?;
    Ok(file)
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}
