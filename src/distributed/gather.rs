//! A save by several ranks. Rank 0 writes one ordinary file, and fetches what it lacks a tensor at a time.

use super::drift::{self, Checksums};
use super::step::describe;
use crate::comm::World;
use crate::kernels::device::{copy_to, empty, overwrite};
use crate::kernels::flat_view;
use crate::param::Parameter;
use crate::state::{Deferred, Layout, Saver, Shard};
use candle_core::{Device, Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const CALL: &str = "a checkpoint's save";
const FIX: &str = "give what differs between ranks a name for each, and make a Generator with `for_replica`";

/// What a rank has to save.
#[derive(Serialize, Deserialize)]
struct Listing {
    values: BTreeMap<String, String>,
    notes: BTreeMap<String, String>,
    tensors: BTreeMap<String, Listed>,
    weights: Checksums,
    unhealthy: bool,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    /// The full tensor's layout.
    layout: Layout,
    shard: Shard,
}

/// Rank 0 asks another for one tensor after another.
#[derive(Serialize, Deserialize)]
enum Request {
    Send { name: String },
    Done,
}

/// A full tensor, and the ranks whose shards cover it.
struct Scattered {
    layout: Layout,
    sources: Vec<(usize, Shard)>,
}

/// The state of all ranks together.
#[derive(Default)]
struct Merged {
    values: BTreeMap<String, String>,
    notes: BTreeMap<String, String>,
    tensors: BTreeMap<String, Scattered>,
    unhealthy: bool,
}

/// Rank 0 runs `write` on the state of all ranks, while the others serve it. All get its result.
pub fn save(world: &World, own: Result<Saver>, write: &mut dyn FnMut(Saver) -> Result<()>) -> Result<()> {
    let listed = own.and_then(|saver| list(&saver).map(|listing| (saver, listing)));
    // Only rank 0 decides, and so only it has this.
    let mut merged = None;
    let (saver, ()) =
        world.all_reduce_object_with(CALL, listed, |all| merge(all).map(|all| merged = Some(all)))?;
    let outcome = match merged {
        Some(merged) => {
            let outcome = write(complete(world, saver, merged));
            (1..world.size()).try_for_each(|rank| world.send_object(rank, &Request::Done)).and(outcome)
        }
        None => world.or_fail(CALL, || serve(world, &saver)),
    };
    world.all_reduce_object(CALL, outcome, |_| Ok(()))
}

fn list(saver: &Saver) -> Result<Listing> {
    let listed = |(name, tensor): (&String, &Tensor)| {
        let shard = saver.shards.get(name).cloned().unwrap_or_else(|| Shard::whole(tensor.dims()));
        (
            name.clone(),
            Listed { layout: Layout { dtype: tensor.dtype(), shape: shard.full_shape.clone() }, shard },
        )
    };
    // A weight that is in no DataParallel may differ by rank, and rank 0's is saved.
    let weights = saver.weights.iter().filter_map(|&id| Parameter::in_a_map(id));
    let weights: Vec<_> = weights.filter(|weight| weight.coordinator().is_some()).collect();
    let named = weights.iter().map(|weight| (describe("the weight", weight), weight.var.as_tensor()));
    Ok(Listing {
        values: saver.values.clone(),
        notes: saver.notes.clone(),
        tensors: saver.tensors.iter().map(listed).collect(),
        weights: drift::checksums_of(named)?,
        unhealthy: saver.unhealthy,
    })
}

fn serve(world: &World, saver: &Saver) -> Result<()> {
    while let Request::Send { name } = world.recv_object(0, CALL)? {
        let tensor =
            saver.tensors.get(&name).ok_or_else(|| Error::msg(format!("it has no tensor {name:?}")))?;
        world.send_tensor(0, tensor)?;
    }
    Ok(())
}

fn merge(all: Vec<Listing>) -> Result<Merged> {
    drift::compare("cannot save", all.iter().map(|listing| &listing.weights), drift::WEIGHTS_FIX)?;
    let (mut merged, mut first_with_value) = (Merged::default(), BTreeMap::new());
    for (rank, listing) in all.into_iter().enumerate() {
        merged.unhealthy |= listing.unhealthy;
        merged.notes.extend(listing.notes);
        for (name, value) in listing.values {
            let first = *first_with_value.entry(name.clone()).or_insert(rank);
            let known = merged.values.entry(name.clone()).or_insert_with(|| value.clone());
            if *known != value {
                let [known, value] = where_they_differ([known, &value]);
                bail!(
                    "cannot save {name:?}: it is {known} on rank {first}, but {value} on rank {rank}; {FIX}"
                );
            }
        }
        for (name, Listed { layout, shard }) in listing.tensors {
            let new = || Scattered { layout: layout.clone(), sources: Vec::new() };
            let Scattered { layout: known, sources } = merged.tensors.entry(name.clone()).or_insert_with(new);
            if *known != layout {
                bail!(
                    "cannot save {name:?}: it is {layout} on rank {rank}, but {known} on a lower one; {FIX}"
                );
            }
            // Where several ranks have the same elements, the lowest rank's are saved.
            if !sources.iter().any(|(_, known)| known.is_whole() || *known == shard) {
                sources.push((rank, shard));
            }
        }
    }
    match merged.tensors.iter().find(|(_, tensor)| !tensor.is_covered()) {
        Some((name, _)) => {
            bail!("cannot save {name:?}: no rank gave a part of it; save the same parts on all ranks")
        }
        None => Ok(merged),
    }
}

/// Short excerpts, which begin a little before the first difference.
fn where_they_differ(texts: [&str; 2]) -> [String; 2] {
    let alike = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    let skipped = alike.saturating_sub(40);
    texts.map(|text| {
        (if skipped > 0 { "…" } else { "" }).chars().chain(text.chars().skip(skipped).take(80)).collect()
    })
}

/// Rank 0's saver, with what only other ranks have.
fn complete(world: &World, mut saver: Saver, merged: Merged) -> Saver {
    for (name, scattered) in merged.tensors {
        let own_shard = saver.shards.remove(&name).and_then(|_| saver.tensors.remove(&name));
        if !saver.tensors.contains_key(&name) {
            let (world, key, layout) = (world.clone(), name.clone(), scattered.layout.clone());
            let fetch = Box::new(move || scattered.fetch(&world, &name, own_shard.as_ref()));
            saver.deferred.insert(key, Deferred { layout, fetch });
        }
    }
    Saver { values: merged.values, notes: merged.notes, unhealthy: merged.unhealthy, ..saver }
}

impl Scattered {
    /// Whether each element has exactly one source.
    fn is_covered(&self) -> bool {
        let mut runs: Vec<_> = self.sources.iter().flat_map(|(_, shard)| shard.runs()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        let end = runs.iter().try_fold(0, |end, run| (run.start == end).then_some(run.end));
        end == Some(self.layout.shape.iter().product())
    }

    /// The full tensor, on the host.
    fn fetch(&self, world: &World, name: &str, own_shard: Option<&Tensor>) -> Result<Tensor> {
        let Layout { dtype, shape } = &self.layout;
        let full = empty(&shape[..], *dtype, &Device::Cpu)?;
        for (rank, shard) in self.sources.iter().filter(|(_, shard)| !shard.elements.is_empty()) {
            let values = match own_shard.filter(|_| *rank == 0) {
                Some(own) => copy_to(own, &Device::Cpu)?,
                None => world.or_fail(CALL, || {
                    let values = empty(shard.elements.len(), *dtype, &Device::Cpu)?;
                    world.send_object(*rank, &Request::Send { name: name.into() })?;
                    world.recv_tensor(*rank, &values).map(|()| values)
                })?,
            };
            let mut taken = 0;
            for run in shard.runs() {
                overwrite(&flat_view(&full, &run)?, &flat_view(&values, &(taken..taken + run.len()))?)?;
                taken += run.len();
            }
        }
        Ok(full)
    }
}
