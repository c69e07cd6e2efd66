"""The command line. It holds no numerical logic, and imports JAX only to run a command."""
