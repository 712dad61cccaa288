"""Speech from any source to NeMo's tarred layout. `packer` has the steps in their order."""
