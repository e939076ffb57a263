"""Everything that throws training away."""
