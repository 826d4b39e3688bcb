//! Fetches a model's files into the Hugging Face cache. `HF_HOME`, `HF_ENDPOINT` and `HF_TOKEN` apply.

use anyhow::{Context, Result};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use std::path::PathBuf;
use std::time::Duration;

pub struct Hub {
    api: ApiRepo,
    repo: Repo,
    token: Option<String>,
}

impl Hub {
    pub fn new(model: &str) -> Result<Self> {
        let token = std::env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        let api = ApiBuilder::from_env().with_token(token.clone()).build()?.model(model.into());
        Ok(Self { api, repo: Repo::model(model.into()), token })
    }

    pub fn get(&self, file: &str) -> Result<PathBuf> {
        match self.api.get(file) {
            Err(ApiError::MissingHeader(_)) => self.get_from_mirror(file),
            fetched => Ok(fetched?),
        }
    }

    /// hf-hub looks for the revision in the reply to a ranged GET. Some mirrors give it only to a HEAD.
    fn get_from_mirror(&self, file: &str) -> Result<PathBuf> {
        let agent = ureq::builder().try_proxy_from_env(true).timeout_read(Duration::from_secs(300)).build();
        let call = |method| {
            let request = agent.request(method, &self.api.url(file));
            let request = self
                .token
                .iter()
                .fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")));
            request.call().map_err(Box::new)
        };
        let head = call("HEAD")?;
        let commit =
            head.header("x-repo-commit").filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
        let (commit, cache) = (commit.context("the hub's reply names no revision")?, Cache::from_env());
        let folder = cache.path().join(self.repo.folder_name()).join("snapshots").join(commit);
        std::fs::create_dir_all(&folder)?;
        let mut download = tempfile::NamedTempFile::new_in(&folder)?;
        eprintln!("fetching {file}");
        std::io::copy(&mut call("GET")?.into_reader(), &mut download)?;
        download.persist(folder.join(file))?;
        cache.repo(self.repo.clone()).create_ref(commit)?;
        Ok(folder.join(file))
    }
}
