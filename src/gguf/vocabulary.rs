//! A tokenizer, its chat template and its stop tokens, as llama.cpp reads them.
//!
//! llama.cpp has its own code for each way of splitting a text, which a file chooses by name. A
//! tokenizer that splits in another way is refused, since the model would get other tokens.

use super::file::Metadata;
use crate::hub::ModelFiles;
use candle_core::{Error, Result, bail};
use serde_json::{Value, json};
use std::collections::HashMap;

/// The codes of the tokens' kinds.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// SentencePiece's sign for a space.
const SPACE: &str = "▁";

/// The patterns by which byte-level tokenizers split a text, under llama.cpp's names.
const PATTERNS: [(&str, &str); 3] = [
    (
        "qwen2",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "llama-bpe",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "tekken",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

#[derive(Clone)]
struct Token {
    text: String,
    kind: i32,
}

/// `rows` is the number of the model's embeddings, which is the number of tokens in the file.
pub fn describe(files: &ModelFiles, rows: usize, metadata: &mut Metadata) -> Result<()> {
    let text = files.tokenizer().to_json().map_err(Error::msg)?;
    let json: Value = serde_json::from_str(&text).map_err(Error::wrap)?;
    let model = &json["model"];
    if model["type"] != "BPE" {
        bail!(
            "its tokenizer is of the type {}, and only BPE can be written",
            model["type"]
        );
    }
    let is_sentencepiece = model["byte_fallback"] == true;
    let tokens = tokens(&json, rows, is_sentencepiece);
    let mut merges = Vec::new();
    for pair in model["merges"].as_array().into_iter().flatten() {
        merges.extend(pair[0].as_str().zip(pair[1].as_str()));
    }

    if is_sentencepiece {
        check_sentencepiece(&json)?;
        metadata.add("tokenizer.ggml.model", "llama");
        metadata.add("tokenizer.ggml.pre", "default");
        metadata.add("tokenizer.ggml.scores", scores(&tokens, &merges));
        metadata.add("tokenizer.ggml.add_space_prefix", adds_a_space(files)?);
    } else {
        let merges = Vec::from_iter(merges.iter().map(|(left, right)| format!("{left} {right}")));
        metadata.add("tokenizer.ggml.model", "gpt2");
        metadata.add("tokenizer.ggml.pre", splitter_name(&json)?);
        metadata.add(
            "tokenizer.ggml.merges",
            Vec::from_iter(merges.iter().map(String::as_str)),
        );
    }
    let texts = tokens.iter().map(|token| token.text.as_str());
    metadata.add("tokenizer.ggml.tokens", Vec::from_iter(texts));
    metadata.add(
        "tokenizer.ggml.token_type",
        Vec::from_iter(tokens.iter().map(|token| token.kind)),
    );
    if let Some(unknown) = tokens.iter().position(|token| token.kind == UNKNOWN) {
        metadata.add("tokenizer.ggml.unknown_token_id", unknown as u32);
    }
    describe_special_tokens(files, metadata)?;
    for (name, source) in files
        .chat_template()
        .iter()
        .flat_map(|template| template.sources())
    {
        match name.as_str() {
            "default" => metadata.add("tokenizer.chat_template", source.as_str()),
            _ => metadata.add(&format!("tokenizer.chat_template.{name}"), source.as_str()),
        }
    }
    Ok(())
}

fn tokens(json: &Value, rows: usize, is_sentencepiece: bool) -> Vec<Token> {
    let unused = |id| Token {
        text: format!("[PAD{id}]"),
        kind: UNUSED,
    };
    let mut tokens: Vec<Token> = (0..rows).map(unused).collect();
    let mut set = |id: &Value, text: String, kind: i32| {
        if let Some(token) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *token = Token { text, kind };
        }
    };
    let is_byte = |text: &str| is_sentencepiece && text.len() == 6 && text.starts_with("<0x");
    for (text, id) in json["model"]["vocab"].as_object().into_iter().flatten() {
        set(id, text.clone(), if is_byte(text) { BYTE } else { NORMAL });
    }
    for added in json["added_tokens"].as_array().into_iter().flatten() {
        let text = added["content"].as_str().unwrap_or_default();
        if is_sentencepiece && text == "<unk>" {
            set(&added["id"], text.into(), UNKNOWN);
        } else if added["special"] == true {
            set(&added["id"], text.into(), CONTROL);
        } else if is_sentencepiece && !is_byte(text) {
            // llama.cpp looks for such a token before it replaces the text's spaces.
            set(&added["id"], text.replace(SPACE, " "), USER_DEFINED);
        } else if !is_sentencepiece {
            set(&added["id"], text.into(), USER_DEFINED);
        }
    }
    tokens
}

/// llama.cpp merges the pair that spells the token with the highest score. So a token's score falls
/// with the rank of its first merge.
fn scores(tokens: &[Token], merges: &[(&str, &str)]) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in merges.iter().enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    let rank_of = |token: &Token| ranks.get(&token.text).copied().unwrap_or(merges.len());
    tokens
        .iter()
        .map(|token| -(rank_of(token) as f32))
        .collect()
}

