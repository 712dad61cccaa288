"""Glue for training frameworks, each of which is imported only when its glue is asked for."""
