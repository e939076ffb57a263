"""What a dataset holds, draws from and changes."""
