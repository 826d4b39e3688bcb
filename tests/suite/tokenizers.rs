//! Compares tokenizers and chats with transformers, on the folders that are recorded by
//! `tests/fixtures/record_tokenizers.py`.

use crate::support::*;
use anyhow::Result;
use candle_apex::hub::{ChatTemplate, Tokenizer};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
pub struct Case {
    /// The files that are copies of a fixture, each with that fixture's name.
    copied: BTreeMap<String, String>,
    /// The other files, each with its text.
    written: BTreeMap<String, String>,
    /// Each text, with its tokens and the text that they decode to.
    texts: Vec<(String, Vec<u32>, String)>,
    chats: Vec<Chat>,
}

#[derive(Deserialize)]
struct Chat {
    line: String,
    tokens: Vec<u32>,
    prompt: Vec<u32>,
}

fn fixture(file: &str) -> PathBuf {
    Path::new("tests/fixtures/tokenizers").join(file)
}

pub fn recorded() -> Result<BTreeMap<String, Case>> {
    let json = std::fs::read(fixture("cases.json"))?;
    Ok(serde_json::from_slice(&json)?)
}

impl Case {
    pub fn folder(&self) -> Result<tempfile::TempDir> {
        let folder = tempfile::tempdir()?;
        for (file, source) in &self.copied {
            std::fs::copy(fixture(source), folder.path().join(file))?;
        }
        for (file, text) in &self.written {
            std::fs::write(folder.path().join(file), text)?;
        }
        Ok(folder)
    }
}

/// The text as it is, then with a byte-order mark and Windows' line ends in UTF-8 and in UTF-16.
pub fn as_editors_save(text: &str) -> [Vec<u8>; 3] {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ]
}

#[test]
fn each_kind_of_folder_gives_the_tokens_of_transformers() -> Result<()> {
    for (name, case) in recorded()? {
        let folder = case.folder()?;
        let tokenizer = Tokenizer::from_folder(&folder)?;
        for (text, tokens, decoded) in &case.texts {
            assert_eq!(tokenizer.encode(text)?, *tokens, "{name}: {text:?}");
            assert_eq!(tokenizer.decode(tokens)?, *decoded, "{name}: {text:?}");
        }
        for chat in &case.chats {
            let template = ChatTemplate::from_folder(&folder)?;
            let (tokens, _) = template.encode(&chat.line)?;
            // The texts are compared first, since a difference is easier to read there.
            assert_eq!(
                tokenizer.decode(&tokens)?,
                tokenizer.decode(&chat.tokens)?,
                "{name}"
            );
            assert_eq!(tokens, chat.tokens, "{name}");
            assert_eq!(template.prompt(&chat.line)?, chat.prompt, "{name}");
        }
    }
    Ok(())
}

