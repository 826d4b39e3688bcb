use super::error::cannot;
use super::save::Contents;
use super::{Stateful, atomic_file, format, load, workers};
use crate::error::panic_message;
use crate::kernels::graph::between_captures;
use crate::kernels::transfer::finish_thread;
use crate::state::world_of;
use candle_core::{Result, bail};
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

/// A folder of checkpoints, one for each saved step, of which the last few are kept.
///
/// It deletes only files that a manager wrote under the name that they still have, and the remains
/// of saves that were killed. In a job of several ranks, all make the same calls on one shared folder.
///
/// ```
/// # use candle_apex::checkpoint::Manager;
/// # let folder = tempfile::tempdir()?;
/// # let mut vars = candle_nn::VarMap::new();
/// let mut manager = Manager::open(&folder, 3)?;
/// let done = manager.load_latest(&mut [("model", &mut vars)])?.unwrap_or(0);
/// for step in done + 1..=10 {
///     // Train, then:
///     manager.save_in_background(step, &[("model", &vars)])?;
/// }
/// manager.wait()?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Manager {
    folder: Folder,
    pending: Option<(u64, JoinHandle<Result<()>>)>,
    /// The step that it last loaded or saved, and so may save again. Any other is another run's.
    own_step: Option<u64>,
}

#[derive(Clone, Debug)]
struct Folder {
    path: PathBuf,
    keep: usize,
}

impl Manager {
    /// Makes the folder if need be. After each save, the last `keep` checkpoints remain.
    pub fn open(folder: impl AsRef<Path>, keep: usize) -> Result<Self> {
        if keep == 0 {
            bail!("Manager::open: keep is 0; it must be at least 1");
        }
        let folder = folder.as_ref();
        fs::create_dir_all(folder).map_err(cannot("make the folder", folder))?;
        atomic_file::remove_leftovers(folder);
        // Absolute, since the working directory may change while a save goes on.
        let path = std::path::absolute(folder).map_err(cannot("find", folder))?;
        Ok(Self { folder: Folder { path, keep }, pending: None, own_step: None })
    }

    /// The steps that have a complete checkpoint, in rising order.
    pub fn steps(&self) -> Result<Vec<u64>> {
        self.folder.steps()
    }

    /// Where the checkpoint of `step` is, or would be.
    pub fn path(&self, step: u64) -> PathBuf {
        self.folder.path.join(file_name(step))
    }

    /// [`load`](super::load)s the checkpoint of the highest step and returns that step, or `None` if
    /// there is none. A damaged one is an error, never a quiet step back to an earlier one.
    pub fn load_latest(&mut self, parts: &mut [(&str, &mut dyn Stateful)]) -> Result<Option<u64>> {
        let mut waited = self.wait();
        let world = world_of(parts);
        if let Some(world) = &world {
            // Rank 0's save is over before any rank looks.
            waited = world.all_reduce_object(load::CALL, waited, |_| Ok(()));
        }
        let mut latest = waited.and_then(|()| Ok(self.steps()?.pop()));
        if let Some(world) = &world {
            let describe =
                |latest: &Option<u64>| latest.map_or("no checkpoint".into(), |step| format!("step {step}"));
            latest = world.agree(load::CALL, latest, |latest| format!("{} in its folder", describe(latest)));
        }
        let Some(step) = latest? else { return Ok(None) };
        super::load(self.path(step), parts)?;
        self.own_step = Some(step);
        Ok(Some(step))
    }

    /// [`save`](super::save)s `parts` as the checkpoint of `step`, then deletes the oldest.
    ///
    /// A step below the latest is refused, since a resume would not find it. So is the latest itself, unless
    /// this manager loaded or saved it. If a save in the background has failed, this one is still made
    /// before that error is returned.
    pub fn save(&mut self, step: u64, parts: &[(&str, &dyn Stateful)]) -> Result<()> {
        Contents::with(parts, |contents| {
            let earlier = self.wait();
            self.save_now(step, &contents, earlier)
        })
    }

