//! An optimizer as a part of a checkpoint. Everything is keyed by parameter name, never by device.

use super::core::Core;
use super::rule::Rule;
use super::shard::{Shard, settings_of};
use super::slot::Slot;
use crate::check;
use crate::comm::World;
use crate::kernels::device::write_values;
use crate::kernels::transfer::join_threads;
use crate::state::{Part, Restorer, Saver};
use candle_core::{Result, Tensor};

impl Part for Core {
    fn world(&self) -> Option<World> {
        Core::world(self).cloned()
    }

    fn save(&self, out: &mut Saver) -> Result<()> {
        // A bad rate is otherwise refused only by the next step, and a load would refuse it too.
        check::non_negative("the learning rate", self.lr)?;
        out.value("algorithm", self.rule.name());
        out.numbers("lr", &[self.lr]);
        out.numbers("clip_norm", &[self.clip_norm.unwrap_or(f64::INFINITY)]);
        for shard in &self.shards {
            join_threads(shard.device())?;
            for (slot, step) in shard.slots.iter().zip(shard.steps.to_vec1::<f64>()?) {
                let Slot { parameter, key, hyper, moments, share, .. } = slot;
                if slot.is_elsewhere() {
                    continue;
                }
                out.value(&format!("step/{key}"), step as u64);
                out.numbers(&format!("settings/{key}"), &hyper.to_numbers());
                for (name, moment) in self.rule.moments().iter().zip(moments) {
                    out.share(&format!("{name}/{key}"), &parameter.var, share, moment)?;
                }
                if self.source.is_none() {
                    parameter.save_master(key, out)?;
                }
            }
        }
        if self.schedule.is_some() {
            out.value("scheduled_steps", self.scheduled_steps()?);
        }
        Ok(())
    }

    fn restore<'a>(&'a mut self, input: &mut Restorer<'a>) -> Result<()> {
        let Self { lr, clip_norm, schedule, rule, shards, source, history, .. } = self;
        input.note_in(history);
        if let Some(saved) = schedule.as_ref().and_then(|_| input.value::<u64>("scheduled_steps")) {
            for target in shards.iter().map(|shard| shard.scheduled_steps.clone()) {
                input.then(move || write_values(&target, &[saved as f64]));
            }
        }
        if let Some(saved) = input.value::<String>("algorithm").filter(|saved| *saved != rule.name()) {
            input.conflict("algorithm", format!("is {saved:?} there but {:?} here", rule.name()));
        }
        if let Some([saved]) = input.numbers("lr") {
            input.checked("lr", check::non_negative("the learning rate", saved));
            input.assign(move || *lr = saved);
        }
        if let Some([saved]) = input.numbers("clip_norm") {
            let saved = Some(saved).filter(|&max_norm| max_norm != f64::INFINITY);
            input.checked(
                "clip_norm",
                saved.map_or(Ok(()), |max_norm| check::positive("clip_norm", max_norm)),
            );
            input.assign(move || *clip_norm = saved);
        }
        shards.iter_mut().try_for_each(|shard| restore_shard(shard, &**rule, source.is_none(), input))
    }
}

/// `owns_masters` is for variables that were given without a map to save their masters.
fn restore_shard<'a>(
    shard: &'a mut Shard,
    rule: &dyn Rule,
    owns_masters: bool,
    input: &mut Restorer<'a>,
) -> Result<()> {
    let (mut steps, mut settings) = (shard.steps.to_vec1::<f64>()?, Vec::new());
    for (slot, step) in shard.slots.iter_mut().zip(&mut steps) {
        let settings_key = format!("settings/{}", slot.key);
        let saved = input.numbers(&settings_key).map(|numbers| slot.hyper.with_numbers(numbers));
        let saved = saved.and_then(|saved| input.checked(&settings_key, saved)).unwrap_or(slot.hyper);
        settings.extend(settings_of(slot, saved, rule));
        let elsewhere = slot.is_elsewhere();
        let Slot { parameter, key, hyper, moments, share, weight, .. } = slot;
        input.assign(move || *hyper = saved);

        let Some(saved_step) = input.value::<u64>(&format!("step/{key}")).filter(|_| !elsewhere) else {
            continue;
        };
        *step = saved_step as f64;
        if owns_masters {
            parameter.restore_master(key, input)?;
        }
        let keys: Vec<_> = rule.moments().iter().map(|name| format!("{name}/{key}")).collect();
        // A parameter that was frozen all along has no moments, on either side.
        if saved_step == 0 && keys.iter().all(|key| input.layout(key).is_none()) {
            input.then(move || {
                moments.iter().filter(|moment| moment.elem_count() != 0).try_for_each(Tensor::zero_set)
            });
            continue;
        }
        let targets = if moments.is_empty() { rule.new_moments(weight)? } else { moments.clone() };
        for (key, target) in keys.iter().zip(&targets) {
            input.fill_share(key, &parameter.var, share, target)?;
        }
        input.assign(move || *moments = targets);
    }
    let (settings_target, steps_target) = (&shard.settings, &shard.steps);
    input.then(move || {
        write_values(settings_target, &settings).and_then(|()| write_values(steps_target, &steps))
    });
    Ok(())
}
