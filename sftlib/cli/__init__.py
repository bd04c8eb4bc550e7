"""The `sftlib` command: one file for each subcommand."""
