//! PEFT's names for the adapters of a mixture's experts.
//!
//! PEFT wraps the module `experts` once for each of its adapted stacks, and the names tell only how
//! deep a wrapper lies. With both stacks adapted, the inner wrapper, `base_layer`, is that of
//! `gate_up_proj`.

use std::collections::BTreeSet;

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";
const INNER: &str = "base_layer";

/// Whether an adapted layer is a stack of experts, which PEFT takes as a target parameter.
pub fn is_stack(layer: &str) -> bool {
    layer.rsplit('.').nth(1) == Some("experts")
        && (layer.ends_with(GATE_UP) || layer.ends_with(DOWN))
}

/// Splits the name of an adapter's matrix into its layer and the rest, such as `.lora_A.weight`.
pub fn split_matrix_name(name: &str) -> Option<(&str, &str)> {
    let start = name.rfind(".lora_")?;
    Some(name.split_at(start))
}

/// PEFT's name for a tensor of the map. `is_adapted` tells whether a layer has an adapter.
pub fn to_peft(name: &str, is_adapted: impl Fn(&str) -> bool) -> String {
    let Some((layer, matrix)) = split_matrix_name(name).filter(|(layer, _)| is_stack(layer)) else {
        return name.into();
    };
    let (experts, stack) = layer.rsplit_once('.').unwrap_or_default();
    if stack == GATE_UP && is_adapted(&format!("{experts}.{DOWN}")) {
        return format!("{experts}.{INNER}{matrix}");
    }
    format!("{experts}{matrix}")
}

/// The map's name for one of `all_names` in PEFT's file, whose config has these `target_parameters`.
pub fn from_peft(name: &str, all_names: &BTreeSet<&str>, target_parameters: &[String]) -> String {
    let Some((module, matrix)) = split_matrix_name(name) else {
        return name.into();
    };
    let is_experts = |module: &str| module.rsplit('.').next() == Some("experts");
    if let Some((experts, INNER)) = module.rsplit_once('.')
        && is_experts(experts)
    {
        return format!("{experts}.{GATE_UP}{matrix}");
    }
    if !is_experts(module) {
        return name.into();
    }
    let has_inner = all_names.contains(format!("{module}.{INNER}{matrix}").as_str());
    let gate_up = format!(".{module}.{GATE_UP}");
    let mut targets = target_parameters.iter();
    if !has_inner && targets.any(|target| gate_up.ends_with(&format!(".{target}"))) {
        return format!("{module}.{GATE_UP}{matrix}");
    }
    format!("{module}.{DOWN}{matrix}")
}
