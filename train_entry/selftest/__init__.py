"""The part of `podtrain selftest` that runs on the devices, here or in a job's pods."""
