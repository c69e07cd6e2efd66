"""`python -m orbigrad`."""

from orbigrad.cli.main import main

main()
