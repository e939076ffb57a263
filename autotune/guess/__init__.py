"""Guess, then check. What is loaded early or elsewhere is a guess, and is checked before its batch is delivered."""
