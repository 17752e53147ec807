"""Code that runs on the device. `step`, `reduce` and `backward` hold one kernel each."""
