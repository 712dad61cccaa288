"""The built-in datasets, and the base that turns a plugin into one."""
