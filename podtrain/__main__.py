"""`python -m podtrain` is the `podtrain` command."""

from launcher.cli import main

main()
