//! Finds out how a template ends the assistant's turn.

use super::conversation::{Conversation, message};
use super::renderer::{PLACEHOLDER, Renderer};
use crate::hub::Tokenizer;
use candle_core::Result;
use minijinja::Value;

#[derive(Default)]
pub struct Endings {
    /// The marker that ends a chat's last answer, if the template has one.
    pub last: Option<String>,
    /// The marker that ends an answer which another message follows.
    pub inner: Option<String>,
    /// What the template writes after `last`. The model has stopped by then.
    pub trailer: String,
}

impl Endings {
    pub fn of(renderer: &Renderer, tokenizer: &Tokenizer) -> Result<Self> {
        let question = message("user", "a");
        let answer = message("assistant", PLACEHOLDER);
        let chat = Conversation::new(
            vec![question.clone(), answer, question],
            0,
            &Value::UNDEFINED,
        )?;
        // The first marker after the answer, and the text after that marker.
        let ending_of = |messages: &[Value]| -> Result<Option<(String, String)>> {
            let text = renderer.render(&chat, messages).unwrap_or_default();
            let Some((_, tail)) = text.rsplit_once(PLACEHOLDER) else {
                return Ok(None);
            };
            let tokens = tokenizer.encode_start(tail, usize::MAX)?;
            let Some(marker) = tokens.iter().find(|token| tokenizer.is_marker(token.id)) else {
                return Ok(None);
            };
            let marker = tokenizer.token_text(marker.id).unwrap_or_default();
            let trailer = tail
                .split_once(&marker)
                .map(|(_, trailer)| trailer.to_owned());
            Ok(trailer.map(|trailer| (marker, trailer)))
        };
        let Some((last, trailer)) = ending_of(&chat.messages[..2])? else {
            return Ok(Self::default());
        };
        Ok(Self {
            last: Some(last),
            inner: ending_of(&chat.messages)?.map(|(marker, _)| marker),
            trailer,
        })
    }
}
