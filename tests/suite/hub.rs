//! Downloads, from a hub that the test runs itself.

use crate::small_run::{child, child_task, run_to_success};
use crate::support::*;
use anyhow::Result;
use candle_apex::hub::{Repository, Tokenizer};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

/// It has `config.json` for the right token, fails on `tokenizer.json`, and lacks all else.
fn serve(listener: TcpListener) {
    for mut link in listener.incoming().flatten() {
        let lines = BufReader::new(&link).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let request = lines.collect::<Vec<_>>().join("\n");
        let status = match () {
            _ if !request.contains("Bearer secret") => 401,
            _ if request.contains("config.json") => 200,
            _ if request.contains("tokenizer.json") => 500,
            _ => 404,
        };
        let headers = "x-repo-commit: abc\r\nContent-Length: 2\r\nConnection: close";
        write!(link, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n{{}}").ok();
    }
}

#[test]
fn only_an_absent_file_is_absent_and_no_token_is_shown() -> Result<()> {
    let Some(task) = child_task() else {
        let (listener, home) = (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
        let endpoint = format!("http://{}", listener.local_addr()?);
        std::thread::spawn(move || serve(listener));
        for (task, token) in [("fetch", "secret\r\n"), ("refuse", "secret\nsecret")] {
            let mut command = child(task, "")?;
            command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", home.path()).env("HF_TOKEN", token);
            for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
                command.env_remove(proxy).env_remove(proxy.to_lowercase());
            }
            run_to_success(command)?;
        }
        return Ok(());
    };
    let repository = Repository::new("some/model");
    if task == "refuse" {
        let message = repository.expect_err("a token with a line break").to_string();
        assert!(message.contains("HF_TOKEN") && !message.contains("secret"), "{message}");
        return Ok(());
    }
    let repository = repository?;
    let path = repository.get("config.json")?;
    assert_eq!(path.as_ref().map(std::fs::read_to_string).transpose()?.as_deref(), Some("{}"));
    assert_eq!((repository.cached("config.json"), repository.get("vocab.json")?), (path, None));
    assert_error(repository.get("tokenizer.json"), &["tokenizer.json", "500"]);
    assert_error(repository.get("../config.json"), &["plain file name"]);
    assert_error(Repository::new("../model"), &["not a name on the hub"]);
    Ok(())
}

#[test]
fn a_tokenizer_is_read_as_editors_save_it_and_never_truncates() -> Result<()> {
    let json = r#"{"truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"é": 0, "b": 1, "?": 2}, "unk_token": "?"}}"#;
    let folder = tempfile::tempdir()?;
    assert_error(Tokenizer::from_folder(&folder), &["tokenizer.json"]);
    let marked = format!("\u{feff}{json}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [json.into(), marked.into_bytes(), utf16] {
        std::fs::write::<_, Vec<u8>>(folder.path().join("tokenizer.json"), bytes)?;
        let tokenizer = Tokenizer::from_folder(&folder)?;
        assert_eq!((tokenizer.encode("b é b")?, tokenizer.decode(&[0, 1])?), (vec![1, 0, 1], "é b".into()));
    }
    Ok(())
}
