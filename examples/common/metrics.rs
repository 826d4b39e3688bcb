//! Reports each step: on a progress bar, and in a file of JSON lines.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use std::fs::File;
use std::io::Write;
use std::path::Path;

pub struct Step {
    /// Counted from 1.
    pub step: usize,
    pub loss: f32,
    pub lr: f64,
    pub grad_norm: Option<f64>,
    /// The scale for the next step.
    pub loss_scale: f64,
    pub skipped: bool,
    pub tokens_per_second: f64,
}

pub struct Reporter {
    bar: ProgressBar,
    steps: usize,
    file: Option<File>,
}

impl Reporter {
    /// For a run that has `done` of its `steps` behind it.
    pub fn new(done: usize, steps: usize, path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            open_after(path, done).with_context(|| format!("cannot write --metrics {}", path.display()))
        };
        let file = path.map(open).transpose()?;
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        bar.reset_eta();
        Ok(Self { bar, steps, file })
    }

    pub fn report(&mut self, step: &Step) -> Result<()> {
        let message = format!("loss {:.4}  {:.0} tokens/s", step.loss, step.tokens_per_second);
        // A log file gets no bar, so it gets a line now and then.
        if self.bar.is_hidden()
            && (step.step.is_multiple_of(self.steps.div_ceil(10)) || step.step == self.steps)
        {
            eprintln!("step {}/{}  {message}", step.step, self.steps);
        }
        self.bar.set_message(message);
        self.bar.set_position(step.step as u64);
        if let Some(file) = &mut self.file {
            // Numbers that are not finite become null.
            let line = serde_json::json!({
                "step": step.step,
                "loss": f64::from(step.loss),
                "lr": step.lr,
                "grad_norm": step.grad_norm,
                "loss_scale": step.loss_scale,
                "skipped": step.skipped,
            });
            file.write_all(format!("{line}\n").as_bytes()).context("cannot write to the --metrics file")?;
        }
        Ok(())
    }
}

/// Keeps the lines of the first `done` steps. A killed run wrote later ones too, which will be made again.
fn open_after(path: &Path, done: usize) -> std::io::Result<File> {
    if done == 0 || !path.is_file() {
        return File::create(path);
    }
    let is_kept = |line: &&[u8]| {
        let step =
            serde_json::from_slice::<serde_json::Value>(line).ok().and_then(|json| json["step"].as_u64());
        line.ends_with(b"\n") && step.is_some_and(|step| step <= done as u64)
    };
    let old = std::fs::read(path)?;
    let kept: usize = old.split_inclusive(|&byte| byte == b'\n').take_while(is_kept).map(<[u8]>::len).sum();
    let file = File::options().append(true).open(path)?;
    file.set_len(kept as u64)?;
    Ok(file)
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}
