"""Maps other libraries' option names to config fields, for the suggestions in error messages."""

_SYNONYMS_BY_FIELD = {
    "dataset": ("data", "dataset_name", "dataset_path"),
    "data_dir": ("data_path", "data_root", "root"),
    "image_size": ("img_size", "input_size", "crop_size", "resolution"),
    "validation": ("val_split", "val_fraction", "validation_split"),
    "augment": ("aug", "data_augmentation"),
    "augment_fn": ("transform", "train_transform"),
    "network": ("model", "model_name", "arch", "architecture", "backbone"),
    "width": ("width_mult", "width_multiplier"),
    "dropout": ("drop", "drop_rate", "dropout_rate"),
    "batch_norm": ("bn", "use_bn"),
    "init_from": ("pretrained", "init_checkpoint", "initial_checkpoint", "model_init"),
    "epochs": ("num_epochs", "n_epochs", "max_epochs", "total_epochs", "num_train_epochs"),
    "batch_size": ("bs", "batch", "global_batch_size", "train_batch_size"),
    "accumulation": (
        "grad_accum",
        "grad_accum_steps",
        "gradient_accumulation_steps",
        "accum_steps",
    ),
    "optimizer": ("opt", "optim"),
    "learning_rate": ("lr", "base_lr", "max_lr", "peak_lr", "init_lr"),
    "schedule": ("sched", "lr_schedule", "lr_scheduler"),
    "halving_epochs": ("decay_epochs", "lr_decay_epochs", "lr_step_size"),
    "warmup": ("warmup_epochs", "warmup_steps", "warmup_ratio", "warmup_fraction"),
    "momentum": ("b1", "beta1", "adam_beta1"),
    "weight_decay": ("wd", "l2", "l2_reg"),
    "muon_learning_rate": ("muon_lr",),
    "muon_weight_decay": ("muon_wd",),
    "loss_fn": ("loss", "loss_function", "criterion"),
    "label_smoothing": ("smoothing",),
    "class_weights": ("class_weight", "loss_weights", "pos_weight", "balanced"),
    "weight_averaging": ("ema", "ema_decay", "ema_rate", "model_ema", "model_ema_decay"),
    "beta": ("lambda", "penalty_weight", "penalty_coefficient"),
    "dtype": ("precision", "mixed_precision", "half_precision", "amp", "bf16"),
    "seed": ("random_seed", "random_state", "rng_seed"),
    "workers": ("num_workers", "n_workers", "n_jobs", "dataloader_num_workers"),
    "eval_every": ("eval_interval", "eval_freq", "val_every", "check_val_every_n_epoch"),
    "checkpoint_seconds": (
        "checkpoint_every",
        "checkpoint_interval",
        "save_every",
        "save_interval",
    ),
}

# A synonym is never accepted as an alias.
FIELD_BY_SYNONYM = {
    synonym: field for field, synonyms in _SYNONYMS_BY_FIELD.items() for synonym in synonyms
}
