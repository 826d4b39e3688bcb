//! A model's tokenizer.

use candle_core::{Error, Result};
use std::path::Path;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// Turns text into a model's tokens and back. It never pads or truncates, whatever its file says.
#[derive(Clone, Debug)]
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// From the folder's `tokenizer.json`, or else from the two files of GPT-2's original format.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        read(folder).map(Self).map_err(|cause| {
            Error::Msg(format!("the tokenizer in {} is not usable: {cause}", folder.display()))
        })
    }

    /// The tokens of `text`, with no special ones added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.0.encode_fast(text, false);
        Ok(encoded
            .map_err(|cause| Error::Msg(format!("cannot tokenize the text: {cause}")))?
            .get_ids()
            .to_vec())
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, false).map_err(|cause| Error::Msg(format!("cannot decode the tokens: {cause}")))
    }
}

fn read(folder: &Path) -> tokenizers::Result<tokenizers::Tokenizer> {
    let [whole, vocabulary, merges] =
        ["tokenizer.json", "vocab.json", "merges.txt"].map(|file| folder.join(file));
    if !whole.exists() && vocabulary.exists() {
        let model = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build()?;
        let (mut tokenizer, bytes) = (tokenizers::Tokenizer::new(model), ByteLevel::new(false, true, true));
        tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
        return Ok(tokenizer);
    }
    let bytes = std::fs::read(&whole).map_err(|cause| format!("cannot read tokenizer.json: {cause}"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err("tokenizer.json is neither UTF-8 nor UTF-16; save it as UTF-8".into());
    }
    let mut tokenizer = tokenizers::Tokenizer::from_bytes(text.as_bytes())?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}
