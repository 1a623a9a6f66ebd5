"""Types, rules and small system helpers that every layer may use."""
