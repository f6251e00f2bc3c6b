"""The data types that the update, the monitor and the checkpoints share."""
