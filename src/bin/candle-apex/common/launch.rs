//! Runs a subcommand as one rank of a job. Without a launcher, the job has only that rank.

use anyhow::{Result, bail};
use candle_apex::device::OutOfMemory;
use candle_apex::distributed::{World, WorldConfig};
use candle_apex::train::StopRequest;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Prints a line on rank 0.
#[macro_export]
macro_rules! say {
    ($world:expr, $($text:tt)*) => {{
        // Every rank evaluates the arguments, since they may involve collective calls.
        let line = format!($($text)*);
        if $world.rank() == 0 {
            $crate::common::launch::STOP_REQUEST.write_line(std::io::stdout(), &line);
        }
    }};
}

/// Signals and a closed output pipe ask the run to save and stop through this.
pub static STOP_REQUEST: LazyLock<StopRequest> = LazyLock::new(StopRequest::default);

pub fn warn(line: &str) {
    STOP_REQUEST.write_line(std::io::stderr(), line);
}

/// Joins the job, and calls `run` with this rank's world.
pub fn as_rank(
    timeout_seconds: usize,
    device: Option<&str>,
    run: impl FnOnce(&World) -> Result<ExitCode>,
) -> Result<ExitCode> {
    let mut config = WorldConfig::default().timeout(Duration::from_secs(timeout_seconds as u64));
    if let Some(device) = device {
        config = config.device(device);
    }
    let world = World::from_env(config)?;
    let outcome = run(&world).map_err(|error| with_flags(with_memory_advice(error, &world)));
    match outcome {
        Err(error) if world.size() > 1 => {
            // The error is printed while the world is alive. Once the other ranks hear that this
            // one has left, the launcher may kill it.
            warn(&format!("Error on rank {}: {error:#}", world.rank()));
            Ok(ExitCode::FAILURE)
        }
        outcome => outcome,
    }
}

/// The library's messages name its settings, as in `token_type`. These have a flag of that name.
const SETTINGS_WITH_FLAGS: [&str; 8] = [
    "chat_template",
    "checkpoint",
    "context",
    "image_size",
    "long_rows",
    "skip_bad_rows",
    "token_type",
    "vocabulary",
];

/// The flag for one of the library's settings.
pub fn flag_of(setting: &str) -> String {
    format!("--{}", setting.replace('_', "-"))
}

fn with_flags(error: anyhow::Error) -> anyhow::Error {
    let original = format!("{error:#}");
    let mut message = original.clone();
    for setting in SETTINGS_WITH_FLAGS {
        message = message.replace(&format!("`{setting}`"), &flag_of(setting));
    }
    if message == original {
        error
    } else {
        anyhow::Error::msg(message)
    }
}

/// Names the flags that help, if the error is for a full GPU.
fn with_memory_advice(error: anyhow::Error, world: &World) -> anyhow::Error {
    let cause = error.downcast_ref::<candle_core::Error>();
    if cause
        .and_then(|cause| OutOfMemory::find(cause, world.device()))
        .is_none()
    {
        return error;
    }
    error.context(
        "the run does not fit the GPU. Lower --batch-size, or pass --adam-state stochastic. For a \
         language model, pass --recompute or --offload, raise --micro-batches, lower --context, or fine-tune \
         with --lora and --quantize nf4",
    )
}

/// Runs `work` on rank 0, and then on all other ranks. It may take longer than `--timeout`.
pub fn run_first_on_rank_0<T: Send + 'static>(
    world: &World,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if world.rank() == 0 {
        let result = work_and_answer(world, work)?;
        wait_for_busy_ranks(world)?;
        Ok(result)
    } else {
        wait_for_busy_ranks(world)?;
        work_and_answer(world, work)
    }
}

/// Runs `work` on a thread, while this thread keeps telling the other ranks that it is busy. So
/// no single wait of theirs reaches the timeout, and a rank that dies is still noticed at once.
fn work_and_answer<T: Send + 'static>(
    world: &World,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    const HEARTBEAT: Duration = Duration::from_millis(100);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()).ok());
    let result = loop {
        match receiver.recv_timeout(HEARTBEAT) {
            Ok(result) => break result?,
            Err(RecvTimeoutError::Timeout) => world.any(true)?,
            Err(RecvTimeoutError::Disconnected) => bail!("a thread has panicked; see above"),
        };
    };
    wait_for_busy_ranks(world)?;
    Ok(result)
}

fn wait_for_busy_ranks(world: &World) -> Result<()> {
    while world.any(false)? {}
    Ok(())
}