#[test]
fn the_assistants_tokens_are_learned_up_to_its_end_token() -> Result<()> {
    let cases = recorded()?;
    let unweighed = cases["turns"].chats[0]
        .line
        .replace(r#""hm|yes""#, r#""hm|yes", "weight": 0"#);
    for (name, line, expected) in [
        (
            "turns",
            &cases["turns"].chats[0].line,
            &["hm|yes<end>", "no <end>"][..],
        ),
        ("turns", &unweighed, &["no <end>"]),
        (
            "turns",
            &cases["turns"].chats[1].line,
            &[
                r#"{"z": "\u00e9\ud83d\ude00", "a": 15.008767101905619}<end>"#,
                "3<end>",
            ],
        ),
        (
            "brackets",
            &cases["brackets"].chats[0].line,
            &["hm|yes</s>", "no</s>"],
        ),
        (
            "thoughts",
            &cases["thoughts"].chats[0].line,
            &["(hm)b<end>"],
        ),
        (
            "thoughts",
            &cases["thoughts"].chats[1].line,
            &["b<end>", "d<end>"],
        ),
    ] {
        let folder = cases[name].folder()?;
        let tokenizer = Tokenizer::from_folder(&folder)?;
        let (tokens, learned) = ChatTemplate::from_folder(&folder)?.encode(line)?;
        let mut answers = Vec::new();
        let mut start = 0;
        for flags in learned.chunk_by(|a, b| a == b) {
            let end = start + flags.len();
            if flags[0] {
                answers.push(tokenizer.decode(&tokens[start..end])?);
            }
            start = end;
        }
        assert_eq!(answers, expected, "{name}");
    }
    Ok(())
}

#[test]
fn a_file_of_chats_is_read_as_it_is_saved_and_a_bad_line_is_named() -> Result<()> {
    let case = &recorded()?["brackets"];
    let folder = case.folder()?;
    std::fs::write(folder.path().join("config.json"), r#"{"vocab_size": 400}"#)?;
    std::fs::write(
        folder.path().join("added_tokens.json"),
        r#"{"<mark>": 400}"#,
    )?;
    let template = ChatTemplate::from_folder(&folder)?;
    let file = folder.path().join("chats.jsonl");
    let long = &case.chats[0];
    let chat = |role: &str, content: &str| {
        format!(
            r#"{{"id": 1, "messages": [{{"role": "user", "content": "é"}}, {{"role": "{role}", "content": {content}}}]}}"#
        )
    };
    let short = chat("assistant", "\"b\"");
    for bytes in as_editors_save(&format!(
        "{short}\n\n{}{}",
        long.line,
        format!("\n{short}").repeat(18)
    )) {
        std::fs::write(&file, bytes)?;
        let chats = template.read(&file, long.tokens.len() - 1)?;
        assert_eq!(chats.documents.len(), 19);
        assert_eq!(Vec::from_iter(chats.too_long.numbers()), [3]);
        assert_eq!(chats.documents.longest(), template.encode(&short)?.0.len());
        assert_eq!(template.read(&file, long.tokens.len())?.documents.len(), 20);
    }
    assert_eq!(
        template.encode(&chat("assistant", r#"[{"type": "text", "text": "b"}]"#))?,
        template.encode(&short)?
    );
    let with_system = short.replace("[", r#"[{"role": "system", "content": "s"}, "#);
    let beside =
        |chat: &str, text: &str| chat.replace(r#""id": 1"#, &format!(r#""system": "{text}""#));
    assert_eq!(
        template.encode(&beside(&short, "s"))?,
        template.encode(&with_system)?
    );
    for (line, words) in [
        (beside(&with_system, "other"), "both `system` and"),
        (
            chat("assistant", r#"[{"type": "image"}]"#),
            "only text can be learned",
        ),
        (short[..30].into(), "EOF"),
        (format!("[{short}]"), "no JSON object"),
        (
            r#"{"question": "a"}"#.into(),
            "the columns `question`, and a row needs `messages`",
        ),
        (r#"{"messages": [3]}"#.into(), "message 1 has the role"),
        (chat("gpt", "\"b\""), "message 2 has the role 'gpt'"),
        (chat("assistant", "null"), "must be a string"),
        (chat("assistant", "\"b\", \"weight\": 0.5"), "weight 0.5"),
        (
            chat("assistant", r#""", "tool_calls": [{"name": "f"}]"#),
            "template leaves out",
        ),
        (
            short.replace("é\"}, ", r#"é"}, {"role": "system", "content": "s"}, "#),
            "message 2 has the role system, which",
        ),
        (chat("assistant", "\"<mark>\""), "\"<mark>\" is token 400"),
        (chat("user", "\"b\""), "nothing to learn"),
        (short.replace("user", "tool"), "no tools here"),
    ] {
        std::fs::write(&file, format!("{short}\n\n{line}\n{short}\n"))?;
        assert_error(
            template.read(&file, 99),
            &["row 3 of", "chats.jsonl", words],
        );
    }
    std::fs::write(&file, b"{\"messages\": \"\xe9\"}")?;
    assert_error(template.read(&file, 99), &["row 1", "UTF-8"]);
    std::fs::write(&file, format!("{short}\n{}", "x".repeat(17 << 20)))?;
    assert_error(template.read(&file, 99), &["line 2 has over 16 MiB"]);
    Ok(())
}

#[test]
fn a_folder_that_would_give_other_tokens_is_refused() -> Result<()> {
    let cases = recorded()?;
    for (name, file, text, words) in [
        (
            "gpt2",
            "config.json",
            r#"{"model_type": "roberta"}"#,
            "not enough for the class \"roberta\"",
        ),
        (
            "gpt2",
            "added_tokens.json",
            r#"{"<mark>": 7}"#,
            "\"<mark>\" is token 7",
        ),
        ("gpt2", "merges.txt", "#version: 0.2\nab", "merges.txt"),
        (
            "gpt2",
            "tokenizer_config.json",
            "[]",
            "tokenizer_config.json",
        ),
        ("llama", "tokenizer.model", "IQ== 0\n", "no BPE model"),
        ("llama", "unrelated", "", "chat template"),
        ("llama", "chat_template.jinja", "{% for %}", "syntax error"),
    ] {
        let folder = cases[name].folder()?;
        std::fs::write(folder.path().join(file), text)?;
        assert_error(ChatTemplate::from_folder(&folder), &[words]);
    }
    Ok(())
}

#[test]
fn a_tokenizer_is_read_as_editors_save_it_and_never_truncates() -> Result<()> {
    let json = r#"{"truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"é": 0, "b": 1, "?": 2}, "unk_token": "?"}}"#;
    let folder = tempfile::tempdir()?;
    assert_error(Tokenizer::from_folder(&folder), &["tokenizer.json"]);
    for bytes in as_editors_save(json) {
        std::fs::write(folder.path().join("tokenizer.json"), bytes)?;
        let tokenizer = Tokenizer::from_folder(&folder)?;
        assert_eq!(tokenizer.encode("b é b")?, [1, 0, 1]);
        assert_eq!(tokenizer.decode(&[0, 1])?, "é b");
    }
    Ok(())
}

#[test]
fn a_long_text_gets_the_tokens_that_it_has_as_a_whole() -> Result<()> {
    let essay = include_str!("../../src/bin/candle-apex/common/text.txt");
    // The middle has no space at which to cut.
    let text = format!(
        "{}{}{}",
        essay.repeat(20),
        "é😀123the".repeat(9000),
        essay.repeat(9)
    );
    for file in ["bytes.json", "pieces.json"] {
        let folder = tempfile::tempdir()?;
        std::fs::copy(fixture(file), folder.path().join("tokenizer.json"))?;
        let whole = tokenizers::Tokenizer::from_file(fixture(file)).map_err(anyhow::Error::msg)?;
        let expected = whole
            .encode_fast(text.as_str(), false)
            .map_err(anyhow::Error::msg)?;
        assert!(
            Tokenizer::from_folder(&folder)?.encode(&text)? == expected.get_ids(),
            "{file}"
        );
    }
    Ok(())
}
