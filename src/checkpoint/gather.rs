//! A save by several ranks. Rank 0 writes one ordinary file, and fetches what it lacks a tensor at a time.

use crate::comm::World;
use crate::kernels::device::{copy_to, empty, overwrite};
use crate::kernels::flat_view;
use crate::state::{Layout, Saver};
use candle_core::{Device, Error, Result, Tensor, bail};
use std::collections::BTreeMap;
use std::ops::Range;

const CALL: &str = "a checkpoint's save";

/// A rank's values, and for each tensor its dtype, whole shape and the elements that the rank has.
type Listing = (BTreeMap<String, String>, Vec<(String, String, Vec<usize>, Range<usize>)>);

/// Ranks with the elements that they have, which together cover a tensor.
type Sources = Vec<(usize, Range<usize>)>;

/// The tensors that rank 0 does not have whole.
pub struct Scattered {
    world: World,
    tensors: BTreeMap<String, (Layout, Sources)>,
    own_shards: BTreeMap<String, Tensor>,
}

/// Rank 0 runs `write` on the state of all ranks, while the others serve it. All get its result.
pub fn save(
    world: &World,
    own: Result<Saver>,
    write: impl FnOnce(Saver, Scattered) -> Result<()>,
) -> Result<()> {
    let listed = own.map(|saver| {
        let listing = list(&saver);
        (saver, listing)
    });
    // Only rank 0 decides, and so only it has this.
    let mut merged = None;
    let (mut saver, ()) =
        world.all_reduce_object_with(CALL, listed, |all| merge(world, all).map(|all| merged = Some(all)))?;
    let outcome = match merged {
        Some((values, mut scattered)) => {
            let shards = std::mem::take(&mut saver.shards).into_keys();
            scattered.own_shards = shards.filter_map(|name| saver.tensors.remove_entry(&name)).collect();
            scattered.tensors.retain(|name, _| !saver.tensors.contains_key(name));
            let outcome = write(Saver { values, ..saver }, scattered);
            (1..world.size()).try_for_each(|rank| world.send_object(rank, &None::<String>)).and(outcome)
        }
        None => world.or_fail(CALL, || {
            while let Some(name) = world.recv_object::<Option<String>>(0, CALL)? {
                let tensor = saver
                    .tensors
                    .get(&name)
                    .ok_or_else(|| Error::msg(format!("it has no tensor {name:?}")))?;
                world.send_tensor(0, tensor)?;
            }
            Ok(())
        }),
    };
    world.all_reduce_object(CALL, outcome, |_| Ok(()))
}

fn list(saver: &Saver) -> Listing {
    let entry = |(name, tensor): (&String, &Tensor)| {
        let (shape, start) = saver.shards.get(name).cloned().unwrap_or((tensor.dims().into(), 0));
        (name.clone(), tensor.dtype().as_str().into(), shape, start..start + tensor.elem_count())
    };
    (saver.values.clone(), saver.tensors.iter().map(entry).collect())
}

/// Where several ranks have a tensor, the lowest one's counts.
fn merge(world: &World, all: Vec<Listing>) -> Result<(BTreeMap<String, String>, Scattered)> {
    let (mut values, mut tensors) = (BTreeMap::new(), BTreeMap::<String, (Layout, Sources)>::new());
    let fix = "give what differs between ranks a name for each, and make a Generator with `for_replica`";
    for (rank, (own_values, own_tensors)) in all.into_iter().enumerate() {
        for (name, value) in own_values {
            let (first, known) = values.entry(name.clone()).or_insert((rank, value.clone()));
            if *known != value {
                let [known, value] = where_they_differ([known, &value]);
                bail!(
                    "cannot save {name:?}: it is {known} on rank {first}, but {value} on rank {rank}; {fix}"
                );
            }
        }
        for (name, dtype, shape, elements) in own_tensors {
            let layout = Layout { dtype: dtype.parse().map_err(Error::wrap)?, shape };
            let (known, sources) = tensors.entry(name.clone()).or_insert((layout.clone(), Vec::new()));
            if *known != layout {
                bail!(
                    "cannot save {name:?}: it is {layout} on rank {rank}, but {known} on a lower one; {fix}"
                );
            }
            // Shares are dealt out in the order of the ranks.
            if elements.start == sources.last().map_or(0, |(_, last)| last.end) && !elements.is_empty() {
                sources.push((rank, elements));
            }
        }
    }
    for (name, (layout, sources)) in &tensors {
        if sources.last().map_or(0, |(_, last)| last.end) != layout.shape.iter().product::<usize>() {
            bail!("cannot save {name:?}: no rank gave a part of it; save the same parts on all ranks");
        }
    }
    let values = values.into_iter().map(|(name, (_, value))| (name, value)).collect();
    Ok((values, Scattered { world: world.clone(), tensors, own_shards: BTreeMap::new() }))
}

/// Short excerpts, which begin a little before the first difference.
fn where_they_differ(texts: [&str; 2]) -> [String; 2] {
    let alike = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    let skipped = alike.saturating_sub(40);
    texts.map(|text| {
        (if skipped > 0 { "…" } else { "" }).chars().chain(text.chars().skip(skipped).take(80)).collect()
    })
}

impl Scattered {
    pub fn layouts(&self) -> impl Iterator<Item = (&String, &Layout)> {
        self.tensors.iter().map(|(name, (layout, _))| (name, layout))
    }

    /// One of [`layouts`](Self::layouts), whole and on the host.
    pub fn fetch(&self, name: &str) -> Result<Tensor> {
        let (world, (Layout { dtype, shape }, sources)) = (&self.world, &self.tensors[name]);
        let whole = empty(&shape[..], *dtype, &Device::Cpu)?;
        for (rank, elements) in sources {
            let target = flat_view(&whole, elements)?;
            match self.own_shards.get(name).filter(|_| *rank == 0) {
                Some(own) => overwrite(&target, &copy_to(own, &Device::Cpu)?),
                None => world.or_fail(CALL, || {
                    world.send_object(*rank, &Some(name)).and_then(|()| world.recv_tensor(*rank, &target))
                }),
            }?;
        }
        Ok(whole)
    }
}
