"""Events, and the pure folds that turn them into a conversation and its state. No I/O."""