/// llama.cpp puts a space both before a text and after each special token, or in neither place.
/// Where a tokenizer treats the two differently, a model with a template gets what its chats need.
fn adds_a_space(files: &ModelFiles) -> Result<bool> {
    let tokenizer = files.tokenizer();
    let special = tokenizer
        .end_token()
        .filter(|_| files.chat_template().is_some());
    let before = special.and_then(|token| tokenizer.token_text(token));
    let mut tokens = tokenizer.encode(&(before.unwrap_or_default() + "a"))?;
    tokens.retain(|&token| Some(token) != special);
    let first = tokens
        .first()
        .and_then(|&token| tokenizer.token_text(token));
    Ok(first.is_some_and(|text| text.starts_with(SPACE)))
}

/// The steps of a normalizer or a pre-tokenizer, which may be one, a sequence or none.
fn steps<'a>(part: &'a Value, key: &str) -> &'a [Value] {
    match part[key].as_array() {
        Some(steps) => steps,
        None if part.is_null() => &[],
        None => std::slice::from_ref(part),
    }
}

fn unknown_splitter(json: &Value) -> Error {
    let parts = json!({"normalizer": json["normalizer"], "pre_tokenizer": json["pre_tokenizer"]});
    Error::Msg(format!(
        "llama.cpp cannot split a text as its tokenizer does: {parts}"
    ))
}

/// Such a tokenizer may only replace spaces by their sign.
fn check_sentencepiece(json: &Value) -> Result<()> {
    let normalizers = steps(&json["normalizer"], "normalizers");
    let splitters = steps(&json["pre_tokenizer"], "pretokenizers");
    let is_about_spaces = |step: &Value| match step["type"].as_str() {
        Some("Prepend") => step["prepend"] == SPACE,
        Some("Replace") => step["pattern"]["String"] == " " && step["content"] == SPACE,
        Some("Metaspace") => step["split"] == false,
        // Gemma splits at spaces, of which its normalizer has left none.
        Some("Split") => step["pattern"]["String"] == " " && !normalizers.is_empty(),
        _ => false,
    };
    if !normalizers.iter().chain(splitters).all(is_about_spaces) {
        return Err(unknown_splitter(json));
    }
    Ok(())
}

/// llama.cpp's name for the way in which a byte-level tokenizer splits a text.
fn splitter_name(json: &Value) -> Result<&'static str> {
    let maps_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel"
            && step["add_prefix_space"] == false
            && step["use_regex"] == splits
    };
    let name = match steps(&json["pre_tokenizer"], "pretokenizers") {
        [bytes] if maps_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if digits["individual_digits"] == true && maps_bytes(bytes, true) => {
            Some("smollm")
        }
        [split, bytes] if split["behavior"] == "Isolated" && maps_bytes(bytes, false) => {
            let known = PATTERNS
                .iter()
                .find(|(_, pattern)| split["pattern"]["Regex"] == *pattern);
            known.map(|&(name, _)| name)
        }
        _ => None,
    };
    // llama.cpp does not compose accents, but nearly all text has them composed already.
    let normalizers = steps(&json["normalizer"], "normalizers");
    let keeps_text = normalizers.iter().all(|step| step["type"] == "NFC");
    name.filter(|_| keeps_text)
        .ok_or_else(|| unknown_splitter(json))
}

fn describe_special_tokens(files: &ModelFiles, metadata: &mut Metadata) -> Result<()> {
    let tokenizer = files.tokenizer();
    let begin = tokenizer.begin_tokens();
    if begin.len() > 1 {
        bail!(
            "its tokenizer puts {} tokens before a text, and llama.cpp at most one",
            begin.len()
        );
    }
    metadata.add("tokenizer.ggml.add_bos_token", !begin.is_empty());
    metadata.add("tokenizer.ggml.add_eos_token", false);
    // A template writes these two by name, so they must be the tokenizer's own.
    if let Some(token) = begin.first().copied().or(tokenizer.bos_token()) {
        metadata.add("tokenizer.ggml.bos_token_id", token);
    }
    let all_stops = files.stop_tokens()?;
    let mut stops = Vec::from_iter(tokenizer.end_token());
    stops.extend(
        all_stops
            .iter()
            .filter(|&&token| Some(token) != tokenizer.end_token()),
    );
    // llama.cpp stops at these three, and at tokens whose text it knows. Others read the list.
    for (kind, &token) in ["eos", "eot", "eom"].iter().zip(&stops) {
        metadata.add(&format!("tokenizer.ggml.{kind}_token_id"), token);
    }
    let stops = stops.into_iter().map(|token| token as i32);
    metadata.add("tokenizer.ggml.eos_token_ids", Vec::from_iter(stops));
    Ok(())
}
