"""The table of other tools' keys. Those that decide most come first, since a message about a whole file shows few."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Counterpart:
    """What podtrain has in place of some keys of another tool."""

    names: str
    """The other tool's keys, with spaces between them.

    `lora.r` stands for `r` in a section about LoRA, and `source.path` for `path` in one of `data.sources`.
    """
    key: str | None
    """podtrain's key, or None if it has none."""
    advice: str = ""


def _not_needed(names: str, reason: str) -> Counterpart:
    return Counterpart(names, None, f"It is not needed, because {reason}. Remove it.")


def _absent(names: str, advice: str = "Remove it.") -> Counterpart:
    return Counterpart(names, None, f"podtrain has no such setting. {advice}")


_GLOBAL_BATCH = (
    "That counts the examples of a whole step, over all devices: multiply the batch of one device, the steps of "
    "gradient accumulation and the number of devices. podtrain cuts it into train.micro_batches that fit the memory."
)
_NOT_A_FRACTION = "It takes a number of steps, and no fraction."

COUNTERPARTS = [
    Counterpart("base_model model_name_or_path model_name model_id", "model.pretrained"),
    Counterpart("datasets", "data.sources", "That maps a name to each one's keys. For one data set, use data.train."),
    Counterpart(
        "dataset_name dataset_config dataset_train_split train_dataset data_files pretraining_dataset source.path",
        "data.train",
        "It takes a file, a glob, or a data set as hf://datasets/owner/name#config.",
    ),
    Counterpart("learning_rate", "optimizer.lr"),
    Counterpart("num_epochs num_train_epochs", "train.epochs", "It takes a whole number."),
    Counterpart("per_device_train_batch_size micro_batch_size", "train.batch_size", _GLOBAL_BATCH),
    Counterpart("gradient_accumulation_steps", "train.batch_size", _GLOBAL_BATCH),
    Counterpart("sequence_len max_length max_seq_length", "data.max_length"),
    Counterpart(
        "adapter use_peft peft peft_config lora_config lora",
        "model.lora",
        "`lora: {}` turns LoRA on. For QLoRA, also set model.dtype: nf4.",
    ),
    Counterpart(
        "load_in_4bit bnb_4bit_quant_type quantization_config",
        "model.dtype",
        "For QLoRA, set it to nf4, with model.lora.",
    ),
    Counterpart("lora_r lora_rank lora.r", "model.lora.rank"),
    Counterpart("lora_alpha", "model.lora.alpha", "Its default is twice the rank."),
    Counterpart("lora_dropout", "model.lora.dropout"),
    Counterpart(
        "lora_target_modules lora_target_linear target_modules", "model.lora.targets", "Its default is all-linear."
    ),
    Counterpart("lora_target_parameters target_parameters", "model.lora.targets", "It can name a mixture's experts."),
    Counterpart(
        "peft_layers_to_transform peft_layers_pattern layers_to_transform layers_pattern exclude_modules",
        "model.lora.targets",
        "A regular expression there chooses the layers.",
    ),
    Counterpart("peft_use_dora use_dora", "model.lora.use_dora"),
    Counterpart("peft_use_rslora use_rslora", "model.lora.use_rslora"),
    Counterpart("lora_model_dir", "train.init_from"),
    Counterpart("output_dir", "output", "That folder or URL gets the checkpoints, the metrics and the best model."),
    Counterpart("run_name", "name"),
    Counterpart("data_seed", "seed"),
    Counterpart("model_revision revision_of_model", "model.revision"),
    Counterpart("model_config overrides_of_model_config model_init_kwargs", "model.config"),
    Counterpart("tokenizer_config", "model.tokenizer"),
    Counterpart("special_tokens eos_token pad_token", "model.tokenizer_params", "Padding needs no token."),
    Counterpart("tokens additional_special_tokens", "model.added_tokens"),
    Counterpart(
        "chat_template chat_template_path chat_template_jinja",
        "model.chat_template",
        "It names a .jinja file, or a model whose template is taken. The default is the model's own.",
    ),
    Counterpart("chat_template_kwargs", "model.chat_template_params"),
    Counterpart("unfrozen_parameters", "model.freeze", "That names what does not train."),
    Counterpart("dtype torch_dtype", "model.dtype", "That is for LoRA's frozen base. See also train.precision."),
    Counterpart("label_smoothing_factor", "model.label_smoothing", "Only seq2seq has it."),
    Counterpart("generation_config generation_max_length generation_max_new_tokens", "model.generation"),
    Counterpart("val_set_size test_split_size", "data.val_fraction", "It takes a fraction above 0."),
    Counterpart("test_datasets eval_dataset dataset_test_split", "data.val"),
    Counterpart("dataset_text_field text_column", "data.text"),
    Counterpart("field_messages", "data.messages"),
    Counterpart("dataset_prepared_path", "data.cache", "Its default lies in the output."),
    Counterpart("dataloader_num_workers", "data.workers"),
    Counterpart("max_steps", "train.max_steps"),
    Counterpart("batch_size", "train.batch_size", "That counts the examples of a whole step, over all devices."),
    Counterpart("max_grad_norm", "train.clip_norm", "Without it, gradients are not clipped."),
    Counterpart(
        "bf16 fp16 bfloat16 float16 float32 mixed_precision",
        "train.precision",
        "Its default is bf16 where GPUs have it.",
    ),
    Counterpart("gradient_checkpointing activation_checkpointing", "train.gradient_checkpointing"),
    Counterpart("torch_compile", "train.compile"),
    Counterpart("fsdp fsdp_config fsdp_version deepspeed", "train.shard", "Set it to node or all."),
    Counterpart("full_determinism", "train.exact"),
    Counterpart("shuffle_dataset shuffle_merged_datasets", "train.shuffle"),
    Counterpart("use_cpu device_map", "train.device"),
    Counterpart("optim", "optimizer.type", "Its default is adamw, and none is paged or in 8 bits."),
    Counterpart("optim_args", "optimizer", "An optimizer's arguments are keys of that section."),
    Counterpart("weight_decay", "optimizer.weight_decay"),
    Counterpart("adam_beta1 adam_beta2", "optimizer.betas", "It takes both, as [0.9, 0.999]."),
    Counterpart("adam_epsilon", "optimizer.eps"),
    Counterpart("lr_scheduler lr_scheduler_type", "schedule.type", "Its default is constant."),
    Counterpart("lr_scheduler_kwargs", "schedule", "A schedule's arguments are keys of that section."),
    Counterpart("warmup_ratio", "schedule.warmup_fraction"),
    Counterpart("warmup_steps", "schedule.warmup_steps", "For a fraction, use schedule.warmup_fraction."),
    Counterpart("cosine_min_lr_ratio", "schedule.min_lr", "That is a learning rate, and no ratio."),
    Counterpart(
        "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
        "validation.every_steps",
        f"{_NOT_A_FRACTION} The default is once an epoch.",
    ),
    Counterpart("per_device_eval_batch_size eval_batch_size", "validation.batch_size"),
    Counterpart("metric_for_best_model", "validation.metric", "Its names do not start with eval_."),
    Counterpart("greater_is_better", "validation.mode", "Set it to max or min."),
    Counterpart("early_stopping_patience", "validation.patience"),
    Counterpart("compute_metrics", "validation.scorers"),
    Counterpart("generate_samples num_generation_samples", "validation.examples"),
    Counterpart(
        "save_steps save_strategy saves_per_epoch",
        "checkpoint.every_steps",
        f"{_NOT_A_FRACTION} The default is a checkpoint every ten minutes.",
    ),
    Counterpart("save_total_limit", "checkpoint.keep"),
    Counterpart("logging_steps logging_strategy", "logging.every_steps", "Every step is stored in any case."),
    Counterpart("report_to", "logging", "Set logging.wandb or logging.tensorboard."),
    Counterpart("use_tensorboard", "logging.tensorboard"),
    Counterpart("use_wandb", "logging.wandb"),
    Counterpart("wandb_project", "logging.wandb.project"),
    Counterpart("wandb_entity", "logging.wandb.entity"),
    Counterpart("wandb_name", "logging.wandb.name"),
    Counterpart("ddp_timeout", "cluster.stall_seconds"),
    _not_needed(
        "packing sample_packing eval_packing eval_sample_packing packing_strategy padding_free batch_flattening "
        "pad_to_sequence_len pad_to_multiple_of group_by_length train_sampling_strategy",
        "podtrain packs a step's examples without padding wherever the model allows it, and train.max_tokens can fill "
        "each step to a number of tokens",
    ),
    _not_needed(
        "attn_implementation flash_attention sdp_attention xformers_attention flex_attention eager_attention",
        "podtrain chooses the attention's kernel for the device",
    ),
    _not_needed(
        "use_liger_kernel liger_kernel_config liger_rope liger_rms_norm liger_layer_norm liger_glu_activation "
        "liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy flash_attn_cross_entropy "
        "lora_mlp_kernel lora_qkv_kernel lora_o_kernel use_kernels",
        "podtrain fuses layers by itself, and computes the loss without whole logits",
    ),
    _not_needed(
        "assistant_only_loss completion_only_loss train_on_inputs roles_to_train train_on_eos train_on_eot",
        "podtrain always trains on the answers and their end tokens alone, and on all of raw text",
    ),
    _not_needed("eot_tokens", "podtrain finds the tokens that end a turn in the chat template"),
    _not_needed(
        "resume_from_checkpoint auto_resume_from_checkpoints", "the same command resumes from the last checkpoint"
    ),
    _not_needed("load_best_model_at_end", "a run always stores its best model"),
    _not_needed("auto_find_batch_size", "podtrain cuts each step into micro-batches that fit the memory"),
    _not_needed("average_tokens_across_devices", "the loss is always the mean over the whole step"),
    _not_needed(
        "streaming dataset_streaming dataset_num_proc dataset_processes", "podtrain streams and caches all data"
    ),
    _not_needed("source.type ds_type", "podtrain tells a file's format and its shape from its content"),
    _not_needed("remove_unused_columns", "only the columns that the task needs are read"),
    _not_needed(
        "lora_modules_to_save modules_to_save trainable_token_indices peft_trainable_token_indices "
        "fix_untrained_tokens",
        "a new head and the rows of new or untrained tokens train beside the adapter",
    ),
    _not_needed("lora_task_type task_type", "it follows from the key task"),
    _not_needed("model_type tokenizer_type num_labels", "podtrain finds it from the model and the data"),
    _not_needed(
        "use_bnb_nested_quant bnb_4bit_use_double_quant bnb_4bit_compute_dtype bnb_4bit_quant_storage "
        "bnb_config_kwargs",
        "model.dtype: nf4 chooses all the settings of bitsandbytes",
    ),
    _not_needed(
        "gradient_checkpointing_kwargs ddp_find_unused_parameters ddp_backend local_rank dataloader_pin_memory",
        "podtrain has its own training loop, which settles that",
    ),
    _not_needed("do_train do_eval", "`podtrain run` trains, and validates if there is validation data"),
    _not_needed("save_safetensors", "weights are always stored as safetensors"),
    _not_needed("strict", "an unknown key is always an error"),
    _absent("load_in_8bit gptq", "For a base in 4 bits, set model.dtype: nf4."),
    _absent("merge_lora", "`podtrain download RUN DIR --merge` merges an adapter."),
    _absent("push_to_hub hub_model_id hub_strategy", "Run `podtrain download`, and then `hf upload`."),
    _absent("hub_token hf_use_auth_token", "Set HF_TOKEN in the environment."),
    _absent("trust_remote_code", "Copy the model's code into a module, and name its class in model.class."),
    _absent("wandb_mode wandb_watch wandb_log_model tf32 neftune_noise_alpha plugins save_only_model lora.bias"),
]
