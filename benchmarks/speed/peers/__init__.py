"""What podtrain is compared with. Each is a program of its own, and prints `start`, then `step TOKENS` at each step."""
