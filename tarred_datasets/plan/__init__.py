"""Order, split over ranks, batching and resume: pure functions of integers and arrays."""
