"""The subcommands of `minigrad`: each module has `add_arguments(parser)` and `run(arguments)`."""
