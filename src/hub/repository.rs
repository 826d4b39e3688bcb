//! Fetches a model's files into the Hugging Face cache.

use candle_core::{Error, Result, bail};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use std::path::PathBuf;
use std::time::Duration;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A model on the hub. `HF_HOME`, `HF_ENDPOINT` and `HF_TOKEN` apply.
pub struct Repository {
    name: String,
    api: ApiRepo,
    token: Option<String>,
}

impl Repository {
    /// For a name such as `distilbert/distilgpt2`. Nothing is fetched yet.
    pub fn new(name: &str) -> Result<Self> {
        let is_word = |word: &str| {
            word.starts_with(char::is_alphanumeric)
                && word.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        if name.split('/').count() > 2 || !name.split('/').all(is_word) {
            bail!("{name:?} is not a name on the hub; give one such as \"distilbert/distilgpt2\"");
        }
        let token = token()?;
        let api = ApiBuilder::from_env().with_token(token.clone()).build().map_err(Error::wrap)?;
        Ok(Self { name: name.into(), api: api.model(name.into()), token })
    }

    /// The path of one of its top-level files in the cache, after a download if need be. `None` only if the hub says
    /// that the model has no such file; any other failure is an error.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        if file.contains(['/', '\\']) || matches!(file, "" | "." | "..") {
            bail!("{file:?} is not a file in the folder of {}; give a plain file name", self.name);
        }
        let fetched = match self.api.get(file) {
            Err(ApiError::MissingHeader(_)) => self.get_from_mirror(file),
            Err(ApiError::RequestError(error)) => Err(error as Failure),
            fetched => fetched.map_err(Into::into),
        };
        match fetched {
            Ok(path) => Ok(Some(path)),
            Err(error) if matches!(error.downcast_ref(), Some(ureq::Error::Status(404, _))) => Ok(None),
            Err(error) => bail!("cannot fetch {file} of {}: {error}", self.name),
        }
    }

    /// The path of a file that an earlier call has fetched. It does not use the network.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        Cache::from_env().model(self.name.clone()).get(file)
    }

    /// hf-hub looks for the revision in the reply to a ranged GET. Some mirrors give it only to a HEAD.
    fn get_from_mirror(&self, file: &str) -> std::result::Result<PathBuf, Failure> {
        let agent = ureq::builder().try_proxy_from_env(true).timeout_read(Duration::from_secs(300)).build();
        let call = |method| {
            let mut request = agent.request(method, &self.api.url(file));
            if let Some(token) = &self.token {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            request.call().map_err(Failure::from)
        };
        let head = call("HEAD")?;
        let commit =
            head.header("x-repo-commit").filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
        let commit = commit.ok_or("the hub's reply names no revision")?;
        let (cache, repo) = (Cache::from_env(), Repo::model(self.name.clone()));
        let folder = cache.path().join(repo.folder_name()).join("snapshots").join(commit);
        std::fs::create_dir_all(&folder)?;
        let mut download = tempfile::NamedTempFile::new_in(&folder)?;
        std::io::copy(&mut call("GET")?.into_reader(), &mut download)?;
        download.persist(folder.join(file))?;
        cache.repo(repo).create_ref(commit)?;
        Ok(folder.join(file))
    }
}

/// Checked here, since the HTTP library would print a header that it refuses.
fn token() -> Result<Option<String>> {
    let trimmed = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
    let token = std::env::var("HF_TOKEN")
        .ok()
        .and_then(trimmed)
        .or_else(|| Cache::from_env().token().and_then(trimmed));
    if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        bail!(
            "HF_TOKEN, or the saved token, has a space, a line break or another character that no token has; set it anew"
        );
    }
    Ok(token)
}

/// Leaves the token out.
impl std::fmt::Debug for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Repository({:?})", self.name)
    }
}
