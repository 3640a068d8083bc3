"""One function for each command, under the same name and options. Each returns what `--json` prints."""
