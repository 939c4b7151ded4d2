"""The three stores: statements and drivers, and no rules about checkpoints."""
