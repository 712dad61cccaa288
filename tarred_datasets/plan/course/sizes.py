"""Where small ends and large begins. Stored states depend on these."""

LARGE = 1_000_000
"""From so many rows on, no rank holds them all; and from so many draws on, no rank forms another's batches."""

MOST_WINDOW_ROWS = 1 << 18
"""A window grows no further for the sake of large shards or many bins."""

BATCHES_PER_SPARE = 100
"""A window has so many batches for each that it is allowed to spare, so that those cost 1% more steps."""

SLACK = 100
"""One more step in so many leaves room for the jitters that change who shares a batch."""

MOST_DOUBT = 25
"""Summaries serve for bins as long as they overstate the weight by at most one part in so many."""

LEAST_STEPS = 64
"""What an interrupted leg left is made up to so many steps with new draws, so that spare steps count for little."""

LEAST_STRIDE = 1 << 16
"""A run by steps and by count plans at least so many draws at once, so that rounding hardly changes the shares."""

MOST_STRIDE_LAPS = 32
"""But no more than so many laps, since tiny data takes longer to plan than its size says."""

MOST_LAP_CUTS = 8
"""An epoch is cut at so many ends of laps. Each cut makes windows smaller, and so adds padding."""

DRAWS_PER_SPARE = 16
"""Streams with fewer draws than this for each spare step plan together even so, or those would be most steps."""
