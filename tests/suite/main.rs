//! The test suite. Each test runs on the CPU and, in a build with the `cuda` feature, on the GPU.

/// Makes each `fn(&Device) -> Result<()>` into the tests `cpu::name` and `cuda::name`.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $test() -> anyhow::Result<()> {
                super::$test(&candle_core::Device::Cpu)
            }
        )*}
        #[cfg(feature = "cuda")]
        mod cuda {$(
            #[test]
            fn $test() -> anyhow::Result<()> {
                super::$test(&candle_apex::device::open("cuda")?)
            }
        )*}
    };
}

/// Likewise for a job of processes, which on the GPU needs the `nccl` feature.
macro_rules! in_processes_on_each_device {
    ($($test:ident),* $(,)?) => {
        mod tcp {$(
            #[test]
            fn $test() -> anyhow::Result<()> {
                super::$test(&candle_core::Device::Cpu)
            }
        )*}
        #[cfg(feature = "nccl")]
        mod nccl {$(
            #[test]
            fn $test() -> anyhow::Result<()> {
                super::$test(&candle_apex::device::open("cuda")?)
            }
        )*}
    };
}

mod jobs;
mod oracle;
mod reference;
mod small_run;
mod split_run;
mod support;

mod activations;
mod arithmetic;
mod attention;
mod attention_one_query;
mod attention_options;
mod attention_sinks;
mod autograd;
mod bert;
mod blocks;
mod broadcasts;
mod buffers;
mod captured;
mod captured_models;
mod changed_weights;
mod channel_norms;
mod chats;
mod checkpoint_exports;
mod checkpoint_faults;
mod checkpoint_imports;
#[cfg(all(
    target_os = "linux",
    target_env = "gnu",
    target_arch = "x86_64",
    not(feature = "cuda")
))]
mod checkpoint_kills;
mod checkpoint_manager;
mod checkpoint_resume;
mod checkpoint_runs;
mod checkpoint_versions;
mod collectives;
#[cfg(not(feature = "cuda"))]
mod command;
#[cfg(all(unix, not(feature = "cuda")))]
mod command_endings;
#[cfg(not(feature = "cuda"))]
mod command_families;
#[cfg(not(feature = "cuda"))]
mod command_finetune;
#[cfg(all(unix, not(feature = "cuda")))]
mod command_post_training;
#[cfg(not(feature = "cuda"))]
mod command_recipes;
#[cfg(not(feature = "cuda"))]
mod command_settings;
#[cfg(not(feature = "cuda"))]
mod command_tokens;
#[cfg(not(feature = "cuda"))]
mod command_vision;
#[cfg(not(feature = "cuda"))]
mod command_vision_tuning;
#[cfg(not(feature = "cuda"))]
mod command_vit;
mod conv_nets;
mod convolutions;
mod cross_entropy;
mod datasets;
mod decoder_caches;
mod decoders;
mod delta_rule;
mod distributed;
mod distributed_faults;
mod drift;
mod ema;
mod endurance;
mod engine;
mod exact_sums;
mod extensions;
mod families;
mod fp8;
mod fuzz;
mod generation;
mod generation_ops;
mod gradcheck;
mod hub;
mod hub_mock;
mod image_ops;
mod layers;
mod linear_groups;
mod log_probs;
mod lora;
mod lora_modules;
mod losses;
mod many_uses;
mod models;
mod modulated_norms;
mod moe;
mod multi_tensor;
mod nn;
mod nn_attention;
mod nn_caches;
mod nn_rnn;
mod no_grad;
mod no_retain_graph;
mod noise;
mod normed_rope;
mod norms;
mod objectives;
mod objectives_against_trl;
mod offload;
mod optim_cases;
mod optim_drop_in;
mod optim_family;
mod optim_input;
mod optim_lean;
mod optim_resume;
mod optim_trajectories;
mod own_architecture;
mod pipeline;
mod plain_backward;
mod post_training_data;
mod profile;
mod projected_attention;
mod random_graphs;
mod recompute;
mod rendezvous;
mod rope;
mod same_inputs;
mod scaled_gradients;
mod scaler;
mod schedules;
mod sequences;
mod sharded_checkpoints;
mod sharding;
mod sharding_faults;
mod stale_copies;
mod stock_rules;
mod sync_batch_norm;
mod threads;
mod token_ids;
mod token_rows;
mod tokenizers;
mod trainer;
#[cfg(feature = "cuda")]
mod trainer_capture;
mod training;
mod transfer;
mod var_map;
mod views;
mod vision_fixtures;
mod vit;
mod weighted_losses;
mod weights;

#[cfg(feature = "cuda")]
mod gpu;
