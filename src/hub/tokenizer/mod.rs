//! A model's tokenizer, read from any of the formats that its folder may have.

mod byte_level;
mod long_text;
mod sentencepiece;
mod settings;

pub(super) use settings::Settings;

use super::files::{Files, TOKENIZER};
use candle_core::{Error, Result};
use settings::Class;
use std::ops::Range;
use std::path::Path;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PostProcessorWrapper};

/// Turns text into a model's tokens and back. It never pads or truncates, whatever its file says.
#[derive(Clone, Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    begin_tokens: Vec<u32>,
    /// Whether only the config asks for the `begin_tokens`, and `tokenizer.json` does not.
    has_bos_from_config: bool,
    bos_token: Option<u32>,
    end_token: Option<u32>,
    pad_token: Option<u32>,
    /// The model's number of tokens, if the folder has its config.
    vocabulary: Option<u64>,
}

#[derive(Clone)]
pub(super) struct SpannedToken {
    pub id: u32,
    /// The bytes of the text that the token stands for.
    pub span: Range<usize>,
}

impl Tokenizer {
    /// The files of a folder that a tokenizer or a chat template may be read from.
    pub const FILES: &[&str] = &[
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "tokenizer.model",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "chat_template.json",
    ];

    /// Reads the first of these that the folder has:
    ///
    /// 1. `tokenizer.json`;
    /// 2. `vocab.json` with `merges.txt`, for GPT-2's and Qwen's tokenizers;
    /// 3. SentencePiece's `tokenizer.model`, for Llama's and Gemma's.
    ///
    /// The folder's other files add special tokens. `tokenizer.json` decides how a text is split,
    /// whichever class of transformers the folder names.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let files = Files::read(folder, Self::FILES).map_err(|cause| unusable(folder, cause))?;
        Self::from_files(&files)
    }

    pub(super) fn from_files(files: &Files) -> Result<Self> {
        read(files).map_err(|cause| unusable(&files.folder, cause))
    }

    /// The tokens of `text`. No special tokens are added. A long text is tokenized on all cores.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        long_text::encode(text, |piece| {
            let encoded = self.inner.encode_fast(piece, false);
            Ok(encoded.map_err(cannot_tokenize)?.get_ids().to_vec())
        })
    }

    /// The text of `tokens`, including the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner
            .decode(tokens, false)
            .map_err(|cause| Error::Msg(format!("cannot decode the tokens: {cause}")))
    }

    /// The tokens that the model expects before a plain text: its BOS token, or none.
    pub fn begin_tokens(&self) -> &[u32] {
        &self.begin_tokens
    }

    /// The token that a template calls `bos_token`, whether or not a plain text begins with it.
    pub fn bos_token(&self) -> Option<u32> {
        self.bos_token
    }

    /// The token that ends a document, if the folder names one.
    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// The token with which transformers pads a batch, if the folder names one.
    pub fn pad_token(&self) -> Option<u32> {
        self.pad_token
    }

    /// The text of one token, as the vocabulary spells it.
    pub fn token_text(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    pub(super) fn has_bos_from_config(&self) -> bool {
        self.has_bos_from_config
    }

    pub(super) fn token_of(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    /// Refuses tokens for which the model has no embedding.
    pub(super) fn check_vocabulary(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary.unwrap_or(u64::MAX);
        if let Some(&id) = tokens.iter().find(|&&id| u64::from(id) >= vocabulary) {
            candle_core::bail!(
                "{:?} is token {id}, past the model's vocabulary of {vocabulary}; leave it out, \
                 or use the model's own tokenizer",
                self.token_text(id).unwrap_or_default()
            );
        }
        Ok(())
    }

    /// The tokens of `text` with their spans. If it has more than `enough`, they may stop soon
    /// after that many, since the tokenizer takes some 200 bytes of memory for each byte of text.
    pub(super) fn encode_start(&self, text: &str, enough: usize) -> Result<Vec<SpannedToken>> {
        // The last tokens of a cut text may differ from those of the whole.
        const UNCERTAIN_TOKENS: usize = 64;
        const USUAL_TOKEN_BYTES: usize = 8;
        let wanted = enough.saturating_add(UNCERTAIN_TOKENS);
        let mut len = wanted.saturating_mul(USUAL_TOKEN_BYTES);
        loop {
            let start = &text[..long_text::boundary_before(text, len)];
            let encoded = self.inner.encode(start, false).map_err(cannot_tokenize)?;
            if start.len() == text.len() || encoded.len() > wanted {
                let mut tokens = Vec::with_capacity(encoded.len());
                for (&id, &(start, end)) in encoded.get_ids().iter().zip(encoded.get_offsets()) {
                    let span = start..end;
                    tokens.push(SpannedToken { id, span });
                }
                return Ok(tokens);
            }
            len *= 2;
        }
    }

    /// Whether the token is one that a template marks a chat's parts with. Such a token is never
    /// merged with its neighbours.
    pub(super) fn is_marker(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).is_some_and(is_marker)
    }

    /// Whether the token is a marker that is no part of a text as people read it.
    pub(super) fn is_special(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).is_some_and(|token| token.special)
    }

    /// Each marker, with its text.
    pub(super) fn markers(&self) -> impl Iterator<Item = (u32, &str)> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let markers = added.iter().filter(|(_, token)| is_marker(token));
        markers.map(|(&id, token)| (id, token.content.as_str()))
    }

    /// Gives the text a token of its own, unless it has one, and returns that token.
    pub(super) fn add_special_token(&mut self, text: &str) -> tokenizers::Result<u32> {
        self.inner.add_tokens([AddedToken::from(text, true)])?;
        let token = self.token_of(text);
        token.ok_or_else(|| format!("{text:?} cannot be a token").into())
    }

    /// The text of a `tokenizer.json` that gives this tokenizer's tokens, its BOS included.
    pub(crate) fn to_json(&self) -> tokenizers::Result<String> {
        let mut inner = self.inner.clone();
        if !self.begin_tokens.is_empty() {
            let texts = self
                .begin_tokens
                .iter()
                .filter_map(|&id| self.token_text(id));
            let begin =
                SpecialToken::new("BOS".into(), self.begin_tokens.clone(), texts.collect())?;
            let processor = TemplateProcessing::builder()
                .try_single("BOS $A")?
                .try_pair("BOS $A BOS:1 $B:1")?
                .special_tokens(vec![begin])
                .build()?;
            inner.with_post_processor(Some(processor));
        }
        inner.to_string(false)
    }
}

