"""Settings, what is measured of them, and the choice of the next. No torch, clock or process."""
