//! Adapters that also train a few rows of the embeddings and of the output layer.

use crate::decoders::{assert_near, config_of, fixture, pretrained, results_of};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::checkpoint::Export;
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, LanguageModel};
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_core::{DType, Device, Tensor};
use candle_nn::Optimizer;

on_each_device!(
    the_rows_get_the_gradients_of_transformers,
    the_rows_survive_peft_an_export_and_a_merge,
);

const TOKENS: [u32; 3] = [2, 7, 18];

/// The families have an output layer of its own, a tied one, and a tied one with a soft cap.
const FAMILIES: [(&str, &[&str]); 3] = [
    ("qwen2", &["model.embed_tokens", "lm_head"]),
    ("llama3", &["model.embed_tokens"]),
    ("gemma2", &["model.embed_tokens"]),
];

fn config_for(tables: &[&str]) -> LoraConfig {
    let mut config = LoraConfig::new(2, ["q_proj"]);
    for table in tables {
        config = config.token_rows(table, &TOKENS);
    }
    config
}

fn the_rows_get_the_gradients_of_transformers(device: &Device) -> Result<()> {
    for (family, tables) in FAMILIES {
        for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, 0.06)] {
            let expected = results_of(family, device)?;
            let vars = MixedVarMap::new(precision);
            let (model, _) = Lora::build(config_for(tables), &vars, || {
                pretrained(family, &vars, device)
            })?;
            let grads = model
                .loss(&expected["inputs"], &expected["targets"])?
                .backward()?;
            for table in tables {
                let changes = vars.var(&format!("{table}.token_rows.change"))?;
                let grad = grads
                    .get(&changes)
                    .expect("a gradient")
                    .narrow(0, 0, TOKENS.len())?;
                let whole = &expected[&format!("grad.{table}.weight")];
                let rows = whole.index_select(&Tensor::new(&TOKENS, device)?, 0)?;
                assert_near(
                    &grad.to_dtype(DType::F32)?,
                    &rows,
                    tolerance,
                    &format!("{family} {table}"),
                );
            }
        }
    }
    Ok(())
}

fn the_rows_survive_peft_an_export_and_a_merge(device: &Device) -> Result<()> {
    for (family, tables) in FAMILIES {
        let batch = results_of(family, device)?;
        let vars = MixedVarMap::new(Precision::F32);
        let (model, lora) = Lora::build(config_for(tables), &vars, || {
            pretrained(family, &vars, device)
        })?;
        let mut adam = FusedAdam::for_vars(&vars, AdamConfig::new(0.05))?;
        for _ in 0..2 {
            adam.backward_step(&model.loss(&batch["inputs"], &batch["targets"])?)?;
        }
        let logits = model.logits(&batch["inputs"])?;
        let check = |model: &Decoder, what: &str| -> Result<()> {
            assert_near(&model.logits(&batch["inputs"])?, &logits, 1e-5, what);
            Ok(())
        };

        let folder = tempfile::tempdir()?;
        lora.save_peft(&folder)?;
        let saved = LoraConfig::from_peft(&folder)?;
        assert_eq!(saved.task_type.as_deref(), Some("CAUSAL_LM"));
        // An adapter that trains a further row still loads those that were saved.
        let other = MixedVarMap::new(Precision::F32);
        let wider = saved.token_rows(tables[0], &[0]);
        let (loaded, copy) = Lora::build(wider, &other, || pretrained(family, &other, device))?;
        copy.load_peft(&folder)?;
        check(&loaded, "from PEFT's folder")?;
        let bare = MixedVarMap::new(Precision::F32);
        let (_, without_rows) =
            Lora::build(config_for(&[]), &bare, || pretrained(family, &bare, device))?;
        assert_error(
            without_rows.load_peft(&folder),
            &["[2, 7, 18]", "from_peft"],
        );

        let file = folder.path().join("model.safetensors");
        Export::new(DType::F32).save(&file, &vars)?;
        let config = config_of(family)?;
        let plain = MixedVarMap::new(Precision::F32);
        let (exported, _) = config.import().build(&file, &plain, || {
            Decoder::new(&config, plain.var_builder(device))
        })?;
        check(&exported, "the export")?;
        lora.merge()?;
        check(&model, "after the merge")?;
    }
    Ok(())
}

#[test]
fn a_grown_table_starts_its_new_rows_at_the_mean() -> Result<()> {
    const NAME: &str = "model.embed_tokens.weight";
    let source = MixedVarMap::new(Precision::F32);
    pretrained("llama3", &source, &Device::Cpu)?;
    let old = source.master(NAME)?;

    let vars = MixedVarMap::new(Precision::F32);
    vars.var_builder(&Device::Cpu).get((22, 16), NAME)?;
    let import = || config_of("llama3").unwrap().import().partial(true);
    assert_error(
        import().load(fixture("llama3"), &vars),
        &["[20, 16] there but [22, 16] here"],
    );
    import()
        .grow_rows(NAME, 22)
        .load(fixture("llama3"), &vars)?;
    let mean = old.mean_keepdim(0)?;
    assert_near(
        &vars.master(NAME)?,
        &Tensor::cat(&[&old, &mean, &mean], 0)?,
        4e-3,
        "the table",
    );
    Ok(())
}

#[test]
fn a_token_or_a_table_that_the_model_lacks_is_refused() {
    for (table, token, words) in [
        ("lm_head", 20, "only 20 rows"),
        ("head", 1, "no layer is called head"),
    ] {
        let vars = MixedVarMap::new(Precision::F32);
        let config = config_for(&[]).token_rows(table, &[token]);
        assert_error(
            Lora::build(config, &vars, || pretrained("qwen2", &vars, &Device::Cpu)),
            &[words],
        );
    }
}
