"""What runs in a real job. It needs only torch and the standard library, so any interpreter can load it."""
