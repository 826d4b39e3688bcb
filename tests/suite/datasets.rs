//! Reading examples in the forms and the formats that people have them in.

use crate::chats::{PLAIN, files_with, marked};
use crate::support::*;
use crate::tokenizers::{as_editors_save, recorded};
use anyhow::Result;
use candle_apex::hub::{ExampleReader, Examples, LongRows, ModelFiles};
use serde_json::json;

const GOOD: &str = r#"{"instruction": "q", "output": "A"}"#;

fn reader(files: &ModelFiles, context: usize) -> ExampleReader<'_> {
    ExampleReader::new(files.tokenizer(), files.chat_template(), context)
}

fn read(reader: ExampleReader, name: &str, bytes: impl AsRef<[u8]>) -> Result<Examples> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join(name), bytes)?;
    Ok(reader.read(&[folder.path().join(name)])?)
}

#[test]
fn the_same_chat_gives_the_same_tokens_in_every_form_and_format() -> Result<()> {
    let files = files_with(PLAIN)?;
    let expected = ["<turn>system:S<end> <turn>user:q\n\nin<end> <turn>assistant:«é, \"A\"<end>» "];
    let system = json!({"role": "system", "content": "S"});
    let question = json!({"role": "user", "content": "q\n\nin"});
    let answer = json!({"role": "assistant", "content": "é, \"A\""});
    let rows = [
        json!({"id": 7, "messages": [system, question, answer]}),
        json!({"conversations": [system, question, answer]}),
        json!({"system": "S", "conversations": [
            {"from": "human", "value": "q\n\nin", "weight": 0}, {"from": "gpt", "value": "é, \"A\"", "weight": 1}]}),
        json!({"system": "S", "instruction": "q", "input": "in", "output": "é, \"A\"", "text": "other"}),
        json!({"prompt": [system, question], "completion": [answer]}),
        json!({"prompt": [system, question], "completion": "é, \"A\""}),
    ];
    for row in rows {
        let mut header = Vec::new();
        let mut cells = Vec::new();
        for (column, value) in row.as_object().unwrap() {
            let text = value.as_str().map_or(value.to_string(), String::from);
            header.push(column.as_str());
            cells.push(format!("\"{}\"", text.replace('"', "\"\"")));
        }
        let table =
            |separator: &str| format!("{}\n{}\n", header.join(separator), cells.join(separator));
        for (name, text) in [
            ("a.jsonl", format!("{row}\n")),
            ("a.json", format!("{:#}", json!([row]))),
            ("a.json", format!("{row:#}\n")),
            ("no-extension", format!("{row}")),
            ("a.txt", format!("[{row}]")),
            ("a.csv", table(",")),
            ("a.CSV", table(";")),
            ("a.tsv", table("\t")),
        ] {
            for bytes in as_editors_save(&text) {
                let examples = read(reader(&files, 99), name, bytes)?;
                assert_eq!(
                    marked(&examples, files.tokenizer())?,
                    expected,
                    "{name}: {text}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn calls_are_the_same_in_parquet_and_in_share_gpt() -> Result<()> {
    let files = files_with(PLAIN)?;
    let mut expected = Vec::new();
    let mut lines = String::new();
    for arguments in [r#"{"city": "Oslo"}"#, r#"{"days": 2}"#] {
        expected.push(format!(
            "<turn>user:q<end> <turn>assistant:«f{arguments}<end>» <turn>tool:3<end> \
             <turn>assistant:«é, A<end>» "
        ));
        let call = format!(r#"{{"name": "f", "arguments": {arguments}}}"#);
        let turns = [
            ("human", "q"),
            ("function_call", &call),
            ("observation", "3"),
            ("gpt", "é, A"),
        ];
        let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
        lines += &format!(
            "{}\n",
            json!({"conversations": turns, "tools": "[{\"name\": \"f\"}]"})
        );
    }
    let parquet = include_bytes!("../fixtures/datasets/tools.parquet");
    for (name, bytes) in [("a.jsonl", lines.as_bytes()), ("a.parquet", parquet)] {
        assert_eq!(
            marked(&read(reader(&files, 99), name, bytes)?, files.tokenizer())?,
            expected
        );
    }
    assert_error(
        read(reader(&files, 99), "a.parquet", &parquet[..99]),
        &["not a readable Parquet"],
    );
    assert_error(
        read(reader(&files, 99), "a.bin", parquet),
        &["no text", ".parquet"],
    );
    Ok(())
}

#[test]
fn only_the_completion_of_a_prompt_is_learned_and_all_of_a_history() -> Result<()> {
    let files = files_with(PLAIN)?;
    let says = |role: &str, content: &str| json!({"role": role, "content": content});
    for (row, expected) in [
        (
            json!({"prompt": "1+1=", "completion": 2}),
            "1+1=«2<|endoftext|>»",
        ),
        (
            json!({"prompt": [says("assistant", "A"), says("user", "r")], "completion": [says("assistant", "B")]}),
            "<turn>assistant:A<end> <turn>user:r<end> <turn>assistant:«B<end>» ",
        ),
        (
            json!({"history": [["q", "A"]], "instruction": "r", "input": "", "output": "B"}),
            "<turn>user:q<end> <turn>assistant:«A<end>» <turn>user:r<end> <turn>assistant:«B<end>» ",
        ),
    ] {
        let examples = read(reader(&files, 99), "a.jsonl", row.to_string())?;
        assert_eq!(marked(&examples, files.tokenizer())?, [expected]);
    }
    Ok(())
}

#[test]
fn every_piece_of_a_text_begins_as_in_use_and_every_token_is_learned_once() -> Result<()> {
    let files = ModelFiles::from_folder(recorded()?["gemma"].folder()?)?;
    let tokenizer = files.tokenizer();
    let [bos] = tokenizer.begin_tokens()[..] else {
        panic!("Gemma's tokenizer adds one token");
    };
    let text = "The weights are rounded, and {\"braces\"} stay.";
    let mut expected = tokenizer.encode(text)?;
    expected.extend(tokenizer.end_token());
    for context in [3, 4, 9, expected.len(), expected.len() + 1, 999] {
        for (name, contents) in [
            ("a.txt", text.into()),
            ("a.txt", json!({"text": text}).to_string()),
        ] {
            let documents = read(reader(&files, context), name, contents)?.documents;
            let mut targets = Vec::new();
            for index in 0..documents.len() {
                let (tokens, learned) = documents.get(index)?;
                assert!(tokens[0] == bos && tokens[1] != bos && tokens.len() <= context);
                targets.extend(
                    tokens
                        .iter()
                        .zip(learned)
                        .filter_map(|(token, is_learned)| is_learned.then_some(*token)),
                );
            }
            assert_eq!(targets, expected, "{context}");
        }
    }
    Ok(())
}

#[test]
fn all_bad_rows_are_reported_together_or_skipped() -> Result<()> {
    let files = files_with(PLAIN)?;
    let unknown = r#"{"question": "q", "answer": "A"}"#;
    let lines = [
        GOOD,
        unknown,
        unknown,
        "{",
        GOOD,
        unknown,
        r#"{"prompt": "q", "chosen": "A", "rejected": "B"}"#,
        r#"{"prompt": "q", "completion": "A", "label": false}"#,
        r#"{"instruction": "q", "output": "A", "weight": 0.5}"#,
        r#"{"instruction": "q", "output": "A", "images": ["a.png"]}"#,
        r#"{"instruction": "q", "output": ""}"#,
    ]
    .join("\n");
    assert_error(
        read(reader(&files, 99), "a.jsonl", &lines),
        &[
            "9 in all",
            "`skip_bad_rows`",
            "rows 2-3, 6 of",
            "the columns `question`, `answer`, and a row needs `messages`; `conversations`",
            "row 4 of",
            "pairs for `dpo`",
            "a `label`",
            "`weight`",
            "`images`",
            "`output` is empty",
        ],
    );
    let skipping = reader(&files, 99).skip_bad_rows(true);
    let examples = read(skipping, "a.jsonl", &lines)?;
    assert_eq!([examples.examples.len(), examples.bad.len()], [2, 9]);
    assert_error(
        read(skipping, "a.jsonl", unknown),
        &["no row can be learned from"],
    );
    assert_error(read(skipping, "a.jsonl", ""), &["empty"]);
    let table = "instruction,output\n\"two\nlines\",A\nq,A,more\n";
    assert_error(
        read(reader(&files, 99), "a.csv", table),
        &["row 4 of", "3 cells for the 2 columns"],
    );
    Ok(())
}

#[test]
fn losing_many_long_rows_must_be_asked_for() -> Result<()> {
    let files = files_with(PLAIN)?;
    let long = json!({"instruction": "q", "output": "word ".repeat(999)}).to_string();
    let long_prompt = json!({"instruction": "word ".repeat(999), "output": "A"}).to_string();
    let lines = [GOOD, &long, &long_prompt].join("\n");
    let go = |long_rows| read(reader(&files, 40).long_rows(long_rows), "a.jsonl", &lines);
    assert_error(
        go(LongRows::SkipFew),
        &["2 of 3 rows are too long", "rows 2-3 of", "`long_rows`"],
    );
    assert_eq!(
        Vec::from_iter(go(LongRows::Skip)?.too_long.numbers()),
        [2, 3]
    );

    let cut = go(LongRows::Cut)?;
    assert_eq!(Vec::from_iter(cut.cut.numbers()), [2]);
    assert_eq!(Vec::from_iter(cut.too_long.numbers()), [3]);
    let (whole, _) = read(reader(&files, 9999), "a.jsonl", &long)?
        .documents
        .get(0)?;
    assert_eq!(cut.documents.get(1)?.0, whole[..40]);
    Ok(())
}

#[test]
fn a_folder_gives_its_data_files_and_never_two_splits() -> Result<()> {
    let files = files_with(PLAIN)?;
    let folder = tempfile::tempdir()?;
    let go = || reader(&files, 99).read(&[folder.path()]);
    assert_error(go(), &["no file that ends in"]);
    for (name, text) in [
        ("train-2.jsonl", GOOD),
        ("train-1.csv", "instruction,output\nr,B"),
        ("dataset_info.json", "{}"),
        ("LICENSE.txt", "Some terms."),
        (".hidden.json", "?"),
    ] {
        std::fs::write(folder.path().join(name), text)?;
    }
    let texts = marked(&go()?, files.tokenizer())?;
    assert!(
        texts.len() == 2 && texts[0].contains("«B") && texts[1].contains("«A"),
        "{texts:?}"
    );
    std::fs::write(folder.path().join("test.jsonl"), GOOD)?;
    assert_error(go(), &["both a split to train on and", "test.jsonl"]);
    Ok(())
}