    fn save_now(&mut self, step: u64, contents: &Contents, earlier: Result<()>) -> Result<()> {
        let saved = self.check_free(step).and_then(|()| self.folder.write(step, contents, workers::count()));
        self.own_step = saved.is_ok().then_some(step).or(self.own_step);
        match (saved, earlier) {
            (saved, Ok(())) => saved,
            (Ok(()), Err(earlier)) => Err(earlier.context(format!("step {step} was saved, but before it"))),
            (Err(error), Err(earlier)) => Err(error.context(format!("{earlier}; and then:"))),
        }
    }

    fn check_free(&self, step: u64) -> Result<()> {
        let is_own = || self.own_step == Some(step) && self.folder.own_file(step).is_some();
        if let Some(latest) =
            self.steps()?.pop().filter(|&latest| latest > step || (latest == step && !is_own()))
        {
            bail!(
                "cannot save step {step}: {} is in the way; resume from it, move it, or use another folder",
                self.path(latest).display()
            );
        }
        Ok(())
    }

    /// Copies `parts`, and saves the copy on another thread while training goes on.
    ///
    /// The copy stays on a GPU that has twice its size free, and goes to the host otherwise. One save
    /// runs at a time. If it fails, the next call that saves, loads or waits returns its error; a
    /// call that saves first does so in the foreground.
    pub fn save_in_background(&mut self, step: u64, parts: &[(&str, &dyn Stateful)]) -> Result<()> {
        Contents::with(parts, |contents| {
            if let earlier @ Err(_) = self.wait() {
                return self.save_now(step, &contents, earlier);
            }
            self.check_free(step)?;
            let (contents, folder) = (contents.snapshot()?, self.folder.clone());
            let thread = std::thread::Builder::new().name("checkpoint".into());
            let thread = thread.spawn(move || {
                let (saved, devices) = (folder.write(step, &contents, 1), contents.devices());
                between_captures(|| drop(contents));
                saved.and(devices.iter().try_for_each(finish_thread))
            })?;
            self.pending = Some((step, thread));
            Ok(())
        })
    }

    /// Waits for the save in the background, if there is one, and returns its result.
    pub fn wait(&mut self) -> Result<()> {
        let Some((step, thread)) = self.pending.take() else { return Ok(()) };
        match thread.join() {
            Ok(saved) => saved.map_err(|error| error.context("a save in the background failed:"))?,
            Err(panic) => bail!("a save in the background panicked: {}", panic_message(&*panic)),
        }
        self.own_step = Some(step);
        Ok(())
    }
}

/// Waits for the save in the background. Its error can then only go to standard error.
impl Drop for Manager {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            eprintln!("candle-apex: error: {error}");
        }
    }
}

fn file_name(step: u64) -> String {
    format!("step-{step:09}.safetensors")
}

impl Folder {
    fn steps(&self) -> Result<Vec<u64>> {
        let step_of = |name: &str| {
            let step = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
            (file_name(step) == name).then_some(step)
        };
        let mut steps = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(cannot("list", &self.path))? {
            steps.extend(entry.map_err(cannot("list", &self.path))?.file_name().to_str().and_then(step_of));
        }
        steps.sort_unstable();
        Ok(steps)
    }

    /// The path of the step's file, if a manager wrote it.
    fn own_file(&self, step: u64) -> Option<PathBuf> {
        let (name, path) = (file_name(step), self.path.join(file_name(step)));
        let marked = format::open(&path).ok()?.metadata.get(format::MANAGED_AS) == Some(&name);
        (marked && !path.is_symlink()).then_some(path)
    }

    fn write(&self, step: u64, contents: &Contents, threads: usize) -> Result<()> {
        let name = file_name(step);
        contents.write(&self.path.join(&name), Some(&name), threads)?;
        let own = self.steps()?.into_iter().rev().filter_map(|step| self.own_file(step));
        own.skip(self.keep).try_for_each(|old| fs::remove_file(&old).map_err(cannot("delete", &old)))
    }
}