/// Gemma also keeps runs of spaces and of line breaks as added tokens.
fn is_marker(token: &AddedToken) -> bool {
    let is_space = |character: char| character.is_whitespace() || character == sentencepiece::SPACE;
    !token.content.chars().all(is_space)
}

fn unusable(folder: &Path, cause: tokenizers::Error) -> Error {
    Error::Msg(format!(
        "the tokenizer in {} is not usable: {cause}",
        folder.display()
    ))
}

fn cannot_tokenize(cause: tokenizers::Error) -> Error {
    Error::Msg(format!("cannot tokenize the text: {cause}"))
}

fn read(files: &Files) -> tokenizers::Result<Tokenizer> {
    let settings = Settings::read(files)?;
    let mut inner = if let Some(json) = files.text(TOKENIZER)? {
        tokenizers::Tokenizer::from_bytes(json).map_err(|cause| format!("{TOKENIZER}: {cause}"))?
    } else if let Some(vocabulary) = files.text("vocab.json")? {
        let Some(merges) = files.text("merges.txt")? else {
            return Err("it has vocab.json but no merges.txt".into());
        };
        byte_level::read(&vocabulary, &merges, &settings)?
    } else if let Some(bytes) = files.contents.get("tokenizer.model") {
        sentencepiece::read(bytes, &settings)?
    } else {
        return Err("it has none of tokenizer.json, vocab.json and tokenizer.model".into());
    };
    inner.with_padding(None).with_truncation(None)?;
    settings.add_tokens(&mut inner)?;

    let named = |key: &str| inner.token_to_id(&settings.named_token(key)?);
    let bos_token = named("bos_token");
    let end_token = named("eos_token");
    let pad_token = named("pad_token");
    let mut begin_tokens = tokens_before_a_text(&inner)?;
    let class_adds_bos =
        !files.has(TOKENIZER) && matches!(settings.class, Class::Llama | Class::Gemma);
    let has_bos_from_config =
        begin_tokens.is_empty() && settings.flag("add_bos_token").unwrap_or(class_adds_bos);
    if has_bos_from_config {
        begin_tokens.extend(bos_token);
    }
    // A post-processor would trim the tokens' spans.
    inner.with_post_processor(None::<PostProcessorWrapper>);
    Ok(Tokenizer {
        inner,
        begin_tokens,
        has_bos_from_config,
        bos_token,
        end_token,
        pad_token,
        vocabulary: settings.vocabulary,
    })
}

/// The special tokens that the tokenizer's post-processor puts first.
fn tokens_before_a_text(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let encoded = tokenizer.encode("a", true)?;
    let is_added = encoded.get_special_tokens_mask();
    let count = is_added.iter().take_while(|&&flag| flag == 1).count();
    Ok(encoded.get_ids()[..count].to_vec())
}
