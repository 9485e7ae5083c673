"""`sandlease serve`: the core over HTTP, for a team."""
