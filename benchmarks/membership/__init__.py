"""Measures how a job trains on through lost pods. The steps sleep, so that two cores can stand for many nodes."""
