//! Each turn is learned as it would be generated. The templates here each have one habit of the
//! published ones.

use crate::support::*;
use anyhow::Result;
use candle_apex::hub::{ExampleReader, Examples, ModelFiles, Omission, Tokenizer};
use serde_json::{Value, json};

/// It never rewrites history, and writes the arguments of a call as JSON.
pub const PLAIN: &str = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}\
    {% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function.name }}\
    {{ c.function.arguments | tojson }}{% endfor %}{% endif %}<end> {% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:{% endif %}";

/// It cuts the reasoning from every answer, and starts it in the prompt.
const CUTS_REASONING: &str = "{% for m in messages %}<turn>{{ m.role }}:\
    {{ m.content.split('</think>')[-1] }}<end>{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:<think>\n{% endif %}";

/// It keeps the reasoning only of the last answer.
const DROPS_EARLIER_REASONING: &str = "{% for m in messages %}<turn>{{ m.role }}:\
    {% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}\
    {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}";

/// It ends the last answer with another token than the earlier ones.
const TWO_ENDS: &str = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}\
    {% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}\
    {{ eos_token if loop.last and m.role == 'assistant' else '<end>' }}{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:{% endif %}";

/// It writes the system message only into a last message of the user's, drops the text beside a
/// call, and needs ids of nine characters.
const MOVES_SYSTEM: &str = "{% for m in messages if m.role != 'system' %}\
    {% if m.role == 'user' %}[{% if loop.last and messages[0].role == 'system' %}\
    {{ messages[0].content }}|{% endif %}{{ m.content }}]\
    {% elif m.role == 'tool' %}={{ m.content }}\
    {% elif m.tool_calls %}{% for c in m.tool_calls %}\
    {% if not c.id or c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}\
    {{ c.function.name }}(){% endfor %}<end>\
    {% else %}{{ m.content }}<end>{% endif %}{% endfor %}";

/// It writes calls only without a content, and joins their arguments to a string.
const JOINS_ARGUMENTS: &str = "{% for m in messages %}<turn>{% if m.content is none %}\
    {{ 'call ' + m.tool_calls[0].function.arguments }}{% else %}{{ m.content }}{% endif %}<end>\
    {% endfor %}{% if add_generation_prompt %}<turn>{% endif %}";

/// A byte-level tokenizer that has `<turn>` and `<end>`, with this template.
pub fn files_with(template: &str) -> Result<ModelFiles> {
    let mut files = ModelFiles::from_folder(crate::tokenizers::recorded()?["turns"].folder()?)?;
    files.set_chat_template(template)?;
    Ok(files)
}

/// The text of each document, with its learned tokens in «».
pub fn marked(examples: &Examples, tokenizer: &Tokenizer) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for index in 0..examples.documents.len() {
        let (mut tokens, learned) = examples.documents.get(index)?;
        let mut text = String::new();
        for run in learned.chunk_by(|a, b| a == b) {
            let piece = tokenizer.decode(&Vec::from_iter(tokens.drain(..run.len())))?;
            text += &if run[0] {
                format!("«{piece}»")
            } else {
                piece
            };
        }
        texts.push(text);
    }
    Ok(texts)
}

fn read(files: &ModelFiles, messages: Value) -> Result<Examples> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, json!({"messages": messages}).to_string())?;
    let reader = ExampleReader::new(files.tokenizer(), files.chat_template(), 1 << 16);
    Ok(reader.read(&[file])?)
}

fn learned(template: &str, messages: Value) -> Result<Vec<String>> {
    let files = files_with(template)?;
    let examples = read(&files, messages)?;
    assert!(examples.omissions.is_empty(), "{:?}", examples.omissions);
    marked(&examples, files.tokenizer())
}

