"""The `envshard` command, and the flags that it shares with `envpod`."""
