//! Turns chats into tokens, with a model's own chat template.

pub(super) mod conversation;
mod endings;
mod jinja;
mod renderer;
mod spelling;
mod tojson;
mod transcript;
mod turn;
pub(super) mod values;

use super::document::{Document, Encoded, Limit};
use super::files::Files;
use super::tokenizer::{SpannedToken, Tokenizer};
use candle_core::{Error, Result, bail};
use conversation::Conversation;
use endings::Endings;
use renderer::Renderer;
use spelling::ReasoningPlace;
use std::collections::BTreeSet;
use std::path::Path;

/// A model's chat template and tokenizer, which give each answer the tokens that it has in
/// generation.
///
/// A chat is the text of a JSON object with `messages`, and optionally `tools` and
/// `chat_template_kwargs`.
///
/// ```no_run
/// let template = candle_apex::hub::ChatTemplate::from_folder("SmolLM2-135M-Instruct")?;
/// let chat = r#"{"messages": [
///     {"role": "user", "content": "Hi"},
///     {"role": "assistant", "content": "Hello"}
/// ]}"#;
/// let (tokens, learned) = template.encode(chat)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct ChatTemplate {
    tokenizer: Tokenizer,
    renderer: Renderer,
    endings: Endings,
    reasoning_place: ReasoningPlace,
}

