//! Files from the Hugging Face hub, tokenizers, chats and data sets. It needs the feature `hub`.
//!
//! ```no_run
//! use candle_apex::hub::{Repository, Tokenizer};
//!
//! let repository = Repository::new("distilbert/distilgpt2")?;
//! let file = repository.get("tokenizer.json")?.expect("the model has one");
//! let tokens = Tokenizer::from_folder(file.parent().unwrap())?.encode("Hello")?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod chat;
mod document;
mod examples;
mod files;
mod model_files;
mod repository;
mod tokenizer;

pub use chat::ChatTemplate;
pub use document::Omission;
pub use examples::{BadRows, ExampleReader, Examples, LongRows, RowList};
pub use model_files::ModelFiles;
pub use repository::Repository;
pub use tokenizer::Tokenizer;

/// An error's message without the backtrace that candle may have added.
fn message_of(error: candle_core::Error) -> String {
    match error {
        candle_core::Error::WithBacktrace { inner, .. } => message_of(*inner),
        other => other.to_string(),
    }
}
