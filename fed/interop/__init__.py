"""What CoOp and Dassl users bring: config keys, checkpoints, and trainers of their own."""
