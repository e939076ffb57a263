"""`make trainers`: autotune on other people's trainers, in an environment of their own."""
