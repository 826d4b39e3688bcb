//! Runs the user's reward program, which reads a line for each answer and prints a number for it.

use crate::common::sample::printable;
use anyhow::{Context, Error, Result, anyhow, bail};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};

/// A longer line is no number, and is not read to its end.
const MAX_LINE_BYTES: u64 = 1 << 10;
/// The least and the most time for which a spare line is waited for, after a step's last number.
const MIN_SILENCE: Duration = Duration::from_millis(10);
const MAX_SILENCE: Duration = Duration::from_secs(1);
/// The time that a program has to exit, once its input or its output is closed.
const EXIT_WAIT: Duration = Duration::from_secs(2);

/// Threads do the writing and the reading, since a pipe can block for good and a channel has a
/// timeout.
pub struct RewardProgram {
    path: PathBuf,
    timeout: Duration,
    child: Child,
    /// Dropping it closes the program's input.
    input: Option<Sender<String>>,
    output: Receiver<String>,
}

impl RewardProgram {
    pub fn start(path: &Path, timeout: Duration) -> Result<Self> {
        // A bare name would be looked for only on the PATH.
        let program = if path.is_file() {
            Path::new(".").join(path)
        } else {
            path.into()
        };
        let mut command = Command::new(program);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        // In a group of its own, the program outlives a Ctrl-C, so that the step can be finished.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().with_context(|| {
            format!(
                "cannot start --reward {path:?}. It is run with no shell and no arguments, so name an \
                 executable file, such as a script that starts with #! and has had chmod +x"
            )
        })?;

        let mut stdin = child
            .stdin
            .take()
            .context("the reward program has no input")?;
        let (input, lines_to_write) = mpsc::channel::<String>();
        std::thread::spawn(move || -> std::io::Result<()> {
            for line in lines_to_write {
                stdin.write_all(format!("{line}\n").as_bytes())?;
            }
            Ok(())
        });
        let stdout = child
            .stdout
            .take()
            .context("the reward program has no output")?;
        let (lines_read, output) = mpsc::sync_channel(1);
        std::thread::spawn(move || read_lines(stdout, &lines_read));
        Ok(Self {
            path: path.into(),
            timeout,
            child,
            input: Some(input),
            output,
        })
    }

    /// Sends all `lines`, and returns the program's number for each.
    pub fn rewards(&mut self, lines: Vec<String>) -> Result<Vec<f64>> {
        self.exchange(lines)
            .with_context(|| format!("--reward {:?} has failed", self.path))
    }

    fn exchange(&mut self, lines: Vec<String>) -> Result<Vec<f64>> {
        self.check_silence(Duration::ZERO)?;
        let count = lines.len();
        let input = self.input.as_ref().context("its input is closed")?;
        for line in lines {
            // If the program has closed its input, its output shows what has become of it.
            input.send(line).ok();
        }
        let mut rewards = Vec::new();
        let mut slowest = Duration::ZERO;
        for _ in 0..count {
            let start = Instant::now();
            rewards.push(self.next_number()?);
            slowest = slowest.max(start.elapsed());
        }
        // After a spare line, the last sample's number is still to come, and takes as long as others.
        self.check_silence((2 * slowest).clamp(MIN_SILENCE, MAX_SILENCE))?;
        Ok(rewards)
    }

    /// A spare line would give every later answer another's reward.
    fn check_silence(&self, wait: Duration) -> Result<()> {
        if let Ok(line) = self.output.recv_timeout(wait) {
            bail!(
                "it printed {}, which answers no sample; print one line for each, and all else to \
                 standard error",
                quoted(&line)
            );
        }
        Ok(())
    }

    fn next_number(&mut self) -> Result<f64> {
        let line = match self.output.recv_timeout(self.timeout) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!(
                "it has stalled, and gave no number within {} s; have it flush each line, or raise \
                 --reward-timeout",
                self.timeout.as_secs()
            ),
            Err(RecvTimeoutError::Disconnected) => return Err(self.why_it_ended()),
        };
        match line.trim().parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(number),
            _ => bail!(
                "it printed {}, which is not a finite number; print one for each sample, and all else \
                 to standard error",
                quoted(&line)
            ),
        }
    }

    fn why_it_ended(&mut self) -> Error {
        match self.wait_for_exit() {
            Some(status) => {
                anyhow!("it has ended with {status}; it must answer until its input ends")
            }
            None => anyhow!("it has closed its output; it must answer until its input ends"),
        }
    }

    fn wait_for_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < EXIT_WAIT {
            if let Some(status) = self.child.try_wait().ok()? {
                return Some(status);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        None
    }
}

impl Drop for RewardProgram {
    fn drop(&mut self) {
        self.input = None;
        if self.wait_for_exit().is_some() {
            return;
        }
        // A script that has stalled is often waiting for a child of its own.
        #[cfg(any(target_os = "linux", target_vendor = "apple"))]
        {
            use rustix::process::{Pid, Signal, kill_process_group};
            kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
        }
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn read_lines(stdout: ChildStdout, lines: &SyncSender<String>) -> Result<()> {
    let mut reader = BufReader::new(stdout);
    loop {
        let mut line = Vec::new();
        if (&mut reader)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)?
            == 0
        {
            return Ok(());
        }
        lines.send(String::from_utf8_lossy(&line).into_owned())?;
    }
}

fn quoted(line: &str) -> String {
    format!("\"{:.80}\"", printable(line.trim()))
}
