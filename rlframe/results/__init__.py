"""From runs to results: scoring saved policies, filming them, and reports across seeds."""
