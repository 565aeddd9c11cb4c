"""The parts of `infer`, and `validate` and `calibrate` for inference runs."""
