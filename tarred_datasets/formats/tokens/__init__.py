"""Token files as other tools write them: what their names and headers say, and the documents that they hold."""
