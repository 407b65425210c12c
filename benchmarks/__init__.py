"""stegfast against what a user could get elsewhere. docs/benchmarks.md has the method."""