impl ChatTemplate {
    /// Reads the folder's `chat_template.jinja`, or else the template in `tokenizer_config.json`.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let files =
            Files::read(folder, Tokenizer::FILES).map_err(|cause| unusable(folder, cause))?;
        let tokenizer = Tokenizer::from_files(&files)?;
        let fix = "there is none; use the model's instruction-tuned version, or add a \
                   chat_template.jinja";
        Self::from_files(&files, &tokenizer)?.ok_or_else(|| unusable(folder, fix.into()))
    }

    /// Returns `None` if the model has no template.
    pub(super) fn from_files(files: &Files, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let renderer = Renderer::read(files).map_err(|cause| unusable(&files.folder, cause))?;
        let Some(renderer) = renderer else {
            return Ok(None);
        };
        Ok(Some(Self {
            tokenizer: tokenizer.clone(),
            endings: Endings::of(&renderer, tokenizer)?,
            reasoning_place: ReasoningPlace::of(&renderer)?,
            renderer,
        }))
    }

    /// The tokens of a chat, and for each token whether it is to be learned.
    ///
    /// The assistant's answers are learned, each with the token that ends it, unless the message
    /// has a `weight` of 0. It is an error if the chat has nothing to learn, if the template leaves
    /// any of it out, or if it needs [several documents](Self::encode_all).
    pub fn encode(&self, chat: &str) -> Result<(Vec<u32>, Vec<bool>)> {
        let mut documents = self.encode_all(chat)?;
        if documents.len() != 1 {
            bail!(
                "the template writes the chat's earlier answers differently once others follow, so \
                 it makes {} documents; call `encode_all`",
                documents.len()
            );
        }
        Ok(documents.remove(0))
    }

    /// [`encode`](Self::encode) for any chat. Where the template rewrites history, as by dropping
    /// earlier reasoning, a turn starts a new document. Each answer is learned in exactly one.
    pub fn encode_all(&self, chat: &str) -> Result<Vec<(Vec<u32>, Vec<bool>)>> {
        let encoded = self.encode_chat(&Conversation::parse(chat)?, Limit::NONE)?;
        if let Some(omission) = encoded.omissions.first() {
            bail!(
                "the model's chat template leaves out {omission}; remove it, or use another model"
            );
        }
        let documents = encoded.documents.into_iter();
        Ok(documents
            .map(|document| (document.tokens, document.learned))
            .collect())
    }

    /// The tokens of a chat, followed by those that open the assistant's next message.
    pub fn prompt(&self, chat: &str) -> Result<Vec<u32>> {
        self.encode_prompt(&Conversation::parse(chat)?)
    }

    pub(super) fn encode_prompt(&self, chat: &Conversation) -> Result<Vec<u32>> {
        let (chat, _) = spelling::spell(&self.renderer, self.reasoning_place, chat)?;
        let text = self.renderer.render_prompt(&chat, &chat.messages)?;
        self.tokenizer.encode(&text)
    }

    /// The tokens that end an answer. Generation must stop at each of them.
    pub fn turn_ends(&self) -> Vec<u32> {
        let texts = self.endings.last.iter().chain(&self.endings.inner);
        let mut tokens = Vec::from_iter(texts.filter_map(|text| self.tokenizer.token_of(text)));
        tokens.dedup();
        tokens
    }

    /// The special tokens that the template writes, in rising order. A base model has not been
    /// trained on most of them.
    pub fn special_tokens(&self) -> Vec<u32> {
        let mut tokens = BTreeSet::from_iter(self.turn_ends());
        for (token, text) in self.tokenizer.markers() {
            if self.renderer.mentions(text) && self.tokenizer.check_vocabulary(&[token]).is_ok() {
                tokens.insert(token);
            }
        }
        tokens.into_iter().collect()
    }

    pub(super) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The name and the source of each template.
    pub(crate) fn sources(&self) -> &[(String, String)] {
        &self.renderer.sources
    }

    pub(super) fn encode_chat(&self, chat: &Conversation, limit: Limit) -> Result<Encoded> {
        if chat.learned.is_empty() {
            bail!("the chat has nothing to learn; it needs a message with the role \"assistant\"");
        }
        let (chat, whole_text) = spelling::spell(&self.renderer, self.reasoning_place, chat)?;
        // A chat that is far too long is left out before the search for its answers.
        const LONG_TOKEN_BYTES: usize = 16;
        let max_tokens = limit.max_tokens;
        if !limit.cuts
            && whole_text.len() / LONG_TOKEN_BYTES > max_tokens
            && self.tokenizer.encode_start(&whole_text, max_tokens)?.len() > max_tokens
        {
            return Ok(Encoded::too_long());
        }
        spelling::check_roles(&self.renderer, &chat)?;

        let mut encoded = Encoded::default();
        let mut previous_text = String::new();
        let mut tokens = Vec::new();
        self.transcripts(&chat, &whole_text, |transcript| {
            let shared = turn::common_prefix_len(&previous_text, &transcript.text);
            self.retokenize(&mut tokens, &transcript.text, shared, max_tokens)?;
            let document = Document::from_spans(&tokens, &transcript.learned);
            previous_text = transcript.text;
            encoded.omissions.extend(transcript.omissions);
            Ok(encoded.push(document, limit))
        })?;
        Ok(encoded)
    }

    /// Turns the `tokens` of one text into those of another `text`, whose first `shared` bytes are
    /// the same. No token reaches across a marker, so those before the last shared marker stay.
    fn retokenize(
        &self,
        tokens: &mut Vec<SpannedToken>,
        text: &str,
        shared: usize,
        enough: usize,
    ) -> Result<()> {
        let is_shared_marker =
            |token: &SpannedToken| token.span.end < shared && self.tokenizer.is_marker(token.id);
        let kept = tokens.iter().rposition(is_shared_marker).unwrap_or(0);
        let offset = if kept == 0 {
            0
        } else {
            tokens[kept].span.start
        };
        tokens.truncate(kept);
        for token in self
            .tokenizer
            .encode_start(&text[offset..], enough.saturating_sub(kept))?
        {
            let span = token.span.start + offset..token.span.end + offset;
            tokens.push(SpannedToken { span, ..token });
        }
        Ok(())
    }
}

fn unusable(folder: &Path, cause: tokenizers::Error) -> Error {
    Error::Msg(format!(
        "the chat template in {} is not usable: {cause}",
        folder.display()
    ))
}

impl std::fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}
