//! Carries this crate's error types inside candle's, so that `?` works and callers can still tell them.

use candle_core::Error;

/// `Io` is the one variant of candle's error that keeps both a foreign error's type and its message.
pub fn wrap(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Io(std::io::Error::other(error))
}

/// What [`wrap`] put in, under whatever context was added since.
pub fn find<T: std::error::Error + 'static>(error: &Error) -> Option<&T> {
    match error {
        Error::Io(error) => error.get_ref()?.downcast_ref(),
        Error::Context { inner, .. } | Error::WithPath { inner, .. } | Error::WithBacktrace { inner, .. } => {
            find(inner)
        }
        Error::WrappedContext { wrapped, .. } => find(wrapped.downcast_ref()?),
        _ => None,
    }
}

/// The first few names, and how many more there are.
pub fn list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 8;
    let mut names = names.into_iter();
    let shown: Vec<_> =
        names.by_ref().take(SHOWN).map(|name| name.as_ref().escape_debug().to_string()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The message that a thread panicked with.
pub fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
