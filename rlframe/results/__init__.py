"""From runs to results: scoring saved policies, and reports across seeds."""
