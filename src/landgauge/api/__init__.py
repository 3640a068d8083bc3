"""The Python interface: one documented function for each command. The work is done in the packages below."""
