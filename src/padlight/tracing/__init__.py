"""Running a step once to get a static graph, and noticing when that graph goes stale."""
