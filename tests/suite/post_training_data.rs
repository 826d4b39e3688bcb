//! The forms of pairs, ratings and prompts.

use crate::support::*;
use anyhow::Result;
use candle_apex::data::{Pair, Rating, Sequence, Task};
use candle_apex::hub::{ExampleReader, LongRows, ModelFiles};
use serde_json::{Value, json};
use std::path::PathBuf;
use tempfile::TempDir;

/// A tokenizer with a chat template, and a place for files of rows.
struct Bench {
    folder: TempDir,
    files: ModelFiles,
}

impl Bench {
    fn new() -> Result<Self> {
        let folder = crate::tokenizers::recorded()?["brackets"].folder()?;
        let files = ModelFiles::from_folder(folder.path())?;
        Ok(Self { folder, files })
    }

    fn reader(&self) -> ExampleReader<'_> {
        ExampleReader::new(self.files.tokenizer(), self.files.chat_template(), 100)
    }

    fn file(&self, name: &str, text: &str) -> Result<[PathBuf; 1]> {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)?;
        Ok([path])
    }

    fn lines(&self, rows: &[Value]) -> Result<[PathBuf; 1]> {
        self.file(
            "rows.jsonl",
            &String::from_iter(rows.iter().map(|row| format!("{row}\n"))),
        )
    }

    fn pairs(&self, rows: &[Value]) -> Result<Vec<Pair>> {
        Ok(self.reader().read_pairs(&self.lines(rows)?)?.0)
    }

    fn ratings(&self, rows: &[Value]) -> Result<Vec<Rating>> {
        Ok(self.reader().read_ratings(&self.lines(rows)?)?.0)
    }

    fn prompts(&self, rows: &[Value]) -> Result<Vec<Task<String>>> {
        Ok(self.reader().read_prompts(&self.lines(rows)?)?.0)
    }

    /// The sequence that fine-tuning makes of a row.
    fn sequence(&self, row: Value) -> Result<Sequence> {
        let (tokens, learned) = self.reader().read(&self.lines(&[row])?)?.documents.get(0)?;
        Ok(Sequence::with_learned(tokens, learned)?)
    }
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn assistant(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

#[test]
fn each_form_of_a_pair_gives_the_tokens_of_fine_tuning() -> Result<()> {
    let bench = Bench::new()?;
    let history = [user("a"), assistant("b"), user("the")];
    let whole = |answer: &str| [&history[..], &[assistant(answer)]].concat();
    let chats = Pair {
        chosen: bench.sequence(json!({"prompt": history, "completion": [assistant("yes")]}))?,
        rejected: bench.sequence(json!({"prompt": history, "completion": [assistant("no")]}))?,
    };
    for row in [
        json!({"prompt": history, "chosen": [assistant("yes")], "rejected": [assistant("no")]}),
        json!({"prompt": history, "chosen": "yes", "rejected": "no"}),
        json!({"chosen": whole("yes"), "rejected": whole("no")}),
        json!({"prompt": "the", "chosen": whole("yes"), "rejected": whole("no"), "score_chosen": 7}),
        json!({"prompt": history, "chosen": whole("yes"), "rejected": whole("no")}),
    ] {
        assert_eq!(bench.pairs(std::slice::from_ref(&row))?[0], chats, "{row}");
    }

    let system = json!({"role": "system", "content": "s"});
    let asked = [system, user("a")];
    let expected = bench.pairs(&[json!({"prompt": asked, "chosen": "yes", "rejected": "no"})])?;
    let answered = |start: &[Value], prompt: Value| {
        let chat = |answer: &str| [start, &[assistant(answer)]].concat();
        json!({"prompt": prompt, "chosen": chat("yes"), "rejected": chat("no")})
    };
    for row in [
        json!({"system": "s", "prompt": "a", "chosen": "yes", "rejected": "no"}),
        answered(&asked[..1], json!("a")),
        answered(&asked, json!(asked[1..])),
        answered(&asked[1..], json!(asked)),
        answered(&asked[1..], json!(asked[..1])),
    ] {
        assert_eq!(bench.pairs(std::slice::from_ref(&row))?, expected, "{row}");
    }

    let texts = [Pair {
        chosen: bench.sequence(json!({"prompt": "it is", "completion": " blue"}))?,
        rejected: bench.sequence(json!({"prompt": "it is", "completion": " black"}))?,
    }];
    assert_eq!(
        bench.pairs(&[json!({"prompt": "it is", "chosen": " blue", "rejected": " black"})])?,
        texts
    );
    assert_eq!(
        bench.pairs(&[json!({"chosen": "it is blue", "rejected": "it is black"})])?,
        texts
    );
    let table = bench.file(
        "pairs.csv",
        "\u{feff}Prompt;Chosen;Rejected\r\nit is; blue; black\r\n",
    )?;
    assert_eq!(bench.reader().read_pairs(&table)?.0, texts);
    Ok(())
}

#[test]
fn a_pair_that_would_be_misread_is_refused() -> Result<()> {
    let bench = Bench::new()?;
    let chat = |question: &str| [user(question), assistant("b")];
    for (row, words) in [
        (
            json!({"prompt": "a", "completion": "b"}),
            "needs `chosen` and `rejected`",
        ),
        (
            json!({"question": "a", "chosen": "the b", "rejected": "the c"}),
            "`question` and no `prompt`",
        ),
        (
            json!({"chosen": "yes", "rejected": "no"}),
            "do not start with one",
        ),
        (
            json!({"chosen": [assistant("b")], "rejected": [assistant("c")]}),
            "`prompt` is missing",
        ),
        (
            json!({"chosen": chat("a"), "rejected": chat("c")}),
            "must share their prompt",
        ),
        (
            json!({"prompt": "a", "chosen": chat("a"), "rejected": "c"}),
            "one form",
        ),
        (
            json!({"prompt": "a", "chosen": "b", "rejected": ""}),
            "`rejected` is empty",
        ),
        (
            json!({"prompt": "a", "chosen": "b", "rejected": "c", "margin": 2}),
            "`margin`",
        ),
        (
            json!({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["a.png"]}),
            "only text",
        ),
        (
            json!({"prompt": "a", "chosen": "b", "rejected": "c", "input": "d"}),
            "`input` beside",
        ),
        (
            json!({"prompt": [user("c")], "chosen": chat("a"), "rejected": chat("a")}),
            "differs from",
        ),
        (
            json!({"prompt": "[{'role': 'user', 'content': 'a'}]", "chosen": "b", "rejected": "c"}),
            "double quotes",
        ),
    ] {
        assert_error(bench.pairs(&[row]), &["row 1 of", words]);
    }
    assert_error(
        bench.reader().read_pairs(&bench.file("a.txt", "words")?),
        &["plain text"],
    );
    Ok(())
}

#[test]
fn a_pair_with_one_long_answer_is_left_out_whole() -> Result<()> {
    let bench = Bench::new()?;
    let rows = bench.lines(&[
        json!({"prompt": "a", "chosen": " b", "rejected": " the".repeat(200)}),
        json!({"prompt": "a", "chosen": " b", "rejected": " c"}),
    ])?;
    let (pairs, examples) = bench.reader().long_rows(LongRows::Skip).read_pairs(&rows)?;
    assert_eq!(pairs.len(), 1);
    assert!(examples.too_long.numbers().eq([1]));
    let (pairs, _) = bench.reader().long_rows(LongRows::Cut).read_pairs(&rows)?;
    assert_eq!(pairs[0].rejected.tokens().len(), 100);
    Ok(())
}

#[test]
fn a_label_is_read_as_people_write_it() -> Result<()> {
    let bench = Bench::new()?;
    let rated = |label: Value| json!({"prompt": "a", "completion": " b", "label": label});
    let mut rows = vec![json!({"prompt": "a", "chosen": " b", "rejected": " c"})];
    rows.extend(
        [
            json!(false),
            json!(1),
            json!("FALSE"),
            json!("True"),
            json!(0.0),
        ]
        .map(rated),
    );
    let ratings = bench.ratings(&rows)?;
    let labels = Vec::from_iter(ratings.iter().map(|rating| rating.is_good));
    assert_eq!(labels, [true, false, true, false, true, false, false]);
    assert_eq!(
        ratings[1].sequence,
        bench.sequence(json!({"prompt": "a", "completion": " b"}))?
    );
    assert_eq!(
        ratings[6].sequence,
        bench.sequence(json!({"prompt": "a", "completion": " c"}))?
    );

    let history = [user("a"), assistant("b"), user("c")];
    let chat = json!({"messages": ([&history[..], &[assistant("d")]].concat()), "label": false});
    let last_answer = bench.sequence(json!({"prompt": history, "completion": "d"}))?;
    assert_eq!(bench.ratings(&[chat])?[0].sequence, last_answer);

    assert_error(bench.ratings(&[rated(json!(4))]), &["`label` is \"4\""]);
    assert_error(
        bench.ratings(&[rated(Value::Null)]),
        &["`completion` and `label`"],
    );
    assert_error(
        bench.ratings(&[json!({"text": "a", "label": 1})]),
        &["`completion` and `label`"],
    );
    Ok(())
}

#[test]
fn a_prompt_has_the_tokens_before_an_answer_and_keeps_its_row() -> Result<()> {
    let bench = Bench::new()?;
    let template = bench.files.chat_template().expect("a template");
    let expected = template.prompt(&json!({"messages": [user("the")]}).to_string())?;
    for row in [
        json!({"prompt": [user("the")], "answer": 7}),
        json!({"messages": [user("the"), assistant("b")], "answer": 7}),
        json!({"instruction": "the", "answer": 7, "label": true}),
    ] {
        let task = bench.prompts(&[row])?.remove(0);
        let data: Value = serde_json::from_str(&task.data)?;
        assert_eq!(task.prompt, expected);
        assert_eq!(data["prompt"], json!([user("the")]));
        assert_eq!(data["answer"], 7);
    }
    let file = bench.file(
        "a.json",
        "[{\"prompt\": \"a\", \"n\": [\n15511210043330985984000001]}]",
    )?;
    let data = bench.reader().read_prompts(&file)?.0.remove(0).data;
    assert_eq!(data, r#"{"n":[ 15511210043330985984000001],"prompt":"a"}"#);

    let tokenizer = bench.files.tokenizer();
    let plain = [tokenizer.begin_tokens(), &tokenizer.encode("it is")?].concat();
    assert_eq!(
        bench.prompts(&[json!({"prompt": "it is"})])?[0].prompt,
        plain
    );

    assert_error(
        bench.prompts(&[json!({"question": "a"})]),
        &["`question`", "needs `prompt`"],
    );
    assert_error(bench.prompts(&[json!({"prompt": " "})]), &["empty"]);
    assert_error(
        bench.prompts(&[json!({"prompt": "the ".repeat(200)})]),
        &["too long"],
    );
    let image =
        json!([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]);
    assert_error(
        bench.prompts(&[json!({"prompt": image})]),
        &["image", "only text"],
    );
    Ok(())
}