fn says(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn reasons(key: &str, reasoning: &str, content: &str) -> Value {
    json!({"role": "assistant", key: reasoning, "content": content})
}

fn calls(arguments: Value) -> Value {
    let call = json!({"id": "call_1234567890", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

#[test]
fn reasoning_is_learned_where_the_template_would_cut_it() -> Result<()> {
    let expected = ["<turn>user:q<end><turn>assistant:<think>\n«WHY\n</think>\n\nANS<end>»"];
    for answer in [
        says("assistant", "<think>\nWHY\n</think>\n\nANS"),
        says("assistant", "WHY\n</think>\n\nANS"),
        reasons("reasoning_content", "WHY", "ANS"),
        reasons("thinking", "WHY", "ANS"),
    ] {
        assert_eq!(
            learned(CUTS_REASONING, json!([says("user", "q"), answer]))?,
            expected
        );
    }
    let plain = json!([says("user", "q"), says("assistant", "ANS")]);
    assert_eq!(
        learned(CUTS_REASONING, plain)?,
        ["<turn>user:q<end><turn>assistant:«ANS<end>»"]
    );
    Ok(())
}

#[test]
fn a_rewritten_history_gives_each_turn_a_document() -> Result<()> {
    let chat = json!([
        says("user", "q"),
        reasons("reasoning", "W1", "A1"),
        says("user", "r"),
        reasons("reasoning_content", "W2", "A2"),
    ]);
    assert_eq!(
        learned(DROPS_EARLIER_REASONING, chat.clone())?,
        [
            "<turn>user:q<end><turn>assistant:«(W1)A1<end>»",
            "<turn>user:q<end><turn>assistant:A1<end><turn>user:r<end><turn>assistant:«(W2)A2<end>»"
        ]
    );
    let files = files_with(DROPS_EARLIER_REASONING)?;
    assert_eq!(read(&files, chat.clone())?.examples.len(), 1);
    let template = files.chat_template().unwrap();
    let line = json!({"messages": chat}).to_string();
    assert_eq!(template.encode_all(&line)?.len(), 2);
    assert_error(template.encode(&line), &["2 documents", "encode_all"]);
    Ok(())
}

#[test]
fn arguments_are_learned_as_the_object_however_they_are_written() -> Result<()> {
    for arguments in [json!({"city": "Oslo"}), json!("{\"city\":\"Oslo\"}")] {
        let chat = json!([says("user", "q"), calls(arguments)]);
        assert_eq!(
            learned(PLAIN, chat.clone())?,
            ["<turn>user:q<end> <turn>assistant:«f{\"city\": \"Oslo\"}<end>» "]
        );
        assert_eq!(
            learned(JOINS_ARGUMENTS, chat)?,
            ["<turn>q<end><turn>«call {\"city\": \"Oslo\"}<end>»"]
        );
    }
    let broken = json!([says("user", "q"), calls(json!("{'city': 1}"))]);
    assert_error(
        read(&files_with(PLAIN)?, broken),
        &["message 2", "`arguments`", "not JSON"],
    );
    Ok(())
}

#[test]
fn a_tools_result_is_not_learned_and_both_ends_are_stops() -> Result<()> {
    let chat = json!([
        says("user", "q"),
        calls(json!({})),
        says("tool", "3"),
        says("assistant", "A")
    ]);
    assert_eq!(
        learned(TWO_ENDS, chat)?,
        [
            "<turn>user:q<end><turn>assistant:«f()<end>»<turn>tool:3<end><turn>assistant:«A<|endoftext|>»"
        ]
    );
    let files = files_with(TWO_ENDS)?;
    let ends = files.chat_template().unwrap().turn_ends();
    assert_eq!(files.tokenizer().decode(&ends)?, "<|endoftext|><end>");
    Ok(())
}

#[test]
fn a_system_message_that_moves_is_in_each_turns_prompt() -> Result<()> {
    let chat = json!([
        says("system", "S"),
        says("user", "q"),
        calls(json!({})),
        says("tool", "3"),
        says("assistant", "A"),
        says("user", "r"),
        says("assistant", "B"),
    ]);
    assert_eq!(
        learned(MOVES_SYSTEM, chat)?,
        ["[S|q]«f()<end>»", "[q]f()<end>=3«A<end>»[S|r]«B<end>»"]
    );
    Ok(())
}

#[test]
fn what_a_template_leaves_out_is_counted() -> Result<()> {
    let mut talks_and_calls = calls(json!({}));
    talks_and_calls["content"] = "Let me look.".into();
    for (answer, omission) in [
        (talks_and_calls, Omission::TextBesideCalls),
        (
            reasons("reasoning_content", "WHY", "ANS"),
            Omission::Reasoning,
        ),
    ] {
        let examples = read(
            &files_with(MOVES_SYSTEM)?,
            json!([says("user", "q"), answer]),
        )?;
        let found = Vec::from_iter(
            examples
                .omissions
                .iter()
                .map(|(kind, rows)| (*kind, rows.len())),
        );
        assert_eq!(found, [(omission, 1)]);
    }
    Ok(())
}

#[test]
fn other_tools_switches_are_honoured_or_refused() -> Result<()> {
    let chat_with = |index: usize, key: &str, value: Value| {
        let mut chat = json!([
            says("user", "q"),
            says("assistant", "A"),
            says("user", "r"),
            says("assistant", "B")
        ]);
        chat[index][key] = value;
        chat
    };
    for (key, value) in [
        ("weight", json!(0.0)),
        ("train", json!(false)),
        ("training", json!(false)),
        ("loss", json!(false)),
        ("masked", json!(true)),
    ] {
        let texts = learned(PLAIN, chat_with(1, key, value))?;
        assert!(
            texts[0].matches('«').count() == 1 && texts[0].contains("«B<end>»"),
            "{texts:?}"
        );
    }
    // A table gives each message the fields of all others.
    assert!(learned(PLAIN, chat_with(1, "tool_calls", Value::Null))?[0].contains("«A<end>»"));
    let files = files_with(PLAIN)?;
    for (index, key, value, words) in [
        (1, "train_detail", json!([]), "`train_detail`"),
        (1, "loss_scale", json!(2), "`loss_scale`"),
        (0, "train", json!(true), "only the assistant's messages"),
    ] {
        assert_error(read(&files, chat_with(index, key, value)), &[words]);
    }
    Ok(())
}

#[test]
fn a_long_trace_has_each_call_learned_once() -> Result<()> {
    for count in [7, 8, 9, 12, 13, 50] {
        let mut chat = vec![says("user", "q")];
        let mut plain = "<turn>user:q<end> ".to_owned();
        let mut two_ends = "<turn>user:q<end>".to_owned();
        for index in 0..count {
            chat.extend([calls(json!({"n": index})), says("tool", "3")]);
            plain += &format!("<turn>assistant:«f{{\"n\": {index}}}<end>» <turn>tool:3<end> ");
            two_ends += "<turn>assistant:«f()<end>»<turn>tool:3<end>";
        }
        chat.push(says("assistant", "A"));
        assert_eq!(
            learned(PLAIN, json!(chat))?,
            [plain + "<turn>assistant:«A<end>» "]
        );
        assert_eq!(
            learned(TWO_ENDS, json!(chat))?,
            [two_ends + "<turn>assistant:«A<|endoftext|>»"]
        );

        // A few turns at a time would give this template's messages other numbers.
        let numbers = "{% for m in messages %}{{ loop.index }}:<turn>{{ m.content }}\
            {{ m.tool_calls is defined }}<end>{% endfor %}\
            {% if add_generation_prompt %}{{ messages | length + 1 }}:<turn>{% endif %}";
        let texts = learned(numbers, json!(chat))?;
        assert_eq!(texts.len(), 1);
        assert_eq!(texts[0].matches('«').count(), count + 1);
        assert!(
            texts[0].contains(&format!("{}:<turn>«A", chat.len())),
            "{texts:?}"
        );
    }
    Ok(())
}
