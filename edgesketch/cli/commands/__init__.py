"""One module per subcommand, imported on demand. Each defines the click command `run_command`."""
