"""What the commands do with a model: load it, calibrate, train, sample and compare."""
