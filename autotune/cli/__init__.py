"""The command line: options only, one file a command."""
