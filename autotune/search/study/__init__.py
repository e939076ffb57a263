"""What to time and what to conclude. It sees the world only through `Measure`."""
