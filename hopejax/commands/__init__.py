"""The subcommands of `hopejax`.

Each subcommand's module defines `add_arguments(parser)` and `run_command(arguments)`, and its
docstring is the description in --help. If it sets `ACCEPTS_CONFIG_OVERRIDES`, the values of the
--config.FIELD flags are in `arguments.config_overrides`.
"""
