"""Plans that go on from each source's own place, and that never need all rows at once.

They serve large data, runs by steps, and mixes whose weights change.
"""
