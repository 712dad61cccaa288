"""Text from any source to token shards. `packer` has the steps in their order."""
