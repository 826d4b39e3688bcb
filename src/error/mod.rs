//! Errors and the helpers that word them.
//!
//! This crate's error types travel inside candle's error, so that `?` works and callers can still
//! tell them apart.

use candle_core::Error;
use std::io::Write;

/// Puts `error` inside candle's error. `Io` is the one variant of that which keeps both a foreign
/// error's type and its message.
pub fn wrap(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Io(std::io::Error::other(error))
}

/// The error of type `T` that [`wrap`] put in, under whatever context was added since.
pub fn find<T: std::error::Error + 'static>(error: &Error) -> Option<&T> {
    match error {
        Error::Io(error) => {
            let wrapped = error.get_ref()?;
            if let Some(found) = wrapped.downcast_ref::<T>() {
                return Some(found);
            }
            // Another of this crate's errors may have been caused by the one that is wanted.
            let cause = wrapped.source()?.downcast_ref::<Error>()?;
            find(cause)
        }
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => find(inner),
        Error::WrappedContext { wrapped, .. } => find(wrapped.downcast_ref::<Error>()?),
        _ => None,
    }
}

/// candle's error with the whole message of an `anyhow` error, its causes included.
pub fn flatten(error: anyhow::Error) -> Error {
    Error::Msg(format!("{error:#}"))
}

/// Lists the first few names for a message, and says how many more there are.
pub fn list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const MAX_SHOWN: usize = 8;
    let mut shown = Vec::new();
    let mut more = 0;
    for name in names {
        if shown.len() < MAX_SHOWN {
            shown.push(name.as_ref().escape_debug().to_string());
        } else {
            more += 1;
        }
    }
    let shown = shown.join(", ");
    if more == 0 {
        shown
    } else {
        format!("{shown} and {more} more")
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic on a closed pipe.
pub fn report(level: &str, text: impl std::fmt::Display) {
    // One write keeps the lines of several ranks apart. If it fails, there is nowhere to say so.
    let line = format!("candle-apex: {level}: {text}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// The message that a thread panicked with.
pub fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    if let Some(text) = payload.downcast_ref::<String>() {
        text
    } else if let Some(text) = payload.downcast_ref::<&str>() {
        text
    } else {
        "no message"
    }
}

/// The error of a GPU that has run out of memory. Nothing is broken: drop the step's tensors, and a
/// smaller batch runs in the same process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The GPU's number.
    pub ordinal: usize,
    /// The bytes that were asked for. It is `None` for candle's own ops, which do not say.
    pub requested: Option<u64>,
    /// The bytes that no process holds.
    pub free: u64,
    /// The bytes that this process's tensors take.
    pub in_use: u64,
    /// The bytes that the GPU has.
    pub total: u64,
}

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cuda:{} is out of memory", self.ordinal)?;
        if let Some(bytes) = self.requested {
            write!(f, " for {bytes} more bytes")?;
        }
        write!(
            f,
            ": of its {} bytes, {} are free and {} in use by this process's tensors. Use a \
             smaller batch, accumulate gradients over micro-batches, or recompute activations",
            self.total, self.free, self.in_use
        )
    }
}

impl std::error::Error for OutOfMemory {}
