"""Each integration beside its framework's own saving."""
